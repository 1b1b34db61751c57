"""Where the walk's regions start: the function, its namespaces, and the classes and objects known by identity."""

import builtins
import enum
import functools
import gc
import inspect
import sys
import threading
import types
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from graphtrack.compat import nn_modules
from graphtrack.observe import children
from graphtrack.observe.children import attribute
from graphtrack.observe.sites import is_installed, is_library
from graphtrack.replay.state import hidden, kinds, libraries, memoized
from graphtrack.replay.state.slots import Kind, Slot, are_atoms, is_value

if TYPE_CHECKING:
    from graphtrack.replay.state.walk import SlotWalk

# Python calls these with no code that names them, so one that a class gains later has to be noticed.
_OPERATORS = {"__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__bool__", "__contains__", "__eq__"}
_OPERATORS |= {"__setattr__", "__setitem__", "__getattribute__", "__missing__"}
_TRACED_METHODS = {"forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "backward"}


def add_state(walk: "SlotWalk") -> None:
    function = walk.subject.function
    if isinstance(function, types.MethodType):
        add_region(walk, function.__self__, "self")
        function = function.__func__
    add_region(walk, function, "self" if isinstance(function, torch.nn.Module) else walk.subject.name)
    for namespace, read in list(walk.names.globals.values()):
        if libraries.is_library_namespace(namespace):
            _add_library_namespace(walk, namespace, read)
        else:
            add_namespace(walk, namespace, frozenset(read))
            _add_library_namespace(walk, vars(builtins), read - namespace.keys(), is_whole=True)
    for cls in list(walk.names.classes.values()):
        add_region(walk, cls, cls.__name__)
    for root in walk.subject.roots:
        if isinstance(root, type):
            add_region(walk, root, root.__name__)
        else:
            walk.pending.append(functools.partial(walk.expand, walk.root(root, "ctx", Kind.DICT), None))
    for name in sorted(walk.names.imports):
        add_region(walk, sys.modules.get(name), name)
    for name, hooks in nn_modules.global_hooks().items():
        walk.expand(walk.root(hooks, name, Kind.DICT), None)
    if (readings := walk.names.readings).readers:
        asked = walk.root(readings, "a setting of the process", Kind.OBJECT)
        for path, reader in list(readings.readers.values()):
            found = reader(readings)
            walk.add(asked, "read" if is_value(found) or found is reader(readings) else "view", reader, found, path)


def add_region(walk: "SlotWalk", value: Any, path: str) -> None:
    """Look inside an object that is known by identity, unless nothing in it concerns the call."""
    if id(value) in walk.rooted or id(value) in walk.classes or not walk.follows_state:
        return
    if isinstance(value, types.ModuleType):
        if libraries.is_library_namespace(vars(value)):
            _add_library_namespace(walk, vars(value), walk.names.own)
        else:
            is_own = not is_installed(str(vars(value).get("__file__")))
            add_namespace(walk, vars(value), walk.attributes | {"__getattr__"} if is_own else walk.attributes)
    elif isinstance(value, type):
        _add_class(walk, value)
    elif isinstance(value, types.FunctionType):
        if has_run(walk, value):
            walk.pending.append(functools.partial(expand_function, walk, walk.root(value, path, Kind.OBJECT)))
        elif _has_tags(walk, value) and _is_own(value):
            walk.pending.append(functools.partial(walk.add_instance_dict, walk.root(value, path, Kind.OBJECT)))
    elif kinds.has_inside(value) and kinds.can_weakref(value):
        walk.pending.append(functools.partial(walk.expand, walk.root(value, path, Kind.OBJECT), None))


def _add_class(walk: "SlotWalk", value: type) -> None:
    walk.classes.add(id(value))
    names = walk.names
    for cls in (*value.__mro__, *type(value).__mro__):  # a metaclass has a say in `cls()` and `cls.name`
        if id(cls) in walk.rooted:
            continue
        if not libraries.is_library_module(str(cls.__module__)):
            walk.pending.append(functools.partial(_expand_class, walk, walk.root(cls, cls.__name__, Kind.OBJECT)))
        elif keys := libraries.guarded_members(cls, names.codes, names.loaded, names.own):
            slot = walk.root(cls, cls.__name__, Kind.OBJECT)
            inner = walk.place(slot, "namespace", None, children.class_namespace(cls), f"vars({slot.path})")
            inner.kind, inner.keys = Kind.DICT, keys
            walk.pending.append(functools.partial(hidden.add_library_entries, walk, inner, slot.path))


def _add_library_namespace(
    walk: "SlotWalk", namespace: dict[str, Any], read: set[str], *, is_whole: bool = False
) -> None:
    """With `is_whole`, whatever the library did not put there itself is guarded."""
    if is_whole:
        keys = libraries.foreign_entries(namespace, read)
    else:
        keys = libraries.guarded_entries(namespace, read, walk.names.own)
    keys |= {"current_thread"} & read if namespace is vars(threading) else set()
    if keys and (slot := _root_namespace(walk, namespace, keys)):
        walk.pending.append(functools.partial(hidden.add_library_entries, walk, slot, slot.path))


def _is_own(function: Any) -> bool:
    """Whether it is the program's, or wraps one that is, as what `singledispatch` returns does."""
    code = getattr(vars(function).get("__wrapped__"), "__code__", function.__code__)
    return not (is_library(code.co_filename) and is_library(function.__code__.co_filename))


def _has_tags(walk: "SlotWalk", function: types.FunctionType) -> bool:
    """Whether the call may use attributes that were set on `function`, or may be."""
    if types.FunctionType in walk.names.tagged and not is_library(function.__code__.co_filename):
        return True
    return not walk.attributes.isdisjoint(vars(function))


def has_run(walk: "SlotWalk", function: types.FunctionType) -> bool:
    if walk.names.traced and not is_library(file := function.__code__.co_filename):
        if walk.names.traced_names and is_installed(file):
            walk.names.add_if_traced(function)
            return True
        _assume_traced(walk, function.__code__, function.__globals__)
    return id(function.__code__) in walk.names.codes or id(function.__code__) in walk.inlined


def _assume_traced(walk: "SlotWalk", code: types.CodeType, namespace: dict[str, Any]) -> None:
    mentions = walk.names.add(code, namespace)
    if mentions.reflected or mentions.naming_variables:
        walk.names.reflected.add(torch.nn.Module)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _assume_traced(walk, inner, namespace)


def add_namespace(walk: "SlotWalk", namespace: dict[str, Any], read: frozenset[str], path: str | None = None) -> None:
    if slot := _root_namespace(walk, namespace, read, path):
        walk.pending.append(functools.partial(walk.add_attributes, slot, slot.path, is_global=path is None))


def _root_namespace(
    walk: "SlotWalk", namespace: dict[str, Any], read: frozenset[str], path: str | None = None
) -> Slot | None:
    """Its slot, if that lacked some of the names in `read`."""
    slot = walk.rooted.get(id(namespace))
    if slot is None:
        own = namespace is getattr(inspect.unwrap(walk.subject.function), "__globals__", None)
        slot = walk.root(namespace, "" if own else path or str(namespace.get("__name__", "globals")), Kind.DICT)
        slot.keys = frozenset()
    if slot.keys is None or read <= slot.keys:
        return None
    slot.keys |= read
    return slot


def _expand_class(walk: "SlotWalk", slot: Slot) -> None:
    namespace = walk.place(slot, "namespace", None, children.class_namespace(slot.value), f"vars({slot.path})")
    namespace.kind = Kind.DICT
    whole, traced = slot.value in walk.names.reflected, _TRACED_METHODS if walk.names.traced else ()
    methods = {
        name
        for name, value in namespace.value.items()
        if (isinstance(value, types.FunctionType) and (id(value.__code__) in walk.names.codes or name in traced))
        or (whole and not name.startswith("_"))
    }
    if not libraries.is_installed_class(slot.value):  # a descriptor that it gains would take a store, too
        methods |= _OPERATORS | (walk.names.stored - namespace.value.keys())
    namespace.keys = walk.attributes | methods if methods - walk.attributes else walk.attributes
    walk.add_attributes(namespace, slot.path)


def expand_function(walk: "SlotWalk", slot: Slot) -> None:
    function = slot.value
    walk.entered.add(id(function.__code__))
    walk.add(slot, "attr", "__code__", function.__code__, f"{slot.path}.__code__")
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            walk.add(slot, "attr", name, getattr(function, name), f"{slot.path}.{name}")
    if _has_tags(walk, function):
        walk.add_instance_dict(slot)
    if function.__closure__:
        closure = walk.place(slot, "attr", "__closure__", function.__closure__, f"{slot.path}.__closure__")
        closure.kind = Kind.SEQUENCE
        for at, (name, cell) in enumerate(children.cells(function)):
            if id(cell) not in walk.seen:  # a function's cells are fixed, so one path to each is enough
                walk.seen[id(cell)] = inner = walk.place(closure, "item", at, cell, f"cell {name}")
                inner.kind = Kind.OBJECT
                read = name in walk.names.keys
                contents = attribute(cell, "cell_contents")
                walk.add(inner, "attr", "cell_contents", contents, name, walk.names.keys.get(name), read=read)


def add_stray_closures(walk: "SlotWalk") -> None:
    """Functions that have run though no slot leads to them: one that was registered as an op's kernel, say."""
    names = walk.names
    for key in [key for key in list(names.closures) if key not in walk.entered and key not in names.nested]:
        if (found := names.closures[key]) is None:
            holders = gc.get_referrers(code := names.codes[key])
            functions = (each for each in holders if type(each) is types.FunctionType and each.__code__ is code)
            found = names.closures[key] = [*map(weakref.ref, functions)]
        for function in filter(None, (reference() for reference in found)):
            add_region(walk, function, function.__name__)


def look_behind(walk: "SlotWalk", value: Any, path: str) -> None:
    """A value may be of the program's own class, and an enum's member has attributes."""
    cls = type(value)
    if issubclass(cls, tuple | frozenset) and not are_atoms(value):
        for at, item in enumerate(value):
            if type(item) not in children.ATOMS:
                look_behind(walk, item, f"{path}[{at}]")
    if walk.subject.has_state and not libraries.is_library_module(str(cls.__module__)):
        add_region(walk, cls, cls.__name__)
        if isinstance(value, enum.Enum):
            add_namespace(walk, vars(value), walk.attributes, f"{cls.__name__}.{value._name_}")
        elif isinstance(attributes := children.attribute(value, "__dict__"), dict) and attributes:
            add_namespace(walk, attributes, walk.attributes, path)


def add_cached(walk: "SlotWalk", slot: Slot) -> None:
    """An `lru_cache` that takes arguments. What it holds is known by identity."""
    entries = memoized.cache_entries(slot.value)
    walk.add(slot, "read", memoized.StillCached(entries), True, f"{slot.path}.cache_info()")
    results = [result for _, result in entries]
    for result in results:
        if type(result) is tuple:
            results += result
        elif issubclass(type(result), (dict, list, set, np.ndarray)):  # these have no region of their own
            holder = walk.root({"...": result}, f"{slot.path}()", Kind.DICT)
            holder.is_fixed = True
            walk.expand(holder, None)
        elif not (is_value(result) or issubclass(type(result), torch.Tensor)):
            add_region(walk, result, f"{slot.path}(...)")
