"""Signals wait while graphtrack has hooks installed, or has its stand-ins in the program's objects.

A handler that raises can strike between any two lines, a `finally` block's among them. A second Ctrl-C does not wait.
"""

# `signal` wraps these in Python, whose names a warm-up would take for the call's own.
import _signal  # type: ignore[import-not-found]
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from graphtrack.compat.dispatcher import never_compiled

_get: Any = _signal.getsignal
_set: Any = _signal.signal
_NUMBERS = tuple(_signal.valid_signals())


class Postponed:
    """While entered on the main thread, which alone gets signals, it stands in for each handler written in Python."""

    def __init__(self) -> None:
        self._is_main = threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}
        self._pending: list[int] = []
        self._is_holding = False

    @never_compiled
    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_urgent = number == _signal.SIGINT and number in self._pending
        self._pending.append(number)
        if is_urgent or not self._is_holding:
            self._deliver(frame)

    def __enter__(self) -> None:
        if not self._is_main:
            return
        self._is_holding = True
        try:
            for number, handler in zip(_NUMBERS, map(_get, _NUMBERS), strict=True):
                if handler is not self and callable(handler):
                    self._handlers[number] = handler
                    _set(number, self)
        except BaseException:  # from a handler that it had not come to
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            for number, handler in self._handlers.items():
                if _get(number) is self:
                    _set(number, handler)
        finally:
            self._is_holding = False  # the user's code may have kept it, as the previous handler
            self._deliver(sys._getframe())

    def _deliver(self, frame: FrameType | None) -> None:
        while self._pending:
            number = self._pending.pop(0)
            try:
                self._handlers[number](number, frame)
            except BaseException:
                self._deliver(frame)
                raise


def handler_codes() -> set[CodeType]:
    """Of the program's handlers."""
    given = [*map(_get, _NUMBERS)]
    handlers = [h._handlers.get(n) if type(h) is Postponed else h for n, h in zip(_NUMBERS, given, strict=True)]
    return {code for h in handlers if callable(h) and type(code := getattr(h, "__code__", None)) is CodeType}


def has_interrupted(frame: FrameType) -> bool:
    """Whether a handler's new frame is a signal's, which passes it a frame."""
    given = (item for value in frame.f_locals.values() for item in (value if type(value) is tuple else (value,)))
    return any(type(item) is FrameType for item in given)


class Allowed:
    """Lifts the hold for a real call of the user's function. Make it before the profile hook is set."""

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._held = next((held for held in map(_get, _NUMBERS) if type(held) is Postponed), None) if is_main else None

    def __enter__(self) -> None:
        if self._held is not None:
            self._held.__exit__()

    def __exit__(self, *error: object) -> None:
        if self._held is not None:
            self._held.__enter__()
