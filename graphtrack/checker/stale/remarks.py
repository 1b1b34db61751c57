"""The statements that only check or report, such as an `assert`. What they read has no part in a graph."""

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Callable, Iterator

from graphtrack.liveness.spans import Spans

_CALLEES = re.compile(
    r"print|(.*\.)?(_?(log|logger|logging|warnings|nvtx)\.\w+|record_function|nvtx_range\w*)", re.IGNORECASE
)
_COLUMN_BITS = 20


def remarks_of(file: str) -> Callable[[int | None, int], bool]:
    """What tells whether a line and a column lie in one."""
    spans = _remarks("".join(linecache.getlines(file)))
    return lambda line, column: line is not None and bool(spans.at(_position(line, column)))


def _position(line: int, column: int) -> int:
    return line << _COLUMN_BITS | column


@functools.lru_cache(maxsize=256)
def _remarks(source: str) -> Spans[bool]:
    spans = Spans[bool]()
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it compiled the file
            remarks = list(_remarks_in(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # as if there were none: all that the file reads is watched
        return spans
    for node in remarks:
        spans.paint(
            _position(node.lineno, node.col_offset), _position(node.end_lineno or 0, node.end_col_offset or 0), True
        )
    return spans


def _remarks_in(parent: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt) and _is_remark(node):
            yield node
        elif isinstance(node, ast.withitem) and _reports(node.context_expr):
            yield node.context_expr
        elif not isinstance(node, ast.expr):
            yield from _remarks_in(node)


def _is_remark(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        binds = any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement.test))
        return not binds and all(map(_is_remark, statement.body + statement.orelse))
    return isinstance(statement, ast.Assert | ast.Raise) or (
        isinstance(statement, ast.Expr) and _reports(statement.value)
    )


def _reports(expression: ast.expr) -> bool:
    return isinstance(expression, ast.Call) and _CALLEES.fullmatch(ast.unparse(expression.func)) is not None
