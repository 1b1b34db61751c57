"""What no linter sees: a name that is used twice, and a module that the source finds by a string."""

import ast
import importlib.util
import os
from collections import defaultdict
from pathlib import Path

import pytest

import graphtrack
from graphtrack import cli, triton_kernels
from graphtrack.cli import demo_model
from graphtrack.compat import nn_modules
from graphtrack.observe import holders, sites
from graphtrack.replay.record import profiling

# In a checkout the kernels are also linked into the package.
FOLDERS = [Path(package.__file__).parent for package in (graphtrack, triton_kernels)]
FILES = sorted({path.resolve() for folder in FOLDERS for path in folder.rglob("*.py")})


def defined(path, kind):
    return [node.name for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, kind)]


def shared(pairs):
    places = defaultdict(list)
    for name, path in pairs:
        places[name].append(str(path))
    return {name: paths for name, paths in places.items() if paths[1:]}


def installed_file(ending):
    """The file that `ending`, such as "torch/_tensor.py", names. An absolute path stands for itself."""
    if os.path.isabs(ending):
        return Path(ending)
    package, _, rest = ending.partition("/")
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    return Path(spec.origin).parent / rest


def test_no_two_files_share_a_name():
    assert not shared((path.name, path) for path in FILES if path.name != "__init__.py")


def test_no_two_classes_share_a_name():
    assert not shared((name.lstrip("_"), path) for path in FILES for name in defined(path, ast.ClassDef))


def test_each_lazy_export_is_in_the_package_that_it_is_listed_under():
    for package, names in graphtrack._PACKAGES.items():
        assert set(names) <= set(vars(importlib.import_module(f"graphtrack.{package}")))
    assert all(getattr(graphtrack, name) for name in graphtrack.__all__)


def test_the_commands_are_those_that_have_a_module():
    modules = {path.stem.removesuffix("_command") for path in Path(cli.__file__).parent.glob("*_command.py")}
    assert modules == set(cli._COMMANDS)
    assert [cli.main.get_command(None, name).name for name in cli._COMMANDS] == list(cli._COMMANDS)


def test_only_the_demo_plays_the_users_part():
    assert str(FOLDERS[0]) + os.sep == sites.PACKAGE
    assert demo_model.__file__.startswith(sites._DEMO)
    files = [str(path) for folder in FOLDERS for path in folder.rglob("*.py")]
    assert {Path(file).name for file in files if not sites.is_library(file)} == {"demo_command.py", "demo_model.py"}


@pytest.mark.parametrize("module", holders._BOOKKEEPERS)
def test_each_bookkeeper_exists(module):
    assert importlib.util.find_spec(module) is not None


@pytest.mark.parametrize(("module", "names"), nn_modules._GLOBAL_HOOKS.items())
def test_each_table_of_global_hooks_exists(module, names):
    assert set(names) <= set(vars(importlib.import_module(module)))


@pytest.mark.parametrize(("file", "function"), profiling._LANDMARKS, ids=lambda part: Path(part).name)
def test_each_landmark_is_a_function_in_its_file(file, function):
    assert function in defined(installed_file(file), ast.FunctionDef)


@pytest.mark.parametrize("file", profiling._COMPILERS)
def test_each_compiler_is_entered_by_a_function_that_the_hook_refuses(file):
    assert {"_compile", "compile_fx_inner"} & set(defined(installed_file(file), ast.FunctionDef))
