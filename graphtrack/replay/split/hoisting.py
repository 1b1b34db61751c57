"""A statement as a list of simpler ones, in which each call stands alone. The order of evaluation is kept."""

import ast
import copy
from collections.abc import Callable, Container
from typing import Any

_Place = tuple[Any, Any]  # a node and a field, or a list and an index


def hoist_calls(
    statement: ast.stmt, variables: Container[str], is_wanted: Callable[[ast.expr], bool], fresh: Callable[[], str]
) -> list[tuple[ast.stmt, bool]]:
    """Each with whether it is `name = callee(...)`. No callee may be able to rebind one of `variables`.

    A call that may be skipped, or made many times, stays inside its expression.
    """
    made: list[tuple[ast.stmt, bool]] = []
    statement = copy.deepcopy(statement)

    def is_call(node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and is_wanted(node.func)

    def has_call(node: ast.expr) -> bool:
        return is_call(node) or any(has_call(_get(place)) for place in _operands(node))

    def assigned(node: ast.expr, *, alone: bool = False) -> ast.expr:
        names.add(name := fresh())
        made.append((ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node), node), alone))
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def visit(node: ast.expr) -> ast.expr:
        places = _operands(node)
        last = max((at for at, place in enumerate(places) if has_call(_get(place))), default=-1)
        for at, place in enumerate(places[: last + 1]):
            value = visit(_get(place))
            is_fixed = isinstance(value, ast.Name) and (value.id in variables or value.id in names)
            _set(place, value if at == last or is_fixed or isinstance(value, ast.Constant) else assigned(value))
        return assigned(node, alone=True) if is_call(node) else node

    names: set[str] = set()
    is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr)
    is_simple |= isinstance(statement, ast.AugAssign) and getattr(statement.target, "id", "") in variables
    rebinds = any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement))
    if is_simple and not rebinds and (value := getattr(statement, "value", None)) is not None:
        _set((statement, "value"), visit(value))
    return [*made, (statement, False)]


def _operands(node: ast.expr) -> list[_Place]:
    """Those that are evaluated once each, in order, with nothing else in between."""
    places: list[_Place]
    match node:
        case ast.Call(_, args, keywords):
            places = [(node, "func"), *((args, at) for at in range(len(args))), *((k, "value") for k in keywords)]
        case ast.Tuple(items) | ast.List(items):
            places = [(items, at) for at in range(len(items))]
        case ast.BinOp():
            return [(node, "left"), (node, "right")]
        case ast.UnaryOp():
            return [(node, "operand")]
        case ast.Attribute() | ast.Subscript():
            return [(node, "value")]
        case _:
            return []
    unpacked = (
        at for at, p in enumerate(places) if isinstance(_get(p), ast.Starred) or getattr(p[0], "arg", 0) is None
    )
    return places[: next(unpacked, None)]


def _get(place: _Place) -> ast.expr:
    owner, key = place
    return owner[key] if isinstance(owner, list) else getattr(owner, key)  # type: ignore[no-any-return]


def _set(place: _Place, value: ast.expr) -> None:
    owner, key = place
    if isinstance(owner, list):
        owner[key] = value
    else:
        setattr(owner, key, value)
