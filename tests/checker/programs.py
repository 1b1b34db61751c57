"""What the programs that plant a hazard have in common."""

import contextlib

import pytest
import torch

import graphtrack

N = 128


def full(value, n=N):
    return torch.full((n,), float(value), device="cuda")


def graphed(function, *args, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = function(*args)
    return graph, result


def hazard(kind, *culprits):
    """Makes a test of a program with one hazard, which `bug=False` removes.

    Without it the program must equal its untracked self. With it the message must have each of `culprits`.
    """

    def make_test(program):
        def test():
            results = []
            for context in (graphtrack.track(), contextlib.nullcontext()):
                with context:
                    results.append(torch.utils._pytree.tree_map(lambda t: t.detach().cpu(), program(False)))
            torch.testing.assert_close(*results, rtol=0, atol=0)
            stream = torch.cuda.current_stream()
            with graphtrack.track() as tracker, pytest.raises(graphtrack.HazardError) as caught:
                program(True)
            torch.cuda.synchronize()
            message = str(caught.value)
            assert caught.value.kind == kind == tracker.liveness().hazards[0].kind, message
            assert all(culprit in message for culprit in culprits), message
            assert "unknown line" not in message
            assert torch.cuda.current_stream() == stream

        return test

    return make_test
