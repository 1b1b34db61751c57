"""What crosses between the host and a CUDA graph: uploads before it, and failed checks after it."""

import collections
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime.arena import aligned, byte_buffer
from graphtrack.replay.runtime.cuda import streams_of

MAX_CHECKS = 512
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


class Checks:
    """Checks whose only use is to raise. The graph sets a flag, and the host raises once it sees one."""

    def __init__(self, device: torch.device, name: str) -> None:
        self._name = name
        self._errors: list[tuple[type[Exception], str]] = []
        with torch.inference_mode(False):
            self._flags = torch.zeros(MAX_CHECKS, dtype=torch.bool, device=device)
            self._seen = torch.zeros(MAX_CHECKS, dtype=torch.bool, device="cpu", pin_memory=True)
        self._bytes = self._seen.numpy().data.cast("B")

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, value: Tensor, raises_on: bool, error: type[Exception], text: str) -> None:
        if len(self._errors) == MAX_CHECKS:
            raise Obstacle(f"it makes more than {MAX_CHECKS} checks on the host", "Pass `validate_args=False`.")
        value = value.reshape(())
        self._flags[len(self._errors)].logical_or_(value if raises_on else value.logical_not())
        self._errors.append((error, text))

    def publish(self) -> None:
        """The capture's last op."""
        self._seen.copy_(self._flags, non_blocking=True)

    def raise_failed(self) -> None:
        at = bytes(self._bytes).find(1)
        if at >= 0:
            streams_of(self._flags.device).drain()
            self._flags.zero_()
            self._seen.zero_()
            error, text = self._errors[at]
            raise error(f"In this or an earlier replay of `{self._name}`, {text}\n{SEE_EAGERLY}")


SEE_EAGERLY = "Run with GRAPHTRACK_DISABLE=1 for the check's own message."


def host_check(raises_on: bool, error: type[Exception], text: str, name: str) -> Callable[[Tensor], None]:
    """The same for a CPU tensor, which can be read at once."""

    def check(value: Tensor) -> None:
        if bool(value) == raises_on:
            raise error(f"In a replay of `{name}`, {text}\n{SEE_EAGERLY}")

    return check
