"""One thing that a graph has baked in, and whether a change of it is a hazard."""

import numbers
import re
import reprlib
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from graphtrack.checker.stale.anchors import Anchor
from graphtrack.checker.stale.baked import Baked, hook_keys
from graphtrack.checker.stale.host_tensors import Elements
from graphtrack.checker.stale.reads import Sighting, sighting
from graphtrack.checker.stale.stale_values import StaleValue
from graphtrack.checker.storage_table import TrackedStorage
from graphtrack.compat import nn_modules
from graphtrack.liveness.records import Site
from graphtrack.observe import frames, sites
from graphtrack.observe.source import Lookup, Variable
from graphtrack.replay.guards.conditions import MISS, Guard, Run, guarded
from graphtrack.replay.state.slots import ABSENT, is_value, same_value

_COPY_NUMBER = re.compile(r"#[0-9]+")  # by which the walk tells namesakes apart
_LAYER_NUMBER = re.compile(r"\.([0-9]+)(?=[.\[]|$)")  # other hazards write `layers[0]`


class Namesakes:
    """The watches of one place, in all graphs. If they differ, the program has a graph for each value on purpose."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[ValueWatch] = weakref.WeakSet()
        self.changes = 0


@dataclass(eq=False)
class ValueWatch:
    path: str
    baked: Baked
    lookup: Variable | None  # None for what is stale whatever the program does
    fallback: tuple[Variable, Anchor | None] | None = None
    after: Any = None  # of what the captured code advanced: the value that it left
    rebound: list[TrackedStorage] = field(default_factory=list)
    storage: int | None = None  # of a CPU tensor
    anchor: Anchor | None = None  # where `lookup` starts, once that is the fallback
    namesakes: Namesakes = field(default_factory=Namesakes)
    changes: int = 0  # of the namesakes, when it joined them
    is_settled: bool = False  # it can no longer be a hazard
    _read: Run | None = None

    def guard(self) -> Guard | None:
        """While it holds, there is no hazard."""
        baked, value = self.baked, self._part()
        if value is None or baked.cause == "rebinds":
            return None
        if baked.cause == "hook":
            return Guard("contents", (value, baked.value, hook_keys)) if baked.value else Guard("empty", (value,))
        if baked.outcome is not None:
            return Guard("contents", (value, baked.outcome(baked.value), baked.outcome))
        if baked.value is None or baked.value is ABSENT or type(baked.value) is bool:
            return Guard("same", (value, baked.value))
        return Guard("value", (value, baked.value, same_value))

    def _part(self) -> Variable | None:
        return Lookup(self.baked.part, (self.lookup,)) if self.baked.part and self.lookup else self.lookup

    def now(self) -> Any:
        """`MISS` if the way to it is gone."""
        if self.lookup is None:
            return None
        self._read = self._read or guarded("read_baked", (), self._part())
        try:
            return self._read((), {})
        except Exception:  # an object on the way may be of any type by now
            return MISS

    def fall_back(self) -> None:
        if self.fallback is not None:
            (self.lookup, self.anchor), self.fallback, self._read = self.fallback, None, None

    def is_same(self, now: Any) -> bool:
        baked = self.baked
        if baked.cause == "hook":
            return (now is None or isinstance(now, dict)) and hook_keys(now) == baked.value
        if baked.outcome is not None and is_value(now):
            return same_value(_attempt(baked.outcome, now), baked.outcome(baked.value))
        return _equal(now, baked.value)

    def is_steady(self, now: Any) -> bool:
        """Whether `guard` holds."""
        is_exact = self.baked.cause != "hook" and self.baked.outcome is None
        return self.guard() is not None and (same_value(self.baked.value, now) if is_exact else self.is_same(now))

    def join(self, earlier: "ValueWatch") -> None:
        """`earlier` is of another graph, and has this one's path or place."""
        differs = not self._agrees_with(earlier)
        now = earlier.now() if differs and earlier.baked.cause != "hook" else MISS
        if now is MISS or _equal(now, self.baked.value):  # else they are two places with one name
            self.namesakes = earlier.namesakes
            self.namesakes.changes += differs
            self.changes = self.namesakes.changes

    def _agrees_with(self, other: "ValueWatch") -> bool:
        return _equal(self.baked.value, other.baked.value)

    def judge(self, now: Any, replays: int) -> StaleValue | None:
        cause = self.baked.cause
        if cause in ("drawn", "initialises", "rebinds"):
            return self._finding() if replays and (cause != "rebinds" or self._is_left_behind(now)) else None
        if self.is_same(now):
            return None
        if cause == "advanced":
            return self._judge_advanced(now, replays)
        self.is_settled = self.namesakes.changes > self.changes
        if self.is_settled or not all(map(self._agrees_with, self.namesakes.members)):
            return None
        if cause == "hook":
            return self._judge_hooks(now or {})
        if cause == "gradient" and type(found := sighting(now)) is Sighting:
            self.storage = min(found.storages, default=None)
        is_cleared = now is None or now is ABSENT or (cause == "length" and not now)
        return None if is_cleared else self._finding(_shown(self.baked.value), _shown(now))

    def _judge_advanced(self, now: Any, replays: int) -> StaleValue | None:
        """The first replay does the work of the call that was captured, so it is still right."""
        before, read = self.baked.value, self.baked.read
        if not _equal(now, self.after) and (before is ABSENT or not is_value(now) or now is None or read.only_counts()):
            self.is_settled = True  # the program advances it itself
        if self.is_settled or not replays:
            return None
        return self._finding("" if before is ABSENT else f" from {_shown(before)} to {_shown(self.after)}")

    def _is_left_behind(self, now: Any) -> bool:
        """The program may copy the new state into the old tensor itself, or have another graph do so."""
        self.rebound = [old for old in self.rebound if not old.refilled and len(old.users) < 2]
        self.is_settled = not self.rebound
        held = found.storages if type(found := sighting(now)) is Sighting else None
        return held is not None and bool(self.rebound) and not self.baked.value <= held

    def _judge_hooks(self, hooks: Any) -> StaleValue | None:
        if not isinstance(hooks, dict):
            return None
        if not (added := [hook for key, hook in hooks.items() if key not in self.baked.value]):
            return None if self.baked.kept <= hooks.keys() else self._finding(now="with a hook that is no longer")
        if _are_being_run(hooks):
            self.is_settled = True
            return None
        code = getattr(added[0], "__code__", None)
        defined = code and sites.site_at(code.co_filename, code.co_firstlineno, code.co_name)
        return self._finding(now="without a hook that is now", defined=defined)

    def _finding(self, then: str = "", now: str = "", defined: Site | None = None) -> StaleValue:
        path = _LAYER_NUMBER.sub(r"[\1]", _COPY_NUMBER.sub("", self.path)).replace("__main__.", "")
        read = self.baked.read
        return StaleValue(self.baked.cause, path, read.site, read.caller, then, now, defined, self.storage)


def _attempt(outcome: Callable[[Any], Any], value: Any) -> Any:
    try:
        return outcome(value)
    except TypeError:
        return None


def _equal(one: Any, other: Any) -> bool:
    """A scheduler may put 1.0 or a number of numpy's where 1 was."""
    one, other = (each.numbers() if type(each) is Elements else each for each in (one, other))
    if isinstance(one, numbers.Real) and isinstance(other, numbers.Real) and one == other:
        return True
    return same_value(one, other)


def _shown(value: Any) -> str:
    if type(value) is Elements:
        return reprlib.repr(value.numbers())
    if value is ABSENT:
        return "nothing"
    if is_value(value):
        return str(value) if isinstance(value, numbers.Number) else reprlib.repr(value)
    return "a tensor" if issubclass(type(value), Tensor) else f"a {type(value).__name__}"


def _are_being_run(hooks: dict[int, Any]) -> bool:
    """Whether the replay is inside a call of their module, as with `make_graphed_callables`."""
    calls = (frame for frame in frames.stack(sys._getframe()) if frame.f_code is nn_modules.call_with_hooks.__code__)
    return any(table is hooks for frame in calls for table in vars(frames.local_variables(frame)["self"]).values())
