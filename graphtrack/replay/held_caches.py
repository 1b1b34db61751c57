"""Which caches a wrapper keeps alive past their requests, for the next ones to take their addresses from."""

import collections

from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.runtime.address_swap import CapturedAddress

_MOST_CACHES = 2
_MOST_MISSES = 64  # with no use of a graph that has a cache


class HeldCaches:
    """Only the last one, unless two sizes take turns. A graph whose cache is not held ends when that dies."""

    def __init__(self) -> None:
        self._graphs: dict[frozenset[CapturedAddress], list[CachedGraph]] = {}  # least recently used first
        self._released = collections.deque[int](maxlen=_MOST_CACHES)  # their sizes
        self._misses = 0

    def note_capture(self, graph: CachedGraph) -> None:
        if _nbytes(graph.addresses) not in self._released:
            for addresses in [addresses for addresses in self._graphs if addresses.isdisjoint(graph.addresses)]:
                self._release(addresses)
        self.note_use(graph)

    def note_use(self, graph: CachedGraph) -> None:
        self._misses = 0
        self._graphs[graph.addresses] = holders = self._graphs.pop(graph.addresses, [])
        if not graph.holds and graph.ended is None:
            graph.holds = [address.hold() for address in graph.addresses]
            holders[:] = [*(holder for holder in holders if holder.holds), graph]
        if len(self._graphs) > _MOST_CACHES:
            self._release(next(iter(self._graphs)))

    def note_miss(self) -> None:
        self._misses += 1
        if self._misses == _MOST_MISSES:
            for addresses in list(self._graphs):
                self._release(addresses)

    def _release(self, addresses: frozenset[CapturedAddress]) -> None:
        self._released.append(_nbytes(addresses))
        for graph in self._graphs.pop(addresses):
            graph.holds = []


def _nbytes(addresses: frozenset[CapturedAddress]) -> int:
    return sum(address.nbytes for address in addresses)
