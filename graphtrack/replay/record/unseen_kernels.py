"""Work on the device that no op shows: what a graph gained between ops, and what it should have gained and did not."""

import itertools
from collections.abc import Callable, Collection, Iterable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import graph_nodes
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording, Site
from graphtrack.memory.layout import is_released, span_nbytes
from graphtrack.observe.recorder import next_step, serial
from graphtrack.observe.sites import user_site
from graphtrack.replay import advice
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.stand_ins import Buffer
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.slots import Kind
from graphtrack.replay.state.snapshot import Snapshot

_MAX_TABLE_NBYTES = 1 << 20
_LAUNCHING_NAMES = frozenset({"c_void_p", "cuLaunchKernel", "cuLaunchKernelEx", "cudaLaunchKernel"})
_LAUNCHING_PACKAGES = frozenset({"ctypes", "_ctypes", "cffi", "_cffi_backend", "cuda", "cupy", "pycuda"})
_ALLOCATIONS = ("aten.empty", "aten.new_empty")


class _Gain(NamedTuple):
    """Nodes that no ATen op or Triton launch added."""

    step: int
    words: list[int] | None  # None if they were not read


class _Pointer(NamedTuple):
    """A storage whose address the function took."""

    gap: int  # how many ops and launches had run
    step: int
    storage: int
    span: range
    site: Site | None


class UnseenKernels:
    """Entered around each op of a CUDA capture. The ops' own nodes are counted, and never read."""

    def __init__(self, stream: int) -> None:
        self.between_ops: list[_Gain] = []
        self.follows_addresses = False  # a kernel ran that may load addresses from memory
        self._stream, self._depth, self._gap, self._count = stream, 0, 0, 0
        self._count_nodes = graph_nodes.counter(stream)
        self._custom_steps: list[int] = []  # of custom ops that added nodes
        self._pointers: list[_Pointer] = []

    def begin(self) -> None:
        self._count = self._count_nodes() or 0

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `with self:` around an op that calls no other."""
        if self._depth:
            return function(*args, **kwargs)
        if self._count_nodes() != self._count:
            self.collect()
        try:
            return function(*args, **kwargs)
        finally:
            self._gap += 1
            self._count = self._count_nodes() or 0

    def __enter__(self) -> None:
        if not self._depth:
            self.collect()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._gap += 1
            self.begin()

    def collect(self) -> None:
        """Read the nodes that have been added since the last op."""
        if (count := self._count_nodes()) is None:
            self._pointers.clear()  # with nothing to go by, they are taken to be in the graph
            self._custom_steps[:] = [next_step()]
        elif count > self._count:
            nodes = graph_nodes.newest(self._stream, self._count, count)
            read = [None] if nodes is None else [*map(graph_nodes.words, nodes)]
            words = [word for each in read for word in each or ()]
            if words or None in read:
                self.between_ops.append(_Gain(next_step(), None if None in read else words))
            self._count, self._gap = count, self._gap + 1

    def note_custom_op(self) -> None:
        """At the end of one."""
        if self._count_nodes() != self._count:
            self._custom_steps.append(next_step())

    def note_pointer(self, tensor: Tensor) -> None:
        if tensor.is_cuda and not self._depth and tensor.layout is torch.strided and tensor.numel():
            if self._count_nodes() not in (None, self._count):
                self.collect()
            start = (storage := tensor.untyped_storage()).data_ptr()
            span = range(start, start + storage.nbytes())
            self._pointers.append(_Pointer(self._gap, next_step(), serial(storage), span, user_site()))

    def may_use(self, spans: list[range]) -> bool:
        return any(_mentions(gain, spans) for gain in self.between_ops)

    # Launches that missed the capture.

    def unused_pointer(self, literals: Iterable[UntypedStorage], recording: Recording) -> Site | None:
        """Where addresses were taken together, of which none reached a kernel or a table.

        The next launch may take some of them, so one counts alone if it is of an input or an op's result that is then
        not used at all. Any other may be of a workspace that was not needed.
        """
        if not self._pointers:
            return None
        tables = (graph_nodes.bytes_at(s.data_ptr(), s.nbytes()) for s in literals if s.nbytes() <= _MAX_TABLE_NBYTES)
        stored = _Gain(next_step(), [word for table in tables for word in graph_nodes.words_in(table)])
        gains = [*self.between_ops, *(_Gain(step, None) for step in self._custom_steps), stored]
        storage_of = {view.id: view.storage for view in recording.views}
        last_read = {storage_of[view]: op.step for op in recording.ops for view in op.reads}
        filled = {storage_of[view] for op in recording.ops for view in op.writes}
        filled.update(storage.id for storage in recording.storages if storage.origin == "input")
        for _, group in itertools.groupby(self._pointers, lambda pointer: pointer.gap):
            together = [*group]
            missed = [p for p in together if not any(g.step > p.step and _mentions(g, [p.span]) for g in gains)]
            for pointer in missed:
                is_wasted = pointer.storage in filled and last_read.get(pointer.storage, 0) < pointer.step
                if is_wasted or len(missed) == len(together):
                    return pointer.site
        return None

    def unfilled_tensor(self, recording: Recording) -> Site | None:
        """Where a tensor was allocated that is read or kept, though nothing in the graph can have filled it."""
        storage_of, records = {v.id: v.storage for v in recording.views}, {s.id: s for s in recording.storages}
        gains = [*self.between_ops, *(_Gain(step, None) for step in self._custom_steps)]
        blank, used = set[int](), set[int]()
        for op in recording.ops:
            if op.name.startswith(_ALLOCATIONS):
                blank.update(storage_of[view] for view in op.aliases)
            elif op.name.startswith(("aten.", "triton.", "c10d.", "_c10d_functional.")):
                blank.difference_update(storage_of[view] for view in op.writes)
                used.update(storage_of[view] for view in op.reads if op.name.startswith("aten."))
        for record in (records[number] for number in sorted(blank & (used | dataflow.escaping(recording)))):
            if record.device != "cpu" and record.nbytes and not any(gain.step > record.born for gain in gains):
                return record.born_at or recording.captures[0].site
        return None


def _mentions(gain: _Gain, spans: Collection[range]) -> bool:
    return gain.words is None or any(word in span for span in spans for word in gain.words)


def can_launch(hints: Hints, snapshot: Snapshot) -> bool:
    """Whether the function has the means to launch a kernel on bare addresses."""
    values = (slot.value for slot in snapshot.slots)
    modules = {value.__name__ if type(value) is ModuleType else type(value).__module__ for value in values}
    packages = {str(module).partition(".")[0] for module in modules}
    return bool(_LAUNCHING_NAMES & hints.names.mentioned or _LAUNCHING_PACKAGES & packages)


def missed_launch(site: Site) -> Obstacle:
    """No cut can help: the statement that launches is not the one that was seen."""
    cause = "a tensor is meant for a kernel that is not in the graph, as when a launch names stream 0 or an old stream"
    remedy = "Launch on `torch.cuda.current_stream()`. If that kernel writes state, the capture has run it once more."
    return Obstacle(cause, remedy, site=site, is_general=True)


def check_stored_addresses(unseen: UnseenKernels, buffers: list[Buffer], hints: Hints, snapshot: Snapshot) -> None:
    """A kernel that has an input's own address goes around the copy, so such an input is used in place from now on."""
    slots = [member.slot for buffer in buffers if buffer.device.type == "cuda" for member in buffer.members]
    if not slots or not (unseen.between_ops or unseen.follows_addresses):
        return
    words = [np.array(gain.words or (), np.uint64) for gain in unseen.between_ops]
    for table in (slot.value for slot in snapshot.of_kind(Kind.TENSOR)):
        is_table = table.dtype in (torch.int64, torch.uint64) and 0 < table.nbytes <= _MAX_TABLE_NBYTES
        if is_table and type(table) is Tensor and (table.is_cuda or table.is_cpu) and not is_released(table):
            words.append(table.cpu().resolve_neg().numpy().astype(np.uint64).ravel())
    addresses = np.concatenate(words) if words else np.empty(0, np.uint64)
    reached = [s.path for s in slots if (addresses - np.uint64(s.value.data_ptr()) < span_nbytes(s.value)).any()]
    if reached:
        hints.pinned.update(reached)
        cause = f"a kernel may reach `{reached[0]}` through a stored address"
        raise Obstacle(cause, advice.for_sharing(reached[0]), path=reached[0], retry=True)
