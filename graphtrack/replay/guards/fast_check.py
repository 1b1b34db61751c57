"""Tells in a few microseconds that none of a graph's regions, or of the tensors that it is passed, has changed.

Reading 300 parameters and their modules through Python costs about 100 microseconds. Instead, the words of memory
that any change would alter (see `compat.object_layout`) are gathered and compared, a level of nesting at a time.
A difference proves nothing: it only sends that region to its own, exact check.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from graphtrack.compat import dynamo, object_layout
from graphtrack.compat.object_layout import MEMORY, WORD

_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 16, 4096


@dataclass(eq=False, slots=True)
class WatchedRegion:
    # None if the region has changed; else its containers and tensors, and its plain values.
    check: Callable[[], tuple[tuple[Any, ...], tuple[Any, ...]] | None]
    stages: tuple[int, ...]  # of each container: how many stages lead to it
    values: tuple[Any, ...] = ()  # held while watched, so that no other value can take the address of one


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
        self._fast: list[tuple[NDArray[np.int64], bytes]] = []
        self._unwatched = list(range(len(regions)))  # checked exactly on every call
        self._backoff = _SHORTEST_BACKOFF
        self._countdown = 1  # a graph that is used once never pays for its words

    def holds(self) -> bool:
        for words, expected in self._fast:
            if MEMORY[words].tobytes() != expected:
                if not self._unwatch_changed():
                    return False
                break
        if self._unwatched:
            regions = self._regions
            for index in self._unwatched:
                if regions[index].check() is None:
                    return False
            self._countdown -= 1
            if not self._countdown:
                self._watch_again()
        return True

    def _unwatch_changed(self) -> bool:
        """Stop watching the regions whose words differ, unless one of them has really changed."""
        changed = np.zeros(len(self._regions), dtype=bool)
        for stage in self._stages:
            safe = ~changed[stage.owners]
            owners = np.unique(stage.owners[safe][MEMORY[stage.words[safe]] != stage.expected[safe]])
            if any(self._regions[index].check() is None for index in owners.tolist()):
                return False
            changed[owners] = True
        keep = [~changed[stage.owners] for stage in self._stages]
        self._set([_Stage(s.words[k], s.owners[k], s.expected[k]) for s, k in zip(self._stages, keep, strict=True)])
        self._unwatched += np.flatnonzero(changed).tolist()
        self._countdown = self._backoff
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        return True

    def _watch_again(self) -> None:
        layout = object_layout.layout()
        if layout is None or layout.dict_version is None:
            return
        added: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        alive, unwatched = [], []
        for index in self._unwatched:
            region = self._regions[index]
            if (found := region.check()) is None:  # another thread got there first
                self._countdown = self._backoff
                return
            containers, region.values = found
            if not all(object_layout.can_watch(each) for each in containers if isinstance(each, Tensor)):
                unwatched.append(index)
                continue
            alive.append(containers)
            for first, container in zip(region.stages, containers, strict=True):
                for level, addresses in enumerate(layout.words(container), first):
                    words, owners = added[level]
                    words += addresses
                    owners += [index] * len(addresses)
        nothing = _Stage(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint64))
        stages = self._stages + [nothing] * (max(added, default=-1) + 1 - len(self._stages))
        for level, (words, owners) in added.items():
            old, new = stages[level], _indices(words)
            stages[level] = _Stage(
                np.concatenate([old.words, new]),
                np.concatenate([old.owners, np.array(owners, dtype=np.int64)]),
                np.concatenate([old.expected, MEMORY[new]]),
            )
        self._set(stages)
        self._unwatched = unwatched

    def _set(self, stages: list[_Stage]) -> None:
        self._stages = stages
        self._fast = [(stage.words, stage.expected.tobytes()) for stage in stages if len(stage.words)]


class TensorCheck:
    """Checks the layouts and addresses of tensors that are the same objects on most calls: a cache, or weights."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._layouts = dynamo.tensor_check(tensors)
        self._addresses = [tensor.data_ptr() for tensor in tensors]
        self._items, self._ids = b"", set[int]()
        self._stages: list[tuple[NDArray[np.int64], bytes]] = []
        self._backoff, self._countdown = _SHORTEST_BACKOFF, 2

    def holds(self, tensors: tuple[Tensor, ...], others: tuple[Any, ...]) -> bool:
        """None of `tensors` may be among `others`."""
        # The caller holds these objects, so their words are safe to read, whether or not they are those of last time.
        if object_layout.items_of(tensors) == self._items:
            for words, expected in self._stages:
                if MEMORY[words].tobytes() != expected:
                    break
            else:
                return self._ids.isdisjoint(map(id, others))
        if [*map(Tensor.data_ptr, tensors)] != self._addresses or not self._layouts(*tensors):
            return False
        self._countdown -= 1
        if not self._countdown:
            self._countdown, self._backoff = self._backoff, min(2 * self._backoff, _LONGEST_BACKOFF)
            self._watch(tensors)
        return {*map(id, others)}.isdisjoint(map(id, tensors))

    def _watch(self, tensors: tuple[Tensor, ...]) -> None:
        if (layout := object_layout.layout()) is None or not all(map(object_layout.can_watch, tensors)):
            return
        stages = [_indices([*chain(*stage)]) for stage in zip(*map(layout.words, tensors), strict=True)]
        self._stages = [(words, MEMORY[words].tobytes()) for words in stages]
        self._items, self._ids = object_layout.items_of(tensors), {*map(id, tensors)}


class StorageCheck:
    """Checks that storages, which it holds weakly, are alive and where they were."""

    def __init__(self, storages: Collection[UntypedStorage]) -> None:
        self._dead: list[object] = []
        self.storages = [weakref.ref(storage, self._dead.append) for storage in storages]
        self._addresses = [storage.data_ptr() for storage in storages]
        layout = object_layout.layout()
        self._words = None if layout is None else _indices([*chain(*map(layout.storage_words, storages))])
        self._expected = b"" if self._words is None else MEMORY[self._words].tobytes()

    def first_moved(self) -> int | None:
        if not self._dead and self._words is not None and MEMORY[self._words].tobytes() == self._expected:
            return None
        now = (None if (storage := reference()) is None else storage.data_ptr() for reference in self.storages)
        return next((at for at, address in enumerate(now) if address != self._addresses[at]), None)


def _indices(addresses: list[int]) -> NDArray[np.int64]:
    return np.array(addresses, dtype=np.int64) // WORD - 1
