"""Borrowing a thread's profile hook, which a profiler that is written in C may hold."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_thread_state = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p))(("PyThreadState_Get", ctypes.pythonapi))
_set_profile = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)(("PyEval_SetProfile", ctypes.pythonapi))
_write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))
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


class _Thread(threading.local):
    """`with this_thread.unprofiled:` keeps events from its profile and trace functions, and is itself no event.

    Unsetting the hook would do too, but from Python 3.12 that instruments all running code anew.
    """

    def __init__(self) -> None:
        # Both ends are C calls, so no signal's handler can come between one of them and the block.
        state, (pointer, anything) = _thread_state(), (ctypes.c_void_p, ctypes.py_object)
        enter = ctypes.PYFUNCTYPE(None, pointer)(("PyThreadState_EnterTracing", ctypes.pythonapi))
        leave = ctypes.PYFUNCTYPE(None, pointer, *[anything] * 3)(("PyThreadState_LeaveTracing", ctypes.pythonapi))
        ends = {"__enter__": enter, "__exit__": leave}
        address = ctypes.cast(state, pointer)
        methods = {name: staticmethod(functools.partial(end, address)) for name, end in ends.items()}
        self.unprofiled: Any = type("Unprofiled", (), methods)()


this_thread = _Thread()


def forget_snapshot(frame: FrameType) -> None:
    """Before Python 3.13, once `f_locals` was read, a hook's next event fills it again and writes it back."""
    _write_back(frame, 0)  # with no names left in it, this writes nothing


def gets_events() -> bool:
    """Python sends none from inside a trace function, where a debugger's prompt is."""
    events, restore = [], restorer()
    try:
        install(lambda frame, event, argument: events.append(event))
    finally:
        restore()
    return bool(events)
