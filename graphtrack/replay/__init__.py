"""`capture`: warm-up, capture and replay, behind guards. docs/design.md follows one call through these modules."""

from collections.abc import Callable
from typing import Any, overload

import torch

from graphtrack.errors import GraphtrackError
from graphtrack.replay.disabling import disabled
from graphtrack.replay.eager_mark import eager
from graphtrack.replay.modules import wrap_module
from graphtrack.replay.options import parse_options
from graphtrack.replay.wrapper import Graphed, explain, rewrap

__all__ = ["capture", "disabled", "eager", "explain"]


@overload
def capture(function: torch.nn.Module, /, **options: Any) -> Any: ...
@overload
def capture(function: Callable[..., Any], /, **options: Any) -> Graphed: ...
@overload
def capture(**options: Any) -> Callable[[Callable[..., Any]], Graphed]: ...
def capture(*given: Any, **options: Any) -> Any:
    """Replay a function, a method or a module from graphs, with the results and effects of an eager call.

    Options: `warmup`, `strict`, `split`, `shared`, `buckets`, `max_graphs`, `verify` and `dump`; see docs/capture.md.
    Raises `GraphtrackError` for a bad option. What no graph can hold runs for real, and the rest is graphed around
    it. If that leaves most of a call eager, there is one `GraphtrackWarning`.

    >>> double = capture(lambda x: x * 2)
    >>> [double(torch.tensor([n])).item() for n in range(3)], double.stats.replays
    ([0, 2, 4], 2)
    """
    parsed = parse_options(options)

    def wrap(function: Any) -> Any:
        if isinstance(function, staticmethod):
            return staticmethod(wrap(function.__func__))
        if not callable(function) or isinstance(function, type):
            raise GraphtrackError(f"`capture` takes a function, a method or a module, not {function!r}.")
        return wrap_module(function, parsed) if isinstance(function, torch.nn.Module) else rewrap(function, parsed)

    if len(given) > 1:
        raise GraphtrackError("`capture` takes one function, and its options by keyword. It needs no example inputs.")
    return wrap(*given) if given else wrap
