"""Version counters, graph tasks and activation checkpointing."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

bump_versions: Callable[[Iterable[torch.Tensor]], None] = torch._C._increment_version
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_zero(tensor: torch.Tensor) -> bool:
    """Whether it is one of autograd's tensors of zeros, which have no memory."""
    return tensor._is_zerotensor()  # type: ignore[no-any-return]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_hooked(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and (tensor.retains_grad or bool(tensor._backward_hooks))


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made a node, if one did."""
    return getattr(node, "_forward_cls", None)


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that looks at each argument for functorch's sake."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def leaf_like(tensor: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """A leaf over `tensor`'s memory with the class and the `requires_grad` of `real`."""
    return torch.Tensor._make_subclass(type(real), tensor, real.requires_grad)


def set_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    if conj or neg:
        torch._C._set_conj(tensor, conj)
        torch._C._set_neg(tensor, neg)
    return tensor


def nodes_behind(node: Any) -> Iterator[Any]:
    """The node and all that its gradient flows to."""
    seen, stack = {node}, [node]
    while stack:
        yield (node := stack.pop())
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                stack.append(following)


def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def is_spent(tensor: torch.Tensor) -> bool:
    """Whether a backward has already freed something that a backward from `tensor` would need."""
    for node in nodes_behind(tensor.grad_fn):
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                try:
                    getattr(node, name)
                except RuntimeError:
                    return True
    return False


def checkpoint_of(pack_hook: Any) -> tuple[Any, bool] | None:
    """If the hook is `torch.utils.checkpoint`'s: an object for the region, and whether it is recomputing."""
    while hasattr(pack_hook, "__wrapped__"):
        pack_hook = pack_hook.__wrapped__
    if getattr(pack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack_hook.__code__.co_freevars, pack_hook.__closure__ or (), strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, False
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return None
