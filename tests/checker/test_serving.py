"""`track()` over a whole serving engine."""

import pytest

import graphtrack

pytestmark = pytest.mark.cuda


@pytest.fixture
def engine():
    from . import serving_engine  # it needs Triton

    return serving_engine


@pytest.mark.parametrize("stale", [False, True])
def test_a_serving_engine_runs_in_silence_and_gives_eagers_tokens(engine, stale):
    expected = engine.Runner(use_graphs=False).generate()
    with graphtrack.track(stale=stale) as tracker:
        assert engine.Runner().generate() == expected
    assert not tracker.hazards
    assert [capture.replays for capture in tracker.liveness().recording.captures] == [2, 1, 1]
