"""A graph goes on writing to cuBLAS's workspace after torch has freed it. Nobody else may have got those bytes."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import graphtrack

pytestmark = pytest.mark.cuda


def _evict(step):
    for rows in (3, 5):
        for _ in range(2):
            step(*_operands(rows))
        step(*_operands())


def _drop_another_wrapper(step):
    other = graphtrack.capture(torch.mm)
    for _ in range(2):
        other(*_operands(3))
    other.reset()


def _clear_as_inductor_does(step):
    torch._C._cuda_clearCublasWorkspaces()


def _drop_a_graph_on_the_side_stream(step):
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=_side()):
        torch.zeros(1, device="cuda")


@functools.cache
def _side():
    return torch.cuda.Stream()


def _operands(rows=8):
    # A long inner dimension makes cuBLAS split the sum, and the parts go to the workspace.
    return torch.randn(rows, 16384, device="cuda") / 128, torch.randn(16384, 8, device="cuda")


def _products(a, b):
    return a @ b, torch.addmm(b[0], a, b)


def _products_on_two_streams(a, b, side):
    doubled = a * 2
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        aside = [product + 1 for product in _products(doubled - a, b)]
    beside = _products(a, b)
    torch.cuda.current_stream().wait_stream(side)
    return [one * other for one, other in zip(aside, beside, strict=True)]


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize(
    "free_workspaces", [_evict, _drop_another_wrapper, _clear_as_inductor_does, _drop_a_graph_on_the_side_stream]
)
def test_a_bystander_is_unharmed_by_a_graph_whose_workspace_was_freed(free_workspaces, streams):
    products = _products if streams == 1 else functools.partial(_products_on_two_streams, side=_side())
    step = graphtrack.capture(products, strict=True, max_graphs=2)
    a, b = _operands()
    torch.cuda.empty_cache()
    for _ in range(3):
        step(*_operands())
    step(a, b)
    free_workspaces(step)
    bystanders = []
    for stream in (torch.cuda.current_stream(), _side()):  # a freed block goes back to its stream
        with torch.cuda.stream(stream):
            bystanders += [torch.full((mib << 20,), 7, dtype=torch.uint8, device="cuda") for mib in (32, 8, 1, 1)]
    torch.cuda.synchronize()
    replays = step.stats.replays
    results = [step(a, b) for _ in range(3)]
    assert step.stats.replays > replays
    torch.testing.assert_close(results, [products(a, b)] * 3, rtol=1e-4, atol=1e-4)
    assert all(bystander.min() == bystander.max() == 7 for bystander in bystanders)


def test_a_call_with_no_matmul_takes_no_workspace_on_any_thread():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def train():
        for _ in range(4):
            step(x)
            forward(x).sum().backward()

    x = torch.ones(8, device="cuda", requires_grad=True)
    step, forward = graphtrack.capture(lambda x: x.detach().softmax(0) + 1), graphtrack.capture(torch.tanh)
    torch._C._cuda_clearCublasWorkspaces()
    before = reserved()
    with ThreadPoolExecutor(1) as worker:
        worker.submit(train).result()
    assert (step.stats.replays, forward.stats.replays) == (3, 3)
    assert reserved() - before <= 8 << 20


@torch.no_grad()
def test_a_matmul_that_only_the_capture_runs_gets_its_workspace(like_eager):
    def square(x):
        return x @ x if torch._C._cuda_isCurrentStreamCapturing() else (x[:, :, None] * x).sum(1)

    like_eager(lambda wrap: [*map(wrap(square), torch.randn(6, 4, 4, device="cuda"))])
