"""`make gpu` goes on past a failure and a hang, and leaves one report."""

import importlib.util
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

SPEC = importlib.util.spec_from_file_location("gpu_report", Path(__file__).parents[1] / "benchmarks" / "gpu_report.py")
SPEC.loader.exec_module(gpu_report := importlib.util.module_from_spec(SPEC))


@pytest.fixture
def run(monkeypatch, tmp_path):
    stage = gpu_report.Stage
    stages = {
        "fails": stage([["-c", "print('so far'); 1 / 0"], ["-c", "print('never')"]]),
        "hangs": stage([["-c", "import time; time.sleep(600)"]]),
        "table": stage([["-c", "print('| a | b |')"]], is_table=True),
    }
    monkeypatch.setattr(gpu_report, "stages", lambda *options: stages)
    return lambda *arguments: CliRunner().invoke(gpu_report.main, ["--folder", str(tmp_path), *arguments])


@pytest.mark.cuda
def test_each_stage_is_reported_whatever_became_of_the_others(run, tmp_path):
    result = run("fails", "table")
    assert result.exit_code == 1 and "did not pass: fails." in result.output
    assert "## hangs: not run" in (tmp_path / "report.md").read_text()
    assert run("hangs", "--limit", "1").exit_code == 1
    report = (tmp_path / "report.md").read_text()
    assert report.startswith(f"# graphtrack on {torch.cuda.get_device_name()}\n")
    assert "    ZeroDivisionError" in report and "never" not in report
    assert "## hangs: stopped at its limit of 1 s" in report and "\n| a | b |\n" in report

    assert run("table", "--quick").exit_code == 0  # figures of another kind do not join those
    assert "## fails: not run" in (tmp_path / "report.md").read_text()


def test_an_unknown_stage_and_a_missing_device_are_named(run, monkeypatch):
    assert "The stages are: fails, hangs, table." in run("tabel").output
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no CUDA device" in run().output
