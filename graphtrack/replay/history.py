"""What a wrapper has done with its calls: `stats`, and `explain()`."""

import collections
from dataclasses import dataclass

from graphtrack.liveness.text import format_nbytes, plural, printable
from graphtrack.observe.oplog import dtype_name
from graphtrack.replay.cached_graph import Graph
from graphtrack.replay.obstacle import Obstacle

_REMEMBERED = 100


@dataclass(frozen=True, slots=True)
class Stats:
    """Counted in calls: `calls == eager_calls + replays`, and `captures` of those replays captured first."""

    calls: int
    eager_calls: int
    replays: int
    captures: int


class History:
    def __init__(self, name: str) -> None:
        self.replays = 0
        self._name = name
        self._eager_calls = self._captures = 0
        self._causes: collections.deque[str] = collections.deque(maxlen=_REMEMBERED)
        self._eager: collections.Counter[str] = collections.Counter()
        self._reported: set[str] = set()

    @property
    def stats(self) -> Stats:
        return Stats(self._eager_calls + self.replays, self._eager_calls, self.replays, self._captures)

    def ran_eagerly(self, why: str | Obstacle) -> None:
        self._eager_calls += 1
        text = printable(why) if isinstance(why, str) else why.describe("because").replace("because:", "because", 1)
        self._eager[text if text in self._eager or len(self._eager) < _REMEMBERED else "for other reasons"] += 1

    def captured(self, cause: str) -> None:
        self._captures += 1
        self._causes.append(printable(f"capture {self._captures}, at call {self.stats.calls + 1}: {cause}"))

    def is_news(self, topic: str) -> bool:
        """Whether this is the first that the user hears of `topic`."""
        if topic in self._reported or len(self._reported) >= _REMEMBERED:
            return False
        self._reported.add(topic)
        return True

    def explain(self, graphs: list[Graph]) -> str:
        stats = self.stats
        lines = [
            printable(f"`{self._name}`: {plural(stats.calls, 'call')}, {stats.replays:,} replayed ")
            + f"({plural(stats.captures, 'capture')}), {stats.eager_calls:,} eager."
        ]
        sections = {
            "Graphs:": [_describe(graph) for graph in graphs],
            "Captures:": list(self._causes),
            "Eager calls:": [f"{count} {why}" for why, count in self._eager.items()],
        }
        for title, entries in sections.items():
            lines += [title, *("  " + entry.replace("\n", "\n    ") for entry in entries)] if entries else []
        return "\n".join(lines)


def _describe(graph: Graph) -> str:
    inputs = graph.meta.inputs
    shapes = [f"{meta.path}: {dtype_name(meta.dtype)}{list(meta.sizes)}" for meta in inputs[:4]]
    staged = sum(meta.nbytes for meta in inputs if meta.is_memory_planned)
    in_place = sum(not meta.is_memory_planned for meta in inputs)
    ops = len(graph.recorder.recording.ops) if graph.recorder else 0
    return printable(
        f"({', '.join(shapes + ['...'] * bool(inputs[4:]))}): {plural(ops, 'op')}, {plural(graph.replays, 'replay')}, "
        f"{format_nbytes(staged)} copied in, {plural(in_place, 'argument')} used in place"
    )
