"""A wrapper's host time, for `explain()` and `torch.profiler`. Nothing is ever decided by it."""

import collections
import contextlib
import statistics
from collections.abc import Iterator
from time import perf_counter
from typing import Literal

from graphtrack.compat.profiler import named_range

Phase = Literal["warm-up", "capture"]
CallKind = Literal["replay", "disabled", "warm-up"]
_SAMPLES = 15


class Timings:
    """Of a function with its parts and backwards."""

    def __init__(self) -> None:
        self.spent_seconds: dict[Phase, float] = {"warm-up": 0.0, "capture": 0.0}
        self.phases = 0  # how many have begun
        self._samples: dict[CallKind, collections.deque[float]] = {}

    @contextlib.contextmanager
    def phase(self, phase: Phase, name: str, *, is_whole_call: bool) -> Iterator[None]:
        self.phases += 1
        start = perf_counter()
        try:
            with named_range(f"graphtrack {phase}: {name}"):
                yield
        finally:
            self.spent_seconds[phase] += (seconds := perf_counter() - start)
            if is_whole_call:
                self.sample("warm-up", seconds)

    def sample(self, kind: CallKind, seconds: float) -> None:
        self._samples.setdefault(kind, collections.deque(maxlen=_SAMPLES)).append(seconds)

    def typical_seconds(self, kind: CallKind) -> float | None:
        """The lower median of the latest calls that were timed."""
        samples = list(self._samples.get(kind, ()))
        return statistics.median_low(samples) if samples else None
