"""Torch's other allocators. Each is chosen as a process starts."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.cuda

PROGRAM = """
import gc, warnings, torch, graphtrack
warnings.simplefilter("always", graphtrack.GraphtrackWarning)
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).cuda()
wrapped, wide = graphtrack.capture(net), graphtrack.capture(lambda x, n: x[0, :1].expand(n << 18).sin()[-8:] * x)
for rows in (2, 2, 2, 2, 12, 12, 12, 2):
    x = torch.randn(rows, 8, device="cuda")
    results = [(y := each(x), torch.autograd.grad(y.sum(), [*net.parameters()])) for each in (wrapped, net)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(wide(x, rows), x[0, 0].sin() * x)
print(wrapped.stats.replays, wide.stats.replays, len(wrapped.liveness().recording.ops) > 0)
del wrapped, wide, results, y
gc.collect()

state, graph = {"table": torch.ones(8, device="cuda")}, torch.cuda.CUDAGraph()
with graphtrack.track():
    with torch.cuda.graph(graph):
        state["table"].add_(1)
    graph.replay()
    state.clear()
    try:
        graph.replay()
    except graphtrack.HazardError as error:
        print(error.kind)
"""


def run(configuration):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": configuration}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout, [line for line in done.stderr.splitlines() if "GraphtrackWarning" in line]


def test_expandable_segments_are_graphed():
    assert run("expandable_segments:True") == ("6 6 True\nfreed\n", [])


def test_cuda_malloc_async_is_refused_once_for_each_wrapper_and_by_name():
    output, warnings = run("backend:cudaMallocAsync")
    assert output == "0 0 True\nfreed\n"
    assert ["allocator is `cudaMallocAsync`" in warning for warning in warnings] == [True, True]
