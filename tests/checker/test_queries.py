"""What `track()` checks is decided by the queries of `liveness`: another answer gives another check."""

import types

import pytest
import torch

import graphtrack
from graphtrack.liveness import accesses, dataflow
from graphtrack.liveness.spans import Spans

pytestmark = pytest.mark.cuda


def an_input_is_rebound():
    layer = types.SimpleNamespace(weight=torch.ones(128, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        layer.weight + 1
    layer.old, layer.weight = layer.weight, torch.ones(128, device="cuda")
    graph.replay()


def an_output_is_moved():
    x = torch.ones(128, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x + 1
    y.resize_(8192)
    graph.replay()


def an_output_is_overwritten():
    x = torch.ones(128, device="cuda")
    with torch.cuda.graph(first := torch.cuda.CUDAGraph()):
        x * 5
    with torch.cuda.graph(second := torch.cuda.CUDAGraph(), pool=first.pool()):
        y = x + 1
    second.replay()
    first.replay()
    y.sum()


@pytest.mark.parametrize(
    ("program", "kind", "module", "query", "answer"),
    [
        (an_input_is_rebound, "rebound", dataflow, "keepalive", set()),
        (an_input_is_rebound, "rebound", dataflow, "inputs", set()),
        (an_output_is_moved, "moved", dataflow, "survivors", set()),
        (an_output_is_overwritten, "overwritten", accesses, "pool_effects", (Spans(), [])),
    ],
)
def test_a_hazard_is_raised_with_the_true_answer_only(monkeypatch, program, kind, module, query, answer):
    with graphtrack.track(), pytest.raises(graphtrack.HazardError, match=kind):
        program()
    monkeypatch.setattr(module, query, lambda *_: answer)
    with graphtrack.track() as tracker:
        program()
    torch.cuda.synchronize()
    assert not tracker.hazards
