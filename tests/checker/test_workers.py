"""`graphtrack run` and `GRAPHTRACK_RUN` over programs of several processes. Each new one has to import torch."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import graphtrack
from graphtrack.cli.run_options import RunOptions, parse_variable

COMMAND = [sys.executable, "-m", "graphtrack", "run"]
ENGINE = """
import multiprocessing, os, signal, subprocess, sys, types

def serve(fault=""):
    import torch

    layer, graph = types.SimpleNamespace(kv_cache=torch.ones(4, device="cuda"), scale=2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer.kv_cache * layer.scale
    graph.replay()
    if "free" in fault:
        layer.kv_cache = None
    layer.scale += "scale" in fault
    try:
        graph.replay()
    finally:
        if "kill" in fault:
            os.kill(os.getpid(), signal.SIGKILL)

def start(method, name, *arguments, target=serve):
    process = multiprocessing.get_context(method).Process(target=target, args=arguments, name=name)
    process.start()
    return process

if __name__ == "__main__":
"""


def line_of(text):
    return f"engine.py:{next(at for at, line in enumerate(ENGINE.splitlines(), 1) if text in line)}"


@pytest.fixture
def launch(tmp_path):
    def launch(main, *command, **variables):
        (tmp_path / "engine.py").write_text(ENGINE + "".join(f"    {line}\n" for line in main))
        environment = {name: value for name, value in os.environ.items() if name != "RANK"} | variables
        paths = [str(tmp_path / "site"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
        done = subprocess.run([*command, "engine.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
        dumps = {path.name: graphtrack.load(path).recording for path in tmp_path.glob("run*.json")}
        return done, {recording.about.get("process", name): recording for name, recording in dumps.items()}

    return launch


def kinds(dumps):
    return {name: [hazard.kind for hazard in recording.hazards] for name, recording in dumps.items()}


@pytest.mark.cuda
def test_a_hazard_in_one_of_two_spawned_workers_fails_the_run_and_is_named(launch):
    main = ['start("spawn", "worker-0")', 'start("spawn", "worker-1", "free, kill")']  # nobody waits for them
    done, dumps = launch(main, *COMMAND, "-o", "run.json")
    assert done.returncode == 1
    assert kinds(dumps) == {"run.json": [], "worker-0": [], "worker-1": ["freed"]}
    assert [capture.replays for capture in dumps["worker-0"].captures] == [2]
    pid = dumps["worker-1"].about["pid"]
    assert re.search(
        rf"worker-1 \(pid {pid}\) wrote \S+run.pid{pid}.json \(1 graph, 1 hazard\)\n  \(freed\)", done.stderr
    )
    lines = map(line_of, ("y = layer", "kv_cache = None", "        graph.replay()"))
    assert all(text in done.stderr for text in ("`layer.kv_cache`", *lines))
    assert done.stderr.endswith("graphtrack: 1 hazard in the program and its 2 workers\n")


@pytest.mark.cuda
def test_forks_and_subprocesses_get_the_options_and_only_those_with_graphs_leave_dumps(launch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    main = [
        'start("fork", "sound").join()',
        'start("fork", "killed", "kill").join()',
        'start("fork", "stale", "scale").join()',
        'start("fork", "loader", target=int).join()',
        "python = lambda code: subprocess.run([sys.executable, '-c', code])",
        """python("import sys, sitecustomize; print(sitecustomize.MINE, 'torch' in sys.modules)")""",
        """python("from graphtrack import track; import engine; engine.serve('scale')")""",
    ]
    done, dumps = launch(main, *COMMAND, "-o", "run.json", "--stale", "--on-hazard", "record")
    python = os.path.basename(sys.executable)
    assert (done.returncode, done.stdout) == (1, "True False\n"), done.stderr
    assert kinds(dumps) == {"run.json": [], "sound": [], "killed": [], "stale": ["stale"], python: ["stale"]}
    assert [dumps[name].captures[0].replays for name in ("sound", "killed", "stale")] == [2, 1, 2]


@pytest.mark.cuda
def test_the_variable_watches_a_program_that_knows_nothing_of_graphtrack(launch, tmp_path):
    # As an installation would register it, which the one that runs these tests may predate.
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (about := tmp_path / "site" / "graphtrack-0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: graphtrack\nVersion: 0\n")
    (about / "entry_points.txt").write_text(
        f"[torch.backends]\ngraphtrack = {project['entry-points']['torch.backends']['graphtrack']}"
    )
    done, dumps = launch(['serve("free")'], sys.executable, GRAPHTRACK_RUN="-o run.json --on-hazard record", RANK="3")
    assert (done.returncode, kinds(dumps)) == (0, {"engine.py": ["freed"]}), done.stderr
    assert f"run.rank3.pid{dumps['engine.py'].about['pid']}.json (1 graph, 1 hazard)" in done.stderr


def test_the_options_reach_a_worker_as_they_were_given():
    options = RunOptions(Path("/a b/'run'.json"), "warn", True, ("groups[0]['lr']", "-x"), Path("/tmp/c d"))
    assert parse_variable(options.as_text()) == options
    assert parse_variable("1") == RunOptions(Path("graphtrack.json").absolute(), "raise", False, ())


@pytest.mark.parametrize(("text", "said"), [("run.json", "run.json"), ("--on-hazard die", "'die'"), ("-o 'a", "quot")])
def test_a_bad_variable_is_refused_with_the_reason(text, said):
    with pytest.raises(graphtrack.GraphtrackError, match=f"GRAPHTRACK_RUN=.*: .*{said}.* Set it to 1"):
        parse_variable(text)
