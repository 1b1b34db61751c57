"""`verify=N`: which calls of a graph run for real, and what happens if one differs from the graph."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from graphtrack.errors import GraphtrackError
from graphtrack.replay import interrupts
from graphtrack.replay.buckets import Padding
from graphtrack.replay.cache import Candidates, GraphCache
from graphtrack.replay.cached_graph import Baseline, CachedGraph
from graphtrack.replay.guards.conditions import MISS, guarded
from graphtrack.replay.history import History
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.options import Options
from graphtrack.replay.pipeline import refusal
from graphtrack.replay.record.padded_warmup import may_pad
from graphtrack.replay.record.transcript import Transcript
from graphtrack.replay.record.warmup import Warmup, warm_up
from graphtrack.replay.runtime import locking
from graphtrack.replay.state.hints import Hints

_REMEDY = "Something that it reads has no guard. Pass that value in, or call `reset()` after changing it."


class Verifier:
    """Of one wrapper's graphs."""

    def __init__(self, options: Options, history: History, cache: GraphCache, lock: threading.RLock) -> None:
        self.every = options.verify_every()  # 0 for never
        self._strict, self._history, self._cache, self._lock = options.strict, history, cache, lock
        self._differed: set[object] = set()  # the lines at which a graph has failed

    def reset(self) -> None:
        self._differed.clear()

    def note_capture(self, graph: CachedGraph, warmup: Warmup) -> None:
        if warmup.transcript is not None and (plan := graph.plan) is not None:
            fits = guarded("fits", plan.guards, None)
            graph.baseline = Baseline(fits, frozenset(plan.keepalive), warmup.transcript, warmup.survey)

    def real_call(
        self, graph: CachedGraph, candidates: Candidates, hints: Hints, args: tuple[Any, ...], kwargs: dict[str, Any],
        padding: Padding | None,
    ) -> Callable[..., Any] | None:  # fmt: skip
        """What to run in place of a replay, if this call is the graph's and its turn has come."""
        baseline = graph.baseline
        if baseline is None or graph.replays + 1 - baseline.verified_at < self.every:
            return None
        if padding is not None and padding.rows == baseline.transcript.rows:
            padding = None
        elif padding is not None and (baseline.transcript.rows < padding.size or not may_pad(baseline.survey, padding)):
            return None  # it is not the graph's, or a real call with the transcript's shapes would not be eager's
        if baseline.fits(args, kwargs) is MISS:
            return None
        before = hints.snapshot(*(padding.pad(args, kwargs) if padding else (args, kwargs)))
        self._cache.touch(candidates, graph)
        graph.replays += 1  # its capture was not wasted
        baseline.verified_at = graph.replays
        # To the splitter, a part that is not replayed is one that has no graph.
        self._history.replayed() if hints.subject.is_part else self._history.ran_eagerly("to verify a graph")

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with interrupts.Postponed():
                result, *_ = warm_up(hints, before, real := Transcript(before))
                if padding is not None and baseline.survey is not None:
                    result = padding.cut(result, baseline.survey.cuts(padding, result, []))
                if (found := real.difference(baseline.transcript, baseline.in_place)) is not None:
                    self._drop(graph, candidates, hints, args, kwargs, Obstacle(found[0], _REMEDY, site=found[1]))
            return result

        return run

    def _drop(
        self, graph: CachedGraph, candidates: Candidates, hints: Hints, args: tuple[Any, ...], kwargs: dict[str, Any],
        difference: Obstacle,
    ) -> None:  # fmt: skip
        """The first time, the call is captured again. What differs twice would go on differing."""
        graph.end("it failed verification")
        with contextlib.suppress(locking.Stalled), locking.holding(self._lock):
            if difference.site in self._differed:
                self._cache.add(candidates, refusal(hints.snapshot(args, kwargs), difference))
            self._differed.add(difference.site)
        what = "failed verification, and its graph is dropped"
        if self._strict:
            raise GraphtrackError(difference.describe(f"`{hints.subject.name}` {what}"))
        self._history.warn(what, difference)
