import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import graphtrack
from graphtrack.cli import demo_model, main
from graphtrack.cli.demo_command import DUMP, PAGE


@pytest.fixture
def demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda: CliRunner().invoke(main, ["demo"], catch_exceptions=False)


def line_of(text):
    lines = Path(inspect.getfile(demo_model)).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    return f"demo_model.py:{number} "


def test_the_demo_decodes_from_a_graph_and_names_the_pinning_variable_and_its_lines(demo):
    result = demo()
    assert result.exit_code == 0
    assert ("with CUDA graphs" in result.stdout) == torch.cuda.is_available()
    assert "All 32 tokens equal eager's" in result.stdout
    assert int(re.search(r"(\d+) of the 32 calls replayed", result.stdout)[1]) >= 28
    assert f"allocated  {line_of('self.head(x)')}" in result.stdout
    assert f"sliced     {line_of('return logits[')}" in result.stdout
    assert "held by    `no_logits`" in result.stdout

    (pinned,) = graphtrack.load(DUMP).pinned_by_empty_views()
    assert pinned.nbytes == demo_model.CONTEXT * demo_model.VOCABULARY * 4 == 8 << 20
    assert "8.0 MiB is pinned" in result.stdout


def test_the_models_cache_gives_the_tokens_of_reading_the_whole_text_again():
    torch.manual_seed(0)
    model, text = demo_model.Transformer().requires_grad_(False), [1, 2, 3]
    decoded = demo_model.decode(model, torch.tensor(text), 12)
    for _ in range(12):
        text.append(model(torch.tensor(text), torch.arange(len(text))).argmax().item())
    assert decoded == text[3:]
    assert len(set(decoded)) > 6


def test_the_demo_fails_if_the_tokens_differ(demo, monkeypatch):
    def capture_another_model(model):
        model.head.weight.neg_()
        return graphtrack.capture(model)

    monkeypatch.setattr("graphtrack.cli.demo_command.capture", capture_another_model)
    result = demo()
    assert result.exit_code == 1
    assert "differ from eager's" in result.stderr
    assert "equal eager's" not in result.stdout


def test_a_second_run_replaces_the_dump_and_the_page(demo):
    pytest.importorskip("bokeh")
    assert demo().exit_code == 0
    DUMP.write_text("old")
    PAGE.write_text("old")
    result = demo()
    assert result.exit_code == 0
    assert str(PAGE) in result.stdout.splitlines()[-1]
    assert graphtrack.load(DUMP).pinned_by_empty_views()
    assert "no_logits" in PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("path", [DUMP, PAGE], ids=str)
def test_a_file_that_cannot_be_written_is_named(demo, path):
    pytest.importorskip("bokeh")
    path.mkdir()
    result = demo()
    assert result.exit_code == 2
    assert str(path) in result.stderr


def test_with_neither_bokeh_nor_transformers_it_says_how_to_get_the_page(tmp_path):
    program = (
        "import runpy, sys; sys.modules.update(bokeh=None, transformers=None, torchvision=None);"
        "runpy.run_module('graphtrack', run_name='__main__')"
    )
    result = subprocess.run([sys.executable, "-c", program, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(f"pip install .*bokeh.* graphtrack html .*{DUMP}", result.stdout)
    assert [path.name for path in tmp_path.iterdir()] == [DUMP.name]
