"""`capture`'s walk, held to the steps that the captured code was seen to take."""

import collections
import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from graphtrack.checker.stale.expressions import Role
from graphtrack.checker.stale.places import ANY_OBJECT, CELL, place_of
from graphtrack.checker.stale.reads import Read, Reads, Sighting, sighting
from graphtrack.compat.references import MODULE_TABLES
from graphtrack.observe import children, frames
from graphtrack.observe.holders import is_program
from graphtrack.replay.state import roots
from graphtrack.replay.state.mentions import Keys
from graphtrack.replay.state.slots import PLAIN_DICTS, SEQUENCES, Kind, Slot, Step, is_value, same_value
from graphtrack.replay.state.snapshot import Snapshot, Subject
from graphtrack.replay.state.walk import MAX_SLOTS, SlotWalk

_SMALL, _LARGE = 64, 4096  # items of a container


def _nothing() -> None:
    """A capture by hand is no call. The variables of the capturing frames stand in for its arguments."""


class ReadWalk(SlotWalk):
    """An object that the code came by in a way that was not seen is reached last, by any step that leads to it."""

    def __init__(self, reads: Reads) -> None:
        super().__init__(Subject(_nothing, "capture", ()), reads.names, set())
        self._reads = reads
        self._guesses: collections.deque[Callable[[], None]] = collections.deque()

    def take_snapshot(self) -> Snapshot:
        reads, variables = self._reads, dict[str, Any]()
        # Outermost first: those frames last longest, and say `model` where the inner ones say `self`.
        for frame in reversed(list(filter(is_program, frames.stack(sys._getframe())))):
            self.names.closures.pop(id(frame.f_code), None)
            for name, value in frames.local_variables(frame).items() if frame.f_code.co_name != "<module>" else ():
                if id(value) in reads.older and (id(value) in reads.touched or callable(value)):
                    variables[f"{name}#{len(variables)}" if name in variables else name] = value
        for key in list(self.names.closures):  # looking for one takes a pass over all objects
            cells = (reads.places.get((CELL, name)) for name in self.names.codes[key].co_freevars)
            if not any(read and (type(read.first) is not Sighting or Role.STORED in read.uses) for read in cells):
                del self.names.closures[key]
        # A variable is a surer way to an object than the closure of a function that may die with the capture.
        return self.run((), dict(sorted(variables.items(), key=lambda item: type(item[1]) is FunctionType)))

    def is_complete(self) -> bool:
        return len(self.snapshot.slots) <= MAX_SLOTS

    def read_of(self, slot: Slot) -> Read | None:
        """How the code came by the slot's value, if it was seen to."""
        if slot.parent is None or (place := place_of(slot)) is None:
            return None
        return self._read(slot.parent, slot.step, place)

    def is_taken(self, slot: Slot) -> bool:
        """Whether the code would go through `slot` again, so that another object there would take this one's part."""
        if slot.parent is None or slot.parent is self.snapshot.kwargs or self.is_variable(slot):
            return False
        is_unnamed = slot.parent.key == "__closure__" or (slot.step != "item" and slot.key != "cell_contents")
        return is_unnamed or self.read_of(slot) is not None

    def is_variable(self, slot: Slot) -> bool:
        """Whether it is a global or a cell that the capturing code uses as a loop's variable or a temporary."""
        if slot.parent is None or (place := place_of(slot)) is None or place[1] not in self._reads.variables:
            return False
        return place[0] == CELL or (slot.parent.parent is None and slot.parent.kind is Kind.DICT)

    def is_exact(self, slot: Slot, read: Read) -> bool:
        """Whether `read.first` is of this very slot. Many functions have a cell of the same name."""
        place = place_of(slot) or (ANY_OBJECT, None)
        return self._reads.places.get(place) is read and (place[0] != CELL or Role.STORED in read.uses)

    def is_namesake(self, slot: Slot, read: Read) -> bool:
        """Whether it is a cell, and the one that was read under its name held something else."""
        return slot.key == "cell_contents" and not read.varied and not same_value(read.first, slot.value)

    def is_replaced(self, slot: Slot, read: Read) -> bool:
        """Whether the slot has got another value since the code first read it."""
        if not self.is_exact(slot, read):
            return False
        if type(read.first) is not Sighting:
            return not same_value(read.first, slot.value)
        # Assigning to `.data` leaves the object in its place.
        return sighting(slot.value) != read.first if slot.kind is Kind.TENSOR else read.first.identity != id(slot.value)

    def _read(self, parent: Slot, step: Step, place: tuple[int, Any]) -> Read | None:
        if parent is self.snapshot.kwargs:
            return None
        if (read := self._reads.places.get(place)) is not None:
            return read
        if parent.key == "__dict__" and place[0] not in self._reads.kept.get(place[1], place[:1]):
            return None  # in `get_config().scale`, it is likelier of an object that some function returned
        if parent.key == "__dict__" or step == "attr":
            return self._reads.places.get((ANY_OBJECT, place[1]))
        named = self._reads.places.get((ANY_OBJECT, place[1])) if parent.key in MODULE_TABLES else None
        return named or self._reads.whole(parent.value)

    def add(self, parent: Slot, step: Step, key: Any, value: Any, path: str, keys: Keys = None, **options: Any) -> None:
        is_plain_step = (
            step != "item" or parent is self.snapshot.kwargs or (parent.parent is None and parent.keys is None)
        )
        if is_plain_step or key in MODULE_TABLES or self._read(parent, step, (id(parent.value), key)) is not None:
            if step != "member":
                super().add(parent, step, key, value, path, keys, **options)
        elif self._may_lead_on(value):
            self._guesses.append(functools.partial(super().add, parent, step, key, value, path, keys, **options))

    def _may_lead_on(self, value: Any) -> bool:
        if type(value) in SEQUENCES or type(value) in PLAIN_DICTS:
            return not is_value(value) and (id(value) in self._reads.touched or 0 < len(value) <= _SMALL)
        return not is_value(value) and (id(value) in self._reads.touched or callable(value))

    def expand(self, slot: Slot, keys: Keys, *, fresh: bool = False) -> None:
        """Of a large container, only the items that were read one by one."""
        value, picked = slot.value, self._reads.keys.get(id(slot.value), ())
        if type(value) in PLAIN_DICTS:
            self.expand_dict(slot, None if len(value) <= _LARGE else frozenset(picked), fresh)
        elif type(value) in SEQUENCES:
            items = children.items(value)
            for at in range(len(items)) if len(items) <= _LARGE else picked:
                if type(at) is int and at < len(items):
                    self.add(slot, "item", at, items[at], f"{slot.path}[{at}]")
        elif slot.kind not in (Kind.ARRAY, Kind.SET):
            super().expand(slot, keys, fresh=fresh)

    def drain(self) -> None:
        owners = collections.deque(self._reads.owners.values())
        super().drain()
        while self._guesses or owners:
            if self._guesses:
                self._guesses.popleft()()
            elif (owner := owners.popleft()()) is not None and id(owner) not in self.seen:
                roots.add_region(self, owner, type(owner).__name__)
            super().drain()

    def refuse(self, cause: str, remedy: str, path: str = "") -> None:
        """What `capture` could not graph is the program's own business here."""
