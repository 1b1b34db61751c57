"""Sizes and strides: how far they reach, and whether they make sense."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphtrack.errors import GraphtrackError

_INT64_END = 1 << 63
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


@dataclass(frozen=True, slots=True)
class TensorMeta:
    """One input or output of a graph.

    A memory-planned tensor is copied to or from a static buffer at each call; any other is used by pointer.
    `path` says where it sits among the arguments or results, such as `cache.keys`.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    is_memory_planned: bool
    path: str = ""


class Layout(NamedTuple):
    """`nbytes` reaches from the start of the storage to the end of the last element, and is 0 if there is none."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int


def extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a tensor's first to its last, gaps included.

    >>> extent((2, 3), (10, 1)), extent((0, 3), (3, 1)), extent((), ())
    (13, 0, 1)
    """
    if 0 in sizes:
        return 0
    return 1 + sum(map(operator.mul, sizes, strides)) - sum(strides)


def span_nbytes(tensor: torch.Tensor) -> int:
    """The bytes from a strided tensor's first element to the end of its last, gaps included."""
    return (tensor.numel() if tensor.is_contiguous() else extent(tensor.shape, tensor.stride())) * tensor.itemsize


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    return (start := tensor.data_ptr()), start + span_nbytes(tensor)


def is_released(tensor: torch.Tensor) -> bool:
    """Whether its storage was resized to nothing, as a sharded or offloaded weight's is. It keeps its shape."""
    return bool(tensor.numel()) and not tensor.untyped_storage().nbytes()


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(sizes):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def checked_count(name: str, value: Any, end: int = _INT64_END) -> int:
    """A user's whole number, from 0 up to `end`."""
    try:
        count = operator.index(value)
    except TypeError:
        raise GraphtrackError(f"`{name}` must be an integer, not {type(value).__name__}.") from None
    if count < 0:
        raise GraphtrackError(f"`{name}` must not be negative, but is {count}.")
    if count >= end:
        raise GraphtrackError(f"`{name}` is {count}, which does not fit in 64 bits.")
    return count


def checked_layout(sizes: Iterable[int], strides: Iterable[int] | None, offset: int, dtype: torch.dtype) -> Layout:
    """A user's layout. No strides means contiguous."""
    if not isinstance(dtype, torch.dtype) or dtype in _QUANTIZED:
        raise GraphtrackError(f"`dtype` must be a torch.dtype that is not quantized, not {dtype!r}.")
    sizes = _checked_counts("sizes", sizes)
    if math.prod(filter(None, sizes)) >= _INT64_END:
        raise GraphtrackError(f"`sizes` {sizes} make more elements than fit in 64 bits.")
    strides = contiguous_strides(sizes) if strides is None else _checked_counts("strides", strides)
    if len(strides) != len(sizes):
        raise GraphtrackError(f"`strides` has {len(strides)} dimensions, but `sizes` has {len(sizes)}.")
    offset = checked_count("storage_offset", offset)
    elements = extent(sizes, strides)
    end = (offset + elements) * dtype.itemsize
    if end >= _INT64_END:
        raise GraphtrackError(
            f"`sizes` {sizes}, `strides` {strides} and `storage_offset` {offset} reach further than fits in 64 bits."
        )
    return Layout(sizes, strides, offset, dtype, end if elements else 0)


def _checked_counts(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        numbered = enumerate(values)
    except TypeError:
        raise GraphtrackError(f"`{name}` must be a sequence of integers, not {type(values).__name__}.") from None
    return tuple(checked_count(f"{name}[{index}]", value) for index, value in numbered)
