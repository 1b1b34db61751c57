"""One capture, from stand-ins to its `Trace`. It leaves the program's state as it found it."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphtrack.compat import autograd, cudnn, graphs, modes
from graphtrack.compat.accumulators import accumulating_on_this_stream, has_gradient_hooks
from graphtrack.compat.locks import new_lock
from graphtrack.liveness import records
from graphtrack.memory import deferred
from graphtrack.memory.collector import uncollected
from graphtrack.memory.layout import is_released
from graphtrack.memory.segments import allocator_segments, segment_records
from graphtrack.observe.recorder import Recorder
from graphtrack.observe.sites import thread_site
from graphtrack.observe.source import Variable
from graphtrack.replay.autograd import backward
from graphtrack.replay.autograd.saving import Recycling, Saved, saving_into
from graphtrack.replay.buckets import Cuts
from graphtrack.replay.obstacle import DRAW_OUTSIDE, Obstacle
from graphtrack.replay.record import rules, unseen_kernels
from graphtrack.replay.record.capture_observer import CaptureObserver, CudaCapture
from graphtrack.replay.record.journal import Assignment, Journal
from graphtrack.replay.record.literals import watching_lists
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.record.results import Results
from graphtrack.replay.record.same_work import Askers, work_of
from graphtrack.replay.record.stand_ins import Buffer, StandIns, lay_out
from graphtrack.replay.record.trace import Autograd, Job, Trace, holds_a_buffer, survivors
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.runtime import collectives, locking, resizing
from graphtrack.replay.runtime.arena import aligned
from graphtrack.replay.runtime.checks import DeviceChecks
from graphtrack.replay.runtime.cuda import CudaGraph
from graphtrack.replay.runtime.pool import Need, pool_for
from graphtrack.replay.runtime.transfers import Uploads
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES, Hints
from graphtrack.replay.state.lookups import Lookups
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.replay.state.snapshot import Snapshot


def record(job: Job) -> Trace:
    """Run the function once with its ops recorded, not performed, and undo what its Python did. Raises `Obstacle`."""
    if job.warmup.obstacle is not None:
        raise job.warmup.obstacle.bare()
    _check_device(job.warmup)
    _check_names(job.hints, job.snapshot)
    _keep_hooked_leaves(job)
    with uncollected():
        capturer = _Capturer(job)
    try:
        locking.captures.append(capturer)
        capturer.run()
        with uncollected():
            return capturer.finish()
    finally:
        locking.captures[:] = [other for other in locking.captures if other is not capturer]
        capturer.release()


def _check_device(warmup: Warmup) -> None:
    device = warmup.device
    if device.type == "cuda" and (allocator := torch.cuda.get_allocator_backend()) != "native":
        cause = f"torch's CUDA allocator is `{allocator}`, which does not show what is in a graph's pool"
        remedy = "Use the native one: take `backend:` out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF."
        raise Obstacle(cause, remedy if allocator == "cudaMallocAsync" else "Use the native one.", is_general=True)
    if warmup.rnn_dropout and cudnn.dropout_state(device) is None:
        cause = "the generator was seeded since its last call, and cuDNN seeds an RNN's dropout on the host"
        raise Obstacle(cause, "Seed it once, before the first call.", retry=True, is_general=True)


def _check_names(hints: Hints, snapshot: Snapshot) -> None:
    """Some facts about a tensor are read with no op and no call, and are not the same for a stand-in."""
    own, tensors = hints.names.own, snapshot.of_kind(Kind.TENSOR)
    if "_version" in own:
        raise Obstacle(
            "it reads a tensor's `_version`", "Rebuild what depends on it outside the function.", path="_version"
        )
    if "default_rng" in own:
        raise Obstacle("it makes a numpy random generator", DRAW_OUTSIDE, path="default_rng")
    if own & {"is_leaf", "grad_fn"} and (inner := next((s for s in tensors if not s.value.is_leaf), None)):
        raise Obstacle(f"it may ask whether `{inner.path}` is a leaf", "Ask that outside the function.")
    keys = {id(key) for slot in snapshot.of_kind(Kind.DICT) if slot.keys is None for key in slot.value}
    hints.pinned.update(slot.path for slot in tensors if id(slot.value) in keys)


def _keep_hooked_leaves(job: Job) -> None:
    """A stand-in has none of its leaf's hooks, so a backward inside the call has to meet the leaf itself."""
    if job.hints.names.runs_backward:
        job.hints.pinned.update(s.path for s in job.snapshot.of_kind(Kind.TENSOR) if has_gradient_hooks(s.value))


def _buffers(job: Job) -> list[Buffer]:
    """Choose the planned inputs."""
    hints, snapshot, device, padded = job.hints, job.snapshot, job.warmup.device, job.padded
    planned = [s for s in snapshot.of_kind(Kind.TENSOR, Kind.ARRAY) if s in padded or hints.is_planned(s)]
    # A gradient that the call only drops or replaces needs no buffer. If the capture does use it, that is by pointer.
    planned = [slot for slot in planned if slot.key != "grad" or slot.path in hints.written or slot.path in hints.read]
    planned = [slot for slot in planned if slot.kind is Kind.ARRAY or slot.value.is_cpu or slot.value.device == device]
    for slot in snapshot.of_kind(Kind.ARRAY):
        if slot not in planned and (slot.value.nbytes > MAX_VALUE_NBYTES or slot.value.dtype.hasobject):
            raise Obstacle(f"numpy computes with `{slot.path}`, too large to compare on each call", "Make it a tensor.")
    return lay_out(planned, hints.written, exact=hints.exact_strides)


class _Capturer:
    def __init__(self, job: Job) -> None:
        hints, warmup, snapshot, device, name = (
            job.hints,
            job.warmup,
            job.snapshot,
            job.warmup.device,
            job.hints.subject.name,
        )
        self.job, self.thread, buffers = job, threading.get_ident(), _buffers(job)
        self.need = Need(sum(aligned(b.nbytes) for b in buffers if b.device == device), warmup.seed_nbytes)
        self.recycling = hints.subject.recycling if isinstance(hints.subject, backward.BackwardSubject) else None
        pool = self.recycling and self.recycling.pool(device, self.need)
        self.pool = pool or pool_for(device, self.need, job.owner if warmup.differentiable else None, warmup.groups)
        self.recorder, self.cuda = Recorder(), None
        self.recorder.begin(name, snapshot.inputs())
        if self.pool.cuda is not None:
            self.pool.cuda.streams.follow()
            checks = DeviceChecks(device, warmup.generators) if warmup.has_checks else None
            transfers = Uploads(device, warmup.upload_nbytes), checks
            self.cuda = CudaCapture(CudaGraph(self.pool.cuda), hints.workspaces, *transfers)
        self.pool.vacate()
        self.stand_ins = StandIns(buffers, self.pool, snapshot, hints, self.recorder, leaves=warmup.differentiable)
        self.resizes = resizing.Resizes(self.recorder, self.stand_ins.name_of)
        events = {id(slot.value) for slot in snapshot.slots if issubclass(type(slot.value), torch.Event)}
        profile = Profile(
            hints, snapshot.slots, capturing=True, host=not self.cuda, events=events, on_resize=self.resizes.note
        )
        self.observer = CaptureObserver(
            self.recorder, profile, self.stand_ins, self.resizes, self.cuda,
            tensors=snapshot.of_kind(Kind.TENSOR), runs_backward=warmup.runs_backward,
            can_repeat=not isinstance(hints.subject, backward.BackwardSubject),  # that uses up what its forward saved
        )  # fmt: skip
        self.askers = Askers(on_host=self.cuda is None)
        self.journal, self.saved = Journal(snapshot), weakref.WeakSet[Saved]()
        self.result: Any = None
        self.assignments: list[Assignment] = []
        self.bumped: list[Slot] = []
        self._undoing = new_lock()  # for the journal and the host's undo log, which `suspended` uses from any thread
        self._is_journaled, self._suspensions = False, 0
        self._cpu_ticks: Callable[[], int] | None = None  # while the function runs

    # The call.

    def run(self) -> None:
        hints, observer = self.job.hints, self.observer
        for slot in self.job.snapshot.of_kind(Kind.TENSOR):  # a custom op may write these without being given them
            if slot.value.is_cpu and slot.path in hints.written and slot not in self.stand_ins.by_slot:
                observer.host.back_up(slot.value.untyped_storage())
        # Wrapping a constructor would make a compiled callee compile again.
        lists = watching_lists(set() if hints.names.traced else hints.names.own, observer.bake)
        raised = None
        try:
            args, kwargs = self.journal.begin(self.stand_ins.by_slot)
            self._is_journaled, self._cpu_ticks = True, locking.cpu_ticks()
            with (
                self.recycling.lending(self.pool, self.recorder) if self.recycling else contextlib.nullcontext(),
                self._engine(),
                graphs.answering_capturing(self.askers.answer),
                lists,
                modes.observable(),
                resizing.skipping(self.resizes.skips),
                modes.without_autocast_cache(only_clear=hints.names.traced),
                self._gradients(),
                observer,
                observer.profile,
            ):
                self.result = observer.profile.balance.run(hints.subject.call, args, kwargs)
                self._cpu_ticks = None
        except Obstacle as error:
            raised = error.bare()
        except Exception as error:
            raised = rules.failed(error)
        finally:
            with self._undoing:
                self._is_journaled, self._cpu_ticks = False, None
                observer.host.undo()
                resized = self.resizes.undo()
                self.assignments, self.bumped, unrepeatable = self.journal.end(hints.names)
            observer.teach(hints, self.job.warmup.device)
        swallowed = observer.obstacle or self.stand_ins.obstacle or observer.profile.obstacle
        if (obstacle := swallowed or raised or resized or unrepeatable) is not None:
            raise obstacle.bare()
        self._check_in_hindsight()

    @contextlib.contextmanager
    def _engine(self) -> Iterator[None]:
        if self.pool.cuda is None or self.cuda is None or (unseen := self.observer.unseen) is None:
            yield
            return
        with self.pool.cuda.capture(self.cuda.graph, self.job.warmup.generators, self.cuda.workspaces):
            try:
                unseen.begin()
                self.observer.profile.on_pointer = unseen.note_pointer
                yield
                unseen.collect()
            except BaseException:
                for stream in self.observer.side_streams:  # a capture cannot end with a stream left out
                    with contextlib.suppress(RuntimeError):
                        self.pool.cuda.streams.capture.wait_stream(stream)
                raise
            if self.cuda.checks:
                self.cuda.checks.publish()

    def _gradients(self) -> contextlib.AbstractContextManager[None]:
        if self.job.warmup.differentiable:
            return saving_into(self.saved)
        if self.job.warmup.runs_backward and self.cuda is not None:
            tensors = (slot.value for slot in self.job.snapshot.of_kind(Kind.TENSOR))
            return accumulating_on_this_stream([t for t in tensors if t.is_leaf and t.requires_grad])
        return contextlib.nullcontext()

    def _check_in_hindsight(self) -> None:
        """What only shows once the whole call has been seen."""
        observer, seen = self.observer, self.observer.profile.seen
        if "rewinds" in seen and observer.draws:
            remedy = "Do not checkpoint a part that has dropout, or checkpoint around the wrapper."
            raise Obstacle("it saves or restores a random generator's state", remedy)
        if made := [new for key, new in observer.drawn_from.items() if key not in self.job.warmup.drawn_from]:
            raise made[0][1]
        if "hooks" in seen and self.job.warmup.differentiable:
            remedy = "Register hooks on parameters, or on what the function returns."
            raise Obstacle("it registers a backward hook", remedy)
        if "grad" in seen:
            self._check_grad_inputs(observer.profile.grad_inputs)
        observer.cover.judge(stores=bool(self.assignments), takes_pointers="pointers" in seen)
        if observer.ran_mixed_graph:
            raise Obstacle("a compiled callee has both CUDA and C++ kernels", "Keep its tensors on one device.")
        if "numpy" in seen:
            self.stand_ins.refuse_numpy()
        self.askers.check(self.job.warmup.work, work_of(self.recorder.recording), ran_compiled=observer.ran_compiled)
        if (unseen := observer.unseen) is not None:
            observer.opaque |= bool(unseen.between_ops)
            if unseen.may_use([range(b.address, b.address + b.nbytes) for b in self.stand_ins.buffers]):
                seen.add("pointers")
            buffers = [buffer for buffer in self.stand_ins.buffers if buffer.lead.slot not in self.job.padded]
            unseen_kernels.check_stored_addresses(unseen, buffers, self.job.hints, self.job.snapshot)

    def _check_launches(self) -> None:
        """A launch on a stream that is not capturing runs at once, and leaves nothing in the graph."""
        observer, hints = self.observer, self.job.hints
        if (unseen := observer.unseen) is None:
            return
        can_launch = unseen_kernels.can_launch(hints, self.job.snapshot)
        site = unseen.unused_pointer(observer.host.literals.values()) if can_launch else None
        if site is None and (can_launch or not observer.sees_all):
            site = unseen.unfilled_tensor(self.recorder.recording)
        if site is not None:
            with deferred.beside_captures():
                torch.cuda.synchronize(self.pool.device)  # it may yet write to the pool, from a stream unknown
            obstacle = unseen_kernels.missed_launch(site)
            if hints.subject.is_part:  # whose refusals are not reported
                obstacle.warn(obstacle.describe(f"`{hints.subject.name}` runs eagerly"))
            raise obstacle

    def _check_grad_inputs(self, ids: set[int] | None) -> None:
        """`autograd.grad` runs the hooks of its inputs, and a stand-in has none."""
        pinned, stand_ins = self.job.hints.pinned, self.stand_ins.by_slot
        inputs = (s for s in stand_ins if s.kind is Kind.TENSOR and (ids is None or id(stand_ins[s]) in ids))
        if hooked := [slot for slot in inputs if autograd.is_hooked(slot.value)]:
            can_pin = not self.job.warmup.differentiable and all(s.value.is_leaf for s in hooked)
            retry = can_pin and not pinned.issuperset(paths := [slot.path for slot in hooked])
            pinned.update(paths if retry else ())
            cause = f"it takes a gradient with respect to `{hooked[0].path}`, which has a hook"
            raise Obstacle(cause, "Apply the hook to that gradient yourself.", retry=retry)

    # For other threads. See `locking.RunningCapture`.

    @property
    def is_abandoned(self) -> bool:
        return self.observer.is_abandoned

    def progress(self) -> object:
        ticks = self._cpu_ticks  # only the user's code can get stuck
        return object() if ticks is None else (len(self.recorder.log.entries), ticks())

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        with self._undoing:
            self._suspensions += 1
            if self._is_journaled:
                cause, site = "it waits for a thread that calls a captured function", thread_site(self.thread)
                self.observer.abandon(Obstacle(cause, "Wait for that thread outside.", site=site, retry=True))
                self.observer.host.undo()
                self.journal.end(self.job.hints.names)
        try:
            yield
        finally:
            with self._undoing:
                self._suspensions -= 1
                if self._is_journaled and not self._suspensions:
                    self.journal.begin({})  # to undo what the function does from here to its next op

    # The trace.

    def finish(self) -> Trace:
        job, hints, snapshot, observer, recorder = (
            self.job,
            self.job.hints,
            self.job.snapshot,
            self.observer,
            self.recorder,
        )
        if hints.names.size != snapshot.names_size:  # code that ran only in the capture may lead to more slots
            snapshot.extend(hints.snapshot(snapshot.args.value, snapshot.kwargs.value))
        if snapshot.obstacle is not None:
            raise snapshot.obstacle
        for slot in snapshot.of_kind(Kind.TENSOR):  # kernels may use these with no op to show it
            if slot.argument in hints.shared or not (observer.sees_all or slot.key == "grad"):
                recorder.storage(self.stand_ins.seen(slot).untyped_storage())
        results = Results(
            self.result, self.journal, find := Lookups(snapshot), self.stand_ins, recorder, hints, job.padding,
            self._cuts(),
        )  # fmt: skip
        result, stores = results.build(self.result, "result"), tuple(map(results.store, self.assignments))
        with_history: dict[Variable, torch.Tensor] = {v: t for v, t in results.new_tensors.items() if t.grad_fn}
        history, spent = self._history(with_history, results.new_leaves)
        recorder.refresh()
        self._check_launches()
        if self.pool.cuda is not None and self.cuda is not None:
            segments = segment_records(allocator_segments(self.pool.cuda.handle))
            recorder.add_pool(records.Pool(self.pool.id, str(self.pool.device), segments))
            collectives.join_groups(self.cuda.graph, self.pool, job.warmup.groups | observer.groups)
        trace = Trace(
            job, recorder, find, self.pool, self.need, self.cuda,
            self.stand_ins.buffers, self.stand_ins.host_arena, self.stand_ins.at_offset_zero, observer.baked,
            observer.host.ops, observer.host.literals, set(self.resizes.borrowed), observer.sees_all,
            "pointers" in observer.profile.seen, observer.rnn_dropout,
            result, tuple(results.outputs), tuple(results.new_tensors), stores,
            [(made.container, made.slot) for made in self.assignments], self.bumped, history, spent,
            has_checks=bool(observer.cover.checks),
        )  # fmt: skip
        del results
        self.stand_ins.disown()
        self.release()
        # A full collection takes a tenth of a second. Most cycles are young, and a history may keep what it likes.
        for generation in (1,) if self.saved else (1, 2):
            if survivors(recorder) or (history is None and holds_a_buffer(recorder)):
                gc.collect(generation)
        return trace

    def _cuts(self) -> Cuts:
        padding, survey = self.job.padding, self.job.warmup.survey
        if padding is None or survey is None or survey.rows == padding.size:
            return {}
        padded = [self.stand_ins.seen(slot) for slot in self.job.padded]
        survey.compare(padding, padded, self.recorder.recording, self.observer.mixed)
        return survey.cuts(padding, self.result, self.assignments)

    def _history(
        self, outputs: dict[Variable, torch.Tensor], new_leaves: dict[int, str]
    ) -> tuple[Autograd | None, tuple[Variable, ...]]:
        """Of new tensors that have a `grad_fn`: their autograd graph, or else those that cannot be differentiated."""
        warmup, leaves = self.job.warmup, {id(stand_in): slot for slot, stand_in in self.stand_ins.by_slot.items()}
        if not outputs or not warmup.differentiable:
            if outputs and not warmup.runs_backward:
                self.job.hints.differentiable = True
                raise Obstacle("it stores a tensor that needs a gradient", "Detach it.", retry=True)
            if not all(map(autograd.is_spent, outputs.values())):
                remedy = "Detach it, or split the function."
                raise Obstacle("it runs a backward, and leaves a tensor for another", remedy, stack=warmup.backward_at)
            return None, tuple(outputs)
        parts = backward.parts_of(outputs, leaves, lambda leaf: self._is_local_leaf(leaf, new_leaves))
        if warmup.outputs_are_hooked and any(part.interior for part in parts):
            raise Obstacle(backward.HOOKED, "Capture the part before that output and the part after it separately.")
        for tensor in (saved.tensor for saved in self.saved if saved.window is not None):
            if tensor is not None and is_released(tensor):
                name = self.stand_ins.name_of(tensor.untyped_storage())
                cause = f"it releases the storage of {name}, which it has saved for its backward"
                raise Obstacle(cause, "Capture the whole step, backward included.")
        # One part's backward must leave another's bytes alone, and a restored block forgets which streams use it.
        recycles = len(parts) == 1 and not self.observer.side_streams and Recycling.is_possible(self.pool)
        recycling = Recycling(self.pool, self.saved) if recycles else None
        return Autograd(parts, self.saved, leaves, recycling, self.observer.ran_compiled), ()

    def _is_local_leaf(self, leaf: torch.Tensor, new_leaves: dict[int, str]) -> bool:
        """Whether the call made `leaf` itself, as with `x.detach().requires_grad_()`."""
        if id(leaf) in new_leaves:  # a replay's outputs are siblings, so no gradient would reach it
            cause = f"it makes `{new_leaves[id(leaf)]}` need a gradient, and leaves a tensor computed from it"
            raise Obstacle(cause, "Call `requires_grad_()` outside, and pass that tensor in.")
        storage = leaf.untyped_storage()
        if self.recorder.is_born(storage) or self.stand_ins.buffer_of(storage) is not None:
            return True
        twins = [s.value for s in self.job.snapshot.of_kind(Kind.TENSOR) if s.value.untyped_storage() is storage]
        return bool(twins) and not any(twin is leaf for twin in twins)

    def release(self) -> None:
        """Drop every tensor of the capture."""
        self.result, self.assignments = None, []
        self.journal.replacements.clear()
        self.stand_ins.by_slot.clear()
        for saved in self.saved:
            if saved.window is not None and self.recorder.find(saved.window.storage) is not None:
                saved.point_at(None)
        if self.pool.cuda is not None and self.pool.cuda.broken:
            self.pool.retire("CUDA refused a capture in its pool")
