"""Why a call cannot be graphed, and where in it that is."""

import copy
import sys
import warnings
from collections.abc import Callable
from types import CodeType, FrameType, TracebackType
from typing import Any

from graphtrack.errors import GraphtrackWarning
from graphtrack.liveness.records import Site
from graphtrack.liveness.text import format_site, printable
from graphtrack.observe.sites import user_site

# Remedies that many obstacles share.
MOVE_OUT = "Move it out of the captured function."
DRAW_OUTSIDE = "Draw outside and pass the value in, or use torch's."
ON_DEVICE = "Return the tensor and read it outside, or keep the logic on the device (`torch.where`)."

Stack = tuple[tuple[CodeType, int], ...]  # the code and the offset of each frame in a watched call, outermost first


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


class Obstacle(BaseException):
    """Stops a capture. Not an `Exception`, so that the user's `except Exception` lets it through.

    With `retry`, the failed capture taught us something, and another one may succeed. `path` is of the slot at fault.
    One that `is_general` has nothing to do with the function's statements, so splitting them cannot help.
    """

    def __init__(
        self, cause: str, remedy: str, *, site: Site | None = None, path: str = "", retry: bool = False,
        out_of_memory: bool = False, is_general: bool = False, is_mark: bool = False, stack: Stack = (),
    ) -> None:  # fmt: skip
        super().__init__(cause, remedy)
        self.cause, self.remedy, self.path = cause, remedy, path
        self.site, self.stack = site or user_site(), stack or stack_of(sys._getframe())
        self.retry, self.out_of_memory, self.is_general = retry, out_of_memory, is_general or out_of_memory
        self.is_mark = is_mark  # `graphtrack.eager`

    def bare(self) -> "Obstacle":
        """A copy without the traceback, whose frames would keep the capture's tensors alive."""
        return copy.copy(self)

    def at(self, site: Site | None) -> "Obstacle":
        moved = self.bare()
        moved.site = site
        return moved

    def describe(self, lead: str) -> str:
        lines = [f"{lead}: {self.cause}."]
        if self.site is not None:
            lines.append(f"  at {format_site(self.site)}   {self.site.text}".rstrip())
        return "\n".join(map(printable, [*lines, self.remedy]))

    def warn(self, message: str) -> None:
        if self.site is None:
            warnings.warn(message, GraphtrackWarning, stacklevel=2)
        else:
            warnings.warn_explicit(message, GraphtrackWarning, self.site.file, self.site.line)


class Obstacles(dict[Stack, Obstacle]):
    """Those that a warm-up has passed: the first at each place."""

    def add(self, obstacle: Obstacle) -> None:
        if obstacle.stack and len(self) < 1024:
            self.setdefault(obstacle.stack, obstacle)
