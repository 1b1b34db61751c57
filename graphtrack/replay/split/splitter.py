"""Decides whether a wrapper's calls are split, runs those that are, and says what came of it."""

import ast
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor

from graphtrack.compat import autograd, dispatcher
from graphtrack.compat.modes import saved_tensor_hooks
from graphtrack.liveness.records import Site
from graphtrack.liveness.text import format_site, plural, printable
from graphtrack.observe.bytecode import decode
from graphtrack.observe.observer import is_composite
from graphtrack.observe.operators import describe, tensors_in
from graphtrack.observe.sites import is_library, site_above
from graphtrack.replay.advice import STATIC_CACHE
from graphtrack.replay.dispatch import Dispatcher
from graphtrack.replay.history import IN_PARTS, History
from graphtrack.replay.obstacle import Obstacle, Obstacles, call_split
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.split.cuts import CallSite, Cut
from graphtrack.replay.split.parts import MIN_OPS, CallTally, Context, Part, mark_path
from graphtrack.replay.split.settling import settle
from graphtrack.replay.state.snapshot import Subject

_MOST_CALLS_TO_SETTLE = 32
_MOST_ODD_CALLS = 4
_MOST_FLAGS = 16
_MOST_LOSSES = 8  # split calls in a row, after which only shapes that recur are split
_PROBE_EVERY = 31  # calls, of the others; a prime, so as not to keep in step with a cycle


class _EagerOps(dispatcher.Mode):
    """Counts them by line. It leaves out backwards, whose ops are eager where their forward's are."""

    passive = True

    def __init__(self) -> None:
        super().__init__()
        self.by_device: dict[bool, Counter[Site | None]] = {True: Counter(), False: Counter()}  # on CUDA or not

    @dispatcher.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if describe(op).composite_on and is_composite(op, args, kwargs or {}) and not types:
            with self:
                return dispatcher.decompose(op, args, kwargs or {})
        result = op(*args, **(kwargs or {}))
        if describe(op).loses_versions:
            autograd.bump_versions(args[0])
        if describe(op).touches_bytes and not describe(op).silent and not autograd.in_backward():
            on_cuda = any(tensor.is_cuda for tensor in tensors_in([args, result]))
            self.by_device[on_cuda][site_above(sys._getframe())] += 1
        return result


class Splitter:
    """Hears from the dispatcher of a whole function."""

    def __init__(self, subject: Subject, history: History, context: Context) -> None:
        self._subject, self._history, self._context = subject, history, context
        self._root, self._attributes = CallSite(context), getattr(subject.function, "__dict__", {})
        self._warmup: Warmup | None = None
        self._causes: dict[Hashable, Obstacle] = {}  # why calls are split, by their flags
        self._calls, self._odd_calls, self._is_settled, self._counted_cuts = 0, 0, False, -1
        self._settled_in = -1, -1, -1
        self._losses = self._last_split = 0
        self._is_idle = False  # it is split for something that keeps changing, which has left no part a graph
        self._obstacles = Obstacles()
        self._recurring: Obstacle | None = None  # met by the last two warm-ups
        self._last_flags: Hashable = None
        self._grown: list[str] = []  # for each of the last warm-ups in a row, a cache that had grown
        self.op_counts: tuple[int, int] | None = None  # of one call: those in graphs, and all
        self.graphed_ops = 0  # of the last call
        self.problems: list[tuple[float, str]] = []  # what keeps ops out of graphs, with its share of them

    def reset(self) -> None:
        counts = self.op_counts  # like `stats`, they are about past calls too
        Splitter.__init__(self, self._subject, self._history, self._context)
        self.op_counts = counts

    def _flags(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """A function may fit one graph with `log=False`, or in `eval()`, though it does not otherwise."""
        flags = [value if type(value) is bool else value is None for value in (*args, *kwargs.values())]
        return *flags, self._attributes.get("training")

    def divert(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        flags = self._flags(args, kwargs)
        is_split = self._is_split(flags)
        if not self._causes:
            self._note_numbers(args, kwargs)
        if not is_split and (obstacle := self._recurring) is not None:  # though no state has come twice yet
            self._recurring = None
            return self.refused(obstacle) if flags == self._last_flags else None
        if not is_split and self._grown[1:]:
            path, self._grown = self._grown[-1], []
            return self.refused(Obstacle(f"`{path}` has a new shape after each call", STATIC_CACHE, path=path))
        self._last_flags = flags
        if is_split and self._losses >= _MOST_LOSSES:  # its parts may begin to repeat though its arguments do not
            is_split = self._history.calls >= self._last_split + _PROBE_EVERY
        return self._run if is_split and not saved_tensor_hooks() else None

    def admitted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        if self._is_idle or saved_tensor_hooks():  # if what kept changing is at rest, the whole call may fit a graph
            return None
        return self._run if self._is_split(self._flags(args, kwargs)) else None

    @property
    def is_losing(self) -> bool:
        return self._losses >= _MOST_LOSSES and self._is_split(self._last_flags)

    def _is_split(self, flags: Hashable) -> bool:
        return flags in self._causes or len(self._causes) > _MOST_FLAGS

    def _note_numbers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A part need not find out again that one keeps changing. One that comes back starts its count anew."""
        numbers = self._context.numbers
        for name, value in (*zip(self._subject.parameters, args, strict=False), *kwargs.items()):
            if type(value) in (int, float):
                seen = numbers.get(name, set())
                numbers[name] = {repr(value)} if repr(value) in seen or len(seen) > 8 else {repr(value), *seen}

    def warmed_up(self, warmup: Warmup) -> None:
        last, self._warmup = self._warmup, warmup
        if last is not None:  # the first call may have met obstacles that only set things up
            for obstacle in warmup.obstacles:
                self._obstacles.add(obstacle)
        again = last.certain & warmup.certain if last else set()
        self._recurring = next((obstacle for obstacle in warmup.obstacles if obstacle.stack in again), None)
        paths = _fed_back(last, warmup) if last else []
        self._grown = self._grown + paths[:1] if paths else []
        own = [code for code in warmup.first_calls if not is_library(code.co_filename)]
        keywords = {name for code in own for c in code.co_consts if type(c) is tuple for name in c if type(name) is str}
        self._context.may_differentiate_twice |= "create_graph" in keywords
        self._context.may_differentiate_inside |= any(map(_may_take_a_gradient, own))

    def refused(self, obstacle: Obstacle) -> Callable[..., Any] | None:
        warmup, strict, function = self._warmup, self._context.strict, self._subject.function
        if obstacle.is_general or saved_tensor_hooks() or (strict and not obstacle.is_mark):
            return None
        if warmup is not None and _is_always_small(warmup) and not strict:
            return None
        for each in (obstacle, *(warmup.obstacles if warmup else ()), *self._obstacles.values()):
            if each.is_mark or not strict:
                mark_path(self._root, each, warmup.first_calls if warmup else {}, lambda name: False)
        if self._root(function) is function:
            return None

        def run(*args: Any, **kwargs: Any) -> Any:
            self._causes = {self._flags(args, kwargs): obstacle} | self._causes
            return self._run(*args, **kwargs)

        return run

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        context, outer = self._context, self._context.current.tally  # the function may call itself
        cuts, tally = context.cuts, CallTally()
        for value in (values := args + tuple(kwargs.values()) if kwargs else args):
            if type(value) is Tensor:
                tally.shape = value.shape
                break
        else:
            tally.others = values[self._subject.is_method :]
        try:
            context.current.tally = tally
            if cuts != self._counted_cuts and (self._is_settled or self._calls == _MOST_CALLS_TO_SETTLE):
                return self._run_counting(tally, args, kwargs)
            return call_split(self._root(self._subject.function), args, kwargs)
        finally:
            context.current.tally = outer
            self._calls, self._last_split = self._calls + 1, self._history.calls
            was_settled, self._is_settled = self._is_settled, not tally.learned and cuts == context.cuts
            if (self._is_settled and not was_settled) or not self._calls % _MOST_CALLS_TO_SETTLE:
                self._settle()
            self.graphed_ops = tally.graphed_ops
            self._is_idle = not (tally.graphed_ops or tally.learned or tally.unwatched or self._may_gain())
            self._losses = self._losses + 1 if tally.is_a_loss or self._is_idle else 0
            if tally.graphed_ops:
                self._history.replayed_in_parts(captured=tally.captured)
            else:
                self._history.ran_eagerly(IN_PARTS)
            if tally.budget is not None and self._losses >= _MOST_LOSSES:
                tally.budget.warn(self._history)

    def _may_gain(self) -> bool:
        has_a_place = any(cause.stack for cause in self._causes.values())
        return has_a_place or self._context.strict or any(part.has_graphs for part in self._root.parts())

    def _run_counting(self, tally: CallTally, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cuts, is_overdue = self._context.cuts, not self._is_settled
        with _EagerOps() as counter:
            result = call_split(self._root(self._subject.function), args, kwargs)
        if tally.is_a_loss:  # the budget says why
            return result
        eager = counter.by_device[True] or counter.by_device[False]
        if not tally.graphed_ops and (self._history.replays or eager.total() < MIN_OPS):
            self._odd_calls += 1  # an early return, or a new shape, says little about the others
            if self._odd_calls < _MOST_ODD_CALLS:
                return result
        if is_overdue or not tally.learned:
            self._counted_cuts, self._odd_calls = cuts, 0
            if tally.graphed_ops or not self._history.replays:
                self._judge(tally.graphed_ops, eager)
        return result

    def _settle(self) -> None:
        context = self._context
        if (state := (context.cuts, context.idle_parts, self._history.captures)) != self._settled_in:
            self._settled_in = state
            settle(self._root, context)
            self._is_settled &= state[0] == context.cuts

    def _judge(self, graphed: int, eager: Counter[Site | None]) -> None:
        self.op_counts = graphed, graphed + eager.total()
        marks = [(cut.line_of(s), s, why) for cut in self._cuts() for s, why in cut.eager.items()]
        self.problems = _problems(marks, eager, self.op_counts[1])
        if not self.problems and (first := next((c for c in self._causes.values() if not c.is_mark), None)):
            self.problems = [(eager.total() / max(self.op_counts[1], 1), first.describe("It is split, at little cost"))]
        if graphed >= eager.total() > 0 or (graphed and not eager) or (all(why.is_mark for *_, why in marks) and marks):
            return
        if not self._causes or not self._history.is_news("split" if graphed else "budget"):  # it may have been reset
            return
        obstacle, lead, costliest = next(iter(self._causes.values())), f"`{self._subject.name}` runs eagerly", ""
        if graphed:
            site, count = eager.most_common(1)[0]
            spans = ((line.file, range(s.lineno, (s.end_lineno or 0) + 1), why) for line, s, why in marks)
            obstacle = next(
                (why for file, span, why in spans if site and site.file == file and site.line in span), obstacle
            )
            share = f"{eager.total():,} of its {plural(self.op_counts[1], 'op')}"
            lead = f"`{self._subject.name}` is split, but {share} run eagerly"
            costliest = "\n" + printable(
                f"Of those, {count:,} are at {format_site(site)}   {site.text if site else ''}"
            )
        if obstacle.path:  # it was noticed between calls, so its place is the last statement that reads the slot
            obstacle = obstacle.at(next((line for line, _, why in marks[::-1] if why is obstacle), obstacle.site))
        obstacle.warn(obstacle.describe(lead) + costliest)

    # What there is.

    def _cuts(self) -> Iterator[Cut]:
        return (node for node in self._root.walk() if isinstance(node, Cut))

    def dispatchers(self) -> list[Dispatcher]:
        instances = (instance for part in self._root.parts() for instance in list(part.instances.values()))
        return [instance.wrapper[1] for instance in instances if instance.wrapper is not None]

    def explain(self) -> list[str]:
        if not self._causes:
            return []
        lines: list[str] = []
        for node in self._root.walk():
            if not isinstance(node, Cut):
                lines += filter(None, map(_part_in_words, node.wholes.values()))
                continue
            name, entries = node.name, [(run[0].lineno, _part_in_words(part)) for run, (_, part) in node.parts.items()]
            segments = node.chain.parts() if node.chain else []
            for label in dict.fromkeys(part.subject.name for part in segments):
                lines += filter(None, [_part_in_words(*(part for part in segments if part.subject.name == label))])
            for statement, why in node.eager.items():
                if statement in node.sites and node.sites[statement].leads_to_a_cut:
                    continue
                entries.append((statement.lineno, f"{name}, line {statement.lineno}: eager, since {why.cause}"))
            file = format_site(Site(node.code.co_filename, 0, name, "")).rpartition(":")[0]
            lines += [f"{file}: {text}" for _, text in sorted(entries) if text]
        return list(dict.fromkeys(map(printable, lines)))


def _problems(
    marks: list[tuple[Site, ast.stmt, Obstacle]], eager: Counter[Site | None], total: int
) -> list[tuple[float, str]]:
    """Each cause that keeps a twentieth of the ops out of graphs, at the statement that has the most of them."""
    by_cause: dict[str, list[tuple[int, Obstacle]]] = {}
    for site, count in eager.most_common():
        for line, statement, why in marks:
            if site and site.file == line.file and statement.lineno <= site.line <= (statement.end_lineno or 0):
                by_cause.setdefault(why.cause, []).append((count, why.at(site) if why.path else why))
                break
    counts = ((sum(count for count, _ in own), own[0][1]) for own in by_cause.values())
    return [
        (count / total, why.describe(f"{count:,} of a call's {plural(total, 'op')} run eagerly"))
        for count, why in counts
        if 20 * count >= total and not why.is_mark
    ]


def _fed_back(last: Warmup, warmup: Warmup) -> list[str]:
    """The arguments that have the new shape which the last call made, while the first has kept its own."""
    changed = [path for path, shape in warmup.given_shapes.items() if last.given_shapes.get(path, shape) != shape]
    is_batch = next(iter(warmup.given_shapes), None) in changed
    return [] if is_batch else [path for path in changed if warmup.given_shapes[path] in last.made_shapes]


def _may_take_a_gradient(code: CodeType) -> bool:
    """A tensor's hook, `autograd.grad`, `grad` imported from there, or `backward(inputs=...)`."""
    if not {"register_hook", "retain_grad"}.isdisjoint(code.co_names):
        return True
    if "backward" in code.co_names and any(type(c) is tuple and "inputs" in c for c in code.co_consts):
        return True
    return "grad" in code.co_names and any(
        found.argument == "autograd" or (found.op, found.argument) == ("LOAD_GLOBAL", "grad") for found in decode(code)
    )


def _is_always_small(warmup: Warmup) -> bool:
    """Too small for any part to pay, and with no branch or loop by which another call could be larger."""
    own = (code for code in warmup.first_calls if not is_library(code.co_filename))
    return warmup.op_count < MIN_OPS and not any("JUMP" in found.op for code in own for found in decode(code))


def _part_in_words(part: Part, *twins: Part) -> str:
    """Empty for one that has run no op."""
    instances = [instance for each in (part, *twins) for instance in list(each.instances.values())]
    graphs = [g for each in instances if each.wrapper is not None for g in each.wrapper[1].cache.graphs()]
    if graphs:
        replays, ops = sum(graph.replays for graph in graphs), max(each.cutter.op_count for each in instances)
        return (
            f"{part.subject.name}: {plural(len(graphs), 'graph')} of {plural(ops, 'op')}, {plural(replays, 'replay')}"
        )
    cause = next((each.cutter.obstacle.cause for each in instances if each.cutter.obstacle), "it is warming up")
    return f"{part.subject.name}: eager, since {cause}" if any(each.cutter.op_count for each in instances) else ""
