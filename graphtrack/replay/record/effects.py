"""Judges what the program's own code calls: it is pure, or what it reads gets a guard, or it is an obstacle."""

import collections
import contextlib
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from graphtrack.compat import switches
from graphtrack.observe import frames
from graphtrack.observe.bytecode import Instruction, decode
from graphtrack.observe.sites import is_library, is_own, site_at
from graphtrack.replay.obstacle import DRAW_OUTSIDE, MOVE_OUT, Obstacle, stack_of
from graphtrack.replay.record import process_state, purity
from graphtrack.replay.record.balance import Balance
from graphtrack.replay.record.purity import Purity
from graphtrack.replay.state.mentions import catches
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import Slot, attribute, is_value

_BACKENDS = os.path.join("torch", "backends", "")
_HOLDERS = {functools.partial: "func", collections.defaultdict: "default_factory"}
_THREAD_SWITCHES = {"_set_grad_enabled": "grad mode", "set_autocast_enabled": "autocast"}
# With the errors that the code has to name, for its `try` to be about that op.
_FAIL_ON_VALUES = {
    "aten._linalg_check_errors.default": set(),
    "aten.multinomial.default": {"RuntimeError", "Exception"},
    "aten.index.Tensor": {"IndexError"},
}


def name_of(frame: FrameType) -> str:
    return purity.full_name(str(frame.f_globals.get("__name__")), frame.f_code.co_qualname)


def own_caller(frame: FrameType | None) -> FrameType | None:
    """The frame of the program's own code on whose behalf `frame` runs, if no library has a say in between."""
    while frame is not None and is_library(file := frame.f_code.co_filename):
        if file != "<string>" and purity.of_name(name_of(frame)) is not Purity.FORWARDS:  # as a dataclass's `__init__`
            return None
        frame = frame.f_back
    return frame


class Effects:
    """`refuse` gets each obstacle before its effect happens, and may raise."""

    def __init__(self, names: Names, balance: Balance, refuse: Callable[[Obstacle], None]) -> None:
        self._readings, self._own, self._balance, self._refuse = names.readings, names.own, balance, refuse
        self._made: list[tuple[Callable[[], object], Obstacle]] = []

    def refuse_call(self, name: str) -> None:
        self._refuse(_obstacle_for(name))

    # Functions that are written in Python.

    def enter(self, frame: FrameType, verdict: Purity) -> None:
        """`frame` is of a library's function that is not pure, and has just begun."""
        if (caller := own_caller(frame.f_back)) is None:
            return
        name = name_of(frame)
        if verdict is Purity.READS:
            process_state.read_python_call(self._readings, name, frame.f_locals, self._own)
        elif name == "warnings._showwarnmsg":
            self._warn(frame)
        elif not (name == "random.SystemRandom.getrandbits" and _passes_a_seed(caller)):
            self.refuse_call(_outermost(frame, caller))

    def _warn(self, frame: FrameType) -> None:
        shown = frame.f_locals["msg"]
        process_state.read_filters_list(self._readings)
        try:
            self._refuse(_obstacle_for("warnings.warn", retry=True))  # it may be shown only once
        except Obstacle:  # it is not shown after all, so the real call has to
            for above in frames.stack(frame):
                above.f_globals.get("__warningregistry__", {}).pop(
                    (str(shown.message), shown.category, shown.lineno), None
                )
            raise

    def note_made(self, frame: FrameType) -> bool:
        """`frame` is of an `__init__`. Returns whether its object has a `__del__` that is the program's own."""
        if not _has_finalizer(cls := type(made := _first_argument(frame))):
            return False
        cause = f"it makes a `{cls.__name__}` that outlives the call, and a capture's would run `__del__` once more"
        obstacle = Obstacle(cause, "Make it outside.", stack=stack_of(frame)[:-1])
        self._made.append((weakref.ref(made) if cls.__weakrefoffset__ else lambda: True, obstacle))
        return True

    def unfinalized(self) -> list[Obstacle]:
        return [obstacle for is_alive, obstacle in self._made if is_alive() is not None]

    def check_mentions(self, frame: FrameType) -> None:
        """Of the program's own code: `map(print, rows)` calls `print` with no event, and a C class has none either."""
        code = frame.f_code
        process_state.read_imported(self._readings, code)
        if "datetime64" in code.co_names and any(word in code.co_consts for word in ("now", "today")):
            line = next(f for f in decode(code) if f.op == "LOAD_CONST" and f.argument in ("now", "today"))
            self._refuse_at(frame, line, "numpy.datetime64")
        if purity.CALL_FROM_C.isdisjoint(code.co_names):
            return
        for found, value in _passed_globals(frame):
            if (name := _effect_of(value)) is not None:
                self._refuse_at(frame, found, name)

    def _refuse_at(self, frame: FrameType, found: Instruction, name: str) -> None:
        if found.start is not None:
            site = site_at((code := frame.f_code).co_filename, found.start[0] or 0, code.co_name)
            self._refuse(_obstacle_for(name, site=site, stack=(*stack_of(frame)[:-1], (code, found.offset))))

    # Functions that are written in C.

    def call(self, callee: Any, name: str, verdict: Purity) -> None:
        """The program's own code is about to call a function that is not pure."""
        if verdict is Purity.READS:
            process_state.read_c_call(self._readings, name, callee)
        else:
            self.refuse_call(name)

    def call_torch(self, frame: FrameType, name: str) -> None:
        """Any code is about to call `torch._C.<name>`."""
        if name in _THREAD_SWITCHES:
            self._balance.note_place(_THREAD_SWITCHES[name], frame)
        changed, read = switches.set_by(name), switches.read_by(name)
        is_direct = own_caller(frame) or own_caller(frame.f_back) or (changed and _BACKENDS in frame.f_code.co_filename)
        for switch in (*(changed or ()), *read) if is_direct or not read else ():
            try:
                value = switch.get()
            except (TypeError, RuntimeError):  # it is about something that it has to be given
                changed = None if changed else changed
                continue
            if changed:
                self._balance.note_switch(switch)
                self._balance.note_place(switch.name, frame)
            if switch.needs_guard and is_direct:
                self._readings.add(
                    switch.get, switch.name.strip("`"), process_state.reader(switch.get, is_value(value))
                )
        if changed is None and is_direct and frame.f_code.co_name not in ("__enter__", "__exit__"):
            self.refuse_call(f"torch._C.{name}")

    # What has no event.

    @contextlib.contextmanager
    def watching_holders(self, slots: list[Slot]) -> Iterator[None]:
        """A `partial` or a `defaultdict` calls its function from C, so one that has an effect gets a go-between."""
        holders = {id(slot.value): slot.value for slot in slots if type(slot.value) in _HOLDERS}.values()
        held = [(holder, getattr(holder, _HOLDERS[type(holder)])) for holder in holders]
        found = [(holder, function, name) for holder, function in held if (name := _effect_of(function))]
        thread = threading.get_ident()

        def announced(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                self.refuse_call(name)
            return function(*args, **kwargs)

        try:
            for holder, function, name in found:
                _hold(holder, functools.partial(announced, function, name))
            yield
        finally:
            for holder, function, _ in found:
                _hold(holder, function)


def _first_argument(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _has_finalizer(cls: type) -> bool:
    code = getattr(getattr(cls, "__del__", None), "__code__", None)
    return code is not None and is_own(code.co_filename)


def is_own_method(frame: FrameType) -> bool:
    return is_own(frame.f_code.co_filename) or _has_finalizer(type(_first_argument(frame)))


def initializes_again(frame: FrameType) -> bool:
    """Whether an `__init__` is given an object that was there before, as a singleton's is."""
    is_chained = frame.f_back is not None and frame.f_back.f_code.co_name == "__init__"
    return not is_chained and isinstance(own := attribute(_first_argument(frame), "__dict__"), dict) and bool(own)


def concerns_settings(name: str) -> bool:
    """Whether `call_torch` has anything to note of `torch._C.<name>`."""
    return name in _THREAD_SWITCHES or switches.set_by(name) != () or bool(switches.read_by(name))


def _hold(holder: Any, function: Callable[..., Any]) -> None:
    if type(holder) is functools.partial:
        holder.__setstate__((function, holder.args, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
    else:
        holder.default_factory = function


def check_fallback(op: str) -> None:
    """Of an op on the CPU. If a replay's op raises, the `except` around it is not there."""
    if op not in _FAIL_ON_VALUES:
        return
    for code, offset in stack_of(sys._getframe()):
        errors = _FAIL_ON_VALUES[op]
        if not is_library(code.co_filename) and (not errors or errors & {*code.co_names}) and catches(code, offset):
            remedy = "Put the `try` around the call of the wrapper."
            raise Obstacle(f"`{op}` may fail on other values, inside a `try`", remedy)


def _obstacle_for(name: str, **place: Any) -> Obstacle:
    if name.startswith("random.SystemRandom"):
        return Obstacle("it asks the system for random bits, as an unseeded generator does", DRAW_OUTSIDE, **place)
    if name.startswith("random."):
        return Obstacle("it draws from Python's `random`", DRAW_OUTSIDE, **place)
    name = name.removeprefix("builtins.").replace("io.open", "open").replace("posix.", "os.")
    return Obstacle(f"it calls `{name}`, which a replay would not", MOVE_OUT, **place)


def _effect_of(value: Any) -> str | None:
    if type(value) is not types.BuiltinFunctionType:
        return None
    return name if purity.of_name(name := purity.name_of_builtin(value)) is Purity.EFFECT else None


def _outermost(frame: FrameType, caller: FrameType) -> str:
    """The name of the function that `caller` called, which is the one that the user knows."""
    while frame.f_back is not caller and frame.f_back is not None and frame.f_back.f_code.co_filename != "<string>":
        frame = frame.f_back
    return name_of(frame)


def _passes_a_seed(caller: FrameType) -> bool:
    """`RandomState(0)` asks the system for a seed too, and then replaces that."""
    before = [found for found in decode(caller.f_code) if found.offset < caller.f_lasti and found.op != "PRECALL"]
    return bool(before) and before[-1].op in ("LOAD_CONST", "LOAD_SMALL_INT") and type(before[-1].argument) is int


def _passed_globals(frame: FrameType) -> Iterator[tuple[Instruction, Any]]:
    """The globals, and their modules' attributes, that the frame's code mentions without calling them."""
    instructions = decode(frame.f_code)
    called = {found.start for found in instructions if found.op.startswith("CALL")}
    for at, found in enumerate(instructions):
        if found.op == "LOAD_GLOBAL" and found.start not in called:
            value = frame.f_globals.get(found.argument, frame.f_builtins.get(found.argument))
            for step in instructions[at + 1 :]:
                if step.op != "LOAD_ATTR" or type(value) not in (types.ModuleType, type):
                    break
                value = vars(value).get(step.argument)
            yield found, value
