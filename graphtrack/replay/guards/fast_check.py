"""Tells in a few microseconds that none of a graph's regions has changed.

Reading 300 parameters and their modules through Python costs about 100 microseconds. Instead, the words of memory
that any change would alter (see `compat.container_layout` and `object_layout`) are gathered and compared, a level of
nesting at a time. A difference proves nothing: it only sends that region to its own, exact check.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from graphtrack.compat import container_layout, object_layout
from graphtrack.compat.address_space import MEMORY, Stages, Witness, indices, is_unchanged, witness
from graphtrack.compat.container_layout import Held
from graphtrack.compat.dict_tables import DictUse
from graphtrack.replay.state.slots import is_value

_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 16, 4096


class Nesting(NamedTuple):
    """Of a container in its region."""

    parent: int  # counted from 1, with 0 for the root, which has none
    use: DictUse


@dataclass(eq=False, slots=True)
class WatchedRegion:
    # None if the region has changed; else its containers and tensors, and its plain values.
    check: Callable[[], tuple[tuple[Any, ...], tuple[Any, ...]] | None]
    places: tuple[Nesting, ...]  # of each container
    held: tuple[Any, ...] = ()  # while it is watched, so that no other value can take the address of one

    def words(self, containers: tuple[Any, ...], values: tuple[Any, ...]) -> Stages | None:
        """None if some container cannot be watched as it is now."""
        stages: Stages = [[]]
        ends, held = [0], Held()
        for (parent, use), container in zip(self.places, containers, strict=True):
            if (own := _words(container, held, use)) is None:
                return None
            ends.append(end := ends[parent] + len(own))
            stages += [[] for _ in range(end - len(stages))]
            for level, addresses in enumerate(own, ends[parent]):
                stages[level] += addresses
        stages[0] += held.words()
        held.keys[:] = [key for key in held.keys if type(key) is str or is_value(key)]  # the others have slots
        self.held = held, *values
        return stages


def _words(value: Any, held: Held, use: DictUse) -> Stages | None:
    if not issubclass(type(value), Tensor):
        return container_layout.LAYOUT.words(value, held, use) if container_layout.LAYOUT else None
    layout = object_layout.layout()
    return layout.tensor_words(value) if layout and object_layout.can_watch(value) else None


@dataclass(frozen=True, slots=True)
class _Stage:
    words: NDArray[np.int64]
    owners: NDArray[np.int64]
    expected: NDArray[np.uint64]


class StateCheck:
    """The caller must stop using it when a region's root dies."""

    def __init__(self, regions: list[WatchedRegion]) -> None:
        self._regions = regions
        self._stages: list[_Stage] = []
        self._fast: Witness = []
        self._unwatched = list(range(len(regions)))  # checked exactly on every call
        self._backoff = _SHORTEST_BACKOFF
        self._countdown = 2  # a graph that is used once never pays for its words

    def holds(self) -> bool:
        if not (is_unchanged(self._fast) or self._unwatch_changed()):
            return False
        if self._unwatched:
            self._countdown -= 1
            if not self._countdown:
                self._watch_again()
            regions = self._regions
            for index in self._unwatched:
                if regions[index].check() is None:
                    return False
        return True

    def _unwatch_changed(self) -> bool:
        """Stop watching the regions whose words differ, unless one of them has really changed."""
        changed = np.zeros(len(self._regions), dtype=bool)
        for stage in self._stages:
            safe = ~changed[stage.owners]
            owners = stage.owners[safe][MEMORY[stage.words[safe]] != stage.expected[safe]]
            if any(self._regions[index].check() is None for index in {*owners.tolist()}):
                return False
            changed[owners] = True
        keep = [~changed[stage.owners] for stage in self._stages]
        self._set([_Stage(s.words[k], s.owners[k], s.expected[k]) for s, k in zip(self._stages, keep, strict=True)])
        self._unwatched += np.flatnonzero(changed).tolist()
        self._countdown = self._backoff
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        return True

    def _watch_again(self) -> None:
        added: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        alive, watched, unwatched = [], [], []
        for index in self._unwatched:
            region = self._regions[index]
            if (found := region.check()) is None:
                self._countdown = self._backoff
                return
            if (own := region.words(*found)) is None:
                unwatched.append(index)
                continue
            alive.append(found)
            watched.append(region)
            for level, addresses in enumerate(own):
                words, owners = added[level]
                words += addresses
                owners += [index] * len(addresses)
        nothing = _Stage(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint64))
        stages = self._stages + [nothing] * (max(added, default=-1) + 1 - len(self._stages))
        for level, (words, owners) in added.items():
            old, new = stages[level], indices(words)
            stages[level] = _Stage(
                np.concatenate([old.words, new]),
                np.concatenate([old.owners, np.array(owners, dtype=np.int64)]),
                np.concatenate([old.expected, MEMORY[new]]),
            )
        if any(region.check() is None for region in watched):  # another thread has changed it meanwhile
            self._countdown = self._backoff
            return
        self._set(stages)
        self._unwatched = unwatched

    def _set(self, stages: list[_Stage]) -> None:
        self._stages, self._fast = stages, []
        for stage in (stage for stage in stages if len(stage.words)):
            firsts = _distinct(stage.words)  # the instances of a class share their keys
            self._fast.append((stage.words[firsts], bytearray(stage.expected[firsts])))


def _distinct(words: NDArray[np.int64]) -> NDArray[np.intp]:
    """A position for each, by address. `np.unique` imports a module at first use, which a fork could leave locked."""
    order: NDArray[np.intp] = words.argsort(kind="stable")
    ordered = words[order]
    return order[np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))]


class StorageCheck:
    """Checks that storages, which it holds weakly, are alive and where they were."""

    def __init__(self, storages: Collection[UntypedStorage]) -> None:
        self._dead: list[object] = []
        self.storages = [weakref.ref(storage, self._dead.append) for storage in storages]
        self._addresses = [storage.data_ptr() for storage in storages]
        layout = object_layout.layout()
        self._words = None if layout is None else witness([[*chain(*map(layout.storage_words, storages))]])

    def first_moved(self) -> int | None:
        if not self._dead and self._words is not None and is_unchanged(self._words):
            return None
        now = (None if (storage := reference()) is None else storage.data_ptr() for reference in self.storages)
        return next((at for at, address in enumerate(now) if address != self._addresses[at]), None)
