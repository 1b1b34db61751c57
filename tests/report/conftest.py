import runpy
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import graphtrack
from graphtrack.cli import main
from graphtrack.liveness import Liveness
from graphtrack.liveness.records import Site

LIVENESS_TESTS = Path(__file__).parents[1] / "liveness"


@pytest.fixture
def run():
    """The version 1 fixture: storage 3 (64 MiB) is pinned by `model.tail`, and storage 5 has a hazard."""
    return graphtrack.load(LIVENESS_TESTS / "version1.json")


@pytest.fixture
def random_runs():
    random_recording = runpy.run_path(LIVENESS_TESTS / "recordings.py")["random_recording"]
    return [Liveness(random_recording(seed)) for seed in range(100)]


@pytest.fixture(scope="session")
def runner_runs():
    """runner.py with one pool for its graphs, the same once the runner is gone, and with a pool for each."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    serve = runpy.run_path(Path(__file__).with_name("runner.py"))["serve"]
    shared, gone = serve(torch.cuda.graph_pool_handle())
    return {"shared": shared, "gone": gone, "separate": serve(None)[0]}


@pytest.fixture
def cli(run, tmp_path, monkeypatch):
    """Runs `graphtrack` in a folder that holds `run` as run.json. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    run.save("run.json")
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.fixture
def markup():
    """Markup for rich, HTML, jinja, Graphviz, XML, Bokeh and a terminal; and what a reader should see of it."""
    text = """[red]:smile:[/x]</script><!--<img id=injected>{{7*7}}&lt;"'\\N$$x$$]]>"""
    return text + "\x1b[2J\x00\u202e\\", text + "\\x1b[2J\\x00\\u202e\\"


@pytest.fixture
def marked_up(run, markup):
    """`run` with `markup` in every string that a program can choose."""
    text, recording = markup[0], run.recording
    site = Site(text, 7, text, text)
    recording.about = {text: text}
    for table in "storages", "views", "ops", "captures", "pools", "holders", "hazards":
        for record in getattr(recording, table):
            for field in record.__struct_fields__:
                value = getattr(record, field)
                if isinstance(value, Site):
                    setattr(record, field, site)
                elif isinstance(value, str) and field not in ("origin", "kind"):
                    setattr(record, field, text + value)
    return Liveness(recording)
