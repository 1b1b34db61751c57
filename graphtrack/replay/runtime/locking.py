"""Waiting for a lock, but not for ever: the thread that holds it may be running code that waits for this one.

Take a lock inside the `try` whose `finally` gives it back, so that a Ctrl-C cannot come between the two.
docs/design.md says what each lock protects, and in which order they are taken.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from graphtrack.compat.locks import after_fork, new_lock
from graphtrack.errors import GraphtrackError

PATIENCE_SECONDS = 1.0
LONG_PATIENCE_SECONDS = 60.0  # for work that has no eager way


class Stalled(GraphtrackError):
    """A lock's holder has neither given it back nor got on with a capture."""


class RunningCapture(Protocol):
    thread: int

    @property
    def is_abandoned(self) -> bool: ...

    def progress(self) -> object:
        """Unequal to the last answer if the capture has moved on since."""

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Abandon the capture from another thread, and have the program's state be its own meanwhile."""


captures: list[RunningCapture] = []
CAPTURE_LOCK = new_lock()
_device_locks: dict[torch.device, Any] = {}


def device_lock(device: torch.device) -> Any:
    return _device_locks.get(device) or _device_locks.setdefault(device, new_lock())


def wait_for(lock: Any, patience_seconds: float | None = None) -> bool:
    """Take the lock, or raise `Stalled`. A capture that makes progress is waited for, however long it takes."""
    while True:
        before = [capture.progress() for capture in list(captures)]
        is_stuck = any(capture.is_abandoned for capture in list(captures))  # another call has waited already
        if lock.acquire(timeout=(seconds := patience_seconds or PATIENCE_SECONDS / (100 if is_stuck else 1))):
            return True
        if before == [capture.progress() for capture in list(captures)]:
            raise Stalled(
                f"Another thread has been in a capture, a replay or a backward for {seconds:g} s with no progress, and "
                "this one needs its device. If that thread is waiting for this one, wait outside the captured function."
            )


def cpu_ticks() -> Callable[[], int]:
    """Counts, for any thread to read, the twentieths of a second that this one computes from now on.

    It stops at a minute, so that a loop which spins until another thread is done does not count for ever.
    """
    if not hasattr(time, "pthread_getcpuclockid"):
        return int
    start = time.clock_gettime(clock := time.pthread_getcpuclockid(threading.get_ident()))
    return lambda: int(20 * min(time.clock_gettime(clock) - start, LONG_PATIENCE_SECONDS))


@contextlib.contextmanager
def holding(lock: Any, patience_seconds: float | None = None) -> Iterator[None]:
    try:
        lock.acquire(False) or wait_for(lock, patience_seconds)
        yield
    finally:
        try:  # noqa: SIM105  # with no Python call, which an interrupt could strike at
            lock.release()
        except RuntimeError:
            pass


@contextlib.contextmanager
def captures_suspended() -> Iterator[None]:
    """For an eager call that got no turn. It must not find another thread's stand-ins in the program's state."""
    with contextlib.ExitStack() as stack:
        for capture in list(captures):
            if capture.thread != threading.get_ident():
                stack.enter_context(capture.suspended())
        yield


def _undo_other_threads_captures() -> None:
    with captures_suspended():
        captures[:] = [capture for capture in captures if capture.thread == threading.get_ident()]


after_fork(_undo_other_threads_captures)
