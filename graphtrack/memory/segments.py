"""What torch's caching allocator says of its segments and their blocks."""

from collections.abc import Iterator
from typing import Any

import torch

from graphtrack.liveness.records import Segment

Segments = list[dict[str, Any]]


def allocator_segments(pool_handle: tuple[int, int] | None = None) -> Segments:
    """One pool's, or all."""
    # Given a pool, torch drops a reference to each number in its handle, which corrupts the heap from pool 257 on.
    segments: Segments = torch.cuda.memory_snapshot(include_traces=False)
    return segments if pool_handle is None else in_pool(segments, pool_handle)


def native_segments(pool_handle: tuple[int, int] | None = None) -> Segments:
    """None under `cudaMallocAsync`, which gives no snapshot."""
    return allocator_segments(pool_handle) if torch.cuda.get_allocator_backend() == "native" else []


def in_pool(segments: Segments, pool_handle: tuple[int, int]) -> Segments:
    return [segment for segment in segments if tuple(segment["segment_pool_id"]) == tuple(pool_handle)]


def segment_records(segments: Segments) -> tuple[Segment, ...]:
    return tuple(Segment(segment["address"], segment["total_size"]) for segment in segments)


def blocks(segments: Segments) -> Iterator[dict[str, Any]]:
    """A block's state is "inactive", "active_allocated", or that of waiting for another stream to finish with it."""
    return (block for segment in segments for block in segment["blocks"])


def live_blocks(segments: Segments) -> dict[int, int]:
    """The blocks that somebody owns: the bytes asked for, by address."""
    return {b["address"]: b["requested_size"] for b in blocks(segments) if b["state"] == "active_allocated"}
