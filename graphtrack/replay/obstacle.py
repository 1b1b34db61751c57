"""Why a call cannot be graphed, and where in it that is."""

import copy
import inspect
import itertools
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

from graphtrack.errors import GraphtrackWarning
from graphtrack.liveness.records import Site
from graphtrack.liveness.text import format_site, printable
from graphtrack.observe import frames
from graphtrack.observe.bytecode import decode
from graphtrack.observe.sites import is_library, is_own, is_torch, site_at, site_of, user_site

# Remedies that many obstacles share.
MOVE_OUT = "Move it out of the captured function."
DRAW_OUTSIDE = "Draw outside and pass the value in, or use torch's."
ON_DEVICE = "Return the tensor and read it outside, or keep the logic on the device (`torch.where`)."

Stack = tuple[tuple[CodeType, int], ...]  # the code and the offset of each frame in a watched call, outermost first
_USES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST"}
_PLUMBING = re.compile(r"torch[/\\](_|overrides|(nn[/\\])?functional|nn[/\\]modules[/\\]module\.)")


def call_whole(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its frame marks where a watched call begins. So do those of the next two, for a part and for a split call."""
    return function(*args, **kwargs)


def call_part(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def call_split(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def stack_of(frame: FrameType | None) -> Stack:
    """Empty unless `frame` is inside a watched call."""
    found: list[tuple[CodeType, int]] = []
    while frame is not None and (code := frame.f_code) is not call_split.__code__:
        if code is call_whole.__code__ or code is call_part.__code__:
            return tuple(found[::-1])
        found.append((code, frame.f_lasti))
        frame = frame.f_back
    return ()


def stack_in(traceback: TracebackType | None) -> Stack:
    """Of an exception that has come out of a watched call."""
    found: list[tuple[CodeType, int]] | None = None
    while traceback is not None:
        if found is not None:
            found.append((traceback.tb_frame.f_code, traceback.tb_lasti))
        elif traceback.tb_frame.f_code in (call_whole.__code__, call_part.__code__):
            found = []
        traceback = traceback.tb_next
    return tuple(found or ())


def code_of(function: Any) -> dict[CodeType, Stack]:
    """What is known to run, of a function that has not been watched yet."""
    code = getattr(inspect.unwrap(function) if inspect.isroutine(function) else None, "__code__", None)
    return {code: ()} if isinstance(code, CodeType) else {}


def may_name(code: CodeType, name: str) -> bool:
    return name in (*code.co_names, *code.co_freevars, *(c for c in code.co_consts if type(c) is str))


def _uses_of(name: str, first_calls: dict[CodeType, Stack]) -> Iterator[Stack]:
    for code, stack in first_calls.items():
        is_argument = not stack and name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for found in decode(code) if is_argument or may_name(code, name) else ():
            is_use = found.op in _USES or (is_argument and found.op == "LOAD_FAST")
            if is_use and type(found.argument) is str and found.argument == name:
                yield *stack, (code, found.offset)


def _site(code: CodeType, offset: int) -> Site:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return site_at(code.co_filename, line or code.co_firstlineno, code.co_name)


class Obstacle(BaseException):
    """Stops a capture. Not an `Exception`, so that the user's `except Exception` lets it through.

    With `retry`, the failed capture taught us something, and another one may succeed. `path` is of the slot at fault.
    One that `is_general` has nothing to do with the function's statements, so splitting them cannot help.
    If it is noticed outside the call, `locate` looks for `names`, or else for those in `path` or quoted in `cause`.
    """

    def __init__(
        self, cause: str, remedy: str, *, site: Site | None = None, path: str = "", retry: bool = False,
        out_of_memory: bool = False, is_general: bool = False, is_mark: bool = False, stack: Stack = (),
        names: str = "",
    ) -> None:  # fmt: skip
        super().__init__(cause, remedy)
        self.cause, self.remedy, self.path = cause, remedy, path
        self.site, self.stack = site or user_site(), stack or stack_of(sys._getframe())
        self.retry, self.out_of_memory, self.is_general = retry, out_of_memory, is_general or out_of_memory
        self.is_mark = is_mark  # `graphtrack.eager`
        self._shown, self._caller = self.stack, None  # for messages alone
        is_placed = self.stack or self.is_general or (site is not None and site != user_site())
        self._sought = "" if is_placed else names or path or " ".join(cause.split("`")[1::2])
        if self.site is not None and not is_own(self.site.file):
            own = (frame for frame in frames.stack(sys._getframe()) if is_own(frame.f_code.co_filename))
            self._caller = next(map(site_of, own), None)

    def bare(self) -> "Obstacle":
        """A copy without the traceback, whose frames would keep the capture's tensors alive."""
        return copy.copy(self)

    def at(self, site: Site | None) -> "Obstacle":
        moved = self.bare()
        moved.site = site
        return moved

    def locate(self, first_calls: dict[CodeType, Stack]) -> None:
        """Point at a use of the innermost name that has one, in the code that has the most of the names."""
        names, self._sought = re.findall(r"[^\W\d]\w*", self._sought), ""

        def likeness(stack: Stack) -> tuple[int, bool]:
            return sum(may_name(stack[-1][0], name) for name in names), is_own(stack[-1][0].co_filename)

        for name in reversed(names):
            if stack := max(_uses_of(name, first_calls), key=likeness, default=()):
                sites = (_site(*place) for place in reversed(stack) if not is_library(place[0].co_filename))
                self._caller = self._caller or self.site
                self._shown, self.site = stack, next(sites, self.site)
                return

    def _places(self) -> list[Site]:
        """The user's own line, and then those of the libraries beneath it that are the cause."""
        if self.site is None:
            return []
        inward = self._shown[::-1]
        own = (_site(*place) for place in inward if is_own(place[0].co_filename))
        beneath = [*itertools.takewhile(lambda place: is_library(place[0].co_filename), inward)]
        in_torch = itertools.takewhile(lambda place: is_torch(place[0].co_filename), reversed(beneath))
        telling = [place for place in in_torch if not _PLUMBING.search(place[0].co_filename)]
        first = self.site if is_own(self.site.file) else next(own, self._caller)
        return [*dict.fromkeys(filter(None, (first, self.site, *(_site(*place) for place in telling[-1:]))))]

    def describe(self, lead: str) -> str:
        places = (
            f"  {'in' if depth else 'at'} {format_site(site)}   {site.text}".rstrip()
            for depth, site in enumerate(self._places())
        )
        return "\n".join(map(printable, [f"{lead}: {self.cause}.", *places, self.remedy]))

    def warn(self, message: str) -> None:
        if places := self._places():
            warnings.warn_explicit(message, GraphtrackWarning, places[0].file, places[0].line)
        else:
            warnings.warn(message, GraphtrackWarning, stacklevel=2)


class Obstacles(dict[Stack, Obstacle]):
    """Those that a warm-up has passed: the first at each place."""

    def add(self, obstacle: Obstacle) -> None:
        if obstacle.stack and len(self) < 1024:
            self.setdefault(obstacle.stack, obstacle)
