"""What torch's optimizers accept as an option, and then refuse at their first step."""

import torch

_INIT_GROUP = torch.optim.Adagrad._init_group.__code__
# Torch 2.11 has no fused Adagrad for CUDA, and says so only by this keyword.
_FUSES_ADAGRAD = not any(type(names) is tuple and "cuda_unsupported" in names for names in _INIT_GROUP.co_consts)


def options_of(optimizer: torch.optim.Optimizer, device_type: str) -> set[str]:
    lacks_kernel = isinstance(optimizer, torch.optim.Adagrad) and device_type == "cuda" and not _FUSES_ADAGRAD
    return set(optimizer.defaults) - ({"fused"} if lacks_kernel else set())
