"""Which thread is in the garbage collector. Its callbacks and finalizers run at any line, and are not the call's."""

import contextlib
import gc
import threading
from collections.abc import Iterator

from graphtrack.compat.dispatcher import never_compiled
from graphtrack.compat.locks import new_lock

threads: set[int] = set()  # kept up to date inside `noting`
_lock = new_lock()  # for `_users`
_users: list[None] = []


@never_compiled
def _start(phase: str, info: object) -> None:
    if phase == "start":
        threads.add(threading.get_ident())


@never_compiled
def _stop(phase: str, info: object) -> None:
    if phase == "stop":
        threads.clear()


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """A collection whose start is noted, but not its end, would hide the rest of a call from the profile hook.

    So `_stop` comes first and goes last. All users share the pair, since taking a callback out of the list during
    another thread's collection makes that skip the next one.
    """
    with _lock:
        if not _users:
            threads.clear()
            gc.callbacks.append(_stop)
            gc.callbacks.insert(0, _start)
        _users.append(None)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                gc.callbacks.remove(_start)
                gc.callbacks.remove(_stop)
