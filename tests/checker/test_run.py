"""`graphtrack run`. Endings that leave the process alive are tried in this one, to save importing torch each time."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

import graphtrack
from graphtrack.cli import main

COMMAND = [sys.executable, "-c", "from graphtrack.cli import main; main()", "run"]
CAPTURE = """
import types, torch
layer, graph = types.SimpleNamespace(weight=torch.ones(4, device="cuda")), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = layer.weight + 1
graph.replay()
"""
REBIND = CAPTURE + "old, layer.weight = layer.weight, y.clone()\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

    def run(source, *arguments):
        (tmp_path / "program.py").write_text(source)
        return CliRunner().invoke(main, ["run", *(arguments or ["program.py"])])

    yield run
    signal.signal(signal.SIGINT, interrupt)


@pytest.mark.parametrize(
    ("source", "code", "said"),
    [
        ("pass", 0, "0 graphs, 0 hazards"),
        ("import os, sys; os.chdir(os.sep); sys.exit(7)", 7, ""),
        ("raise SystemExit('no model')", 1, "no model"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("def", 1, "SyntaxError"),
        ("import signal; signal.raise_signal(signal.SIGINT)", 130, "KeyboardInterrupt"),
    ],
)
def test_the_exit_code_is_passed_on_and_a_dump_is_written(run, tmp_path, source, code, said):
    result = run(source)
    assert result.exit_code == code
    assert said in result.stderr
    assert "run.py" not in result.stderr
    assert graphtrack.load(tmp_path / "graphtrack.json").recording.about["torch"] == torch.__version__


@pytest.mark.parametrize("start", [["program.py"], ["-m", "program"]])
def test_the_program_is_main_and_gets_its_own_options(run, start):
    source = "import sys, __main__; print(__name__, vars(__main__) is globals(), *sys.argv[1:], sys.argv[0][-10:])"
    result = run(source, "-o", "deep/run.json", *start, "-o", "x", "--help", "-m")
    assert result.stdout == "__main__ True -o x --help -m program.py\n"
    assert os.path.exists("deep/run.json")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.py"], "cannot read absent.py"),
        (["-m", "absent"], "no module absent"),
        (["-m", "absent.inner"], "cannot find module absent.inner"),
        (["-m", ".program"], "cannot find module .program"),
        (["-o", "program.py/run.json", "program.py"], "cannot write"),
        (["-o", ".", "program.py"], "cannot write"),
        (["-o", "x" * 300, "program.py"], "File name too long"),
        (["-o", "program.py", "program.py"], "the program itself"),
        (["--ignore", "lr", "program.py"], "only silences `stale`"),
    ],
)
def test_bad_input_is_refused_before_the_program_runs(run, arguments, said):
    result = run("print('ran')", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr
    assert os.listdir() == ["program.py"]


def test_an_old_dump_in_a_read_only_folder_is_refused_before_the_program_runs(run, tmp_path, monkeypatch):
    (tmp_path / "graphtrack.json").touch()
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.isdir(path))  # no mode bits stop root
    result = run("print('ran')")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "cannot write" in result.stderr


@pytest.mark.parametrize(
    ("source", "code", "said"),
    [("1 / 0", 1, "ZeroDivisionError"), ("import absent", 1, "ModuleNotFoundError"), ("raise SystemExit(7)", 7, "")],
)
@pytest.mark.parametrize("module", ["engine", "engine.server"])
def test_a_packages_init_is_part_of_the_program(run, tmp_path, module, source, code, said):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine" / "__init__.py").write_text(source)
    result = run("", "-m", module)
    assert (result.exit_code, os.path.exists("graphtrack.json")) == (code, True)
    assert said in result.stderr


@pytest.mark.parametrize(("given", "written"), [("run.json", "run.rank3.json"), ("a.json.gz", "a.rank3.json.gz")])
def test_each_rank_writes_its_own_file(run, monkeypatch, given, written):
    monkeypatch.setenv("RANK", "3")
    run("pass", "-o", given, "program.py")
    assert graphtrack.load(written).recording.about["rank"] == "3"


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("graph.replay()", []),
        ("try: graph.replay()\nexcept Exception: pass", []),
        ("graph.replay()", ["--on-hazard", "record"]),
    ],
)
def test_a_hazard_fails_the_run_however_the_program_takes_it(run, ending, options):
    assert run(REBIND + ending, *options, "program.py").exit_code == 1
    liveness = graphtrack.load("graphtrack.json")
    (hazard,) = liveness.hazards
    assert "`layer.weight`" in hazard.message
    assert "old" in [holder.path for holder in liveness.recording.holders]


@pytest.mark.cuda
@pytest.mark.parametrize(("options", "code"), [([], 0), (["--stale"], 1), (["--stale", "--ignore", "program.py:5"], 0)])
def test_a_changed_number_fails_the_run_if_that_is_asked_for(run, options, code):
    source = "scale = 2" + CAPTURE.replace("+ 1", "* scale") + "scale = 3\ngraph.replay()"
    result = run(source, *options, "program.py")
    assert (result.exit_code, "with `scale` = 2" in result.stderr) == (code, bool(code))
    assert [hazard.kind for hazard in graphtrack.load("graphtrack.json").hazards] == ["stale"] * code
    for command, status in (("summary", 0), ("check", code)):
        shown = CliRunner().invoke(main, [command, "graphtrack.json"])
        assert (shown.exit_code, "(stale)" in shown.output) == (status, bool(code))


@pytest.mark.cuda
def test_the_dump_is_there_before_the_program_hears_of_a_hazard(run):
    handler = "import graphtrack; print(len(graphtrack.load('graphtrack.json').hazards))"
    assert run(REBIND + f"try: graph.replay()\nexcept Exception: {handler}").stdout == "1\n"


def test_the_environment_is_put_back(run):
    before = dict(os.environ)
    assert "--report-to" in run("import os; print(os.environ['GRAPHTRACK_RUN'])").stdout
    assert dict(os.environ) == before


def test_sigterm_still_kills_after_the_dump_and_threads_are_waited_for(tmp_path):
    source = (CAPTURE if torch.cuda.is_available() else "") + (
        "import concurrent.futures, threading, time\n"
        "pool = concurrent.futures.ThreadPoolExecutor()\n"
        "pool.submit(int)\n"
        "def serve():\n"
        "    threading.main_thread().join()\n"
        "    print('serving', flush=True)\n"
        "    time.sleep(60)\n"
        "threading.Thread(target=serve).start()\n"
    )
    (tmp_path / "serve.py").write_text(source)
    with subprocess.Popen([*COMMAND, "serve.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "serving\n"
            assert not (tmp_path / "graphtrack.json").exists()
        finally:
            process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert len(graphtrack.load(tmp_path / "graphtrack.json").recording.captures) == torch.cuda.is_available()
