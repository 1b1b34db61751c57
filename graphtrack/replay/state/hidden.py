"""The walk's steps to what no plain attribute or item leads to: C state, TorchScript's objects, members of sets."""

import collections
import queue
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from graphtrack.compat import torchscript
from graphtrack.replay.state import libraries, natives
from graphtrack.replay.state.slots import Kind, Slot, is_value, members_of
from graphtrack.replay.state.snapshot import Transparent

if TYPE_CHECKING:
    from graphtrack.replay.state.walk import SlotWalk

PASS_IT_IN = "Use it outside, and pass the value in."
CONSUMED = (Iterator, queue.Queue, queue.SimpleQueue, np.random.Generator, np.random.RandomState)
NOT_NATIVE = (torch.nn.Module, torch.Tensor, type, types.ModuleType, types.FunctionType, Transparent, *CONSUMED)
_BUILT_IN_FIELDS = (collections.deque, "maxlen"), (BaseException, "args")
_IS_LEAF = natives.NativeField("is_leaf", is_assigned=False)


def add_library_entries(walk: "SlotWalk", slot: Slot, owner: str) -> None:
    for name in sorted(slot.value.keys() & (slot.keys or ())):
        value, path = slot.value.get(name), f"{owner}.{name}"
        if ("item", name) in slot.children:
            continue
        is_stream = slot.value is vars(sys) and name.startswith("std")
        if is_stream or (libraries.is_library_callable(value) and value is not threading.current_thread):
            walk.place(slot, "item", name, value, path).kind = Kind.IDENTITY
        else:
            walk.add(slot, "item", name, value, path)


def add_members(walk: "SlotWalk", slot: Slot) -> None:
    for at, member in enumerate(members_of(slot.value)):
        if id(member) not in walk.seen and id(member) not in walk.rooted and not libraries.is_registered(member):
            walk.add(slot, "member", at, member, f"list({slot.path})[{at}]")


def add_native_fields(walk: "SlotWalk", slot: Slot) -> None:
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


def add_built_in_fields(walk: "SlotWalk", slot: Slot) -> None:
    # A replay repeats an `append` as such, and any other change to a deque as the items that it left.
    may_drop_items = issubclass(type(slot.value), collections.deque) and not slot.append_only
    for base, name in _BUILT_IN_FIELDS:
        if issubclass(type(slot.value), base) and (name in walk.names.own or may_drop_items):
            read = natives.NativeField(name, name in walk.names.assigned)
            walk.add(slot, "read", read, read(slot.value), f"{slot.path}.{name}")


def add_history(walk: "SlotWalk", slot: Slot) -> None:
    """How a tensor that is new in each call came about, if a backward or the program's own code asks."""
    names = walk.names
    if "is_leaf" in names.own or "grad_fn" in names.own or (names.runs_backward and slot.value.requires_grad):
        walk.add(slot, "read", _IS_LEAF, slot.value.is_leaf, f"{slot.path}.is_leaf")


def add_script(walk: "SlotWalk", owner: Slot, read: Callable[[Any], Any], path: str) -> None:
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


def is_used(walk: "SlotWalk", slot: Slot) -> bool:
    """`x.data` somewhere in the call says nothing about an iterator in `loader.data`."""
    owner = slot.parent and slot.parent.parent
    if not hasattr(torch.Tensor, name := str(slot.key)) or "next" in walk.names.own or owner is None:
        return True
    ways = ("", "self", owner.path.rpartition(".")[2].partition("#")[0])
    return any((way, name) in walk.names.owners for way in ways)
