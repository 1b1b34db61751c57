"""The references in a code object, such as `self.groups[0]["lr"]`, and what the code does with each."""

import enum
import functools
import itertools
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, NamedTuple

from graphtrack.checker.stale.remarks import remarks_of
from graphtrack.observe.bytecode import Instruction, decode


class Role(enum.Enum):
    OPERAND = enum.auto()  # of a call or an operator
    KEPT = enum.auto()  # in a variable, or as the result
    COMPARED = enum.auto()
    TESTED = enum.auto()  # compared with a plain value, so that only the outcome matters
    TRUTH = enum.auto()
    NONE_TEST = enum.auto()
    LENGTH = enum.auto()
    ITERATED = enum.auto()
    NEXT = enum.auto()
    STORED = enum.auto()  # it is assigned or deleted


class Selector(NamedTuple):
    """One step of a reference. Its key is a constant, another reference, or `Computed`."""

    is_item: bool
    key: Any


class Computed(NamedTuple):
    """A key such as `i + 1`, `:n` or `f"w{i}"`. The function is safe to call on plain values."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


class Reference(NamedTuple):
    # With no scope it starts at a value that was computed, as in `get_config().scale`.
    scope: Literal["local", "cell", "global", "name"] | None
    name: str
    selectors: tuple[Selector, ...] = ()
    use: Role = Role.OPERAND
    test: tuple[str, Any] | None = None  # if it is compared: the operator, and a constant or another reference


_SCOPES: dict[str, Literal["local", "cell", "global", "name"]] = {
    "FAST": "local",
    "DEREF": "cell",
    "GLOBAL": "global",
    "NAME": "name",
}
_LOADS = {f"LOAD_{suffix}": scope for suffix, scope in _SCOPES.items()}
_STORES = {f"STORE_{suffix}": scope for suffix, scope in _SCOPES.items() if scope != "local"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ASSIGNMENTS = ("STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_NOISE = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "KW_NAMES", "COPY", "TO_BOOL", "NOT_TAKEN"}
_USES = {
    **dict.fromkeys(("STORE_FAST", "STORE_DEREF", "STORE_NAME", "RETURN_VALUE"), Role.KEPT),
    **dict.fromkeys(("GET_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "DICT_MERGE"), Role.ITERATED),
    **dict.fromkeys(("COMPARE_OP", "CONTAINS_OP"), Role.COMPARED),
    "IS_OP": Role.COMPARED,
}
_ARGUMENT_USES = {"len": Role.LENGTH, "next": Role.NEXT, "isinstance": Role.NONE_TEST, "type": Role.NONE_TEST}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_MOST_NESTING, _LONGEST_KEY = 2, 8
# By the argument of `BINARY_OP`, which is the same in every version.
_ARITHMETIC = {0: operator.add, 2: operator.floordiv, 6: operator.mod, 10: operator.sub}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "BUILD_SLICE": slice,
    "BUILD_TUPLE": lambda *items: items,
    "BUILD_STRING": lambda *parts: "".join(parts),
}


@functools.lru_cache(maxsize=4096)
def references_of(code: CodeType, file: str) -> dict[int, list[Reference]]:
    """By the offset of the instruction before which each can be evaluated. Code from two files can be equal."""
    found: dict[int, list[Reference]] = {}
    every, is_in_remark = decode(code), remarks_of(file)
    prefixed = {b.offset: a.offset for a, b in itertools.pairwise(every) if a.op == "EXTENDED_ARG"}
    instructions, attributes_end = [each for each in every if each.op not in _NOISE], 0
    tests: dict[int, tuple[str, Any]] = {}  # by where the reference starts
    for at, instruction in enumerate(instructions[:-1]):
        op, name, offset, start = instruction
        if op in _LOADS:
            reference, end = _parse(instructions, at, _MOST_NESTING)
            attributes_end = max(attributes_end, end)
            if (right := _operand(instructions, end, _MOST_NESTING)) and instructions[right[1]].op == "COMPARE_OP":
                sign = instructions[right[1]].argument
                tests[at], tests[end] = (sign, right[0]), (_MIRRORED[sign], reference)
            elif right and instructions[right[1]].op == "CONTAINS_OP":
                tests[end] = "has", reference
            reference = reference._replace(use=Role.COMPARED, test=tests[at]) if at in tests else reference
            if (before := instructions[at - 1]).op == "STORE_FAST" and before.offset == offset:
                offset = instructions[at + 1].offset  # a fused instruction, which may yet assign the variable
        elif op in _CONSTANTS:
            if (right := _operand(instructions, at + 1, _MOST_NESTING)) and instructions[right[1]].op == "CONTAINS_OP":
                tests[at + 1] = "has", name
            continue
        elif op in _STORES:
            reference = Reference(_STORES[op], name, (), Role.STORED)
        elif op in ("LOAD_ATTR", "STORE_ATTR") and at >= attributes_end:
            reference = Reference(None, name, (), Role.STORED if op == "STORE_ATTR" else _use(instructions, at, at + 1))
        else:
            continue
        if start is None or not is_in_remark(*start):
            for each in {offset, prefixed.get(offset, offset)}:  # versions differ in which of the two has the event
                found.setdefault(each, []).append(reference)
    return found


def _parse(instructions: list[Instruction], first: int, nesting: int) -> tuple[Reference, int]:
    """The reference that starts at `first`, and the position after it."""
    selectors, at, use = [], first + 1, None
    while use is None and (parsed := _selector(instructions, first, at, nesting)) is not None:
        selector, at = parsed
        selectors.append(selector)
        use = Role.STORED if instructions[at - 1].op in _ASSIGNMENTS else None
    op, name, _, _ = instructions[first]
    return Reference(_LOADS[op], name, tuple(selectors), use or _use(instructions, first, at)), at


def _selector(instructions: list[Instruction], first: int, at: int, nesting: int) -> tuple[Selector, int] | None:
    op, name, _, _ = instructions[at]
    is_get = (op, name) == ("LOAD_METHOD", "get")
    if is_get and (operand := _operand(instructions, at + 1, nesting)) and _ends_argument(instructions[operand[1]]):
        return Selector(True, operand[0]), operand[1]
    if op in _ATTRIBUTES or op in ("STORE_ATTR", "DELETE_ATTR"):
        return Selector(False, name), at + 1
    if (subscript := _subscript(instructions, at, nesting)) is not None:
        return Selector(True, subscript[0]), subscript[1]
    if (operand := _operand(instructions, at, nesting)) is None:
        return None
    key, at = operand
    # The default, if there is one, comes next. Taking it for a second name does no harm.
    if _callee(instructions, first) == "getattr" and _ends_argument(instructions[at]):
        return Selector(False, key), at
    return None


def _subscript(instructions: list[Instruction], at: int, nesting: int) -> tuple[Any, int] | None:
    """The key that starts at `at`, and the position after its brackets."""
    stack: list[Any] = []
    for _ in range(_LONGEST_KEY):
        if (operand := _operand(instructions, at, nesting)) is not None:
            stack.append(operand[0])
            at = operand[1]
            continue
        op, argument, _, _ = instructions[at]
        at += 1
        if op.endswith("_SUBSCR") or op in ("BINARY_SLICE", "STORE_SLICE"):
            is_slice = op.endswith("_SLICE")
            return (Computed(slice, (*stack,)) if is_slice else stack[0], at) if len(stack) == 1 + is_slice else None
        if op == "BINARY_OP" and argument in _ARITHMETIC:
            function, count = _ARITHMETIC[argument], 2
        elif op in _BUILDERS:
            function, count = _BUILDERS[op], argument
        elif op == "FORMAT_SIMPLE" or (op, argument) == ("FORMAT_VALUE", (None, False)):
            function, count = format, 1
        else:
            return None
        if not 0 < count <= len(stack):
            return None
        stack[-count:] = [Computed(function, (*stack[-count:],))]
    return None


def _operand(instructions: list[Instruction], at: int, nesting: int) -> tuple[Any, int] | None:
    if at + 1 >= len(instructions):
        return None
    if instructions[at].op in _CONSTANTS:
        return instructions[at].argument, at + 1
    return _parse(instructions, at, nesting - 1) if nesting and instructions[at].op in _LOADS else None


def _ends_argument(instruction: Instruction) -> bool:
    return instruction.op == "CALL" or instruction.op in _CONSTANTS or instruction.op in _LOADS


def _callee(instructions: list[Instruction], first: int) -> str | None:
    """The global function of which the reference at `first` may be the first argument."""
    before = instructions[first - 1]
    return before.argument if before.op in ("LOAD_GLOBAL", "LOAD_NAME") else None


def _use(instructions: list[Instruction], first: int, end: int) -> Role:
    following = instructions[end]
    if (use := _ARGUMENT_USES.get(_callee(instructions, first) or "")) is not None:
        return use
    if following.op.endswith("_NONE") or (following.argument is None and _op_at(instructions, end + 1) == "IS_OP"):
        return Role.NONE_TEST
    if following.op.endswith(("IF_TRUE", "IF_FALSE", "_OR_POP")):
        # In `a or b` the value is the result. Since Python 3.12 it is copied for the test, and dropped if that fails.
        is_result = following.op.endswith("_OR_POP") or _op_at(instructions, end + 1) == "POP_TOP"
        return Role.OPERAND if is_result else Role.TRUTH
    if following.op in _USES:
        return _USES[following.op]
    # An operator begins where its left operand does.
    start = instructions[first].start
    consumer = next((each.op for each in instructions[end : end + 12] if each.start == start), None)
    return Role.COMPARED if _USES.get(consumer or "") is Role.COMPARED else Role.OPERAND


def _op_at(instructions: list[Instruction], at: int) -> str | None:
    return instructions[at].op if at < len(instructions) else None


def loop_variables(code: CodeType, offset: int) -> set[str]:
    """Those of the `for` loops around the instruction at `offset`."""
    found, instructions = set(), [each for each in decode(code) if each.op not in _NOISE]
    for at, loop in enumerate(instructions):
        if loop.op == "FOR_ITER" and loop.offset < offset < loop.argument:
            targets = itertools.takewhile(lambda i: i.op.startswith(("STORE_", "UNPACK_")), instructions[at + 1 :])
            found |= {each.argument for each in targets if each.op in _STORES}
    return found
