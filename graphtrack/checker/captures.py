"""Observing someone else's capture."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from graphtrack.checker.hazards import Violation
from graphtrack.checker.storage_table import SharedPool, StorageTable, TrackedStorage, covering
from graphtrack.checker.used_names import UsedNames
from graphtrack.checker.weak_paths import WeakPaths
from graphtrack.compat import dispatcher, references
from graphtrack.compat.storage import stream_is_capturing
from graphtrack.liveness.accesses import Access, GraphOp, with_origins
from graphtrack.liveness.records import Op, Recording, Site
from graphtrack.memory.layout import byte_range
from graphtrack.observe.observer import Call, Observer
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.oplog import dtype_name
from graphtrack.observe.recorder import Recorder, serial, storage_of

_LOWEST_ADDRESS = 1 << 32  # below it, an integer is a size
_COPIES = ("aten.copy_.", "aten._to_copy.", "aten._foreach_copy_.")


class PassiveObserver(Observer):
    """Only records. Inductor's graph trees keep their own books, and free and alias on purpose."""

    passive = True

    def __init__(self, name: str) -> None:
        super().__init__(Recorder())
        self.capture = self.recorder.begin(name)


def _is_custom(call: Call) -> bool:
    return call.kind == "aten" and not call.name.startswith(("aten.", "prims.", "higher_order."))


def may_make_aliases(call: Call) -> bool:
    """Whether a storage that first shows among the call's results was made by it, even if it owns nothing."""
    return call.name.startswith("aten.set_.") or _is_custom(call)


def certain_reads(call: Call) -> list[Tensor]:
    """A custom operator's schema does not tell an output buffer from a tensor that it updates."""
    written = set(map(id, call.writes)) if call.writes and _is_custom(call) else None
    return [tensor for tensor in call.reads if id(tensor) not in written] if written else call.reads


def access_to(tensor: Tensor, op: str, site: Site | None, *, reads: bool = True, writes: bool = False) -> Access:
    """For an op that is part of no graph."""
    storage, layout = tensor.untyped_storage(), (dtype_name(tensor.dtype), tensor.shape)
    return Access(serial(storage), storage.data_ptr(), *byte_range(tensor), op, site, *layout, reads, writes)


def _is_captured(device: torch.device) -> bool:
    if device.index in (None, torch.cuda.current_device()):
        return stream_is_capturing()
    with torch.cuda.device(device):
        return stream_is_capturing()


def _device_of(call: Call) -> torch.device | None:
    """The CUDA device that a call queues work on."""
    if not call.touches_bytes:
        return None
    for tensor in call.reads + call.writes:
        if tensor.is_cuda:
            return tensor.device
    # A factory, or a copy from the host. `zeros_like` takes its device from the argument that it does not read.
    device = call.kwargs.get("device") if call.kind == "aten" else None
    device = device or next((tensor.device for tensor in tensors_in(call.args[:1])), None)
    if device is None and call.kind == "launch":
        return torch.device("cuda")
    return device if isinstance(device, torch.device) and device.type == "cuda" else None


class CheckingObserver(PassiveObserver):
    """Also notes which ops the graph holds, at which addresses, and how the program reached their storages."""

    def __init__(self, name: str, storage_table: StorageTable, report: Callable[..., None]) -> None:
        super().__init__(name)
        self.storage_table, self._report = storage_table, report
        self.graph: dict[int, GraphOp] = {}  # by step
        self.storages: dict[int, TrackedStorage] = {}
        self.new: set[int] = set()  # those that the table got from this capture
        self.casts: dict[int, int] = {}  # the weight that autocast's cache made a storage from
        self.used_names = UsedNames(sys._getframe())
        # Now, and not at the end: by then the captured code may have dropped or rebound what it read.
        self.paths = WeakPaths(sys._getframe())

    def run(self, call: Call) -> Any:
        self.used_names.note(sys._getframe().f_back)
        site = self.site()
        with dispatcher.without_torch_function():
            if (device := _device_of(call)) is not None and not _is_captured(device):
                self._refuse(call, certain_reads(call) + call.writes, site)
        self.look_inside(call)
        return self.perform(call, site)

    def on_recorded(self, call: Call, result: Any, op: Op) -> None:
        tensors = call.reads + call.writes + self._made(call, result)
        if (device := _device_of(call)) is not None and _is_captured(device):
            self._note_input(call)
            addresses = {key: tensor.untyped_storage().data_ptr() for key, tensor in self._reached(call, tensors)}
            self.graph[op.step] = GraphOp(addresses, _is_custom(call), self._pointers(call, op.site))
        elif device is not None:
            self._refuse(call, tensors, op.site)  # a factory has no tensor to show until it has run

    def finish(self, pool: SharedPool | None) -> Recording:
        """The recording, in which a device storage is the graph's own if it is new and lies in `pool`.

        Pinned memory has private pools too, as has the driver's allocator, but no snapshot shows them.
        """
        allocated = {}
        for key, tracked in self.storages.items():
            tracked.place(self.storage_table.pool_at(tracked.placed_at))
            if pool is not None and tracked.record.device != "cpu":
                allocated[key] = tracked.pool is pool and key in self.new and key not in self.paths.ends
        self.used_names.finish()
        self.paths.add_scopes(self.used_names.scopes)
        return with_origins(self.recorder.recording, allocated)

    def _note_input(self, call: Call) -> None:
        """A graph has no arguments, so its input is taken to be the first tensor it reads that is no parameter."""
        for tensor in () if self.capture.inputs else call.reads:
            is_weight = isinstance(tensor, Parameter) or isinstance(tensor._base, Parameter)
            if not is_weight and (storage := storage_of(tensor)) is not None and not self.recorder.is_born(storage):
                self.capture.inputs = (f"{dtype_name(tensor.dtype)}{list(tensor.shape)}",)
                return

    def _refuse(self, call: Call, tensors: list[Tensor], site: Site | None) -> None:
        accesses = [access_to(tensor, call.name, site) for _, tensor in self._reached(call, tensors)]
        for access in (accesses or self._pointers(call, site))[:1]:
            violation = Violation("not_captured", self.storages[access.storage], access)
            self._report([violation], self.capture, self.capture.site)

    def _track(self, storage: UntypedStorage, just_made: bool = False) -> TrackedStorage:
        if (key := self.recorder.storage(storage).id) not in self.storages:
            if storage not in self.storage_table.live:
                self.new.add(key)
            self.storages[key] = self.storage_table.add(storage, self.recorder, just_made)
        return self.storages[key]

    def _made(self, call: Call, result: Any) -> list[Tensor]:
        """The results that are no aliases. Those of `empty` are tracked too, since they may get some."""
        made = []
        for tensor in tensors_in([result]):
            if (storage := storage_of(tensor)) is not None and storage.is_cuda:
                self.storage_table.note_move(storage)
                if self._track(storage, may_make_aliases(call)).is_alias:
                    continue
            made.append(tensor)
        return made

    def _reached(self, call: Call, tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
        """Those whose memory the device uses, each with its storage's id."""
        # Other operators take a CPU scalar by value.
        reaches_host = call.kind == "launch" or call.name.startswith(_COPIES) or not call.name.startswith("aten.")
        found = []
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None and tensor.numel() and (storage.is_cuda or (reaches_host and _is_pinned(tensor))):
                found.append((key := self._track(storage).record.id, tensor))
                if tensor.requires_grad and (weight := references.cast_leaf(tensor)) is not None:
                    self.casts[key] = serial(weight.untyped_storage())
        return found

    def _pointers(self, call: Call, site: Site | None) -> tuple[Access, ...]:
        """The storages that a kernel was given as plain integers. What it does with them is not known."""
        found = []
        values = (*call.args, *(value for name, value in call.kwargs.items() if name != "stream"))
        for value in values if call.kind == "launch" else ():
            if type(value) is int and value >= _LOWEST_ADDRESS:
                for storage in covering(self.paths.storages(), value)[:1]:
                    key, base = self._track(storage).record.id, storage.data_ptr()
                    end = base + storage.nbytes()
                    found.append(Access(key, base, value, end, call.name, site, "uint8", (end - value,)))
        return tuple(found)


def _is_pinned(tensor: Tensor) -> bool:
    with dispatcher.without_modes():
        return tensor.is_pinned()
