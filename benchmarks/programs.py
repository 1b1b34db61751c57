"""Whole programs with only a decorator added: the share of eager's device calls and time that each tool leaves."""

import functools
import gc
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from rich.table import Table
from torch.utils._pytree import tree_leaves

import graphtrack
from benchmarks.eager_programs import PROGRAMS, STEERED_BY_VALUES, Decorator, Rounds
from benchmarks.peers import synchronize, table

# Unlike the peers of the other tables, these may make shapes dynamic: some of the programs' shapes keep changing.
PEERS: dict[str, Decorator] = {
    "capture": graphtrack.capture,
    "reduce-overhead": functools.partial(torch.compile, mode="reduce-overhead"),
    "backend": functools.partial(torch.compile, backend="graphtrack"),
}
DEFAULT_PEERS = ("capture", "reduce-overhead")
SETTLING_ROUNDS, CHECKED_ROUNDS, COUNTED_ROUNDS, TIMED_ROUNDS = 12, 4, 8, 40
TOLERANCE = 1e-2  # of a result's largest value; fused kernels round differently, and training adds that up
DEVICE_CALL = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|Memcpy|Memset|GraphLaunch)")

Counter = Callable[[Callable[[], object]], int]


@dataclass(slots=True)
class Figures:
    """Of one program under one tool."""

    settling_seconds: float = 0
    round_seconds: list[float] = field(default_factory=list)
    device_calls: float | None = None  # a round
    verdict: str = "unchecked"
    failure: str | None = None


def profiled_calls(work: Callable[[], object]) -> int:
    """How often `work` asks CUDA for a kernel, a copy, a memset or a graph's launch."""
    with torch.profiler.profile() as profile:
        work()
        synchronize()
    return sum(bool(DEVICE_CALL.match(event.name)) for event in profile.events())


def profiler_sees_the_device() -> bool:
    """Asked in another process: where CUPTI does not fit the driver, the profiler records nothing, or crashes."""
    probe = (
        "import torch; from benchmarks.programs import profiled_calls; x = torch.ones(1, device='cuda');"
        "raise SystemExit(not profiled_calls(x.neg))"
    )
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def computes_values(device: torch.device) -> bool:
    return (torch.arange(3, device=device) * 7).tolist() == [0, 7, 14]


def verdict(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> str:
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return "DIFFERS in shape"
    pairs = [(ours, theirs) for ours, theirs in zip(actual, expected, strict=True) if not ours.equal(theirs)]
    if not pairs:
        return "equal"
    error = torch.stack([(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]).max().item()
    return f"within {error:.0e}" if error <= TOLERANCE else f"DIFFERS by {error:.0e}"


def in_a_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120].rstrip('.')}"


class Trial:
    """One program under one tool. After a failure its rounds do nothing."""

    def __init__(self, rounds: Rounds) -> None:
        self.figures, self.results, self._rounds = Figures(), list[torch.Tensor](), rounds

    def advance(self, *, keep: bool = False) -> float:
        """Run a round, and return its seconds, with the device's work."""
        start = time.perf_counter()
        try:
            result: Any = () if self.figures.failure else next(self._rounds)
            synchronize()
            seconds = time.perf_counter() - start
            for leaf in tree_leaves(result) if keep else ():
                self.results.append(torch.as_tensor(leaf).detach().to("cpu", torch.float64, copy=True))
        except Exception as error:
            self.figures.failure = in_a_line(error)
            return 0
        return seconds

    def settle(self) -> None:
        """From the same seeds as every other tool, so none may run in between."""
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        self.figures.settling_seconds = sum(self.advance(keep=True) for _ in range(SETTLING_ROUNDS))
        for _ in range(CHECKED_ROUNDS):
            self.advance(keep=True)

    def count(self, counter: Counter, rounds: int) -> None:
        self.figures.device_calls = counter(lambda: [self.advance() for _ in range(rounds)]) / rounds


def set_garbage_aside() -> None:
    """A full collection of what the imports and the compiler left takes as long as 100 rounds, whoever sets it off."""
    gc.collect()
    gc.freeze()


def measure(
    name: str, peers: Sequence[str], device: torch.device, quick: bool, counter: Counter | None
) -> dict[str, Figures]:
    import torch._dynamo  # noqa: F401  # or the first tool to need it would pay for the import

    decorators = {"eager": lambda function: function, **{peer: PEERS[peer] for peer in peers}}
    trials = {tool: Trial(PROGRAMS[name](device, decorator)) for tool, decorator in decorators.items()}
    is_checked = computes_values(device)
    for trial in trials.values():
        set_garbage_aside()
        trial.settle()
        if is_checked:
            trial.figures.verdict = verdict(trial.results, trials["eager"].results)
    set_garbage_aside()
    for _ in range(2 if quick else TIMED_ROUNDS):
        for trial in trials.values():
            trial.figures.round_seconds.append(trial.advance())
    for trial in trials.values() if counter else ():  # last, since a profiler slows every launch that comes after it
        trial.count(counter, 1 if quick else COUNTED_ROUNDS)
    return {tool: trial.figures for tool, trial in trials.items()}


def cells(ours: Figures, eager: Figures) -> list[str]:
    if ours.failure:
        return ["", "", "", f"fails with {ours.failure.partition(':')[0]}"]
    calls = f"{ours.device_calls / eager.device_calls:.2f}" if ours.device_calls and eager.device_calls else ""
    mean, median = (of(ours.round_seconds) / of(eager.round_seconds) for of in (statistics.mean, statistics.median))
    return [calls, f"{mean:.2f} ({median:.2f})", f"{ours.settling_seconds:.1f}", ours.verdict]


def run(
    device: torch.device, quick: bool, programs: Sequence[str] = (), peers: Sequence[str] = (),
    counter: Counter | None = None,
) -> list[Table]:  # fmt: skip
    peers = peers or (DEFAULT_PEERS if device.type == "cuda" and not quick else ("capture",))
    if counter is None and device.type == "cuda" and profiler_sees_the_device():
        counter = profiled_calls
    notes = [] if counter else ["No calls are counted: the profiler sees no CUDA device."]
    columns = [column for peer in peers for column in (f"{peer}: calls", "time (median)", "settles in, s", "results")]
    result = table("A round, as a share of eager's", device, "", "eager: calls", "ms", *columns)
    for name in programs or PROGRAMS:
        if name in STEERED_BY_VALUES and not computes_values(device):
            notes.append(f"`{name}` needs a device that computes values.")
            continue
        # A process each, so that no program inherits Dynamo's caches, a profiler or a broken CUDA context.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                figures = process.submit(measure, name, peers, device, quick, counter).result()
            except RuntimeError as error:  # the process died, or its CUDA context did
                notes.append(f"`{name}`: {in_a_line(error)}.")
                result.add_row(name, "crashes")
                continue
        notes += [f"`{name}`, {tool}: {each.failure}." for tool, each in figures.items() if each.failure]
        if (eager := figures["eager"]).failure:
            result.add_row(name, "fails")
            continue
        calls = "" if eager.device_calls is None else f"{eager.device_calls:.0f}"
        ms = f"{statistics.mean(eager.round_seconds) * 1e3:.1f}"
        result.add_row(name, calls, ms, *(cell for peer in peers for cell in cells(figures[peer], eager)))
    result.caption = " ".join(notes)
    return [result]
