"""A wrapper's graphs, filed by signature, of which the least recently used go first."""

import collections
import textwrap
from typing import NamedTuple

from graphtrack.compat import modes
from graphtrack.replay import signature
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.held_caches import HeldCaches
from graphtrack.replay.recapture_policy import RecapturePolicy
from graphtrack.replay.runtime.pool import shrink_pools
from graphtrack.replay.state.snapshot import Subject

RESET, EVICTED = "it was reset", "it was the least recently used"


class Candidates(NamedTuple):
    """What is known for one signature."""

    graphs: list[CachedGraph]  # most recently used first
    policy: RecapturePolicy


class GraphCache:
    def __init__(self, subject: Subject, max_graphs: int) -> None:
        self.new_signatures = 0  # in a row
        self.held = HeldCaches()
        self._subject, self._max_graphs = subject, max_graphs
        self._candidates: collections.OrderedDict[signature.Signature, Candidates] = collections.OrderedDict()
        self._graphs: dict[CachedGraph, None] = {}  # least recently used first

    def graphs(self) -> list[CachedGraph]:
        return [graph for graph in self._graphs if graph.plan is not None]

    def clear(self) -> None:
        for graph in list(self._graphs):
            graph.end(RESET)
        had_graphs, self._graphs, self.new_signatures = bool(self._graphs), {}, 0
        self._candidates.clear()
        if had_graphs:
            shrink_pools()

    def find(self, key: signature.Signature) -> Candidates:
        if (found := self._candidates.get(key)) is not None:
            self._candidates.move_to_end(key)
            self.new_signatures = 0
            return found
        self.new_signatures += 1
        self._candidates[key] = found = Candidates([], RecapturePolicy(self._novelty(key)))
        if len(self._candidates) > 4 * self._max_graphs + 64:
            idle = (k for k, old in self._candidates.items() if all(graph.ended for graph in old.graphs))
            del self._candidates[next(idle)]
        return found

    def touch(self, candidates: Candidates, graph: CachedGraph) -> None:
        self._graphs[graph] = self._graphs.pop(graph, None)
        if graph.addresses:
            self.held.note_use(graph)
        if candidates.graphs[0] is not graph:
            candidates.graphs.remove(graph)
            candidates.graphs.insert(0, graph)

    def add(self, candidates: Candidates, graph: CachedGraph) -> None:
        candidates.graphs.insert(0, graph)
        if graph.addresses:
            self.held.note_capture(graph)
        self._graphs = {known: None for known in (*self._graphs, graph) if known.ended is None}
        peers = [known for known in self._graphs if known.groups == graph.groups]  # the same ranks have these
        for oldest in peers[: -self._max_graphs]:
            oldest.end(f"{EVICTED} of {self._max_graphs} graphs")
            shrink_pools()

    def _novelty(self, key: signature.Signature) -> str:
        names = (self._subject.parameter(k) if isinstance(k, int) else k for k, _ in key[1])
        named = (f"{name}: {signature.describe(value)}" for name, (_, value) in zip(names, key[1], strict=True))
        if self._subject.is_part:  # it is given every live variable
            named = (text for text in named if text.endswith("]"))
        previous = next(reversed(self._candidates), key)
        changed = [name for name, old, new in zip(modes.ALL, previous[0], key[0], strict=True) if old != new]
        listed = textwrap.shorten(", ".join(named), 120, placeholder=" ...")
        return f"a new signature ({listed})" + f", with a change of {' and '.join(changed)}" * bool(changed)
