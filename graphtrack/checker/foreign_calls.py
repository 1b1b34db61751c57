"""Calls out of Python that PyTorch does not see, into an extension, ctypes or `cuda.bindings`, and their lines.

A profile hook hears of an extension's functions, and of `data_ptr`. It is not told of the other kinds. Those are the
call instructions that lie between two events of one frame.
"""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from graphtrack.checker import call_sites
from graphtrack.checker.call_sites import CallExpression
from graphtrack.compat import dispatcher, graph_nodes, profile_hook
from graphtrack.liveness.records import Site
from graphtrack.observe import sites

_BINDINGS = frozenset({"cuda", "cupy", "cupy_backends", "pycuda", "tvm_ffi", "_cffi_backend"})
_NO_EXTENSIONS = sys.stdlib_module_names | {"torch", "triton", "numpy"}
_QUEUES_WORK = re.compile(r"(cu|cuda)(Launch|Mem(cpy|set)\w*Async)")
_HINTS_AT_WORK = re.compile(r"launch|memcpy|memset", re.I)  # a program may have its own name for those
_REST_OF_THE_API = re.compile(r"(cu|cuda|nvrtc|nvml|nvtx)[A-Z]")


@dataclass(frozen=True, slots=True, eq=False)
class ForeignCall:
    name: str
    site: Site
    queues_work: bool  # for certain: it is one of CUDA's own launches, copies and memsets
    frame: int = 0  # the `id` of its caller
    expression: CallExpression | None = None

    def takes(self, address: int, stack: Iterable[tuple[int, int]]) -> bool:
        """Whether an address is among its arguments. `stack` has the frames and offsets at which it was taken."""
        if (expression := self.expression) is None:
            return False
        is_inline = any(frame == self.frame and offset in expression.offsets for frame, offset in stack)
        return is_inline or address in expression.integers


class CallListener(Protocol):
    def has_pointers(self) -> bool: ...

    def count_nodes(self) -> int | None: ...

    def has_new_nodes(self) -> bool: ...

    def note_nodes(self, frame: FrameType, site: Site) -> None: ...

    def note_idle_call(self, call: ForeignCall) -> None: ...

    def note_pointer(self, tensor: Tensor, frame: FrameType) -> None: ...


class _Position(NamedTuple):
    frame: int
    code: CodeType
    offset: int


def _position(frame: FrameType | None) -> _Position | None:
    return frame and _Position(id(frame), frame.f_code, frame.f_lasti)


def _program_frame(frame: FrameType | None) -> FrameType | None:
    """The nearest one."""
    while frame is not None and sites.is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _package(owner: Any) -> str:
    return module.partition(".")[0] if type(module := getattr(owner, "__module__", None)) is str else ""


def _is_extension(builtin: Any) -> bool:
    return builtin.__module__ is not None and _package(builtin) not in _NO_EXTENSIONS


def _foreign_call(frame: FrameType, index: int) -> ForeignCall | None:
    if (expression := call_sites.expression_at(frame, index)) is None:
        return None
    kind = type(callee := expression.callee)
    is_binding = kind.__name__ == "cython_function_or_method" and _package(callee) in _BINDINGS
    if is_binding or issubclass(kind, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return _described(frame, index, getattr(callee, "__name__", expression.name), expression)
    return _described(frame, index, expression.name, expression) if _package(kind) in _BINDINGS else None


def _described(frame: FrameType, index: int, name: str, expression: CallExpression | None) -> ForeignCall:
    site = call_sites.site_of(frame.f_code, index)
    return ForeignCall(name, site, _QUEUES_WORK.match(name) is not None, id(frame), expression)


@functools.lru_cache(maxsize=4096)
def _names_work(*names: tuple[str, ...]) -> bool:
    return any(_HINTS_AT_WORK.search(name) for some in names for name in some)


class CallWatcher:
    """Tells its listener which line added nodes to the graph, and which foreign calls added none."""

    def __init__(self, listener: CallListener) -> None:
        self._listener = listener if graph_nodes.is_readable() else None
        self._position: _Position | None = None  # of the program's latest event, on any thread
        self._nodes_at_call: int | None = None
        self._callback: int | None = None  # the `id` of a frame that a foreign call runs, whose events do not count

    def start(self) -> bool:
        """On this thread, unless a profiler has the hook."""
        if is_free := self._listener is not None and sys.getprofile() is None:
            profile_hook.install(self._on_event)
        return is_free

    def stop(self) -> None:
        """Other threads take the hook out at their next event."""
        self._listener = self._position = None
        self._lift()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Afterwards it is on, which is how it reaches the threads of a backward pass."""
        self._lift()
        frame = _program_frame(sys._getframe().f_back)
        if self._listener is not None and frame is not None and self._position is not None:
            self._arrive(self._listener, frame)
        position, frame = _position(frame), None
        try:
            yield
        except BaseException:
            position = None
            raise
        finally:
            self._position = position if self.start() else None

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self._lift()

    def _lift(self) -> None:
        if getattr(sys.getprofile(), "__self__", None) is self:
            sys.setprofile(None)

    @dispatcher.never_compiled
    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if (listener := self._listener) is None:
            sys.setprofile(None)
        elif self._callback is not None:
            self._callback = None if event == "return" and id(frame) == self._callback else self._callback
        elif not sites.is_library(frame.f_code.co_filename):
            self._on_programs_event(listener, frame, event, argument)
        elif event == "c_call":
            if _takes_address(argument) and not frame.f_code.co_filename.startswith(sites.PACKAGE):
                listener.note_pointer(argument.__self__, frame)
        elif (caller := frame.f_back) is not None and not sites.is_library(caller.f_code.co_filename):
            if event == "call" and self._is_in_foreign_call(listener, caller):
                self._callback = id(frame)
            elif event == "return" and argument is None and call_sites.is_raising(frame):
                self._position = None

    def _on_programs_event(self, listener: CallListener, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            caller = _program_frame(frame.f_back)
            if caller is not None and self._is_in_foreign_call(listener, caller):
                self._callback = id(frame)
                return
            if caller is not None:
                self._arrive(listener, caller)
            self._position = _position(frame)
        elif event == "return":
            self._arrive(listener, frame)
            is_raising = argument is None and call_sites.is_raising(frame)
            self._position = None if is_raising else _position(_program_frame(frame.f_back))
        elif event == "c_call":
            self._arrive(listener, frame)
            if _takes_address(argument):
                listener.note_pointer(argument.__self__, frame)
            elif _is_extension(argument):
                self._nodes_at_call = listener.count_nodes()
        else:
            self._position = _position(frame) if event == "c_return" else None
            if event == "c_return" and _is_extension(argument):
                self._leave_extension(listener, frame, argument.__name__)

    def _is_in_foreign_call(self, listener: CallListener, frame: FrameType) -> bool:
        if not (listener.has_pointers() or _names_work(frame.f_code.co_names, frame.f_code.co_freevars)):
            return False
        return _foreign_call(frame, call_sites.index_at(frame.f_code, frame.f_lasti)) is not None

    def _leave_extension(self, listener: CallListener, frame: FrameType, name: str) -> None:
        if listener.has_new_nodes():
            listener.note_nodes(frame, sites.site_of(frame))
        elif listener.count_nodes() == self._nodes_at_call:
            index = call_sites.index_at(frame.f_code, frame.f_lasti)
            expression = call_sites.expression_at(frame, index) if listener.has_pointers() else None
            _tell_of_idle_call(listener, _described(frame, index, name, expression))

    def _arrive(self, listener: CallListener, frame: FrameType) -> None:
        """Account for what a frame of the program did since its last event."""
        code, start, self._position = frame.f_code, self._position, _position(frame)
        has_nodes = listener.has_new_nodes()
        if start is None or start.frame != id(frame) or start.code is not code:
            if has_nodes:
                listener.note_nodes(frame, sites.site_of(frame))
        elif has_nodes or listener.has_pointers() or _names_work(code.co_names, code.co_freevars):
            calls = call_sites.calls_between(code, start.offset, frame.f_lasti)
            foreign = {call: is_sure for at, is_sure in calls if (call := _foreign_call(frame, at))}
            if has_nodes:
                last = calls[-1][0] if calls else call_sites.index_at(code, start.offset)
                likeliest = sorted(foreign, key=lambda call: call.queues_work)
                listener.note_nodes(frame, likeliest[-1].site if foreign else call_sites.site_of(code, last))
            for call in () if has_nodes else filter(foreign.get, foreign):
                _tell_of_idle_call(listener, call)


def _takes_address(builtin: Any) -> bool:
    return builtin.__name__ in ("data_ptr", "const_data_ptr") and issubclass(type(builtin.__self__), Tensor)


def _tell_of_idle_call(listener: CallListener, call: ForeignCall) -> None:
    if call.queues_work or not _REST_OF_THE_API.match(call.name):
        listener.note_idle_call(call)
