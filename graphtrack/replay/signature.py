"""The key under which a call's graphs are filed: its modes, and the structure and layouts of its arguments.

It only has to narrow the search. A graph's guards decide whether the graph is the call's.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
from torch import Tensor

from graphtrack.compat import modes
from graphtrack.compat.dynamo import significant_strides
from graphtrack.observe.oplog import dtype_name
from graphtrack.replay.buckets import Padding

_DEPTH = 4  # below this, containers count by their type alone

Signature = tuple[tuple[Any, ...], tuple[tuple[int | str, Hashable], ...]]


def signature(args: tuple[Any, ...], kwargs: dict[str, Any], padding: Padding | None) -> Signature:
    padded: dict[int, Hashable] = {}
    for value in padding.tensors(args, kwargs) if padding else ():
        assert padding is not None
        shape = list(value.shape)
        shape[padding.buckets.dim] = padding.size
        padded[id(value)] = Tensor, tuple(shape), value.dtype, value.device, value.requires_grad
    named: tuple[tuple[Any, Any], ...] = (*enumerate(args), *kwargs.items())
    items = [(key, _key(value, _DEPTH, padded)) for key, value in named]
    return tuple([getter() for getter in modes.ALL.values()]), tuple(items)


def layout_key(value: Any) -> Hashable:
    return _key(value, _DEPTH, {})  # type: ignore[no-any-return]


def _key(value: Any, depth: int, padded: dict[int, Hashable]) -> Any:
    if isinstance(value, Tensor):
        if padded and id(value) in padded:
            return padded[id(value)]
        try:
            return Tensor, value.shape, value.dtype, value.device, value.requires_grad, significant_strides(value)
        except RuntimeError:  # sparse or nested
            return type(value)
    if isinstance(value, np.ndarray):
        return np.ndarray, value.shape, value.dtype
    if depth and type(value) is list:
        return type(value), tuple([_key(item, depth - 1, padded) for item in value])
    if depth and issubclass(type(value), tuple):  # a subclass's own methods are not called
        return type(value), tuple([_key(item, depth - 1, padded) for item in tuple.__iter__(value)])
    if depth and issubclass(type(value), dict):
        return type(value), tuple([_key(item, depth - 1, padded) for item in dict.values(value)])
    return type(value)


def describe(key: Hashable) -> str:
    """An argument's part of a signature, in words."""
    if not isinstance(key, tuple):
        return getattr(key, "__name__", str(key))
    if key[0] in (Tensor, np.ndarray):
        return f"{dtype_name(key[2])}{list(key[1])}"
    inner = ", ".join(map(describe, key[1][:6])) + (", ..." if key[1][6:] else "")
    return f"{key[0].__name__}({inner})"
