"""Observing someone else's capture."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from graphtrack.checker.foreign_calls import CallWatcher, ForeignCall
from graphtrack.checker.foreign_nodes import ForeignNodes
from graphtrack.checker.hazards import Violation
from graphtrack.checker.pointer_tables import DTYPES, TableSearch, pointer_casts
from graphtrack.checker.routes import Router
from graphtrack.checker.storage_table import SharedPool, StorageTable
from graphtrack.checker.used_names import UsedNames
from graphtrack.checker.used_storages import LOWEST_ADDRESS, UsedStorages
from graphtrack.checker.weak_paths import WeakPaths
from graphtrack.compat import autograd, dispatcher, launches, references
from graphtrack.compat.storage import stream_is_capturing
from graphtrack.liveness.accesses import Access, GraphOp, with_origins
from graphtrack.liveness.records import Op, Recording, Site
from graphtrack.memory.layout import byte_range
from graphtrack.observe.observer import Call, Observer
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.oplog import dtype_name
from graphtrack.observe.recorder import Recorder, serial, storage_of
from graphtrack.triton_kernels import driver

_ALLOCATIONS = ("aten.empty", "aten.new_empty")
_COPIES = ("aten.copy_.", "aten._to_copy.", "aten._foreach_copy_.")


class PassiveObserver(Observer):
    """Only records. Inductor's graph trees keep their own books, and free and alias on purpose."""

    passive = True

    def __init__(self, name: str) -> None:
        super().__init__(Recorder())
        self.capture = self.recorder.begin(name)

    def start(self) -> None:
        dispatcher.insert(self, 0)  # below the program's own modes, so that it sees what they really run

    def stop(self) -> None:
        dispatcher.remove(self)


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


def _storages_in(values: list[Any]) -> set[int]:
    return {serial(storage) for storage in map(storage_of, tensors_in(values)) if storage is not None}


def _is_captured(call: Call, device: torch.device) -> bool:
    # A compiled Triton kernel can be told its stream. In a call with a `grid`, that is a parameter like any other.
    if call.kind == "launch" and "grid" not in call.kwargs and type(stream := call.kwargs.get("stream")) is int:
        return stream_is_capturing() if torch.version.hip else driver.is_capturing(torch.cuda.current_device(), stream)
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
        self.casts: dict[int, int] = {}  # the weight that autocast's cache made a storage from
        self.ran_backward = False
        self.on_backward: Callable[[], None] | None = None  # called at each op of one, on the autograd engine's thread
        self.used_names = UsedNames(sys._getframe())
        self.router = Router(self.used_names)
        # Now, and not at the end: by then the captured code may have dropped or rebound what it read.
        self.paths = WeakPaths(sys._getframe())
        self.used = UsedStorages(storage_table, self.recorder, self.paths)
        self.storages, self.tables = self.used.tracked, TableSearch(self.used)
        self.nodes = ForeignNodes(self.used, self.used_names, self.tables, self.graph)
        self._calls = CallWatcher(self.nodes)
        self._kernel: Any = None  # of the latest Triton launch, unless Inductor wrote it

    def start(self) -> None:
        super().start()
        self.nodes.skip_nodes()
        self._calls.start()

    def stop(self) -> None:
        self._calls.stop()
        super().stop()

    def catch_up(self) -> None:
        """Just before the capture ends."""
        with self._calls.paused():
            self._read_nodes(self.site())

    def _read_nodes(self, site: Site | None) -> None:
        """Those that the profile hook has not tied to a line."""
        if self.nodes.has_new_nodes():
            self.nodes.note_nodes(sys._getframe().f_back, site)

    def on_launch(self, launch: launches.Launch) -> Any:
        self._kernel = None if launch.generated else launch.kernel
        return super().on_launch(launch)

    def run(self, call: Call) -> Any:
        with self._calls.paused():
            self.used_names.note(sys._getframe().f_back)
            self._read_nodes(site := self.site())
            if autograd.in_backward():
                self.ran_backward = True
                if self.on_backward is not None:
                    self.on_backward()
            with dispatcher.without_torch_function():
                if (device := _device_of(call)) is not None and not _is_captured(call, device):
                    self._refuse(call, certain_reads(call) + call.writes, site)
            self.look_inside(call)
            if _is_custom(call) and call.touches_bytes and not call.is_collective:
                call.function = functools.partial(self._run_custom, call.function, call.name, site)
                return self.perform(call, site)
            with self.nodes.around_known_op() if call.touches_bytes else contextlib.nullcontext():
                return self.perform(call, site)

    def _run_custom(self, kernel: Any, name: str, site: Site | None, /, *args: Any, **kwargs: Any) -> Any:
        """Its kernels may use more than it was given, or be launched on the wrong stream."""
        before = self.nodes.count_nodes()
        with dispatcher.without_torch_function():
            given = _storages_in([args, kwargs])
        with self.nodes.around_custom_op(given), self._calls.resumed():
            result = kernel(*args, **kwargs)
        with self.nodes.around_custom_op(given), dispatcher.without_torch_function():
            self._read_nodes(site)
            if site is not None and self.nodes.count_nodes() == before:
                self.nodes.note_idle_call(ForeignCall(name, site, False), given | _storages_in([result]))
        return result

    def on_recorded(self, call: Call, result: Any, op: Op) -> None:
        made = self._made(call, result)
        if (device := _device_of(call)) is not None and _is_captured(call, device):
            self._note_input(call)
            reads, writes = self._reached(call, call.reads), self._reached(call, call.writes + made)
            addresses = {key: tensor.untyped_storage().data_ptr() for key, tensor in reads + writes}
            self.graph[op.step] = GraphOp(addresses, _is_custom(call), self._pointers(call, op.site))
            self._note_integers(call, op, reads, writes)
            self._note_work(call, op, reads, {key for key, _ in writes})
        elif device is not None:
            self._refuse(call, call.reads + call.writes + made, op.site)  # a factory has no tensor until it has run
        elif call.name.startswith(_ALLOCATIONS):
            for key, _ in self._reached(call, made):
                self.nodes.note_allocation(key)

    def finish(self, pool: SharedPool | None) -> Recording:
        """The recording, in which a device storage is the graph's own if it is new and lies in `pool`.

        Pinned memory has private pools too, as has the driver's allocator, but no snapshot shows them.
        """
        before = set(self.paths.ends)
        self.used_names.finish()
        self.paths.add_scopes(self.used_names.scopes)
        self.nodes.finish(self.router)
        allocated = {}
        for key, tracked in self.storages.items():
            tracked.place(self.storage_table.pool_at(tracked.placed_at))
            if pool is not None and tracked.record.device != "cpu":
                allocated[key] = tracked.pool is pool and key in self.used.new and key not in before
        return with_origins(self.recorder.recording, allocated)

    def _note_integers(self, call: Call, op: Op, *sides: list[tuple[int, Tensor]]) -> None:
        """They may be a pointer table, or on their way into one."""
        reads, writes = ([access_to(t, call.name, op.site) for _, t in side if t.dtype in DTYPES] for side in sides)
        if reads or writes:
            follows, expects = _is_custom(call) and not call.is_collective, False
            if call.kind == "launch" and self._kernel is not None:
                follows, expects = pointer_casts(self._kernel)
            self.tables.note(op, reads, writes, follows_addresses=follows, expects=expects)

    def _note_work(self, call: Call, op: Op, reads: list[tuple[int, Tensor]], written: set[int]) -> None:
        missed = self.nodes.missed
        if call.kind == "launch" or call.is_collective:
            missed.note_nodes({*self.graph[op.step].addresses, *(a.storage for a in self.graph[op.step].pointers)})
        elif missed.has_blanks() and not _is_custom(call):
            missed.note_aten_op(call, (access_to(tensor, call.name, op.site) for _, tensor in reads), written)
        self.nodes.note_op(written)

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

    def _made(self, call: Call, result: Any) -> list[Tensor]:
        """The results that are no aliases. Those of `empty` are tracked too, since they may get some."""
        made = []
        for tensor in tensors_in([result]):
            if (storage := storage_of(tensor)) is not None and storage.is_cuda:
                self.storage_table.note_move(storage)
                if self.used.add(storage, may_make_aliases(call)).is_alias:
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
                found.append((key := self.used.add(storage).record.id, tensor))
                if tensor.requires_grad and (weight := references.cast_leaf(tensor)) is not None:
                    self.casts[key] = serial(weight.untyped_storage())
        return found

    def _pointers(self, call: Call, site: Site | None) -> tuple[Access, ...]:
        """The storages that a kernel was given as plain integers. What it does with them is not known."""
        found = []
        values = (*call.args, *(value for name, value in call.kwargs.items() if name != "stream"))
        for value in values if call.kind == "launch" else ():
            if type(value) is int and value >= LOWEST_ADDRESS and (storage := self.used.index.at(value)) is not None:
                key, base = self.used.add(storage).record.id, storage.data_ptr()
                end = base + storage.nbytes()
                found.append(Access(key, base, value, end, call.name, site, "uint8", (end - value,)))
        return tuple(found)


def _is_pinned(tensor: Tensor) -> bool:
    with dispatcher.without_modes():
        return tensor.is_pinned()
