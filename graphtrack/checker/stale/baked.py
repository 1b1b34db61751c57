"""At the end of a capture: the slots that the graph has baked in, and those that its Python advanced."""

import enum
import functools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from graphtrack.checker.captures import CheckingObserver
from graphtrack.checker.stale.expressions import Role
from graphtrack.checker.stale.host_tensors import Elements, elements
from graphtrack.checker.stale.places import WHOLE, place_of
from graphtrack.checker.stale.read_walk import ReadWalk
from graphtrack.checker.stale.reads import GENERATORS, Read, Reads, Sighting, sighting
from graphtrack.checker.stale.stale_values import Cause
from graphtrack.compat.references import MODULE_TABLES
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording
from graphtrack.observe import sites
from graphtrack.replay.state.slots import ABSENT, Kind, Slot, is_value, same_value

# Engines set these around a capture, to tell their code that it is one.
_ABOUT_CAPTURE = re.compile(r"captur|graph|warm_?up|record", re.I)
_COMPUTED_WITH = {Role.OPERAND, Role.KEPT, Role.ITERATED}
_CONVERSIONS = ("aten._to_copy.", "aten.clone.")
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


@dataclass(frozen=True, slots=True)
class Baked:
    """One thing that the captured code took from a slot."""

    cause: Cause
    read: Read
    value: Any = None  # as the code found it
    part: Callable[[Any], Any] | None = None  # takes that from what the slot holds
    path: str = ""  # if it is not the slot's
    outcome: Callable[[Any], Any] | None = None  # of the code's tests, if nothing else of the value matters
    kept: frozenset[int] = frozenset()  # hooks whose ops are in the graph; storages that a rebound slot held


def _outcomes(tests: tuple[tuple[str, Any], ...], is_condition: bool, value: Any) -> tuple[bool, ...]:
    return is_condition and bool(value), *(bool(_OPERATORS[name](value, other)) for name, other in tests)


def _has(item: Any, items: list[Any]) -> bool:
    return any(is_value(each) and each == item for each in items)


def _conversions(recording: Recording) -> dict[int, int]:
    """The storages that were last written as a mere copy, each with its source."""
    storages, found = {view.id: view.storage for view in recording.views}, dict[int, int]()
    for op in recording.ops:
        for view in op.writes:
            found.pop(storages[view], None)
            if op.name.startswith(_CONVERSIONS) and op.reads:
                found[storages[view]] = storages[op.reads[0]]
    return found


def _entry(key: Any, entries: dict[Any, Any]) -> Any:
    return dict.get(entries, key, ABSENT)


def _attribute_or_default(name: str, owner: Any) -> Any:
    own = vars(owner)
    tables = own, *(own.get(table, {}) for table in MODULE_TABLES), *map(vars, type(owner).__mro__)
    return next((table[name] for table in tables if name in table), ABSENT)


def hook_keys(hooks: dict[int, Any] | None) -> tuple[int, ...]:
    return tuple(hooks or ())


def _is_machinery(name: str, value: Any, read: Read) -> bool:
    """A library's private state, or a switch that is on for the sake of the capture."""
    is_switch = value is None or value is ABSENT or isinstance(value, bool | str | enum.Enum)
    is_private = name.startswith("_") and is_switch and read.site.function != name[1:]  # else a property shows it
    if sites.is_library(read.site.file) and name.startswith("_"):
        return True
    if is_private and sites.is_installed(read.site.file):
        return True
    return is_switch and _ABOUT_CAPTURE.search(name) is not None


class BakedSlots:
    """Keeps those of the walk's slots that the captured code read, and says what it took from each."""

    def __init__(self, walk: ReadWalk, reads: Reads, observer: CheckingObserver) -> None:
        self._walk, self._reads = walk, reads
        recording = observer.recorder.recording
        self._made = {storage.id for storage in recording.storages if dataflow.is_born(storage)}
        self._filled = self._made | dataflow.written(recording)
        self._only_read = (dataflow.read(recording) & observer.storages.keys()) - self._filled
        self._converted = _conversions(recording)
        self._with_ops = {(op.site.file, op.site.function) for op in recording.ops if op.site is not None}

    def __iter__(self) -> Iterator[tuple[Slot, Baked]]:
        skipped: set[Slot | None] = set()
        for slot in self._walk.snapshot.slots:
            read = self._walk.read_of(slot)
            if slot.parent in skipped or slot.is_fixed or (read is not None and not read.is_input):
                skipped.add(slot)  # the captured code put it there itself
            elif read is not None and read.first is slot.value is None and slot.key == "grad" and slot.step == "attr":
                yield slot, Baked("gradient", read, path=slot.path.removesuffix(".grad"))
            elif read is not None and (Role.STORED in read.uses or self._walk.is_replaced(slot, read)):
                skipped.add(slot)
                yield from ((slot, baked) for baked in self._advanced(slot, read))
            else:
                yield from ((slot, baked) for baked in self._baked(slot, read))

    def _advanced(self, slot: Slot, read: Read) -> Iterator[Baked]:
        """The new value may depend on the old one. A cache that is tested and then filled is no such thing."""
        if self._walk.is_variable(slot) or not self._walk.is_replaced(slot, read) or not read.uses & _COMPUTED_WITH:
            return
        if type(read.first) is not Sighting:
            is_set = read.first is None or read.first is ABSENT or slot.value is None or not is_value(slot.value)
            if not is_set and not _is_machinery(_name(slot), read.first, read):
                yield Baked("advanced", read, read.first)
        elif slot.key != "grad" and type(now := sighting(slot.value)) is Sighting:
            dropped = (read.first.storages - now.storages) & self._only_read
            if slot.kind is Kind.TENSOR:
                dropped -= set(map(self._converted.get, now.storages))  # as in `self.table = self.table.to(dtype)`
                if now.storages == read.first.storages and now.contents != read.first.contents:
                    path = f"{slot.path}.storage_offset()"
                    yield Baked("advanced", read, read.first.contents, torch.Tensor.storage_offset, path)
            if dropped and now.storages & self._filled:
                yield Baked("rebinds", read, dropped, kept=dropped)

    def _baked(self, slot: Slot, read: Read | None) -> Iterator[Baked]:
        value, whole = slot.value, self._reads.places.get((id(slot.value), WHOLE))
        if _name(slot).endswith("_hooks") and (value is None or isinstance(value, dict)):
            yield from self._hooks(slot, read or whole)
        elif slot.kind is Kind.VALUE:
            if read is not None and is_value(value) and not self._is_another(slot, read):
                yield from () if read.varied and self._walk.is_exact(slot, read) else self._value(slot, read)
        elif slot.kind is Kind.TENSOR:
            if read is not None and self._reads.backward is not None and isinstance(value, torch.nn.Parameter):
                part, path = operator.attrgetter("requires_grad"), f"{slot.path}.requires_grad"
                yield Baked("value", read, value.requires_grad, part, path)
        elif slot.kind is Kind.ARRAY:
            yield from self._array(slot, whole)
        elif slot.kind in (Kind.SEQUENCE, Kind.DICT):
            yield from self._container(slot, whole)
        elif whole is not None and slot.kind is not Kind.SAME and slot.parent is not None:
            is_used_up = isinstance(value, Iterator) and whole.uses & {Role.NEXT, Role.ITERATED}
            if (is_used_up or isinstance(value, GENERATORS)) and not sites.is_library(whole.site.file):
                yield Baked("drawn", whole)
        if slot.kind is Kind.OBJECT:
            yield from self._defaults(slot)

    def _is_another(self, slot: Slot, read: Read) -> bool:
        return self._walk.is_variable(slot) or self._walk.is_namesake(slot, read)

    def _value(self, slot: Slot, read: Read) -> Iterator[Baked]:
        value = slot.value
        if value is ABSENT or _is_machinery(_name(slot), value, read):
            return
        elif isinstance(value, tuple) and (keys := self._picked(value)):
            fields = getattr(type(value), "_fields", None)
            for key in keys:
                path = f"{slot.path}.{fields[key]}" if fields else f"{slot.path}[{key}]"
                yield Baked("value", self._reads.places[id(value), key], value[key], operator.itemgetter(key), path)
        elif value is None or type(value) is bool or not read.uses <= {Role.TRUTH, Role.NONE_TEST, Role.TESTED}:
            yield Baked("value", read, value)
        elif read.uses != {Role.NONE_TEST}:
            yield Baked(
                "value", read, value, outcome=functools.partial(_outcomes, (*read.tests,), Role.TRUTH in read.uses)
            )

    def _picked(self, sequence: Any) -> list[Any]:
        """The items that the code read one by one, unless it also read them all."""
        keys = () if self._reads.whole(sequence) else self._reads.keys.get(id(sequence), ())
        return [key for key in keys if type(key) is int and key < len(sequence)]

    def _hooks(self, slot: Slot, read: Read | None) -> Iterator[Baked]:
        if slot.parent is not None and slot.parent.kind is Kind.TENSOR:
            read = self._reads.backward if slot.parent.value.grad is not None else None
        if read is not None and (self._reads.backward is not None or "backward" not in _name(slot)):
            codes = {key: getattr(hook, "__code__", None) for key, hook in (slot.value or {}).items()}
            kept = (key for key, code in codes.items() if code and (code.co_filename, code.co_name) in self._with_ops)
            yield Baked("hook", read, hook_keys(slot.value), kept=frozenset(kept))

    def _container(self, slot: Slot, whole: Read | None) -> Iterator[Baked]:
        value, read = slot.value, self._walk.read_of(slot)
        if slot.key == "_modules" and whole is not None and whole.site.function == "__iter__":
            yield Baked("length", whole, len(value), len, f"len({slot.path.removesuffix('._modules')})")
        if slot.key == "__dict__" or slot.key in MODULE_TABLES or slot.parent is None:
            return
        for key, absent in self._absent(value) if slot.kind is Kind.DICT else ():
            yield Baked("value", absent, ABSENT, functools.partial(_entry, key), f"{slot.path}[{key!r}]")
        if slot.key == "state" and read is not None and self._was_filled_by_optimizer(slot, read):
            yield Baked("initialises", read)
        if whole is None or type(whole.first) is not Sighting or _is_machinery(_name(slot), None, whole):
            return
        before, is_counted = whole.first.contents, Role.LENGTH in whole.uses or self._reads.whole(value) is not None
        if type(before) is int and before != len(value):
            # Captured code often fills a cache, or collects its results in a list that was empty.
            if before and is_counted and slot.kind is Kind.SEQUENCE:
                yield Baked("advanced", whole, before, len, f"len({slot.path})")
        elif is_counted:
            yield Baked("length", whole, len(value), len, f"len({slot.path})")
            yield from self._shifted(slot, whole) if slot.kind is Kind.SEQUENCE else ()
        else:
            if Role.TRUTH in whole.uses and not sites.is_library(whole.site.file):
                yield Baked("length", whole, len(value), len, f"len({slot.path})", bool)
            for _, item in whole.tests:
                part = functools.partial(_has, item)
                yield Baked("value", whole, part(value), part, f"({item!r} in {slot.path})")

    def _shifted(self, slot: Slot, whole: Read) -> Iterator[Baked]:
        """A window of the latest tensors, from which the captured code dropped one to append another."""
        before, now = whole.first.storages, sighting(slot.value).storages
        uses = (self._reads.places[id(slot.value), key].uses for key in self._reads.keys[id(slot.value)])
        is_shifted = before - now and now & self._made and not any(Role.STORED in each for each in uses)
        if is_shifted and (kept := before & self._only_read):
            yield Baked("rebinds", whole, before, kept=kept)

    def _was_filled_by_optimizer(self, slot: Slot, read: Read) -> bool:
        owner = slot.parent and slot.parent.parent
        if owner is None or not isinstance(owner.value, torch.optim.Optimizer) or type(read.first) is not Sighting:
            return False
        added = list(slot.value.values())[read.first.contents :] if type(read.first.contents) is int else []
        return any(type(found := sighting(state)) is Sighting and found.storages & self._made for state in added)

    def _absent(self, entries: dict[Any, Any]) -> Iterator[tuple[Any, Read]]:
        """The keys that the program's code asked for in vain, as with `get`, `getattr` or a class's default."""
        for key in self._reads.keys.get(id(entries), ()):
            read = self._reads.places[id(entries), key]
            if type(key) is str and key not in entries and Role.STORED not in read.uses:
                is_plain = type(read.first) is not Sighting and not sites.is_library(read.site.file)
                yield from [(key, read)] if is_plain and not _is_machinery(key, read.first, read) else ()

    def _defaults(self, owner: Slot) -> Iterator[Baked]:
        if (attributes := owner.children.get(("attr", "__dict__"))) is not None and attributes.kind is Kind.DICT:
            for key, read in self._absent(attributes.value):
                if same_value(read.first, _attribute_or_default(key, owner.value)):
                    part = functools.partial(_attribute_or_default, key)
                    yield Baked("value", read, read.first, part, f"{owner.path}.{key}")

    def _array(self, slot: Slot, whole: Read | None) -> Iterator[Baked]:
        if (array := slot.value).dtype.hasobject or (whole is not None and not whole.is_input):
            return
        if whole is not None and self._reads.whole(array) and whole.first.contents is not None:
            before = Elements(array.dtype, whole.first.contents)
            yield Baked("value" if before == elements(array) else "advanced", whole, before, elements)
        for key in self._picked(array) if array.ndim == 1 else ():
            if (read := self._reads.places[id(array), key]).is_input:
                cause: Cause = "value" if same_value(read.first, array[key]) else "advanced"
                yield Baked(cause, read, read.first, operator.itemgetter(key), f"{slot.path}[{key}]")


def _name(slot: Slot) -> str:
    return str(place[1]) if (place := place_of(slot)) else slot.path
