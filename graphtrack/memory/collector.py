"""Holding off the garbage collector, for several threads at once."""

import contextlib
import gc
from collections.abc import Iterator

from graphtrack.compat.locks import after_fork, new_lock

_lock = new_lock()  # for `_holds`
_holds: list[bool] = []  # the first says whether the collector was on


def hold() -> None:
    with _lock:
        _holds.append(gc.isenabled())
        gc.disable()


def release() -> None:
    with _lock:
        if _holds and _holds.pop() and not _holds:
            gc.enable()


@after_fork
def _release_all() -> None:
    while _holds:
        release()


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For a capture, and for making slots by the thousand, which would set off full collections that free nothing."""
    hold()
    try:
        yield
    finally:
        release()


@contextlib.contextmanager
def collected() -> Iterator[None]:
    """Inside `uncollected`, for the user's code."""
    release()
    try:
        yield
    finally:
        hold()
