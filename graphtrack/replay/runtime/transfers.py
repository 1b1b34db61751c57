"""What goes from the host to the device ahead of a CUDA graph."""

import collections
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime.arena import aligned, byte_buffer

_THROTTLED_NBYTES = 64 << 10


class Uploads:
    """Device copies of the CPU tensors that a graph's kernels read.

    The buffer is made before the capture: it is filled ahead of the graph, so it cannot share the pool's bytes.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.buffer = byte_buffer(nbytes, device)
        self._used_nbytes = 0
        self._constants: list[tuple[Tensor, Tensor]] = []

    def add(self, source: Tensor, *, is_constant: bool) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Returns the device copy, and what fills it again."""
        start, self._used_nbytes = self._used_nbytes, self._used_nbytes + aligned(source.nbytes)
        if self._used_nbytes > self.buffer.nbytes:
            raise Obstacle("it uploads more on each call", "Pass those tensors in on the device.", retry=True)
        strides = torch.empty_like(source, device="meta").stride()
        target = self.buffer[start : start + source.nbytes].view(source.dtype)
        target = target.as_strided(source.shape, strides).detach()
        if is_constant:
            self._constants.append((target, source.detach().clone()))
        return target, functools.partial(_upload, collections.deque(), target)

    def send_constants(self) -> None:
        while self._constants:
            _upload(collections.deque(), *self._constants.pop())


def _upload(pending: collections.deque[torch.cuda.Event], target: Tensor, source: Tensor) -> None:
    # New pinned memory each time: the device reads it when it gets there, and torch reuses it only after that.
    pinned = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="cpu", pin_memory=True)
    with torch.inference_mode():
        target.copy_(pinned.copy_(source), non_blocking=True)
    if pinned.nbytes > _THROTTLED_NBYTES:  # a host that runs far ahead would pin a copy for every call in flight
        pending.append(torch.cuda.current_stream(target.device).record_event())
        if len(pending) > 2:
            pending.popleft().synchronize()
