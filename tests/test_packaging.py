import configparser
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, as a release is, and from a copy, so that an earlier build's leftovers cannot help."""
    pytest.importorskip("build.env")
    pytest.importorskip("setuptools", minversion="77")
    source = tmp_path_factory.mktemp("source")
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    for name in "graphtrack", "triton_kernels", "tests", "examples", "benchmarks":
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    built = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=source, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stdout + built.stderr
    (path,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_has_every_module_and_asset(wheel):
    files = [*(ROOT / "graphtrack").rglob("*"), *(ROOT / "triton_kernels").rglob("*")]
    expected = {
        "graphtrack/" + path.relative_to(ROOT).as_posix().removeprefix("graphtrack/")
        for path in files
        if path.suffix in (".py", ".typed", ".html", ".js", ".css")
    }
    assert expected >= {"graphtrack/triton_kernels/__init__.py", "graphtrack/py.typed", "graphtrack/report/page.html"}
    assert {name for name in wheel if name.startswith("graphtrack/")} == expected


def test_graphtrack_is_the_only_top_level_package(wheel):
    """A top-level `triton_kernels` would take the place of the one that vLLM imports."""
    folders = {name.partition("/")[0] for name in wheel}
    assert {folder for folder in folders if not folder.endswith(".dist-info")} == {"graphtrack"}


def test_the_wheel_has_the_licence_and_registers_the_command_the_backend_and_the_plugin(wheel):
    about = {name.partition("/")[2]: data for name, data in wheel.items() if ".dist-info/" in name}
    assert about["licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    entry_points = configparser.ConfigParser()
    entry_points.read_string(about["entry_points.txt"].decode())
    for group in "console_scripts", "torch_dynamo_backends", "torch.backends", "pytest11":
        module = entry_points[group]["graphtrack"].partition(":")[0].replace(".", "/")
        assert {f"{module}.py", f"{module}/__init__.py"} & wheel.keys()
