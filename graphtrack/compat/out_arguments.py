"""Functions of torch that leave their `out=` unwritten while any dispatch mode is active."""

import contextlib
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from graphtrack.compat.patches import Patch, Patches


def _writing_out(function: Callable[..., Tensor], /, *args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    result = function(*args, **kwargs)
    return result if out is None else out.resize_(result.shape).copy_(result)


PATCHES = Patches(Patch("torch.linalg", "", "matrix_rank", _writing_out))
_UNPATCHED = contextlib.nullcontext()


def patched_for(names: Container[str]) -> contextlib.AbstractContextManager[None]:
    """For code that is known to mention only these names."""
    return PATCHES if "matrix_rank" in names else _UNPATCHED
