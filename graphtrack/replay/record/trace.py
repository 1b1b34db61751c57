"""What goes into a capture, and what comes out."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from torch import Tensor, UntypedStorage
from torch.cuda import Stream

from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Storage
from graphtrack.observe.recorder import Recorder
from graphtrack.observe.source import Variable
from graphtrack.replay.autograd.backward import Subgraph
from graphtrack.replay.autograd.saving import Recycling, Saved
from graphtrack.replay.buckets import Padding
from graphtrack.replay.record.capture_observer import CudaCapture
from graphtrack.replay.record.host_ops import HostOp
from graphtrack.replay.record.results import NewTensor, Output, Store
from graphtrack.replay.record.stand_ins import Buffer
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.runtime.pool import Need, ReplayPool
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.lookups import Lookups
from graphtrack.replay.state.slots import Slot
from graphtrack.replay.state.snapshot import Snapshot, Subject


class Job(Struct, frozen=True):
    """A call that is to be captured."""

    hints: Hints
    warmup: Warmup
    snapshot: Snapshot
    padding: Padding | None
    owner: object  # stands for the wrapper
    wrap_backward: Callable[[Subject], Callable[..., Any]]  # a backward is one more function to graph

    @property
    def padded(self) -> dict[Slot, Tensor]:
        """With the element that each is padded with."""
        return self.snapshot.padded(self.padding)


class Autograd(Struct, frozen=True):
    """The autograd graph behind a forward's outputs."""

    parts: list[Subgraph]
    saved: Iterable[Saved]
    leaves: dict[int, Slot]  # by the `id` of their stand-ins
    recycling: Recycling | None
    is_compiled: bool


class Trace(Struct, frozen=True):
    """A finished capture. Its tensors are gone, so its recording shows what is still alive in spite of that."""

    job: Job
    recorder: Recorder
    find: Lookups
    pool: ReplayPool
    need: Need
    cuda: CudaCapture | None
    # Inputs.
    buffers: list[Buffer]
    host_arena: Tensor
    at_offset_zero: set[Slot]
    baked: set[int]  # CPU storages whose values the graph depends on
    # Work.
    host_ops: list[HostOp]
    literals: dict[int, UntypedStorage]
    borrowed: set[int]  # outside storages that have memory only while the call runs
    sees_all: bool  # every tensor that its kernels use was an argument of an observed op
    takes_pointers: bool
    rnn_dropout: bool
    draws: bool
    side_streams: set[Stream]
    # Effects.
    result: Any
    outputs: tuple[Output, ...]
    new_tensors: tuple[NewTensor, ...]
    stores: tuple[Store, ...]
    assigned: list[tuple[Slot, Slot | None]]  # for each store: the container, and the slot that it replaced
    bumped: list[Slot]  # tensors whose version rose
    autograd: Autograd | None
    spent: tuple[Variable, ...]  # outputs that the call has differentiated itself
    has_checks: bool


def survivors(recorder: Recorder) -> list[Storage]:
    """Those in memory that replays overwrite. Torch keeps its generators' state outside the pool."""
    records = filter(None, map(recorder.find, sorted(dataflow.survivors(recorder.recording))))
    return [record for record in records if record.device == "cpu" or record.pool is not None]


def holds_a_buffer(recorder: Recorder) -> bool:
    return any(storage.origin == "input" and storage.died is None for storage in recorder.storages)
