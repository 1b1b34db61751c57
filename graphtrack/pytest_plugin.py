"""`pytest --graphtrack`, and the `limit_graph_memory` marker.

pytest loads this in every environment that has graphtrack, so nothing heavy is imported until one of them is used.
"""

import contextlib
from collections.abc import Generator

import pytest

import graphtrack

_MARKER = "limit_graph_memory"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("graphtrack")
    group.addoption("--graphtrack", action="store_true", help="Fail each test in which a CUDA graph meets a hazard.")
    group.addoption(
        "--graphtrack-stale", action="store_true", help="The same, and also check the host state that graphs baked in."
    )
    group.addoption(
        "--graphtrack-ignore",
        action="append",
        default=[],
        metavar="NAME|FILE:LINE",
        help="With --graphtrack-stale: do not report this value, or what this line reads. May be repeated.",
    )


def _is_on(config: pytest.Config) -> bool:
    return bool(config.getoption("graphtrack") or config.getoption("graphtrack_stale"))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_MARKER}(size): fail if the pools of the test's CUDA graphs reserve more, as in '24 MiB'"
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    # For the whole session, so that a graph which a fixture captured is still checked in later tests.
    config = session.config
    if _is_on(config) or config.getoption("graphtrack_ignore"):
        try:
            tracker = graphtrack.track(
                stale=config.getoption("graphtrack_stale"), ignore=config.getoption("graphtrack_ignore")
            )
        except graphtrack.GraphtrackError as error:
            raise pytest.UsageError(f"--graphtrack-ignore: {error}") from None
        stack = contextlib.ExitStack()
        stack.enter_context(tracker)
        config.add_cleanup(stack.close)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """The marker works without the option, and then too has to see the fixtures' captures."""
    with graphtrack.track() if item.get_closest_marker(_MARKER) else contextlib.nullcontext():
        return (yield)


def _limit_nbytes(marker: pytest.Mark) -> int:
    from graphtrack.liveness.text import parse_nbytes

    sizes = [*marker.args, *marker.kwargs.values()]
    if len(sizes) != 1:
        pytest.fail(f"{_MARKER} takes one size, as in {_MARKER}('24 MiB').", pytrace=False)
    try:
        return parse_nbytes(str(sizes[0]))
    except graphtrack.GraphtrackError as error:
        problem = f"{_MARKER}: {error}"
    pytest.fail(problem, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    marker = item.get_closest_marker(_MARKER)
    if marker is None and not _is_on(item.config):
        return (yield)
    from graphtrack.liveness.text import format_nbytes

    limit = None if marker is None else _limit_nbytes(marker)
    with graphtrack.track() as tracker:
        result = yield
    # The error was raised, but the test caught it, or it ended only another thread.
    for hazard in tracker.own_hazards[:1]:
        pytest.fail(f"HazardError: ({hazard.kind}) {hazard.message}", pytrace=False)
    if limit is not None and tracker.peak_pool_nbytes > limit:
        reserved, allowed = format_nbytes(tracker.peak_pool_nbytes), format_nbytes(limit)
        pytest.fail(f"The test's graphs reserved {reserved}, and {_MARKER} allows {allowed}.", pytrace=False)
    return result
