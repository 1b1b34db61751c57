import gc
import re

import pytest
import torch

if torch.__version__ < "2.12":  # there, this import fails once a test has destroyed an operator
    import torch._inductor.decomposition

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
# The tests that rest on what differs between releases of torch or Triton: private calls, the allocator, autograd.
VERSIONED = re.compile(
    r"tests/(compat/|gpu/|memory/test_deleters|triton_kernels/test_(compilation|plan)"
    r"|checker/test_(gradients|hazards|legal|stale)|observe/test_(kernels|observer|fast_path)"
    r"|replay/test_(accumulators|arguments|backward|checkpointing|collectives|effects|layers)"
    r"|replay/test_(refusals|storages)"
    r"|replay/test_backend.py::(?!test_a_second_process)|replay/test_memory.py::(?!test_a_long_run|test_ten_thousand))"
)


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device present."""
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Tests of memory collect all the time, and each pass over the imported libraries takes half a second."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if VERSIONED.match(item.nodeid):
            item.add_marker("versioned")
        if "cuda" in getattr(item, "fixturenames", ()):
            item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
