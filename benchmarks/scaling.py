"""How the cost of a capture grows with the ops and the state that a call uses, and with what only lies near it."""

import collections
import contextlib
import gc
import time
import tracemalloc
import warnings

import numpy as np
import torch

import graphtrack
from benchmarks import models
from benchmarks.peers import synchronize, table


def chain(device, n):
    def function(x):
        for _ in range(n):
            x = x * 2
        return x

    return function, [torch.ones(8, device=device)]


def decode(device, n):
    function, make_arguments = models.llama_decode(device, n)
    return torch.no_grad()(function), make_arguments()


def training(device, n):
    step, make_arguments = models.mlp_training(device, lambda function: function, layers=n, whole=True)
    step(*make_arguments())  # makes the optimizer's state
    return step, make_arguments()


def tensors(device, n):
    state = {f"t{i}": torch.ones(8, device=device) for i in range(n)}
    return lambda x: x + torch.stack(list(state.values())).sum(0), [torch.ones(8, device=device)]


def numbers(use):
    def build(device, n):
        entries = list(range(n))
        return lambda x: x + use(entries), [torch.ones(8, device=device)]

    return build


def vocabulary(device, n):
    ids, special = {f"word{i}": i for i in range(n)}, ["word1"]
    return lambda x: x + ids[special[0]], [torch.ones(8, device=device)]


class Trainer:
    def __init__(self, weight, data):
        self.weight, self.data = weight, data

    def step(self, x):
        return x * self.weight.data


def near(make):
    return lambda device, n: (Trainer(x := torch.ones(8, device=device), make(n)).step, [x.clone()])


ROWS = {
    "ops in a row": (chain, 1000),
    "layers of a Llama decode step": (decode, 30),
    "layers of a training step": (training, 30),
    "tensors in a dict, all used": (tensors, 1000),
    "numbers in a list, all used": (numbers(max), 5000),
    "the same, past the limit": (numbers(max), 120_000),
    "numbers in a list, one used": (numbers(lambda entries: entries[len(entries) // 2]), 120_000),
    "words in a vocabulary, one used": (vocabulary, 50_000),
    "steps in a replay buffer, unused": (near(lambda n: collections.deque((i, 0.0) for i in range(n))), 120_000),
    "rows of a numpy dataset, unused": (near(lambda n: np.zeros((n, 16), np.float32)), 120_000),
}


def settle(function, arguments):
    """Milliseconds of CPU time to the third replay, or to the refusal, and microseconds for a call after that."""
    gc.collect()
    start, wrapped = time.process_time(), graphtrack.capture(function, split=False)
    with warnings.catch_warnings(record=True, action="always", category=graphtrack.GraphtrackWarning) as refusals:
        for _ in range(8):
            wrapped(*arguments)
            if refusals or wrapped.stats.replays == 3:
                break
    synchronize()
    elapsed_ms, calls = (time.process_time() - start) * 1e3, []
    for _ in range(5):
        start = time.process_time()
        wrapped(*arguments)
        calls.append((time.process_time() - start) * 1e6)
        synchronize()
    return elapsed_ms, min(calls)


def peak_mib(function, arguments):
    with contextlib.ExitStack() as cleanup:
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        settle(function, arguments)
        return tracemalloc.get_traced_memory()[1] / 2**20


def run(device, quick):
    columns = "n", "ms", "at 10 n", "host MiB", "at 10 n", "µs a call", "at 10 n"
    result = table("The cost of graphing, at two sizes", device, "", *columns)
    gc.collect()
    gc.freeze()  # or a pass over the imported libraries would land in some row
    for label, (build, n) in ROWS.items():
        n, cells = max(n // 30, 2) if quick else n, []
        for size in (n, 10 * n):
            workload = build(device, size)
            elapsed_ms, call_us = map(min, zip(*(settle(*workload) for _ in range(1 if quick else 3)), strict=True))
            cells.append((f"{elapsed_ms:.0f}", f"{peak_mib(*workload):.1f}", f"{call_us:.0f}"))
        result.add_row(label, f"{n:,}", *(cell for pair in zip(*cells, strict=True) for cell in pair))
    gc.unfreeze()
    return [result]
