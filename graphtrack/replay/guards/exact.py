"""Writes the checks that a later call finds in every slot what the captured call found."""

import collections
import enum
import threading
import types
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from graphtrack.compat import dynamo, modes, object_layout
from graphtrack.memory.collector import uncollected
from graphtrack.observe.source import Source, commas
from graphtrack.replay.guards.fast_check import Region, TensorTripwire, Tripwire
from graphtrack.replay.state import slots
from graphtrack.replay.state.slots import ABSENT, SEQUENCES, Kind, Slot, attribute, class_namespace, same_value
from graphtrack.replay.state.snapshot import Snapshot

_CONTAINERS = (Kind.DICT, Kind.SEQUENCE, Kind.OBJECT)
_WORTH_A_TRIPWIRE = 16  # tensors
MISS = object()  # what a graph's function returns for a call that is not its own


@dataclass(slots=True)
class Uses:
    """What a graph does with the tensors and arrays in the slots, by their `id`. All have their layout guarded."""

    by_pointer: set[int] = field(default_factory=set)
    by_value: set[int] = field(default_factory=set)
    padded: set[int] = field(default_factory=set)  # guarded by the staging plan that their layout selects
    replaced: set[Slot] = field(default_factory=set)  # slots whose values the call replaces
    stored_into: set[Slot] = field(default_factory=set)  # the containers that it changes


class Reader:
    """Gives each slot a variable in a generated function, the first time that it is asked for."""

    def __init__(self, source: Source, snapshot: Snapshot) -> None:
        self.source = source
        self._variables: dict[object, str] = {snapshot.args: "args", snapshot.kwargs: "kwargs"}

    def __call__(self, slot: Slot) -> str:
        if slot not in self._variables:
            self._variables[slot] = self.source.read(self._expression(slot))
        return self._variables[slot]

    def unpack(self, arguments: Slot) -> None:
        """Read all positional arguments at once, which also checks their number."""
        variables = [self.source.variable() for _ in arguments.value]
        self.source.checks.append(f"({commas(variables)}) = {self(arguments)}")
        self._variables.update({slot: variables[slot.key] for slot in arguments.children.values()})

    def _expression(self, slot: Slot) -> str:
        constant = self.source.constant
        if slot.parent is None:
            return constant(slot.value) if slot.kind is Kind.DICT else f"{constant(weakref.ref(slot.value))}()"
        parent = self(slot.parent)
        if slot.step == "nth":
            if (slot.parent, "values") not in self._variables:
                self._variables[slot.parent, "values"] = self.source.read(f"[*{parent}.values()]")
            parent = self._variables[slot.parent, "values"]
        return expression(slot, parent, constant)


def contents(value: Any) -> bytes:
    """The bytes of a small array or CPU tensor."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value.tolist()).encode()


@uncollected()
def write_guards(read: Reader, snapshot: Snapshot, uses: Uses, vocabulary: set[str]) -> list[object]:
    """Add the checks to the reader's source. Returns the objects whose death must end the graph."""
    source = read.source
    read.unpack(snapshot.args)
    names = [*snapshot.kwargs.value]
    source.require(f"[*kwargs] == {source.constant(names)}" if names else "not kwargs")
    arguments = [slot for root in (snapshot.args, snapshot.kwargs) for slot in root.subtree() if slot is not root]
    _write_checks(read, arguments, uses)
    source.require(f"{source.constant(dynamo.global_state_check())}()")
    for getter in modes.getters(vocabulary):
        source.require(f"{source.constant(getter)}() == {source.constant(getter())}")

    regions: list[Region] = []
    inline: list[Slot] = []
    for root in snapshot.regions:
        watched: list[tuple[Slot, int]] = []
        _split(root, 0, uses, watched, inline)
        regions.append(_region(snapshot, watched, uses))
    if regions:
        source.require(f"{source.constant(Tripwire(regions).holds)}()")
    _write_checks(read, inline, uses)
    _write_distinctness(read, snapshot, uses.stored_into)
    held = [slot.value for slot in snapshot.slots if slot.kind is Kind.IDENTITY or slot.parent is None]
    return [value for value in held if type(value).__weakrefoffset__ and not _is_permanent(value)]


def _is_permanent(value: object) -> bool:
    """Built-in methods are made anew at each lookup, so a weak reference to one is of no use."""
    return isinstance(value, dict | type(len))


def _split(slot: Slot, stage: int, uses: Uses, watched: list[tuple[Slot, int]], inline: list[Slot]) -> None:
    """Sort a region's slots into those that the tripwire can watch, and those to check on every call."""
    value = slot.value
    if slot.kind is Kind.TENSOR or _is_second_pointer(slot, uses):
        can_watch = id(value) in uses.by_pointer and id(value) not in uses.by_value
        can_watch = can_watch and object_layout.can_watch(value)
    else:
        is_empty_set = type(value) is set and not value and slot.kind is Kind.SET
        can_watch = (is_empty_set or slot.kind not in (Kind.SAME, Kind.ARRAY, Kind.SET)) and slot.step != "read"
        can_watch = can_watch and not isinstance(value, collections.deque | threading.local | torch.Tensor)
    if not can_watch:
        inline += slot.subtree()
        return
    watched.append((slot, stage))
    for child in slot.children.values():
        if slot.kind is Kind.TENSOR:
            inline += child.subtree()
        else:
            _split(child, stage + object_layout.depth(value), uses, watched, inline)


def _is_second_pointer(slot: Slot, uses: Uses) -> bool:
    """A parameter seen again, in an optimizer say: its own address says more cheaply that it is the same."""
    first = slot.first
    return first is not None and id(slot.value) in uses.by_pointer and not (slot.argument or first.argument)


def _region(snapshot: Snapshot, watched: list[tuple[Slot, int]], uses: Uses) -> Region:
    read = Reader(source := Source("check"), snapshot)
    _write_checks(read, [slot for slot, _ in watched], uses, exact=True)
    containers = [(s, stage) for s, stage in watched if s.kind not in (Kind.VALUE, Kind.IDENTITY, Kind.UNREAD)]
    values = [s for s, _ in watched if s.kind is Kind.VALUE and s.parent and s.parent.kind is not Kind.DICT]
    source.body.append(f"return ({commas(read(s) for s, _ in containers)}), ({commas(map(read, values))})")
    return Region(source.build(), tuple(stage for _, stage in containers))


def _write_checks(read: Reader, checked: list[Slot], uses: Uses, *, exact: bool = False) -> None:
    source, tensors = read.source, []
    for slot in checked:
        if slot.write_only and slot in uses.replaced:
            continue
        if slot.kind is Kind.TENSOR or _is_second_pointer(slot, uses):
            tensors += [] if id(slot.value) in uses.padded else [slot]
        else:
            source.require(_CONDITIONS[slot.kind](read, slot, read(slot), source.constant))
    firsts: dict[int, Slot] = {}
    for slot in tensors:  # Dynamo's check fails if it is given one tensor twice
        if (first := firsts.setdefault(id(slot.value), slot)) is not slot:
            source.require(f"{read(slot)} is {read(first)}")
    steady = [s for s in firsts.values() if id(s.value) in uses.by_pointer and object_layout.can_watch(s.value)]
    if exact or len(steady) < _WORTH_A_TRIPWIRE:
        steady = []
    for slot in steady:
        del firsts[id(slot.value)]
    if others := list(firsts.values()):
        check = source.constant(dynamo.tensor_check([slot.value for slot in others]))
        source.require(f"{check}({commas(map(read, others))})")
    if pointers := [slot for slot in others if id(slot.value) in uses.by_pointer]:
        addresses = source.constant(tuple(slot.value.data_ptr() for slot in pointers))
        source.require(f"({commas(f'{read(slot)}.data_ptr()' for slot in pointers)}) == {addresses}")
    if steady:
        holds = source.constant(TensorTripwire([slot.value for slot in steady]).holds)
        source.require(f"{holds}(({commas(map(read, steady))}), ({commas(map(read, others))}))")
    for slot in checked:
        if id(slot.value) in uses.by_value and slot.kind is not Kind.SAME:
            source.require(f"{source.constant(contents)}({read(slot)}) == {source.constant(contents(slot.value))}")


def _write_distinctness(read: Reader, snapshot: Snapshot, stored: set[Slot]) -> None:
    """What were two containers must not be one: the call may store into one and read the other.

    Tensor arguments need no such check, since Dynamo's fails when it is given one tensor twice.
    """
    kinds = {type(slot.value) for slot in stored}
    containers = (slot for slot in snapshot.slots if type(slot.value) in kinds and slot.kind in _CONTAINERS)
    if len(group := [slot for slot in containers if slot.argument or slot in stored]) > 1:
        read.source.require(f"len({{{commas(f'id({read(slot)})' for slot in group)}}}) == {len(group)}")


Constant = Callable[[Any], str]


def _value(read: Reader, slot: Slot, variable: str, constant: Constant) -> str:
    value, name = slot.value, constant(slot.value)
    if value is None or value is ABSENT or isinstance(value, bool | enum.Enum | torch.dtype):
        return f"{variable} is {name}"
    return f"{variable} is {name} or {constant(same_value)}({variable}, {name})"


def _identity(read: Reader, slot: Slot, variable: str, constant: Constant) -> str:
    value = slot.value
    if isinstance(value, type(len)):
        return f"{variable} is {constant(value)} or {constant(value)} == {variable}"
    if type(value).__weakrefoffset__:
        return f"{variable} is {constant(weakref.ref(value))}()"
    return f"{variable} is {constant(value)}"


def _typed(slot: Slot, variable: str, constant: Constant) -> str:
    return f"type({variable}) is {constant(type(slot.value))}"


def _dict(read: Reader, slot: Slot, variable: str, constant: Constant) -> str:
    typed, entries = _typed(slot, variable, constant), slot.value
    if slot.keys is not None:
        return f"{typed} and {_same_keys(variable, slot.keys, entries, constant)}"
    if not entries:
        return f"{typed} and not len({variable})"
    if not all(map(slots.is_value, entries)):
        return f"{typed} and [*map(id, {variable})] == {constant([*map(id, entries)])}"
    return f"{typed} and [*{variable}] == {constant([*entries])}"


def _same_keys(variable: str, keys: frozenset[Any], entries: Collection[Any], constant: Constant) -> str:
    present = keys.intersection(entries)
    if len(keys) <= len(entries):  # a few names in a large namespace; the present ones are read by their own guards
        return f"{variable}.keys().isdisjoint({constant(keys - present)})"
    return f"{constant(keys.intersection)}({variable}) == {constant(present)}"


def _sequence(read: Reader, slot: Slot, variable: str, constant: Constant) -> str:
    typed = _typed(slot, variable, constant)
    return typed if slot.append_only else f"{typed} and len({variable}) == {len(slot.value)}"


def _array(read: Reader, slot: Slot, variable: str, constant: Constant) -> str:
    layout = constant((slot.value.shape, slot.value.strides, slot.value.dtype))
    return (
        f"{_typed(slot, variable, constant)} and ({variable}.shape, {variable}.strides, {variable}.dtype) == {layout}"
    )


def _set(read: Reader, slot: Slot, variable: str, constant: Constant) -> str:
    return f"{_typed(slot, variable, constant)} and {variable} == {constant(slot.value.copy())}"


def _same(read: Reader, slot: Slot, variable: str, constant: Constant) -> str:
    assert slot.first is not None
    return f"{variable} is {read(slot.first)}"


_CONDITIONS: dict[Kind, Callable[[Reader, Slot, str, Constant], str]] = {
    Kind.VALUE: _value,
    Kind.IDENTITY: _identity,
    Kind.SAME: _same,
    # The captured call left it as it was: either it stored the same object, or it stored nothing.
    Kind.UNREAD: lambda read, slot, variable, constant: f"id({variable}) == {constant(id(slot.value))}",
    Kind.ARRAY: _array,
    Kind.SET: _set,
    Kind.DICT: _dict,
    Kind.SEQUENCE: _sequence,
    Kind.OBJECT: lambda read, slot, variable, constant: _typed(slot, variable, constant),
}


def expression(slot: Slot, parent: str, constant: Callable[[Any], str]) -> str:
    """Source that reads `slot`, given a variable that holds its parent."""
    assert slot.parent is not None
    if slot.step == "item":
        if isinstance(slot.parent.value, dict) and type(slot.parent.value) is not dict:
            return f"dict.get({parent}, {constant(slot.key)}, {constant(ABSENT)})"  # no `__missing__`
        base = next(kind for kind in (dict, *SEQUENCES) if isinstance(slot.parent.value, kind))
        if type(slot.parent.value) is not base:
            return f"{constant(base.__getitem__)}({parent}, {slot.key})"
        return f"{parent}[{constant(slot.key)}]"
    if slot.step == "nth":
        return f"{parent}[{slot.key}]"  # the caller passes the list of the dict's values
    if slot.step == "attr":
        if slot.value is ABSENT:
            return f"{constant(attribute)}({parent}, {constant(slot.key)})"
        if slot.key == "__dict__" and isinstance(type(slot.parent.value).__getattribute__, types.FunctionType):
            return f"object.__getattribute__({parent}, '__dict__')"
        return f"{parent}.{slot.key}"  # always an identifier: a member's name, or one of ours
    return f"{constant(class_namespace if slot.step == 'namespace' else slot.key)}({parent})"
