"""A wrapper's graphs, filed by signature, of which the least recently used go first."""

import collections
import functools
import textwrap
from collections.abc import Callable

from graphtrack.compat import modes
from graphtrack.replay import signature
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.held_caches import HeldCaches
from graphtrack.replay.recapture_policy import RecapturePolicy
from graphtrack.replay.runtime.pool import shrink_pools
from graphtrack.replay.state.snapshot import Subject
from graphtrack.replay.traffic import Traffic

RESET, EVICTED = "it was reset", "it was the least recently used"
NEW_SIGNATURE = "a new signature"


class Candidates:
    """What is known for one signature."""

    def __init__(self, novelty: Callable[[], str]) -> None:
        self.graphs: list[CachedGraph] = []  # most recently used first
        self.traffic = Traffic()
        self.is_watched = False
        self._novelty = novelty

    @functools.cached_property
    def policy(self) -> RecapturePolicy:
        """Only a signature that is watched needs one."""
        self.is_watched = True
        return RecapturePolicy(self._novelty())


class GraphCache:
    def __init__(self, subject: Subject, max_graphs: int) -> None:
        self.evictions = 0
        self.held = HeldCaches()
        self._subject, self._max_graphs = subject, max_graphs
        self._candidates: collections.OrderedDict[signature.Signature, Candidates] = collections.OrderedDict()
        self._graphs: dict[CachedGraph, None] = {}  # least recently used first
        self._last_key: signature.Signature | None = None

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs) and any(graph.plan is not None for graph in self._graphs)

    def graphs(self) -> list[CachedGraph]:
        return [graph for graph in self._graphs if graph.plan is not None]

    def clear(self) -> None:
        for graph in list(self._graphs):
            graph.end(RESET)
        had_graphs, self._graphs, self.evictions = bool(self._graphs), {}, 0
        self._candidates.clear()
        if had_graphs:
            shrink_pools()

    def find(self, key: signature.Signature) -> Candidates:
        previous, self._last_key = self._last_key, key
        if (found := self._candidates.get(key)) is not None:
            self._candidates.move_to_end(key)
            return found
        for _ in range(len(self._candidates) if len(self._candidates) >= 4 * self._max_graphs + 64 else 0):
            oldest, old = self._candidates.popitem(last=False)
            if all(graph.ended for graph in old.graphs):
                break
            self._candidates[oldest] = old
        self._candidates[key] = found = Candidates(functools.partial(_novelty, self._subject, key, previous or key))
        return found

    def next_to_drop(self) -> CachedGraph | None:
        """What one more graph without collectives would take the place of."""
        peers = [graph for graph in self._graphs if graph.ended is None and not graph.groups]
        return peers[0] if len(peers) >= self._max_graphs else None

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
            self.evictions += not oldest.groups
            shrink_pools()


def _novelty(subject: Subject, key: signature.Signature, previous: signature.Signature) -> str:
    names = (subject.parameter(k) if isinstance(k, int) else k for k, _ in key[1])
    named = (f"{name}: {signature.describe(value)}" for name, (_, value) in zip(names, key[1], strict=True))
    if subject.is_part:  # it is given every live variable
        named = (text for text in named if text.endswith("]"))
    changed = [name for name, old, new in zip(modes.ALL, previous[0], key[0], strict=True) if old != new]
    listed = textwrap.shorten(", ".join(named), 120, placeholder=" ...")
    return f"{NEW_SIGNATURE} ({listed})" + f", with a change of {' and '.join(changed)}" * bool(changed)
