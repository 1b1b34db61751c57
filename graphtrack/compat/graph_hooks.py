"""Where `track()` attaches itself.

PyTorch 2.14 has hooks for graphs, but they swallow errors and so cannot stop a replay. Earlier versions have none.
"""

import atexit
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from graphtrack.compat.patches import Patch, Patches

Around = Callable[..., Any]


def graph_hooks(
    *, begin: Around, end: Around, leave: Around, replay: Around, reset: Around, resize: Around, thread: Around
) -> Patches:
    """Each is called with the original method, then the object that it was called on, then the arguments."""
    # From 2.14 a program can end a capture in two halves. `capture_end` calls both.
    graph = {"capture_begin": begin, "capture_end": end, "capture_end_pre": end, "replay": replay, "reset": reset}
    return Patches(
        *(Patch("torch.cuda.graphs", "CUDAGraph", method, around) for method, around in graph.items()),
        Patch("torch.cuda.graphs", "graph", "__exit__", leave),
        Patch("torch.storage", "UntypedStorage", "resize_", resize),
        Patch("threading", "Thread", "_bootstrap_inner", thread),
    )


def process_hooks(*, replay: Around, exit: Around) -> Patches:
    """A process that `multiprocessing` has forked ends by `os._exit`, and so runs no exit function."""
    return Patches(Patch("torch.cuda.graphs", "CUDAGraph", "replay", replay), Patch("os", "", "_exit", exit))


def is_inductors(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


def wait_for_threads() -> None:
    """Do what Python does when the main thread ends. A plain `join` would wait for ever on an executor's threads."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_functions() -> None:
    """Do what Python does after that. One of them stops or waits for the children of `multiprocessing`."""
    atexit._run_exitfuncs()
