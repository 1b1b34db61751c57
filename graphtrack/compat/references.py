"""References that tensors and autograd nodes hold in C++, out of the garbage collector's sight."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

_SAVED = "_raw_saved_"
MODULE_TABLES = frozenset({"_parameters", "_buffers", "_modules"})  # whose entries read as attributes of the module


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def can_weakref(value: object) -> bool:
    """On torch 2.11 a CUDA stream or event dies without clearing its weak references, which then dangle."""
    return type(value).__weakrefoffset__ != 0 and not issubclass(type(value), torch.Stream | torch.Event)


def weak(value: object) -> weakref.ref[Any]:
    """For an object of the user's. Raises `TypeError` as `weakref.ref` does."""
    if not can_weakref(value):
        raise TypeError(f"cannot refer weakly to a {type(value).__name__}")
    return weakref.ref(value)


def users_of(storage: torch.UntypedStorage) -> int:
    """It goes up by one for each tensor on the storage."""
    return torch._C._storage_Use_Count(storage._cdata)


def is_node(kind: type) -> bool:
    return hasattr(kind, "next_functions") and hasattr(kind, "register_prehook")


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(_SAVED))


def held_by_node(node: Any) -> Iterator[tuple[str, Any]]:
    """What an autograd node keeps alive, with a Python expression for each. No unpack hook runs."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        label = ".saved_tensors" if name == "_raw_saved_tensors" else f"._saved_{name.removeprefix(_SAVED)}"
        with contextlib.suppress(RuntimeError):  # the backward has run and released them
            saved = getattr(node, name)
            if isinstance(saved, tuple | list):
                yield from ((f"{label}[{index}]", item.data) for index, item in enumerate(saved) if item is not None)
            elif saved is not None:
                yield label, saved.data
    with contextlib.suppress(RuntimeError):
        for index, (parent, _) in enumerate(node.next_functions):
            yield f".next_functions[{index}][0]", parent
    if type(node).__name__ == "AccumulateGrad":
        yield ".variable", node.variable


def cast_leaf(tensor: torch.Tensor) -> torch.Tensor | None:
    """The leaf that `tensor`, or its base, is a direct cast of."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)
