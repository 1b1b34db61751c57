"""What `track()` costs, beside PyTorch's `check_input_liveness`, for a capture, a replay and an eager op."""

import contextlib
import functools
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from rich.table import Table

import graphtrack

TENSORS = 300

Step = Callable[[], object]


def _listed(device: torch.device) -> Step:
    tensors = [torch.ones(16, device=device) for _ in range(TENSORS - 1)]
    total = torch.zeros(16, device=device)

    def step() -> None:
        for tensor in tensors:
            total.add_(tensor)

    return step


def _layers(device: torch.device) -> Step:
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, device=device) for _ in range(TENSORS // 2)))
    x = torch.ones(1, 8, device=device)
    return torch.no_grad()(lambda: model(x))


def _blocks(device: torch.device) -> Step:
    """The worst case for `track()`, which follows each tensor's path: one tensor to a module, three levels down."""
    nn = torch.nn
    blocks = (nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(5))) for _ in range(TENSORS // 5))
    model, x = nn.Sequential(*blocks).to(device), torch.ones(1, 8, device=device)
    return torch.no_grad()(lambda: model(x))


def _best_us(function: Step, calls: int) -> float:
    """The host's time for one call. The device is waited for outside the clock."""
    best = float("inf")
    for _ in range(calls):
        start = time.perf_counter_ns()
        function()
        best = min(best, time.perf_counter_ns() - start)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return best / 1e3


def _measure(step: Step, watcher: Callable[[], Any], options: dict[str, Any], replays: int) -> tuple[float, float]:
    graph = torch.cuda.CUDAGraph()
    with watcher():
        start = time.perf_counter()
        with torch.cuda.graph(graph, **options):
            step()
        graph.replay()  # the first replay finishes the tracker's set-up, so it counts as capture
        capture_ms = (time.perf_counter() - start) * 1e3
        return capture_ms, _best_us(graph.replay, replays)


def _graphs(device: torch.device, quick: bool) -> Table:
    tools: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {"unchecked": (contextlib.nullcontext, {})}
    if "check_input_liveness" in inspect.signature(torch.cuda.graph).parameters:
        tools["check_input_liveness"] = contextlib.nullcontext, {"check_input_liveness": True}
    tools["graphtrack.track()"] = graphtrack.track, {}
    tools["graphtrack.track(stale=True)"] = functools.partial(graphtrack.track, stale=True), {}
    table = Table("tensors held by", "tool", "capture ms", "replay us", title=f"Checking {TENSORS} captured tensors")
    for name, build in (("a list", _listed), ("150 Linear layers", _layers), ("300 nested layers", _blocks)):
        step = build(device)
        step()
        # Taking turns, so that a busy moment of the machine does not fall on one tool.
        rounds = [
            [_measure(step, *tool, 20 if quick else 300) for tool in tools.values()] for _ in range(1 if quick else 5)
        ]
        for tool, samples in zip(tools, zip(*rounds, strict=True), strict=True):
            capture_ms, replay_us = map(statistics.median, zip(*samples, strict=True))
            table.add_row(name, tool, f"{capture_ms:.1f}", f"{replay_us:.1f}")
    return table


def _ops(device: torch.device, quick: bool) -> Table:
    x, count, calls = torch.ones(8, device=device), 100, 3 if quick else 50

    def step() -> None:
        for _ in range(count):
            x + x

    times = {"plain": _best_us(step, calls)}
    with graphtrack.track():
        times["under track(), no graph yet"] = _best_us(step, calls)
        if device.type == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                x.add_(0)
            times["under track(), with a graph"] = _best_us(step, calls)
            graph.reset()
    table = Table("x + x", "us an op", "added", title="Watching an op")
    for name, total_us in times.items():
        table.add_row(name, f"{total_us / count:.1f}", f"{(total_us - times['plain']) / count:.1f}")
    return table


def run(device: torch.device, quick: bool) -> list[Table]:
    return [*([_graphs(device, quick)] if device.type == "cuda" else []), _ops(device, quick)]
