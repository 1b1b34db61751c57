"""PyTorch's memory snapshot, for pytorch.org/memory_viz. It is a pickle of plain containers, and is never read back."""

import pickle
import re
from dataclasses import dataclass, field
from typing import Any

from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.records import Pool, Site, Storage
from graphtrack.liveness.text import printable


@dataclass(slots=True)
class _ShownSegment:
    start: int
    end: int
    pool: int | None
    live: list[Storage] = field(default_factory=list)


def to_snapshot(liveness: Liveness) -> bytes:
    storages = usage.by_device(_allocations(liveness.storages))
    numbers = _number_devices({*storages, *(pool.device for pool in liveness.recording.pools)})
    segments: list[dict[str, Any]] = []
    traces: list[list[dict[str, Any]]] = [[] for _ in range(max(numbers.values(), default=0) + 1)]
    for device, number in numbers.items():
        pools = [pool for pool in liveness.recording.pools if pool.device == device]
        for segment in _segments(storages[device], pools):
            segments.append(_segment_record(segment, number))
            traces[number].append(_entry("segment_alloc", segment.start, segment.end - segment.start, None))
        for _, is_birth, storage in usage.events(storages[device]):
            site = storage.born_at if is_birth else storage.died_at
            for action in ("alloc",) if is_birth else ("free_requested", "free_completed"):
                traces[number].append(_entry(action, storage.address, storage.nbytes, site))
    # The web viewer's unpickler stops at protocol 4.
    return pickle.dumps({"segments": segments, "device_traces": traces}, protocol=4)


def _allocations(storages: list[Storage]) -> list[Storage]:
    """The format has no views and no blobs: of two storages that share bytes, only the larger is kept."""
    hidden = {(older if older.nbytes < newer.nbytes else newer).id for older, newer in usage.overlaps(storages)}
    return [s for s in storages if s.id not in hidden and s.address and usage.takes_memory(s)]


def _number_devices(devices: set[str]) -> dict[str, int]:
    """The format knows only CUDA device numbers. Other devices get the numbers after those in use."""
    cuda = {device: int(device[5:]) for device in sorted(devices) if re.fullmatch("cuda:(0|[1-9][0-9]{0,2})", device)}
    others = enumerate(sorted(devices - cuda.keys()), max(cuda.values(), default=-1) + 1)
    return cuda | {device: number for number, device in others}


def _segments(storages: list[Storage], pools: list[Pool]) -> list[_ShownSegment]:
    """Every allocation must lie in a segment, so memory outside the pools gets segments that just fit it."""
    spans = [
        _ShownSegment(s.address, s.address + s.nbytes, pool.id) for pool in pools for s in pool.segments if s.nbytes
    ]
    spans += [_ShownSegment(s.address, s.address + s.nbytes, None, [s] if s.died is None else []) for s in storages]
    merged: list[_ShownSegment] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < (last := merged[-1]).end:
            last.end = max(last.end, span.end)
            last.pool = span.pool if last.pool is None else last.pool
            last.live += span.live
        else:
            merged.append(span)
    return merged


def _segment_record(segment: _ShownSegment, device: int) -> dict[str, Any]:
    # The viewer works addresses out from sizes, so the blocks have to tile the segment.
    blocks = []
    at = segment.start
    for storage in segment.live:
        blocks += [_block(at, storage.address - at, None), _block(storage.address, storage.nbytes, storage)]
        at = storage.address + storage.nbytes
    blocks.append(_block(at, segment.end - at, None))
    allocated = sum(storage.nbytes for storage in segment.live)
    return {
        "device": device,
        "address": segment.start,
        "total_size": segment.end - segment.start,
        "allocated_size": allocated,
        "active_size": allocated,
        "requested_size": allocated,
        "stream": 0,
        "segment_type": "large" if segment.end - segment.start > 2 * 2**20 else "small",
        "segment_pool_id": (0, segment.pool or 0),
        "frames": [],
        "blocks": [block for block in blocks if block["size"]],
    }


def _block(address: int, nbytes: int, storage: Storage | None) -> dict[str, Any]:
    state, frames = ("active_allocated", _frames(storage.born_at)) if storage else ("inactive", [])
    return {"address": address, "size": nbytes, "requested_size": nbytes, "state": state, "frames": frames}


def _entry(action: str, address: int, nbytes: int, site: Site | None) -> dict[str, Any]:
    return {"action": action, "addr": address, "size": nbytes, "stream": 0, "frames": _frames(site)}


def _frames(site: Site | None) -> list[dict[str, Any]]:
    return [{"filename": printable(site.file), "line": site.line, "name": printable(site.function)}] if site else []
