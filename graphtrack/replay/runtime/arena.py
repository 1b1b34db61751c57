"""Raw memory for static buffers."""

import torch

from graphtrack.memory.blob import empty_strided

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def byte_buffer(nbytes: int, device: torch.device) -> torch.Tensor:
    """Memory from the device's registered allocator, which need not align it."""
    with torch.inference_mode(False):
        if not nbytes:  # most captures upload nothing, and have no host ops
            return torch.empty(0, dtype=torch.uint8, device=device)
        memory = empty_strided((nbytes + ALIGNMENT,), (1,), dtype=torch.uint8, device=device)
        start = -memory.data_ptr() % ALIGNMENT
        return memory[start : start + nbytes]
