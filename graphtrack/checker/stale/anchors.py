"""Finding the objects that a graph's values lie in again, without keeping one alive."""

import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import CellType, ModuleType
from typing import Any

from torch import Tensor

from graphtrack.checker.stale.read_walk import ReadWalk
from graphtrack.checker.stale.reads import Sighting, sighting
from graphtrack.checker.weak_paths import Getter, OnStack, PathGraph
from graphtrack.compat.references import MODULE_TABLES, weak
from graphtrack.observe import frames, holders
from graphtrack.observe.children import Via, attribute
from graphtrack.observe.source import Lookup, Variable
from graphtrack.replay.state.lookups import Lookups
from graphtrack.replay.state.slots import Kind, Slot, is_value, same_value

_MOST_SEARCHES = 8  # each is slow
_MOST_ITEMS = 64


def _plain_items(value: Any) -> list[Any]:
    inside = attribute(value, "__dict__") if not isinstance(value, dict | list) else value
    items = dict.items(inside) if isinstance(inside, dict) else inside if isinstance(inside, list) else ()
    return [item for item, _ in zip(items, range(_MOST_ITEMS), strict=False) if is_value(item)]


def _direct_way(value: Any) -> Callable[[], Any] | None:
    if type(value) is CellType:  # it holds a number, and its function is often a lambda that dies with the capture
        return (lambda: value) if is_value(held := attribute(value, "cell_contents")) and held is not None else None
    if type(value) is dict and type(name := value.get("__name__")) is str:
        if type(module := sys.modules.get(name)) is ModuleType and vars(module) is value:
            reference = weakref.ref(module)
            return lambda: getattr(reference(), "__dict__", None)
        return OnStack(threading.get_ident(), 0, None, id(value))
    if not issubclass(type(value), Tensor):  # a weak reference to a tensor breaks `swap_tensors`
        with contextlib.suppress(TypeError):
            return weak(value)
    return None


class Anchor:
    """One object. A dict, a list or a namespace has no weak reference, so it is reached from something that has."""

    def __init__(self, value: Any, variable: OnStack | None) -> None:
        direct = _direct_way(value)
        self.start: Callable[[], Any] | None = direct or variable
        self._getters: list[Getter] = []
        self._identity, self._kind, self._searches_left = id(value), id(type(value)), 0 if direct else _MOST_SEARCHES
        # Python gives a dead dict's `id` to the next one, so what it held has to tell them apart.
        self._storages = found.storages if not direct and type(found := sighting(value)) is Sighting else frozenset()
        self._items = [] if direct else _plain_items(value)

    def __call__(self) -> Any:
        value = self.start() if self.start else None
        for getter, key in self._getters:
            value = getter(value, key)
        if id(value) != self._identity:
            raise LookupError
        return value

    def is_lost(self) -> bool:
        try:
            self()
        except Exception:  # an object on the way may be of any type by now
            return True
        return False

    def _reattach(self, search: holders.HolderSearch, graph: PathGraph) -> None:
        self._searches_left -= 1
        if (link := search.entered.get(self._identity)) is None or not self._is_recognised(link.target):
            self._searches_left = 0
        elif link.via is Via.LOCAL and link.parent is not None:
            self.start = OnStack(threading.get_ident(), id(link.parent.target.f_code), link.key, self._identity)
            self._getters = []
        else:
            node, getters = graph.node(link), list[Getter]()
            while node.anchor is None and (edge := node.edges[0]).parent is not None and edge.getters:
                node, getters = edge.parent, [*edge.getters, *getters]
            self.start, self._getters = node.anchor, getters

    def _is_recognised(self, value: Any) -> bool:
        if id(type(value)) != self._kind or type(found := sighting(value)) is not Sighting:
            return False
        return not self._storages.isdisjoint(found.storages) or same_value(self._items, _plain_items(value))


def find_again(anchors: Iterable[Anchor]) -> None:
    """Look for those that are lost. One search serves them all."""
    if lost := [anchor for anchor in set(anchors) if anchor._searches_left and anchor.is_lost()]:
        graph = PathGraph(search := holders.searched({}))
        for anchor in lost:
            anchor._reattach(search, graph)


class AnchoredLookups(Lookups):
    """Each goes the whole way that the captured code went, since an object on it may be replaced by another."""

    def __init__(self, walk: ReadWalk) -> None:
        super().__init__(walk.snapshot)
        self._walk = walk
        self._anchors: dict[int, Anchor] = {}
        self._from_owner = Lookups(walk.snapshot)
        self._links: dict[Slot, Slot] = {}  # for a region's root, the slot that led to it
        holders_of: dict[int, Slot] = {}
        for slot in walk.snapshot.slots:
            if slot.kind is Kind.IDENTITY:
                holders_of.setdefault(id(slot.value), slot)
            elif slot.parent is None and (link := holders_of.get(id(slot.value))) and not isinstance(slot.value, type):
                self._links[slot] = link
        self._variables = {
            id(value): OnStack(threading.get_ident(), id(frame.f_code), name, id(value))
            for frame in frames.stack(sys._getframe())
            if holders.is_program(frame) and frame.f_code.co_name != "<module>"
            for name, value in frames.local_variables(frame).items()
        }

    def __missing__(self, slot: Slot) -> Variable:
        if slot in self._links:
            return self.setdefault(slot, self[self._links[slot]])
        if self._is_step(slot):
            return super().__missing__(slot)
        return self.setdefault(slot, _called(self._anchor(slot.value)))

    def from_owner(self, slot: Slot) -> tuple[Variable, Anchor]:
        """For when that way is gone: from the innermost object that holds the slot, or else from its own value."""
        owner = slot.parent if slot.parent is not None and self._is_step(slot) else slot
        while owner.parent is not None and _is_table(owner):
            owner = owner.parent
        anchor = self._anchor(owner.value)
        if owner is slot:
            return _called(anchor), anchor
        self._from_owner.setdefault(owner, _called(anchor))
        return self._from_owner[slot], anchor

    def _is_step(self, slot: Slot) -> bool:
        return slot.parent is not None and (slot.kind is Kind.VALUE or _is_table(slot) or self._walk.is_taken(slot))

    def _anchor(self, value: Any) -> Anchor:
        if id(value) not in self._anchors:
            self._anchors[id(value)] = Anchor(value, self._variables.get(id(value)))
        return self._anchors[id(value)]


def _is_table(slot: Slot) -> bool:
    return slot.key == "__dict__" or slot.key in MODULE_TABLES or slot.step == "namespace"


def _called(anchor: Anchor) -> Lookup:
    return Lookup(operator.call, (anchor.start if type(anchor.start) is weakref.ref else anchor,))
