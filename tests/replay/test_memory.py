"""Memory goes back, stays flat, and running out of it leaves a usable wrapper."""

import contextlib
import ctypes
import gc
import mmap
import pathlib
import subprocess
import sys
import tracemalloc
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graphtrack
from graphtrack.liveness.planner import Lifetime
from graphtrack.liveness.sizing import seed_nbytes

MIB = 1 << 20


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def wide(x, mib):
    return (x[:1].expand(mib * MIB // 4) + 1)[-8:] * x


@pytest.mark.parametrize("how", ["reset", "drop", "evict"])
def test_memory_goes_back_though_a_small_graph_shares_the_pool(cuda, how):
    x, small = cuda.vector(), graphtrack.capture(lambda x: x + 1)
    small(x), small(x)
    before = reserved()
    large = graphtrack.capture(wide, max_graphs=1)
    large(x, 64), large(x, 64), small(x)
    assert reserved() >= before + 64 * MIB
    if how == "evict":
        large(x, 1), large(x, 1)
    else:
        large = large.reset() if how == "reset" else None
    assert torch.equal(small(x), x + 1)
    assert reserved() <= before + 4 * MIB
    assert small.stats.eager_calls == 1


def test_graphs_of_rising_size_share_one_pool_in_any_order(cuda):
    before, x = reserved(), cuda.vector()
    functions = [graphtrack.capture(wide) for _ in range(3)]
    for _ in range(3):
        for function, mib in zip(functions, (8, 16, 32), strict=True):
            assert torch.equal(function(x, mib), wide(x, mib))
    assert reserved() - before <= 32 * MIB + 6 * MIB


def test_a_failed_capture_gives_its_memory_back(cuda):
    before, x = reserved(), cuda.vector()
    function = graphtrack.capture(lambda x: wide(x, 32).sum().item())
    with pytest.warns(graphtrack.GraphtrackWarning):
        function(x), function(x)
    assert reserved() <= before + 2 * MIB


@pytest.mark.parametrize("stage", ["warm-up", "new pool", "growing pool", "inside the capture"])
def test_running_out_of_memory_leaves_a_usable_wrapper(cuda, room_for, stage):
    def hungry(x, mib):
        return wide(x, mib * (4 if hidden.flag and torch._C._cuda_isCurrentStreamCapturing() else 1))

    x, flag = cuda.vector(), set()
    hidden = torch.fx.Graph()  # no walk enters torch's machinery
    hidden.flag = flag
    before, function = reserved(), graphtrack.capture(hungry)
    for mib in {"warm-up": [], "growing pool": [4, 4, 96]}.get(stage, [96]):
        function(x, mib)
    if stage == "inside the capture":
        flag.add(True)
        with room_for(240 * MIB):
            assert torch.equal(function(x, 96), wide(x, 96))  # the eager call fits
        flag.clear()
    else:
        with room_for(8 * MIB), pytest.raises(torch.OutOfMemoryError):
            function(x, 96)
    for _ in range(4):
        assert torch.equal(function(x, 96), wide(x, 96))
    assert function.stats.replays >= 3
    function.reset()
    assert reserved() <= before + 2 * MIB


@contextlib.contextmanager
def host_growth_under(nbytes):
    gc.collect()
    tracemalloc.start()
    try:
        yield
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < nbytes
    finally:
        tracemalloc.stop()


def footprint(device):
    """Python's blocks, the process's resident bytes, and the device's bytes."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    statm = pathlib.Path("/proc/self/statm")
    resident = int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
    return sys.getallocatedblocks(), resident, reserved() if device.type == "cuda" else 0


@pytest.mark.parametrize(("cycles", "calls"), [(1, 100_000), (1_000, 3)], ids=["replays", "captures"])
def test_a_long_run_leaves_host_and_device_memory_flat(bench, cycles, calls):
    def run(cycles, calls):
        for _ in range(cycles):
            function = graphtrack.capture(lambda x: x * 2)
            for _ in range(calls):
                y = function(x)
            assert function.stats.replays == calls - 1
            assert torch.equal(y, x * 2)
        return footprint(bench.device)  # with the last wrapper alive

    x = bench.vector()
    before, after = run(20, 20), run(cycles, calls)
    blocks, resident, on_device = (new - old for old, new in zip(before, after, strict=True))
    assert blocks < 900  # fewer than one for each cycle
    assert resident < 4 * MIB
    assert on_device == 0


def test_a_wrapped_modules_backward_reuses_the_bytes_of_its_activations(cuda):
    class Chain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.full((4 * MIB // 4,), 0.5 + i / 16) for i in range(8))

        def forward(self, x):
            for weight in self.weights:
                x = (x * weight).tanh()
            return x[:8] * 1

    def train(forward):
        for seed in range(4):
            net.zero_grad()
            forward(cuda.vector(seed, 1)).sum().backward()
        found = [weight.grad[:8].clone() for weight in net.weights]
        net.zero_grad()
        return found

    net = Chain().to(cuda.device)
    before, allocated = reserved(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    expected, peak = train(net), torch.cuda.max_memory_allocated() - allocated
    torch.testing.assert_close(train(function := graphtrack.capture(net.forward)), expected)
    assert function.stats.replays == 3
    assert reserved() - before < peak + 24 * MIB  # apart, the gradients alone would take 32


@pytest.mark.parametrize("varying", ["shape", "scalar"])
def test_ten_thousand_distinct_calls_take_bounded_memory(varying):
    function, x = graphtrack.capture(lambda x, k: x * k), torch.ones(10_500)

    def call(n):
        function(x[:n], 1) if varying == "shape" else function(x, n)

    with warnings.catch_warnings(record=True, action="always") as caught:
        for n in range(500):
            call(n)
        with host_growth_under(1_500_000):
            for n in range(500, 10_500):
                call(n)
    assert (len(caught), function.stats.captures) == (1, 0)


def test_exit_with_live_graphs_is_clean(device):
    script = f"""
import torch, graphtrack
net = graphtrack.capture(torch.nn.Linear(4, 4).to("{device}"))
kept = [net(torch.ones(2, 4, device="{device}")) for _ in range(3)]
kept[1].sum().backward()
compiled = torch.compile(lambda x: x + 1, backend="graphtrack", options={{"compiler": "aten"}})
kept += [compiled(torch.ones(2, device="{device}")) for _ in range(3)]
print(net.stats.replays)

import os, sys
os.halve = graphtrack.capture(lambda x: x / os.cpu_count())
kept += [os.halve(torch.ones(2, device="{device}")) for _ in range(3)]
os.modules = [*sys.modules.values()]  # so that Python empties graphtrack's modules before this wrapper dies
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2\n")
    assert "Exception" not in done.stderr


@pytest.mark.cuda
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 6), st.integers(1025, 9000)), min_size=1, max_size=8))
def test_torchs_allocator_fits_the_lifetimes_in_the_seed(blocks):
    lifetimes = [
        Lifetime(20 * born + i, 20 * (born + span) + 10 + i, kib << 10) for i, (born, span, kib) in enumerate(blocks)
    ]
    seed = seed_nbytes(lifetimes)
    with torch.cuda.stream(torch.cuda.Stream()):
        reserved()
        torch.empty(max(seed, 10 * MIB), dtype=torch.uint8, device="cuda")
        before, live = torch.cuda.memory_reserved(), {}
        for _, life in sorted([(step, one) for one in lifetimes for step in (one.born, one.died)], key=lambda e: e[0]):
            if live.pop(life, None) is None:
                live[life] = torch.empty(life.nbytes, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() == before
    assert seed <= sum(life.nbytes for life in lifetimes) + 4 * MIB


def test_32_inputs_and_4_outputs_take_three_device_calls_and_no_wait(cuda):
    if "cudasim" not in sys.modules:
        pytest.skip("counts come from the simulated device")
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool]
    inputs = [cuda.rows(i).to(dtypes[i % 4]) for i in range(32)]
    function = graphtrack.capture(lambda *xs: [sum(xs[k::4]) for k in range(4)])
    function(*inputs), function(*inputs)
    before = sys.modules["cudasim"].counters()
    outputs = function(*inputs)
    made = {
        name: count - before[name] for name, count in sys.modules["cudasim"].counters().items() if count != before[name]
    }
    assert made == {"kernels": 2, "graph_launches": 1}
    torch.testing.assert_close(outputs, [sum(inputs[k::4]) for k in range(4)])


def test_a_capture_on_the_host_lets_the_collector_free_the_functions_cycles():
    class Cycle:
        def __init__(self):
            self.itself = self

    def function(x):
        cycles = [weakref.ref(Cycle()) for _ in range(2 * threshold)]
        collects[0] = any(cycle() is None for cycle in cycles)
        return x + 1

    collects, threshold = [None], gc.get_threshold()[0]
    wrapper, x = graphtrack.capture(function), torch.ones(2)
    for _ in range(4):
        wrapper(x)
        assert collects == [True]
    assert wrapper.stats.replays
