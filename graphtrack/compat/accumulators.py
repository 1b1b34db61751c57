"""A leaf's `AccumulateGrad` node remembers the stream that it was made on, which a capture must not wait for."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_C: Any = torch._C


@contextlib.contextmanager
def accumulating_on_this_stream(leaves: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keep a backward inside a capture off the stream on which a still living `AccumulateGrad` was made."""
    with contextlib.ExitStack() as stack:
        if hasattr(_C, "_set_override_stale_capture_stream"):
            stack.callback(_C._set_override_stale_capture_stream, _C._override_stale_capture_stream())
            _C._set_override_stale_capture_stream(True)
        else:
            for leaf in filter(_is_held, leaves):
                stack.enter_context(_new_accumulator(leaf))
        yield


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Whether it is a leaf whose gradient goes through a Python hook, on the leaf itself or on its node."""
    if not (tensor.is_leaf and tensor.requires_grad):
        return False
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        return True
    return not tensor.is_inference() and _is_held(tensor) and any(_node_hooks(_accumulator(tensor)))


def _node_hooks(node: Any) -> Iterator[tuple[str, Any]]:
    """Each with the name of the method that registers it. A node shows them only through the handle of one more."""
    for register in ("register_prehook", "register_hook"):
        with getattr(node, register)(lambda *grads: None) as handle:
            hooks = handle.hooks_dict_ref()
        yield from ((register, hook) for hook in hooks.values())


def _accumulator(leaf: torch.Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(leaf).node


def _is_held(leaf: torch.Tensor) -> bool:
    """Whether something keeps the leaf's node alive. Otherwise each lookup makes a new one."""
    _accumulator(leaf).metadata["graphtrack"] = True
    return bool(_accumulator(leaf).metadata.pop("graphtrack", False))


@contextlib.contextmanager
def _new_accumulator(leaf: torch.Tensor) -> Iterator[None]:
    """Lend the leaf another `TensorImpl`, and so another node.

    The old node has to come back: DistributedDataParallel and its like hold it, and hang their hooks on it.
    """
    old, twin = _accumulator(leaf), leaf.detach().requires_grad_()
    twin.grad_dtype = leaf.grad_dtype
    _exchange(leaf, twin)
    try:
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(leaf, name)) is not None:
                setattr(leaf, name, hooks)  # attaches them to the `TensorImpl`
        new = _accumulator(leaf)
        for register, hook in _node_hooks(old):
            getattr(new, register)(hook)
        yield
    finally:
        _exchange(leaf, twin)
        leaf.requires_grad_(twin.requires_grad)  # a change that the call made has to show


def _exchange(leaf: torch.Tensor, twin: torch.Tensor) -> None:
    """The leaf keeps its gradient, and the twin has none."""
    grad = leaf.grad
    _C._swap_tensor_impl(leaf, twin)
    leaf.grad, twin.grad = grad, None
