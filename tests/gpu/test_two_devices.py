import pytest
import torch
from torch import nn

import graphtrack

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")]


def test_a_model_on_the_second_device_trains_while_the_first_is_current(like_eager):
    def program(wrap):
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 2)).to("cuda:1")
        forward, outputs = wrap(model), []
        for _ in range(5):
            outputs.append(forward(torch.randn(4, 8, device="cuda:1")))
            outputs[-1].sum().backward()
            assert torch.cuda.current_device() == 0
        return outputs, [parameter.grad for parameter in model.parameters()]

    like_eager(program)


def test_an_explicit_generator_on_the_second_device_draws_while_the_first_is_current(like_eager):
    def program(wrap):
        generator = torch.Generator("cuda:1").manual_seed(3)
        step = wrap(lambda x: x + torch.rand(8, device="cuda:1", generator=generator))
        return [step(torch.ones(8, device="cuda:1")) for _ in range(4)]

    like_eager(program)


def test_one_function_serves_both_devices_in_turn(like_eager):
    def program(wrap):
        step = wrap(lambda x, ids: (x @ x, ids + 1))
        devices = ["cuda:0", "cuda:1"] * 4
        return [step(torch.randn(8, 8, device=device), torch.arange(8, device=device)) for device in devices]

    like_eager(program)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.to("cuda:0") + 1, lambda x: (torch.ones(2, device="cuda"), x + 1)],
    ids=["a peer copy", "a tensor on the current device"],
)
def test_a_call_that_uses_both_devices_runs_eagerly(function):
    step, x = graphtrack.capture(function), torch.ones(8, device="cuda:1")
    with pytest.warns(graphtrack.GraphtrackWarning, match=r"cuda:0.*cuda:1|cuda:1.*cuda:0"):
        results = [step(x) for _ in range(6)]
    torch.testing.assert_close(results, [function(x)] * 6)


def test_copy_many_and_blobs_stay_on_their_device():
    sources = [torch.arange(8, device="cuda:1"), torch.randn(4, 4, device="cuda:1").t()]
    targets = [graphtrack.empty_strided(t.shape, None, dtype=t.dtype, device="cuda:1") for t in sources]
    graphtrack.copy_many(targets, sources)
    torch.testing.assert_close(targets, sources)
    assert torch.cuda.current_device() == 0


def test_track_checks_a_graph_on_the_second_device():
    state, graph = {"table": torch.ones(8, device="cuda:1")}, torch.cuda.CUDAGraph()
    with graphtrack.track():
        with torch.cuda.device(1), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            state["table"].add_(1)
        graph.replay()
        state.clear()
        with pytest.raises(graphtrack.HazardError, match="table"):
            graph.replay()
