"""Imports graphtrack right after torch, if the process ever imports that. `GRAPHTRACK_RUN` does the rest.

Any Python that the program starts runs this, perhaps an old one that has neither package.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _AfterTorch:
    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                spec.loader.exec_module = execute
                execute(module)
                _watch()

            spec.loader.exec_module = execute_and_watch
        return spec


def _watch() -> None:
    if not os.environ.get("GRAPHTRACK_RUN"):
        return
    if importlib.util.find_spec("graphtrack") is None:
        print(f"graphtrack: pid {os.getpid()} is not watched, since {sys.executable} lacks it", file=sys.stderr)
    else:
        importlib.import_module("graphtrack")


def _run_the_hidden_one() -> None:
    """Python imports only the first `sitecustomize` on its path."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) is not None and spec.loader is not None:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_one()
