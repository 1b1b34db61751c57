"""How much Python a steady replay runs. These are counts; the times are in benchmarks/calls.py."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import graphtrack
from graphtrack.observe.sites import PACKAGE
from graphtrack.observe.source import GENERATED

pytestmark = pytest.mark.cuda  # the host engine runs a line for each op


def python_of(function, *args):
    """The file of each line that a typical call runs: the shortest of three, since a few calls are timed."""
    calls = []

    def trace(frame, event, _):
        calls[-1] += [frame.f_code.co_filename] * (event == "line")
        return trace

    for _ in range(100):
        function(*args)
    before, previous = function.stats.replays, sys.gettrace()
    for _ in range(3):
        calls.append([])
        sys.settrace(trace)
        try:
            function(*args)
        finally:
            sys.settrace(previous)
    assert function.stats.replays == before + 3
    return min(calls, key=len)


def stack(layers):
    return graphtrack.capture(nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))).cuda())


@torch.no_grad()
def test_a_replay_runs_no_more_python_for_more_layers():
    x = torch.ones(2, device="cuda")
    small, large = (sum(file.startswith((PACKAGE, GENERATED)) for file in python_of(stack(n), x)) for n in (1, 20))
    assert 0 < large <= small + 4  # a larger table may take one more stage


@torch.no_grad()
def test_a_replay_enters_no_logger_timer_or_profiler_that_is_off():
    files = python_of(stack(1), torch.ones(2, device="cuda"))
    assert any("wrapper" in file for file in files)
    for name in ("logging", "profiler", "timing", "history", "events", "disabling"):
        assert not any(f"/{name}" in file for file in files)


def test_words_that_change_make_numpy_import_nothing(monkeypatch):
    """A child that is forked while another thread imports would wait for that import for ever."""
    state, x, imported = [2.0], torch.ones(2, device="cuda"), []
    function = graphtrack.capture(lambda x: x * state[0])
    for _ in range(4):
        function(x)
    load = np.__getattr__
    monkeypatch.delitem(vars(np), "ma", raising=False)
    monkeypatch.setitem(vars(np), "__getattr__", lambda name: imported.append(name) or load(name))
    state[0] = float("2")
    for _ in range(20):  # it stops watching the list, and starts again
        function(x)
    assert (imported, function.stats.captures) == ([], 1)
