"""The parts of TorchDynamo's C++ half that are of use without compiling anything."""

import contextlib
import re
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import guards

from graphtrack.compat.storage import layout_guard

_guards: Any = guards
EVAL_FRAME = "torch._dynamo.eval_frame"  # it takes a second to import, and until then no stance has been set
_NAME = re.compile(r"[^\W\d]\w*")
_REMARK = re.compile(r"(  # |, accessed_by=|, type=).*")
_OWN_GLOBAL = re.compile(r"^__(?!.*[a-z]__$)|_\d+_c\d+$")


def forces_eager() -> bool:
    """Whether `torch.compiler.set_stance("force_eager")` is in force."""
    try:
        return sys.modules[EVAL_FRAME]._stance.stance == "force_eager"  # type: ignore[no-any-return]
    except (KeyError, AttributeError):  # another thread may be importing it
        return False


def guarded_names(code: CodeType) -> set[str]:
    """If Dynamo wrote `code`: the names in its guards, among which is each one that the traced functions read."""
    module = sys.modules.get(EVAL_FRAME)
    if module is None or (original := sys.modules["torch._dynamo.utils"].orig_code_map.get(code)) is None:
        return set()
    entries = (entry for entry in module._debug_get_cache_entry_list(original) if entry.code is code)
    # Only the printed tree is whole: `code_parts` leaves out what lies behind a dict that is iterated over.
    return {name for entry in entries for name in _NAME.findall(_REMARK.sub("", str(entry.guard_manager)))}


def is_own_global(name: object) -> bool:
    """Whether Dynamo may have put it among a function's globals, for the code that it wrote."""
    return isinstance(name, str) and _OWN_GLOBAL.search(name) is not None


def tensor_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A check that its arguments have the types, layouts, dtypes, devices and `requires_grad` of `tensors`.

    It ignores strides that address nothing: `ids[:, -1:]` of one growing row is always the same to it.
    """
    return layout_guard(tensors, significant_strides)


def significant_strides(tensor: torch.Tensor) -> tuple[int | None, ...]:
    sizes, strides = tensor.shape, tensor.stride()
    if 0 in sizes:
        return (None,) * len(sizes)
    return tuple([None if n == 1 else s for n, s in zip(sizes, strides, strict=True)]) if 1 in sizes else strides


def global_state_check() -> Callable[[], bool]:
    """A check that grad mode, autocast, TF32, determinism and the default dtype are as they are now."""
    check: Callable[[], bool] = _guards.GlobalStateGuard().check
    return check


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` at half the cost. For CUDA it uses the current device."""
    function: Callable[..., torch.Tensor] = (
        _guards._empty_strided_cuda if device.type == "cuda" else _guards._empty_strided_cpu
    )
    return function


def without_donated_buffers() -> contextlib.AbstractContextManager[Any]:
    """Let a compiled backward run with `retain_graph=True`."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)  # type: ignore[attr-defined,no-any-return]
