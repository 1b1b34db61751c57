import sys

import pytest

PRELUDE = """
import contextlib, types, pytest, torch, graphtrack

def graphed(nbytes=16):
    layer, graph = types.SimpleNamespace(weight=torch.ones(4, device="cuda")), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.y = layer.weight + 1, torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    return graph, layer
"""


@pytest.fixture
def outcomes(pytester, monkeypatch):
    # pytester forgets the modules that were first imported during its run, and torch's cannot be loaded twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda self: None)

    def outcomes(source, *options):
        name = pytester.makepyfile(PRELUDE + source).stem
        reports = pytester.inline_run("-p", "no:cacheprovider", *options).getreports("pytest_runtest_logreport")
        del sys.modules[name]
        return {report.head_line: report.longreprtext for report in reports if report.when == "call"}

    return outcomes


@pytest.mark.cuda
def test_the_option_fails_the_tests_that_meet_a_hazard(outcomes):
    source = """
@pytest.fixture(scope="module")
def shared():
    return graphed()

def test_fine(shared):
    shared[0].replay()

def test_rebinds(shared):
    graph, layer = shared
    layer.old, layer.weight = layer.weight, layer.weight + 1
    graph.replay()

def test_swallows(shared):
    with contextlib.suppress(Exception):
        shared[0].replay()

def test_expects(shared):
    with graphtrack.track(), pytest.raises(graphtrack.HazardError):
        shared[0].replay()
"""
    failed = {name: text for name, text in outcomes(source, "--graphtrack").items() if text}
    assert list(failed) == ["test_rebinds", "test_swallows"]
    assert all("(rebound)" in text and ".weight`" in text for text in failed.values())


@pytest.mark.cuda
def test_the_stale_option_fails_the_tests_whose_graphs_have_a_stale_value(outcomes):
    source = """
@pytest.mark.parametrize("name", ["scale", "shift", "unread"])
def test(name):
    state, x, graph = types.SimpleNamespace(scale=2, shift=1), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * state.scale + state.shift
    setattr(state, name, 5)
    graph.replay()
"""
    failed = {
        name: text
        for name, text in outcomes(source, "--graphtrack-stale", "--graphtrack-ignore", "shift").items()
        if text
    }
    assert list(failed) == ["test[scale]"]
    assert "(stale)" in failed["test[scale]"]


def test_ignoring_without_the_stale_option_is_a_usage_error(pytester, outcomes):
    assert pytester.inline_run("--graphtrack-ignore", "lr").ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.cuda
def test_the_marker_bounds_a_tests_pools(outcomes):
    source = """
@pytest.fixture
def large():
    return graphed(30 << 20)

@pytest.mark.limit_graph_memory("24 MiB")
def test_small():
    graphed()

@pytest.mark.limit_graph_memory("24 MiB")
def test_large():
    graphed(30 << 20)

@pytest.mark.limit_graph_memory("24 MiB")
def test_replays_large(large):
    large[0].replay()

def test_unmarked():
    graphed(30 << 20)
"""
    message = "The test's graphs reserved 32.0 MiB, and limit_graph_memory allows 24.0 MiB."
    expected = {"test_small": "", "test_large": message, "test_replays_large": message, "test_unmarked": ""}
    assert outcomes(source) == expected


def test_a_bad_limit_fails_its_test_with_the_reason(outcomes):
    source = """
@pytest.mark.limit_graph_memory("plenty")
def test_word(): pass

@pytest.mark.limit_graph_memory
def test_bare(): pass

@pytest.mark.limit_graph_memory(0)
def test_number(): pass
"""
    found = outcomes(source, "--strict-markers", "--graphtrack")
    assert "'plenty' is not a size" in found["test_word"]
    assert "takes one size" in found["test_bare"]
    assert not found["test_number"]


def test_the_plugin_imports_no_torch_until_it_is_used(pytester):
    pytester.makepyfile(
        """
        import sys

        def test(pytestconfig):
            assert pytestconfig.getoption("graphtrack") is False
            assert "torch" not in sys.modules
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
