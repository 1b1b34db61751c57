"""Which variables a run of statements needs and leaves, and which statements cannot leave their function's frame."""

import ast
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from graphtrack.replay.split.definitions import Definition

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_TRIES = (ast.Try, ast.TryStar)
# These are done with a generator or a `key` when they return.
_CONSUMERS = {"all", "any", "dict", "list", "max", "min", "next", "set", "sorted", "sum", "tuple"}
_ORDERING = {"max", "min", "sorted"}


class Exits(NamedTuple):
    """The variables that are live where a statement may jump to."""

    breaking: frozenset[str] = frozenset()
    continuing: frozenset[str] = frozenset()
    raising: frozenset[str] = frozenset()  # or returning


def blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements that a compound statement runs in its own frame."""
    if isinstance(statement, _DEFINITIONS):
        return []
    clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    found = (getattr(clause, field, []) for clause in clauses for field in ("body", "orelse", "finalbody"))
    return [block for block in found if block]


def statements_in(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """At any depth, outer ones first."""
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from statements_in(inner)


def header(node: ast.AST) -> Iterator[ast.AST]:
    """A statement's nodes, without those of the statements in its blocks, or of a function's body."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt) and not (isinstance(node, ast.Lambda) and child is node.body):
            yield from header(child)


def jumps(block: Iterable[ast.stmt], *, in_loop: bool = False) -> Iterator[ast.stmt]:
    """The `return`, `break` and `continue` statements that leave `block`."""
    for statement in block:
        if isinstance(statement, ast.Return) or (isinstance(statement, ast.Break | ast.Continue) and not in_loop):
            yield statement
        is_loop = isinstance(statement, ast.For | ast.While)
        for at, inner in enumerate(blocks(statement)):
            yield from jumps(inner, in_loop=in_loop or (is_loop and not at))


def may_catch(statement: ast.stmt) -> bool:
    """Whether its function may go on after an exception in it. Torch's context managers swallow none."""
    if isinstance(statement, ast.With):
        return not all(ast.unparse(item.context_expr).startswith("torch.") for item in statement.items)
    return isinstance(statement, _TRIES)


def reads(node: ast.AST) -> set[str]:
    """The names that a statement's header, or an expression, may read from its function."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else _meant_by(node)
    is_scope = isinstance(node, _DEFINITIONS)
    found = {n for c in ast.iter_child_nodes(node) if is_scope or not isinstance(c, ast.stmt) for n in reads(c)}
    if isinstance(node, _COMPREHENSIONS):
        own = {name.id for each in node.generators for name in ast.walk(each.target) if isinstance(name, ast.Name)}
        return found - own | reads(node.generators[0].iter)
    if isinstance(node, ast.Lambda):
        return found - set(parameters(node.args)) | reads(node.args)
    if is_scope:
        found |= {meant for name in ast.walk(node) if isinstance(name, ast.Name) for meant in _meant_by(name)}
    return found | {node.target.id} if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) else found


def _meant_by(name: ast.Name) -> set[str]:
    return {name.id, "__class__"} if name.id == "super" else {name.id}


def parameters(arguments: ast.arguments) -> list[str]:
    found = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument.arg for argument in found if argument is not None]


def writes(statement: ast.stmt) -> set[str]:
    """The names that a statement's header may bind or delete."""
    nodes = list(header(statement))
    inner = {id(name) for node in nodes if isinstance(node, ast.comprehension) for name in ast.walk(node.target)}
    found: set[str | None] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and id(node) not in inner:
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            found.add(node.name)
        elif isinstance(node, ast.MatchMapping):
            found.add(node.rest)
    return set(filter(None, found))


def _overwrites(statement: ast.stmt) -> set[str]:
    """Those of its `writes` that are certain."""
    uncertain = {node.target.id for node in header(statement) if isinstance(node, ast.NamedExpr)}
    is_declaration = isinstance(statement, ast.AnnAssign) and statement.value is None
    return set() if is_declaration else writes(statement) - uncertain


def certain_writes(run: Sequence[ast.stmt]) -> set[str]:
    """Names that are bound by whichever way the run ends, unless it raises."""
    straight = itertools.takewhile(lambda statement: not any(jumps([statement])), run)
    return {name for statement in straight if not blocks(statement) for name in _overwrites(statement)}


class Variables:
    """Of one function."""

    def __init__(self, definition: Definition) -> None:
        node, free = definition.node, set(definition.code.co_freevars)
        self.statements = list(statements_in(node.body))
        self.globals = sorted({name for s in self.statements if isinstance(s, ast.Global) for name in s.names})
        self.nonlocals = sorted({name for s in self.statements if isinstance(s, ast.Nonlocal) for name in s.names})
        bindings = Counter([*parameters(node.args), *(name for s in self.statements for name in writes(s))])
        self.locals = frozenset(bindings.keys() - free - set(self.globals))
        self._all = self.locals | free
        # A part works on copies of variables, so it must not see or make a difference between a copy and its cell.
        constants = {name for name in parameters(node.args) if bindings[name] == 1}
        captured = {s: (_captured(s, self._all) & self._all) - constants for s in self.statements}
        shared = frozenset(name for names in captured.values() for name in names)
        volatile = definition.rebindable.union(*map(_assigned_later, self.statements)) & self._all
        self.can_move_whole = not (volatile | shared) & free
        self.pinned = {
            s for s in self.statements
            if captured[s] or writes(s) & shared or (reads(s) | writes(s)) & volatile or isinstance(s, _DEFINITIONS)
            or (isinstance(s, _TRIES) and s.finalbody and any(jumps([s])))
        }  # fmt: skip
        self._after: dict[ast.stmt, tuple[frozenset[str], Exits]] = {}
        self._live(node.body, frozenset(), Exits(raising=shared), self._after)

    def inputs(self, run: Sequence[ast.stmt]) -> list[str]:
        """They include what it may unbind, or else leaving that alone could not be told from deleting it."""
        return sorted((self._live(run, frozenset(), Exits(), {}) | deleted(run) & self._live_after(run)) & self._all)

    def outputs(self, run: Sequence[ast.stmt]) -> list[str]:
        written = {name for statement in statements_in(run) for name in writes(statement)}
        freed = deleted([statement for statement in statements_in(run) if isinstance(statement, ast.Delete)])
        return sorted(written & (self._live_after(run) | freed) & self.locals)

    def _live_after(self, run: Sequence[ast.stmt]) -> frozenset[str]:
        (after, exits), kinds = self._after[run[-1]], set(map(type, jumps(run)))
        live = after | exits.raising
        live |= exits.breaking if ast.Break in kinds else set()
        return live | (exits.continuing if ast.Continue in kinds else set())

    def _live(
        self, block: Sequence[ast.stmt], live: frozenset[str], exits: Exits,
        after: dict[ast.stmt, tuple[frozenset[str], Exits]],
    ) -> frozenset[str]:  # fmt: skip
        """The variables that are live before `block`, given those that are live after it."""
        for statement in reversed(block):
            after[statement] = live, exits
            match statement:
                case ast.Return() | ast.Raise():
                    live = frozenset()
                case ast.Break() | ast.Continue():
                    live = exits.breaking if isinstance(statement, ast.Break) else exits.continuing
                case ast.If(_, body, orelse):
                    live = self._live(body, live, exits, after) | self._live(orelse, live, exits, after)
                case ast.For(body=body, orelse=orelse) | ast.While(body=body, orelse=orelse):
                    tested = reads(statement.test if isinstance(statement, ast.While) else statement.target)
                    head = self._live(orelse, live, exits, after) | tested
                    for _ in range(2):  # the second time, with what the next iteration needs
                        inner = self._live(body, head, exits._replace(breaking=live, continuing=head), after)
                        head |= inner - _overwrites(statement)
                    live = head
                case ast.With(_, body):
                    inside = exits._replace(raising=exits.raising | live) if may_catch(statement) else exits
                    live = self._live(body, live, inside, after) - _overwrites(statement)
                case ast.Try(body, handlers, orelse, final) | ast.TryStar(body, handlers, orelse, final):
                    inside = exits
                    if final:
                        live = self._live(final, live.union(*exits), exits, after)
                        inside = exits._replace(raising=live)
                    caught = inside.raising.union(*(self._live(h.body, live, inside, after) for h in handlers))
                    caught |= reads(statement)
                    live = self._live(orelse, live, inside, after)
                    live = self._live(body, live, inside._replace(raising=caught), after)
                case ast.Match(_, cases):
                    live = live.union(*(self._live(case.body, live, exits, after) for case in cases))
                case _:
                    live -= _overwrites(statement)
            live |= reads(statement) | exits.raising
        return live


def deleted(run: Sequence[ast.stmt]) -> set[str]:
    """The names that it may unbind, by `del` or at the end of a handler."""
    statements = list(statements_in(run))
    caught = {handler.name for s in statements if isinstance(s, _TRIES) for handler in s.handlers if handler.name}
    return caught | {name for s in statements if isinstance(s, ast.Delete) for name in writes(s)}


def _captured(statement: ast.stmt, variables: frozenset[str]) -> set[str]:
    """The names that a closure, made by this statement, could read after it."""
    if isinstance(statement, _DEFINITIONS):
        return reads(statement)
    nodes = list(header(statement))
    calls = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") not in variables)
    done = {id(argument) for call in calls for argument in _consumed(call)}
    closures = [node for node in nodes if isinstance(node, ast.Lambda | ast.GeneratorExp) and id(node) not in done]
    return {name for node in closures for name in reads(node)}


def _assigned_later(statement: ast.stmt) -> set[str]:
    """A generator's `:=` binds a variable of the function, whenever it is advanced."""
    generators = (node for node in header(statement) if isinstance(node, ast.GeneratorExp))
    return {node.target.id for each in generators for node in header(each) if isinstance(node, ast.NamedExpr)}


def _consumed(call: ast.Call) -> list[ast.expr]:
    """A method called `set` or `list` may well keep its argument, and `max` may return its second."""
    name, method = getattr(call.func, "id", ""), getattr(call.func, "attr", "")
    first = call.args[:1] if name in _CONSUMERS or method == "join" else []
    keys = [keyword.value for keyword in call.keywords if keyword.arg == "key" and name in _ORDERING]
    return [argument for argument in first if isinstance(argument, ast.GeneratorExp)] + keys
