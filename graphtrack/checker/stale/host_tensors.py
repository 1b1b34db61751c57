"""The CPU tensors whose values went into a graph, and the contents of tensors and arrays as plain values."""

import ctypes
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import dispatcher, schemas
from graphtrack.liveness.dataflow import end_nbytes, is_born
from graphtrack.liveness.records import Op, Site, View
from graphtrack.observe.recorder import Recorder
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES

_READ_WITH_NO_OP = re.compile(r"\]\.(tolist|numpy)\(")


class Elements(NamedTuple):
    dtype: Any  # numpy's or torch's
    data: bytes

    def numbers(self) -> Any:
        """A list, or the only one."""
        if isinstance(self.dtype, np.dtype):
            found = np.frombuffer(self.data, self.dtype).tolist()
        else:
            with dispatcher.without_modes(), dispatcher.without_torch_function():
                found = torch.frombuffer(bytearray(self.data), dtype=self.dtype).tolist() if self.data else []
        return found[0] if len(found) == 1 else found


def elements(value: Any) -> Any:
    """Those of an array or a CPU tensor. Anything else is left as it is."""
    if issubclass(type(value), np.ndarray):
        return Elements(value.dtype, value.tobytes())
    if not issubclass(type(value), Tensor):
        return value
    with dispatcher.without_modes(), dispatcher.without_torch_function():
        if not value.is_cpu:
            return value
        dense = value.detach().contiguous()
        return Elements(dense.dtype, ctypes.string_at(dense.data_ptr(), dense.nbytes))


@dataclass(slots=True)
class HostRange:
    """Bytes of a CPU storage that the captured code read on the host."""

    storage: weakref.ref[UntypedStorage]
    serial: int
    start: int
    end: int
    dtype: torch.dtype
    site: Site | None
    is_updated: bool = False  # the code went on to write them

    def elements(self) -> Elements:
        if (storage := self.storage()) is None or storage.nbytes() < self.end:
            raise LookupError
        return Elements(self.dtype, ctypes.string_at(storage.data_ptr() + self.start, self.end - self.start))


def host_ranges(recorder: Recorder) -> Iterator[HostRange]:
    recording = recorder.recording
    older = {each.id for each in recording.storages if each.device == "cpu" and not is_born(each) and each.died is None}
    on_device = {each.id for each in recording.storages if each.device != "cpu"}
    views = {view.id: view for view in recording.views} if older else {}
    found: dict[tuple[int, int, int], HostRange] = {}
    written: set[int] = set()
    for op in recording.ops if older else ():
        reads, writes = [views[key] for key in op.reads], [views[key] for key in op.writes]
        if op.site is not None and _READ_WITH_NO_OP.search(op.site.text) and op.name.startswith("aten.slice."):
            reads += [views[key] for key in op.aliases]
        may_be_by_address = _takes_addresses(op) and any(view.storage in on_device for view in reads + writes)
        for view in reads:
            if view.storage in older and view.storage not in written:
                reference = recorder.watches[view.storage]
                key = view.storage, view.offset * view.itemsize, end_nbytes(view)
                if 0 < key[2] - key[1] <= MAX_VALUE_NBYTES and not (may_be_by_address and _is_pinned(reference())):
                    found.setdefault(key, HostRange(reference, *key, getattr(torch, view.dtype), op.site))
        for view in (view for view in writes if view.storage in older):
            written.add(view.storage)
            for each in found.values():
                each.is_updated |= _overlaps(each, view)
    return iter(found.values())


def host_draws(recorder: Recorder) -> Iterator[Op]:
    """The ops that drew random numbers on the CPU."""
    recording = recorder.recording
    on_host = {each.id for each in recording.storages if each.device == "cpu"}
    views = {view.id for view in recording.views if view.storage in on_host}
    return (op for op in recording.ops if op.writes and views.issuperset(op.writes) and schemas.draws(op.name, {}))


def _overlaps(found: HostRange, view: View) -> bool:
    return view.storage == found.serial and view.offset * view.itemsize < found.end and found.start < end_nbytes(view)


def _takes_addresses(op: Op) -> bool:
    """ATen's other operators take a CPU scalar by value."""
    return "copy" in op.name or not op.name.startswith("aten.")


def _is_pinned(storage: UntypedStorage | None) -> bool:
    with dispatcher.without_modes():
        return storage is not None and torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).is_pinned()
