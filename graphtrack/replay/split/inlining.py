"""From a function that is cut, and the callees that are cut beneath it, to one list of steps."""

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from graphtrack.observe.source import commas
from graphtrack.replay.eager_mark import MARKED
from graphtrack.replay.split import flat_steps, variables
from graphtrack.replay.split.cuts import CallSite, Cut
from graphtrack.replay.split.flat_steps import UNBOUND_AT, CallStep, FlatStep, Invoke, Loop, Prologue, Registers
from graphtrack.replay.split.hoisting import hoist_calls
from graphtrack.replay.split.parts import MIN_OPS
from graphtrack.replay.split.rewrite import TABLE, declarations, parse_at, replace_statements, route_calls
from graphtrack.replay.state.slots import ABSENT

_TEMPORARY = "_graphtrack_"  # the prefix of a variable that is read once


class FlatProgram:
    """`inlined` are the callees to take in. Steps are made last first, so that each knows the next one's number."""

    def __init__(self, root: Cut, inlined: Collection[Cut]) -> None:
        self.registers: Registers = [ABSENT, False]  # as a call begins with them
        self.names = ["", ""]
        self.sites: list[int] = []  # the registers that hold call sites
        self.hidden: set[int] = set()  # registers that no segment reads
        self.eager: set[int] = set()  # the steps that always run for real
        self.codes: list[CodeType] = []
        self.result_at = self.register("result")
        self.steps = [FlatStep(len, frozenset([self.result_at]), frozenset(), [], (), ())]
        self.prologue = _Inliner(self, root, inlined, _Caller(self.result_at, None, [0], (), ())).prologue()

    def register(self, name: str, value: Any = ABSENT) -> int:
        self.registers.append(value)
        self.names.append(name)
        return len(self.names) - 1


class _Caller(NamedTuple):
    value_at: int
    resume_at: int | None
    resumptions: list[int]
    loops: tuple[Loop, ...]
    invokes: tuple[Invoke, ...]


class _Scope(NamedTuple):
    """The steps that a jump goes to, and the loops around a statement."""

    jumps: dict[type, int]
    loops: tuple[Loop, ...]


class _Inliner:
    """Of one function."""

    def __init__(self, program: FlatProgram, cut: Cut, inlined: Collection[Cut], caller: _Caller) -> None:
        assert cut.definition is not None and cut.names is not None and cut.namespace is not None
        self._program, self._cut, self._inlined, self._caller = program, cut, inlined, caller
        self._definition, self._names, self._namespace = cut.definition, cut.names, cut.namespace
        self._at = {name: program.register(name) for name in sorted(cut.names.locals)}
        self._function_at = program.register(cut.code.co_name)
        self._own = [*self._at.values(), self._function_at]
        self._parts = {statement: part for run, (_, part) in cut.parts.items() for statement in run}

    def prologue(self) -> Prologue:
        node, caller = self._definition.node, self._caller
        self._program.codes.append(self._cut.code)
        scope = _Scope({}, caller.loops)
        leave = self._clearing(self._own, caller.resumptions, scope, caller.resume_at)
        scope = scope._replace(jumps={ast.Return: leave})
        first = self._block(node.body, self._compiled(parse_at("return", node.body[-1]), [leave], scope, ()), scope)
        self._program.steps[leave].overwrites = frozenset(self._own)
        bind, parameters = copy.copy(node), variables.parameters(node.args)
        bind.body = parse_at(f"return ({commas(parameters)})", node)
        registers = [self._at[name] for name in parameters]
        code = self._definition.compile(bind)
        return Prologue(self._cut.code, self._namespace, code, registers, self._function_at, first)

    # Statements.

    def _block(self, block: list[ast.stmt], after: int, scope: _Scope) -> int:
        for key, group in itertools.groupby(reversed(block), lambda s: s if self._is_open(s) else self._parts.get(s)):
            run = list(group)[::-1]
            if isinstance(key, ast.stmt):
                after = self._opened(key, after, scope)
                continue
            after = self._compiled(run, [after], scope, self._names.inputs(run))
            if key is not None and key.op_count:
                self._describe(after, run[0], run[-1], is_graphed=key.has_graphs)
        return after

    def _is_open(self, statement: ast.stmt) -> bool:
        return any(inner in self._cut.eager for inner in variables.statements_in([statement]))

    def _opened(self, statement: ast.stmt, after: int, scope: _Scope) -> int:
        site = self._cut.sites.get(statement)
        if isinstance(statement, ast.If):
            arms = [self._block(block, after, scope) for block in (statement.body, statement.orelse)]
            return self._test(statement, arms, scope)
        if isinstance(statement, ast.For | ast.While) and self._cut.ops_in(statement):
            return (self._for if isinstance(statement, ast.For) else self._while)(statement, after, scope)  # type: ignore[arg-type]
        callees = [cut for cut in site.cuts.values() if cut and cut in self._inlined] if site else []
        work = sum(isinstance(node, ast.Call | ast.BinOp) for node in variables.header(statement))
        if site and (callees or MARKED in site.cuts or (work >= MIN_OPS and any(map(site.is_cut, site.cuts)))):
            pieces = hoist_calls(statement, self._names.locals, self._is_routed, self._temporary)
            if pieces[1:]:
                return self._calls(statement, pieces, callees, after, scope)
        at = self._compiled([statement], [after], scope, self._names.inputs([statement]), site)
        self._program.eager.add(at)
        return at

    def _test(self, statement: ast.If | ast.While, arms: list[int], scope: _Scope, number: int | None = None) -> int:
        (test,) = parse_at("if 0: pass", statement)
        test.test, test.body = statement.test, [ast.copy_location(ast.Continue(), statement)]
        scope = scope._replace(jumps={ast.Continue: arms[0]})
        at = self._compiled([test], arms[1:], scope, variables.reads(test), self._cut.sites.get(statement), number)
        self._program.eager.update([at] if statement in self._cut.eager else [])
        return at

    def _while(self, statement: ast.While, after: int, scope: _Scope) -> int:
        test = self._add(len, (), (), [], scope)
        inside = scope._replace(jumps=scope.jumps | {ast.Break: after, ast.Continue: test})
        arms = [self._block(statement.body, test, inside), self._block(statement.orelse, after, scope)]
        return self._test(statement, arms, scope, test)

    def _for(self, statement: ast.For, after: int, scope: _Scope) -> int:
        program, items, item = self._program, self._temporary(), self._temporary()
        own = ahead, rest, kind = [program.register(name) for name in ("layers", "rest", "kind")]
        self._own += own
        program.hidden |= {rest, kind}
        loop = Loop(self._at[items], ahead, rest, kind, self._at[item], self._invoke(statement))
        inside, steps, site = _Scope(scope.jumps, (*scope.loops, loop)), loop.steps, self._cut.sites.get(statement)
        steps["exit"] = self._clearing(own, [self._block(statement.orelse, after, scope)], scope)
        steps["next"] = self._add(loop.next, own, [loop.item_at], following := [steps["exit"]], inside)
        jumps = {ast.Break: self._clearing(own, [after], scope), ast.Continue: steps["next"]}
        body = self._block(statement.body, steps["next"], inside._replace(jumps=scope.jumps | jumps))
        take, header = parse_at(f"_ = {item}\n{items} = _", statement)
        take.targets, header.value = [statement.target], copy.deepcopy(statement.iter)
        steps["body"] = self._compiled([take], [body], inside, variables.reads(take))
        following.append(steps["body"])
        start = functools.partial(loop.start, program.eager)
        steps["start"] = self._add(start, [loop.items_at], own, [steps["next"]], scope)
        if isinstance(call := header.value, ast.Call) and getattr(call.func, "id", "") in (
            "enumerate",
            "zip",
            "reversed",
        ):
            self._pass_to(flat_steps.listed, call)
        steps["header"] = self._compiled([header], [steps["start"]], scope, variables.reads(header), site)
        if statement in self._cut.eager or not flat_steps.calls_its_item(statement):
            program.eager |= {steps["header"], steps["start"], steps["next"], steps["body"]}
        return steps["header"]

    def _calls(
        self, statement: ast.stmt, pieces: list[tuple[Any, bool]], callees: list[Cut], after: int, scope: _Scope
    ) -> int:
        """A statement whose calls are steps of their own."""
        program, site, value = self._program, self._cut.sites[statement], self._temporary()
        calls = [piece for piece, is_call in pieces if is_call]
        invoke = self._invoke(statement if calls[1:] else calls[0])
        resume_at, resumptions = program.register("resume"), list[int]()
        caller = _Caller(self._at[value], resume_at, resumptions, scope.loops, (*self._caller.invokes, invoke))
        prologues = {id(cut.code): _Inliner(program, cut, self._inlined, caller).prologue() for cut in callees}
        changing = self._cut.eager[statement].path  # a variable that a segment could not be given
        for piece, is_call in reversed(pieces):
            if is_call:
                (name,), packed = variables.writes(piece), self._temporary()
                after = self._compiled(parse_at(f"{name} = {value}", piece), [after], scope, {value})
                resumptions.append(after)
                invoke = self._invoke(piece)  # its code tells this step from the statement's others
                step = CallStep(
                    len(program.steps), after, self._at[packed], caller.value_at, resume_at, site, prologues, invoke
                )
                entries = [after, *(prologue.first_step for prologue in prologues.values())]
                bound = [at for each in prologues.values() for at in (*each.parameters, each.function_at)]
                after = self._add(step, [step.packed_at], [step.value_at, resume_at, *bound], entries, scope)
                program.steps[after].code, program.steps[after].site = invoke.__code__, site
                self._describe(after, statement, statement)
                piece.targets[0].id = packed
                self._pass_to(flat_steps.pack, piece.value)
            after = self._compiled([piece], [after], scope, variables.reads(piece), site)
            if changing in variables.reads(piece):
                program.eager.update([after, *program.steps[after].successors[:is_call]])
            if any(isinstance(node, ast.BinOp | ast.AugAssign) for node in ast.walk(piece)):
                self._describe(after, statement, statement)
        return after

    # Steps.

    def _add(
        self, run: Callable[[Registers], int], reads: Iterable[int], overwrites: Iterable[int], successors: list[int],
        scope: _Scope, number: int | None = None,
    ) -> int:  # fmt: skip
        steps = self._program.steps
        number = len(steps) if number is None else number
        steps[number : number + 1] = [
            FlatStep(run, frozenset(reads), frozenset(overwrites), successors, scope.loops, self._caller.invokes)
        ]
        return number

    def _describe(self, at: int, first: ast.stmt, last: ast.stmt, *, is_graphed: bool = False) -> None:
        step = self._program.steps[at]
        step.where, step.is_graphed = (self._cut.name, first.lineno, last.end_lineno or last.lineno), is_graphed

    def _clearing(self, unbound: list[int], successors: list[int], scope: _Scope, resume: int | None = None) -> int:
        run = functools.partial(flat_steps.clear, unbound, successors[0] if resume is None else 0, resume)
        return self._add(run, [] if resume is None else [resume], unbound, successors, scope)

    def _compiled(
        self, run: list[ast.stmt], successors: list[int], scope: _Scope, reads: Iterable[str],
        site: CallSite | None = None, number: int | None = None,
    ) -> int:  # fmt: skip
        """The statements as a function, which loads its variables from the registers and stores them back."""
        at, body, unbound = self._at, copy.deepcopy(run), f"{TABLE}[{UNBOUND_AT}]"
        loaded, leaving = sorted(at.keys() & reads), set(variables.jumps(body))
        stored = sorted(at.keys() & {name for s in variables.statements_in(run) for name in variables.writes(s)})
        if site is not None:
            self._program.sites.append(self._program.register("", site))
            route_calls(body[0], self._program.sites[-1], self._is_routed)

        def jump(statement: ast.stmt) -> list[ast.stmt] | None:
            if statement not in leaving:
                return None
            made = parse_at(
                f"{TABLE}[{self._caller.value_at}] = None\nreturn {scope.jumps[type(statement)]}", statement
            )
            made[0].value = getattr(statement, "value", None) or made[0].value
            return made if isinstance(statement, ast.Return) else made[1:]

        ends = isinstance(run[-1], ast.Return | ast.Break | ast.Continue | ast.Raise)
        targets = [*successors[ends:], *sorted({scope.jumps[type(statement)] for statement in leaving})]
        replace_statements(body, jump)
        lines = [declarations("global", self._names.globals), f"if 0: {commas(stored + loaded)}_graphtrack_ = ()"]
        for name in loaded:
            lines += [f"{name} = {TABLE}[{at[name]}]", f"if {name} is {unbound}: del {name}"]
            lines += [f"{TABLE}[{at[name]}] = {unbound}"] * name.startswith(_TEMPORARY)
        lines += [f"try: return {successors[0]}", "finally:", " pass"]
        for name in stored:
            otherwise = f"{TABLE}[{at[name]}] = {unbound}" if name in loaded else "pass"
            lines += [f" try: {TABLE}[{at[name]}] = {name}", f" except: {otherwise}"]
        (node,) = parse_at(f"def _graphtrack_step({TABLE}):\n " + "\n ".join(lines), run[0])
        node.body[-1].body[:0] = body
        code = self._definition.compile(node, self._cut.code.co_freevars)
        read = [at[name] for name in loaded] + [self._function_at] * bool(code.co_freevars)
        overwritten = [at[name] for name in variables.certain_writes(run) if name in at]
        overwritten += [self._caller.value_at] * isinstance(run[-1], ast.Return)
        number = self._add(self._function(code), read, overwritten, targets, scope, number)
        self._program.steps[number].code, self._program.steps[number].site = code, site
        return number

    def _function(self, code: CodeType) -> Callable[..., Any]:
        if code.co_freevars:
            return functools.partial(flat_steps.with_cells, code, self._function_at)
        return FunctionType(code, self._namespace)

    def _invoke(self, where: ast.stmt) -> Invoke:
        (node,) = parse_at("def _graphtrack_call(callee, args, kwargs): return callee(*args, **kwargs)", where)
        return self._function(self._definition.compile(node))

    def _temporary(self) -> str:
        name = f"{_TEMPORARY}{len(self._program.names)}"
        self._at[name] = self._program.register("value")
        self._own.append(self._at[name])
        return name

    def _pass_to(self, helper: Callable[..., Any], call: ast.Call) -> None:
        """Make `f(x)` into `helper(f, x)`."""
        (found,) = parse_at(f"{TABLE}[{self._program.register('', helper)}]", call)
        call.args, call.func = [call.func, *call.args], found.value

    def _is_routed(self, callee: ast.expr) -> bool:
        is_helper = isinstance(callee, ast.Subscript) and getattr(callee.value, "id", "") == TABLE
        return not is_helper and self._cut.may_be_routed(callee)
