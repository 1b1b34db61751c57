"""Sees the tensors inside `torch.tensor([a, b])`, whose values torch reads behind the dispatcher's back."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphtrack.observe.operators import tensors_in

CONSTRUCTORS = {"tensor": torch, "as_tensor": torch, "asarray": torch, "new_tensor": torch.Tensor}


@contextlib.contextmanager
def watching_lists(names: set[str], on_read: Callable[[list[torch.Tensor]], None]) -> Iterator[None]:
    """Wrap the constructors in `names`. A torch function mode would see them too, but it switches fast paths off."""
    thread = threading.get_ident()

    def watched(constructor: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(constructor)
        def construct(*args: Any, **kwargs: Any) -> Any:
            lists = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)]
            if threading.get_ident() == thread and (tensors := tensors_in(lists)):
                on_read(tensors)
            return constructor(*args, **kwargs)

        return construct

    with contextlib.ExitStack() as stack:
        for name in names & CONSTRUCTORS.keys():
            owner = CONSTRUCTORS[name]
            original = getattr(owner, name)
            stack.callback(setattr, owner, name, original) if name in vars(owner) else stack.callback(
                delattr, owner, name
            )
            setattr(owner, name, watched(original))
        yield
