"""What goes from the host to the device ahead of a CUDA graph."""

import collections

import torch
from torch import Tensor

from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime.arena import aligned, byte_buffer

_THROTTLED_NBYTES = 64 << 10


class Upload:
    """Fills one device copy."""

    def __init__(self, target: Tensor) -> None:
        self.target, self._pending = target, collections.deque[torch.cuda.Event]()

    def __call__(self, source: Tensor) -> None:
        """The source may change as soon as this returns."""
        # New pinned memory each time: the device reads it when it gets there, and torch reuses it only after that.
        target = self.target
        pinned = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="cpu", pin_memory=True)
        with torch.inference_mode():
            target.copy_(pinned.copy_(source), non_blocking=True)
        if pinned.nbytes > _THROTTLED_NBYTES:  # a host that runs far ahead would pin a copy for every call in flight
            self._pending.append(torch.cuda.current_stream(target.device).record_event())
            if len(self._pending) > 2:
                self._pending.popleft().synchronize()

    def queue(self, source: Tensor) -> None:
        """As eager's `non_blocking=True` does: the device reads a pinned source itself, in its turn."""
        with torch.inference_mode():
            self.target.copy_(source, non_blocking=True) if source.is_pinned() else self(source)


class Uploads:
    """Device copies of the CPU tensors that a graph's kernels read.

    The buffer is made before the capture: it is filled ahead of the graph, so it cannot share the pool's bytes.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.buffer = byte_buffer(nbytes, device)
        self.waits = False  # an eager call would, for one of them
        self._used_nbytes = 0
        self._constants: list[tuple[Tensor, Tensor]] = []

    def add(self, source: Tensor, *, is_constant: bool) -> Upload:
        start, self._used_nbytes = self._used_nbytes, self._used_nbytes + aligned(source.nbytes)
        if self._used_nbytes > self.buffer.nbytes:
            raise Obstacle("it uploads more on each call", "Pass those tensors in on the device.", retry=True)
        strides = torch.empty_like(source, device="meta").stride()
        target = self.buffer[start : start + source.nbytes].view(source.dtype)
        target = target.as_strided(source.shape, strides).detach()
        if is_constant:
            self._constants.append((target, source.detach().clone()))
        return Upload(target)

    def send_constants(self) -> None:
        while self._constants:
            target, source = self._constants.pop()
            Upload(target)(source)
