"""Finds the slots that a call could read, by walking from its arguments, its function and its globals.

The slots form trees. One tree holds the arguments. Each other tree is a *region*: it starts at an object that is
known by identity (a module, a function, a class, a namespace) and ends where the next such object begins.
"""

import collections
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from graphtrack.compat import nn_modules, torchscript
from graphtrack.compat.references import MODULE_TABLES
from graphtrack.memory.collector import uncollected
from graphtrack.observe import children
from graphtrack.observe.children import attribute
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.state import hidden, kinds, lazy, libraries, memoized, natives, roots
from graphtrack.replay.state.lazy_uses import LARGE
from graphtrack.replay.state.mentions import APPEND, Keys, mentions_of
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import PLAIN_DICTS, Kind, Slot, Step, is_value
from graphtrack.replay.state.snapshot import Snapshot, Subject, Transparent

MAX_SLOTS, MAX_DEPTH = 100_000, 64

_FIXED = {"__annotations__", "__dataclass_fields__"}  # written once, when a class is made


@uncollected()
def take_snapshot(
    subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any], names: Names, *, loose: set[str]
) -> Snapshot:
    """Objects at the paths in `loose` are known by content, not by identity."""
    while True:
        size = names.size
        snapshot = SlotWalk(subject, names, loose).run(args, kwargs)
        if names.size == size:  # else the walk met code that torch.compile may have traced, or an alias
            snapshot.names_size = size
            return snapshot


class SlotWalk:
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
        self.paths: dict[str, int] = {}  # with the number of slots that would have had each
        self.is_plain_module: Callable[[type], bool] = functools.cache(kinds.is_plain_module)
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
            roots.add_state(self)
        elif subject.calls_python:
            for namespace, read in list(self.names.globals.values()):
                roots.add_namespace(self, namespace, frozenset(read))
            for name in sorted(self.names.imports):
                roots.add_region(self, sys.modules.get(name), name)
        self.drain()
        if subject.has_state and not self.names.traced:
            roots.add_stray_closures(self)
            self.drain()
        lazy.check_aliases(self)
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

    def root(self, value: object, path: str, kind: Kind) -> Slot:
        slot = self.rooted[id(value)] = Slot(path, value, None, "root", None, kind=kind)
        self.snapshot.regions.append(slot)
        self.snapshot.slots.append(slot)
        return slot

    def place(self, parent: Slot, step: Step, key: Any, value: Any, path: str) -> Slot:
        if (copies := self.paths.get(path, 0) + 1) > 1:
            while (unique := f"{path}#{copies}") in self.paths:
                copies += 1
            self.paths[path], path = copies, unique
        self.paths[path] = 1
        slot = parent.children[step, key] = Slot(path, value, parent, step, key, parent.argument, parent.depth + 1)
        if parent.is_fixed or step == "member" or step == "view":
            slot.is_fixed = True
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
        if argument or not read:
            slot.argument, slot.write_only = argument or parent.argument, not read
        if len(self.snapshot.slots) > MAX_SLOTS:
            self.refuse_size(slot)
        elif type(cls := type(value)) is type and cls in children.ATOMS:
            pass
        elif not (is_dict := cls in PLAIN_DICTS) and is_value(value):
            if read:
                roots.look_behind(self, value, slot.path)
        elif not read:
            slot.kind = Kind.UNREAD
        elif (first := self.seen.get(id(value))) is not None:
            slot.kind, slot.first = Kind.SAME, first
            if first.keys is not None or (first.append_only and first.kind is not Kind.LAZY):
                self.expand(first, keys)  # it may be used in more ways through this slot
        elif is_dict and not value and keys is None and slot.depth <= MAX_DEPTH:
            slot.kind, self.seen[id(value)] = Kind.DICT, slot  # a module has a dozen of these
        elif type(cls) is type and self.is_plain_module(cls) and self.follows_state and slot.path not in self.loose:
            slot.kind = Kind.IDENTITY  # as below, with fewer questions
            if id(value) not in self.rooted:
                self.pending.append(functools.partial(self.expand_module, self.root(value, slot.path, Kind.OBJECT)))
        else:
            slot.kind = kinds.kind_of(self, slot)
            if slot.kind is Kind.IDENTITY:
                roots.add_region(self, value, slot.path)
                hidden.add_native_fields(self, slot)
            elif slot.depth > MAX_DEPTH:
                self.refuse(f"`{path[:60]}` is nested more than {MAX_DEPTH} deep", "Pass a flatter structure.")
            else:
                self.seen[id(value)] = slot
                self.expand(slot, keys, fresh=True)

    def refuse(self, cause: str, remedy: str, path: str = "") -> None:
        path = path or self.snapshot.slots[-1].path
        self.snapshot.obstacle = self.snapshot.obstacle or Obstacle(cause, remedy, path=path)

    def refuse_size(self, last: Slot) -> None:
        containers = (s for s in (last, *last.ancestors()) if issubclass(type(s.value), lazy.CONTAINERS))
        if self.snapshot.obstacle is None:
            longest = self.snapshot.oversized = max(containers, key=lambda s: lazy.length(s.value), default=None)
            place = f"the {lazy.length(longest.value):,} items of `{longest.path}`" if longest else f"`{last.path}`"
            cause = f"it can reach more than {MAX_SLOTS:,} values ({place} among them)"
            self.refuse(cause, "Keep those in a tensor, or pass in only what it needs.", (longest or last).path)

    def has_room(self, slot: Slot) -> bool:
        """For all the items of a container."""
        count = len(slot.value) if type(slot.value) in lazy.PLAIN else lazy.length(slot.value)
        if len(self.snapshot.slots) + count - len(slot.children) > MAX_SLOTS:
            self.refuse_size(slot)
        return self.snapshot.obstacle is None

    def expand(self, slot: Slot, keys: Keys, *, fresh: bool = False) -> None:
        value, cls = slot.value, type(slot.value)
        if cls in PLAIN_DICTS and not value and keys is None:
            slot.keys = None
            return
        if issubclass(cls, lazy.TYPES) and lazy.add(self, slot, keys, fresh=fresh):
            return
        if slot.kind is Kind.TENSOR and (slot.argument is not None or slot.path in self.loose):
            hidden.add_history(self, slot)
        if slot.kind is Kind.DICT:
            self.expand_dict(slot, keys if cls in PLAIN_DICTS else None, fresh)
        elif slot.kind is Kind.SEQUENCE:
            slot.append_only = (
                keys == frozenset([APPEND]) and cls in (list, collections.deque) and (fresh or slot.append_only)
            )
            has_items = not slot.append_only and self.has_room(slot)
            for at, item in enumerate(children.items(value) if has_items else ()):
                self.add(slot, "item", at, item, f"{slot.path}[{at}]")
        elif slot.kind is Kind.SET:
            if not isinstance(value, bytearray) and not children.ATOMS.issuperset(map(type, value)):
                self.keyed.append(slot)
        elif slot.kind is Kind.TENSOR:
            may_train = value.requires_grad or cls is torch.nn.Parameter  # the call may unfreeze it for a while
            if may_train and (self.grads or self.names.takes_gradients):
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
            roots.add_cached(self, slot)
        elif cls is types.FunctionType:
            roots.has_run(self, value)
            roots.expand_function(self, slot)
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
        for name in (*kinds.FIELDS.get(cls, ()), *children.members(cls)):
            if cls in kinds.FIELDS or name in self.names.mentioned or self.names.reflected & {cls, object}:
                self.add(slot, "attr", name, attribute(value, name), f"{slot.path}.{name}")
        attributes = attribute(value, "__dict__")
        if isinstance(attributes, dict) and attributes is not value:
            # Libraries tag every parameter, and each tensor's dict would have to be checked on every call.
            is_named = cls in self.names.tagged or not self.attributes.isdisjoint(attributes)
            is_named = is_named and self.follows_state
            may_have_some = attributes or not libraries.is_library_module(str(cls.__module__))
            if slot.kind is Kind.OBJECT or (is_named if slot.kind is Kind.TENSOR else may_have_some):
                self.add_instance_dict(slot)
        roots.add_region(self, cls, cls.__name__)

    def expand_module(self, slot: Slot) -> None:
        self.add_instance_dict(slot)
        roots.add_region(self, cls := type(slot.value), cls.__name__)

    def expand_dict(self, slot: Slot, keys: Keys, fresh: bool) -> None:
        slot.keys = None if keys is None or not (fresh or slot.keys is not None) else keys | (slot.keys or frozenset())
        if slot.keys is None and not self.has_room(slot):
            return
        items: Any = dict.items(slot.value) if type(slot.value) is not collections.OrderedDict else slot.value.items()
        if slot.keys is not None and len(items) > LARGE:
            items = [(key, slot.value[key]) for key in sorted(slot.keys, key=repr) if key in slot.value]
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
        bases, names = type(owner.value).__mro__, self.names
        traced = names.traced and any(map(nn_modules.is_builtin_layer, bases))
        slot.keys = None if traced or not names.reflected.isdisjoint(bases) else self.attributes
        if Transparent in bases:
            slot.keys = self.attributes - Transparent.OWN_FIELDS - {"__wrapped__"}
        self.add_attributes(slot, owner.path)

    def add_attributes(self, slot: Slot, owner: str, *, is_global: bool = False) -> None:
        names, keys, stored = self.names, slot.keys, self.names.stored
        for name, value in list(slot.value.items()):
            if not (keys is None or name in keys or name in stored):
                continue
            path = f"{owner}.{name}" if owner else name
            if slot.keys is None:
                self.add(slot, "item", name, value, path)
            elif name in slot.keys:
                only_called = name in names.called and name not in names.loaded and not is_global
                # `optimizer.step()` is no `self.step`
                if not only_called or callable(value) or type(value) in kinds.FIELDS or hasattr(type(value), "__get__"):
                    self.add(slot, "item", name, value, path, names.keys.get(name))
            else:
                self.add(slot, "item", name, value, path, read=False)
