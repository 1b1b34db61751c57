"""`track()` and `install()`: checking CUDA graphs that the program captures by itself."""

import atexit
import collections
import contextlib
import weakref
from collections.abc import Hashable, Iterable
from typing import Literal, Self, get_args

from graphtrack.checker.eager import EagerWatcher
from graphtrack.checker.session import Session
from graphtrack.checker.stale.stale_values import parse_ignored
from graphtrack.checker.storage_table import SharedPool
from graphtrack.compat import launches
from graphtrack.compat.graph_hooks import graph_hooks
from graphtrack.compat.locks import new_lock
from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness
from graphtrack.liveness.records import Hazard
from graphtrack.liveness.usage import reserved_nbytes
from graphtrack.observe import merge, recorder
from graphtrack.observe.recorder import Recorder

OnHazard = Literal["raise", "warn", "record"]

# A server captures and drops graphs for days, so what is kept of the past has a limit.
_MOST_DEAD_GRAPHS = 128
_MOST_HAZARDS = 1000

_SESSION = Session()
_WATCHER = EagerWatcher(_SESSION)
_METHODS = {name: getattr(_SESSION, name) for name in ("begin", "end", "leave", "replay", "reset", "resize")}
_HOOKS = graph_hooks(**_METHODS, thread=_WATCHER.run_thread)
_joining = new_lock()  # protects the session's list of trackers, and the hooks that go with it


class Tracker:
    """Watches every `torch.cuda.CUDAGraph` of the process while it is entered.

    `hazards` lists what it has found, and `own_hazards` those that no inner tracker was there to handle.
    `peak_pool_nbytes` is the most that the pools of the graphs captured or replayed under it reserved at one time.
    """

    def __init__(self, on_hazard: OnHazard = "raise", *, stale: bool = False, ignore: Iterable[str] = ()) -> None:
        if on_hazard not in get_args(OnHazard):
            raise GraphtrackError(f"`on_hazard` must be 'raise', 'warn' or 'record', not {on_hazard!r}.")
        self.on_hazard: str = on_hazard
        self.stale, self.ignore = stale, parse_ignored(ignore, stale)
        self.hazards: list[Hazard] = []
        self.own_hazards: list[Hazard] = []
        self.peak_pool_nbytes = 0
        self._mistakes: set[Hashable] = set()
        # A recorder lives as long as its graph, unless `_recent` holds it or, once the block has ended, `_kept`.
        self._recorders: weakref.WeakKeyDictionary[Recorder, None] = weakref.WeakKeyDictionary()
        self._recent: collections.deque[Recorder] = collections.deque(maxlen=_MOST_DEAD_GRAPHS)
        self._kept: list[Recorder] = []
        self._pools: list[SharedPool] = []

    def __enter__(self) -> Self:
        if self in _SESSION.trackers:
            raise GraphtrackError("This tracker is running already. Call `graphtrack.track()` again to nest another.")
        with _joining:
            _SESSION.set_trackers([*_SESSION.trackers, self])
            _HOOKS.acquire()
            launches.HOOKS.acquire()
        recorder.subscribers.append(self._note_recorder)
        _WATCHER.watch_thread(+1)
        return self

    def __exit__(self, *error: object) -> None:
        if self not in _SESSION.trackers:
            return
        try:
            self._audit()
        finally:
            self._kept, self._pools = list(self._recorders), []
            _WATCHER.watch_thread(-1)
            recorder.subscribers.remove(self._note_recorder)
            with _joining:
                launches.HOOKS.release()
                _HOOKS.release()
                _SESSION.set_trackers([other for other in _SESSION.trackers if other is not self])

    def liveness(self) -> Liveness:
        """The captures, pools and hazards so far, with who holds each storage now. It works after the block too."""
        self._audit()
        liveness = merge.liveness(list(self._recorders))
        recording = liveness.recording
        storages, captures = {s.id for s in recording.storages}, {c.id for c in recording.captures}
        for hazard in list(self.hazards):
            storage = hazard.storage if hazard.storage in storages else None
            capture = hazard.capture if hazard.capture in captures else None
            recording.hazards.append(Hazard(hazard.kind, hazard.message, storage, capture))
        return liveness

    def _audit(self) -> None:
        if self in _SESSION.trackers:
            with contextlib.suppress(RuntimeError):  # after a device fault, when a dump is needed most
                _SESSION.audit()

    def _note_recorder(self, recorder: Recorder) -> None:
        if recorder not in self._recorders:
            self._recorders[recorder] = None
            self._recent.append(recorder)

    def _note_graph(self, recorder: Recorder | None, pool: SharedPool) -> None:
        if recorder is not None:
            self._note_recorder(recorder)
        self._pools = [*(other for other in self._pools if other.graphs and other is not pool), pool]
        self.peak_pool_nbytes = max(self.peak_pool_nbytes, sum(reserved_nbytes(each.record) for each in self._pools))
        self._recorders[pool.recorder] = None

    def _is_news(self, keys: set[Hashable]) -> bool:
        return len(self.hazards) < _MOST_HAZARDS and not keys <= self._mistakes

    def _note_hazard(self, hazard: Hazard, keys: set[Hashable], *, innermost: bool) -> None:
        self._mistakes |= keys
        self.hazards.append(hazard)
        if innermost:
            self.own_hazards.append(hazard)


def track(on_hazard: OnHazard = "raise", *, stale: bool = False, ignore: Iterable[str] = ()) -> Tracker:
    """Return a context manager that checks every CUDA graph captured inside it, on any thread.

    At a hazard it raises `HazardError` before the wrong value is used, or warns, or only records it.
    Trackers nest: all of them record a hazard, and the innermost decides what happens.

    With `stale`, it also reports host state that a graph has baked in, such as a float learning rate, once that has
    changed. `ignore` silences those by name or by the line that reads them: `["num_tokens", "model.py:41"]`.

    >>> with track(on_hazard="record") as tracker:
    ...     pass
    >>> tracker.hazards
    []
    """
    return Tracker(on_hazard, stale=stale, ignore=ignore)


_installed: Tracker | None = None


def install(on_hazard: OnHazard = "raise", *, stale: bool = False, ignore: Iterable[str] = ()) -> Tracker:
    """Track until the process ends. A second call returns the same tracker, with the new options."""
    global _installed
    tracker = Tracker(on_hazard, stale=stale, ignore=ignore)
    if _installed is None or _installed not in _SESSION.trackers:
        _installed = tracker.__enter__()
        atexit.register(tracker.__exit__)
    _installed.on_hazard, _installed.stale, _installed.ignore = on_hazard, stale, tracker.ignore
    return _installed
