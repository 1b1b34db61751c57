"""The names in the code that ran during a capture: a cheap guess at which paths it took to its tensors."""

import itertools
from types import CodeType, FrameType, FunctionType
from typing import Any

from graphtrack.compat.optimizer_steps import STEP_WRAPPER
from graphtrack.observe import frames, sites
from graphtrack.observe.bytecode import decode
from graphtrack.observe.children import Via
from graphtrack.observe.holders import is_program

_MOST_DECORATORS = 4
_LOAD_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")


def _strings(value: Any) -> list[str]:
    if isinstance(value, tuple | frozenset):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _attributes_loaded(function: FunctionType) -> list[str]:
    for _ in range(_MOST_DECORATORS):
        if type(inner := vars(function).get("__wrapped__")) is FunctionType:
            function = inner
    return [each.argument for each in decode(function.__code__) if each.op == "LOAD_ATTR"]


class UsedNames:
    def __init__(self, innermost: FrameType) -> None:
        # Our own frames return before the first op, and a later one with the same code could get the same `id`.
        running = itertools.dropwhile(lambda f: f.f_code.co_filename.startswith(sites.PACKAGE), frames.stack(innermost))
        # Of the frames that were running already, only the instructions since then count.
        self._began = {(id(frame), id(frame.f_code)): frame.f_lasti for frame in running}
        self._ranges: dict[int, tuple[CodeType, int, int]] = {}
        self._seen: dict[int, CodeType] = {}
        self._attributes: set[str] = set()
        self._globals: set[str] = set()
        self._variables: set[str] = set()
        self._through_methods: dict[type, set[str]] = {}
        self.assigned: set[str] = set()  # globals
        self.scopes: dict[int, dict[str, Any]] = {}  # the globals of the program's code that ran

    def note(self, frame: FrameType | None) -> None:
        """Add the stack of one op."""
        while frame is not None:
            code = frame.f_code
            if (start := self._began.get((id(frame), id(code)))) is not None:
                _, low, high = self._ranges.get(id(code), (code, start, start))
                self._ranges[id(code)] = code, low if frame.f_lasti >= low else 0, max(high, frame.f_lasti)
                return
            if id(code) not in self._seen:
                self._add(frame)
            frame = frame.f_back

    def _add(self, frame: FrameType) -> None:
        code = self._seen[id(frame.f_code)] = frame.f_code
        self._attributes.update(code.co_names, _strings(code.co_consts))
        if code.co_qualname == STEP_WRAPPER:  # an optimizer collects them in a method that runs no op
            self._attributes.add("grad")
        if is_program(frame):
            self._globals.update(code.co_names)
            self._variables.update(code.co_freevars)
            self.scopes[id(frame.f_globals)] = frame.f_globals

    def finish(self) -> None:
        for code, low, high in self._ranges.values():
            for operation, names in ((i.op, _strings(i.argument)) for i in decode(code) if low <= i.offset <= high):
                if operation == "STORE_NAME":  # a script's loop variable or temporary
                    self.assigned.update(names)
                elif operation in ("LOAD_NAME", "LOAD_GLOBAL"):
                    self._globals.update(names)
                elif operation.startswith(_LOAD_VARIABLE):
                    self._variables.update(names)
                else:
                    self._attributes.update(names)
        self._globals -= self.assigned

    def has_in_a_method(self, kind: type, name: Any) -> bool:
        """Whether a method or property that the code names uses `name`. One that runs no op is on no op's stack."""
        if kind not in self._through_methods:
            members = [vars(base)[key] for base in kind.__mro__ for key in self._attributes & vars(base).keys()]
            functions = (member.fget if type(member) is property else member for member in members)
            loaded = (_attributes_loaded(function) for function in functions if type(function) is FunctionType)
            self._through_methods[kind] = set().union(*loaded)
        return name in self._through_methods[kind]

    def has(self, via: Via, key: Any) -> bool:
        if via in (Via.LOCAL, Via.CELL):
            return key in self._variables
        return key in (self._globals if via is Via.GLOBAL else self._attributes)
