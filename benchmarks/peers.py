"""The tools that are compared, and how they are timed."""

import importlib.util
import logging
import statistics
import time
from collections import defaultdict

import torch
from rich.table import Table

import graphtrack


def by_hand(function, *, grouped=False):
    """The least that works: no guards, and outputs that the next call overwrites."""
    state = {}

    def call(*args):
        if not state:
            statics = [arg.clone() for arg in args]
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                function(*statics)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = function(*statics)
            groups = defaultdict(list)
            for at, arg in enumerate(args):
                groups[arg.dtype].append(at)
            state["all"] = graph, statics, output, [(at, [statics[i] for i in at]) for at in groups.values()]
        graph, statics, output, groups = state["all"]
        if grouped:
            for positions, targets in groups:
                torch._foreach_copy_(targets, [args[at] for at in positions])
        else:
            torch._foreach_copy_(statics, args)
        graph.replay()
        return output

    return call


def graphed_callable(function):
    graphed = []

    def call(*args):
        if not graphed:
            samples = tuple(arg.clone() for arg in args)
            graphed.append(torch.cuda.make_graphed_callables(lambda *a: function(*a), samples))
        return graphed[0](*args)

    return call


def tensordict(function):
    from tensordict.nn import CudaGraphModule

    logging.getLogger("tensordict").setLevel(logging.WARNING)
    return CudaGraphModule(function)


def reduce_overhead(function):
    return torch.compile(function, mode="reduce-overhead", dynamic=False)


def backend(function):
    return torch.compile(function, backend="graphtrack", dynamic=False)


TOOLS = {
    "by hand": by_hand,
    "by hand, grouped": lambda function: by_hand(function, grouped=True),
    "make_graphed_callables": graphed_callable,
    "tensordict": tensordict,
    "reduce-overhead": reduce_overhead,
    "capture": graphtrack.capture,
    "backend": backend,
}
if importlib.util.find_spec("tensordict") is None:
    del TOOLS["tensordict"]
    print("tensordict is not installed, so it has no column.\n")


def interleaved(calls, **how):
    """Median microseconds a call for each of `calls`."""
    return {name: statistics.median(values) for name, values in sampled(calls, **how).items()}


def sampled(calls, *, rounds, repeats, wait=False):
    """Microseconds a call in each round, for each of `calls`. They take turns, so that noise hits all alike."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            if wait:
                synchronize()
            samples[name].append((time.perf_counter() - start) / repeats * 1e6)
    return samples


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def table(title, device, *columns):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    result = Table(title=f"{title}: {name}, torch {torch.__version__}")
    for at, column in enumerate(columns):
        result.add_column(column, justify="right" if at else "left")
    return result
