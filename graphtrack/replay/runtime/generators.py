"""Giving a replay's op the random numbers that an earlier op of the same replay had."""

from collections.abc import Callable
from typing import Any

import torch


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


def has_state(generator: torch.Generator, captured: torch.Generator) -> bool:
    """A graph draws from the state that its generator had, which `graphsafe_set_state` exchanges for another."""
    return generator.get_offset() == captured.get_offset() and generator.initial_seed() == captured.initial_seed()


class Trailing:
    """CUDA generators that start each replay at fixed distances from the default one, in the same sequence."""

    def __init__(self, device: torch.device) -> None:
        self.generators: list[torch.Generator] = []
        self._distances: list[int] = []
        self._device, self._default = device, default_generator(device)

    def add(self, distance: int) -> torch.Generator:
        self.generators.append(torch.Generator(self._device))
        self._distances.append(distance)
        return self.generators[-1]

    def align(self) -> None:
        seed, offset = self._default.initial_seed(), self._default.get_offset()
        for generator, distance in zip(self.generators, self._distances, strict=True):
            generator.manual_seed(seed)
            generator.set_offset(offset + distance)

    def draw(self, generator: torch.Generator, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In a capture. Dropout and attention take no generator, so the default one is given another's state."""
        own = self._default.graphsafe_get_state()
        try:
            self._default.graphsafe_set_state(generator)
            return op(*args, **kwargs)
        finally:
            self._default.graphsafe_set_state(own)


class HostStates:
    """The CPU's generator has no offset, so its states are kept."""

    def __init__(self) -> None:
        self._states: dict[int, torch.Tensor] = {}

    def draw(self, key: int, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._states[key] = torch.get_rng_state()
        return op(*args, **kwargs)

    def draw_again(self, key: int, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self._states[key])
            return op(*args, **kwargs)
