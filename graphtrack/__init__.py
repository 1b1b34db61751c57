"""CUDA graphs for PyTorch that give eager's results, or name the line and the tensor."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from graphtrack.errors import GraphtrackError, GraphtrackWarning, HazardError, UncapturableError

if TYPE_CHECKING:
    from graphtrack.checker import install, track
    from graphtrack.compile import compiled
    from graphtrack.liveness import Liveness, load
    from graphtrack.memory import DataPtr, TensorMeta, copy_many, empty_strided, from_blob, get_allocator, set_allocator
    from graphtrack.replay import capture, disabled, eager, explain

__all__ = [
    "DataPtr",
    "GraphtrackError",
    "GraphtrackWarning",
    "HazardError",
    "Liveness",
    "TensorMeta",
    "UncapturableError",
    "capture",
    "compiled",
    "copy_many",
    "disabled",
    "eager",
    "empty_strided",
    "explain",
    "from_blob",
    "get_allocator",
    "install",
    "load",
    "set_allocator",
    "track",
]

# Imported on first use, so that reading a dump does not load torch.
_PACKAGES = {
    "compile": ("compiled",),
    "liveness": ("Liveness", "load"),
    "memory": ("DataPtr", "TensorMeta", "copy_many", "empty_strided", "from_blob", "get_allocator", "set_allocator"),
    "replay": ("capture", "disabled", "eager", "explain"),
    "checker": ("install", "track"),
}


def __getattr__(name: str) -> Any:
    for package, names in _PACKAGES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"graphtrack.{package}"), name)
            return value
    raise AttributeError(f"module 'graphtrack' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _watch_if_asked() -> None:
    """Also an entry point that torch calls as it is imported, so that `GRAPHTRACK_RUN` works in any program."""
    module, options = "graphtrack.cli.process_tracker", os.environ.get("GRAPHTRACK_RUN", "")
    if options not in ("", "0") and module not in sys.modules:
        importlib.import_module(module).watch_process(options)


# Here, and not when torch is done: by then the modules that this needs could be half imported.
_watch_if_asked()
