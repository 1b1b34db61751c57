"""The guards which say that a later call finds in every slot what the captured call found."""

import collections
import copy
import enum
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch

from graphtrack.compat import dynamo, modes, nn_modules, object_layout
from graphtrack.compat.address_check import AddressCheck
from graphtrack.compat.dict_tables import WHOLE, DictUse
from graphtrack.compat.references import can_weakref
from graphtrack.observe.source import Lookup, Variable
from graphtrack.replay.guards.conditions import Guard, RegionGuards
from graphtrack.replay.guards.fast_check import Nesting
from graphtrack.replay.state.hints import contents
from graphtrack.replay.state.lookups import ARGS, KWARGS, Lookups, address_of
from graphtrack.replay.state.slots import ABSENT, PLAIN_DICTS, Kind, Slot, is_value, same_value
from graphtrack.replay.state.snapshot import Snapshot

_CONTAINERS = (Kind.DICT, Kind.SEQUENCE, Kind.OBJECT, Kind.LAZY)
_LEAVES = (Kind.VALUE, Kind.IDENTITY, Kind.UNREAD)
_UNWATCHED_KINDS = (Kind.SAME, Kind.ARRAY, Kind.SET, Kind.LAZY)
_UNWATCHED_TYPES: tuple[type, ...] = (collections.deque, threading.local, torch.Tensor, *weakref.ProxyTypes)
_WORTH_A_FAST_CHECK = 16  # tensors
_VALUES, _EMPTY_DICTS = 16, 3  # in one container, from which they share a guard
_BUILT_IN = type(len)


class SlotUses(NamedTuple):
    """What a graph does with the slots. Tensors and arrays go by their `id`, and all have their layout guarded."""

    by_pointer: Collection[int] = ()
    by_value: Collection[int] = ()
    padded: Collection[int] = ()  # guarded by the staging plan that their layout selects
    replaced: Collection[Slot | None] = ()  # slots whose values the call replaces
    stored_into: Collection[Slot] = ()  # the containers that it changes
    tied: Collection[int] = ()  # weights in several slots, whose gradients a new weight at one address would not share
    may_store: bool = False  # its code has stores, which may have changed nothing this time


def slot_guards(snapshot: Snapshot, find: Lookups, uses: SlotUses, vocabulary: set[str]) -> Iterator[Guard]:
    """`vocabulary` has the names of the call's functions and ops, which say what settings concern it."""
    yield Guard("arity", (ARGS, len(snapshot.args.value)))
    yield Guard("keywords", (KWARGS, names)) if (names := [*snapshot.kwargs.value]) else Guard("empty", (KWARGS,))
    arguments = [slot for root in (snapshot.args, snapshot.kwargs) for slot in root.subtree() if slot is not root]
    yield from _guards_of(arguments, find, uses)
    yield Guard("holds", (dynamo.global_state_check(),))
    yield from (Guard("setting", (getter, getter())) for getter in modes.getters(vocabulary))
    inline: list[Slot] = []
    twins = (slot for slot in snapshot.of_kind(Kind.SAME) if _is_tensor(slot, uses) and slot.value.requires_grad)
    uses = uses._replace(tied={id(slot.value) for slot in twins})
    if snapshot.regions:
        yield Guard("state", tuple(_region(root, find, uses, inline) for root in snapshot.regions))
    yield from _guards_of(inline, find, uses)
    # A slot that the call left as it was may have been given that very object again, from another slot.
    if unread := [slot for slot in snapshot.of_kind(Kind.UNREAD) if slot not in uses.replaced]:
        holders = {id(slot.value): slot for slot in snapshot.of_kind(*_CONTAINERS, Kind.SET) if slot.parent}
        yield from (Guard("same", (find[s], find[holders[id(s.value)]])) for s in unread if id(s.value) in holders)
    # What were two containers must not be one: the call may store into one and read the other.
    # Tensor arguments need no such guard, since Dynamo's fails when it is given one tensor twice.
    types = {type(slot.value) for slot in uses.stored_into}
    containers = (slot for slot in snapshot.slots if type(slot.value) in types and slot.kind in _CONTAINERS)
    written = [slot for slot in containers if slot.argument or slot in uses.stored_into]
    # Of a large container, little else is guarded that would tell it from another.
    if len(group := [find[slot] for slot in dict.fromkeys([*written, *snapshot.of_kind(Kind.LAZY)])]) > 1:
        yield Guard("distinct", (len(group), *group))
    if uses.stored_into or uses.may_store:
        given, kept = _lookalikes(snapshot, arguments)
        if kept:
            yield Guard("disjoint", tuple(Lookup("tuple", tuple(find[s] for s in each)) for each in (given, kept)))


def _lookalikes(snapshot: Snapshot, arguments: list[Slot]) -> tuple[list[Slot], list[Slot]]:
    """The containers among the arguments, and those in the state that a later call could pass for one of them."""
    given = [slot for slot in arguments if slot.argument and _can_be_passed(slot)]
    shapes, types = {*map(_shape, given)}, {type(slot.value) for slot in given}
    alike = (s for s in snapshot.slots if type(s.value) in types and not s.argument and _can_be_passed(s))
    kept = [s for s in alike if (shape := _shape(s))[1] is None or shape in shapes or (shape[0], None) in shapes]
    types = {type(slot.value) for slot in kept}
    return [slot for slot in given if type(slot.value) in types], kept


def _can_be_passed(slot: Slot) -> bool:
    is_namespace = (
        slot.step == "namespace" or slot.key == "__dict__" or (slot.parent is None and slot.kind is Kind.DICT)
    )
    is_mutable = slot.kind in _CONTAINERS and not issubclass(type(slot.value), tuple)
    return is_mutable and not is_namespace and slot.key not in nn_modules.BOOKKEEPING


def _shape(slot: Slot) -> tuple[type, frozenset[object] | None]:
    """With its keys or positions, if the guards fix those."""
    is_whole = slot.kind in (Kind.DICT, Kind.SEQUENCE) and slot.keys is None and not slot.append_only
    return type(slot.value), frozenset(slot.children) if is_whole else None


def known_objects(snapshot: Snapshot) -> Iterator[tuple[weakref.ref[object], str]]:
    """The objects that the guards know by identity, with their names. A graph must end when one of them dies."""
    known = {id(s.value): s for s in reversed(snapshot.slots) if s.parent is None or s.kind is Kind.IDENTITY}
    for slot in known.values():
        # Built-in methods are made anew at each lookup, so a weak reference to one is of no use.
        if not isinstance(slot.value, (dict, _BUILT_IN)) and can_weakref(slot.value):
            yield weakref.ref(slot.value), f"`{slot.path}`"


def _region(root: Slot, find: Lookups, uses: SlotUses, inline: list[Slot]) -> RegionGuards:
    """Those of a region's slots that the fast check cannot watch are added to `inline`."""
    watched: dict[Slot, None] = {}
    _sort_out(root, uses, watched, inline)
    single, numbers, grouped = dict(watched), dict[Slot | None, int]({None: 0}), list[Guard]()
    containers, values, empties = list[Variable](), list[Variable](), list[Variable]()
    places, more_places = list[Nesting](), list[Nesting]()
    for slot in watched:
        if slot not in single:
            continue
        if (kind := slot.kind) not in _LEAVES:
            containers.append(find[slot])
            places.append(Nesting(numbers[slot.parent], _dict_use(slot, uses, watched)))
            numbers[slot] = len(places)
            for guard, members in _groups(slot, find, watched) if len(slot.children) >= _EMPTY_DICTS else ():
                grouped.append(guard)
                (values if guard.kind == "values" else empties).append(guard.args[0])
                more_places += [Nesting(numbers[slot], WHOLE)] * (0 if guard.kind == "values" else len(members))
                for member in members:
                    del single[member]
        elif (kind is Kind.VALUE or (kind is Kind.IDENTITY and type(slot.value) is _BUILT_IN)) and _is_guarded(
            slot, uses
        ):
            values.append(find[slot])
    guards = *_guards_of(single, find, uses, exact=True), *grouped
    return RegionGuards(guards, tuple(containers), tuple(empties), (*places, *more_places), tuple(values))


def _groups(parent: Slot, find: Lookups, watched: Collection[Slot]) -> Iterator[tuple[Guard, list[Slot]]]:
    """One guard for many items of a container: a table's numbers, or a module's empty dicts, of which it has six."""
    if type(parent.value) not in (dict, list, tuple):
        return
    values, empties = list[Slot](), list[Slot]()
    for slot in parent.children.values():
        if slot.step == "item" and not slot.write_only and slot in watched:
            if slot.kind is Kind.VALUE:
                values.append(slot)
            elif slot.kind is Kind.DICT and type(slot.value) in PLAIN_DICTS and not (slot.value or slot.children):
                empties += [slot] if slot.keys is None else ()
    if len(values) >= _VALUES:
        expected = tuple([slot.value for slot in values])
        yield Guard("values", (_items(find[parent], values), expected, operator.is_, same_value)), values
    if len(empties) >= _EMPTY_DICTS:
        yield Guard("empty dicts", (_items(find[parent], empties), [type(slot.value) for slot in empties])), empties


def _items(container: Variable, slots: list[Slot]) -> Lookup:
    return Lookup(operator.itemgetter(*[slot.key for slot in slots]), (container,))


def _dict_use(slot: Slot, uses: SlotUses, watched: Collection[Slot]) -> DictUse:
    if slot.keys is None:
        return WHOLE
    keys = [s.key for s in slot.children.values() if s in watched and (not s.write_only or _is_guarded(s, uses))]
    return DictUse(slot.keys, frozenset(keys))


def _is_guarded(slot: Slot, uses: SlotUses) -> bool:
    return not (slot.write_only and slot in uses.replaced)


def _sort_out(slot: Slot, uses: SlotUses, watched: dict[Slot, None], inline: list[Slot]) -> None:
    """Add each slot of a subtree to `watched` if the fast check can watch it, and otherwise to `inline`."""
    value, kind = slot.value, slot.kind
    if is_tensor := _is_tensor(slot, uses):
        can_watch = id(value) in uses.by_pointer and id(value) not in uses.by_value and object_layout.can_watch(value)
    else:
        can_watch = kind not in _UNWATCHED_KINDS or (type(value) is set and not value and kind is Kind.SET)
        can_watch = can_watch and slot.step not in ("read", "view") and not slot.append_only
        can_watch = can_watch and (type(value) in PLAIN_DICTS or not issubclass(type(value), _UNWATCHED_TYPES))
    if not can_watch:
        inline += slot.subtree()
        return
    watched[slot] = None
    if is_tensor or kind in _LEAVES:
        inline += [*slot.subtree()][1:] if slot.children else ()
        return
    for child in slot.children.values():
        is_plain = child.kind is Kind.VALUE or (child.kind is Kind.DICT and type(child.value) in PLAIN_DICTS)
        if is_plain and child.step == "item" and not child.children:  # as most are
            watched[child] = None
        else:
            _sort_out(child, uses, watched, inline)


def _is_tensor(slot: Slot, uses: SlotUses) -> bool:
    """So is a parameter seen again, in an optimizer say: its own address says more cheaply that it is the same."""
    if (first := slot.first) is None:
        return slot.kind is Kind.TENSOR
    return id(slot.value) in uses.by_pointer and not (slot.argument or first.argument)


def _guards_of(slots: Collection[Slot], find: Lookups, uses: SlotUses, *, exact: bool = False) -> Iterator[Guard]:
    tensors: dict[int, Slot] = {}
    for slot in slots:
        if not _is_guarded(slot, uses):
            continue
        if id(slot.value) in uses.tied:
            yield Guard("id", (find[slot], id(slot.value)))  # `swap_tensors` takes none that has a weak reference
        if not _is_tensor(slot, uses):
            yield _GUARDS[slot.kind](slot, find)
        elif id(slot.value) not in uses.padded and (first := tensors.setdefault(id(slot.value), slot)) is not slot:
            yield Guard("same", (find[slot], find[first]))  # Dynamo's check fails if it is given one tensor twice
    if not (tensors or uses.by_value):
        return
    steady = [
        s for key, s in tensors.items() if not exact and key in uses.by_pointer and object_layout.can_watch(s.value)
    ]
    steady = steady if len(steady) >= _WORTH_A_FAST_CHECK else []
    for slot in steady:
        del tensors[id(slot.value)]
    if others := tuple(find[slot] for slot in tensors.values()):
        yield Guard("holds", (dynamo.tensor_check([slot.value for slot in tensors.values()]), *others))
    if pointers := [slot for key, slot in tensors.items() if key in uses.by_pointer]:
        addresses = tuple(slot.value.data_ptr() for slot in pointers)
        yield Guard("addresses", (addresses, *(address_of(find[slot]) for slot in pointers)))
    if values := [slot.value for slot in steady]:  # the same objects on most calls: a cache, or weights
        holds = AddressCheck([value.data_ptr() for value in values], dynamo.tensor_check(values)).__call__
        yield Guard("holds", (holds, Lookup("tuple", tuple(find[slot] for slot in steady)), Lookup("tuple", others)))
    for slot in slots if uses.by_value else ():
        if id(slot.value) in uses.by_value and slot.kind is not Kind.SAME:
            yield Guard("contents", (find[slot], contents(slot.value), contents))


def _value(slot: Slot, find: Lookups) -> Guard:
    value = slot.value
    if value is None or value is ABSENT or isinstance(value, (bool, enum.Enum, torch.dtype)):
        return Guard("same", (find[slot], value))
    return Guard("value", (find[slot], value, same_value))


def _identity(slot: Slot, find: Lookups) -> Guard:
    if isinstance(slot.value, type(len)):
        return Guard("builtin", (find[slot], slot.value))
    if can_weakref(slot.value):
        return Guard("identity", (find[slot], weakref.ref(slot.value)))
    return Guard("same", (find[slot], slot.value))


def _typed(kind: str, slot: Slot, find: Lookups, *expected: object) -> Guard:
    return Guard(kind, (find[slot], type(slot.value), *expected))


def _dict(slot: Slot, find: Lookups) -> Guard:
    entries, keys = slot.value, slot.keys
    if keys is not None:
        if len(keys) <= len(entries):  # a few names in a large namespace; the present ones have guards of their own
            return _typed("absent keys", slot, find, keys.difference(entries))
        return _typed("present keys", slot, find, keys, keys.intersection(entries))
    if not entries:
        return Guard("length", (find[slot], type(entries), 0))
    return _members(slot, find)


def _array(slot: Slot, find: Lookups) -> Guard:
    array = slot.value
    dtype = copy.deepcopy(array.dtype) if array.dtype.names else array.dtype  # fields can be renamed in place
    return _typed("array layout", slot, find, (array.shape, array.strides, dtype))


def _members(slot: Slot, find: Lookups) -> Guard:
    """A dict's keys or a set's items, in their order."""
    if isinstance(slot.value, bytearray):
        return _typed("equal", slot, find, slot.value.copy())
    if all(type(member) is str for member in slot.value):
        return _typed("keys", slot, find, [*slot.value])
    if all(is_value(member) or issubclass(type(member), type) for member in slot.value):  # 1 == 1.0
        return _typed("members", slot, find, [*slot.value], operator.is_, same_value)
    return _typed("key ids", slot, find, [*map(id, slot.value)])  # holding them would keep them alive


_GUARDS: dict[Kind, Callable[[Slot, Lookups], Guard]] = {
    Kind.VALUE: _value,
    Kind.IDENTITY: _identity,
    Kind.SAME: lambda slot, find: Guard("same", (find[slot], find[slot.first or slot])),
    # The captured call left it as it was: either it stored the same object, or it stored nothing.
    Kind.UNREAD: lambda slot, find: Guard("id", (find[slot], id(slot.value))),
    Kind.ARRAY: _array,
    Kind.SET: _members,
    Kind.DICT: _dict,
    Kind.SEQUENCE: lambda s, find: (
        _typed("type", s, find) if s.append_only else _typed("length", s, find, len(s.value))
    ),
    Kind.OBJECT: lambda slot, find: _typed("type", slot, find),
    Kind.LAZY: lambda slot, find: _typed("type", slot, find),
}
