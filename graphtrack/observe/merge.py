"""The liveness graph as of now: recordings, who holds their storages, and what the allocator says of pools."""

import copy
import os
import platform
from collections.abc import Iterable, Mapping
from types import MappingProxyType

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import dispatcher
from graphtrack.liveness import Liveness
from graphtrack.liveness.naming import graph_names
from graphtrack.liveness.records import Holder, Recording, Storage, View
from graphtrack.observe import holders
from graphtrack.observe.oplog import dtype_name, next_view_id
from graphtrack.observe.recorder import Recorder, serial, storage_of


def held_storage(link: holders.Link) -> UntypedStorage | None:
    """The storage at the end of a path."""
    with dispatcher.without_torch_function():
        return storage_of(link.target) if isinstance(link.target, Tensor) else link.target  # type: ignore[no-any-return]


def _merge_storage(known: Storage, other: Storage) -> Storage:
    first, second = (known, other) if known.born <= other.born else (other, known)
    merged = copy.copy(first)
    merged.address, merged.nbytes = second.address, second.nbytes
    merged.pool = first.pool if second.pool is None else second.pool
    merged.names = first.names or second.names
    if first.died is None:
        merged.died, merged.died_at = second.died, second.died_at
    return merged


def _merge(recordings: list[Recording]) -> Recording:
    merged = Recording()
    storages: dict[int, Storage] = {}
    for recording in recordings:
        # Ops first: whatever another thread records meanwhile, each one's views and storages are then included.
        merged.ops += map(copy.copy, list(recording.ops))
        merged.views += map(copy.copy, list(recording.views))
        for record in list(recording.storages):
            known = storages.get(record.id)
            storages[record.id] = copy.copy(record) if known is None else _merge_storage(known, record)
        merged.captures += map(copy.copy, recording.captures)
        merged.hazards += map(copy.copy, recording.hazards)
        merged.about |= recording.about
    merged.storages = sorted(storages.values(), key=lambda record: record.born)
    merged.pools = list({pool.id: copy.copy(pool) for recording in recordings for pool in recording.pools}.values())
    merged.ops.sort(key=lambda op: op.step)
    for capture, name in zip(merged.captures, graph_names(merged.captures).values(), strict=True):
        capture.name = name
    return merged


def _layout(target: Tensor | UntypedStorage) -> tuple[str, int, tuple[int, ...], tuple[int, ...], int]:
    if isinstance(target, UntypedStorage):
        return "uint8", 1, (target.nbytes(),), (1,), 0
    with dispatcher.without_torch_function():
        dtype, offset = target.dtype, int(target.storage_offset())
        return dtype_name(dtype), dtype.itemsize, tuple(target.shape), target.stride(), offset


def _add_holders(recording: Recording, roots: Mapping[str, object]) -> None:
    alive = {record.id for record in recording.storages if record.died is None}
    views = {(v.storage, v.dtype, v.itemsize, v.sizes, v.strides, v.offset): v.id for v in recording.views}
    for link in holders.search(roots) if alive else ():
        if (storage := held_storage(link)) is None or serial(storage) not in alive:
            continue
        key = (serial(storage), *_layout(link.target))
        if key not in views:
            views[key] = next_view_id()
            recording.views.append(View(views[key], *key))
        recording.holders.append(Holder(link.path(), views[key], link.site()))


def _about() -> dict[str, str]:
    about = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.cuda.is_initialized():
        about["device"] = torch.cuda.get_device_name()
    if "RANK" in os.environ:
        about["rank"] = os.environ["RANK"]
    return about


def liveness(recorders: Iterable[Recorder], roots: Mapping[str, object] = MappingProxyType({})) -> Liveness:
    """A merged copy of the recordings, with the holders that can be reached from the stack and from `roots`."""
    recording = _merge([recorder.recording for recorder in dict.fromkeys(recorders)])
    recording.about = _about() | recording.about
    _add_holders(recording, roots)
    return Liveness(recording)
