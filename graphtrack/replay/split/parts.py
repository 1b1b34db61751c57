"""A part of a split function: graphed like any function, for as long as that works and pays."""

import itertools
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module

from graphtrack.compat.modes import saved_tensor_hooks
from graphtrack.observe.bytecode import decode
from graphtrack.replay import signature
from graphtrack.replay.advice import IN_A_TENSOR, STATIC_CACHE
from graphtrack.replay.buckets import leaves
from graphtrack.replay.budget import Budget
from graphtrack.replay.dispatch import Cutter, Dispatcher
from graphtrack.replay.obstacle import Obstacle, Stack, may_name
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.slots import is_value
from graphtrack.replay.state.snapshot import Subject

MIN_OPS = 4  # a graph costs up to three device calls
_CHANGES = 3  # values of one variable in a row, with no replay in between
_OPS_PER_MISS = 8  # that take the host as long as a part that finds no graph
_MOST_LEAVES = 64
_READS = {"LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST"}


class CallTally:
    """Of one split call."""

    shape: Hashable = None  # of its first tensor argument
    others: tuple[Any, ...] = ()  # its arguments, if none is a tensor
    graphed_ops = 0
    captured = False
    learned = False  # a part did something other than it will from now on
    unwatched = 0  # calls of parts that ran eagerly for want of a budget
    budget: Budget | None = None  # of the last of those

    @property
    def is_a_loss(self) -> bool:
        """Whether looking for graphs has cost more than those that were found have saved."""
        return self.graphed_ops < _OPS_PER_MISS * self.unwatched

    def batch_shape(self) -> Hashable:
        if self.others:
            found = (leaf for _, leaf in itertools.islice(leaves(self.others, ""), _MOST_LEAVES))
            self.shape, self.others = next((leaf.shape for leaf in found if type(leaf) is Tensor), None), ()
        return self.shape


class _Current(threading.local):
    tally = CallTally()  # of the split call that the thread is in


Wrapper = tuple[Callable[..., Any], Dispatcher]


@dataclass(eq=False)
class Context:
    """What all the parts of one wrapper share."""

    wrap: Callable[[Subject, Cutter], Wrapper]
    strict: bool
    current: _Current = field(default_factory=_Current)
    cuts: int = 0  # how often anything has been cut
    numbers: dict[str, set[Hashable]] = field(default_factory=dict)  # that its arguments had before it was split
    idle_parts: int = 0  # how many have been found to have no use for a graph
    may_differentiate_inside: bool = False  # with respect to an intermediate, which a sibling output would not see
    may_differentiate_twice: bool = False  # on some later call, when a replayed forward could only raise


class Owner(Protocol):
    """What a part was cut from. Each method returns whether it has changed where that is cut."""

    def mark(self, stack: Stack, obstacle: Obstacle) -> bool: ...
    def mark_variable(self, part: "Part", name: str, obstacle: Obstacle) -> bool: ...
    def divide(self, part: "Part", obstacle: Obstacle) -> bool: ...


def mark_path(
    owner: Owner, obstacle: Obstacle, first_calls: dict[CodeType, Stack], variable: Callable[[str], bool]
) -> bool:
    """Cut where the obstacle is, or else wherever the innermost name in its slot's path is read."""
    if obstacle.stack and owner.mark(obstacle.stack, obstacle):
        return True
    for name in reversed(re.findall(r"[^\W\d]\w*", obstacle.path)):
        stacks = [
            (*stack, (code, found.offset)) for code, stack in first_calls.items() if may_name(code, name)
            for found in decode(code) if found.op in _READS and type(found.argument) is str and found.argument == name
        ]  # fmt: skip
        if sum(owner.mark(stack, obstacle) for stack in stacks) + variable(name):
            return True
    return False


class Part:
    """It has a wrapper for each module that it is given: thirty layers run the same statements on other weights."""

    def __init__(self, subject: Subject, owner: Owner, context: Context) -> None:
        self.subject, self.owner, self.context = subject, weakref.ref(owner), context
        self.instances: dict[tuple[int, ...], Instance] = {}
        self._function, self._current = subject.function, context.current
        self._modules: list[int] | None = None  # their positions among the arguments

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            instance = self.instances[tuple([id(args[at]) for at in self._modules])]  # type: ignore[union-attr]
        except (LookupError, TypeError):
            instance = self._add_instance(args)
        if (wrapper := instance.wrapper) is None or saved_tensor_hooks():  # a checkpoint recomputes the function whole
            return self._function(*args, **kwargs)
        call, dispatcher = wrapper
        replays, captures = (history := dispatcher.history).replays, history.captures
        result = call(*args, **kwargs)
        if history.replays != replays:
            (tally := self._current.tally).graphed_ops += instance.cutter.op_count or 1
            instance.cutter.has_replayed = True
            if history.captures != captures:
                tally.captured = tally.learned = True
        elif instance.cutter.is_final:
            instance.wrapper = None
            self.context.idle_parts += 1
        elif dispatcher.budget.shortfall is not None:
            (tally := self._current.tally).unwatched += 1
            tally.budget = dispatcher.budget
        return result

    def _add_instance(self, args: tuple[Any, ...]) -> "Instance":
        if self._modules is None or any(at >= len(args) for at in self._modules):
            self._modules = [at for at, value in enumerate(args) if isinstance(value, Module)]
        modules = {at: args[at] for at in self._modules}
        wrapper = self.context.wrap(self.subject, cutter := PartCutter(self))
        instance = Instance(wrapper, cutter, {at: weakref.ref(m) for at, m in modules.items() if isinstance(m, Module)})
        stale = [key for key, old in list(self.instances.items()) if old.is_stale(len(modules))]
        if len(stale) >= _CHANGES:
            name = self.subject.parameter(next(iter(self._modules)))
            cutter.give_up(Obstacle(f"`{name}` is a new object on each call", "Make it once.", path=name))
            for key in stale:
                self.instances.pop(key, None)
        return self.instances.setdefault(tuple(map(id, modules.values())), instance)

    @property
    def op_count(self) -> int:
        """Of one call, if a graph could hold them."""
        cutters = (instance.cutter for instance in list(self.instances.values()))
        return max((each.op_count for each in cutters if not each.is_final or each.obstacle is TOO_SMALL), default=0)

    @property
    def has_graphs(self) -> bool:
        return any(
            each.wrapper is not None and each.wrapper[1].history.replays for each in list(self.instances.values())
        )

    @property
    def is_idle(self) -> bool:
        """Whether it has run, and graphs are of no use to it."""
        return bool(self.instances) and all(each.cutter.is_final for each in list(self.instances.values()))

    def forget(self) -> None:
        self.instances = {}

    def recut(self, obstacle: Obstacle, first_calls: dict[CodeType, Stack]) -> None:
        if (owner := self.owner()) is not None and not mark_path(
            owner, obstacle, first_calls, lambda name: owner.mark_variable(self, name, obstacle)
        ):
            owner.divide(self, obstacle)


@dataclass(slots=True)
class Instance:
    wrapper: Wrapper | None  # None once it is known that graphs are of no use
    cutter: "PartCutter"
    modules: dict[int, weakref.ref[Module]]

    def is_stale(self, count: int) -> bool:
        return len(self.modules) < count or any(module() is None for module in self.modules.values())


class PartCutter:
    """Hears from a part's dispatcher. It has the part cut further where a whole function would give a warning."""

    is_losing = False

    def __init__(self, part: Part) -> None:
        self.obstacle: Obstacle | None = None  # the last reason for running it eagerly
        self.is_final = self.has_replayed = False
        self.op_count = 0  # of its largest warm-up
        self._part, self._subject, self._context = weakref.ref(part), part.subject, part.context
        self._strict = part.context.strict and not part.subject.inlined  # a segment falls back on the strict parts
        self._first_calls: dict[CodeType, Stack] = {}
        self._has_missed = False
        self._values: defaultdict[str, set[Hashable]] = defaultdict(set)
        self._shape: Hashable = None

    def divert(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        self._context.current.tally.learned |= not self.obstacle
        if self._strict:
            return None
        named = [*((self._subject.parameter(at), value) for at, value in enumerate(args)), *kwargs.items()]
        self._count_changes(named)
        self._has_missed = True
        return self._subject.function if self.is_final else None

    def admitted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pass

    def _count_changes(self, named: Iterable[tuple[str, Any]]) -> None:
        shape, self._shape, earlier = self._shape, self._context.current.tally.batch_shape(), self._context.numbers
        if self.has_replayed:
            self._values.clear()
        self.has_replayed = False
        for name, value in named:
            if shape != self._shape and not isinstance(value, float):  # another batch size explains all but those
                self._values[name].clear()
            if not self._has_missed and repr(value if type(value) in (int, float) else None) in earlier.get(name, ()):
                self._values[name] |= earlier[name]
            self._values[name].add(repr(value) if is_value(value) else signature.layout_key(value))
        for name in [name for name, values in self._values.items() if len(values) >= _CHANGES and not self.is_final]:
            is_plain = all(isinstance(value, str) for value in self._values.pop(name))
            cause = f"`{name}` keeps changing" + " its shape" * (not is_plain)
            self.give_up(Obstacle(cause, IN_A_TENSOR if is_plain else STATIC_CACHE, path=name))

    def warmed_up(self, warmup: Warmup) -> None:
        self._first_calls = warmup.first_calls | self._first_calls
        part, strict = self._part(), self._strict
        owner = part.owner() if part else None
        for obstacle in (obstacle for obstacle in warmup.obstacles if obstacle.is_mark or not strict):
            self.obstacle, self.is_final = obstacle, True
            if owner is not None:
                mark_path(owner, obstacle, self._first_calls, lambda name: False)
        warmup.outputs_are_hooked |= self._context.may_differentiate_inside
        if warmup.differentiable and self._context.may_differentiate_twice and not (strict or self.is_final):
            self.obstacle, self.is_final = _TWICE, True
        self.op_count = max(self.op_count, warmup.op_count)
        if self.op_count < MIN_OPS and not (strict or self.is_final):
            self.obstacle, self.is_final = TOO_SMALL, True

    def refused(self, obstacle: Obstacle) -> Callable[..., Any] | None:
        if self._strict and not obstacle.is_mark:
            return None
        if obstacle.is_general and not self._subject.inlined:  # shorter runs of a segment's steps may do better
            self.obstacle = obstacle
        else:
            self.give_up(obstacle)
        return self._subject.function

    def give_up(self, obstacle: Obstacle) -> None:
        self.obstacle, self.is_final = obstacle, True
        if (part := self._part()) is not None:
            part.recut(obstacle, self._first_calls)


TOO_SMALL = Obstacle(f"it has fewer than {MIN_OPS} ops, too few for a graph to gain", "")
_TWICE = Obstacle("its backward may be differentiated again (`create_graph=`)", "")
