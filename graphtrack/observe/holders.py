"""Python paths to tensors, found by a breadth-first walk from the stack.

Walking forward is far quicker than asking the garbage collector for referrers, and sees what the collector cannot:
running frames' variables and autograd's saved tensors. Links hold their objects, so drop them soon.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import dispatcher, references
from graphtrack.liveness.records import Site
from graphtrack.observe import frames, sites

_MOST_OBJECTS = 200_000
_MOST_DETOURS = 8
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size})
# They start programs, reach a great many objects, and hold none of the program's tensors.
_LAUNCHERS = frozenset({"_pytest", "pluggy", "xdist", "execnet", "click", "importlib"})
_BOOKKEEPERS = tuple(f"graphtrack.{name}" for name in ("observe", "checker", "liveness", "compat", "cli.run_command"))
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.TracebackType: ("tb_frame", "tb_next"),
    types.GeneratorType: ("gi_frame",),
    types.CoroutineType: ("cr_frame",),
    types.AsyncGeneratorType: ("ag_frame",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    BaseException: ("__traceback__", "__cause__", "__context__", "args"),
    np.ndarray: ("base",),
}
_UNORDERED = (set, frozenset, types.MappingProxyType, type(functools.cache(len)))


class Via(enum.Enum):
    """How an object is reached from its parent, given a key."""

    LOCAL = enum.auto()
    GLOBAL = enum.auto()
    ATTRIBUTE = enum.auto()  # in the parent's `__dict__`
    FIELD = enum.auto()  # by `getattr`, which runs no Python code for it
    KEY = enum.auto()
    INDEX = enum.auto()
    CELL = enum.auto()
    OTHER = enum.auto()  # the key is only a label


class ObjectKey:
    """A dict's key that is an object, known by its `id` for as long as it lives, so that it is not kept alive."""

    __slots__ = ("_identity", "_kind", "_witness")

    def __init__(self, key: Any) -> None:
        """Raises `TypeError` or `RuntimeError` if nothing can tell of the key's death."""
        self._identity, self._kind = id(key), type(key).__name__
        # A weak reference to a tensor breaks `swap_tensors`.
        self._witness = weakref.ref(key.untyped_storage() if issubclass(type(key), Tensor) else key)

    def __repr__(self) -> str:
        return f"<{self._kind}>"

    @staticmethod
    def index(entries: dict[Any, Any], _: None) -> dict[int, Any]:
        return dict(zip(map(id, dict.keys(entries)), dict.values(entries), strict=True))

    @staticmethod
    def look_up(index: dict[int, Any], key: "ObjectKey") -> Any:
        return None if key._witness() is None else index.get(key._identity)


@dataclass(slots=True, eq=False)
class Link:
    """The last step of a path. A path starts at a frame or at a dict of globals, which has no parent."""

    parent: "Link | None"
    via: Via
    key: Any
    target: Any

    def label(self) -> str:
        """This step's part of the path."""
        parent, key = self.parent, self.key
        if parent is None or self.via is Via.OTHER:
            return str(key)
        if self.via in (Via.LOCAL, Via.GLOBAL):
            return str(key) if parent.parent is None else f".f_locals[{key!r}]"
        if self.via is Via.CELL:
            return f".<closure {key}>"
        if parent.is_module_table():
            return f"[{key}]" if str(key).isdigit() else f".{key}"
        fields = getattr(type(parent.target), "_fields", None) if self.via is Via.INDEX else None
        if type(fields) is tuple and key < len(fields):  # a named tuple
            return f".{fields[key]}"
        if self.via in (Via.KEY, Via.INDEX):
            return f"[{key!r}]"
        return "" if self.is_module_table() else f".{key}"

    def is_module_table(self) -> bool:
        in_module = self.parent is not None and issubclass(type(self.parent.target), torch.nn.Module)
        return in_module and self.via is Via.ATTRIBUTE and self.key in references.MODULE_TABLES

    def chain(self) -> list["Link"]:
        links = [self]
        while (parent := links[-1].parent) is not None:
            links.append(parent)
        return links[::-1]

    def path(self) -> str:
        return "".join(link.label() for link in self.chain())

    def site(self) -> Site | None:
        """The line of the frame where the path starts."""
        root = self.chain()[0].target
        return sites.site_of(root) if isinstance(root, types.FrameType) else None


Children = Iterable[tuple[Via, Any, Any]]


def _is_irrelevant(module: Any) -> bool:
    return isinstance(module, str) and (module.partition(".")[0] in _LAUNCHERS or module.startswith(_BOOKKEEPERS))


def is_program(frame: types.FrameType) -> bool:
    return not sites.is_library(frame.f_code.co_filename) and not _is_irrelevant(frame.f_globals.get("__name__"))


def _is_own(scope: dict[str, Any]) -> bool:
    """Whether a module is the user's own. Installed packages lead to each other, and a walk would take seconds."""
    file = scope.get("__file__")
    if not isinstance(file, str):
        return "__builtins__" in scope or scope.get("__spec__") is None
    return not sites.is_library(file) and not sites.is_installed(file)


def _is_plain(key: Any) -> bool:
    return type(key) in _ATOMS or isinstance(key, enum.Enum) or (type(key) is tuple and all(map(_is_plain, key)))


def _entries(value: dict[Any, Any]) -> Children:
    for key, item in list(dict.items(value)):
        if not _is_plain(key):
            try:
                entry = Via.KEY, ObjectKey(key), item
            except (TypeError, RuntimeError):
                entry = Via.OTHER, f"[<{type(key).__name__}>]", item  # type: ignore[assignment]
            yield entry
            yield Via.OTHER, ".<key>", key
        elif type(item) not in _ATOMS:
            yield Via.KEY, key, item


def _items(base: Any, value: Any) -> Children:
    items = list(base.__iter__(value))
    return () if _ATOMS.issuperset(map(type, items)) else ((Via.INDEX, *pair) for pair in enumerate(items))


def _attributes(value: Any) -> Children:
    base: Any = threading.local if issubclass(type(value), threading.local) else object
    scope = base.__getattribute__(value, "__dict__")
    return [(Via.ATTRIBUTE, name, item) for name, item in list(scope.items()) if type(item) not in _ATOMS]


def _fields(names: tuple[str, ...], value: Any) -> Children:
    for name in names:
        with contextlib.suppress(AttributeError):  # an empty slot
            yield Via.FIELD, name, object.__getattribute__(value, name)


def _function(function: types.FunctionType) -> Children:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield Via.CELL, name, cell.cell_contents
    yield from _fields(("__defaults__", "__kwdefaults__"), function)


def _module(module: types.ModuleType) -> Children:
    return _attributes(module) if _is_own(object.__getattribute__(module, "__dict__")) else ()


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__) if isinstance(kind.__module__, str) else None
    return module is None or _is_own(object.__getattribute__(module, "__dict__"))


def _class(kind: type) -> Children:
    if _is_own_class(kind):
        yield from ((Via.ATTRIBUTE, name, item) for name, item in list(vars(kind).items()))
        yield Via.FIELD, "__bases__", kind.__bases__


def _frame(frame: types.FrameType) -> Children:
    is_script = frame.f_code.co_name == "<module>" and frame.f_locals is frame.f_globals
    if is_script or _is_irrelevant(frame.f_globals.get("__name__")):
        return ()
    return [(Via.LOCAL, name, item) for name, item in frames.local_variables(frame).items()]


def _tensor(tensor: Tensor) -> Children:
    yield Via.OTHER, "._base", references.base_of(tensor)
    if tensor.is_leaf or tensor.retains_grad:
        yield Via.FIELD, "grad", tensor.grad
    yield Via.OTHER, ".grad_fn", tensor.grad_fn


_READERS: list[tuple[Any, Callable[[Any], Children]]] = [
    (dict, _entries),
    *((base, functools.partial(_items, base)) for base in (list, tuple, collections.deque)),
    *((base, functools.partial(_fields, names)) for base, names in _FIELDS.items()),
    (types.FunctionType, _function),
    (types.FrameType, _frame),
    (Tensor, _tensor),
    (contextvars.ContextVar, lambda variable: [(Via.OTHER, ".get()", variable.get(None))]),
    (_UNORDERED, lambda value: [(Via.OTHER, ".<item>", item) for item in gc.get_referents(value)]),
]


def _readers(kind: type) -> list[Callable[[Any], Children]]:
    """The ways to list what an instance of `kind` holds. None of them runs the user's code."""
    if issubclass(kind, types.ModuleType):
        return [_module]
    if issubclass(kind, type):
        return [_class]
    if issubclass(kind, logging.Logger | UntypedStorage) or _is_irrelevant(kind.__module__):
        return []
    readers = [reader for base, reader in _READERS if issubclass(kind, base)]
    if kind.__dictoffset__ or issubclass(kind, threading.local):
        readers.insert(0, _attributes)
    slotted = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    if slots := tuple(name for items in slotted for name, item in items if type(item) is types.MemberDescriptorType):
        readers.append(functools.partial(_fields, slots))
    if references.is_node(kind):
        readers.append(lambda node: [(Via.OTHER, *pair) for pair in references.held_by_node(node)])
    if _is_own_class(kind):
        readers.append(lambda value: [(Via.FIELD, "__class__", kind)])
    return readers


class Walk:
    """One search. Each object is entered once, by a shortest path; every link to a tensor or storage is kept."""

    def __init__(self) -> None:
        self.found: list[Link] = []
        self.entered: dict[int, Link] = {}
        self.detours: dict[int, list[Link]] = {}  # some of the other links to an object
        self._queue: collections.deque[Link] = collections.deque()
        self._readers: dict[type, list[Callable[[Any], Children]]] = {}

    def add_stack(self, innermost: types.FrameType | None) -> None:
        # Outermost first: those frames last longest, and say `model` where the inner ones say `self`.
        program = list(filter(is_program, frames.stack(innermost)))[::-1]
        for frame in program:
            self._visit(Link(None, Via.OTHER, "", frame))
        for frame in program:
            self.add_globals(frame.f_globals, "")

    def add_other_threads(self) -> None:
        innermost = sys._current_frames()
        # A frame that refers to itself outlives its call, and keeps its callers' variables until a collection.
        del innermost[threading.get_ident()]
        for frame in innermost.values():
            self.add_stack(frame)

    def add_globals(self, scope: dict[str, Any], prefix: str) -> None:
        if id(scope) not in self.entered:
            root = self.entered[id(scope)] = Link(None, Via.OTHER, prefix, scope)
            for name, value in list(scope.items()):
                if type(value) not in _ATOMS and not str(name).startswith("__"):
                    self._visit(Link(root, Via.GLOBAL, name, value))

    def add_roots(self, roots: Mapping[str, object]) -> None:
        for name, value in roots.items():
            self._visit(Link(None, Via.OTHER, name, value))

    def run(self) -> list[Link]:
        """Walk from the roots added so far, and return all that has been found."""
        with dispatcher.without_modes(), dispatcher.without_torch_function():
            while self._queue and len(self.entered) < _MOST_OBJECTS:
                self._enter(self._queue.popleft())
        return self.found

    def _visit(self, link: Link) -> None:
        if issubclass(type(link.target), (Tensor, UntypedStorage)):
            self.found.append(link)
        if self.entered.setdefault(id(link.target), link) is link:
            self._queue.append(link)
        elif len(detours := self.detours.setdefault(id(link.target), [])) < _MOST_DETOURS:
            detours.append(link)

    def _enter(self, link: Link) -> None:
        value, kind = link.target, type(link.target)
        if (readers := self._readers.get(kind)) is None:
            readers = self._readers[kind] = _readers(kind)
        for reader in readers:
            # A half-built object, or one that another thread is changing, only ends this path.
            with contextlib.suppress(Exception):
                for via, key, child in reader(value):
                    if type(child) not in _ATOMS:
                        self._visit(Link(link, via, key, child))
        if kind is types.FunctionType and _is_own(value.__globals__):
            self.add_globals(value.__globals__, f"{value.__globals__.get('__name__', '<module>')}.")


def search(roots: Mapping[str, object]) -> list[Link]:
    """Every link to a tensor or a storage from `roots`, from any thread's stack, or from a pending exception."""
    walk = Walk()
    walk.add_stack(sys._getframe().f_back)
    walk.add_roots(roots)
    walk.run()
    walk.add_other_threads()
    walk.add_globals(getattr(sys.modules.get("__main__"), "__dict__", {}), "")
    walk.run()
    walk.add_roots({"sys.exception()": sys.exception(), "sys.last_value": getattr(sys, "last_value", None)})
    return walk.run()
