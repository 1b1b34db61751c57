import re

import pytest
import torch

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
# A test may depend on torch's version unless it is one of these, which are of graphtrack's own logic, or repeat
# many times over what other tests do once.
UNVERSIONED = re.compile(
    r"tests/(liveness/|report/|test_docs|test_packaging|replay/test_differential.*(switched_off|cpu)"
    r"|replay/test_faults.*ctrl_c|replay/test_memory.*(long_run|ten_thousand)|triton_kernels/test_copies.*4_gib)"
)


@pytest.fixture(params=DEVICES)
def device(request):
    """Each device present."""
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not UNVERSIONED.match(item.nodeid):
            item.add_marker("versioned")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
