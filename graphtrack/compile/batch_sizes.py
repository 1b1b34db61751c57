"""`buckets` for one of Dynamo's graphs, whose inputs are a batch, the weights, and each dynamic size as a number."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphtrack.compat.inductor import symbols_of
from graphtrack.replay.buckets import Buckets
from graphtrack.replay.obstacle import Obstacle


def narrowed(buckets: Buckets, names: Sequence[str], examples: Sequence[Any]) -> Buckets | Obstacle | None:
    """For the inputs whose padded dimension is dynamic. None for a graph that has only one size there."""
    tensors = {name: value for name, value in zip(names, examples, strict=True) if isinstance(value, torch.Tensor)}
    rows = {name: symbols_of(value.shape[buckets.dim]) for name, value in tensors.items() if value.dim() > buckets.dim}
    dynamic = [name for name, symbols in rows.items() if symbols and (buckets.fill is None or name in buckets.fill)]
    if not dynamic:
        return None
    padded = [name for name in dynamic if buckets.fill is not None or rows[name] == rows[dynamic[0]]]
    symbols = set().union(*(rows[name] for name in padded))
    for name, value in tensors.items():
        for dim, size in enumerate(value.shape):
            if symbols & symbols_of(size) and (dim != buckets.dim or name not in padded):
                cause = f"Dynamo ties dimension {dim} of `{name}` to the padded one"
                return Obstacle(cause, 'Name that input in "fill", or make the first call with sizes that differ.')
    return dataclasses.replace(buckets, only=frozenset(padded))


class SizesFromTensors:
    """Calls a graph without the numbers that are its tensors' sizes and strides, since padding changes those."""

    def __init__(self, function: Callable[..., Any], examples: Sequence[Any]) -> None:
        places = {
            str(number): (at, read, dim)
            for at, value in enumerate(examples)
            if isinstance(value, torch.Tensor)
            for read in (torch.Tensor.stride, torch.Tensor.size)
            for dim, number in enumerate(read(value))
        }
        numbers = {at: str(value) for at, value in enumerate(examples) if symbols_of(value)}
        self._function, self._count = function, len(examples)
        self._derived = {at: places[number] for at, number in numbers.items() if number in places}
        self.kept = [at for at in range(len(examples)) if at not in self._derived]

    def __call__(self, *args: Any) -> Any:
        given = dict(zip(self.kept, args, strict=True))
        given |= {at: read(given[tensor], dim) for at, (tensor, read, dim) in self._derived.items()}
        return self._function(*(given[at] for at in range(self._count)))
