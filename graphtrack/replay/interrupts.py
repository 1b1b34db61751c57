"""Ctrl-C waits while graphtrack has hooks installed, or has its stand-ins in the program's objects.

A `KeyboardInterrupt` can strike between any two lines, a `finally` block's among them. A second Ctrl-C does not wait.
"""

# `signal` wraps these in Python, whose names a warm-up would take for the call's own.
import _signal  # type: ignore[import-not-found]
import sys
import threading
from types import FrameType
from typing import Any

from graphtrack.compat.dispatcher import never_compiled

_get: Any = _signal.getsignal
_set: Any = _signal.signal


class Held:
    """While entered on the main thread, which alone gets signals, it is the handler of SIGINT."""

    def __init__(self) -> None:
        self._is_main = threading.current_thread() is threading.main_thread()
        self._handler: Any = None
        self._is_holding = self._is_pending = False

    @never_compiled
    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._is_holding and not self._is_pending:
            self._is_pending = True
        else:
            self._deliver(frame)
            self._handler(number, frame)

    def __enter__(self) -> None:
        if self._is_main and callable(handler := _get(_signal.SIGINT)):
            self._handler, self._is_holding = self._handler if handler is self else handler, True
            _set(_signal.SIGINT, self)

    def __exit__(self, *error: object) -> None:
        if _get(_signal.SIGINT) is self:
            _set(_signal.SIGINT, self._handler)
        self._is_holding = False  # the user's code may have kept it, as the previous handler
        self._deliver(sys._getframe())

    def _deliver(self, frame: FrameType | None) -> None:
        if self._is_pending:
            self._is_pending = False
            self._handler(_signal.SIGINT, frame)


class Allowed:
    """Lifts the hold for a real call of the user's function. Make it before the profile hook is set."""

    def __init__(self) -> None:
        held = _get(_signal.SIGINT)
        self._held = held if type(held) is Held and threading.current_thread() is threading.main_thread() else None

    def __enter__(self) -> None:
        if self._held is not None:
            self._held.__exit__()

    def __exit__(self, *error: object) -> None:
        if self._held is not None:
            self._held.__enter__()
