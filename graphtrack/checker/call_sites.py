"""The call instructions that a frame has passed, and what each one called. None of the program's code is run."""

import bisect
import ctypes
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from graphtrack.liveness.records import Site
from graphtrack.observe import frames, sites
from graphtrack.observe.bytecode import decode

_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_ROOTS = frozenset({"LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"})
_RETURNS = ("RETURN_", "YIELD_")
_MOST_ITEMS = 64


class CallExpression(NamedTuple):
    """One whose callee is written as `a.b.c`."""

    name: str
    callee: Any
    offsets: range  # of its arguments' instructions
    integers: set[int]  # in the variables among those


def index_at(code: CodeType, offset: int) -> int:
    return max(bisect.bisect_right(decode(code), offset, key=lambda instruction: instruction.offset) - 1, 0)


def site_of(code: CodeType, index: int) -> Site:
    start = decode(code)[index].start
    return sites.site_at(code.co_filename, (start and start[0]) or code.co_firstlineno, code.co_name)


def is_raising(frame: FrameType) -> bool:
    """For a frame that is being left."""
    return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith((*_RETURNS, "RESUME"))


def calls_between(code: CodeType, start: int, end: int) -> list[tuple[int, bool]]:
    """The indices of the calls on the way from one offset to another, each with whether no branch goes around it."""
    instructions, first, last = decode(code), index_at(code, start), index_at(code, end)
    found, joins_at = list[tuple[int, bool]](), 0
    for index in range(first + 1, last if last >= first else len(instructions)):
        op, argument, offset, _ = instructions[index]
        if op in _CALLS:
            found.append((index, offset >= joins_at))
        elif "JUMP" in op or op == "FOR_ITER":
            if argument <= offset and last < first:
                break
            if last < first or argument <= end:  # else the frame would not have come to `end`
                joins_at = max(joins_at, argument)
        elif op.startswith((*_RETURNS, "RAISE", "RERAISE")) and offset >= joins_at:
            return []  # so an exception led here
    return found


def expression_at(frame: FrameType, index: int) -> CallExpression | None:
    instructions = decode(frame.f_code)
    start = instructions[index].start if instructions[index].op in _CALLS else None
    alike = (at for at in reversed(range(index)) if instructions[at].start == start)
    root = next((at for at in alike if instructions[at].op in _ROOTS | _CALLS), None)
    if start is None or root is None or instructions[root].op in _CALLS:
        return None
    variables, name, values, is_chained = frames.local_variables(frame), "", list[Any](), False
    for op, argument, _, _ in instructions[root:index]:
        if op in _ROOTS:
            values.append(variables.get(argument, frame.f_globals.get(argument)))
        elif is_chained and op in ("LOAD_ATTR", "LOAD_METHOD"):
            values[-1] = inspect.getattr_static(values[-1], argument, None)
        elif op != "EXTENDED_ARG":
            is_chained = False
            continue
        is_chained, name = is_chained or op in _ROOTS, argument if len(values) == 1 and op != "EXTENDED_ARG" else name
    offsets = range(instructions[root].offset, instructions[index].offset)
    return CallExpression(name, values[0], offsets, set(_integers(values[1:], depth=3)))


def _integers(values: Any, depth: int) -> Iterator[int]:
    for value in values[:_MOST_ITEMS]:
        if type(value) is int:
            yield value
        elif type(value) in (ctypes.c_void_p, ctypes.c_uint64):
            yield value.value or 0
        elif depth and type(value) in (tuple, list):
            yield from _integers(value, depth - 1)
