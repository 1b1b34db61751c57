"""How large one segment must be for torch's allocator to fit a call's large blocks in it."""

import bisect
from collections.abc import Sequence

from graphtrack.liveness import dataflow
from graphtrack.liveness.planner import Lifetime
from graphtrack.liveness.records import Recording

SMALL_NBYTES = 1 << 20  # up to here blocks come from segments of their own
_BLOCK, _SEGMENT = 512, 2 << 20


def pool_nbytes(recording: Recording, device: str) -> int:
    """For the storages that a recorded call allocates on `device`."""
    large = (storage for storage in recording.storages if storage.nbytes > SMALL_NBYTES and storage.device == device)
    return seed_nbytes(dataflow.lifetimes(filter(dataflow.is_born, large)))


def seed_nbytes(lifetimes: Sequence[Lifetime]) -> int:
    """Play the allocator's best fit over the lifetimes, in a segment that grows until they fit.

    >>> seed_nbytes([Lifetime(0, 2, 4 << 20), Lifetime(1, 3, 4 << 20), Lifetime(2, 4, 4 << 20)]) >> 20
    8
    """
    large = [life for life in lifetimes if life.nbytes > SMALL_NBYTES]
    events = sorted(
        (step, allocates, index, -(-life.nbytes // _BLOCK) * _BLOCK)
        for index, life in enumerate(large)
        for step, allocates in ((life.born, True), (life.died, False))
    )
    live = size = 0
    for _, allocates, _, nbytes in events:
        live += nbytes if allocates else -nbytes
        size = max(size, live)
    while not _fits(events, size := -(-size // _SEGMENT) * _SEGMENT):
        size += max(_SEGMENT, size // 100)
    return size


def _fits(events: list[tuple[int, bool, int, int]], size: int) -> bool:
    free, taken = [(0, size)], {}  # half-open ranges, by address
    for _, allocates, index, nbytes in events:
        if allocates:
            fitting = [(end - start, start, end) for start, end in free if end - start >= nbytes]
            if not fitting:
                return False
            room, start, end = min(fitting)
            at = free.index((start, end))
            splits = room - nbytes > SMALL_NBYTES
            free[at : at + 1] = [(start + nbytes, end)] if splits else []
            taken[index] = start, start + nbytes if splits else end
        else:
            start, end = taken.pop(index)
            at = bisect.bisect(free, (start, end))
            if at < len(free) and free[at][0] == end:
                end = free.pop(at)[1]
            if at and free[at - 1][1] == start:
                start = free.pop(at := at - 1)[0]
            free.insert(at, (start, end))
    return True
