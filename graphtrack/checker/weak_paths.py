"""The paths that led to tensors at one moment, in a form that keeps nothing alive.

Dicts, lists and frames cannot be held weakly. So an object on a path is known only by its `id`, and is found again
from the nearest *anchor*: a weak reference, a module's globals, or a variable of a frame that is still running.
"""

import collections
import contextlib
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module

from graphtrack.compat import dispatcher, references
from graphtrack.memory.layout import byte_range
from graphtrack.observe import frames
from graphtrack.observe.children import SEQUENCES, ObjectKey, Via
from graphtrack.observe.holders import HolderSearch, Link
from graphtrack.observe.merge import held_storage
from graphtrack.observe.recorder import serial

Part = TypeVar("Part")
Getter = tuple[Callable[[Any, Any], Any], Any]  # a function that takes a parent and a key, and that key


@dataclass(frozen=True, slots=True)
class OnStack:
    """An anchor: a variable of a running function, or with no `name` its globals, if it is still the same object."""

    thread: int
    code: int
    name: str | None
    identity: int

    def __call__(self) -> Any:
        here = self.thread == threading.get_ident()
        frame = sys._getframe().f_back if here else sys._current_frames().get(self.thread)
        while frame is not None:
            if self.name is None:
                if id(frame.f_globals) == self.identity:
                    return frame.f_globals
            elif id(frame.f_code) == self.code:
                value = frames.local_variables(frame).get(self.name)
                if id(value) == self.identity:
                    return value
            frame = frame.f_back
        return None


@dataclass(slots=True, eq=False)
class Node:
    """An object on a path. Its first edge is on a shortest one."""

    identity: int
    kind: int  # the `id` of its type
    anchor: Callable[[], Any] | None
    edges: list["Edge"] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Edge:
    parent: Node | None
    via: Via
    key: Any
    label: str
    getters: tuple[Getter, ...]  # none if the step cannot be taken again
    fixed: bool  # into a tuple
    in_module: bool  # to a module's parameter, buffer, submodule or attribute, which can turn into one another


@dataclass(frozen=True, slots=True)
class PathEnd:
    """The last edge of a path, and the bytes that its tensor covered."""

    edge: Edge
    start: int
    end: int
    layout: tuple[torch.dtype, Sequence[int]]


def _is_plain_attribute(kind: type, name: Any) -> bool:
    """Whether `getattr` goes straight to the instance's `__dict__`."""
    own_lookup = kind.__getattribute__ is not object.__getattribute__ and kind is not SimpleNamespace  # type: ignore[comparison-overlap]
    return type(name) is str and not own_lookup and not any(name in vars(base) for base in kind.__mro__)


def _getters(link: Link, parent: Any) -> tuple[Getter, ...]:
    kind = type(parent)
    if link.via is Via.FIELD or (link.via is Via.ATTRIBUTE and _is_plain_attribute(kind, link.key)):
        return ((getattr, link.key),)
    if link.via is Via.ATTRIBUTE:
        return (getattr, "__dict__"), (operator.getitem, link.key)
    if type(link.key) is ObjectKey:
        return (ObjectKey.index, None), (ObjectKey.look_up, link.key)
    if link.via in (Via.KEY, Via.GLOBAL, Via.INDEX) and kind in (dict, list, tuple, collections.OrderedDict):
        return ((operator.getitem, link.key),)
    if link.via is Via.KEY:
        return ((dict.get, link.key),)  # not `[]`, which would add to a defaultdict
    if link.via is Via.INDEX:
        base: Any = next(base for base in SEQUENCES if issubclass(kind, base))
        return ((base.__getitem__, link.key),)
    if link.via is Via.CELL:
        index = parent.__code__.co_freevars.index(link.key)
        return (getattr, "__closure__"), (operator.getitem, index), (getattr, "cell_contents")
    return ()


def _anchor(links: list[Link]) -> Callable[[], Any] | None:
    target = links[0].target
    if issubclass(type(target), (Tensor, FrameType)):  # a weak reference to a tensor breaks `swap_tensors`
        return None
    with contextlib.suppress(TypeError):
        return references.weak(target)
    if links[0].parent is None and type(target) is dict:
        module = sys.modules.get(target.get("__name__", ""))
        if type(module) is ModuleType and vars(module) is target:
            reference = weakref.ref(module)
            return lambda: getattr(reference(), "__dict__", None)
        return OnStack(threading.get_ident(), 0, None, id(target))
    for link in links:
        if link.via is Via.LOCAL and link.parent is not None and link.parent.parent is None:
            return OnStack(threading.get_ident(), id(link.parent.target.f_code), link.key, id(target))
    return None


class PathGraph:
    """Turns a search's links into nodes and edges."""

    def __init__(self, search: HolderSearch) -> None:
        self._search = search
        self._nodes: dict[int, Node] = {}
        self._unfinished: list[tuple[Node, list[Link]]] = []

    def edge(self, link: Link) -> Edge:
        """The edge for `link`, with everything that leads to it."""
        return self._finish(self._edge(link))

    def node(self, link: Link) -> Node:
        """The node for the target of `link`, likewise."""
        return self._finish(self._node(link))

    def _finish(self, part: Part) -> Part:
        while self._unfinished:
            node, links = self._unfinished.pop()
            node.edges.extend(map(self._edge, links))
        return part

    def _node(self, link: Link) -> Node:
        identity = id(link.target)
        if identity not in self._nodes:
            links = [link, *self._search.detours.get(identity, ())]
            self._nodes[identity] = Node(identity, id(type(link.target)), _anchor(links))
            self._unfinished.append((self._nodes[identity], links))
        return self._nodes[identity]

    def _edge(self, link: Link) -> Edge:
        if link.parent is None:
            return Edge(None, link.via, link.key, link.label(), (), False, False)
        parent, node = link.parent.target, self._node(link.parent)
        in_module = link.parent.is_module_table() or issubclass(type(parent), Module)
        fixed = link.via is Via.INDEX and issubclass(type(parent), tuple)
        return Edge(node, link.via, link.key, link.label(), _getters(link, parent), fixed, in_module)


def _extent(target: Tensor | UntypedStorage) -> tuple[int, int, tuple[torch.dtype, Sequence[int]]]:
    if isinstance(target, Tensor):
        return *byte_range(target), (target.dtype, target.shape)
    return 0, 0, (torch.uint8, (0,))


class WeakPaths:
    """The paths that led to each storage."""

    def __init__(self, innermost: FrameType) -> None:
        self.ends: dict[int, list[PathEnd]] = {}
        self._storages: dict[int, weakref.ref[UntypedStorage]] = {}
        self._entered: set[int] = set()
        search = HolderSearch()
        search.add_stack(innermost)
        self._add(search)

    def add_scopes(self, scopes: dict[int, dict[str, Any]]) -> None:
        """Add the globals that the stack did not lead to, such as those of an installed package."""
        search = HolderSearch()
        for identity in scopes.keys() - self._entered:
            search.add_globals(scopes[identity], f"{scopes[identity].get('__name__', '<module>')}.")
        self._add(search)

    def storages(self) -> Iterator[UntypedStorage | None]:
        return map(operator.call, self._storages.values())

    def _add(self, search: HolderSearch) -> None:
        graph = PathGraph(search)
        with dispatcher.without_torch_function():
            for link in search.run():
                if (storage := held_storage(link)) is not None:
                    end = PathEnd(graph.edge(link), *_extent(link.target))
                    self.ends.setdefault(serial(storage), []).append(end)
                    self._storages[serial(storage)] = weakref.ref(storage)
        self._entered.update(search.entered)
