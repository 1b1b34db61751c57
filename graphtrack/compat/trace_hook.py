"""Following threads one instruction at a time, and reading the variables of a frame while doing so."""

import ctypes
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from graphtrack.compat.dispatcher import never_compiled

Hook = Callable[[FrameType], None]


class Tracing:
    """Calls a frame's hook before each of its instructions. A debugger or a coverage tool gets the thread back after.

    It holds no frame, since that would keep the variables of one that has returned.
    """

    def __init__(self, hook_for_call: Callable[[FrameType], Hook | None]) -> None:
        self._hook_for_call = hook_for_call
        self._displaced: dict[int, Any] = {}  # by thread
        self._is_on = False

    def start(self, running: dict[FrameType, Hook]) -> None:
        self._is_on = True
        sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events unless a frame has asked beforehand
        self.add_thread()
        for frame, hook in running.items():
            self._follow(frame, hook)

    def add_thread(self) -> None:
        """Follow the calls that this thread makes from now on."""
        if self._is_on and (thread := threading.get_ident()) not in self._displaced:
            self._displaced[thread] = sys.gettrace()
            sys.settrace(self._on_call)

    def stop(self) -> None:
        """Other threads end their tracing at their next call."""
        self._is_on, self._hook_for_call = False, lambda frame: None  # they must not keep its owner alive till then
        if sys.gettrace() != self._on_call:  # or a debugger has taken over
            return
        sys.settrace(self._displaced.get(threading.get_ident()))
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if type(tracer := frame.f_trace) is _FrameTracer and tracer.tracing is self:
                frame.f_trace_opcodes, frame.f_trace_lines, frame.f_trace = tracer.displaced
            frame = frame.f_back

    def follows(self, frame: FrameType) -> bool:
        return type(frame.f_trace) is _FrameTracer and frame.f_trace.tracing is self

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_on:
            return self.stop()
        return None if (hook := self._hook_for_call(frame)) is None else self._follow(frame, hook)

    def _follow(self, frame: FrameType, hook: Hook) -> Any:
        if not self.follows(frame):  # else a generator resumes
            frame.f_trace = _FrameTracer(self, hook, (frame.f_trace_opcodes, frame.f_trace_lines, frame.f_trace))
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return frame.f_trace


class _FrameTracer:
    __slots__ = ("displaced", "hook", "tracing")

    def __init__(self, tracing: Tracing, hook: Hook, displaced: tuple[bool, bool, Any]) -> None:
        self.tracing, self.hook, self.displaced = tracing, hook, displaced

    @never_compiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "opcode" and self.tracing._is_on:
            self.hook(frame)


if sys.version_info >= (3, 13):

    def variables(frame: FrameType) -> Mapping[str, Any]:
        return frame.f_locals

else:
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(("PyFrame_LocalsToFast", ctypes.pythonapi))

    def variables(frame: FrameType) -> Mapping[str, Any]:
        """The frame keeps `f_locals`, a snapshot that would outlive a `del`, so that is emptied."""
        snapshot, code = frame.f_locals, frame.f_code
        _write_back(frame, 0)  # or Python would do so when the hook returns, and unbind every variable
        # It is left alone if the program has it too: three references are the frame's, ours and the call's.
        if not code.co_flags & inspect.CO_OPTIMIZED or sys.getrefcount(snapshot) > 3:
            return snapshot
        copy = snapshot.copy()
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            snapshot.pop(name, None)
        return copy
