"""Following a path again, to see where it leads now."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from graphtrack.checker.used_names import UsedNames
from graphtrack.checker.weak_paths import Edge, Node, OnStack, PathEnd, PathGraph
from graphtrack.compat.references import MODULE_TABLES
from graphtrack.observe.children import CALL_FIELDS, Via
from graphtrack.observe.holders import HolderSearch

_SEQUENCES = id(list), id(tuple)
_NAMED = Via.ATTRIBUTE, Via.FIELD, Via.GLOBAL
_LONGEST_DETOUR = 32


class Hop(NamedTuple):
    parent: Node
    edge: Edge
    taken: bool  # by the captured code, as far as its names tell


def _take(value: Any, edge: Edge, module: Module | None) -> Any:
    try:
        for getter, key in edge.getters:
            value = getter(value, key)
    except Exception:  # the object on the way may be of any type by now
        value = None
    if value is None and edge.in_module and module is not None:
        tables = [vars(module), *(vars(module).get(table, {}) for table in MODULE_TABLES)]
        return next((table[edge.key] for table in tables if edge.key in table), None)
    return value


def address_of(tensor: Tensor | None) -> int | None:
    try:
        return None if tensor is None else tensor.data_ptr()
    except RuntimeError:
        return None


@dataclass(slots=True, eq=False)
class Route:
    """A path that led to captured memory."""

    path: str
    hops: list[Hop]  # from the first anchor on; none if it cannot be followed, or cannot change
    start: int
    end: int
    taken: bool
    spelled_out: bool  # the captured code names every hop of it
    doubtful: bool = False  # it starts at an object that was recognised only by its `id`
    is_late: bool = False  # it first led there after the capture
    searches_left: int = 32  # each is slow, and replays may come from a different function every time

    def follow(self) -> Tensor | None:
        """The tensor that it leads to now. Where the way is broken, it goes on from the next anchor."""
        found = map(self._descend, range(len(self.hops)))
        return next((value for value in found if issubclass(type(value), Tensor)), None)

    def is_steady(self) -> bool:
        value = self._descend(0, lenient=False)
        return issubclass(type(value), Tensor) and address_of(value) == self.start

    def leads_elsewhere(self) -> bool:
        return address_of(self.follow()) not in (None, self.start)

    def leads_to_a_number(self) -> bool:
        kind = type(self._descend(0))
        return kind is not bool and issubclass(kind, int | float)

    def _descend(self, first: int, lenient: bool = True) -> Any:
        anchor = self.hops[first].parent.anchor
        value, module, taken = anchor() if anchor else None, None, True
        for hop in self.hops[first:]:
            if value is None or not (taken or id(value) == hop.parent.identity):
                return None
            module = value if lenient and issubclass(type(value), Module) else module
            value, taken = _take(value, hop.edge, module), hop.taken
        return value

    def drop_lost_anchors(self) -> list[list[Hop]]:
        """Start at the first anchor that holds. Returns what was dropped, from each anchor on a frame onwards."""
        lost = []
        while self.hops and ((anchor := self.hops[0].parent.anchor) is None or anchor() is None):
            if isinstance(anchor, OnStack):
                lost.append(self.hops)
            self.hops = self.hops[1:]
        return lost

    def reattach(self, tails: list[list[Hop]], search: HolderSearch, graph: PathGraph) -> None:
        """Take the first of the dropped `tails` whose first object `search` has found again."""
        self.searches_left -= 1
        for tail in tails:
            old = tail[0].parent
            if (link := search.entered.get(old.identity)) is None or id(type(link.target)) != old.kind:
                continue
            hops = [tail[0]._replace(parent=(node := graph.node(link))), *tail[1:]]
            while node.anchor is None and (edge := node.edges[0]).parent is not None and edge.getters:
                hops.insert(0, Hop(node := edge.parent, edge, False))
            before, self.hops = self.hops, hops
            # Python gives a dead list's `id` to the next one, and nothing in a list tells them apart.
            if (steady := self.is_steady()) or not (old.kind in _SEQUENCES and tail[0].taken):
                self.doubtful |= not steady
                return
            self.hops = before


def _from_first_anchor(hops: list[Hop]) -> list[Hop]:
    """Drop the hops that cannot be followed, and those above the part that the captured code took."""
    first = max((index + 1 for index, hop in enumerate(hops) if not hop.edge.getters), default=0)
    anchors = [index for index in range(first, len(hops)) if hops[index].parent.anchor]
    ours = max((index + 1 for index, hop in enumerate(hops[:-1]) if not hop.taken), default=0)
    first = min((index for index in anchors if index >= ours), default=max(anchors, default=len(hops)))
    return [] if all(hop.edge.fixed for hop in hops[first:]) else hops[first:]


class Router:
    """Picks, among the paths to a tensor, the one that the captured code most likely took."""

    def __init__(self, used_names: UsedNames) -> None:
        self._used_names = used_names
        self._taken: dict[Edge, bool] = {}
        self._spelled_out: dict[Edge, bool] = {}
        self._guessed: set[Edge] = set()  # named only by a method that may have run

    def route(self, end: PathEnd) -> Route:
        edges = self._chain(end.edge)
        hops = [Hop(edge.parent, edge, self.is_taken(edge)) for edge in edges if edge.parent is not None]
        scratch = end.edge.via is Via.GLOBAL and end.edge.key in self._used_names.assigned
        hops = [] if scratch or end.start == end.end else _from_first_anchor(hops)
        taken = self.is_taken(end.edge) and end.edge not in self._guessed
        spelled_out = all(hop.taken and hop.edge not in self._guessed for hop in hops)
        return Route("".join(edge.label for edge in edges), hops, end.start, end.end, taken, spelled_out)

    def late_route(self, end: PathEnd) -> Route | None:
        """For a path that is younger than the capture. It starts at the object whose attribute comes last."""
        edges = self._chain(end.edge)
        hops = [Hop(edge.parent, edge, True) for edge in edges if edge.parent is not None]
        hops = hops[max((index + 1 for index, hop in enumerate(hops) if not hop.edge.getters), default=0) :]
        if not hops or end.edge.via is Via.CELL or all(hop.edge.via is Via.INDEX for hop in hops):
            return None
        anchors = [index for index, hop in enumerate(hops) if hop.parent.anchor]
        named = max((index for index, hop in enumerate(hops) if hop.edge.via in _NAMED), default=0)
        first = max((index for index in anchors if index <= named), default=min(anchors, default=None))
        path = "".join(edge.label for edge in edges)
        return None if first is None else Route(path, hops[first:], end.start, end.end, False, False, is_late=True)

    def is_spelled_out(self, edge: Edge) -> bool:
        """Whether the captured code names each step of some path that ends with `edge`, from a variable on."""
        if edge not in self._spelled_out:
            self._spelled_out[edge] = False  # for paths that run in a circle
            above = edge.parent.edges if edge.parent is not None else ()
            is_root = edge.via in (Via.LOCAL, Via.GLOBAL)
            self._spelled_out[edge] = self.is_taken(edge) and (is_root or any(map(self.is_spelled_out, above)))
        return self._spelled_out[edge]

    def is_taken(self, edge: Edge) -> bool:
        if edge not in self._taken:
            self._taken[edge] = False  # for paths that run in a circle
            self._taken[edge] = self._is_taken(edge)
        return self._taken[edge]

    def _is_taken(self, edge: Edge) -> bool:
        if edge.parent is None or edge.via is Via.OTHER:
            return False
        if self._used_names.has(edge.via, edge.key) or edge.key in MODULE_TABLES or edge.key == "__class__":
            return True
        owner = edge.parent.anchor() if edge.via in (Via.ATTRIBUTE, Via.FIELD) and edge.parent.anchor else None
        if owner is not None and self._used_names.has_in_a_method(type(owner), edge.key):
            self._guessed.add(edge)
            return True
        # An entry may be reached by a loop or a computed key, so it counts if its container does. A call passes on
        # what its callable holds, with no name for it, and a closure that runs no op itself is on no op's stack.
        entry = edge.via in (Via.KEY, Via.INDEX) and (not edge.in_module or edge.key.isdigit())
        called = edge.via is Via.CELL or (edge.via is Via.FIELD and edge.key in CALL_FIELDS)
        return (entry or called) and any(map(self.is_taken, edge.parent.edges))

    def _chain(self, last: Edge) -> list[Edge]:
        edges = [last]
        while (node := edges[-1].parent) is not None:
            # A variable is the shortest way to `engine.model`, but the attribute is what can be rebound.
            local = any(edge.via is Via.LOCAL for edge in node.edges)
            better = (
                edge
                for edge in (node.edges if len(edges) < _LONGEST_DETOUR else ())
                if edge.getters and self.is_taken(edge) and not (local and edge.via is Via.CELL)
                if all(edge.parent is not below.parent for below in edges)
            )
            edges.append(next(better, node.edges[0]))
        return edges[::-1]


def reanchor(routes: Iterable[Route]) -> None:
    """Give routes whose first anchor is gone a new start.

    A function that captures into a dict and returns it takes the anchor along, so the dict is looked for.
    """
    lost = [(route, tails) for route in routes if (tails := route.drop_lost_anchors()) and route.searches_left]
    if not lost:
        return
    search = HolderSearch()
    search.add_stack(sys._getframe())
    search.add_other_threads()
    search.run()
    graph = PathGraph(search)
    for route, tails in lost:
        route.reattach(tails, search, graph)
