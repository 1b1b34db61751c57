"""Python paths to tensors, found by a breadth-first walk from the stack.

Walking forward is far quicker than asking the garbage collector for referrers, and sees what the collector cannot:
running frames' variables and autograd's saved tensors. Links hold their objects, so drop them soon.
"""

import collections
import contextlib
import logging
import sys
import threading
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import dispatcher, references
from graphtrack.liveness.records import Site
from graphtrack.observe import children, frames, sites
from graphtrack.observe.children import ATOMS, Children, Via, attribute

_MOST_OBJECTS = 200_000
_MOST_DETOURS = 8
# They start programs, reach a great many objects, and hold none of the program's tensors.
_LAUNCHERS = frozenset({"_pytest", "pluggy", "xdist", "execnet", "click", "importlib"})
# What they hold is our records, not the program's state.
_BOOKKEEPERS = tuple(f"graphtrack.{name}" for name in ("observe", "checker", "liveness", "compat", "cli.run_command"))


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


def _module(module: types.ModuleType) -> Children:
    return children.attributes(module) if _is_own(attribute(module, "__dict__")) else ()


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__) if isinstance(kind.__module__, str) else None
    return module is None or _is_own(attribute(module, "__dict__"))


def _class(kind: type) -> Children:
    if _is_own_class(kind):
        yield from ((Via.ATTRIBUTE, name, item) for name, item in list(vars(kind).items()))
        yield Via.FIELD, "__bases__", kind.__bases__


def _frame(frame: types.FrameType) -> Children:
    is_script = frame.f_code.co_name == "<module>" and frame.f_locals is frame.f_globals
    if is_script or _is_irrelevant(frame.f_globals.get("__name__")):
        return ()
    return [(Via.LOCAL, name, item) for name, item in frames.local_variables(frame).items()]


def _listers(kind: type) -> list[children.Lister]:
    """The ways into an instance of `kind` that may lead to the program's tensors."""
    if issubclass(kind, types.ModuleType):
        return [_module]
    if issubclass(kind, type):
        return [_class]
    if issubclass(kind, logging.Logger | UntypedStorage) or _is_irrelevant(kind.__module__):
        return []
    listers: list[children.Lister] = [_frame] if kind is types.FrameType else children.listers(kind)
    return [*listers, lambda value: [(Via.FIELD, "__class__", kind)]] if _is_own_class(kind) else listers


class HolderSearch:
    """One search. Each object is entered once, by a shortest path; every link to a tensor or storage is kept."""

    def __init__(self) -> None:
        self.found: list[Link] = []
        self.entered: dict[int, Link] = {}
        self.detours: dict[int, list[Link]] = {}  # some of the other links to an object
        self._queue: collections.deque[Link] = collections.deque()
        self._listers: dict[type, list[children.Lister]] = {}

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
                if type(value) not in ATOMS and not str(name).startswith("__"):
                    self._visit(Link(root, Via.GLOBAL, name, value))

    def add_roots(self, roots: Mapping[str, object]) -> None:
        for name, value in roots.items():
            self._visit(Link(None, Via.OTHER, name, value))

    def run(self) -> list[Link]:
        """HolderSearch from the roots added so far, and return all that has been found."""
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
        if (listers := self._listers.get(kind)) is None:
            listers = self._listers[kind] = _listers(kind)
        for lister in listers:
            # A half-built object, or one that another thread is changing, only ends this path.
            with contextlib.suppress(Exception):
                for via, key, child in lister(value):
                    if type(child) not in ATOMS:
                        self._visit(Link(link, via, key, child))
        if kind is types.FunctionType and _is_own(value.__globals__):
            self.add_globals(value.__globals__, f"{value.__globals__.get('__name__', '<module>')}.")


def search(roots: Mapping[str, object]) -> list[Link]:
    """Every link to a tensor or a storage from `roots`, from any thread's stack, or from a pending exception."""
    return searched(roots).found


def searched(roots: Mapping[str, object]) -> HolderSearch:
    """The search behind `search`, which also has the links to other objects."""
    holders = HolderSearch()
    holders.add_stack(sys._getframe().f_back)
    holders.add_roots(roots)
    holders.run()
    holders.add_other_threads()
    holders.add_globals(getattr(sys.modules.get("__main__"), "__dict__", {}), "")
    holders.run()
    holders.add_roots({"sys.exception()": sys.exception(), "sys.last_value": getattr(sys, "last_value", None)})
    holders.run()
    return holders
