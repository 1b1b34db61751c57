import contextlib
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import graphtrack
from graphtrack.replay.split import parts, splitter


class Bench:
    """Runs a program twice, plain and wrapped, and compares what it returns."""

    def __init__(self, device):
        self.device = device

    def vector(self, seed=0, n=8):
        return (torch.arange(n, dtype=torch.float32) + seed).to(self.device)

    def rows(self, seed=0, n=4, width=8):
        return (torch.arange(n * width, dtype=torch.float32).reshape(n, width).cos() + seed).to(self.device)

    def net(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).to(self.device)

    def same(self, program, *, graphed=True, wrap=None, tolerance=1e-6, **options):
        """With `graphed`, every wrapper must have used a graph again. Returns the first wrapper."""
        wrappers = []

        def capture(function):
            wrappers.append(graphtrack.capture(function, **options))
            return wrappers[-1]

        results = []
        for each in (lambda function: function, wrap or capture):
            torch.manual_seed(0)
            results.append(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), program(each)))
        torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance, equal_nan=True)
        wrappers = wrappers or graphtrack.compiled()
        assert wrappers
        for wrapper in wrappers if graphed else ():
            assert wrapper.stats.replays > wrapper.stats.captures, wrapper.explain()
        return wrappers[0]

    def same_eagerly(self, program, match, **options):
        """The results are eager's, split or not. Unsplit there is exactly one warning, and with `strict` an error."""
        with pytest.warns(graphtrack.GraphtrackWarning, match=match) as caught:
            wrapper = self.same(program, graphed=False, **options | {"split": False})
        (warning,) = [w for w in caught if w.category is graphtrack.GraphtrackWarning]
        with pytest.raises(graphtrack.UncapturableError, match=match):
            program(lambda function: graphtrack.capture(function, strict=True, **options))
        with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
            self.same(program, graphed=False, **options)
            with pytest.MonkeyPatch.context() as patch:  # most programs here are too small for a part to be graphed
                for module in (parts, splitter):
                    patch.setattr(module, "MIN_OPS", 1)
                self.same(program, graphed=False, **options)
        return wrapper, str(warning.message)


@pytest.fixture
def bench(device):
    return Bench(device)


@pytest.fixture
def cuda():
    """A bench on the CUDA device, with no graphs left over from other tests."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    gc.collect()
    return Bench(torch.device("cuda", 0))


@pytest.fixture
def room_for():
    """A context in which the device has only so many more bytes."""

    @contextlib.contextmanager
    def limited(nbytes):
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    return limited


@pytest.fixture
def fake_group():
    """This process as the first of two ranks, whose collectives do nothing."""
    import torch.testing._internal.distributed.fake_pg  # registers the backend

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=torch.distributed.HashStore())
    yield torch.distributed.group.WORLD
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
