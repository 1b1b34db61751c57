"""Sees the tensors inside `torch.tensor([a, b])`, whose values torch reads behind the dispatcher's back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphtrack.compat import modes
from graphtrack.compat.patches import ThreadPatch
from graphtrack.observe.operators import tensors_in

_OWNERS = {"tensor": "", "as_tensor": "", "asarray": "", "new_tensor": "Tensor"}
_CONSTRUCTORS = {name: ThreadPatch("torch", owner, name) for name, owner in _OWNERS.items()}
# Any other road from a list to a tensor, such as `torch.FloatTensor([a, b])` or `x[:, [i, 1]]`, goes through these.
_CONVERSIONS = [ThreadPatch("torch", "Tensor", name) for name in ("__float__", "__index__", "__complex__")]


@contextlib.contextmanager
def watching_lists(names: set[str], on_read: Callable[[list[torch.Tensor]], None]) -> Iterator[None]:
    """Wrap the constructors in `names`. A torch function mode would see them too, but it switches fast paths off."""

    def construct(constructor: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if tensors := tensors_in([arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)]):
            on_read(tensors)
        return constructor(*args, **kwargs)

    def convert(conversion: Callable[..., Any], tensor: torch.Tensor, /) -> Any:
        if modes.bypasses_dispatch_modes():
            on_read([tensor])
        return conversion(tensor)

    with contextlib.ExitStack() as stack:
        for patch in _CONVERSIONS if names else ():
            stack.enter_context(patch.around(convert))
        for name in names & _CONSTRUCTORS.keys():
            stack.enter_context(_CONSTRUCTORS[name].around(construct))
        yield
