"""The time from wrapping a model to the end of its first replay, and what observing costs an op."""

import functools
import statistics
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import graphtrack
from benchmarks import models
from benchmarks.peers import TOOLS, sampled, synchronize, table
from graphtrack.observe.recorder import Recorder
from graphtrack.replay.record.observers import WarmupObserver
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.snapshot import Subject

CALLS = {"tensordict": 3, "reduce-overhead": 3, "capture": 2, "backend": 2}  # up to the first replay; others take 1
COMPILED = ("reduce-overhead", "backend")


def first_replays_ms(name, build):
    """To the end of the first replay, and of the two after it, in which `capture` sets up its fast checks."""
    torch.compiler.reset()
    function, make_arguments = build()
    arguments = make_arguments()
    start = time.perf_counter()
    wrapped = TOOLS[name](function)
    for _ in range(CALLS.get(name, 1)):
        wrapped(*arguments)
    synchronize()
    first = time.perf_counter()
    for _ in range(2):
        wrapped(*arguments)
    synchronize()
    return (first - start) * 1e3, (time.perf_counter() - first) * 1e3


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def additions(device):
    x = torch.ones(8, device=device)

    def add():
        for _ in range(100):
            x + x

    return add, list


def op_costs(function, make_arguments, rounds):
    def under(make_mode):
        with make_mode():
            plain()

    plain = functools.partial(function, *make_arguments())
    hints = Hints(Subject(plain, "plain", ()), frozenset())
    modes = {"empty": EmptyMode, "observer": lambda: WarmupObserver(Recorder(), Profile(hints, []))}
    calls = {"plain": plain} | {name: functools.partial(under, mode) for name, mode in modes.items()}
    us = sampled(calls, rounds=rounds, repeats=1)
    us |= sampled({"warm-up": lambda: graphtrack.capture(plain)()}, rounds=1 + rounds // 10, repeats=1)
    (wrapper := graphtrack.capture(plain))()
    ops, base = len(wrapper.liveness().recording.ops), us.pop("plain")

    def cell(samples, less):
        return "{:.0f} ({:.0f})".format(*((pick(samples) - pick(less)) / ops for pick in (min, statistics.median)))

    return str(ops), cell(base, [0]), *(cell(samples, base) for samples in us.values())


@torch.no_grad()
def run(device, quick):
    tools = list(TOOLS) if device.type == "cuda" else ["capture", "backend"]
    layers = 2 if quick else 30
    builds = {
        "4 parameters, 8 in": lambda: models.stack(device, 4, 8),
        f"Llama decode, {layers} layers": lambda: models.llama_decode(device, layers),
    }
    result = table("Milliseconds to the first replay, compile caches warm", device, "", *tools, "capture / by hand")
    for label, build in builds.items():
        runs = {name: [] for name in tools}
        for turn in range(1 if quick else 7):
            for name in (name for name in tools if turn < 2 or name not in COMPILED):
                runs[name].append(first_replays_ms(name, build))
        first, later = ({name: min(run[at] for run in runs[name]) for name in tools} for at in (0, 1))
        ratio = f"{first['capture'] / first['by hand']:.1f}" if "by hand" in first else ""
        result.add_row(label, *(f"{ms:.0f}" for ms in first.values()), ratio)
    result.add_row("its next two replays", *(f"{ms:.0f}" for ms in later.values()), "")
    columns = "ops", "an op in eager", "empty mode", "observer", "whole warm-up"
    costs = table("Microseconds added to an op, best (median)", device, "", *columns)
    for label, build in {"x + x": lambda: additions(device), **builds}.items():
        costs.add_row(label, *op_costs(*build(), rounds=2 if quick else 100))
    return [result, costs]
