"""The thread's and the process's settings that change what a call computes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

_C: Any = torch._C
Getter = Callable[[], object]

dispatch_depth: Callable[[], int] = _C._len_torch_dispatch_stack
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
saved_tensor_hooks: Callable[[], tuple[Any, Any] | None] = functools.partial(
    _C._autograd._top_saved_tensors_default_hooks, True
)


SETS_DEVICE = DeviceContext.__torch_function__.__code__  # it lies between the caller of a torch function and its ops


def _function_modes() -> Iterator[object]:
    return map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))


def is_transformed() -> bool:
    if _C._len_torch_function_stack() and any(type(mode) is not DeviceContext for mode in _function_modes()):
        return True
    return bool(_C._is_tracing() or forward_ad._current_level >= 0 or _C._are_functorch_transforms_active())


def bypasses_dispatch_modes() -> bool:
    """As torch does while it fills a tensor from a list."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python))


def _default_device() -> object:
    """`with torch.device(...)` only pushes a mode, where `set_default_device` also sets a global."""
    if not _C._len_torch_function_stack():
        return None
    return next((mode.device for mode in [*_function_modes()][::-1] if isinstance(mode, DeviceContext)), None)


def _precision(op: str) -> Getter:
    return functools.partial(_C._get_fp32_precision_getter, "cuda", op)


def _if_present(getters: dict[str, str]) -> dict[str, Getter]:
    return {setting: getattr(_C, name) for setting, name in getters.items() if hasattr(_C, name)}


_GENERAL: dict[str, Getter] = {
    "inference mode": torch.is_inference_mode_enabled,
    "a function transform": is_transformed,
    "the default device": _default_device,
    "allow_fp16_accumulation": _C._get_cublas_allow_fp16_accumulation,
}
_ATTENTION: dict[str, Getter] = {
    "flash attention": _C._get_flash_sdp_enabled,
    "memory-efficient attention": _C._get_mem_efficient_sdp_enabled,
    "cuDNN attention": _C._get_cudnn_sdp_enabled,
    "math attention": _C._get_math_sdp_enabled,
    "half-precision sums in math attention": _C._get_math_sdp_allow_fp16_bf16_reduction,
    "the attention fast path": torch.backends.mha.get_fastpath_enabled,
    **_if_present({"FlashAttention-3": "_get_fa3_sdp_enabled", "FlashAttention-4": "_get_fa4_sdp_enabled"}),
}
_CUDNN: dict[str, Getter] = {
    "cuDNN": _C._get_cudnn_enabled,
    "cudnn.deterministic": _C._get_cudnn_deterministic,
    "TF32 in convolutions": _precision("conv"),
    "TF32 in RNNs": _precision("rnn"),
    "oneDNN": _C._get_mkldnn_enabled,
}
# These are what `dynamo.global_state_check` covers.
_GLOBAL: dict[str, Getter] = {
    "grad mode": torch.is_grad_enabled,
    "autocast on the CPU": lambda: torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    "autocast on CUDA": lambda: torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    "TF32": _precision("matmul"),
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "the default dtype": torch.get_default_dtype,
}
ALL = _GLOBAL | _GENERAL | _ATTENTION | _CUDNN
# Each concerns the calls that mention one of its words. Two are not in `ALL`, which files a call's graphs: on a Hopper
# GPU the first attention changes the order itself, and the library takes microseconds to read.
_BY_WORDS: dict[tuple[str, ...], list[Getter]] = {
    ("attention", "sdp", "transformer"): [*_ATTENTION.values(), _C._get_sdp_priority_order],
    ("convolution", "norm", "cudnn", "lstm", "gru", "rnn"): [*_CUDNN.values()],
    ("autocast",): [functools.partial(torch.get_autocast_dtype, kind) for kind in ("cpu", "cuda")],  # even while off
    ("aten.linalg_", "aten._linalg_", "cholesky", "triangular_solve"): [_C._get_linalg_preferred_backend],
}


def getters(names: set[str]) -> list[Getter]:
    """The settings outside Dynamo's global state that concern a call, given the names of its functions and ops."""
    text = " ".join(names).lower().replace("linalg_vector_norm", "norm")
    groups = (group for words, group in _BY_WORDS.items() if any(word in text for word in words))
    return [*_GENERAL.values(), *itertools.chain(*groups)]


@contextlib.contextmanager
def observable() -> Iterator[None]:
    """Make all of a call's work pass through this thread's dispatcher."""
    lifted = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)  # else `torch.tensor([1], device="cuda")` uploads out of sight
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _C._set_only_lift_cpu_tensors(lifted)


@contextlib.contextmanager
def without_autocast_cache(*, only_clear: bool) -> Iterator[None]:
    """A cast cached before a capture would be freed under the graph, and one cached inside would stay in its pool.

    Dynamo guards the switch, so around a compiled callee the cache is only cleared.
    """
    enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(enabled and only_clear)
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(enabled)


inference = _C._InferenceMode  # `torch.inference_mode` with none of its Python
RAW = functools.partial(inference, True), _C._DisableAutocast, _C.DisableTorchFunction


@contextlib.contextmanager
def raw() -> Iterator[None]:
    """Run ops as they were recorded: below autograd and autocast."""
    with RAW[0](), RAW[1](), RAW[2]():
        yield


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """As `raw`, but a dispatch mode still gets composite ops in pieces."""
    with _C._InferenceMode(False), torch.no_grad(), _C._DisableAutocast(), _C.DisableTorchFunction():
        yield
