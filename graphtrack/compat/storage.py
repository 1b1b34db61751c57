"""Private PyTorch calls for storages over raw addresses, and for working unseen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_Strides = Callable[[torch.Tensor], Sequence[int | None]]  # None matches any stride


def storage_at(address: int, nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """A storage that owns nothing. Neither the address nor the device is checked."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


class Unobserved:
    """A context whose ops reach no dispatch mode and no function mode."""

    __slots__ = ("_dispatch", "_function")

    def __init__(self) -> None:
        self._dispatch = torch._C._DisableTorchDispatch()
        self._function = torch._C.DisableTorchFunction()

    def __enter__(self) -> None:
        self._dispatch.__enter__()
        self._function.__enter__()

    def __exit__(self, *error: object) -> None:
        self._function.__exit__(None, None, None)
        self._dispatch.__exit__(None, None, None)


def is_observed() -> bool:
    """Whether a dispatch mode is active on this thread."""
    return torch._C._len_torch_dispatch_stack() > 0


def raw_stream(index: int) -> int:
    """The handle of a CUDA device's current stream, without building a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(index)


def stream_is_capturing() -> bool:
    """CUDA's own answer for the current stream. The host engine overrides the public function."""
    return bool(torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing())


def after_each_capture(action: Callable[[], None]) -> None:
    """Call `action` when any CUDA graph's capture ends. Before PyTorch 2.14 there is no such hook, and it never is."""
    if register := getattr(torch.cuda.graphs, "register_graph_capture_end_hook", None):
        register(lambda graph: action())


def layout_guard(tensors: Sequence[torch.Tensor], strides_of: _Strides = lambda t: t.stride()) -> Callable[..., bool]:
    """A check, in C++, that its arguments have these types, devices, dtypes, sizes, strides and lazy signs."""
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(strides_of(tensor)) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes with the lazy negation bit flipped."""
    return torch._neg_view(tensor)
