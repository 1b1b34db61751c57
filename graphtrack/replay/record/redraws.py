"""Random ops that activation checkpointing runs a second time, from a generator's state that it has saved.

A replay has none of the Python that rewinds the generator. So the warm-up notes where each op began in the generator's
sequence, and the capture has each repeated one start from where its first run does.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphtrack.compat import schemas
from graphtrack.memory.devices import CPU
from graphtrack.observe.observer import Call
from graphtrack.observe.operators import tensors_in
from graphtrack.replay.runtime.generators import HostStates, Trailing, default_generator


class Draw(NamedTuple):
    """A random op on a device's default generator."""

    op: tuple[Any, ...]  # its name, and its tensors' shapes and dtypes
    device: torch.device
    before: int  # the generator's position: its offset on CUDA, and a hash of its state on the CPU
    after: int
    repeats: int | None = None  # the index of the draw whose numbers it has


def _position(device: torch.device) -> int:
    if device.type == "cuda":
        return default_generator(device).get_offset()
    state = torch.default_generator.get_state()
    return hash(ctypes.string_at(state.data_ptr(), state.nbytes))


def _describe(call: Call) -> tuple[Any, ...] | None:
    """None unless it draws from a default generator."""
    if not schemas.is_random(call.function) or torch.Generator in map(type, (*call.args, *call.kwargs.values())):
        return None
    sizes = [arg for arg in call.args if type(arg) is int or isinstance(arg, list | tuple)]  # as of `rand(size)`
    return call.name, repr(sizes), *((tensor.shape, tensor.dtype) for tensor in tensors_in(call.args))


class DrawLog:
    """Of a warm-up."""

    def __init__(self) -> None:
        current = [torch.device("cuda", torch.cuda.current_device())] if torch.cuda.is_initialized() else []
        self.starts = {device: _position(device) for device in (CPU, *current)}
        self._draws: list[Draw] = []

    def run(self, call: Call, device: torch.device, perform: Callable[[Call], Any]) -> Any:
        if (op := _describe(call)) is None:
            return perform(call)
        before, result = _position(device), perform(call)
        self._draws.append(Draw(op, device, before, _position(device)))
        return result

    def draws(self) -> list[Draw] | None:
        """With offsets from the call's start. None unless the ops account for each move of their generators."""
        reached, first, found = dict(self.starts), dict[tuple[Any, ...], int](), list[Draw]()
        for draw in self._draws:
            if draw.before == reached.get(draw.device):
                reached[draw.device], first[draw[1:]] = draw.after, len(found)
            elif draw[1:] in first:
                draw = draw._replace(repeats=first[draw[1:]])
            elif draw.before != draw.after or draw.device not in reached:
                return None
            start = self.starts[draw.device]
            found.append(draw._replace(before=draw.before - start, after=draw.after - start))
        return found if all(reached[device] == _position(device) for device in {d.device for d in found}) else None


class Redraws:
    """Of a capture. It follows the warm-up's draws, if there are any."""

    def __init__(self, draws: list[Draw] | None) -> None:
        self._draws, self._count, self._has_strayed = draws or [], 0, draws is None
        self._repeated, self._states = {draw.repeats for draw in self._draws}, HostStates()
        self.trailing: Trailing | None = None
        self._generators: dict[int, torch.Generator] = {}  # by draw; a run of them shares one
        end = None
        for at, draw in enumerate(self._draws):
            if draw.repeats is not None and draw.device.type == "cuda" and draw.before != draw.after:
                self.trailing = self.trailing or Trailing(draw.device)
                self._generators[at] = (
                    self.trailing.generators[-1] if draw.before == end else self.trailing.add(draw.before)
                )
                end = draw.after

    @property
    def has_repeats(self) -> bool:
        return bool(self._repeated - {None})

    @property
    def is_complete(self) -> bool:
        """Whether the capture has drawn just as the warm-up did."""
        return not self._has_strayed and self._count == len(self._draws)

    def follow(self, call: Call, device: torch.device) -> Callable[..., Any] | None:
        """For an op that needs it: what is to be given the op's function and arguments, in the place of calling it."""
        if self._has_strayed or (op := _describe(call)) is None:
            return None
        at, self._count = self._count, self._count + 1
        self._has_strayed = at >= len(self._draws) or self._draws[at][:2] != (op, device)
        if self._has_strayed or self._draws[at].before == self._draws[at].after:
            return None
        if self.trailing is not None and at in self._generators:
            return functools.partial(self.trailing.draw, self._generators[at])
        if device.type == "cuda":
            return None
        if (first := self._draws[at].repeats) is not None:
            return functools.partial(self._states.draw_again, first)
        return functools.partial(self._states.draw, at) if at in self._repeated else None
