"""Launches that a capture lacks. One on stream 0 runs at once and adds no node, so the evidence is what is absent."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from graphtrack.checker.foreign_calls import ForeignCall
from graphtrack.checker.hazards import Violation
from graphtrack.liveness.accesses import Access
from graphtrack.observe.observer import Call

# They pass values on or pick among them, so they may be given padding that nobody wrote.
_MOVERS = ("cat", "stack", "where", "copy", "clone", "scatter", "index", "gather", "pad", "fill", "repeat")


@dataclass(slots=True)
class _Suspect:
    """A function that was handed several addresses and added no node. It may only have noted them for later."""

    access: Access
    unused: set[int]  # those of the storages that no later node has
    is_latest: bool = True  # no op has run since


class MissedLaunches:
    def __init__(self) -> None:
        self._found: list[Access] = []
        self._suspects: list[_Suspect] = []
        # Storages from `empty` that nothing in the graph can have filled, with a call that should have.
        self._blank: dict[int, ForeignCall | None] = {}

    def violations(self) -> list[Violation]:
        accesses = self._found + [suspect.access for suspect in self._suspects]
        return [Violation("not_captured", None, access, cause="missed_launch") for access in accesses]

    def note_idle_call(self, call: ForeignCall, pointers: list[Access], given: Collection[int] | None = None) -> None:
        """`pointers` were taken for it. `given` are the storages that it may have been meant to fill, if known."""
        first = pointers[0] if pointers else Access(0, 0, 0, 0, "", None, "", ())
        access, storages = replace(first, op=call.name, site=call.site), {each.storage for each in pointers}
        if call.queues_work:
            self._found.append(access)
            return self._blank.clear()
        if len(storages) > 1:
            self._suspects.append(_Suspect(access, storages))
        for key in self._blank if given is None else self._blank.keys() & given:
            self._blank[key] = self._blank[key] or call
        return None

    def note_nodes(self, storages: set[int] | None) -> None:
        """Of a kernel that is not ATen's: those whose addresses it has, or None if that is not known."""
        self._blank.clear()
        for suspect in self._suspects:
            suspect.unused -= suspect.unused if storages is None or suspect.is_latest else storages
        self._suspects = [suspect for suspect in self._suspects if suspect.unused]

    def note_allocation(self, storage: int) -> None:
        self._blank[storage] = None

    def has_blanks(self) -> bool:
        return bool(self._blank)

    def note_op(self) -> None:
        for suspect in self._suspects:
            suspect.is_latest = False

    def note_aten_op(self, call: Call, reads: Iterable[Access], written: Iterable[int]) -> None:
        computes = not any(part in call.name for part in _MOVERS) and call.kwargs.get("beta") != 0
        for key in written:
            self._blank.pop(key, None)
        for access in reads if computes else ():
            culprit = self._blank.pop(access.storage, None)
            if culprit is not None and all(suspect.access.site != culprit.site for suspect in self._suspects):
                self._found.append(replace(access, op=culprit.name, site=culprit.site))
