"""A code object's instructions, spelled the same on every Python version."""

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple


class Instruction(NamedTuple):
    op: str
    argument: Any
    offset: int
    start: tuple[int | None, int] | None  # the line and column where its expression begins


@functools.lru_cache(maxsize=256)
def decode(code: CodeType) -> tuple[Instruction, ...]:
    """A fused instruction comes as two, at one offset."""
    decoded = []
    for found in dis.get_instructions(code):
        op, argument = found.opname.replace("_BORROW", "").replace("LOAD_FAST_CHECK", "LOAD_FAST"), found.argval
        start = (span.lineno, span.col_offset) if (span := found.positions) and span.col_offset is not None else None
        if op in ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST"):
            decoded.append(Instruction(op.removesuffix("_LOAD_FAST"), argument[0], found.offset, start))
            op, argument = "LOAD_FAST", argument[1]
        elif op == "LOAD_ATTR" and "NULL|self" in found.argrepr:
            op = "LOAD_METHOD"
        elif op == "BINARY_OP" and found.argrepr == "[]":
            op = "BINARY_SUBSCR"
        decoded.append(Instruction(op, argument, found.offset, start))
    return tuple(decoded)
