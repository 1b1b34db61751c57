"""The dispatcher: its stack of modes, operators' schemas, and ways to run an operator's insides."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])

_Key = torch._C.DispatchKey
_BACKENDS = {"cpu": _Key.CPU, "cuda": _Key.CUDA}
_depth = torch._C._len_torch_dispatch_stack
_at = torch._C._get_dispatch_stack_at
_push = torch._C._push_on_torch_dispatch_stack
_pop = torch._C._pop_torch_dispatch_stack

without_modes = torch._C._DisableTorchDispatch
without_torch_function = torch._C.DisableTorchFunction


def never_compiled(function: Function) -> Function:
    """Keep Dynamo out of `function` and its callees. `torch.compiler.disable` would import Dynamo, for seconds."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def never_traced(function: Function) -> Function:
    """Also make a call of `function` from compiled code a graph break, where Dynamo would inline it."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_compiled(function)


class Mode(TorchDispatchMode):
    """A dispatch mode under which `torch.compile` still compiles, and which can leave the stack from any depth.

    Entering it does not set PyTorch's process-wide "inside a mode" flags: two threads would corrupt them.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does it instead

    def __enter__(self) -> Any:
        _push(self)
        return self

    def __exit__(self, *error: Any) -> None:
        remove(self)


def modes() -> list[Any]:
    """This thread's modes, outermost first. The autograd engine's threads inherit the caller's."""
    return [_at(index) for index in range(_depth())]


def is_tracing() -> bool:
    """Whether fake tensors, functionalization or `make_fx` are at work. Their modes sit below all others."""
    return bool(_depth()) and _at(0).is_infra_mode()


def _pop_above(index: int) -> list[Any]:
    above = []
    while _depth() > index and not _at(_depth() - 1).is_infra_mode():
        above.append(_pop(None))
    return above[::-1]


def insert(mode: Mode, index: int) -> None:
    """Put `mode` on the stack with `index` modes below it."""
    for each in (mode, *_pop_above(index)):
        _push(each)


def remove(mode: Mode) -> int | None:
    """Take `mode` off the stack, and return where it was."""
    for index in reversed(range(_depth())):
        if _at(index) is mode:
            for each in _pop_above(index)[1:]:
                _push(each)
            return index
    return None


@contextlib.contextmanager
def suspended(mode: Mode) -> Iterator[None]:
    index = remove(mode)
    try:
        yield
    finally:
        if index is not None:
            insert(mode, index)


def dispatches(kind: type) -> bool:
    """Whether a tensor subclass has a `__torch_dispatch__` of its own."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def schema(op: Any) -> Any:
    """An operator's schema, or None for a higher-order operator such as `cond`."""
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


def composite_devices(op: Any) -> frozenset[str]:
    """The device types on which `op` is nothing but calls of other operators."""
    name = op.name()

    def has(key: Any) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    if not torch._C._dispatch_has_kernel(name) or not has(_Key.CompositeImplicitAutograd):
        return frozenset()
    if has(_Key.CompositeExplicitAutograd) or has(_Key.CompositeExplicitAutogradNonFunctional):
        return frozenset()
    return frozenset(device for device, key in _BACKENDS.items() if not has(key))


@functools.cache
def _tracks_views_itself(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.ADInplaceOrView)


def decompose(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Not `op.decompose`, which prefers Python decompositions that round differently from eager."""
    if _tracks_views_itself(op) or not torch.is_inference_mode_enabled():
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
    # Inside a mode, views of a parameter lose `requires_grad`, by which `matmul` picks its kernel.
    with torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False):
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


@functools.lru_cache(maxsize=4096)
def has_kernel(op: Any, device_type: str) -> bool:
    """Whether the dispatcher would go from the modes straight to a kernel for that device."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.BackendSelect):
        return False
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), _BACKENDS[device_type].name)


def call_kernel(op: Any, device_type: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator's kernel directly, so that the modes on the stack see what the kernel calls."""
    return op.redispatch(torch._C.DispatchKeySet(_BACKENDS[device_type]), *args, **kwargs)
