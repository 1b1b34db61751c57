"""One capture, from stand-ins to the finished graph. It leaves the program's state as it found it."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import cudnn, graphs, modes
from graphtrack.compat.accumulators import accumulating_on_this_stream
from graphtrack.liveness.records import Origin
from graphtrack.memory.layout import span_nbytes
from graphtrack.observe.observer import Call
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.replay.autograd.saving import Saved, saving_into
from graphtrack.replay.buckets import Padding
from graphtrack.replay.cached_graph import Need
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record import rules
from graphtrack.replay.record.journal import MAX_VALUE_NBYTES, Journal, Store
from graphtrack.replay.record.literals import watching_lists
from graphtrack.replay.record.observers import CaptureObserver, Setting
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.record.stand_ins import Buffer, Staging, dressed_as, make_stand_ins, plan_staging
from graphtrack.replay.record.warmup import Lessons, Warmup
from graphtrack.replay.runtime import resizing
from graphtrack.replay.runtime.cuda import CudaGraph, live_blocks
from graphtrack.replay.runtime.pool import Pool, pool_for
from graphtrack.replay.runtime.transfers import Checks, Uploads
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.replay.state.snapshot import Snapshot


@dataclass(slots=True)
class Job:
    """A call that is to be captured."""

    lessons: Lessons
    warmup: Warmup
    snapshot: Snapshot
    padding: Padding | None
    owner: object  # stands for the wrapper
    graph_backward: Callable[..., Callable[..., Any]]


@dataclass(slots=True, weakref_slot=True)
class Take:
    """A capture in progress, and then what it found."""

    job: Job
    pool: Pool
    need: Need
    staging: Staging
    padded: dict[Slot, Tensor]
    journal: Journal
    recorder: Recorder
    observer: CaptureObserver = field(init=False)
    cuda: CudaGraph | None = None
    stand_ins: dict[Slot, Any] = field(default_factory=dict)
    saved: weakref.WeakSet[Saved] = field(default_factory=weakref.WeakSet)
    at_offset_zero: set[Slot] = field(default_factory=set)  # inputs whose storage offset the call relies on
    result: Any = None
    stores: list[Store] = field(default_factory=list)
    bumped: list[Slot] = field(default_factory=list)

    def buffer_of(self, storage: UntypedStorage) -> Buffer | None:
        number = serial(storage)
        found = next((buffer for buffer in self.staging.buffers if buffer.storage == number), None)
        return found or self.staging.buffer_at(storage.device, storage.data_ptr())  # `from_numpy` makes its own

    def name_of(self, storage: UntypedStorage) -> str:
        """For a message: the first slot in which the call finds a tensor on that storage."""
        for slot in self.job.snapshot.of_kind(Kind.TENSOR):
            if self.stand_ins.get(slot, slot.value).untyped_storage() is storage:
                return f"`{slot.path}`"
        return "a tensor"

    def survivors(self, origin: Origin) -> list[UntypedStorage]:
        """The storages of the capture that something still holds."""
        # A full collection takes a tenth of a second. Most cycles are young, and a history may keep what it likes.
        for generation in (1,) if self.saved else (1, 2):
            if not self._alive(origin):
                return []
            gc.collect(generation)
        return self._alive(origin)

    def _alive(self, origin: Origin) -> list[UntypedStorage]:
        alive = [storage for record, storage in self.recorder.live() if record.origin == origin]
        if not alive or origin != "intermediate" or self.pool.cuda is None:
            return alive
        blocks = live_blocks(self.pool.cuda.handle)  # torch keeps its generators' state outside the pool
        return [storage for storage in alive if storage.device.type == "cpu" or storage.data_ptr() in blocks]

    def release(self) -> None:
        """Break the cycle through the observer, so that the memory goes back at once."""
        with contextlib.suppress(AttributeError):
            vars(self.observer).clear()

    # What the observer asks.

    def on_numpy_use(self) -> None:
        arrays = [buffer.lead.slot.path for buffer in self.staging.buffers if buffer.is_array]
        self.job.lessons.valued.update(arrays)
        remedy = "Convert it with `torch.as_tensor` first, and compute on the tensor."
        obstacle = Obstacle(f"numpy computes with `{'`, `'.join(arrays)}`", remedy, retry=True)
        self.observer.profile.obstacle = self.observer.profile.obstacle or obstacle
        raise obstacle

    def on_numpy(self, storage: UntypedStorage) -> bool:
        if self.buffer_of(storage) is not None:
            return False
        arrays = (slot.value for slot in self.job.snapshot.of_kind(Kind.ARRAY))
        known = any(0 <= storage.data_ptr() - array.ctypes.data <= array.nbytes for array in arrays)
        if storage.nbytes() and not known and any(buffer.is_array for buffer in self.staging.buffers):
            self.on_numpy_use()  # it may have been computed from one of them
        return True

    def on_as_strided(self, call: Call) -> None:
        buffer = self.buffer_of(call.args[0].untyped_storage())
        if buffer is None or buffer.is_array or not rules.called_by_user():
            return
        slot, real = buffer.lead.slot, buffer.lead.slot.value
        is_absolute = len(call.args) > 3 and call.args[3] is not None
        if span_nbytes(real) > real.nbytes or buffer.members[1:] or (is_absolute and real.storage_offset()):
            self.job.lessons.pinned.add(slot.path)
            cause = f"`as_strided` can reach memory outside `{slot.path}`"
            raise Obstacle(cause, "Pass the whole tensor, and slice it inside.", retry=True)
        if is_absolute:
            self.at_offset_zero.add(slot)


def prepare(job: Job) -> Take:
    """Choose the planned inputs, and find them a pool."""
    lessons, snapshot, device = job.lessons, job.snapshot, job.warmup.device
    if job.warmup.obstacle is not None:
        raise job.warmup.obstacle.bare()
    _check_device(job.warmup)
    _check_names(lessons, snapshot)
    padded = dict(zip(snapshot.padded(job.padding), job.padding.fills.values(), strict=True)) if job.padding else {}
    planned = [s for s in snapshot.of_kind(Kind.TENSOR, Kind.ARRAY) if s in padded or lessons.is_planned(s)]
    # A gradient that the call only drops or replaces needs no buffer. If the capture does use it, that is by pointer.
    planned = [slot for slot in planned if slot.key != "grad" or slot.path in lessons.written | lessons.read]
    planned = [slot for slot in planned if slot.kind is Kind.ARRAY or slot.value.is_cpu or slot.value.device == device]
    for slot in snapshot.of_kind(Kind.ARRAY):
        if slot not in planned and (slot.value.nbytes > MAX_VALUE_NBYTES or slot.value.dtype.hasobject):
            raise Obstacle(f"numpy computes with `{slot.path}`, too large to compare on each call", "Make it a tensor.")
    staging = plan_staging(planned, device, lessons.written, exact=lessons.exact_strides)
    need = Need(staging.arena_nbytes, job.warmup.seed_nbytes)
    pool = lessons.subject.recycling.pool(device, need) if lessons.subject.recycling else None
    pool = pool or pool_for(device, need, job.owner if job.warmup.differentiable else None, job.warmup.groups)
    return Take(job, pool, need, staging, padded, Journal(snapshot), Recorder())


def _check_device(warmup: Warmup) -> None:
    device = warmup.device
    if device.type == "cuda" and (allocator := torch.cuda.get_allocator_backend()) != "native":
        cause = f"torch's CUDA allocator is `{allocator}`, which does not show what is in a graph's pool"
        remedy = "Use the native one: take `backend:` out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF."
        raise Obstacle(cause, remedy if allocator == "cudaMallocAsync" else "Use the native one.")
    if warmup.rnn_dropout and cudnn.dropout_state(device) is None:
        cause = "the generator was seeded since its last call, and cuDNN seeds an RNN's dropout on the host"
        raise Obstacle(cause, "Seed it once, before the first call.", retry=True)


def _check_names(lessons: Lessons, snapshot: Snapshot) -> None:
    """Some facts about a tensor are read with no op and no call, and are not the same for a stand-in."""
    own, tensors = lessons.names.own, snapshot.of_kind(Kind.TENSOR)
    if "_version" in own:
        raise Obstacle("it reads a tensor's `_version`", "Rebuild what depends on it outside the function.")
    if "default_rng" in own:
        raise Obstacle("it makes a numpy random generator", "Draw outside and pass the value in, or use torch's.")
    if own & {"is_leaf", "grad_fn"} and (inner := next((s for s in tensors if not s.value.is_leaf), None)):
        raise Obstacle(f"it may ask whether `{inner.path}` is a leaf", "Ask that outside the function.")
    keys = {id(key) for slot in snapshot.of_kind(Kind.DICT) if slot.keys is None for key in slot.value}
    lessons.pinned.update(slot.path for slot in tensors if id(slot.value) in keys)


def record(take: Take) -> None:
    """Run the function once with its ops recorded, not performed, and undo what its Python did.

    Raises `Obstacle`, which holds nothing of the capture.
    """
    job, lessons, recycling = take.job, take.job.lessons, take.job.lessons.subject.recycling
    profile = Profile(lessons.names, capturing=True, host=job.warmup.device.type == "cpu")
    take.recorder.begin(lessons.subject.name)
    if take.pool.cuda is not None:
        take.pool.cuda.streams.follow()
    take.pool.vacate()
    _make_stand_ins(take)
    take.observer = CaptureObserver(take.recorder, profile, _setting(take))
    profile.events = {id(slot.value) for slot in job.snapshot.slots if issubclass(type(slot.value), torch.Event)}
    for slot in job.snapshot.of_kind(Kind.TENSOR):  # a custom op may write these without being given them
        if slot.value.is_cpu and slot.path in lessons.written and slot not in take.stand_ins:
            take.observer.host.back_up(slot.value.untyped_storage())
    # Wrapping a constructor would make a compiled callee compile again.
    lists = watching_lists(set() if lessons.names.traced else lessons.names.own, take.observer.bake)
    numpy_state, obstacle = np.random.get_state(), None
    try:
        args, kwargs = take.journal.begin(take.stand_ins)
        with (
            recycling.lending(take.pool, take.recorder) if recycling else contextlib.nullcontext(),
            _engine(take),
            lists,
            modes.observable(),
            resizing.skipping(take.observer.skips_resize),
            modes.without_autocast_cache(only_clear=lessons.names.traced),
            _gradients(take),
            take.observer,
            profile,
        ):
            take.result = lessons.subject.function(*args, **kwargs)
    except Obstacle as error:
        obstacle = error.bare()
    except Exception as error:
        obstacle = rules.failed(error)
    finally:
        take.observer.host.undo()
        resized = take.observer.setting.resizes.undo()
        take.stores, take.bumped, unrepeatable = take.journal.end(lessons.names.mentioned)
        drew = any(np.any(a != b) for a, b in zip(numpy_state, np.random.get_state(), strict=True))
        np.random.set_state(numpy_state) if drew else None
        lessons.learn_from(take.observer, job.warmup.device)
    if profile.obstacle is not None:
        obstacle, profile.obstacle = profile.obstacle.bare(), None
    if drew:
        obstacle = Obstacle("it draws from `np.random`", "Draw outside and pass the value in, or use torch's.")
    if (obstacle := obstacle or resized or unrepeatable or _hindsight(take)) is not None:
        raise obstacle


def _hindsight(take: Take) -> Obstacle | None:
    """What only shows once the whole call has been seen."""
    observer, seen = take.observer, take.observer.profile.seen
    if "rewinds" in seen and observer.draws:
        return Obstacle(
            "it saves or restores a random generator's state",
            "Do not checkpoint a part that has dropout, or checkpoint around the wrapper.",
        )
    if "hooks" in seen and take.job.warmup.differentiable:
        return Obstacle(
            "it registers a backward hook", "Register hooks on parameters, or on what the function returns."
        )
    if observer.users_check is not None and take.stores:
        cause = "a check on the host decides whether it goes on to store its results"
        return Obstacle(cause, "Return the condition, or use `torch.where`.", site=observer.users_check)
    if observer.ran_mixed_graph:
        return Obstacle("a compiled callee has both CUDA and C++ kernels", "Keep its tensors on one device.")
    if "numpy" in seen and any(buffer.is_array for buffer in take.staging.buffers):
        try:
            take.on_numpy_use()
        except Obstacle as error:
            observer.profile.obstacle = None
            return error.bare()
    return None


def _make_stand_ins(take: Take) -> None:
    reference = weakref.WeakMethod(take.on_numpy_use)
    take.stand_ins = make_stand_ins(take.staging, take.pool, lambda: (reference() or (lambda: None))())
    for slot, stand_in in take.stand_ins.items():
        if slot.kind is Kind.TENSOR:
            take.recorder.storage(stand_in.untyped_storage(), "input")
    if take.job.warmup.differentiable:
        # Leaves of its own: the real ones have hooks, and accumulators that belong to another stream.
        for slot in take.job.snapshot.of_kind(Kind.TENSOR):
            if slot.value.requires_grad and slot not in take.stand_ins:
                take.stand_ins[slot] = dressed_as(slot.value.detach(), slot.value)


def _setting(take: Take) -> Setting:
    warmup, name = take.job.warmup, take.job.lessons.subject.name
    tensors = take.job.snapshot.of_kind(Kind.TENSOR)
    existing = {id(take.stand_ins.get(slot, slot.value)): slot.path for slot in tensors}
    resizes = resizing.Resizes(take.name_of)
    setting = Setting(name, warmup.device, existing, take.on_numpy, take.on_as_strided, resizes)
    if warmup.runs_backward:
        setting.with_history = {id(take.stand_ins.get(s, s.value)) for s in tensors if s.value.grad_fn is not None}
    if take.pool.cuda is not None:
        take.cuda = CudaGraph(take.pool.cuda)
        setting.stream = take.pool.cuda.streams.capture.cuda_stream
        setting.workspaces = take.job.lessons.workspaces
        setting.uploads = Uploads(warmup.device, warmup.upload_nbytes)
        setting.checks = Checks(warmup.device, name) if warmup.has_checks else None
    return setting


@contextlib.contextmanager
def _engine(take: Take) -> Iterator[None]:
    if take.pool.cuda is None or take.cuda is None:
        # Optimizers ask only to refuse; here it is for their ops to decide.
        with graphs.answering_capturing(lambda: not rules.in_optimizer(sys._getframe())):
            yield
        return
    with take.pool.cuda.capture(take.cuda, take.job.warmup.generators, take.observer.setting.workspaces):
        try:
            yield
        except BaseException:
            for stream in take.observer.side_streams:  # a capture cannot end with a stream left out
                with contextlib.suppress(RuntimeError):
                    take.pool.cuda.streams.capture.wait_stream(stream)
            raise
        if checks := take.observer.setting.checks:
            checks.publish()


def _gradients(take: Take) -> contextlib.AbstractContextManager[None]:
    if take.job.warmup.differentiable:
        return saving_into(take.saved)
    if take.job.warmup.runs_backward and take.pool.cuda is not None:
        tensors = (slot.value for slot in take.job.snapshot.of_kind(Kind.TENSOR))
        return accumulating_on_this_stream([t for t in tensors if t.is_leaf and t.requires_grad])
    return contextlib.nullcontext()
