"""What one rank does alone must not cost it a graph that the others keep. tests/gpu/test_nccl.py has real ranks."""

import gc

import pytest
import torch
import torch.distributed as dist

import graphtrack
from graphtrack.compat import distributed

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")]

MIB = 1 << 20


def wide(x, mib):
    return (x[:1].expand(mib * MIB // 4) + 1)[-8:] * x


@pytest.fixture
def group(fake_group, monkeypatch):
    """A group that passes for NCCL's."""
    real = distributed.backend_of
    monkeypatch.setattr(distributed, "backend_of", lambda *args: real(*args).replace("fake", "nccl"))
    monkeypatch.setattr(distributed, "uses_nccl", dist.is_initialized)
    return fake_group


def reduced(x, mib=2):
    total = wide(x, mib)
    dist.all_reduce(total)
    return total


def _a_larger_wrapper(step, x):
    large = graphtrack.capture(wide)
    large(x, 48), large(x, 48)


def _a_larger_wrapper_that_is_reset(step, x):
    large = graphtrack.capture(wide)
    large(x, 48), large(x, 48), step(x, 2)
    large.reset()


def _a_larger_collective(step, x):
    large = graphtrack.capture(reduced)
    large(x, 48), large(x, 48)


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("alone", [_a_larger_wrapper, _a_larger_wrapper_that_is_reset, _a_larger_collective])
def test_a_graph_with_a_collective_keeps_its_pool(cuda, alone):
    step, x = graphtrack.capture(reduced, strict=True), cuda.vector()
    for _ in range(3):
        assert torch.equal(step(x, 2), reduced(x))
        assert torch.equal(step(x, 2), reduced(x))
        alone(step, x)
    assert (step.stats.captures, step.stats.eager_calls) == (1, 1)


@pytest.mark.usefixtures("group")
def test_calls_with_no_collective_do_not_evict_one_with(cuda):
    step = graphtrack.capture(lambda x, local: x + 1 if local else reduced(x), max_graphs=1)
    for n in (8, 3, 8, 5, 8):
        step(cuda.vector(n=n), n != 8), step(cuda.vector(n=n), n != 8)
    assert step.stats.captures == 3


class ReducedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad * 2)
        return grad


@pytest.mark.usefixtures("group")
def test_a_forward_stays_for_the_collective_in_its_backward(cuda):
    forward, large = graphtrack.capture(lambda x: ReducedGradient.apply(x)), graphtrack.capture(wide)
    x = cuda.vector().requires_grad_()
    for mib in (0, 0, 16, 16, 0):
        forward(x).sum().backward()
        if mib:
            large(x, mib).sum().backward()
    assert (forward.stats.captures, large.stats.captures) == (1, 1)


@pytest.mark.usefixtures("group")
def test_forwards_with_a_collective_in_their_backward_are_limited_and_end_with_the_group(cuda):
    forward = graphtrack.capture(lambda x: ReducedGradient.apply(x), max_graphs=2)
    for n in range(1, 7):
        for _ in range(3):
            forward(cuda.vector(n=n).requires_grad_()).sum().backward()
    assert forward.explain().count("copied in") == 2
    dist.destroy_process_group()
    assert "Graphs:" not in forward.explain()


@pytest.mark.parametrize("how", ["destroy", "abort"])
def test_graphs_are_destroyed_before_their_group_and_no_others(cuda, group, monkeypatch, how):
    def function(x, group):
        dist.all_reduce(total := x.detach() * 2, group=group)
        return total * x

    events, x, part = [], cuda.vector().requires_grad_(), dist.new_group([0, 1])
    method, reset = {"destroy": "shutdown", "abort": "abort"}[how], torch.cuda.CUDAGraph.reset
    monkeypatch.setattr(dist.ProcessGroup, method, lambda group: events.append("group"))
    ours, others = graphtrack.capture(lambda x: function(x, part)), graphtrack.capture(lambda x: function(x, None))
    kept = [step(x) for step in (ours, ours, others, others)]  # their histories hold the CUDA graphs
    monkeypatch.setattr(torch.cuda.CUDAGraph, "reset", lambda graph: (events.append("graph"), reset(graph)))
    dist.destroy_process_group(part) if how == "destroy" else part.abort()
    assert events == ["graph", "group"]
    assert ("Graphs:" in ours.explain(), "Graphs:" in others.explain()) == (False, True)
    assert torch.equal(others(x), kept[0])
    dist.destroy_process_group()


@pytest.mark.usefixtures("group")
def test_beside_nccl_the_cache_is_emptied_only_when_memory_runs_out(cuda, monkeypatch, room_for):
    def run(mib):
        step = graphtrack.capture(wide, strict=True)
        assert all(torch.equal(step(x, mib), expected) for _ in range(3))
        assert step.stats.replays == 2
        del step
        gc.collect()

    x, emptied, empty = cuda.vector(), [], torch.cuda.empty_cache
    expected = wide(x, 1)
    with room_for(96 * MIB):
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(empty()))
        run(4)
        assert not emptied
        run(60)
    assert len(emptied) == 1


def test_a_collective_is_judged_by_its_own_group_and_device(cuda, group, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gloo, mixed = dist.new_group([0], backend="gloo"), dist.new_group([0], backend="cpu:gloo,cuda:fake")
    refused, taken = (
        graphtrack.capture(lambda x, own=own: dist.all_reduce(x, group=own), split=False) for own in (gloo, mixed)
    )
    with pytest.warns(graphtrack.GraphtrackWarning, match="runs on gloo"):
        refused(cuda.vector()), refused(cuda.vector())
    taken(cuda.vector()), taken(cuda.vector())
    assert (refused.stats.replays, taken.stats.replays) == (0, 1)


def test_a_functional_collective_names_its_group(fake_group):
    collectives, name = torch.ops._c10d_functional, fake_group.group_name
    assert distributed.group_of(collectives.all_reduce.default, (None, "sum", name), {}) is fake_group
    assert distributed.group_of(collectives.wait_tensor.default, (None,), {}) is None
    assert not distributed.uses_nccl()
    by_hand = [dist.ProcessGroup(dist.HashStore(), 0, 1) for _ in range(2)]
    assert len({name, *map(distributed.name_of, [fake_group, *by_hand])}) == 3
