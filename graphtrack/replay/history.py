"""What a wrapper has done with its calls: `stats`, and `explain()`."""

import collections
import threading
from dataclasses import dataclass

from graphtrack.liveness.text import plural, printable
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.pickling import GainsFields
from graphtrack.replay.plan import wording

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
    def __init__(self, name: str) -> None:
        self.replays = self.captures = 0
        self._name, self._thread = name, threading.local()
        self._eager_calls = self._split_calls = 0
        self._causes: collections.deque[str] = collections.deque(maxlen=_REMEMBERED)
        self._eager: collections.Counter[str] = collections.Counter()
        self._reported: set[str] = set()

    @property
    def stats(self) -> Stats:
        return Stats(
            self._eager_calls + self.replays, self._eager_calls, self.replays, self.captures, self._split_calls
        )

    def ran_eagerly(self, why: str | Obstacle) -> None:
        self._eager_calls += 1
        text = printable(why) if isinstance(why, str) else why.describe("because").replace("because:", "because", 1)
        self._eager[text if text in self._eager or len(self._eager) < _REMEMBERED else "for other reasons"] += 1

    def replayed(self) -> None:
        self.replays += 1
        self._thread.replays = self.replays_on_this_thread + 1

    def replayed_in_parts(self, *, captured: bool) -> None:
        if captured:
            self.captured("a part was warm")
        self._split_calls += 1
        self.replayed()

    @property
    def replays_on_this_thread(self) -> int:
        """Of those that were counted by `replayed`, which the quickest way through a call skips."""
        return getattr(self._thread, "replays", 0)

    def captured(self, cause: str) -> None:
        self.captures += 1
        self._causes.append(printable(f"capture {self.captures}, at call {self.stats.calls + 1}: {cause}"))

    def tell(self, what: str, obstacle: Obstacle) -> None:
        """Warn, once for each cause."""
        if self.is_news(obstacle.cause):
            obstacle.warn(obstacle.describe(f"`{self._name}` {what}"))

    def is_news(self, topic: str) -> bool:
        """Whether this is the first that the user hears of `topic`."""
        if topic in self._reported or len(self._reported) >= _REMEMBERED:
            return False
        self._reported.add(topic)
        return True

    def explain(self, graphs: list[CachedGraph], last: CachedGraph, parts: list[str]) -> str:
        stats, plans = self.stats, [(plan, graph) for graph in graphs if (plan := graph.plan) is not None]
        lines = [
            printable(f"`{self._name}`: {plural(stats.calls, 'call')}, {stats.replays:,} replayed ")
            + f"({plural(stats.captures, 'capture')}), {stats.eager_calls:,} eager."
        ]
        sections = {
            "Graphs:": [wording.headline(plan, graph.replays) for plan, graph in plans],
            "The last replay's plan:": [
                line for plan, graph in plans if graph is last for line in wording.describe(plan)
            ],
            f"Parts, in {plural(stats.split_calls, 'split call')}:": parts,
            "Captures:": list(self._causes),
            "Eager calls:": [f"{count} {why}" for why, count in self._eager.items()],
        }
        for title, entries in sections.items():
            lines += [title, *("  " + entry.replace("\n", "\n    ") for entry in entries)] if entries else []
        return "\n".join(lines)
