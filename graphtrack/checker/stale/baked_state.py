"""All that one graph has baked in of the host's state, and its check before each replay."""

import operator
import weakref
from collections.abc import Hashable, Iterable, Iterator

import torch

from graphtrack.checker.captures import CheckingObserver
from graphtrack.checker.stale.anchors import AnchoredLookups, find_again
from graphtrack.checker.stale.baked import Baked, BakedSlots
from graphtrack.checker.stale.host_tensors import HostRange, elements, host_draws, host_ranges
from graphtrack.checker.stale.places import CELL, WHOLE, place_of
from graphtrack.checker.stale.read_walk import ReadWalk
from graphtrack.checker.stale.reads import Read, Reads
from graphtrack.checker.stale.stale_values import StaleValue, is_ignored
from graphtrack.checker.stale.watches import ValueWatch
from graphtrack.compat import dispatcher
from graphtrack.liveness.records import Site
from graphtrack.observe.recorder import serial
from graphtrack.observe.source import Lookup
from graphtrack.replay.guards.conditions import MISS, Run, guarded
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES
from graphtrack.replay.state.slots import ABSENT, Kind, Slot

Latest = weakref.WeakValueDictionary[Hashable, ValueWatch]  # by path and by place, in all of a session's graphs
_NOWHERE = Site("<unknown>", 0)


class BakedState:
    """Steady watches are checked all at once, by `capture`'s guards. One that has changed is judged by itself."""

    def __init__(self, reads: Reads, observer: CheckingObserver, latest: Latest) -> None:
        self._capture, self._steady, self._changed = observer.capture, list[ValueWatch](), list[ValueWatch]()
        self._holds: Run | None = None
        with dispatcher.without_modes():
            walk = ReadWalk(reads)
            walk.take_snapshot()
            found = list(_Watches(walk, reads, observer))
        self.is_complete = walk.is_complete()
        self._watches = [watch for _, watch in found]  # settled ones too, since other graphs' are compared with them
        for keys, watch in found:
            if (earlier := next(filter(None, map(latest.get, keys)), None)) is not None:
                watch.join(earlier)
            watch.namesakes.members.add(watch)
            is_steady = watch.baked.cause != "advanced" and watch.guard() is not None
            (self._steady if is_steady else self._changed).append(watch)
        latest.update((key, watch) for keys, watch in found for key in keys)

    def check(self, ignored: Iterable[str]) -> list[StaleValue]:
        if not self._all_steady():
            self._partition()
        if not self._changed:
            return []
        found = []
        with dispatcher.without_torch_function():
            for watch, now in _read_all(self._changed):
                if (stale := watch.judge(now, self._capture.replays)) is not None and not is_ignored(stale, ignored):
                    found.append(stale)
        self._changed = [watch for watch in self._changed if not watch.is_settled]
        return found

    def _all_steady(self) -> bool:
        if self._holds is None:
            self._holds = guarded("check_baked", filter(None, (watch.guard() for watch in self._steady)), True)
        try:
            return self._holds((), {}) is not MISS
        except Exception:  # an object on the way may be of any type by now; `_partition` finds out which
            return False

    def _partition(self) -> None:
        watches, self._steady, self._holds = self._steady, [], None
        with dispatcher.without_torch_function():
            for watch, now in _read_all(watches):
                (self._steady if watch.is_steady(now) else self._changed).append(watch)


def _read_all(watches: list[ValueWatch]) -> list[tuple[ValueWatch, object]]:
    """Each watch with its value now. One whose object is gone is left out, and settled."""
    values = {watch: watch.now() for watch in watches}
    if lost := [watch for watch, now in values.items() if now is MISS]:
        for watch in lost:
            watch.fall_back()
        find_again(watch.anchor for watch in lost if watch.anchor is not None)
        for watch in lost:
            values[watch] = watch.now()
            watch.is_settled |= values[watch] is MISS
    return [(watch, now) for watch, now in values.items() if now is not MISS]


class _Watches:
    """Makes one capture's watches, each with the keys under which another graph's of the same thing is found."""

    def __init__(self, walk: ReadWalk, reads: Reads, observer: CheckingObserver) -> None:
        self._walk, self._reads, self._observer, self._find = walk, reads, observer, AnchoredLookups(walk)

    def __iter__(self) -> Iterator[tuple[list[Hashable], ValueWatch]]:
        for slot, baked in BakedSlots(self._walk, self._reads, self._observer):
            yield self._of_slot(slot, baked)
        yield from self._of_host_tensors()
        for path, read in self._reads.draws.items():
            yield [], ValueWatch(path, Baked("drawn", read), None)
        for op in host_draws(self._observer.recorder):
            yield [], ValueWatch(f"torch.{op.name.split('.')[1]}()", Baked("drawn", _read_at(op.site)), None)

    def _of_slot(self, slot: Slot, baked: Baked) -> tuple[list[Hashable], ValueWatch]:
        path, place = baked.path or slot.path, place_of(slot)
        if baked.cause in ("drawn", "initialises"):
            return [], ValueWatch(path, baked, None)
        watch = ValueWatch(path, baked, self._find[slot], self._find.from_owner(slot))
        if baked.cause == "rebinds":
            watch.rebound = [self._observer.storages[key] for key in baked.kept]
        elif baked.cause == "advanced":
            watch.after = baked.part(slot.value) if baked.part else slot.value
        else:
            places = [(place, path.replace(slot.path, ""))] if place and place[0] != CELL else []
            return [*places, (path, baked.cause)], watch
        return [], watch

    def _of_host_tensors(self) -> Iterator[tuple[list[Hashable], ValueWatch]]:
        tensors = (slot for slot in reversed(self._walk.snapshot.of_kind(Kind.TENSOR)) if slot.value.is_cpu)
        slots = {serial(slot.value.untyped_storage()): slot for slot in tensors}
        for found in (*host_ranges(self._observer.recorder), *self._listed(slots)):
            slot, in_place = slots.get(found.serial), Lookup(operator.call, (found.elements,))
            path, now, read = slot.path if slot else "<a CPU tensor>", found.elements(), _read_at(found.site)
            if found.is_updated:
                yield [], ValueWatch(path, Baked("advanced", read, ABSENT), in_place, after=now, storage=found.serial)
                continue
            watch = ValueWatch(path, Baked("value", read, now), in_place, storage=found.serial)
            is_whole = slot is not None and _extent(slot.value) == (found.start, found.end)
            if slot is not None and is_whole and self._walk.is_taken(slot) and elements(slot.value) == now:
                # So that another tensor in its place is seen too.
                watch.lookup, watch.fallback = Lookup(elements, (self._find[slot],)), (in_place, None)
            yield [(found.serial, found.start), (path, found.start, found.site)], watch

    def _listed(self, slots: dict[int, Slot]) -> Iterator[HostRange]:
        """The tensors that only `tolist` or `numpy` read, which run no op."""
        for key, tensor in ((key, slot.value) for key, slot in slots.items()):
            read, can_compare = self._reads.places.get((id(tensor), WHOLE)), 0 < tensor.nbytes <= MAX_VALUE_NBYTES
            if read is not None and can_compare and tensor.is_contiguous():
                yield HostRange(weakref.ref(tensor.untyped_storage()), key, *_extent(tensor), tensor.dtype, read.site)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    return (start := int(tensor.storage_offset()) * tensor.itemsize), start + tensor.nbytes


def _read_at(site: Site | None) -> Read:
    return Read(site or _NOWHERE, site, None, True)
