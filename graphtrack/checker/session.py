"""The state that nested trackers share: each graph from its capture to its death."""

import itertools
import sys
import warnings
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch

from graphtrack.checker import hazards
from graphtrack.checker.captures import CheckingObserver, PassiveObserver
from graphtrack.checker.hazards import Finding
from graphtrack.checker.replays import CheckedGraph
from graphtrack.checker.storage_table import Memories, SharedPool, is_owner
from graphtrack.compat import dispatcher
from graphtrack.compat.graph_hooks import is_inductors
from graphtrack.compat.locks import new_lock
from graphtrack.errors import GraphtrackWarning, HazardError
from graphtrack.liveness.records import Capture, Hazard, Site
from graphtrack.liveness.spans import Ledger
from graphtrack.liveness.text import format_site
from graphtrack.memory import collector, deferred
from graphtrack.memory.segments import allocator_segments, in_pool
from graphtrack.observe import frames, sites
from graphtrack.observe.recorder import Recorder, next_id


class Audience(Protocol):
    """A tracker, as the session sees it."""

    on_hazard: str

    def _note_recorder(self, recorder: Recorder) -> None: ...

    def _note_pool(self, pool: SharedPool) -> None: ...

    def _is_news(self, keys: set[Hashable]) -> bool: ...

    def _note_hazard(self, hazard: Hazard, keys: set[Hashable], *, innermost: bool) -> None: ...


@dataclass(slots=True)
class Tracked:
    """One `CUDAGraph`, from the start of its capture to its death or reset."""

    reference: weakref.ref[Any]  # kept for its callback, which drops this entry
    capture: Capture
    recorder: Recorder | None = None  # None for graphtrack's own, which are recorded and guarded already
    observer: PassiveObserver | None = None  # while it is being captured
    pool: SharedPool | None = None
    checked: CheckedGraph | None = None
    audience: list[Audience] | None = None  # the trackers that were last told of it


def _is_inductors(caller: FrameType) -> bool:
    library = itertools.takewhile(lambda frame: sites.is_library(frame.f_code.co_filename), frames.stack(caller))
    return any(map(is_inductors, library))


def _warn(message: str) -> None:
    site = sites.user_site() or Site("<unknown>", 0)
    warnings.warn_explicit(message, GraphtrackWarning, site.file, site.line)


def _segments(handle: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    return allocator_segments(handle) if torch.cuda.get_allocator_backend() == "native" else []


class Session:
    """Lives from the first tracker's start to the last one's end."""

    def __init__(self) -> None:
        self.audience: list[Audience] = []  # outermost first; replaced, never changed
        self.memories = Memories()
        self.lock = new_lock()
        self._graphs: dict[int, Tracked] = {}
        self._capturing: set[int] = set()
        self._numbers = itertools.count(1)
        self._has_met_stranger = False

    def is_capturing(self) -> bool:
        return bool(self._capturing)

    def sole_observer(self) -> PassiveObserver | None:
        """That of the capture under way, if there is exactly one."""
        keys = tuple(self._capturing)
        tracked = self._graphs.get(keys[0]) if len(keys) == 1 else None
        return tracked.observer if tracked else None

    def close(self) -> None:
        for key in list(self._graphs):
            self._drop(key)
        self.memories.live.clear()

    def audit(self) -> None:
        with self.lock:
            for pool in list(self.memories.pools.values()):
                if pool.graphs and pool.recorder.recording.pools and not self._capturing:
                    pool.audit(_segments(pool.handle), None)

    def begin(self, begin: Any, graph: Any, caller: FrameType, *args: Any, **kwargs: Any) -> Any:
        key = id(graph)
        self._hold_cleanup()
        try:
            observer = self._observer(graph, caller)
            result = begin(graph, *args, **kwargs)
        except BaseException:
            self._allow_cleanup()
            raise
        self._drop(key)
        capture = observer.capture if observer else Capture(next_id(), "graphtrack's graph")
        reference = weakref.ref(graph, lambda _: self._drop(key))
        self._graphs[key] = Tracked(reference, capture, observer.recorder if observer else None, observer)
        self._capturing.add(key)
        if observer is not None:
            dispatcher.insert(observer, 0)  # below the program's own modes, so that it sees what they really run
        return result

    def _hold_cleanup(self) -> None:
        """A graph that is collected during a capture invalidates it, and our records would provoke collections."""
        deferred.begin_capture()
        collector.hold()

    def _allow_cleanup(self) -> None:
        collector.release()
        deferred.end_capture()

    def _observer(self, graph: Any, caller: FrameType) -> PassiveObserver | None:
        if getattr(graph, "guarded", False):
            return None
        name = f"graph {next(self._numbers)}"
        if _is_inductors(caller):
            return PassiveObserver(f"{name} (Inductor's)")
        return CheckingObserver(name, self.memories, caller, self.report)

    def end(self, end: Any, graph: Any) -> Any:
        key = id(graph)
        if key not in self._capturing:
            return end(graph)
        tracked = self._graphs[key]
        observer = self._stop_observing(key)
        try:
            result = end(graph)
            with self.lock, dispatcher.without_torch_function():
                self._finish(tracked, observer, tuple(graph.pool()))
        except BaseException:
            self._drop(key)
            raise
        finally:
            self._allow_cleanup()
        return result

    def _stop_observing(self, key: int) -> PassiveObserver | None:
        self._capturing.discard(key)
        observer, self._graphs[key].observer = self._graphs[key].observer, None
        if observer is not None:
            dispatcher.remove(observer)
        return observer

    def _finish(self, tracked: Tracked, observer: PassiveObserver | None, handle: Any) -> None:
        segments = _segments(None if isinstance(observer, CheckingObserver) else handle)
        own = in_pool(segments, handle)
        pool = tracked.pool = self.memories.join_pool(handle, tracked.capture.id, own)
        if observer is not None:
            observer.recorder.add_pool(pool.record)
            live = observer.recorder.live()
            pool.residents.update(
                storage for record, storage in live if record.pool == pool.record.id and is_owner(storage)
            )
            pool.audit(own, tracked.capture.site)
        if isinstance(observer, CheckingObserver):
            tracked.checked = CheckedGraph(observer, pool, segments)
        self._introduce(tracked)

    def _introduce(self, tracked: Tracked) -> None:
        """A tracker gets the graphs that are captured under it, and those of outer trackers that replay under it."""
        tracked.audience = self.audience
        for tracker in self.audience:
            if tracked.recorder is not None:
                tracker._note_recorder(tracked.recorder)
            if tracked.pool is not None:
                tracker._note_pool(tracked.pool)

    def _drop(self, key: int) -> None:
        if key in self._capturing:  # a capture that was abandoned
            self._stop_observing(key)
            self._allow_cleanup()
        tracked = self._graphs.pop(key, None)
        if tracked is not None and tracked.pool is not None:
            tracked.pool.graphs.discard(tracked.capture.id)

    def reset(self, reset: Any, graph: Any) -> Any:
        try:
            return reset(graph)
        finally:
            self._drop(id(graph))

    def replay(self, replay: Any, graph: Any) -> Any:
        tracked = self._graphs.get(id(graph))
        if tracked is None:
            return self._replay_stranger(replay, graph)
        if tracked.audience is not self.audience:
            self._introduce(tracked)
        if (checked := tracked.checked) is not None:
            with self.lock:
                if found := checked.check():
                    self.report(found, tracked.capture, sites.user_site())
                checked.note_replay()
        tracked.capture.replays += 1
        return replay(graph)

    def _replay_stranger(self, replay: Any, graph: Any) -> Any:
        result = replay(graph)
        if (pool := self.memories.pools.get(tuple(graph.pool()))) is not None:
            pool.ledger = Ledger()  # it may have written anything
        if not (self._has_met_stranger or getattr(graph, "guarded", False) or _is_inductors(sys._getframe(1))):
            self._has_met_stranger = True
            _warn(
                f"The graph replayed at {format_site(sites.user_site())} was captured before tracking began, so it is"
                " not checked. Start `graphtrack.track()` before the capture."
            )
        return result

    def report(self, found: list[Finding], capture: Capture | None = None, now: Site | None = None) -> None:
        """Record each mistake once. Raise each time, so that a program which catches the error is stopped again."""
        with self.lock:
            audience = self.audience
            action = audience[-1].on_hazard if audience else "record"
            errors: list[Hazard] = []
            for kind, group in itertools.groupby(found, lambda finding: finding.kind):
                alike = list(group)
                keys: set[Hashable] = {(capture and capture.id, finding.key()) for finding in alike}
                unaware = [tracker for tracker in audience if tracker._is_news(keys)]
                if not unaware and (action != "raise" or errors):
                    continue
                message = hazards.describe(alike, capture.name if capture else None, now)
                hazard = Hazard(kind, message, alike[0].access.memory.serial, capture.id if capture else None)
                for tracker in unaware:
                    tracker._note_hazard(hazard, keys, innermost=tracker is audience[-1])
                errors.append(hazard)
                if action == "warn":
                    _warn(str(HazardError(kind, message)))
        if errors and action == "raise":
            raise HazardError(errors[0].kind, errors[0].message)
