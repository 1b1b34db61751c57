"""Torch's settings as a call can change them: how each is read, and how it is put back."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.backends import mha

from graphtrack.compat import modes

_C: Any = torch._C


class Switch(NamedTuple):
    name: str
    get: Callable[[], Any]
    put: Callable[[Any], object] | None = None  # None for one that only a context manager changes
    needs_guard: bool = False  # no guard of `modes` covers it


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _put_autocast_nesting(depth: int) -> None:
    for _ in range(_autocast_nesting() - depth):
        torch.autocast_decrement_nesting()


def _autocast(device: str) -> Switch:
    def put(state: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(device, state[0])
        torch.set_autocast_dtype(device, state[1])

    return Switch("autocast", lambda: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)), put)


def _precision(op: str) -> Switch:
    get, put = (getattr(_C, f"_{verb}_fp32_precision_{verb}ter") for verb in ("get", "set"))
    return Switch("TF32", functools.partial(get, "cuda", op), functools.partial(put, "cuda", op))


# C++ changes these too, with no call that Python sees, so they are read before every call.
ALWAYS = (
    Switch("inference mode", torch.is_inference_mode_enabled),
    Switch("grad mode", torch.is_grad_enabled, _C._set_grad_enabled),
    _autocast("cpu"),
    _autocast("cuda"),
    Switch("autocast", _autocast_nesting, _put_autocast_nesting),
    Switch("the default device", modes.ALL["the default device"], torch.set_default_device),
    Switch("the default dtype", torch.get_default_dtype, torch.set_default_dtype),
    Switch("the torch function modes", _C._len_torch_function_stack),
    Switch("the dispatch modes", modes.dispatch_depth),
    Switch("the saved-tensor hooks", lambda: modes.saved_tensor_hooks() is None),
    Switch("the attention fast path", mha.get_fastpath_enabled, mha.set_fastpath_enabled),
    Switch("forward-mode AD", lambda: forward_ad._current_level),
)
_COVERED = re.compile(r"_set_(fwd_)?grad_enabled|set_autocast_|_set_default_dtype|_set_(multithreading|view_replay)")
_GUARDED = re.compile(r"sdp|tf32|setDevice|fp16_accumulation")
_SETTER = re.compile(r"(?<![a-zA-Z])set(?=_|[A-Z])")
STREAM = Switch("the current stream", torch.cuda.current_stream, torch.cuda.set_stream)
_IRREGULAR = {
    "_cuda_setStream": (STREAM,),
    "_accelerator_setStream": (STREAM,),
    "_set_fp32_precision_setter": tuple(map(_precision, ("matmul", "conv", "rnn"))),
    "_set_deterministic_algorithms": (
        Switch(
            "deterministic algorithms",
            lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
            lambda state: _C._set_deterministic_algorithms(state[0], warn_only=state[1]),
        ),
    ),
}


@functools.cache
def set_by(name: str) -> tuple[Switch, ...] | None:
    """What the function `torch._C.<name>` changes, apart from `ALWAYS`. None if that cannot be read."""
    if name in _IRREGULAR or _COVERED.match(name) or not _SETTER.search(name):
        return _IRREGULAR.get(name, ())
    stem = re.sub(r"^_?set_", "", name)
    sdp = f"_get_{stem.removeprefix('sdp_use_')}_sdp_enabled"
    spellings = _SETTER.sub("get", name), _SETTER.sub("is", name), f"_get_{stem}", f"_is_{stem}", sdp
    get, put = next((getattr(_C, each) for each in spellings if hasattr(_C, each)), None), getattr(_C, name, None)
    if get is None or put is None:
        return None
    needs_guard = not _GUARDED.search(name)
    return (Switch(f"`{stem}`", get, lambda state: put(*state) if type(state) is tuple else put(state), needs_guard),)


@functools.cache
def read_by(name: str) -> tuple[Switch, ...]:
    """What the function `torch._C.<name>` reads."""
    setter = re.sub(r"(?<![a-zA-Z])(get|is)(?=_|[A-Z])", "set", name, count=1)
    return (set_by(setter) or ()) if setter != name else ()
