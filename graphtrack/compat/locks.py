"""Locks that a forked child finds free. docs/design.md says what each one protects."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    _locks.add(lock := threading.RLock())
    return lock


def _free_all() -> None:
    for lock in list(_locks):
        if not lock._is_owned():  # its thread does not exist in the child
            lock._at_fork_reinit()


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` in each forked child, once the locks are free."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


after_fork(_free_all)
