"""What a released graphtrack saved opens whole. program.py made the files."""

import dataclasses
import importlib
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch

import graphtrack
from graphtrack.replay import buckets, history, options

HERE = Path(__file__).parent
RELEASES = ["35304d9"]


@pytest.fixture(params=RELEASES)
def load(request, monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    yield lambda: pickle.loads((HERE / f"{request.param}.pickle").read_bytes())
    del sys.modules["program"]


def test_wrappers_keep_their_options_and_replay(load):
    saved, x, cache = load(), torch.ones(3, 2), torch.zeros(2)
    for call in range(1, 6):
        assert torch.equal(saved["function"](-x), x)
        assert torch.equal(saved["model"].step(x), x * 3)
        assert torch.equal(saved["module"](x, cache), x + call)
    assert [each.stats.replays for each in (saved["function"], saved["model"].step, saved["module"])] == [2, 4, 4]
    assert saved["decorated"] is importlib.import_module("program").halve
    assert saved["module"].graphtrack.options == options.parse_options(
        {"strict": True, "shared": ["cache"], "buckets": {"sizes": [4, 8], "fill": {"x": 1}}, "max_graphs": 5}
    )
    assert (saved["stats"].calls, saved["stats"].eager_calls, saved["stats"].replays) == (3, 1, 2)


@pytest.mark.parametrize("saved_by", ["the release", "this version"])
def test_they_still_load_once_their_classes_have_gained_a_field(load, monkeypatch, saved_by):
    again = pickle.dumps(load())
    for module, name in (options, "Options"), (buckets, "Buckets"), (history, "Stats"):
        later = dataclasses.make_dataclass(name, [("added", int, 7)], bases=(getattr(module, name),), frozen=True)
        monkeypatch.setattr(module, name, later)
    saved = load() if saved_by == "the release" else pickle.loads(again)
    found = saved["module"].graphtrack.options
    assert (found.added, found.buckets.added, saved["stats"].added) == (7, 7, 7)
    assert (found.max_graphs, found.buckets.sizes, saved["stats"].captures) == (5, (4, 8), 1)


@pytest.mark.parametrize("release", RELEASES)
def test_a_dump_opens_and_is_saved_again_unchanged(release, tmp_path):
    run = graphtrack.load(path := HERE / f"{release}.json")
    assert [(capture.warmup, capture.replays) for capture in run.recording.captures] == [(True, 0), (False, 2)]
    run.save(again := tmp_path / "again.json")
    assert json.loads(again.read_bytes()) == json.loads(path.read_bytes())


def test_the_trackers_names_are_where_they_were():
    from graphtrack.tracking import Tracker, install, track

    assert (track, install, type(track())) == (graphtrack.track, graphtrack.install, Tracker)
