"""What a wrapper has done with its calls, for `stats`, `explain()` and the logger."""

import collections
import contextlib
import functools
import logging
import math
import threading
from dataclasses import dataclass
from time import perf_counter
from types import CodeType
from typing import Any

from graphtrack.compat import modes
from graphtrack.compat.profiler import named_range
from graphtrack.liveness.text import printable
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.events import Events, count, logger
from graphtrack.replay.guards.fingerprint import Digest, Fingerprint
from graphtrack.replay.obstacle import Obstacle, Stack
from graphtrack.replay.pickling import GainsFields
from graphtrack.replay.state.slots import Kind
from graphtrack.replay.timing import Phase
from graphtrack.replay.variation import Variation

WARM_UP, IN_PARTS = "to warm up", "in parts, none of which had a graph"
_REMEMBERED = 100


@dataclass(frozen=True)
class Stats(GainsFields):
    """Counted in calls: `calls == eager_calls + replays`, and `captures` of those replays captured first.

    `split_calls` of the replays also ran some of the function for real.
    """

    calls: int
    eager_calls: int
    replays: int
    captures: int
    split_calls: int = 0


class History:
    """A part or a backward is given the `events` of its function."""

    def __init__(self, name: str, events: Events | None = None) -> None:
        self.name, self.is_whole, self.events = name, events is None, events or Events()
        self.replays = self.captures = 0
        self.next_timed = 0 if self.is_whole else math.inf  # calls are timed once `replays` has come so far
        self.eager: collections.Counter[str] = collections.Counter()  # calls, by a reason that is no fault
        self.refused: collections.Counter[str] = collections.Counter()  # calls, by their obstacle in words
        self.warnings: list[str] = []  # about calls that are graphed all the same
        self.first_calls: dict[CodeType, Stack] = {}  # of the last warm-up, to say where a slot is read
        self.variation = Variation()
        self.first_state: Fingerprint = {}  # that of the first graph, with which the others' are compared
        self._eager_calls = self._split_calls = 0
        self._described: tuple[Obstacle | None, str] = None, ""  # the last, which is likely to be the next
        self._reported: set[str] = set()
        self._thread = threading.local()

    @property
    def calls(self) -> int:
        return self._eager_calls + self.replays

    @property
    def stats(self) -> Stats:
        return Stats(self.calls, self._eager_calls, self.replays, self.captures, self._split_calls)

    def phase(self, phase: Phase) -> contextlib.AbstractContextManager[None]:
        return self.events.timings.phase(phase, self.name, is_whole_call=self.is_whole and phase == "warm-up")

    def ran_eagerly(self, why: str | Obstacle) -> None:
        self._eager_calls += 1
        if isinstance(why, str):
            count(self.eager, text := printable(why), "for other reasons")
        else:
            if (described := self._described)[0] is not why:
                self._described = described = why, why.describe("").removeprefix(": ")
            count(self.refused, text := described[1], "other causes.")
        self.events.log_drops()
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("`%s` ran eagerly: %s", printable(self.name), text)

    def time_no_call_before_a_replay(self) -> None:
        self.next_timed = max(self.next_timed, self.replays + 1)

    def replayed(self) -> None:
        self.replays += 1
        self._thread.replays = self.replays_on_this_thread + 1

    def replayed_in_parts(self, *, captured: bool) -> None:
        self.captures += captured
        self._split_calls += 1
        self.replayed()

    @property
    def replays_on_this_thread(self) -> int:
        """Of those that were counted by `replayed`, which the quickest way through a call skips."""
        return getattr(self._thread, "replays", 0)

    def captured(self, graph: CachedGraph, cause: str, state: Fingerprint) -> None:
        self.captures += 1
        state = state | {f"[{name}]": Digest(Kind.VALUE, repr(getter())) for name, getter in modes.ALL.items()}
        first = self.first_state = self.first_state or state
        graph.differences = dict.fromkeys(first.keys() - state.keys())
        graph.differences |= {path: digest for path, digest in state.items() if first.get(path) != digest}
        name = self.name
        if (record := graph.record) is not None:  # or else it has ended in its first replay
            name = record.name = self.events.name_for(record)
            graph.on_end = functools.partial(self.events.dropped, name)
        self.events.captured(name, cause, f", at call {self.calls + 1}" * self.is_whole)

    def is_news(self, topic: str) -> bool:
        """Whether this is the first that the user hears of `topic`."""
        if topic in self._reported or len(self._reported) >= _REMEMBERED:
            return False
        self._reported.add(topic)
        return True

    def tell(self, what: str, obstacle: Obstacle) -> None:
        """Warn, once for each cause."""
        if self.is_news(obstacle.cause):
            self.warn(what, obstacle)

    def warn(self, what: str, obstacle: Obstacle) -> None:
        """Of something other than an eager call."""
        message = obstacle.describe(f"`{self.name}` {what}")
        self.warnings = [*self.warnings[-_REMEMBERED:], message]
        obstacle.warn(message)


class MeasuredCall:
    """One that is timed, or is a range in a profile. The longer a wrapper has run, the fewer calls are timed."""

    def __init__(self, history: History) -> None:
        self._history, self._before = history, (history.replays + 1, history.events.timings.phases)
        self._range: Any = named_range(f"graphtrack: {history.name}")
        self._range.__enter__()
        self._start = perf_counter()

    def end(self) -> None:
        seconds, history = perf_counter() - self._start, self._history
        self._range.__exit__(None, None, None)
        if history.replays >= history.next_timed and (history.replays, history.events.timings.phases) == self._before:
            history.events.timings.sample("replay", seconds)
            history.next_timed = history.replays + history.replays // 16
