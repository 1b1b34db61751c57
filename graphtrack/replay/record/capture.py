"""One capture, from stand-ins to its `Trace`. It leaves the program's state as it found it."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace

from graphtrack.compat import graphs, modes
from graphtrack.compat.accumulators import accumulating_on_this_stream
from graphtrack.compat.locks import new_lock
from graphtrack.liveness import records
from graphtrack.memory.collector import collected, uncollected
from graphtrack.memory.segments import allocator_segments, segment_records
from graphtrack.observe.recorder import Recorder
from graphtrack.observe.sites import thread_site
from graphtrack.replay.autograd import backward
from graphtrack.replay.autograd.saving import Saved, saving_into
from graphtrack.replay.buckets import Cuts
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record import hindsight, output_history, preparation, rules
from graphtrack.replay.record.capture_observer import CaptureObserver, CudaCapture
from graphtrack.replay.record.journal import Assignment, Journal
from graphtrack.replay.record.literals import watching_lists
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.record.proxies import Proxies, Restart
from graphtrack.replay.record.redraws import Redraws
from graphtrack.replay.record.results import Results
from graphtrack.replay.record.row_sample import Sample, number_of
from graphtrack.replay.record.same_work import Askers
from graphtrack.replay.record.stand_ins import StandIns
from graphtrack.replay.record.survey import left_by
from graphtrack.replay.record.trace import Job, Trace, holds_a_buffer, survivors
from graphtrack.replay.runtime import collectives, locking, resizing
from graphtrack.replay.runtime.arena import aligned
from graphtrack.replay.runtime.checks import DeviceChecks
from graphtrack.replay.runtime.cuda import CudaGraph
from graphtrack.replay.runtime.pool import Need, pool_for
from graphtrack.replay.runtime.transfers import Uploads
from graphtrack.replay.state.lookups import Lookups
from graphtrack.replay.state.slots import Kind, Slot

_RESTARTS = 32


def record(job: Job) -> Trace:
    """Run the function once with its ops recorded, not performed, and undo what its Python did. Raises `Obstacle`."""
    for _ in range(_RESTARTS):
        with contextlib.suppress(Restart):
            return _record(job)
        snapshot = job.hints.snapshot(job.snapshot.args.value, job.snapshot.kwargs.value)
        if snapshot.obstacle is not None:
            raise snapshot.obstacle
        job = replace(job, snapshot=snapshot)
    return _record(job)


def _record(job: Job) -> Trace:
    preparation.prepare(job)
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


class _Capturer:
    def __init__(self, job: Job) -> None:
        hints, warmup, snapshot, device, name = (
            job.hints,
            job.warmup,
            job.snapshot,
            job.warmup.device,
            job.hints.subject.name,
        )
        self.job, self.thread, buffers = job, threading.get_ident(), preparation.buffers_for(job)
        self.need = Need(sum(aligned(b.nbytes) for b in buffers if b.device == device), warmup.seed_nbytes)
        self.recycling = hints.subject.recycling if isinstance(hints.subject, backward.BackwardSubject) else None
        pool = self.recycling and self.recycling.pool(device, self.need)
        self.pool = pool or pool_for(device, self.need, job.owner if warmup.differentiable else None, warmup.groups)
        self.recorder, self.cuda = Recorder(), None
        self.recorder.begin(name, snapshot.inputs())
        redraws = Redraws(warmup.draws)
        self.generators = [*warmup.generators, *(redraws.trailing.generators if redraws.trailing else ())]
        if self.pool.cuda is not None:
            self.pool.cuda.streams.follow()
            checks = DeviceChecks(device, warmup.generators) if warmup.has_checks else None
            transfers = Uploads(device, warmup.upload_nbytes), checks
            graph = CudaGraph(self.pool.cuda, len(self.generators))
            self.cuda = CudaCapture(graph, hints.workspaces, *transfers, redraws.trailing)
        self.pool.vacate()
        self.stand_ins = StandIns(buffers, self.pool, snapshot, hints, self.recorder, leaves=warmup.differentiable)
        self.resizes = resizing.Resizes(self.recorder, self.stand_ins.name_of)
        events = {id(slot.value) for slot in snapshot.slots if issubclass(type(slot.value), torch.Event)}
        profile = Profile(
            hints, snapshot.slots, capturing=True, host=not self.cuda, events=events, on_resize=self.resizes.note
        )
        self.observer = CaptureObserver(
            self.recorder, profile, self.stand_ins, self.resizes, self.cuda, hints=hints, redraws=redraws,
            tensors=snapshot.of_kind(Kind.TENSOR), runs_backward=warmup.runs_backward,
            can_repeat=not isinstance(hints.subject, backward.BackwardSubject),  # that uses up what its forward saved
        )  # fmt: skip
        if job.padding is not None and warmup.survey is not None and warmup.survey.samples:
            self.observer.list_ops()
        self.askers = Askers(on_host=self.cuda is None)
        self.journal, self.saved = Journal(snapshot), weakref.WeakSet[Saved]()
        self.proxies = Proxies(self.journal, hints.names.lazy)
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
            args, kwargs = self.journal.begin(self.stand_ins.by_slot | self.proxies.by_slot)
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
            self.proxies.note_error(error)
        finally:
            with self._undoing:
                self._is_journaled, self._cpu_ticks = False, None
                appended = self.proxies.close()
                observer.host.undo()
                resized = self.resizes.undo()
                self.assignments, self.bumped, unrepeatable = self.journal.end(hints.names)
                self.assignments += appended
            observer.teach(hints, self.job.warmup.device)
        swallowed = observer.obstacle or self.stand_ins.obstacle or observer.profile.obstacle
        if (obstacle := self.proxies.restart or swallowed or raised or resized or unrepeatable) is not None:
            raise obstacle.bare()
        hindsight.check_call(self.job, observer, self.stand_ins, self.askers, stores=bool(self.assignments))
        hindsight.check_new_data(self.job, self.recorder, self.stand_ins, self.assignments)

    @contextlib.contextmanager
    def _engine(self) -> Iterator[None]:
        if self.pool.cuda is None or self.cuda is None or (unseen := self.observer.unseen) is None:
            with collected():  # CPU ops run for real, and their garbage takes memory
                yield
            return
        with self.pool.cuda.capture(self.cuda.graph, self.generators, self.cuda.workspaces):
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
            self.proxies.extend(snapshot, hints.snapshot(snapshot.args.value, snapshot.kwargs.value))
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
        history, spent = output_history.history_of(results, job, observer, self.stand_ins, self.pool, self.saved)
        recorder.refresh()
        hindsight.check_launches(job, observer)
        if self.pool.cuda is not None and self.cuda is not None:
            segments = segment_records(allocator_segments(self.pool.cuda.handle))
            recorder.add_pool(records.Pool(self.pool.id, str(self.pool.device), segments))
            collectives.join_groups(self.cuda.graph, self.pool, job.warmup.groups | observer.groups)
        trace = Trace(
            job, recorder, find, self.pool, self.need, self.cuda,
            self.stand_ins.buffers, self.stand_ins.host_arena, self.stand_ins.at_offset_zero, observer.baked,
            observer.host.ops, observer.host.literals, set(self.resizes.borrowed), observer.sees_all,
            "pointers" in observer.profile.seen, observer.rnn_dropout, observer.draws, observer.side_streams,
            result, tuple(results.outputs), tuple(results.new_tensors), stores,
            [(made.container, made.slot) for made in self.assignments], self.bumped, history, spent,
            has_checks=bool(observer.cover.checks),
        )  # fmt: skip
        del results
        self.stand_ins.disown()
        self.release()
        # A full collection takes a tenth of a second. Most cycles are young, and a history may keep what it likes.
        for generation in (1,) if self.saved else (1, 2):
            if survivors(recorder) or (history is None and holds_a_buffer(recorder)) or self.proxies.kept():
                gc.collect(generation)
        self.proxies.check_released()
        return trace

    def _cuts(self) -> Cuts:
        padding, survey, listing = self.job.padding, self.job.warmup.survey, self.observer.listing
        if padding is None or survey is None or listing is None:
            return {}
        seen = {slot: self.stand_ins.seen(slot) for slot in self.job.snapshot.of_kind(Kind.TENSOR)}
        padded, paths = [seen[s] for s in self.job.padded], [(s.path, number_of(tensor)) for s, tensor in seen.items()]
        left, kept = [*left_by(self.result, self.assignments)], padding.kept(self.result)
        sample = Sample.of(padding, padding.size, padded, self.recorder.recording, listing, paths, left)
        sample.note_stores(self.job.snapshot, ((made.slot or made.container).path for made in self.assignments))
        exempt = {path for path, leaf in left if id(leaf) in kept}
        survey.compare(sample, exempt, ran_compiled=self.observer.ran_compiled)
        return survey.cuts(padding, self.result, self.assignments)

    def release(self) -> None:
        """Drop every tensor of the capture."""
        self.result, self.assignments = None, []
        self.journal.replacements.clear()
        self.stand_ins.by_slot.clear()
        self.proxies.release()
        for saved in self.saved:
            if saved.window is not None and self.recorder.find(saved.window.storage) is not None:
                saved.point_at(None)
        if self.pool.cuda is not None and self.pool.cuda.broken:
            self.pool.retire("CUDA refused a capture in its pool")
