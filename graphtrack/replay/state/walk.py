"""Finds the slots that a call could read, by walking from its arguments, its function and its globals.

The slots form trees. One tree holds the arguments. Each other tree is a *region*: it starts at an object that is
known by identity (a module, a function, a class, a namespace) and ends where the next such object begins.
"""

import builtins
import collections
import functools
import inspect
import logging
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphtrack.compat import dispatcher, nn_modules, torchscript
from graphtrack.compat.references import MODULE_TABLES
from graphtrack.memory.collector import uncollected
from graphtrack.observe import children
from graphtrack.observe.children import ABSENT, SEQUENCES, attribute
from graphtrack.observe.recorder import storage_of
from graphtrack.observe.sites import is_library
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.state import hidden, libraries, memoized, natives
from graphtrack.replay.state.mentions import APPEND, Keys, mentions_of
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import PLAIN_DICTS, Kind, Slot, Step, is_value
from graphtrack.replay.state.snapshot import Snapshot, Subject, Transparent

MAX_SLOTS, MAX_DEPTH = 100_000, 64

_FIELDS = children.CALLABLE_FIELDS | {types.CellType: ("cell_contents",), property: ("fget",)}
_SETS = (set, frozenset, bytearray)
_CONTAINERS = ((np.ndarray, Kind.ARRAY), (dict, Kind.DICT), (SEQUENCES, Kind.SEQUENCE), (_SETS, Kind.SET))
_OPAQUE = (logging.Logger, logging.Handler, torch.Generator, torch.Stream, torch.Event)
_FIXED = {"__annotations__", "__dataclass_fields__"}  # written once, when a class is made


@uncollected()
def take_snapshot(
    subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any], names: Names, *, loose: set[str]
) -> Snapshot:
    """Objects at the paths in `loose` are known by content, not by identity."""
    while True:
        size = names.size
        snapshot = _SlotWalk(subject, names, loose).run(args, kwargs)
        if names.size == size:  # else the walk met more code that torch.compile may have traced
            snapshot.names_size = size
            return snapshot


class _SlotWalk:
    def __init__(self, subject: Subject, names: Names, loose: set[str]) -> None:
        self.subject, self.names, self.loose = subject, names, loose
        self.grads = names.runs_backward or "grad" in names.loaded or "grad" in names.stored
        self.attributes = frozenset(names.loaded | names.called | nn_modules.BOOKKEEPING) - _FIXED
        self.attributes |= nn_modules.WAYS_IN if subject.inlined else set()
        self.follows_state = subject.has_state or subject.calls_python
        self.inlined = set(map(id, subject.inlined))
        self.seen: dict[int, Slot] = {}
        self.rooted: dict[int, Slot] = {}
        self.classes: set[int] = set()  # those whose bases have been looked at
        self.entered: set[int] = set()  # the code of the functions whose cells have slots
        self.scripts: set[int] = set()  # TorchScript's objects, by their hash
        self.keyed: collections.deque[Slot] = collections.deque()  # sets and dicts whose members are still to come
        self.paths: set[str] = set()
        self.pending: collections.deque[Callable[[], None]] = collections.deque()
        self.snapshot = Snapshot(
            Slot("args", (), None, "root", 0, kind=Kind.SEQUENCE), Slot("kwargs", {}, None, "root", 1, kind=Kind.DICT)
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
        snapshot, subject = self.snapshot, self.subject
        snapshot.args.value, snapshot.kwargs.value = args, kwargs
        keys = self.argument_keys()
        given = [(snapshot.args, at, subject.parameter(at), value) for at, value in enumerate(args)]
        for root, key, name, value in given + [(snapshot.kwargs, name, name, value) for name, value in kwargs.items()]:
            is_self = subject.is_method and key == 0
            if not (keys.get(name) == frozenset() and is_value(value)):  # else a `batch_idx` that it never uses
                self.add(root, "item", key, value, name, keys.get(name), argument=None if is_self else name)
        if subject.has_state:
            self.add_state()
        elif subject.calls_python:
            for namespace, read in list(self.names.globals.values()):
                self.namespace(namespace, frozenset(read))
            for name in sorted(self.names.imports):
                self.region(sys.modules.get(name), name)
        self.drain()
        if subject.has_state and not self.names.traced:
            hidden.add_stray_closures(self)
            self.drain()
        return snapshot

    def drain(self) -> None:
        while self.pending or self.keyed:  # members come last, since most of them have a better name elsewhere
            self.pending.popleft()() if self.pending else hidden.add_members(self, self.keyed.popleft())

    def argument_keys(self) -> dict[str, Keys]:
        """How the function uses each argument, where it is certain that no other code gets the arguments first."""
        function = self.subject.function
        if isinstance(function, torch.nn.Module):
            is_plain = type(function).__call__ is torch.nn.Module.__call__ and not nn_modules.has_hooks(function)
            if not is_plain or any(nn_modules.global_hooks().values()):
                return {}
            function = function.forward
        code = getattr(function, "__code__", None)
        if code is None or hasattr(function, "__wrapped__") or not {"locals", "vars", "eval"}.isdisjoint(code.co_names):
            return {}
        used, parameters = mentions_of(code).local_keys, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return {name: used.get(name, frozenset()) for name in parameters if name not in code.co_cellvars}

    def add_state(self) -> None:
        function = self.subject.function
        if isinstance(function, types.MethodType):
            self.region(function.__self__, "self")
            function = function.__func__
        self.region(function, "self" if isinstance(function, torch.nn.Module) else self.subject.name)
        for namespace, read in list(self.names.globals.values()):
            if libraries.is_library_namespace(namespace):
                self.library_namespace(namespace, read)
            else:
                self.namespace(namespace, frozenset(read))
                self.library_namespace(vars(builtins), read - namespace.keys(), is_whole=True)
        for cls in list(self.names.classes.values()):
            self.region(cls, cls.__name__)
        for root in self.subject.roots:
            if isinstance(root, type):
                self.region(root, root.__name__)
            else:
                self.pending.append(functools.partial(self.expand, self.root(root, "ctx", Kind.DICT), None))
        for name in sorted(self.names.imports):
            self.region(sys.modules.get(name), name)
        for name, hooks in nn_modules.global_hooks().items():
            self.expand(self.root(hooks, name, Kind.DICT), None)
        if (readings := self.names.readings).readers:
            asked = self.root(readings, "a setting of the process", Kind.OBJECT)
            for path, reader in list(readings.readers.values()):
                self.add(asked, "read", reader, reader(readings), path)

    # Regions.

    def root(self, value: object, path: str, kind: Kind) -> Slot:
        slot = self.rooted[id(value)] = Slot(path, value, None, "root", None, kind=kind)
        self.snapshot.regions.append(slot)
        self.snapshot.slots.append(slot)
        return slot

    def region(self, value: Any, path: str) -> None:
        """Look inside an object that is known by identity, unless nothing in it concerns the call."""
        if id(value) in self.rooted or id(value) in self.classes or not self.follows_state:
            return
        if isinstance(value, types.ModuleType):
            if libraries.is_library_namespace(vars(value)):
                self.library_namespace(vars(value), self.names.own)
            else:
                self.namespace(vars(value), self.attributes)
        elif isinstance(value, type):
            self.add_class(value)
        elif isinstance(value, types.FunctionType):
            if self.has_run(value):
                self.pending.append(functools.partial(self.expand_function, self.root(value, path, Kind.OBJECT)))
            elif self.has_tags(value) and not is_library(value.__code__.co_filename):
                self.pending.append(functools.partial(self.add_instance_dict, self.root(value, path, Kind.OBJECT)))
        elif self.has_inside(value) and _can_weakref(value):
            self.pending.append(functools.partial(self.expand, self.root(value, path, Kind.OBJECT), None))

    def add_class(self, value: type) -> None:
        self.classes.add(id(value))
        names = self.names
        for cls in (*value.__mro__, *type(value).__mro__):  # a metaclass has a say in `cls()` and `cls.name`
            if id(cls) in self.rooted:
                continue
            if not libraries.is_library_module(str(cls.__module__)):
                self.pending.append(functools.partial(self.expand_class, self.root(cls, cls.__name__, Kind.OBJECT)))
            elif keys := libraries.guarded_members(cls, names.codes, names.loaded, names.own):
                slot = self.root(cls, cls.__name__, Kind.OBJECT)
                inner = self.place(slot, "namespace", None, children.class_namespace(cls), f"vars({slot.path})")
                inner.kind, inner.keys = Kind.DICT, keys
                self.pending.append(functools.partial(hidden.add_library_entries, self, inner, slot.path))

    def library_namespace(self, namespace: dict[str, Any], read: set[str], *, is_whole: bool = False) -> None:
        """With `is_whole`, whatever the library did not put there itself is guarded."""
        keys = libraries.foreign_entries(namespace, read) if is_whole else libraries.guarded_entries(namespace, read)
        keys |= {"current_thread"} & read if namespace is vars(threading) else set()
        if keys and (slot := self.root_namespace(namespace, keys)):
            self.pending.append(functools.partial(hidden.add_library_entries, self, slot, slot.path))

    def has_tags(self, function: types.FunctionType) -> bool:
        """Whether the call may use attributes that were set on `function`, or may be."""
        if types.FunctionType in self.names.tagged and not is_library(function.__code__.co_filename):
            return True
        return not self.attributes.isdisjoint(vars(function))

    def has_run(self, function: types.FunctionType) -> bool:
        if self.names.traced and not is_library(function.__code__.co_filename):
            self.assume_traced(function.__code__, function.__globals__)
        return id(function.__code__) in self.names.codes or id(function.__code__) in self.inlined

    def assume_traced(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        mentions = self.names.add(code, namespace)
        if mentions.reflected or mentions.naming_variables:
            self.names.reflected.add(torch.nn.Module)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                self.assume_traced(inner, namespace)

    def namespace(self, namespace: dict[str, Any], read: frozenset[str], path: str | None = None) -> None:
        if slot := self.root_namespace(namespace, read, path):
            self.pending.append(functools.partial(self.add_attributes, slot, slot.path, is_global=path is None))

    def root_namespace(self, namespace: dict[str, Any], read: frozenset[str], path: str | None = None) -> Slot | None:
        """Its slot, if that lacked some of the names in `read`."""
        slot = self.rooted.get(id(namespace))
        if slot is None:
            own = namespace is getattr(inspect.unwrap(self.subject.function), "__globals__", None)
            slot = self.root(namespace, "" if own else path or str(namespace.get("__name__", "globals")), Kind.DICT)
            slot.keys = frozenset()
        if slot.keys is None or read <= slot.keys:
            return None
        slot.keys |= read
        return slot

    def expand_class(self, slot: Slot) -> None:
        namespace = self.place(slot, "namespace", None, children.class_namespace(slot.value), f"vars({slot.path})")
        namespace.kind = Kind.DICT
        whole, traced = slot.value in self.names.reflected, _TRACED_METHODS if self.names.traced else ()
        methods = {
            name
            for name, value in namespace.value.items()
            if (isinstance(value, types.FunctionType) and (id(value.__code__) in self.names.codes or name in traced))
            or (whole and not name.startswith("_"))
        }
        methods |= set() if libraries.is_installed_class(slot.value) else _OPERATORS
        namespace.keys = self.attributes | methods if methods - self.attributes else self.attributes
        self.add_attributes(namespace, slot.path)

    def expand_function(self, slot: Slot) -> None:
        function = slot.value
        self.entered.add(id(function.__code__))
        self.add(slot, "attr", "__code__", function.__code__, f"{slot.path}.__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.add(slot, "attr", name, getattr(function, name), f"{slot.path}.{name}")
        if self.has_tags(function):
            self.add_instance_dict(slot)
        if function.__closure__:
            closure = self.place(slot, "attr", "__closure__", function.__closure__, f"{slot.path}.__closure__")
            closure.kind = Kind.SEQUENCE
            for at, (name, cell) in enumerate(children.cells(function)):
                if id(cell) not in self.seen:  # a function's cells are fixed, so one path to each is enough
                    self.seen[id(cell)] = inner = self.place(closure, "item", at, cell, f"cell {name}")
                    inner.kind = Kind.OBJECT
                    read = name in self.names.keys
                    contents = attribute(cell, "cell_contents")
                    self.add(inner, "attr", "cell_contents", contents, name, self.names.keys.get(name), read=read)

    # Slots.

    def place(self, parent: Slot, step: Step, key: Any, value: Any, path: str) -> Slot:
        unique, copies = path, 1
        while unique in self.paths:
            unique = f"{path}#{(copies := copies + 1)}"
        self.paths.add(unique)
        slot = parent.children[step, key] = Slot(unique, value, parent, step, key, parent.argument, parent.depth + 1)
        slot.is_fixed = parent.is_fixed or step == "member" or step == "view"
        self.snapshot.slots.append(slot)
        return slot

    def add(
        self, parent: Slot, step: Step, key: Any, value: Any, path: str, keys: Keys = None,
        *, read: bool = True, argument: str | None = None,
    ) -> None:  # fmt: skip
        """Add a slot and all that lies behind it. `keys` are those that the code uses on it, if it is a container."""
        if (step, key) in parent.children or self.snapshot.obstacle:
            return
        slot = self.place(parent, step, key, value, path)
        slot.argument = argument or parent.argument
        slot.write_only = not read
        if len(self.snapshot.slots) > MAX_SLOTS:
            self.refuse(
                f"it can reach more than {MAX_SLOTS:,} values, `{path}` among them", "Pass in only what it needs."
            )
        elif not (is_dict := type(value) in PLAIN_DICTS) and is_value(value):
            if read and type(value) not in children.ATOMS:
                hidden.look_behind(self, value, slot.path)
        elif not read:
            slot.kind = Kind.UNREAD
        elif (first := self.seen.get(id(value))) is not None:
            slot.kind, slot.first = Kind.SAME, first
            if first.keys is not None or first.append_only:  # it may be used in more ways through this slot
                self.expand(first, keys)
        elif is_dict and not value and keys is None and slot.depth <= MAX_DEPTH:
            slot.kind, self.seen[id(value)] = Kind.DICT, slot  # a module has a dozen of these
        else:
            slot.kind = self.kind_of(slot)
            if slot.kind is Kind.IDENTITY:
                self.region(value, slot.path)
                hidden.add_native_fields(self, slot)
            elif slot.depth > MAX_DEPTH:
                self.refuse(f"`{path[:60]}` is nested more than {MAX_DEPTH} deep", "Pass a flatter structure.")
            else:
                self.seen[id(value)] = slot
                self.expand(slot, keys, fresh=True)

    def refuse(self, cause: str, remedy: str, path: str = "") -> None:
        path = path or self.snapshot.slots[-1].path
        self.snapshot.obstacle = self.snapshot.obstacle or Obstacle(cause, remedy, path=path)

    def kind_of(self, slot: Slot) -> Kind:
        value = slot.value
        cls = type(value)
        if cls in PLAIN_DICTS:
            return Kind.DICT
        if issubclass(cls, torch.Tensor):
            if dispatcher.dispatches(cls):
                return Kind.OBJECT
            if torch.nn.parameter.is_lazy(value):
                return Kind.IDENTITY
            if storage_of(value) is None or value.is_quantized:
                self.refuse(f"`{slot.path}` is not a dense tensor", "Use dense tensors.")
                return Kind.IDENTITY
            return Kind.TENSOR
        for bases, kind in _CONTAINERS:
            if issubclass(cls, bases):
                return kind
        if issubclass(cls, hidden.CONSUMED) and cls not in weakref.ProxyTypes:
            if hidden.is_used(self, slot):
                self.refuse(f"it uses up `{slot.path}`, a {cls.__name__}", hidden.PASS_IT_IN)
            return Kind.IDENTITY
        if cls is operator.attrgetter or cls is operator.methodcaller:
            self.names.reflected.add(object)
        if (
            cls in _FIELDS
            or children.reader_of(value)
            or issubclass(cls, threading.local)
            or natives.is_bound_to_state(value)
        ):
            return Kind.OBJECT
        if not issubclass(cls, hidden.NOT_NATIVE) and (native := natives.native_bases(cls)):
            if (nbytes := natives.buffer_nbytes(value)) is not None and nbytes <= natives.MAX_VALUE_NBYTES:
                return Kind.OBJECT
            if (nbytes is not None or natives.is_opaque(value, native)) and hidden.is_used(self, slot):
                self.refuse(f"it uses `{slot.path}`, a {cls.__name__}, whose state cannot be seen", hidden.PASS_IT_IN)
            holder = slot.parent.parent if slot.parent and slot.parent.step == "namespace" else None
            if holder is not None and not libraries.is_library_module(str(cls.__module__)):
                self.names.reflected.add(holder.value)  # an extension's helper, which can read any instance whole
        if not self.has_inside(value) or issubclass(cls, (type, types.ModuleType, Transparent)):
            return Kind.IDENTITY
        by_content = slot.path in self.loose or (slot.argument is not None and not issubclass(cls, _STATEFUL))
        return Kind.OBJECT if by_content or not _can_weakref(value) else Kind.IDENTITY

    def has_inside(self, value: object) -> bool:
        cls = type(value)
        if issubclass(cls, _OPAQUE) or str(cls.__module__).startswith(nn_modules.OPAQUE_PACKAGES):
            return issubclass(cls, Transparent | torch.nn.Module | threading.Thread)
        return cls in _FIELDS or isinstance(attribute(value, "__dict__"), dict) or any(children.members(cls))

    def expand(self, slot: Slot, keys: Keys, *, fresh: bool = False) -> None:
        value, cls = slot.value, type(slot.value)
        if cls in PLAIN_DICTS and not value and keys is None:
            slot.keys = None
            return
        if slot.kind is Kind.DICT:
            self.expand_dict(slot, keys if cls in PLAIN_DICTS else None, fresh)
        elif slot.kind is Kind.SEQUENCE:
            slot.append_only = (
                keys == frozenset([APPEND]) and cls in (list, collections.deque) and (fresh or slot.append_only)
            )
            for at, item in enumerate(() if slot.append_only else children.items(value)):
                self.add(slot, "item", at, item, f"{slot.path}[{at}]")
        elif slot.kind is Kind.SET:
            if not isinstance(value, bytearray) and not children.ATOMS.issuperset(map(type, value)):
                self.keyed.append(slot)
        elif slot.kind is Kind.TENSOR and (self.grads or self.names.takes_gradients):
            if value.requires_grad or cls is torch.nn.Parameter:  # the call may unfreeze it for a while
                is_hookable = self.names.takes_gradients or (self.names.runs_backward and value.is_leaf)
                for name in ("grad",) * (self.grads and value.is_leaf) + nn_modules.TENSOR_HOOKS * is_hookable:
                    self.add(slot, "attr", name, getattr(value, name), f"{slot.path}.{name}")
        elif (reader := children.reader_of(value)) is not None:
            self.add(slot, "read", reader, reader(value), f"{slot.path}()")
            return
        elif natives.is_bound_to_state(value):
            self.add(slot, "attr", "__name__", value.__name__, f"{slot.path}.__name__")
            appends = frozenset([APPEND]) if value.__name__ == "append" else None
            self.add(slot, "attr", "__self__", value.__self__, f"{slot.path}.__self__", appends)
            return
        elif torchscript.has_script_object(value):
            hidden.add_script(self, slot, torchscript.script_object, slot.path)
        elif memoized.cached_function(value) is not None:
            hidden.add_cached(self, slot)
        elif cls is types.FunctionType:
            self.has_run(value)
            self.expand_function(slot)
            return
        elif isinstance(value, Transparent):
            self.add(slot, "attr", "__wrapped__", value.__wrapped__, f"{slot.path}.__wrapped__")
            self.add_instance_dict(slot)
            return
        elif slot.kind is Kind.OBJECT and not issubclass(cls, hidden.NOT_NATIVE) and natives.native_bases(cls):
            if natives.buffer_nbytes(value) is None:
                hidden.add_native_fields(self, slot)
            else:
                read = natives.NativeBytes(self.names.stores_items or not self.names.stored.isdisjoint(dir(cls)))
                self.add(slot, "read", read, read(value), f"bytes({slot.path})")
                return
        hidden.add_built_in_fields(self, slot)
        for name in (*_FIELDS.get(cls, ()), *children.members(cls)):
            if cls in _FIELDS or name in self.names.mentioned or self.names.reflected & {cls, object}:
                self.add(slot, "attr", name, attribute(value, name), f"{slot.path}.{name}")
        attributes = attribute(value, "__dict__")
        if isinstance(attributes, dict) and attributes is not value:
            # Libraries tag every parameter, and each tensor's dict would have to be checked on every call.
            is_named = cls in self.names.tagged or not self.attributes.isdisjoint(attributes)
            is_named = is_named and self.follows_state
            if slot.kind is Kind.OBJECT or (is_named if slot.kind is Kind.TENSOR else attributes):
                self.add_instance_dict(slot)
        self.region(cls, cls.__name__)

    def expand_dict(self, slot: Slot, keys: Keys, fresh: bool) -> None:
        slot.keys = None if keys is None or not (fresh or slot.keys is not None) else keys | (slot.keys or frozenset())
        items = dict.items(slot.value) if type(slot.value) is not collections.OrderedDict else slot.value.items()
        by_position = slot.keys is None and not all(map(is_value, slot.value))
        if by_position:
            self.keyed.append(slot)
        # Entries of a module's own dicts are attributes to the user.
        owner = slot.path.rpartition(".")[0] if slot.key in MODULE_TABLES else None
        for at, (key, item) in enumerate(list(items)):
            if by_position:  # holding such keys would keep them alive
                self.add(slot, "nth", at, item, f"{slot.path}[<key {at}>]")
            elif slot.keys is None or key in slot.keys:
                self.add(slot, "item", key, item, f"{slot.path}[{key!r}]" if owner is None else f"{owner}.{key}")

    def add_instance_dict(self, owner: Slot) -> None:
        value = attribute(owner.value, "__dict__")
        if ("attr", "__dict__") in owner.children:
            return
        slot = self.place(owner, "attr", "__dict__", value, f"vars({owner.path})")
        if (first := self.seen.setdefault(id(value), slot)) is not slot:
            slot.kind, slot.first = Kind.SAME, first
            return
        slot.kind = Kind.DICT
        bases = type(owner.value).__mro__
        traced = self.names.traced and any(map(nn_modules.is_builtin_layer, bases))
        whole = traced or any(cls in self.names.reflected for cls in bases)
        slot.keys = None if whole else self.attributes
        if Transparent in bases:
            slot.keys = self.attributes - Transparent.OWN_FIELDS - {"__wrapped__"}
        self.add_attributes(slot, owner.path)

    def add_attributes(self, slot: Slot, owner: str, *, is_global: bool = False) -> None:
        names = self.names
        for name, value in list(slot.value.items()):
            if not (slot.keys is None or name in slot.keys or name in names.stored):
                continue
            path = f"{owner}.{name}" if owner else name
            if slot.keys is None:
                self.add(slot, "item", name, value, path)
            elif name in slot.keys:
                only_called = name in names.called and name not in names.loaded and not is_global
                if not only_called or callable(value) or type(value) in _FIELDS:  # `optimizer.step()` is no `self.step`
                    self.add(slot, "item", name, value, path, names.keys.get(name))
            else:
                self.add(slot, "item", name, value, path, read=False)


# Python calls these with no code that names them, so one that a class gains later has to be noticed.
_OPERATORS = {"__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__bool__", "__contains__", "__eq__"}
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)
_TRACED_METHODS = {"forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "backward"}


def _can_weakref(value: object) -> bool:
    return type(value).__weakrefoffset__ != 0 and value is not ABSENT
