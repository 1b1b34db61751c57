"""Runs inlined functions. All that lies between two eager steps is one segment, and is graphed like any part.

So an obstacle in each layer costs one graph a layer: it has the end of that layer, and the next one up to its obstacle.
"""

import operator
from collections.abc import Collection, Hashable
from types import FunctionType
from typing import Any

from graphtrack.replay.obstacle import Obstacle, Stack
from graphtrack.replay.split.cuts import CallSite, Cut
from graphtrack.replay.split.flat_steps import IN_SEGMENT_AT, CallStep, Registers, advance, live_registers
from graphtrack.replay.split.inlining import FlatProgram
from graphtrack.replay.split.parts import Context, Part
from graphtrack.replay.split.rewrite import keep
from graphtrack.replay.state.snapshot import Subject

_MOST_SEGMENTS = 4096
_UNKNOWN = object()  # in a register that a segment was not given
_Outcome = tuple[int, tuple[int, ...], tuple[int, ...], tuple[Any, ...]]


class _SegmentFunction:
    """A segment as a function of the registers that it reads."""

    def __init__(
        self, program: FlatProgram, live: list[frozenset[int]], first: int, steps: set[int], inputs: list[int]
    ) -> None:
        self._program, self._live, self._first, self._steps, self._inputs = program, live, first, steps, inputs
        self._constants = [
            _UNKNOWN if name else value for name, value in zip(program.names, program.registers, strict=True)
        ]
        self._constants[IN_SEGMENT_AT] = True
        for at in program.sites:
            self._constants[at] = _unrouted

    def __call__(self, *values: Any) -> _Outcome:
        """The next step, the registers that it has left dead, those that it has set, and their values."""
        program, given = self._program, self._constants.copy()
        for at, value in zip(self._inputs, values, strict=True):
            given[at] = value
        stop = advance(program.steps, registers := given.copy(), self._first, self._steps - program.eager)
        changed, live = [at for at, value in enumerate(registers) if value is not given[at]], self._live[abs(stop)]
        kept = tuple([at for at in changed if at in live or keep(registers[at])])
        return stop, tuple([at for at in changed if at not in kept]), kept, tuple([registers[at] for at in kept])


def _unrouted(callee: Any) -> Any:
    return callee


class GraphSegment:
    """The steps that can follow `first` with no eager one in between."""

    def __init__(self, chain: "Chain", first: int, lookahead: Collection[tuple[int, int]], context: Context) -> None:
        program, self.first, self.steps = chain.program, first, set[int]()
        closed = set[int]()  # where the present loops cannot go
        for loop, (ahead, rest) in zip(program.steps[first].loops, lookahead, strict=True):
            closed |= {loop.steps["exit"], loop.steps["body"]} if not ahead else {loop.steps["exit"]} if rest else set()
        pending = [first]
        while pending:
            self.steps.add(at := pending.pop())
            pending += {*program.steps[at].successors} - self.steps - program.eager - closed - {0}
        read = frozenset().union(*(program.steps[at].reads for at in self.steps))
        self.inputs = sorted(read & chain.live[first] - program.hidden)
        self._steps, self._unbound = program.steps, program.registers[0]
        self._arguments = operator.itemgetter(*self.inputs, 0, 0)  # always a tuple
        self.part: Part | None = None
        self.is_idle = True  # no graph will stand for it
        if places := [step.where for at in sorted(self.steps, reverse=True) if (step := program.steps[at]).where]:
            function = _SegmentFunction(program, chain.live, first, self.steps, self.inputs)
            subject = Subject(
                function, _in_words(places), _unique([program.names[at] for at in self.inputs]), is_part=True,
                inlined=tuple(program.codes),
            )  # fmt: skip
            self.part, self.is_idle = Part(subject, chain, context), False

    def bypass_if_idle(self) -> None:
        self.is_idle = self.part is None or self.part.is_idle

    def run(self, registers: Registers) -> int:
        if self.is_idle or self.part is None:
            registers[IN_SEGMENT_AT] = True
            stop = advance(self._steps, registers, self.first, self.steps)
            registers[IN_SEGMENT_AT] = False
            return stop
        stop, dead, kept, values = self.part(*self._arguments(registers)[:-2])
        for at in dead:
            registers[at] = self._unbound
        for at, value in zip(kept, values):  # noqa: B905
            registers[at] = value
        return stop  # type: ignore[no-any-return]


def _unique(names: list[str]) -> tuple[str, ...]:
    return tuple(name if name not in names[:at] else f"{name}_{at}" for at, name in enumerate(names))


def _in_words(places: list[tuple[str, int, int]]) -> str:
    lines: dict[str, list[str]] = {}
    for name, first, last in sorted(set(places), key=lambda place: place[1]):
        lines.setdefault(name, []).append(f"{first}" if first == last else f"{first}-{last}")
    words = {name: ", ".join(own) for name, own in lines.items()}
    return " and ".join(f"{name}, line{'s' * (not own.isdigit())} {own}" for name, own in words.items())


class Chain:
    """Where a segment cannot be graphed, the step at fault becomes eager. If that would lose a graph, it gives up."""

    def __init__(self, root: Cut, inlined: Collection[Cut], context: Context) -> None:
        self.program, self.inlined, self.has_failed = FlatProgram(root, inlined), inlined, False
        self.sites: Collection[CallSite] = {
            step.run.site for at, step in enumerate(self.program.steps)
            if isinstance(step.run, CallStep) and at not in self.program.eager
        }  # fmt: skip
        self.live = live_registers(self.program.steps)
        self._segments: dict[Hashable, GraphSegment] = {}
        self._context = context
        self._numbers = {id(step.code): at for at, step in enumerate(self.program.steps) if step.code}

    def __call__(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        program, segments = self.program, self._segments
        steps, eager, registers = program.steps, program.eager, program.registers.copy()
        at = program.prologue.enter(registers, function, args, kwargs)
        try:
            while at:
                if at < 0 or at in eager:
                    at = advance(steps, registers, abs(at), eager)
                else:
                    key = at, *[loop.look_ahead(registers) for loop in steps[at].loops]
                    at = (segments.get(key) or self._add(key)).run(registers)
        except BaseException:
            for hidden in sorted(program.hidden, reverse=True):  # unwinding would close the loops' generators now
                registers[hidden] = None
            raise
        return registers[program.result_at]

    def _add(self, key: tuple[Any, ...]) -> GraphSegment:
        self.has_failed |= len(self._segments) > _MOST_SEGMENTS
        return self._segments.setdefault(key, GraphSegment(self, key[0], key[1:], self._context))

    def parts(self) -> list[Part]:
        return [segment.part for segment in list(self._segments.values()) if segment.part is not None]

    def bypass_idle_parts(self) -> None:
        for segment in list(self._segments.values()):
            segment.bypass_if_idle()

    # Cutting.

    def mark(self, stack: Stack, obstacle: Obstacle) -> bool:
        depth = next((depth for depth, (code, _) in enumerate(stack) if id(code) in self._numbers), None)
        if depth is None:
            return False
        step = self.program.steps[at := self._numbers[id(stack[depth][0])]]
        cuts, had_segments = self._context.cuts, self._drop_segments({at})
        if step.site is not None:
            step.site.mark(stack[depth + 1 :], obstacle)
        if isinstance(step.run, CallStep) and (cuts != self._context.cuts or not had_segments):
            return True  # from now on it declines that callee
        return self._run_eagerly({at})

    def mark_variable(self, part: Part, name: str, obstacle: Obstacle) -> bool:
        if name not in part.subject.parameters or (segment := self._segment_of(part)) is None:
            return False
        steps, register = self.program.steps, segment.inputs[part.subject.parameters.index(name)]
        reached, pending = set[int](), [segment.first]
        while pending:
            reached.add(at := pending.pop())
            pending += [] if register in steps[at].overwrites else {*steps[at].successors} & segment.steps - reached
        return self._run_eagerly({at for at in reached if register in steps[at].reads})

    def divide(self, part: Part, obstacle: Obstacle) -> bool:
        steps = segment.steps if (segment := self._segment_of(part)) else set()
        small = {at for at in steps if not self.program.steps[at].is_graphed}
        return self._run_eagerly(small or steps)

    def _segment_of(self, part: Part) -> GraphSegment | None:
        return next((segment for segment in list(self._segments.values()) if segment.part is part), None)

    def _run_eagerly(self, numbers: set[int]) -> bool:
        steps = self.program.steps
        after = {after: steps[after].run for at in numbers for after in steps[at].successors}
        calls = {at: run for at, run in after.items() if isinstance(run, CallStep)}  # whose arguments these pack
        self.has_failed |= any(self._context.strict or steps[at].is_graphed for at in numbers)
        self.has_failed |= any(call.prologues for call in calls.values())  # each callee would pass them on again
        numbers = numbers | calls.keys()
        self.program.eager.update(numbers)
        self._drop_segments(numbers)
        self._context.cuts += 1
        return bool(numbers)

    def _drop_segments(self, numbers: set[int]) -> bool:
        """Those that have one of these steps, and no graph that shows it to be harmless there."""
        found = [(key, each.part) for key, each in list(self._segments.items()) if not numbers.isdisjoint(each.steps)]
        return bool([self._segments.pop(key, None) for key, part in found if not (part and part.has_graphs)])
