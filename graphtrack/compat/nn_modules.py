"""Where torch keeps the Python state of modules, optimizers and tensors."""

import os
import sys
from types import CodeType, FunctionType
from typing import Any

import torch

from graphtrack.compat.references import MODULE_TABLES

CustomOp: type = torch._library.custom_ops.CustomOpDef
call_with_hooks: FunctionType = vars(torch.nn.Module)["_call_impl"]
CALLEES_OF_A_CALL = ("forward_call", "hook")  # its variables
_MODULE: Any = sys.modules[torch.nn.Module.__module__]
BOOKKEEPING = frozenset(
    {*MODULE_TABLES, "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
)
WAYS_IN = frozenset({"__call__", "_compiled_call_impl", "forward"})  # what else decides what calling a module runs
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# Their objects are caches and machinery, which change without changing any result.
OPAQUE_PACKAGES = (
    "graphtrack.",
    "triton.",
    "torch._",
    "torch.fx.",
    "torch.distributed.distributed_c10d",
    "_thread",
    "threading",
)

_GLOBAL_HOOKS = {
    "torch.nn.modules.module": (
        "_global_forward_hooks",
        "_global_forward_pre_hooks",
        "_global_backward_hooks",
        "_global_backward_pre_hooks",
    ),
    "torch.optim.optimizer": ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"),
}


def global_hooks() -> dict[str, dict[int, Any]]:
    return {name: getattr(sys.modules[module], name) for module, names in _GLOBAL_HOOKS.items() for name in names}


def unread_names(code: CodeType) -> frozenset[str]:
    """Those that `code` mentions in vain. Each would be one more thing to watch in every module."""
    if code is torch.nn.Module.__init__.__code__:  # it only assigns, and slicing a `ModuleList` runs it
        return frozenset(name for name in code.co_consts if type(name) is str)
    if code is call_with_hooks.__code__:  # it reads them only after its `inner` has run, which names them too
        return frozenset({"_forward_hooks_with_kwargs", "_forward_hooks_always_called"})
    return frozenset()


def has_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module)[name] for name in BOOKKEEPING if name.endswith("_hooks"))


def is_compiled(module: Any) -> bool:
    return module._compiled_call_impl is not None


def only_calls_forward(module: Any) -> bool:
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        or _MODULE._global_forward_hooks or _MODULE._global_forward_pre_hooks or _MODULE._global_backward_hooks
        or _MODULE._global_backward_pre_hooks or module._compiled_call_impl is not None
    )  # fmt: skip


def is_call_machinery(code: CodeType) -> bool:
    """Whether it lies between `module(x)` and the module's forward or its hooks."""
    is_own = code.co_filename == call_with_hooks.__code__.co_filename
    return is_own and code.co_name in ("_wrapped_call_impl", "_call_impl", "inner")


def only_passes_calls_on(code: CodeType) -> bool:
    """Whether it is a layer's, or a decorator's such as `torch.no_grad()`."""
    is_decorator = code.co_filename == torch.utils._contextlib.__file__ or code.co_name == "decorate_autocast"
    is_decorator = is_decorator or code.co_qualname.startswith("ContextDecorator.")
    return is_decorator or os.path.dirname(code.co_filename) == os.path.dirname(call_with_hooks.__code__.co_filename)


def is_builtin_layer(cls: type) -> bool:
    return cls.__module__.startswith("torch.nn.modules.") and cls is not torch.nn.Module


def is_static_to_dynamo(tensor: torch.Tensor) -> bool:
    """Whether Dynamo took `tensor` from a module, or the user marked its address as static."""
    return bool(getattr(tensor, "_dynamo_static_input_type", None))


def custom_op_function(definition: Any) -> Any:
    return definition._init_fn
