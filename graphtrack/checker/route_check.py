"""Whether many routes still lead to their old addresses. This runs at every replay."""

import collections
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from graphtrack.checker.routes import Hop, Route
from graphtrack.compat import container_layout, dispatcher, object_layout
from graphtrack.compat.address_check import AddressCheck
from graphtrack.compat.address_space import Stages, Witness, is_unchanged, items_of, witness
from graphtrack.compat.container_layout import Held
from graphtrack.compat.dict_tables import DictUse
from graphtrack.observe.children import ObjectKey, Via, attribute
from graphtrack.observe.source import Lookup, Source

_FEWEST_FOR_WORDS = 32
_NO_PLAIN_DICT = type, threading.local, Tensor, dict, list, tuple


def _lookup(hops: Sequence[Hop]) -> Lookup:
    value = Lookup(operator.call, (hops[0].parent.anchor,))
    for getter, key in (getter for hop in hops for getter in hop.edge.getters):
        value = Lookup(getter, (value, sys.intern(key) if type(key) is str else key))  # one constant for each text
    return value


def _following(routes: list[Route]) -> Callable[[], bool]:
    """Straight-line code, in which routes share their common hops. A `map` over each level takes twice as long."""
    source = Source("check_routes", miss=False)
    check = source.constant(AddressCheck([route.start for route in routes]))
    source.body.append(f"return {check}(({source.values(_lookup(route.hops) for route in routes)}))")
    return source.build()


def _head(route: Route) -> tuple[Hop, ...]:
    """The hops that are always followed: those that words cannot show, and the first, whose object tends to change."""
    vias = Via.ATTRIBUTE, Via.KEY, Via.GLOBAL, Via.INDEX
    shown = [hop.edge.via in vias and type(hop.edge.key) is not ObjectKey for hop in route.hops]
    return tuple(route.hops[: max((at for at, is_shown in enumerate(shown) if not is_shown), default=0) + 1])


def _is_deep(route: Route) -> bool:
    return len(_head(route)) < len(route.hops)


class _DeepRoutes:
    """Compares the words of memory that the hops below the heads depend on, and follows them only if those differ."""

    def __init__(self, routes: list[Route]) -> None:
        self._routes, self._follow = routes, _following(routes)
        source, self._distinct = Source("route_heads", miss=()), list(dict.fromkeys(map(_head, routes)))
        source.body.append(f"return ({source.values(map(_lookup, self._distinct))})")
        self._heads = source.build()
        self._watched: tuple[bytes, Witness, Held] | None = None
        self._countdown = self._backoff = 4

    def __call__(self) -> bool:
        if (watched := self._watched) is not None:
            heads = self._heads()  # while they are held, their words are safe to read
            if items_of(heads) == watched[0] and is_unchanged(watched[1]):
                return True
            self._watched = None
        if not self._follow():
            return False
        self._countdown -= 1
        if not self._countdown:
            self._countdown = self._backoff = 8 * self._backoff
            with dispatcher.without_modes(), dispatcher.without_torch_function():
                watched = self._watch()
            self._watched = watched if self._follow() else None  # another thread may have changed them meanwhile
        return True

    def _watch(self) -> tuple[bytes, Witness, Held] | None:
        containers, tensors, heads, held = container_layout.LAYOUT, object_layout.layout(), self._heads(), Held()
        if containers is None or tensors is None:
            return None
        starts, keys = dict(zip(self._distinct, heads, strict=True)), collections.defaultdict[int, set[Any]](set)
        parted = ((head := _head(route), route.hops[len(head) :]) for route in self._routes)
        paths = [list(_objects_on(starts[head], rest, keys)) for head, rest in parted]
        words: dict[int, Stages | None] = {}
        stages: dict[int, set[int]] = collections.defaultdict(set)
        for *above, tensor in paths:
            if not issubclass(type(tensor), Tensor):
                return None
            for each in (each for each in above if id(each) not in words):
                used = frozenset(keys[id(each)])
                words[id(each)] = containers.words(each, held, DictUse(used, used))
            parts = [*(words[id(each)] for each in above), tensors.address_words(tensor)]
            if None in parts:
                return None
            for level, addresses in enumerate(stage for part in parts for stage in part or ()):
                stages[level].update(addresses)
        stages[0].update(held.words())
        return items_of(heads), witness(sorted(stages[level]) for level in sorted(stages)), held


def _objects_on(value: Any, hops: list[Hop], keys: dict[int, set[Any]]) -> Iterator[Any]:
    """From `value` to the end of `hops`, with instances' dicts. It ends in None where words would not show a change."""
    for edge in (hop.edge for hop in hops):
        if edge.via is Via.ATTRIBUTE:
            yield value
            value = None if issubclass(type(value), _NO_PLAIN_DICT) else attribute(value, "__dict__")
        base: Any = next((base for base in (dict, list, tuple) if issubclass(type(value), base)), None)
        if base is None:
            yield None
            return
        yield value
        keys[id(value)].add(edge.key)
        value = dict.get(value, edge.key) if base is dict else base.__getitem__(value, edge.key)
    yield value


def compile_check(routes: list[Route]) -> Callable[[], bool]:
    """A function that tells whether each route leads to its old address, and may raise if one is broken."""
    if len(deep := list(filter(_is_deep, routes))) < _FEWEST_FOR_WORDS:
        return _following(routes)
    check_deep, check_others = _DeepRoutes(deep), _following([route for route in routes if not _is_deep(route)])
    return lambda: check_deep() and check_others()
