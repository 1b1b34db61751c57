"""Borrowing a thread's profile hook, which a profiler that is written in C may hold."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

_thread_state = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p))(("PyThreadState_Get", ctypes.pythonapi))
_set_profile = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(("PyEval_SetProfile", ctypes.pythonapi))
_WORDS = 16  # of a `PyThreadState`, among which `c_profileobj` lies


def restorer() -> Callable[[], None]:
    """What puts the present hook back. `sys.getprofile` gives only a C profiler's object, and not its function."""
    if (present := sys.getprofile()) is None:
        return functools.partial(sys.setprofile, None)
    words = _thread_state()[:_WORDS]
    # The fields are `c_profilefunc`, `c_tracefunc`, `c_profileobj`.
    return functools.partial(_set_profile, words[words.index(id(present)) - 2], present)


def install(hook: Any) -> None:
    """Through C, so that the displaced profiler is not told of a call whose return it would never see."""
    functools.partial(sys.setprofile, hook)()


def gets_events() -> bool:
    """Python sends none from inside a trace function, where a debugger's prompt is."""
    events, restore = [], restorer()
    try:
        install(lambda frame, event, argument: events.append(event))
    finally:
        restore()
    return bool(events)
