"""Keeps a graph's matmuls on streams whose cuBLAS workspaces stay where they are."""

from collections.abc import Callable
from typing import Any

import torch

from graphtrack.compat import cublas
from graphtrack.compat.storage import raw_stream
from graphtrack.observe.observer import Call
from graphtrack.observe.operators import describe
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime.cuda import branched, streams_of


def may_multiply(op: Any) -> bool:
    return describe(op).touches_bytes and cublas.may_use_workspace(op)


class Workspaces:
    """The streams on which a call may use cuBLAS. Each costs a workspace, 32 MiB on an H100.

    A side stream's workspace is not ours to keep, so in a capture a private stream runs its matmuls.
    """

    def __init__(self) -> None:
        self._streams: list[int] = []  # handles

    def note(self, call: Call, device: torch.device) -> bool:
        """Returns whether the call may use a workspace."""
        if call.kind != "aten" or call.is_collective or not may_multiply(call.function):
            return False
        if (stream := raw_stream(device.index)) not in self._streams:
            self._streams.append(stream)
        return True

    def is_noted(self, device: torch.device) -> bool:
        """Whether a matmul on the current stream would be no news."""
        return device.type == "cuda" and raw_stream(device.index) in self._streams

    def count(self, device: torch.device) -> int:
        """How many private streams need a workspace. Ask it on the caller's stream."""
        return 1 + len(set(self._sides(device)) - {raw_stream(device.index)}) if self._streams else 0

    def lane(self, device: torch.device, primed: int) -> torch.cuda.Stream | None:
        """In a capture: the private stream that stands in for the current one, unless that is private already."""
        sides, current = self._sides(device), raw_stream(device.index)
        if len(sides) >= primed:
            raise Obstacle("its capture multiplies matrices where its warm-up did not", _SAME_OPS, retry=True)
        return streams_of(device).private[1 + sides.index(current)] if current in sides else None

    def _sides(self, device: torch.device) -> list[int]:
        private = {stream.cuda_stream for stream in streams_of(device).private}
        return [stream for stream in self._streams if stream not in private]


_SAME_OPS = "Use the same streams on every call."


def call_on(lane: torch.cuda.Stream, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with branched(torch.cuda.current_stream(lane.device), lane):
        return function(*args, **kwargs)
