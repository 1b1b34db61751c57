"""Why a pool reserves more than its storages needed at once."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from graphtrack.liveness.births import birth_captures
from graphtrack.liveness.records import Recording, Segment, Storage
from graphtrack.liveness.usage import PoolUsage, alive_at, covered_nbytes

Cause = Literal["rounding", "unseen", "small_blocks", "capture_order", "gaps"]

# torch's allocator keeps blocks of up to 1 MiB in segments of their own.
_SMALL_BLOCK_NBYTES, _SMALL_SEGMENT_NBYTES = 1 << 20, 2 << 20


@dataclass(frozen=True, slots=True)
class Waste:
    """Bytes of a pool that were free at its peak.

    rounding:      no storage ever lay in them, though some did in their segment
    unseen:        no storage of the recording lay anywhere in their segment
    small_blocks:  they were used before or after, in a segment for small blocks, and the peak has a large one
    capture_order: likewise, in a segment of an earlier graph that is smaller than a block of the peak's graph
    gaps:          the others, which were used before or after
    """

    cause: Cause
    nbytes: int


def pool_waste(recording: Recording, pools: list[PoolUsage]) -> dict[int, list[Waste]]:
    """Map each pool's id to its causes, largest first. They add up to what it reserves less what it needed."""
    members, made_in = defaultdict(list), birth_captures(recording) if pools else {}
    for storage in recording.storages:
        members[storage.pool].append(storage)
    return {use.pool.id: _causes(use, members[use.pool.id], made_in) for use in pools}


def _causes(use: PoolUsage, storages: list[Storage], made_in: dict[int, int | None]) -> list[Waste]:
    step = use.peak.step
    graph = made_in.get(max(use.peak.storages, key=lambda storage: storage.born).id) if use.peak.storages else None
    own = [storage for storage in storages if graph is not None and made_in.get(storage.id) == graph]
    began, largest = min((s.born for s in own), default=0), max((s.nbytes for s in own), default=0)
    needs_large_blocks = any(storage.nbytes > _SMALL_BLOCK_NBYTES for storage in use.peak.storages)
    found = Counter[Cause]()
    for segment, inside in _by_segment(use.pool.segments, storages):
        ever, at_peak = covered_nbytes(inside), covered_nbytes(s for s in inside if alive_at(s, step))
        found["rounding" if inside else "unseen"] += segment.nbytes - ever
        if segment.nbytes <= _SMALL_SEGMENT_NBYTES and needs_large_blocks:
            found["small_blocks"] += ever - at_peak
        elif segment.nbytes < largest and any(storage.born < began for storage in inside):
            found["capture_order"] += ever - at_peak
        else:
            found["gaps"] += ever - at_peak
    return [Waste(cause, nbytes) for cause, nbytes in found.most_common() if nbytes > 0]


def _by_segment(segments: tuple[Segment, ...], storages: list[Storage]) -> list[tuple[Segment, list[Storage]]]:
    found = [(segment, list[Storage]()) for segment in sorted(segments, key=lambda segment: segment.address)]
    for storage in storages:
        if at := bisect_right(found, storage.address, key=lambda entry: entry[0].address):
            segment, inside = found[at - 1]
            if storage.nbytes and storage.address < segment.address + segment.nbytes:
                inside.append(storage)
    return found
