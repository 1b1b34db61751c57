"""A CPU scalar tensor that a CUDA kernel takes by value: part of the key at first, and uploaded once it has changed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphtrack.observe.observer import Call
from graphtrack.observe.recorder import serial
from graphtrack.replay.record.host_ops import Sources
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES, Hints, contents
from graphtrack.replay.state.slots import Slot

_aten = torch.ops.aten
# With the op that leaves its arguments alone. These take a CPU scalar in float32, where the tensor has less precision.
_ARITHMETIC = {"aten.rsub.Tensor": _aten.rsub.Tensor} | {
    f"aten.{name}{suffix}.Tensor": getattr(_aten, name).Tensor
    for name in ("add", "sub", "mul", "div")
    for suffix in ("", "_")
}
_OTHERS = {f"aten.{name}.Tensor" for name in ("eq", "ne", "lt", "le", "gt", "ge", "fill_")}
_OTHERS |= {f"aten.{name}{end}.Tensor" for name in ("lerp", "clamp", "clamp_min", "clamp_max") for end in ("", "_")}
_OTHERS |= {"aten.maximum.default", "aten.minimum.default", "aten.where.self"}
_HALVES = (torch.float16, torch.bfloat16)


class CpuScalars:
    def __init__(self, hints: Hints, seen: dict[Slot, Tensor], *, is_backward: bool) -> None:
        """`seen` has what the call finds in each tensor's slot. A backward finds its forward's scalars in none."""
        self._hints, self._is_backward = hints, is_backward
        self._slots = [(serial(tensor.untyped_storage()), slot) for slot, tensor in seen.items() if tensor.is_cpu]

    def on_device(self, call: Call, tensors: list[Tensor], sources: Sources) -> Callable[..., Any] | None:
        """If the call's CPU tensors are to be uploaded: what then gives the result that it would have had."""
        if sources == frozenset() or any(t.is_complex() or (t.is_cpu and t.dim()) for t in tensors):
            return None
        if call.name in _ARITHMETIC:
            divides = call.name.startswith("aten.div") and call.args[1].is_cpu
            function: Callable[..., Any] = functools.partial(
                _arithmetic, call.function, _ARITHMETIC[call.name], divides
            )
        elif call.name in _OTHERS and not any(tensor.dtype in _HALVES for tensor in tensors):
            function = call.function
        else:
            return None
        slots = [slot for number, slot in self._slots if sources and number in sources]
        if sources is None or self._is_backward or any(slot.path in self._hints.varying for slot in slots):
            return function
        self._hints.scalars |= {s.path: contents(s.value) for s in slots if s.value.nbytes <= MAX_VALUE_NBYTES}
        return None


def _arithmetic(op: Any, pure: Any, divides: bool, left: Tensor, right: Tensor, **kwargs: Any) -> Tensor:
    """As CUDA's kernels do with a CPU scalar: in float32 at least, and with a divisor's reciprocal."""
    dtype = torch.result_type(left, right)
    if not divides and dtype not in _HALVES:
        return op(left, right, **kwargs)  # type: ignore[no-any-return]
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)
    function, right = (torch.mul, right.double().reciprocal()) if divides else (pure, right)
    result = function(left.to(wide), right.to(wide), **kwargs)
    return result.to(dtype) if op is pure else left.copy_(result)
