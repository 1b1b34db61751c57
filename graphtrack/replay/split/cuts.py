"""The tree of functions on the way to a call's obstacles: where each is cut, and what its eager statements call."""

import ast
import builtins
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any, Protocol

from graphtrack.compat import nn_modules
from graphtrack.liveness.records import Site
from graphtrack.observe.sites import PACKAGE, is_library, site_at
from graphtrack.replay.eager_mark import MARKED
from graphtrack.replay.obstacle import Obstacle, Stack
from graphtrack.replay.split import rewrite, sourceless, variables
from graphtrack.replay.split.callees import CALL_MODULE, instantiate, resolve
from graphtrack.replay.split.definitions import definition_of, original_of, position_of
from graphtrack.replay.split.parts import Context, Part
from graphtrack.replay.split.rewrite import KEEP, TABLE, UNBOUND, Driver, Outline, Run
from graphtrack.replay.state.snapshot import Subject

_NO_DRIVER: Any = (type(None), object(), None, None, [])
_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}


def _can_cut(code: CodeType) -> bool:
    """Of libraries' functions, only layers and decorators: the others do their own bookkeeping, and few ops."""
    return not is_library(code.co_filename) or nn_modules.only_passes_calls_on(code)


def _is_observer(code: CodeType) -> bool:
    return code.co_filename.startswith(PACKAGE) and is_library(code.co_filename) and code is not MARKED


class Joined(Protocol):
    """A function that runs with its callees inlined."""

    inlined: Collection["Cut"]
    sites: Collection["CallSite"]  # whose plain callees run inside its graphs
    has_failed: bool

    def __call__(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any: ...
    def parts(self) -> list[Part]: ...
    def bypass_idle_parts(self) -> None: ...


class Cut:
    """One function with usable source, as it is called from one statement."""

    def __init__(self, code: CodeType, context: Context) -> None:
        self.code, self.definition = code, definition_of(code)
        self.eager: dict[ast.stmt, Obstacle] = {}
        self.parts: dict[Run, tuple[Outline, Part]] = {}
        self.sites: dict[ast.stmt | None, CallSite] = {}  # with no source, all calls share one
        self._context, self._starts = context, set[ast.stmt]()
        self.names = variables.Variables(self.definition) if self.definition else None
        self._idle: set[Run] = set()  # parts that run inside the driver
        self._last: tuple[Callable[[], Any], Any, Any, Any, list[FunctionType]] = _NO_DRIVER
        self._driver: tuple[CodeType, CellType] | None = None
        self.namespace: dict[str, Any] | None = None
        self.name = code.co_qualname.rpartition("<locals>.")[2]
        self.chain: Joined | None = None
        self._failed_at = -1  # how many statements were eager in it and beneath it when its last chain gave up

    def driver(self, function: FunctionType) -> Callable[..., Any]:
        """What does `function`'s work, with its defaults and its cells."""
        last, built, defaults, keywords, made = self._last
        is_same = built is self._driver and last() is function and self.chain is None
        if is_same and defaults is function.__defaults__ and keywords is function.__kwdefaults__:
            return made[0]
        if self.definition is None:
            return sourceless.rerouted(function, self._site(None))
        self.namespace = function.__globals__ if self.namespace is None else self.namespace
        if function.__globals__ is not self.namespace:
            return function
        if (chain := self.chain) is not None:
            if not chain.has_failed:
                return MethodType(chain, function)
            self.chain = None
            for cut in (self, *chain.inlined):  # a shorter chain would meet the same
                cut._failed_at = cut._eager_count()
            self._context.cuts += 1
        code, table = built = self._driver or self._build(function.__globals__)
        made = [instantiate(code, function, table)]
        last = weakref.ref(function, lambda _: made.clear())  # its cells must not outlive it
        self._last = last, built, function.__defaults__, function.__kwdefaults__, made
        return made[0]

    def _build(self, namespace: dict[str, Any]) -> tuple[CodeType, CellType]:
        definition, names, cuts, old, parts = self.definition, self.names, self._context.cuts, self.parts, {}
        assert definition is not None and names is not None

        def outline_of(run: Run) -> Outline | None:
            parts[run] = old.get(run) or self._part(rewrite.outline(definition, names, run), namespace)
            return None if run in idle else parts[run][0]

        eager, starts, idle = {*self.eager}, {*self._starts}, self._idle
        eager |= names.pinned if eager or starts or not names.can_move_whole else set()
        driver = Driver(definition, names, eager, starts, outline_of, self.may_be_routed)
        table = [parts[each.run][1] if isinstance(each, Outline) else self._site(each) for each in driver.table]
        self.parts, built = parts, (driver.code, CellType([*table, driver.table]))
        self._driver = built if cuts == self._context.cuts else None  # another thread may have cut it meanwhile
        return built

    def may_be_routed(self, callee: ast.expr) -> bool:
        """A builtin has no ops to graph, and guards find `getattr` and its like by how the call is spelled."""
        if not isinstance(callee, ast.Name) or not hasattr(builtins, callee.id) or self.names is None:
            return True
        return callee.id in (*self.names.locals, *self.code.co_freevars) or callee.id in (self.namespace or ())

    def _part(self, outline: Outline, namespace: dict[str, Any]) -> tuple[Outline, Part]:
        function = FunctionType(outline.code, namespace)
        function.__kwdefaults__ = {KEEP: rewrite.keep}
        first, last = outline.run[0].lineno, outline.run[-1].end_lineno
        name = f"{self.name}, " + (f"line {first}" if first == last else f"lines {first}-{last}")
        return outline, Part(Subject(function, name, (UNBOUND, *outline.inputs), is_part=True), self, self._context)

    def _site(self, statement: ast.stmt | None) -> "CallSite":
        return self.sites.get(statement) or self.sites.setdefault(statement, CallSite(self._context))

    def line_of(self, statement: ast.stmt) -> Site:
        return site_at(self.code.co_filename, statement.lineno, self.code.co_name)

    def parts_in(self, statement: ast.stmt | None = None) -> Iterator[Part]:
        """Those of its callees too. Without a statement, in the whole function."""
        inside = None if statement is None else set(variables.statements_in([statement]))
        yield from (part for run, (_, part) in self.parts.items() if inside is None or run[0] in inside)
        for own, site in list(self.sites.items()):
            yield from site.parts() if inside is None or own in inside else ()
        yield from self.chain.parts() if self.chain is not None and inside is None else ()

    def ops_in(self, statement: ast.stmt) -> int:
        return sum(part.op_count for part in self.parts_in(statement))

    def flat_sites(self) -> list["CallSite"]:
        """Those of simple statements."""
        return [site for own, site in list(self.sites.items()) if own is not None and not variables.blocks(own)]

    @property
    def is_idle(self) -> bool:
        """Whether all of it has run, and none of it is worth a graph."""
        sites = [site for own, site in self.sites.items() if own is None or self._routes_calls(own)]
        has_run = self._driver is not None and self.chain is None
        return has_run and all(part.is_idle for _, part in self.parts.values()) and all(s.is_idle for s in sites)

    def _routes_calls(self, statement: ast.stmt) -> bool:
        return any(isinstance(node, ast.Call) and self.may_be_routed(node.func) for node in variables.header(statement))

    def bypass_idle_parts(self) -> None:
        if self.chain is not None:
            self.chain.bypass_idle_parts()
        elif not (idle := {run for run, (_, part) in self.parts.items() if part.is_idle}) <= self._idle:
            self._idle, self._driver = idle, None

    # Inlining.

    def _eager_count(self) -> int:
        below = (node for site in list(self.sites.values()) for node in site.walk() if isinstance(node, Cut))
        return sum(len(cut.eager) for cut in (self, *below))

    @property
    def may_be_joined(self) -> bool:
        return self._failed_at < 0 or self._eager_count() > self._failed_at

    def join(self, chain: Joined) -> None:
        self.chain = chain
        self._context.cuts += 1
        for cut in (self, *chain.inlined):
            cut.forget_parts()
        for site in chain.sites:
            for callee in (cut for cut in site.cuts.values() if cut is not None and not cut.eager):
                callee.forget_parts()
            for part in site.wholes.values():
                part.forget()

    def forget_parts(self) -> None:
        self._idle, self._driver, self._last = set(), None, _NO_DRIVER
        for _, part in self.parts.values():
            part.forget()

    # Cutting.

    def mark(self, stack: Stack, obstacle: Obstacle) -> bool:
        if self.names is None:
            self._site(None).mark(stack[1:], obstacle)
            return True
        line, column = position_of(*stack[0])
        around = (
            s for s in reversed(self.names.statements)
            if (s.lineno, min(s.col_offset, column if column < 0 else s.col_offset)) <= (line, column)
            <= (s.end_lineno, s.end_col_offset)
        )  # fmt: skip
        if (statement := next(around, None)) is None:
            return False
        self._site(statement).mark(stack[1:], obstacle)
        return self._run_eagerly([statement], obstacle)

    def mark_variable(self, part: Part, name: str, obstacle: Obstacle) -> bool:
        readers = []
        for statement in self._run_of(part) if name in part.subject.parameters else ():
            readers += [inner for inner in variables.statements_in([statement]) if name in variables.reads(inner)]
            if name in variables.writes(statement):
                break
        return self._run_eagerly(readers, obstacle)

    def divide(self, part: Part, obstacle: Obstacle) -> bool:
        """Nothing says where the obstacle is, so find out by halves."""
        run = self._run_of(part)
        if not run[1:]:
            return self._run_eagerly(list(run), obstacle)
        self._starts.add(run[len(run) // 2])
        return self._run_eagerly([], obstacle, is_changed=True)

    def _run_of(self, part: Part) -> Run:
        return next((run for run, (_, own) in self.parts.items() if own is part), ())

    def _run_eagerly(self, statements: list[ast.stmt], obstacle: Obstacle, *, is_changed: bool = False) -> bool:
        if new := [statement for statement in statements if statement not in self.eager]:
            self.eager = self.eager | dict.fromkeys(new, obstacle)
        if new or is_changed:
            self._context.cuts += 1
            self._driver = None
        return bool(statements) or is_changed


class CallSite:
    """Given what an eager statement is about to call, it returns what to call in its place."""

    def __init__(self, context: Context) -> None:
        self.cuts: dict[CodeType, Cut | None] = {}  # None for a function that runs as it is
        self.wholes: dict[CodeType, Part] = {}  # callees that have no source to cut, or no need yet
        self._context, self._is_marked, self._has_run = context, False, False
        self._known: dict[int, tuple[CodeType, Cut | Part | None]] = {}  # by `id`, since hashing code is slow

    def __call__(self, callee: Any) -> Any:
        self._has_run = True
        if (kind := type(callee)) is BuiltinFunctionType or kind is type:
            return callee
        function, instance = (callee, ()) if kind is FunctionType else resolve(callee)
        if function is None:
            is_partial = kind is functools.partial
            return functools.partial(self(callee.func), *callee.args, **callee.keywords) if is_partial else callee
        is_hooked = function is CALL_MODULE and self._is_marked and not nn_modules.is_compiled(instance[0])
        if is_hooked and (hooked := _hooked_call()):
            return MethodType(instantiate(hooked, nn_modules.call_with_hooks, CellType([self])), *instance)
        _, target = self._known.get(id(function.__code__)) or self._meet(function.__code__)
        if target is None:
            return callee
        if isinstance(target, Cut):
            return MethodType(target.driver(function), *instance) if instance else target.driver(function)
        return functools.partial(target, function, *instance)

    def is_cut(self, code: CodeType) -> bool:
        """Whether a callee with this code may lead to an obstacle."""
        if (code := original_of(code)) not in self.cuts:
            return code is CALL_MODULE.__code__ and self._is_marked
        return (cut := self.cuts[code]) is None or cut.definition is None or bool(cut.eager)

    def _meet(self, found: CodeType) -> tuple[CodeType, Cut | Part | None]:
        code = original_of(found)
        if code not in self.cuts and not is_library(code.co_filename) and (cut := Cut(code, self._context)).definition:
            self.cuts = self.cuts | {code: cut}
        target: Cut | Part | None = self.cuts.get(code)
        if code not in self.cuts and sourceless.may_be_graphed(code):
            subject = Subject(
                operator.call, code.co_qualname, ("function", *code.co_varnames[: code.co_argcount]), is_part=True
            )
            target = self.wholes.get(code) or Part(subject, self, self._context)
            self.wholes = self.wholes | {code: target}
        return self._known.setdefault(id(found), (found, target))

    # Cutting.

    def mark(self, stack: Stack, obstacle: Obstacle) -> bool:
        while stack and (stack[0][0].co_name in _COMPREHENSIONS or nn_modules.is_call_machinery(stack[0][0])):
            stack = stack[1:]
        if not stack or _is_observer(stack[0][0]):
            return False
        if (cut := self._open(original_of(stack[0][0]))) is not None:
            cut.mark(stack, obstacle)
        return True

    def mark_variable(self, part: Part, name: str, obstacle: Obstacle) -> bool:
        return False

    def divide(self, part: Part, obstacle: Obstacle) -> bool:
        for code in [code for code, whole in self.wholes.items() if whole is part]:
            self._open(code)
        return True

    def _open(self, code: CodeType) -> Cut | None:
        self._is_marked = True
        if code not in self.cuts:
            self.wholes = {other: part for other, part in self.wholes.items() if other != code}
            if code is not CALL_MODULE.__code__:
                self.cuts = self.cuts | {code: Cut(code, self._context) if _can_cut(code) else None}
            self._context.cuts += 1
            self._known = {}
        return self.cuts.get(code)

    @property
    def leads_to_a_cut(self) -> bool:
        return any(cut is not None and cut.eager for cut in self.cuts.values())

    def parts(self) -> Iterator[Part]:
        yield from self.wholes.values()
        for cut in filter(None, self.cuts.values()):
            yield from cut.parts_in()

    @property
    def is_idle(self) -> bool:
        callees = *self.cuts.values(), *self.wholes.values()
        return self._has_run and all(each is None or each.is_idle for each in callees)

    def bypass_idle_callees(self, inlined: Collection[Cut]) -> None:
        for key, (code, target) in list(self._known.items()):
            if target is not None and target not in inlined and target.is_idle:
                self._known[key] = code, None

    def walk(self) -> Iterator["Cut | CallSite"]:
        yield self
        for cut in filter(None, self.cuts.values()):
            yield cut
            for site in list(cut.sites.values()):
                yield from site.walk()


@functools.cache
def _hooked_call() -> CodeType | None:
    """How torch calls a module that has hooks, but with its forward and each hook going through one call site."""
    if (definition := definition_of(nn_modules.call_with_hooks.__code__)) is None:
        return None
    for statement in [node for node in ast.walk(definition.node) if isinstance(node, ast.stmt)]:
        rewrite.route_calls(statement, 0, lambda callee: getattr(callee, "id", "") in nn_modules.CALLEES_OF_A_CALL)
    return definition.compile(definition.node, (TABLE,))
