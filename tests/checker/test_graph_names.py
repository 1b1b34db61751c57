"""A graph is named after its holder and its input, once and for all."""

import types

import pytest
import torch
from torch import nn

import graphtrack

pytestmark = pytest.mark.cuda


def graphed(function, *args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*args)
    return graph


def names(tracker):
    return [capture.name for capture in tracker.liveness().recording.captures]


class Runner:
    def __init__(self):
        self.tokens, self.graphs = torch.ones(8, 4, device="cuda"), {}
        for size in 8, 4, 2:
            graph = graphed(lambda size: -self.tokens[:size], size)
            graph.replay()  # while only a variable holds it
            self.graphs[size] = graph


def test_a_hazard_and_the_dump_agree_on_names_that_outlast_the_runner():
    with graphtrack.track("record") as tracker:
        runner = Runner()
        runner.tokens = None
        runner.graphs[4].replay()
        del runner
    (hazard,) = tracker.hazards
    assert hazard.message.startswith("`runner.graphs[4]` would read `self.tokens`")
    assert [name.partition(".")[2] for name in names(tracker)] == ["graphs[8]", "graphs[4]", "graphs[2]"]
    assert tracker.liveness().storage(hazard.storage).names == ("self.tokens",)


def test_a_holder_with_no_key_gets_the_shape_of_the_input_and_not_of_a_weight():
    embed, ids = nn.Embedding(32, 4).cuda(), torch.zeros(8, dtype=torch.long, device="cuda")
    with graphtrack.track() as tracker, torch.no_grad():
        engine = types.SimpleNamespace(graph=graphed(embed, ids), others=[graphed(embed, ids[:2])])
        engine.entries = {3: (entry := types.SimpleNamespace(graph=graphed(embed, ids[:3])))}
        entry.graph.replay()
    assert names(tracker) == ["engine.graph(int64[8])", "engine.others[0](int64[2])", "engine.entries[3].graph"]


def test_a_name_that_a_hazard_used_is_kept_and_a_later_graph_gets_another():
    state = types.SimpleNamespace(x=torch.ones(4, device="cuda"))
    with graphtrack.track("record") as tracker:
        graph = graphed(lambda: state.x + 1)
        state.x = torch.ones(4, device="cuda")
        graph.replay()
        state.graphs = {"old": graph}
        graph = graphed(lambda: state.x + 1)
    assert tracker.hazards[0].message.startswith("`graph(float32[4])` would read")
    assert names(tracker) == ["graph(float32[4])", "graph(float32[4]) #2"]


def test_a_wrappers_graphs_are_told_apart_by_the_input_that_differs():
    @graphtrack.capture
    def attend(x, keys, scale=1.0):
        return x @ keys.t() * scale

    x = torch.ones(2, 4, device="cuda")
    for length, scale in (3, 1.0), (5, 1.0), (5, 2.0):
        for _ in range(3):
            attend(x, torch.ones(length, 4, device="cuda"), scale)
    assert sorted(capture.name for capture in attend.liveness().recording.captures if not capture.warmup) == [
        "attend(x: float32[2, 4])",
        "attend(x: float32[2, 4], keys: float32[5, 4])",
        "attend(x: float32[2, 4], keys: float32[5, 4]) #2",
    ]
