import gc

import pytest
import torch
from torch.utils._pytree import tree_map_only

import graphtrack


@pytest.fixture
def like_eager():
    """Runs `program(wrap)` plain and captured, compares what it returns, and insists that graphs were used again."""
    gc.collect()

    def check(program, tolerance=1e-5, **options):
        wrappers, results = [], []

        def capture(function):
            wrappers.append(graphtrack.capture(function, strict=True, **options))
            return wrappers[-1]

        for wrap in (capture, lambda function: function):  # eager last, or it would fill the libraries' caches
            torch.manual_seed(0)
            result = program(wrap)
            torch.cuda.synchronize()
            results.append(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), result))
        torch.testing.assert_close(results[0], results[1], rtol=tolerance, atol=tolerance)
        assert wrappers
        for wrapper in wrappers:
            assert wrapper.stats.replays > wrapper.stats.captures, wrapper.explain()

    return check


@pytest.fixture
def stall():
    """Keeps the current stream busy for about 20 ms, so that the host gets ahead of it."""
    return lambda: torch.cuda._sleep(30_000_000)
