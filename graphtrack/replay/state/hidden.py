"""The walk's steps to what no plain attribute or item leads to: C state, caches, members of sets, stray closures."""

import collections
import enum
import gc
import queue
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from graphtrack.compat import torchscript
from graphtrack.observe import children
from graphtrack.replay.state import libraries, memoized, natives
from graphtrack.replay.state.mentions import Keys
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import Kind, Slot, Step, is_value, members_of
from graphtrack.replay.state.snapshot import Subject, Transparent

PASS_IT_IN = "Use it outside, and pass the value in."
CONSUMED = (Iterator, queue.Queue, queue.SimpleQueue, np.random.Generator, np.random.RandomState)
NOT_NATIVE = (torch.nn.Module, torch.Tensor, type, types.ModuleType, types.FunctionType, Transparent, *CONSUMED)
_BUILT_IN_FIELDS = (collections.deque, "maxlen"), (BaseException, "args")


class Walker(Protocol):
    """The walk in `walk.py`, as these steps see it."""

    subject: Subject
    names: Names
    attributes: frozenset[str]
    seen: dict[int, Slot]
    rooted: dict[int, Slot]
    entered: set[int]
    scripts: set[int]

    def root(self, value: object, path: str, kind: Kind) -> Slot: ...
    def region(self, value: Any, path: str) -> None: ...
    def namespace(self, namespace: dict[str, Any], read: frozenset[str], path: str | None = None) -> None: ...
    def place(self, parent: Slot, step: Step, key: Any, value: Any, path: str) -> Slot: ...
    def add(self, parent: Slot, step: Step, key: Any, value: Any, path: str) -> None: ...
    def expand(self, slot: Slot, keys: Keys) -> None: ...
    def refuse(self, cause: str, remedy: str, path: str = "") -> None: ...


def add_stray_closures(walk: Walker) -> None:
    """Functions that have run though no slot leads to them: one that was registered as an op's kernel, say."""
    names = walk.names
    for key in [key for key in list(names.closures) if key not in walk.entered and key not in names.nested]:
        if (found := names.closures[key]) is None:
            holders = gc.get_referrers(code := names.codes[key])
            functions = (each for each in holders if type(each) is types.FunctionType and each.__code__ is code)
            found = names.closures[key] = [*map(weakref.ref, functions)]
        for function in filter(None, (reference() for reference in found)):
            walk.region(function, function.__name__)


def add_library_entries(walk: Walker, slot: Slot, owner: str) -> None:
    for name in sorted(slot.value.keys() & (slot.keys or ())):
        value, path = slot.value.get(name), f"{owner}.{name}"
        if ("item", name) in slot.children:
            continue
        if libraries.is_library_callable(value) and value is not threading.current_thread:
            walk.place(slot, "item", name, value, path).kind = Kind.IDENTITY
        else:
            walk.add(slot, "item", name, value, path)


def look_behind(walk: Walker, value: Any, path: str) -> None:
    """A value may be of the program's own class, and an enum's member has attributes."""
    cls = type(value)
    if issubclass(cls, tuple | frozenset):
        for at, item in enumerate(value):
            if type(item) not in children.ATOMS:
                look_behind(walk, item, f"{path}[{at}]")
    if walk.subject.has_state and not libraries.is_library_module(str(cls.__module__)):
        walk.region(cls, cls.__name__)
        if isinstance(value, enum.Enum):
            walk.namespace(vars(value), walk.attributes, f"{cls.__name__}.{value._name_}")
        elif isinstance(attributes := children.attribute(value, "__dict__"), dict) and attributes:
            walk.namespace(attributes, walk.attributes, path)


def add_members(walk: Walker, slot: Slot) -> None:
    for at, member in enumerate(members_of(slot.value)):
        if id(member) not in walk.seen and id(member) not in walk.rooted and not libraries.is_registered(member):
            walk.add(slot, "member", at, member, f"list({slot.path})[{at}]")


def add_native_fields(walk: Walker, slot: Slot) -> None:
    value, names = slot.value, walk.names
    if issubclass(type(value), NOT_NATIVE):
        return
    if torchscript.has_script_object(value) and not (slot.parent and slot.parent.key == "__dict__"):
        add_script(walk, slot, torchscript.script_object, slot.path)
    for name in natives.fields(natives.native_bases(type(value)), names.own):
        read, path = natives.NativeField(name, name in names.assigned), f"{slot.path}.{name}"
        if is_value(found := read(value)) or found is read(value):
            walk.add(slot, "read", read, found, path)
        elif type(found) in (list, tuple, dict):
            walk.add(slot, "view", read, found, path)
        elif is_used(walk, slot):
            walk.refuse(f"it uses `{path}`, which C code makes anew each time", PASS_IT_IN, path)


def add_built_in_fields(walk: Walker, slot: Slot) -> None:
    for base, name in _BUILT_IN_FIELDS:
        if issubclass(type(slot.value), base) and name in walk.names.own:
            read = natives.NativeField(name, name in walk.names.assigned)
            walk.add(slot, "read", read, read(slot.value), f"{slot.path}.{name}")


def add_script(walk: Walker, owner: Slot, read: Callable[[Any], Any], path: str) -> None:
    if hash(found := read(owner.value)) in walk.scripts:
        return
    walk.scripts.add(hash(found))
    slot = walk.place(owner, "view", read, found, f"vars({path})")
    slot.kind = Kind.OBJECT
    attributes, submodules = torchscript.script_fields(found)
    for field in attributes:
        if is_value(value := field(found)) or isinstance(value, torch.Tensor):
            walk.add(slot, "read", field, value, f"{path}.{field.name}")
        elif type(value) in (list, tuple, dict):
            walk.add(slot, "view", field, value, f"{path}.{field.name}")
    for field in submodules:
        add_script(walk, slot, field, f"{path}.{field.name}")


def add_cached(walk: Walker, slot: Slot) -> None:
    """An `lru_cache` that takes arguments. What it holds is known by identity."""
    entries = memoized.cache_entries(slot.value)
    walk.add(slot, "read", memoized.StillCached(entries), True, f"{slot.path}.cache_info()")
    results = [result for _, result in entries]
    for result in results:
        if type(result) is tuple:
            results += result
        elif issubclass(type(result), (dict, list, set, np.ndarray)):  # these have no region of their own
            walk.expand(walk.root({"...": result}, f"{slot.path}()", Kind.DICT), None)
        elif not (is_value(result) or issubclass(type(result), torch.Tensor)):
            walk.region(result, f"{slot.path}(...)")


def is_used(walk: Walker, slot: Slot) -> bool:
    """`x.data` somewhere in the call says nothing about an iterator in `loader.data`."""
    owner = slot.parent and slot.parent.parent
    if not hasattr(torch.Tensor, name := str(slot.key)) or "next" in walk.names.own or owner is None:
        return True
    ways = ("", "self", owner.path.rpartition(".")[2].partition("#")[0])
    return any((way, name) in walk.names.owners for way in ways)
