"""A function's source as a driver and its parts.

A part is a run of statements, made into a function of its live variables. The driver is the rest: it has the original
control flow, calls the parts, and hands each callee of an eager statement to that statement's call site.
"""

import ast
import copy
import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch.nn import Parameter

from graphtrack.observe.frames import local_variables
from graphtrack.observe.source import commas
from graphtrack.replay.split import variables
from graphtrack.replay.split.definitions import Definition, parse
from graphtrack.replay.split.variables import Variables

TABLE = "_graphtrack"  # the driver's free variable: a list of its parts and call sites
UNBOUND, KEEP = "_graphtrack_unbound", "_graphtrack_keep"
_GIVEN, _VALUE, _KEPT = "_graphtrack_given", "_graphtrack_value", "_graphtrack_kept"
_JUMPS: dict[type, str] = {ast.Return: "return", ast.Break: "break", ast.Continue: "continue"}

Run = tuple[ast.stmt, ...]


@dataclass(frozen=True, eq=False)
class Outline:
    """A part's code. It takes the positions of its unbound inputs, and then the inputs.

    It returns the jump that it ended with or "", the returned value, the positions of its unbound outputs, the objects
    to `keep`, and then the outputs.
    """

    run: Run
    code: CodeType
    inputs: list[str]
    outputs: list[str]

    def arguments(self) -> tuple[Any, ...]:
        """For a driver in which some input is unbound."""
        found = local_variables(sys._getframe(1))
        return _unbound(self.inputs, found), *map(found.get, self.inputs)

    def salvage(self) -> tuple[Any, ...]:
        """While an exception from the part is handled: what it had assigned by then, in the form of its result."""
        traceback, found = sys.exc_info()[2], dict[str, Any]()
        while traceback is not None and traceback.tb_frame.f_code is not self.code:
            traceback = traceback.tb_next
        if traceback is not None:
            found = local_variables(traceback.tb_frame)
        return "", None, _unbound(self.outputs, found), (), *map(found.get, self.outputs)


def _unbound(names: list[str], found: dict[str, Any]) -> tuple[int, ...]:
    return tuple(at for at, name in enumerate(names) if name not in found)


def keep(*unused: Any) -> tuple[Any, ...]:
    """Of variables that nothing reads after the part: the objects whose death would be felt."""
    return tuple([value for value in unused if hasattr(type(value), "__del__") or _is_watched(value)])


def _is_watched(value: Any) -> bool:
    """Torch, Python and the guards refer weakly to parameters, modules and classes, whose death they do not show."""
    references = weakref.getweakrefs(value)
    if references and not (callable(value) or isinstance(value, Parameter)):
        return True
    return any(type(ref) is weakref.ref and type(ref.__callback__) is weakref.finalize for ref in references)


def parse_at(text: str, where: ast.AST) -> list[Any]:
    """Statements that tracebacks place at the start of `where`."""
    body = parse(text).body
    for node in (node for statement in body for node in ast.walk(statement) if hasattr(node, "lineno")):
        node.lineno = node.end_lineno = where.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = where.col_offset  # type: ignore[attr-defined]
    return body


def declarations(kind: str, names: Sequence[str]) -> str:
    return f"{kind} {', '.join(names)}\n" if names else ""


def replace_statements(block: list[ast.stmt], replace: Callable[[ast.stmt], list[ast.stmt] | None]) -> None:
    for at, statement in reversed(list(enumerate(block))):
        if isinstance(statement, ast.Global | ast.Nonlocal):  # they are at the top already
            block[at] = ast.copy_location(ast.Pass(), statement)
        elif (new := replace(statement)) is not None:
            block[at : at + 1] = new
        else:
            for inner in variables.blocks(statement):
                replace_statements(inner, replace)


def outline(definition: Definition, names: Variables, run: Run) -> Outline:
    inputs, outputs, body = names.inputs(run), names.outputs(run), copy.deepcopy(list(run))
    made = (s for s in variables.statements_in(run) if isinstance(s, ast.Assign) and isinstance(s.value, ast.Call))
    unused = sorted({name for s in made for name in variables.writes(s)} & names.locals - {*outputs})
    unused = [] if run[-1] is definition.node.body[-1] else unused
    leaving = set(variables.jumps(body))

    def leave(jump: str, where: ast.stmt) -> list[Any]:
        lines = [f"{_VALUE}, {UNBOUND} = None, ()"]
        lines += [
            f"try: {name}\nexcept: {name} = None; {UNBOUND} += ({at},)" for at, name in enumerate(outputs + unused)
        ]
        kept = f"{KEEP}({commas(unused)})" if unused else "()"
        made = parse_at("\n".join([*lines, f"return {jump!r}, {_VALUE}, {UNBOUND}, {kept}, {commas(outputs)}"]), where)
        if isinstance(where, ast.Return) and jump and where.value is not None:
            made[0].value.elts[0] = where.value
        return made

    replace_statements(body, lambda s: leave(_JUMPS[type(s)], s) if s in leaving else None)
    unbinding = "".join(f"\n  if {at} in {UNBOUND}: del {name}" for at, name in enumerate(inputs))
    text = f"def _graphtrack_part({UNBOUND}, {commas(inputs)}*, {KEEP}):\n {declarations('global', names.globals)}"
    (node,) = parse_at(f"{text}\n if {UNBOUND}:\n  pass{unbinding}", run[0])
    node.body += body + leave("", run[-1])
    return Outline(run, definition.compile(node), inputs, outputs)


def route_calls(statement: ast.AST, index: int, wanted: Callable[[ast.expr], bool]) -> None:
    """Make `f(x)` into `table[index](f)(x)`, in the statement's header."""
    for call in [node for node in variables.header(statement) if isinstance(node, ast.Call) and wanted(node.func)]:
        site = parse_at(f"{TABLE}[{index}]()", call)[0].value
        site.args, call.func = [call.func], site


class Driver:
    """The code expects in `TABLE` a part for each outline in `table`, a call site for each statement, then `table`."""

    def __init__(
        self, definition: Definition, names: Variables, eager: Collection[ast.stmt], starts: Collection[ast.stmt],
        outline_of: Callable[[Run], Outline | None], is_routed: Callable[[ast.expr], bool],
    ) -> None:  # fmt: skip
        """A new part begins at each of `starts`, even with no eager statement before it. With no outline it stays."""
        self.table: list[Outline | ast.stmt] = []
        self._eager, self._starts, self._outline_of, self._is_routed = eager, starts, outline_of, is_routed
        node = copy.copy(definition.node)
        declared = declarations("global", names.globals) + declarations("nonlocal", names.nonlocals)
        declared += f"if 0: {commas(sorted(names.locals))}{_KEPT} = ()"
        node.body = parse_at(declared, node) + self._block(node.body, may_catch=False)
        self.code = definition.compile(node, (*definition.code.co_freevars, TABLE))

    def _is_open(self, statement: ast.stmt) -> bool:
        inside = list(variables.statements_in([statement]))
        return any(s in self._eager for s in inside) or any(s in self._starts for s in inside[1:])

    def _block(self, block: list[ast.stmt], *, may_catch: bool) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for is_open, group in itertools.groupby(block, self._is_open):
            statements = list(group)
            if is_open:
                made += [self._opened(statement, may_catch) for statement in statements]
                continue
            edges = [at for at, statement in enumerate(statements) if not at or statement in self._starts]
            for start, stop in itertools.pairwise([*edges, len(statements)]):
                run = tuple(statements[start:stop])
                part = self._outline_of(run) if _may_compute(run) else None
                made += _inline(run) if part is None else self._call(part, may_catch)
        return made

    def _opened(self, statement: ast.stmt, may_catch: bool) -> ast.stmt:
        (made,) = _inline((statement,))
        if statement in self._eager and not isinstance(made, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            route_calls(made, len(self.table), self._is_routed)
            self.table.append(statement)
        for original, block in zip(variables.blocks(statement), variables.blocks(made), strict=True):
            block[:] = self._block(original, may_catch=may_catch or variables.may_catch(statement))
        return made

    def _call(self, part: Outline, may_catch: bool) -> list[ast.stmt]:
        entry, described = f"{TABLE}[{len(self.table)}]", f"{TABLE}[-1][{len(self.table)}]"
        deleted = variables.deleted(part.run)
        self.table.append(part)
        assign = [f"if {at} not in {_GIVEN}[2]: {name} = {_GIVEN}[{at + 4}]" for at, name in enumerate(part.outputs)]
        lines = [f"try: {_GIVEN} = (), {commas(part.inputs)}", f"except: {_GIVEN} = {described}.arguments()"]
        lines.append(f"{'try: ' * may_catch}{_GIVEN} = {entry}(*{_GIVEN})")
        if may_catch:
            lines += ["except:", *(f" {line}" for line in (f"{_GIVEN} = {described}.salvage()", *assign, "raise"))]
        for name, line in zip(part.outputs, assign, strict=True):
            lines += [line, *[f"else:\n try: del {name}\n except: pass"] * (name in deleted)]
        lines.append(f"if {_GIVEN}[3]: {_KEPT}{len(self.table)} = {_GIVEN}[3]")  # in place of the last iteration's
        for jump in sorted({_JUMPS[type(statement)] for statement in variables.jumps(part.run)}):
            lines.append(f"if {_GIVEN}[0] == {jump!r}: {jump}" + f" {_GIVEN}[1]" * (jump == "return"))
        return parse_at("\n".join([*lines, f"del {_GIVEN}"]), part.run[0])


def _inline(run: Run) -> list[ast.stmt]:
    block = copy.deepcopy(list(run))
    replace_statements(block, lambda statement: None)
    return block


def _may_compute(run: Run) -> bool:
    """Statements that only move values around are no part."""
    work = (ast.Call, ast.BinOp, ast.AugAssign)
    return any(isinstance(node, work) for s in variables.statements_in(run) for node in variables.header(s))
