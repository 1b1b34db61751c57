"""Following a path again, to see where it leads now."""

import keyword
import operator
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from graphtrack.checker.used_names import Mentions
from graphtrack.checker.weak_paths import Chart, Edge, Node, OnStack, Slot
from graphtrack.compat.graph_hooks import address_check
from graphtrack.compat.references import MODULE_TABLES
from graphtrack.observe.children import Via
from graphtrack.observe.holders import HolderSearch

_SEQUENCES = id(list), id(tuple)
_LONGEST_DETOUR = 32


class Step(NamedTuple):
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
    steps: list[Step]  # from the first anchor on; none if it cannot be followed, or cannot change
    start: int
    end: int
    taken: bool
    spelled_out: bool  # the captured code names every step of it
    doubtful: bool = False  # it starts at an object that was recognised only by its `id`
    searches_left: int = 32  # each is a walk, and replays may come from a different function every time

    def follow(self) -> Tensor | None:
        """The tensor that it leads to now. Where the way is broken, it goes on from the next anchor."""
        found = map(self._descend, range(len(self.steps)))
        return next((value for value in found if issubclass(type(value), Tensor)), None)

    def is_steady(self) -> bool:
        value = self._descend(0, lenient=False)
        return issubclass(type(value), Tensor) and address_of(value) == self.start

    def leads_to_a_number(self) -> bool:
        kind = type(self._descend(0))
        return kind is not bool and issubclass(kind, int | float)

    def _descend(self, first: int, lenient: bool = True) -> Any:
        anchor = self.steps[first].parent.anchor
        value, module, taken = anchor() if anchor else None, None, True
        for step in self.steps[first:]:
            if value is None or not (taken or id(value) == step.parent.identity):
                return None
            module = value if lenient and issubclass(type(value), Module) else module
            value, taken = _take(value, step.edge, module), step.taken
        return value

    def drop_lost_anchors(self) -> list[list[Step]]:
        """Start at the first anchor that holds. Returns what was dropped, from each anchor on a frame onwards."""
        lost = []
        while self.steps and ((anchor := self.steps[0].parent.anchor) is None or anchor() is None):
            if isinstance(anchor, OnStack):
                lost.append(self.steps)
            self.steps = self.steps[1:]
        return lost


def _from_first_anchor(steps: list[Step]) -> list[Step]:
    """Drop the steps that cannot be followed, and those above the part that the captured code took."""
    first = max((index + 1 for index, step in enumerate(steps) if not step.edge.getters), default=0)
    anchors = [index for index in range(first, len(steps)) if steps[index].parent.anchor]
    ours = max((index + 1 for index, step in enumerate(steps[:-1]) if not step.taken), default=0)
    first = min((index for index in anchors if index >= ours), default=max(anchors, default=len(steps)))
    return [] if all(step.edge.fixed for step in steps[first:]) else steps[first:]


class Router:
    """Picks, among the paths to a slot, the one that the captured code most likely took."""

    def __init__(self, mentions: Mentions) -> None:
        self._mentions = mentions
        self._taken: dict[Edge, bool] = {}
        self._guessed: set[Edge] = set()  # named only by a method that may have run

    def route(self, slot: Slot) -> Route:
        edges = self._chain(slot.edge)
        steps = [Step(edge.parent, edge, self.is_taken(edge)) for edge in edges if edge.parent is not None]
        scratch = slot.edge.via is Via.GLOBAL and slot.edge.key in self._mentions.assigned
        steps = [] if scratch or slot.start == slot.end else _from_first_anchor(steps)
        taken = self.is_taken(slot.edge) and slot.edge not in self._guessed
        spelled_out = all(step.taken and step.edge not in self._guessed for step in steps)
        return Route("".join(edge.label for edge in edges), steps, slot.start, slot.end, taken, spelled_out)

    def is_taken(self, edge: Edge) -> bool:
        if edge not in self._taken:
            self._taken[edge] = False  # for paths that run in a circle
            self._taken[edge] = self._is_taken(edge)
        return self._taken[edge]

    def _is_taken(self, edge: Edge) -> bool:
        if edge.parent is None or edge.via is Via.OTHER:
            return False
        if self._mentions.has(edge.via, edge.key) or edge.key in MODULE_TABLES or edge.key == "__class__":
            return True
        owner = edge.parent.anchor() if edge.via in (Via.ATTRIBUTE, Via.FIELD) and edge.parent.anchor else None
        if owner is not None and self._mentions.has_in_a_method(type(owner), edge.key):
            self._guessed.add(edge)
            return True
        # An entry may be reached by a loop or a computed key, so it counts if its container does.
        entry = edge.via in (Via.KEY, Via.INDEX) and (not edge.in_module or edge.key.isdigit())
        return entry and any(map(self.is_taken, edge.parent.edges))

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


def mend(routes: Iterable[Route]) -> None:
    """Give routes whose first anchor is gone a new start.

    A function that captures into a dict and returns it takes the anchor along, so the dict is looked for.
    """
    lost = [(route, tails) for route in routes if (tails := route.drop_lost_anchors()) and route.searches_left]
    if not lost:
        return
    walk = HolderSearch()
    walk.add_stack(sys._getframe().f_back)
    walk.add_other_threads()
    walk.run()
    chart = Chart(walk)
    for route, tails in lost:
        route.searches_left -= 1
        any(_reattach(route, tail, walk, chart) for tail in tails)


def _reattach(route: Route, tail: list[Step], walk: HolderSearch, chart: Chart) -> bool:
    old = tail[0].parent
    link = walk.entered.get(old.identity)
    if link is None or id(type(link.target)) != old.kind:
        return False
    steps, node = [tail[0]._replace(parent=chart.node(link)), *tail[1:]], chart.node(link)
    while node.anchor is None and (edge := node.edges[0]).parent is not None and edge.getters:
        node = edge.parent
        steps.insert(0, Step(node, edge, False))
    before, route.steps = route.steps, steps
    if route.is_steady():
        return True
    # Python gives a dead list's `id` to the next one, and nothing in a list tells them apart.
    if old.kind in _SEQUENCES and tail[0].taken:
        route.steps = before
        return False
    route.doubtful = True
    return True


def survey(routes: list[Route]) -> Callable[[], bool]:
    """A function that tells whether each route leads to its old address, and may raise if one is broken.

    It runs at every replay, so it is written out as straight-line code, in which routes share their common steps.
    That takes half the time of a `map` over each level.
    """
    scope: dict[str, Any] = {}
    variables: dict[str, str] = {}  # by the expression that each holds

    def bind(value: Any) -> str:
        if type(value) in (str, int):
            return repr(value)
        scope[name := f"c{id(value)}"] = value
        return name

    def spell(parent: str, getter: Callable[[Any, Any], Any], key: Any) -> str:
        if getter is getattr and key.isascii() and key.isidentifier() and not keyword.iskeyword(key):
            return f"{parent}.{key}"
        return f"{parent}[{bind(key)}]" if getter is operator.getitem else f"{bind(getter)}({parent}, {bind(key)})"

    ends = []
    for route in routes:
        expression = f"{bind(route.steps[0].parent.anchor)}()"
        for getter in (getter for step in route.steps for getter in step.edge.getters):
            expression = spell(variables.setdefault(expression, f"v{len(variables)}"), *getter)
        ends.append(expression)
    body = [f"{variable} = {value}" for value, variable in variables.items()]
    body.append(f"return {bind(address_check([route.start for route in routes]))}([{', '.join(ends)}])")
    exec(compile("\n    ".join(["def survey():", *body]), "<graphtrack survey>", "exec"), scope)
    return scope.pop("survey")  # type: ignore[no-any-return]
