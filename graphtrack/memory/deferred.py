"""Work that waits for the end of a capture: freeing device memory or a graph in the middle of one breaks it.

Actions arrive from finalizers, which can interrupt any line on any thread, these included. So there is no lock
here, only containers whose single operations are atomic.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import torch

from graphtrack.compat.locks import after_fork
from graphtrack.compat.storage import after_each_capture, stream_is_capturing
from graphtrack.memory.collector import uncollected
from graphtrack.triton_kernels import driver

# An action may itself be waiting for something that the capturing thread holds, so the wait for it is bounded.
_PATIENCE_SECONDS = 2.0

_captures: list[None] = []  # one entry for each capture under way
_acting_threads: list[int] = []
_waiting: deque[Callable[[], None]] = deque()
_capture_checks: list[Callable[[], bool]] = [stream_is_capturing]
after_fork(_captures.clear)  # the threads that would end them are gone


class _Finalizer:
    """Runs an action as it is dropped, so that an error goes to `sys.unraisablehook` and stops nothing else."""

    __slots__ = ("_action",)

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self) -> None:
        with beside_captures():
            self._action()


def _has_driver() -> bool:
    return torch.cuda.is_initialized() and not torch.version.hip


def beside_captures() -> contextlib.AbstractContextManager[None]:
    """For frees and waits. By default a capture forbids them on all threads, and no thread can ask if one is on."""
    return driver.beside_captures() if _has_driver() else contextlib.nullcontext()


def wait_for_captures_of(index: int, stream: Callable[[], int]) -> None:
    """Actions may wait for this stream of a device, so hold them back while any thread captures it."""
    if _has_driver():
        _capture_checks.append(lambda: driver.is_capturing(index, stream()))


def when_safe(action: Callable[[], None]) -> None:
    """Run `action` now, or once no capture is under way. If it raises, `sys.unraisablehook` is told."""
    _waiting.append(action)
    del action  # What it holds must die in its turn, not when this frame does.
    flush()


def flush() -> None:
    """Run what waits, oldest first, unless a capture is under way."""
    if not _waiting or _captures:
        return
    if _unannounced_capture():
        _flush_after_each_capture()
        return
    thread = threading.get_ident()
    # If this thread is already acting, the loop further up its stack goes on: a chain of owners needs no deep stack.
    while _waiting and not _captures and thread not in _acting_threads:
        # Announced before `_captures` is read again, and `begin_capture` does the reverse: one sees the other.
        _acting_threads.append(thread)
        try:
            if not _captures:
                _Finalizer(_waiting.popleft())
        except IndexError:
            pass  # Another thread took the last one.
        finally:
            _acting_threads.remove(thread)


def begin_capture() -> None:
    """Hold actions back, on every thread, until the matching `end_capture`."""
    _captures.append(None)
    thread, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
    try:
        while set(_acting_threads) - {thread} and time.monotonic() < deadline:
            time.sleep(0.001)
    except BaseException:
        _captures.pop()
        raise


def end_capture() -> None:
    del _captures[-1:]
    flush()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Keep finalizers that call CUDA from running during a capture. A graph that is collected would invalidate it."""
    begin_capture()
    try:
        with uncollected():
            yield
    finally:
        end_capture()


@functools.cache
def _flush_after_each_capture() -> None:
    after_each_capture(flush)


def _unannounced_capture() -> bool:
    try:
        return any(check() for check in _capture_checks)
    except RuntimeError:
        return False  # After a device fault every CUDA call raises, and no capture is left to protect.
