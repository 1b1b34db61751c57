"""Where torch keeps the Python state of modules, optimizers and tensors."""

import sys
from typing import Any

import torch

from graphtrack.compat.references import MODULE_TABLES

CustomOp: type = torch._library.custom_ops.CustomOpDef
BOOKKEEPING = frozenset(
    {*MODULE_TABLES, "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}
)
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


def has_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module)[name] for name in BOOKKEEPING if name.endswith("_hooks"))


def is_builtin_layer(cls: type) -> bool:
    return cls.__module__.startswith("torch.nn.modules.") and cls is not torch.nn.Module


def is_static_to_dynamo(tensor: torch.Tensor) -> bool:
    """Whether Dynamo took `tensor` from a module, or the user marked its address as static."""
    return bool(getattr(tensor, "_dynamo_static_input_type", None))


def custom_op_function(definition: Any) -> Any:
    return definition._init_fn
