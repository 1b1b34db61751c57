"""What to call someone else's graphs: by their holders, as `runner.graphs[8]`.

A program stores a graph only after its capture, and may drop it before a dump is taken. So holders are looked for
at the first replay after a capture, at a hazard and at a dump. A name that a message has used never changes.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from graphtrack.liveness.records import Capture
from graphtrack.liveness.text import printable
from graphtrack.observe import holders
from graphtrack.observe.children import Via
from graphtrack.observe.holders import HolderSearch, Link


class GraphName:
    """One graph's name, which is kept in its record. As a string it is ready for a message."""

    def __init__(self, graph: Callable[[], Any], capture: Capture) -> None:
        self.graph, self.capture = graph, capture
        self.rank: tuple[bool, ...] | None = None  # of the holder that it is named after; lower is better
        self.is_final = False

    def __str__(self) -> str:
        self.is_final = True
        return self.capture.name if self.rank is None else f"`{printable(self.capture.name)}`"


class GraphNames:
    """Those of one session, no two alike."""

    def __init__(self) -> None:
        self.has_new = False  # a graph was captured since the last search
        self._living: dict[int, GraphName] = {}  # by the graph's `id`
        self._taken: Counter[str] = Counter()

    def add(self, graph: Any, capture: Capture) -> None:
        living, key = self._living, id(graph)
        living[key] = GraphName(weakref.ref(graph, lambda _: living.pop(key, None)), capture)

    def of(self, capture: Capture) -> GraphName:
        found = (name for name in reversed(list(self._living.values())) if name.capture is capture)
        return next(found, None) or GraphName(lambda: None, capture)

    def update(self) -> None:
        """Name each graph after the best holder that it has had so far. One search serves them all."""
        self.has_new = False
        names = [name for name in list(self._living.values()) if not name.is_final]
        search = holders.searched({}) if names else HolderSearch()
        for name in names:
            if (best := min(_paths(search, name.graph()), key=_order, default=None)) is None:
                continue
            rank, path, is_keyed = best
            if name.rank is None or rank < name.rank:
                shape = "" if is_keyed or not name.capture.inputs else f"({name.capture.inputs[0]})"
                name.rank, name.capture.name = rank, self._unique(path + shape)
                name.is_final = not any(rank)

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name} #{self._taken[name]}"


def _links(search: HolderSearch, target: object) -> list[Link]:
    return [search.entered[key], *search.detours.get(key, ())] if (key := id(target)) in search.entered else []


def _paths(search: HolderSearch, graph: object) -> Iterator[tuple[tuple[bool, ...], str, bool]]:
    """Each path to a graph: its rank, its text, and whether a key in it tells the graph from its siblings."""
    for last in _links(search, graph):
        # The shortest way to the graph's owner may be a loop's variable: `entry.graph`, for `entries[8].graph`.
        for above in _links(search, last.parent.target) if last.parent else ():
            path, is_keyed = above.path() + last.label(), Via.KEY in (above.via, last.via)
            is_obscure = "<" in path or ".f_locals" in path
            yield (is_obscure, path.isidentifier(), not is_keyed, path.startswith("self.")), path, is_keyed


def _order(found: tuple[tuple[bool, ...], str, bool]) -> tuple[tuple[bool, ...], int]:
    return found[0], len(found[1])
