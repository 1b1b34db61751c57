"""What a call may change for a while, but has to leave as it found it: settings, context variables, numpy's draws."""

import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from graphtrack.compat import launches, switches
from graphtrack.compat.switches import Switch
from graphtrack.liveness.records import Site
from graphtrack.observe.sites import site_above
from graphtrack.replay.obstacle import DRAW_OUTSIDE, Obstacle, Stack, stack_of
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import ABSENT, Slot

_SET_OUTSIDE = "Do that outside the captured function, or put it back before the function returns."
_NUMPY_DRAWS = frozenset(np.random.__all__) - {"random", "RandomState", "Generator", "default_rng"}


class Balance:
    """With `undoes`, for a capture, nothing that the call has changed stays so."""

    def __init__(self, names: Names, slots: list[Slot], *, undoes: bool) -> None:
        self._names, self._slots, self._undoes = names, slots, undoes
        for slot in slots if undoes and names.readings.readers else ():
            if slot.step == "read" and slot.path == "cudnn_benchmark":  # a capture has it off, unless the call asks
                torch.backends.cudnn.benchmark = slot.value
        self._before = {switch: switch.get() for switch in switches.ALWAYS}
        self._context = contextvars.copy_context()
        self._numpy = np.random.get_state()
        self._places: dict[object, tuple[Site | None, Stack]] = {}  # where each was last set

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """A context variable cannot be unset, so a capture sets those of a copy."""
        return self._context.run(function, *args) if self._undoes else function(*args)

    def note_switch(self, switch: Switch) -> None:
        """It is about to be set."""
        if switch not in self._before:
            self._before[switch] = switch.get()

    def note_place(self, changed: object, frame: FrameType) -> None:
        self._places[changed] = site_above(frame), stack_of(frame)

    def first_stream(self) -> Any:
        """The stream that the call began on, if it has switched to another."""
        return self._before.get(switches.STREAM)

    def settle(self) -> Iterator[Obstacle]:
        """Once the call has ended, in whatever way."""
        changed = [(switch, before) for switch, before in self._before.items() if _read(switch, before) != before]
        for switch, before in changed:
            if self._undoes and switch.put is not None:
                switch.put(before)
            yield self._obstacle(f"it changes {switch.name}, and leaves that so", switch.name)
        here, other, self._context = contextvars.copy_context(), self._context, contextvars.Context()
        # A compiler, which the hook does not follow, sets some as it first runs.
        for variable in (each for each in {*here, *other} if self._undoes or each in self._places):
            if variable.name.startswith("torch."):  # patching its config leaves a new, empty stack of patches
                continue
            is_set = here.get(variable, ABSENT) is not other.get(variable, ABSENT)
            if is_set and (variable in self._places or variable is not launches.allocator_variable()):
                yield self._obstacle(f"it sets `{variable.name}`, a context variable", variable)
        if _digest(self._numpy) != _digest(np.random.get_state()):
            yield from self._numpy_draw()
        self._slots = []

    def _obstacle(self, cause: str, changed: object) -> Obstacle:
        site, stack = self._places.get(changed, (None, ()))
        return Obstacle(cause, _SET_OUTSIDE, site=site, stack=stack)

    def _numpy_draw(self) -> Iterator[Obstacle]:
        """No event shows a draw. Beside other threads, it is the call's only if its code leads to the generator."""
        is_alone, name = len(sys._current_frames()) == threading.active_count() == 1, self._way_to_numpy()
        if is_alone and self._undoes:
            np.random.set_state(self._numpy)
        if "seed" in self._names.own and name:  # a call that seeds leaves the state that the last one left
            self._names.readings.add(np.random, "np.random", lambda _: _digest(np.random.get_state()))
        if is_alone or name:
            yield Obstacle("it draws from `np.random`", DRAW_OUTSIDE, path=name)

    def _way_to_numpy(self) -> str:
        own, generator = self._names.own, np.random.get_state.__self__  # type: ignore[attr-defined]
        found = [(name, scope.get(name)) for scope, read in self._names.globals.values() for name in read]
        found += [(slot.path, slot.value) for slot in self._slots]
        for name, value in found:
            is_method = callable(value) and type(value) is type(np.random.rand) and value.__self__ is generator  # type: ignore[attr-defined]
            if is_method or value is generator or (value is np.random and name != "random"):
                return name
        has_numpy = "numpy" in own or any(value is np or value is np.random for _, value in found)
        return "random" if "random" in own and (has_numpy or own & _NUMPY_DRAWS) else ""


def _read(switch: Switch, default: object) -> object:
    try:
        return switch.get()
    except RuntimeError:  # TF32's older getters, after a use of the newer setter
        return default


def _digest(state: Any) -> tuple[Any, ...]:
    _, keys, *rest = state
    return hash(keys.tobytes()), *rest
