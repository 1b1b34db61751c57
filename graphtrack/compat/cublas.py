"""Torch's cuBLAS workspaces, which a graph goes on using after torch has freed them."""

import functools
import os
from typing import Any

import torch

from graphtrack.compat.schemas import is_aten

# One for each thread and stream. From 2.15 each op takes its own, from the graph's pool like any temporary.
CACHES_WORKSPACES = torch.__version__ < "2.15" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"

_TAGS = {torch.Tag.pointwise, torch.Tag.reduction, torch.Tag.view_copy}
_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "index", "scatter", "masked_", "embedding", "rand", "nll_loss")
_NAMES = {"copy", "_to_copy", "_local_scalar_dense", "cat", "stack", "gather", "cumsum", "sort", "topk", "flip", "roll"}
_NAMES |= {"fill", "zero", "zeros", "ones", "full", "arange", "scalar_tensor", "tril", "triu", "repeat", "where"}
_NAMES |= {"normal", "uniform", "bernoulli", "native_dropout", "_softmax", "_log_softmax", "native_layer_norm"}
_NAMES |= {"slice", "select", "gelu", "mse_loss", "constant_pad_nd"}


@functools.lru_cache(maxsize=4096)
def may_use_workspace(op: Any) -> bool:
    """Whether an operator that touches bytes may call cuBLAS. The lists are of those that are known not to."""
    if not CACHES_WORKSPACES:
        return False
    if not is_aten(op):
        return True
    if "mm" in (name := op._opname.removeprefix("new_")).split("_"):
        return True
    for suffix in ("_", "_like", "_data", "_backward"):
        name = name.removesuffix(suffix)
    return _TAGS.isdisjoint(op.tags) and name not in _NAMES and not name.startswith(_PREFIXES)
