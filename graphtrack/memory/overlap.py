"""Whether strided ranges of memory share a byte. Only addresses are compared: nothing is read."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

# The exact answer can take exponential time. Layouts made by slicing and permuting need a handful of steps.
_MAX_WORK = 1_000_000


class Span(NamedTuple):
    """The bytes of a tensor that has elements. Strides count elements."""

    address: int
    sizes: Sequence[int]
    strides: Sequence[int]
    itemsize: int


def overlaps(first: Span, second: Span) -> bool:
    """Exact, so the two halves of a matrix's columns do not overlap. A case too hard to decide counts as overlap."""
    return _shares_memory(_as_array(first), _as_array(second))


def overlaps_itself(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements have one address."""
    if 0 in sizes:
        return False
    array = _as_array(Span(1, sizes, strides, 1))
    # Two such indices first differ along some dimension, and both can be shifted until the lower one is 0 there.
    while array.ndim:
        if _shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _as_array(span: Span) -> np.ndarray[Any, Any]:
    dims = [(size, stride * span.itemsize) for size, stride in zip(span.sizes, span.strides, strict=True) if size > 1]
    interface = {
        "version": 3,
        "data": (span.address, True),
        "typestr": f"|V{span.itemsize}",
        "shape": tuple(size for size, _ in dims),
        "strides": tuple(stride for _, stride in dims),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _shares_memory(first: np.ndarray[Any, Any], second: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
