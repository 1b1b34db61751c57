"""What a wrapper does about cuDNN's dropout state, with a model of that state. tests/gpu/test_cudnn.py has cuDNN's."""

import pytest
import torch

import graphtrack
from graphtrack.compat import cudnn
from graphtrack.replay.record import capture_observer, observers


@pytest.fixture
def state(monkeypatch):
    """`cumsum` plays the RNN. The state's address is None after a seeding, until the test's next eager call."""
    state = {"address": 1}
    monkeypatch.setattr(cudnn, "RNN", "aten.cumsum.default")
    monkeypatch.setattr(cudnn, "drops_out", lambda args: args[1] == 0)
    monkeypatch.setattr(cudnn, "dropout_state", lambda device: state["address"])
    for observer in (observers.WarmupObserver, capture_observer.CaptureObserver):
        monkeypatch.setattr(observer, "_fast_ops", {id(torch.ops.aten.cumsum.default): None})
    return state


def replayed(function, *args):
    before = function.stats.replays
    assert torch.equal(function(*args), torch.cumsum(*args))
    return function.stats.replays > before


@pytest.mark.parametrize("calls_before", [1, 3])
def test_the_call_after_a_seeding_is_eager_and_the_old_state_is_never_replayed(cuda, state, calls_before):
    function, x = graphtrack.capture(lambda x, dim: x.cumsum(dim), strict=True), cuda.rows()
    assert [replayed(function, x, 0) for _ in range(calls_before)] == [False, True, True][:calls_before]
    captures, state["address"] = function.stats.captures, None
    assert not replayed(function, x, 0)
    state["address"] = 2
    assert [replayed(function, x, 0) for _ in range(2)] == [True, True]
    assert function.stats.captures == captures + 1


def test_a_call_with_no_dropout_is_graphed_after_a_seeding(cuda, state):
    function, x = graphtrack.capture(lambda x, dim: x.cumsum(dim), strict=True), cuda.rows()
    function(x, 0), function(x, 0)
    state["address"] = None
    assert [replayed(function, x, 1) for _ in range(3)] == [False, True, True]


def test_a_seeding_before_every_call_is_named(cuda, state):
    function, x = graphtrack.capture(lambda x, dim: x.cumsum(dim)), cuda.rows()
    state["address"] = None
    with pytest.warns(graphtrack.GraphtrackWarning, match="was seeded"):
        assert not any(replayed(function, x, 0) for _ in range(5))
