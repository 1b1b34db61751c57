"""Inlined functions as one list of steps over one list of registers, so that a call can go on from any step.

A step takes the registers and returns the number of the next step, or 0 at the end. In a segment, where a graph may
stand for it, a step may decline: it returns its own number negated, and is then run for real.
"""

import ast
import functools
import sys
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from types import CodeType, FunctionType, TracebackType
from typing import Any

from torch import nn

from graphtrack.replay.split.callees import instantiate, resolve
from graphtrack.replay.split.cuts import CallSite
from graphtrack.replay.split.definitions import original_of
from graphtrack.replay.state.slots import ABSENT

Registers = list[Any]
Invoke = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]  # calls, from a line of the user's
UNBOUND_AT, IN_SEGMENT_AT = 0, 1  # the registers that hold `ABSENT`, and whether a step may decline
_MOST_LAYERS = 1024


class _End:
    """Follows a loop's last item."""


@dataclass(eq=False, slots=True)
class FlatStep:
    run: Callable[[Registers], int]
    reads: frozenset[int]
    overwrites: frozenset[int]
    successors: list[int]
    loops: tuple["Loop", ...]  # around it, through all of its callers
    callers: tuple[Invoke, ...]  # outermost first
    code: CodeType | None = None  # that it shows in a stack
    where: tuple[str, int, int] | None = None  # a function's name and the lines, if it has any work of its own
    is_graphed: bool = False  # it was a part with a graph before it was inlined
    site: CallSite | None = None  # that its callees go through when it runs for real


def advance(steps: list[FlatStep], registers: Registers, at: int, allowed: Container[int]) -> int:
    """Run the step `at`, and those after it for as long as they are `allowed`."""
    try:
        while (after := steps[at].run(registers)) in allowed:
            at = after
    except Exception as error:
        own = error.__traceback__
        for invoke in reversed(steps[at].callers if own else ()):  # the frames that inlining has left out
            frame = invoke(sys._getframe, (), {})
            own.tb_next = TracebackType(own.tb_next, frame, frame.f_lasti, frame.f_lineno)  # type: ignore[union-attr]
        own = frame = None  # type: ignore[assignment]
        raise
    return after


def live_registers(steps: list[FlatStep]) -> list[frozenset[int]]:
    """Before each step."""
    live, is_changed = [step.reads for step in steps], True
    while is_changed:
        is_changed = False
        for at, step in enumerate(steps):  # they were made last first
            found = frozenset().union(*(live[after] for after in step.successors)) - step.overwrites | step.reads
            is_changed, live[at] = is_changed or found != live[at], found
    return live


def clear(unbound: list[int], after: int, resume: int | None, registers: Registers) -> int:
    """The end of a loop, or of a function, whose caller has left in `resume` where it goes on."""
    for at in unbound:
        registers[at] = ABSENT
    return after if resume is None else registers[resume]


def with_cells(code: CodeType, function_at: int, registers: Registers) -> int:
    return instantiate(code, registers[function_at])(registers)  # type: ignore[no-any-return]


def pack(callee: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return callee, args, kwargs


@dataclass(frozen=True, slots=True)
class Prologue:
    """How an inlined function is entered. `bind` has its signature, and returns its arguments."""

    code: CodeType
    namespace: dict[str, Any]
    bind: CodeType
    parameters: list[int]
    function_at: int
    first_step: int

    def enter(self, registers: Registers, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        for at, value in zip(self.parameters, instantiate(self.bind, function)(*args, **kwargs), strict=True):
            registers[at] = value
        registers[self.function_at] = function
        return self.first_step


@dataclass(frozen=True, slots=True)
class CallStep:
    """Goes into an inlined callee, or makes the call."""

    number: int
    after: int
    packed_at: int
    value_at: int
    resume_at: int
    site: CallSite
    prologues: dict[int, Prologue]  # by the `id` of the callee's code
    invoke: Invoke

    def __call__(self, registers: Registers) -> int:
        callee, args, kwargs = registers[self.packed_at]
        function, instance = resolve(callee)
        prologue = function and (
            self.prologues.get(id(function.__code__)) or self.prologues.get(id(original_of(function.__code__)))
        )
        if function and prologue and function.__globals__ is prologue.namespace:
            registers[self.packed_at], registers[self.resume_at] = ABSENT, self.after
            return prologue.enter(registers, function, (*instance, *args), kwargs)
        if not registers[IN_SEGMENT_AT]:
            callee = self.site(callee)
        elif isinstance(callee, functools.partial) or (function and self.site.is_cut(function.__code__)):
            return -self.number
        registers[self.value_at], registers[self.packed_at] = self.invoke(callee, args, kwargs), ABSENT
        return self.after


def _is_fixed(items: Any) -> bool:
    """Whether its items can be taken ahead of their turn. A list may change while a loop goes over it."""
    is_layers = getattr(type(items), "__iter__", None) in (nn.ModuleList.__iter__, nn.Sequential.__iter__)
    return (is_layers or type(items) in (tuple, range)) and len(items) <= _MOST_LAYERS


def listed(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The call of a loop's header, such as `enumerate(layers)`."""
    sources = args[:1] if callee is enumerate else args if callee is zip or callee is reversed else ()
    if (
        sources and all(map(_is_fixed, sources)) and not (kwargs and len({*map(len, sources)}) > 1)
    ):  # else `strict` raises, but only at the end
        return tuple(callee(*args, **kwargs))
    return callee(*args, **kwargs)


@dataclass(frozen=True, slots=True)
class Loop:
    """A `for` loop. Where it goes over layers, a segment is given those that it will need, and runs on into them.

    They are `ahead`, and the others are in `rest`. For any other loop, `rest` has its iterator.
    """

    items_at: int
    ahead_at: int
    rest_at: int
    kind_at: int  # the type of the present item
    item_at: int
    invoke: Invoke
    steps: dict[str, int] = field(default_factory=dict)  # "header", "start", "next", "body" and "exit"

    def start(self, eager: set[int], registers: Registers) -> int:
        items = registers[self.items_at]
        found = tuple(items) if _is_fixed(items) else ()
        if any(isinstance(part, nn.Module) for item in found for part in (item if type(item) is tuple else (item,))):
            ahead, rest = (*found, _End), ()
        elif registers[IN_SEGMENT_AT]:
            eager.update((self.steps["header"], self.steps["start"]))  # a replay could not make an iterator
            return -self.steps["start"]
        else:
            ahead, rest = (), self.invoke(iter, (items,), {})
        registers[self.ahead_at], registers[self.rest_at], registers[self.kind_at] = ahead, rest, None
        registers[self.items_at] = ABSENT
        return self.steps["next"]

    def next(self, registers: Registers) -> int:
        if not registers[self.ahead_at] and registers[IN_SEGMENT_AT]:
            return -self.steps["next"]
        if registers[self.ahead_at] or self.look_ahead(registers)[0]:
            ahead = registers[self.ahead_at]
            item, registers[self.ahead_at] = ahead[0], ahead[1:]
        else:
            item = self.invoke(next, (registers[self.rest_at], _End), {})
        if item is _End:
            return self.steps["exit"]
        registers[self.item_at], registers[self.kind_at] = item, type(item)
        return self.steps["body"]

    def look_ahead(self, registers: Registers) -> tuple[int, int]:
        """As far as the next layer like the present one, which has an obstacle. Returns how many are in each part."""
        if type(rest := registers[self.rest_at]) is not tuple or registers[self.ahead_at] is ABSENT:  # on its way out
            return 0, 0
        items, kind, count = registers[self.ahead_at] + rest, registers[self.kind_at], 0
        for count, item in enumerate(items, 1):  # noqa: B007
            if type(item) is kind:
                break
        registers[self.ahead_at], registers[self.rest_at] = items[:count], items[count:]
        return count, len(items) - count


def calls_its_item(loop: ast.For) -> bool:
    """Whether it may be a loop over layers."""
    targets = {node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
    callees = (node.func for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(ast.unparse(callee).partition(".")[0] in targets for callee in callees)
