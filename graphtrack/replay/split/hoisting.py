"""A statement as a list of simpler ones, in which each call stands alone. The order of evaluation is kept."""

import ast
import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

_Place = tuple[Any, Any]  # a node and a field, or a list and an index


def hoist_calls(
    statement: ast.stmt, variables: Collection[str], is_wanted: Callable[[ast.expr], bool], fresh: Callable[[], str]
) -> list[tuple[ast.stmt, bool]]:
    """Each with whether it is `name = callee(...)`. No callee may be able to rebind one of `variables`.

    A call that may be skipped, or made many times, stays inside its expression.
    """
    statement, hoister = copy.deepcopy(statement), _Hoister({*variables}, is_wanted, fresh)
    is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr)
    is_simple |= isinstance(statement, ast.AugAssign) and getattr(statement.target, "id", "") in variables
    rebinds = any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement))
    if is_simple and not rebinds and (value := getattr(statement, "value", None)) is not None:
        _set((statement, "value"), hoister.visit(value))
    return [*hoister.made, (statement, False)]


@dataclass(slots=True)
class _Hoister:
    variables: set[str]
    is_wanted: Callable[[ast.expr], bool]
    fresh: Callable[[], str]
    made: list[tuple[ast.stmt, bool]] = field(default_factory=list)

    def visit(self, node: ast.expr) -> ast.expr:
        places = _operands(node)
        last = max((at for at, place in enumerate(places) if self._has_call(_get(place))), default=-1)
        for at, place in enumerate(places[: last + 1]):
            value = self.visit(_get(place))
            is_fixed = isinstance(value, ast.Constant) or getattr(value, "id", "") in self.variables
            _set(place, value if at == last or is_fixed else self._assigned(value))
        return self._assigned(node, is_call=True) if self._is_call(node) else node

    def _is_call(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Call) and self.is_wanted(node.func)

    def _has_call(self, node: ast.expr) -> bool:
        return self._is_call(node) or any(self._has_call(_get(place)) for place in _operands(node))

    def _assigned(self, node: ast.expr, *, is_call: bool = False) -> ast.expr:
        self.variables.add(name := self.fresh())
        self.made.append((ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node), node), is_call))
        return ast.copy_location(ast.Name(name, ast.Load()), node)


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
