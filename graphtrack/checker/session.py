"""The state that nested trackers share: each graph from its capture to its death."""

import itertools
import sys
import warnings
import weakref
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from graphtrack.checker import hazards
from graphtrack.checker.captures import CheckingObserver, PassiveObserver
from graphtrack.checker.graph_gradients import OptimizerSteps
from graphtrack.checker.graph_names import GraphNames
from graphtrack.checker.hazards import Violation
from graphtrack.checker.late_names import LateNames
from graphtrack.checker.replays import CheckedGraph
from graphtrack.checker.stale.stale_values import StaleValue, describe_stale
from graphtrack.checker.storage_table import SharedPool, StorageTable, is_owner
from graphtrack.compat import dispatcher, graph_nodes
from graphtrack.compat.graph_hooks import is_inductors
from graphtrack.compat.locks import new_lock
from graphtrack.errors import GraphtrackWarning, HazardError
from graphtrack.liveness.records import Capture, Hazard, Site
from graphtrack.liveness.text import format_site
from graphtrack.memory import deferred
from graphtrack.memory.segments import in_pool, native_segments
from graphtrack.observe import frames, sites
from graphtrack.observe.recorder import Recorder, next_id

if TYPE_CHECKING:  # these import all of `capture`, so they wait until `stale=True` is used
    from graphtrack.checker.stale.baked_state import BakedState, Latest
    from graphtrack.checker.stale.reads import Reads


class Subscriber(Protocol):
    """A tracker, as the session sees it."""

    on_hazard: str
    stale: bool
    ignore: tuple[str, ...]

    def _note_graph(self, recorder: Recorder | None, pool: SharedPool) -> None: ...

    def _is_news(self, keys: set[Hashable]) -> bool: ...

    def _note_hazard(self, hazard: Hazard, keys: set[Hashable], *, innermost: bool) -> None: ...


class OpenCapture(NamedTuple):
    reference: weakref.ref[Any]  # to the `CUDAGraph`, kept for its callback, which drops this entry
    observer: PassiveObserver | None  # None for graphtrack's own graphs, which are recorded and guarded already
    cleanup: ExitStack
    reads: "Reads | None"  # with `stale=True`


class TrackedGraph(NamedTuple):
    """One `CUDAGraph`, from the end of its capture to its death or reset."""

    reference: weakref.ref[Any]
    capture: Capture
    recorder: Recorder | None
    pool: SharedPool
    checked: CheckedGraph | None = None
    baked: "BakedState | None" = None


def _called_by_inductor() -> bool:
    callers = frames.stack(sys._getframe().f_back)
    return any(map(is_inductors, itertools.takewhile(lambda f: sites.is_library(f.f_code.co_filename), callers)))


def _warn(message: str) -> None:
    site = sites.user_site() or Site("<unknown>", 0)
    warnings.warn_explicit(message, GraphtrackWarning, site.file, site.line)


def _hazard(alike: list[Any], graph: str | None, capture: int | None, now: Site | None) -> Hazard:
    if isinstance(first := alike[0], StaleValue):
        return Hazard(first.kind, describe_stale(alike, graph, now), None, capture)
    return Hazard(first.kind, hazards.describe(alike, graph, now), first.access.storage or None, capture)


class Session:
    """Its hooks are in place from the first tracker's start to the last one's end. Graphs are known by their `id`."""

    def __init__(self) -> None:
        self.trackers: list[Subscriber] = []  # outermost first; replaced, never changed
        self.storage_table, self.names = StorageTable(), GraphNames()
        self.capturing: dict[int, OpenCapture] = {}
        # Protects the pools' write histories, each graph's check and the trackers' hazards. A warning runs the
        # program's own code, so none is issued under it.
        self.lock = new_lock()
        self._graphs: dict[int, TrackedGraph] = {}
        self._late_names, self.steps = LateNames(), OptimizerSteps(self.report)
        self._has_warned_of_driver = False
        self._missed: dict[int, list[Violation]] = {}  # for each graph whose `with` block is being left
        self._announced: set[int] = set()  # the graphs that all of `trackers` know of
        self._numbers, self._has_warned = itertools.count(1), False
        self._latest_baked: Latest = weakref.WeakValueDictionary()

    def set_trackers(self, trackers: list[Subscriber]) -> None:
        self.trackers = trackers
        self._announced.clear()
        if not trackers:
            for key in [*self.capturing, *self._graphs]:
                self._drop(key)
            self.storage_table, self._numbers, self._has_warned = StorageTable(), itertools.count(1), False
            self.names = GraphNames()

    def audit(self) -> None:
        with self.lock:
            self.names.update()
            for handle, pool in list(self.storage_table.pools.items()):
                if pool.graphs and pool.recorder.recording.pools and not self.capturing:
                    pool.audit(native_segments(handle), None)

    def begin(self, begin: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = id(graph)
        if not (graph_nodes.is_readable() or self._has_warned_of_driver or getattr(graph, "guarded", False)):
            self._has_warned_of_driver = True
            _warn(
                "This driver cannot show a graph's nodes, which takes CUDA 12.4, so the kernels that an extension"
                " launches by itself are not checked."
            )
        with ExitStack() as cleanup:
            cleanup.enter_context(deferred.undisturbed())  # our records would provoke collections
            observer = None if getattr(graph, "guarded", False) else self._observer(f"graph {next(self._numbers)}")
            reads = self._new_reads(observer) if isinstance(observer, CheckingObserver) else None
            result = begin(graph, *args, **kwargs)
            self._drop(key)
            self.capturing[key] = OpenCapture(
                weakref.ref(graph, lambda _: self._drop(key)), observer, cleanup.pop_all(), reads
            )
        if observer is not None:
            self.names.add(graph, observer.capture)
            observer.start()
        if reads is not None:
            reads.start()
        return result

    def _new_reads(self, observer: CheckingObserver) -> "Reads | None":
        if not any(tracker.stale for tracker in self.trackers):
            return None
        from graphtrack.checker.stale.reads import Reads

        reads = Reads()
        observer.on_backward = reads.add_thread
        return reads

    def _observer(self, name: str) -> PassiveObserver:
        if _called_by_inductor():
            return PassiveObserver(f"{name} (Inductor's)")
        return CheckingObserver(name, self.storage_table, self.report)

    def end(self, end: Any, graph: Any) -> Any:
        observer = getattr(self.capturing.get(key := id(graph)), "observer", None)
        if isinstance(observer, CheckingObserver):
            observer.catch_up()
        if (opened := self._stop_observing(key)) is None:
            return end(graph)
        try:
            result = end(graph)
            with self.lock, dispatcher.without_torch_function():
                self._finish(key, opened, tuple(graph.pool()))
            if (baked := self._graphs[key].baked) is not None and not baked.is_complete:
                _warn("This capture read too many Python values to watch them all, so some may go stale unseen.")
        except BaseException:
            self._drop(key)
            raise
        finally:
            opened.cleanup.close()
        if isinstance(observer, CheckingObserver) and (missed := observer.nodes.missed.violations()):
            if key in self._missed:
                self._missed[key] = missed
            else:
                self._report_missed(missed, observer.capture)
        return result

    def leave(self, leave: Any, context: Any, /, *error: Any) -> Any:
        """An error from `capture_end` would leave the capture's stream current, so it waits until the block is left."""
        self._missed[key := id(context.cuda_graph)] = []
        try:
            result = leave(context, *error)
        finally:
            missed = self._missed.pop(key)
        if missed and not any(error) and (tracked := self._graphs.get(key)) is not None:
            self._report_missed(missed, tracked.capture)
        return result

    def _report_missed(self, launches: list[Violation], capture: Capture) -> None:
        for launch in launches:
            self.report([launch], capture, capture.site)

    def _stop_observing(self, key: int) -> OpenCapture | None:
        if (opened := self.capturing.pop(key, None)) is not None and opened.observer is not None:
            opened.observer.stop()
            if opened.reads is not None:
                opened.reads.stop()
        return opened

    def _finish(self, key: int, opened: OpenCapture, handle: Any) -> None:
        observer, segments = opened.observer, native_segments()
        own, capture = in_pool(segments, handle), observer.capture if observer else Capture(next_id(), "guarded")
        pool = self.storage_table.join_pool(handle, capture.id, own, isinstance(observer, CheckingObserver))
        self._graphs[key] = TrackedGraph(opened.reference, capture, observer.recorder if observer else None, pool)
        if observer is not None:
            observer.recorder.add_pool(pool.record)
            live = observer.recorder.live()
            pool.residents.update(each for record, each in live if record.pool == pool.record.id and is_owner(each))
            pool.audit(own, capture.site)
        if isinstance(observer, CheckingObserver):
            checked = CheckedGraph(observer, pool, segments, self.names.of(capture))
            self._graphs[key], self.names.has_new = self._graphs[key]._replace(checked=checked), True
            self._late_names.add(checked.preconditions)
            if checked.gradients is not None:
                self.steps.add(checked.gradients)
            if opened.reads is not None:
                from graphtrack.checker.stale.baked_state import BakedState

                baked = BakedState(opened.reads, observer, self._latest_baked)
                self._graphs[key] = self._graphs[key]._replace(baked=baked)
        self._announce(key, self._graphs[key])

    def _announce(self, key: int, tracked: TrackedGraph) -> None:
        """A tracker gets the graphs that are captured under it, and those of outer trackers that replay under it."""
        self._announced.add(key)
        for tracker in self.trackers:
            tracker._note_graph(tracked.recorder, tracked.pool)

    def _drop(self, key: int) -> None:
        if (abandoned := self._stop_observing(key)) is not None:
            abandoned.cleanup.close()
        if (tracked := self._graphs.pop(key, None)) is not None:
            tracked.pool.graphs.discard(tracked.capture.id)
            self._announced.discard(key)

    def reset(self, reset: Any, graph: Any) -> Any:
        try:
            return reset(graph)
        finally:
            self._drop(id(graph))

    def resize(self, resize: Any, storage: Any, /, *args: Any) -> Any:
        result = resize(storage, *args)
        self.storage_table.note_move(storage)
        return result

    def replay(self, replay: Any, graph: Any) -> Any:
        if (tracked := self._graphs.get(key := id(graph))) is None:
            return self._replay_untracked(replay, graph)
        if key not in self._announced:
            self._announce(key, tracked)
        if (checked := tracked.checked) is not None:
            with self.lock:
                if self.names.has_new:
                    self.names.update()
                if self._late_names.replays_left:
                    self._late_names.note_replay()
                self.storage_table.replays += 1
                found: Sequence[Violation | StaleValue] = checked.check()
                if tracked.baked is not None and (asking := [each for each in self.trackers if each.stale]):
                    found = [*found, *tracked.baked.check([rule for each in asking for rule in each.ignore])]
                if not found:
                    checked.note_replay()
            if found:
                self.report(found, tracked.capture, sites.user_site() or sites.backward_site())
                with self.lock:
                    checked.note_replay()
        tracked.capture.replays += 1
        return replay(graph)

    def _replay_untracked(self, replay: Any, graph: Any) -> Any:
        result = replay(graph)
        if (pool := self.storage_table.pools.get(tuple(graph.pool()))) is not None:
            pool.writes.clear()  # it may have written anything
        if not (self._has_warned or getattr(graph, "guarded", False) or _called_by_inductor()):
            self._has_warned = True
            _warn(
                f"The graph replayed at {format_site(sites.user_site())} was captured before tracking began, so it is"
                " not checked. Start `graphtrack.track()` before the capture."
            )
        return result

    def report(
        self, found: Sequence[Violation | StaleValue], capture: Capture | None = None, now: Site | None = None
    ) -> None:
        """Record each mistake once. Raise each time, so that a program which catches the error is stopped again."""
        trackers, errors = self.trackers, list[Hazard]()
        action = trackers[-1].on_hazard if trackers else "record"
        with self.lock:
            for _, group in itertools.groupby(found, lambda violation: violation.kind):
                alike = list(group)
                keys: set[Hashable] = {(capture and capture.id, violation.key()) for violation in alike}
                unaware = [tracker for tracker in trackers if tracker._is_news(keys)]
                if unaware or (action == "raise" and not errors):
                    self.names.update()
                    graph, key = (str(self.names.of(capture)), capture.id) if capture else (None, None)
                    errors.append(_hazard(alike, graph, key, now))
                for tracker in unaware:
                    tracker._note_hazard(errors[-1], keys, innermost=tracker is trackers[-1])
        for hazard in errors:
            if action == "raise":
                raise HazardError(hazard.kind, hazard.message)
            if action == "warn":
                _warn(str(HazardError(hazard.kind, hazard.message)))
