"""`@graphtrack.eager`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from graphtrack.compat.dispatcher import never_traced
from graphtrack.errors import GraphtrackError

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function, /) -> Function:
    """Mark a function or a method to run for real on every call. A captured caller is graphed around it."""
    if not callable(function) or isinstance(function, type | torch.nn.Module | staticmethod):
        raise GraphtrackError(
            f"`eager` takes a function or a method, such as a module's `forward`, not a {type(function).__name__}."
        )

    @functools.wraps(function)
    def run_eagerly(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return cast(Function, never_traced(run_eagerly))


MARKED = eager(len).__code__  # of every marked function
