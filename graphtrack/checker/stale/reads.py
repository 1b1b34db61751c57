"""Which places the captured Python really read, at which line, and what they held then.

`capture` guards whatever its code could read, since a guard too many only costs a capture. Here it would be a false
alarm, so a trace hook follows the instructions that run. It keeps no object alive.
"""

import collections
import contextlib
import functools
import itertools
import random
import sys
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FrameType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtrack.checker.stale.expressions import Computed, Reference, Role, Selector, loop_variables, references_of
from graphtrack.checker.stale.places import ANY_OBJECT, CELL, WHOLE, Place, is_indexed, select
from graphtrack.compat import dispatcher, references, trace_hook
from graphtrack.liveness.records import Site
from graphtrack.observe import frames, sites
from graphtrack.observe.children import ABSENT, ATOMS, SEQUENCES, attribute
from graphtrack.observe.holders import is_program
from graphtrack.observe.observer import Observer
from graphtrack.observe.recorder import serial, storage_of
from graphtrack.replay.state import libraries
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import PLAIN_DICTS, is_value, same_value

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_WHOLES = (dict, *SEQUENCES, np.ndarray, Iterator, *GENERATORS)
_METHOD_USES = {
    **dict.fromkeys(("items", "values", "keys", "copy"), Role.ITERATED),
    **dict.fromkeys(("pop", "popleft"), Role.LENGTH),
}
_UNREAD = {"shape", "size", "ndim", "dtype", "nbytes", "seed", "getstate", "setstate", "get_state", "set_state"}
_READS_ITEMS = {Role.OPERAND, Role.ITERATED, Role.COMPARED}
_COMPARABLE = (int, float, str)
_MOST_ITEMS, _LONGEST_SLICE = 64, 4096
_ATTRIBUTE_HOOKS = ("__getattr__", "__setattr__", "__delattr__")  # the references that run them tell all


@dataclass(slots=True)
class Read:
    """What the captured code did with one place."""

    site: Site  # of the first time
    caller: Site | None  # the program's own line, which is another if `site` is in a library
    first: Any  # the value then; for anything but a plain value, `sighting` of it
    is_input: bool  # it was read before it was assigned
    uses: set[Role] = field(default_factory=set)
    tests: set[tuple[str, Any]] = field(default_factory=set)  # for `Role.TESTED`: operators and right operands
    varied: bool = False  # a later read found another plain value
    is_read_elsewhere: bool = False  # than at `site`

    def only_counts(self) -> bool:
        """Whether no op can have got the value, as with `self.calls += 1`."""
        return not self.is_read_elsewhere and Role.KEPT not in self.uses


@dataclass(frozen=True, slots=True)
class Sighting:
    """Enough of an object to tell later that it has changed."""

    identity: int
    storages: frozenset[int] = frozenset()  # that it holds, if it is a tensor or a small collection of them
    contents: int | bytes | None = None  # a container's length, a small array's bytes, or a tensor's offset


def _storages(value: Any, depth: int = 2) -> Iterator[int]:
    cls = type(value)
    if issubclass(cls, Tensor):
        yield from (serial(storage) for storage in [storage_of(value)] if storage is not None)
    elif depth and cls not in ATOMS and not issubclass(cls, (ModuleType, type, torch.nn.Module)):
        inside = value if issubclass(cls, (dict, *SEQUENCES)) else attribute(value, "__dict__")
        if isinstance(inside, (dict, *SEQUENCES)):
            for item in itertools.islice(dict.values(inside) if isinstance(inside, dict) else inside, _MOST_ITEMS):
                yield from _storages(item, depth - 1)


def sighting(value: Any) -> Any:
    if is_value(value):
        return value
    if issubclass(type(value), np.ndarray):
        return Sighting(id(value), contents=value.tobytes() if value.nbytes <= MAX_VALUE_NBYTES else None)
    if issubclass(type(value), Tensor) and (storages := frozenset(_storages(value))):
        with dispatcher.without_torch_function():
            return Sighting(id(value), storages, int(value.storage_offset()))
    is_sized = type(value) in SEQUENCES or type(value) in PLAIN_DICTS
    return Sighting(id(value), frozenset(_storages(value)), len(value) if is_sized else None)


class Reads:
    """Follows the calling thread from `start` to `stop`, and those that `add_thread` is called on."""

    def __init__(self) -> None:
        self.names = Names()
        self.places: dict[Place, Read] = {}
        self.keys: dict[int, list[Hashable]] = collections.defaultdict(list)  # of those places, by their `id`
        self.touched: set[int] = set()  # the objects that references led to, or through
        self.owners: dict[int, weakref.ref[Any]] = {}  # those of them whose attributes were read, outermost first
        self.draws: dict[str, Read] = {}  # calls of `random` and `numpy.random`
        self.backward: Read | None = None
        self.variables: set[str] = set()  # globals and cells that the capturing frames use as their own variables
        self.older: set[int] = set()  # what those frames' variables held when the capture began
        self.kept: dict[str, set[int]] = collections.defaultdict(set)  # by attribute: results' and variables' dicts
        self._attributes: set[str] = set()
        self._iterated_getter: CodeType | None = None  # as in `for name in self.active_adapters`
        self._hooks: dict[int, trace_hook.Hook | None] = {}  # by the `id` of a code object, which `_codes` keeps
        self._codes: list[CodeType] = []
        self._tracing = trace_hook.Tracing(self._hook_for_call)

    def start(self) -> None:
        running = list(filter(is_program, frames.stack(sys._getframe())))
        for frame in running:
            self.variables |= loop_variables(frame.f_code, frame.f_lasti)
            self.older.update(map(id, frames.local_variables(frame).values()))
        self._tracing.start({frame: self._hook_for(frame) for frame in running})

    def add_thread(self) -> None:
        self._tracing.add_thread()

    def stop(self) -> None:
        self._tracing.stop()
        self._hooks.clear()
        self.names.loaded |= self._attributes
        self.names.mentioned |= self._attributes

    def whole(self, container: Any) -> Read | None:
        """A sequence that is handed to a function is taken to be read whole, unless that was seen to pick items."""
        if (read := self.places.get((id(container), WHOLE))) is None:
            return None
        is_handed_over = not isinstance(container, dict) and len(self.keys[id(container)]) == 1
        return read if Role.ITERATED in read.uses or (is_handed_over and read.uses & _READS_ITEMS) else None

    def _hook_for_call(self, frame: FrameType) -> trace_hook.Hook | None:
        if (key := id(frame.f_code)) not in self._hooks:
            self._codes.append(frame.f_code)
            self._hooks[key] = self._hook_for(frame) if self._is_followed(frame) else None
        return None if self._hooks[key] is None or self._implements_an_op(frame) else self._hooks[key]

    def _implements_an_op(self, frame: FrameType) -> bool:
        """One of ATen's, which a library may do in Python. The body of a custom operator is the program's own."""
        for caller in frames.stack(frame.f_back):
            if self._tracing.follows(caller):
                break
            if caller.f_code is Observer.perform.__code__:
                return bool(trace_hook.variables(caller)["call"].name.startswith("aten."))
        return False

    def _is_followed(self, frame: FrameType) -> bool:
        code = frame.f_code
        if not sites.is_library(code.co_filename):
            return True
        if code is torch.autograd.backward.__code__:
            self.names.runs_backward, site = True, sites.site_above(frame) or sites.site_of(frame)
            self.backward = Read(site, site, None, True)
        return code.co_name not in _ATTRIBUTE_HOOKS and libraries.is_modelling(frame.f_globals.get("__name__"))

    def _hook_for(self, frame: FrameType) -> trace_hook.Hook:
        code = frame.f_code
        references = references_of(code, code.co_filename)

        def on_instruction(frame: FrameType) -> None:
            if found := references.get(frame.f_lasti):
                if id(code) not in self.names.codes:
                    self.names.add(code, frame.f_globals)
                # An error here would end the program. The objects are anyone's, and may be half built.
                with contextlib.suppress(Exception), dispatcher.without_torch_function():
                    for reference in found:
                        self._note_reference(frame, reference)

        return on_instruction

    def _note_reference(self, frame: FrameType, reference: Reference) -> None:
        scope, name, selectors, use, test = reference
        if scope is None:
            self._note_name(frame, name, use)
            return
        if use is Role.STORED and not selectors and (scope == "name" or name in frame.f_code.co_cellvars):
            self.variables.add(name)
        place, value = _variable(frame, reference)
        for at, (is_item, key) in enumerate(selectors):
            key = _value(frame, key)
            if not is_item and type(key) is str:
                self._attributes.add(key)
            found = select(value, is_item, key)
            self._note(frame, place, value, Role.KEPT if found else Role.OPERAND)
            if not is_item and id(value) not in self.owners and not issubclass(type(value), (Tensor, ModuleType)):
                with contextlib.suppress(TypeError):
                    self.owners[id(value)] = references.weak(value)
            if found is None:
                if type(key) is slice and is_indexed(value):
                    self._note_slice(frame, value, key, use is Role.STORED and at == len(selectors) - 1)
                else:
                    self._note_rest(frame, value, selectors[at:], use)
                return
            place, value = found
        if use is Role.KEPT and self._iterated_getter is frame.f_code:
            use = Role.ITERATED if type(value) in SEQUENCES else use
        if frame.f_code.co_name == "zero_grad" and place and place[1] == "grad":
            use = Role.STORED  # whatever gradient it finds, it leaves none
        if test is None or not self._note_test(frame, place, value, test[0], _value(frame, test[1])):
            self._note(frame, place, value, use)
            self._note_use(frame, reference, value, use)

    def _note_test(self, frame: FrameType, place: Place | None, value: Any, sign: str, other: Any) -> bool:
        """Returns whether only its outcome matters."""
        if type(other) not in _COMPARABLE:
            return False
        if sign == "has" and type(value) is list and len(value) <= _LONGEST_SLICE and all(map(is_value, value)):
            self._note(frame, place, value, Role.KEPT)
            place = id(value), WHOLE
        elif sign == "has" or place is None or type(value) not in _COMPARABLE:
            return False
        self._note(frame, place, value, Role.TESTED)
        self.places[place].tests.add((sign, other))
        return True

    def _note_use(self, frame: FrameType, reference: Reference, value: Any, use: Role) -> None:
        """What follows for the inside of the object that a reference ends at."""
        if use is Role.KEPT and type(value) not in ATOMS and type(own := attribute(value, "__dict__")) is dict:
            for name in itertools.islice(own, _MOST_ITEMS):
                self.kept[name].add(id(own))
        if type(value) is functools.partial and use is Role.OPERAND:
            for name in ("args", "keywords"):
                self._note(frame, (id(value), name), given := getattr(value, name), use)
                self._note(frame, (id(given), WHOLE), given, Role.ITERATED)
        elif use is not Role.STORED and use is not Role.KEPT and issubclass(type(value), _WHOLES):
            self._note(frame, (id(value), WHOLE), value, use)
        elif callable(value) and _draws(value) and not sites.is_library(frame.f_code.co_filename):
            spelling = ".".join([reference.name, *(str(key) for _, key in reference.selectors)])
            self.draws.setdefault(f"{spelling}()", _read(frame, None, use))

    def _note_slice(self, frame: FrameType, sequence: Any, span: slice, is_store: bool) -> None:
        for at in range(len(sequence))[span][:_LONGEST_SLICE]:
            self._note(frame, (id(sequence), at), sequence[at], Role.STORED if is_store else Role.OPERAND)

    def _note_rest(self, frame: FrameType, value: Any, rest: tuple[Selector, ...], use: Role) -> None:
        """The part of a reference that cannot be followed: a method, a property, or a key that is no plain one."""
        is_item, key = rest[0]
        cls = type(value)
        if issubclass(cls, Tensor):
            if key in ("tolist", "numpy") and value.is_cpu:  # these run no op
                self._note(frame, (id(value), WHOLE), value, Role.OPERAND)
            return
        if issubclass(cls, (np.ndarray, *GENERATORS)):
            if is_item or key not in _UNREAD:
                is_store = use is Role.STORED and len(rest) == 1
                self._note(frame, (id(value), WHOLE), value, use if is_store else Role.OPERAND)
        elif issubclass(cls, (dict, *SEQUENCES)) and not is_item:
            self._note(frame, (id(value), WHOLE), value, _METHOD_USES.get(key, Role.KEPT))
        elif (
            not is_item and len(rest) == 1 and type(key) is str and type(getter := getattr(cls, key, None)) is property
        ):
            self._iterated_getter = getattr(getter.fget, "__code__", None) if use is Role.ITERATED else None
        for at, (is_item, key) in enumerate(rest[1:], 2):
            if not is_item and type(key) is str:
                self._note_name(frame, key, use if at == len(rest) else Role.KEPT)

    def _note_name(self, frame: FrameType, name: str, use: Role) -> None:
        """An attribute of an object that is not known."""
        if not hasattr(Tensor, name):
            self._attributes.add(name)
            if not sites.is_library(frame.f_code.co_filename):
                self._note(frame, (ANY_OBJECT, name), ABSENT, use)

    def _note(self, frame: FrameType, place: Place | None, value: Any, use: Role) -> None:
        if type(value) not in ATOMS:
            self.touched.add(id(value))
        if place is None:
            return
        if (read := self.places.get(place)) is None:
            read = self.places[place] = _read(frame, value, use)
            self.keys[place[0]].append(place[1])
        elif type(read.first) is not Sighting:
            read.varied |= not same_value(read.first, value)
            read.is_read_elsewhere |= use is not Role.STORED and sites.site_of(frame) != read.site
        read.uses.add(use)


def _read(frame: FrameType, value: Any, use: Role) -> Read:
    return Read(sites.site_of(frame), sites.site_above(frame), sighting(value), use is not Role.STORED)


def _variable(frame: FrameType, reference: Reference) -> tuple[Place | None, Any]:
    scope, name = reference.scope, reference.name
    if scope == "global" or (scope == "name" and name in frame.f_globals):
        return (id(frame.f_globals), name), frame.f_globals.get(name, ABSENT)
    return (CELL, name) if scope == "cell" else None, trace_hook.variables(frame).get(name, ABSENT)


def _value(frame: FrameType, operand: Any) -> Any:
    """That of a constant, a computed key or a reference. `ABSENT` if it would take the program's own code to find."""
    if type(operand) is Computed:
        operands = [_value(frame, each) for each in operand.operands]
        is_plain = all(each is None or type(each) in (int, str) for each in operands)
        return operand.function(*operands) if is_plain else ABSENT
    if type(operand) is not Reference:
        return operand
    _, value = _variable(frame, operand)
    for is_item, key in operand.selectors:
        _, value = select(value, is_item, _value(frame, key)) or (None, ABSENT)
    return value


def _draws(function: Any) -> bool:
    """Whether it is a bound method of a generator, as the functions of `random` and `numpy.random` are."""
    is_bound = type(function) in (MethodType, BuiltinMethodType)
    return is_bound and issubclass(type(function.__self__), GENERATORS) and function.__name__ not in _UNREAD
