"""What runs without the dispatcher: Triton's launches, and the graphs that Inductor generates.

A listener is a mode on the dispatcher's stack. That stack is per thread and follows a backward pass onto the
autograd engine's threads, and compilers empty it while they work, which is all just as launches need it.
"""

import bisect
import contextlib
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from graphtrack.compat import dispatcher
from graphtrack.compat.patches import Patch, Patches

_TRACE_ENTRY = re.compile(r'File "(.+)", line (\d+), in (.+)\n(.*)')
_HOST_KERNEL = re.compile(r"async_compile\.(?!triton|wait)\w+\(|CppWrapper|device_str='cpu'")


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Any  # a `triton.jit` function
    arguments: list[tuple[str, Any]]  # by parameter name, which is "" where it is not known
    generated: bool  # by Inductor
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True)
class CompiledGraph:
    function: Callable[[list[Any]], Any]  # empties the list of inputs
    device_types: frozenset[str]
    written: frozenset[int]  # positions among the inputs
    constants: list[torch.Tensor]
    source: str = ""

    @property
    def has_host_kernels(self) -> bool:
        """A graph that only uploads CPU tensors has none."""
        return "cpu" in self.device_types and (not self.source or _HOST_KERNEL.search(self.source) is not None)


class Listener(dispatcher.Mode):
    """A mode that also hears of launches while `HOOKS` are in place. It is off the stack during both calls."""

    def on_launch(self, launch: Launch) -> Any:
        raise NotImplementedError

    def on_compiled(self, graph: CompiledGraph, inputs: list[Any]) -> Any:
        raise NotImplementedError


def checks_aliasing(mode: object) -> bool:
    """Whether it is the mode under which AOTAutograd runs a graph for the first time, to check its custom ops."""
    return type(mode).__name__ == "_AnalyzeCustomOpInputOutputMode"


def allocator_variable() -> object:
    """Triton's context variable, which torch 2.11's Inductor sets anew before each launch."""
    return getattr(sys.modules.get("triton.runtime._allocation"), "_allocator", None)


def kernel_name(kernel: Any) -> str:
    return str(getattr(kernel, "__name__", None) or kernel.fn.__name__)


def kernel_source(kernel: Any) -> tuple[str, dict[str, Any]] | None:
    """The text and the globals of a `triton.jit` function, or None if `kernel` is something else."""
    if type(kernel).__name__ == "InterpretedFunction":
        return textwrap.dedent(inspect.getsource(kernel.fn)), kernel.fn.__globals__
    if type(kernel).__name__.endswith("JITFunction"):
        return kernel.src, getattr(kernel, "__globals__", None) or {}
    return None


def traced_lines(frame: FrameType) -> list[tuple[str, int, str, str]]:
    """For a frame of generated code: the file, line, function and text that it came from, innermost first."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    linemap = cache.linemaps.get(frame.f_code.co_filename) if cache else None
    index = bisect.bisect_right(linemap[0], frame.f_lineno) if linemap else 0
    trace = linemap[1][index - 1] if linemap and index else None
    return [(file, int(line), name, text.strip()) for file, line, name, text in _TRACE_ENTRY.findall(trace or "")][::-1]


def _listeners() -> list[Listener]:
    return [] if dispatcher.is_tracing() else [mode for mode in dispatcher.modes() if isinstance(mode, Listener)]


def _announce(describe: Callable[[], tuple[Any, Any, bool]], run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pass a launch through each listener in turn, innermost first, and then to `run`."""
    if not (listeners := _listeners()):
        return run(*args, **kwargs)
    with dispatcher.suspended(listeners[-1]):
        return listeners[-1].on_launch(Launch(*describe(), functools.partial(_announce, describe, run), args, kwargs))


def _run_jit(run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("warmup"):  # only compiles
        return run(kernel, *args, **kwargs)

    def describe() -> tuple[Any, Any, bool]:
        return kernel, [*zip(kernel.arg_names, args, strict=False), *kwargs.items()], False

    return _announce(describe, functools.partial(run, kernel), *args, **kwargs)


def _index_compiled_kernel(index: Any, compiled: Any, grid: Any) -> Any:
    run = index(compiled, grid)
    kernel: Any = getattr(compiled.src, "fn", None)  # None if it was compiled from IR

    def launch(*args: Any, **kwargs: Any) -> Any:
        return _announce(lambda: (kernel, list(zip(kernel.arg_names, args, strict=False)), False), run, *args, **kwargs)

    return run if kernel is None else launch


def _run_generated(run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    def describe() -> tuple[Any, Any, bool]:
        # Constants are left out of the call, so only the order of the pointers is sure.
        names = [name for name, kind in tuner.triton_meta["signature"].items() if kind.startswith("*")]
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        named = zip(names, tensors, strict=True) if len(names) == len(tensors) else (("", arg) for arg in args)
        return tuner.fn, list(named), not tuner.custom_kernel

    return _announce(describe, functools.partial(run, tuner), *args, **kwargs)


def _benchmark(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for listener in _listeners():
            stack.enter_context(dispatcher.suspended(listener))
        return run(*args, **kwargs)


def _call_graph(call: Any, graph: Any, inputs: Any, heard: tuple[Listener, ...] = ()) -> Any:
    if not (listeners := [listener for listener in _listeners() if listener not in heard]):
        return call(graph, inputs)
    described = CompiledGraph(
        functools.partial(_call_graph, call, graph, heard=(*heard, listeners[-1])),
        frozenset(graph.device_types),
        frozenset(graph.mutated_input_idxs),
        list((graph.constants or {}).values()),
        getattr(graph, "source_code", None) or "",
    )
    with dispatcher.suspended(listeners[-1]):
        return listeners[-1].on_compiled(described, inputs)


HOOKS = Patches(
    Patch("triton.runtime.jit", "JITFunction", "run", _run_jit),
    Patch("triton.runtime.interpreter", "InterpretedFunction", "run", _run_jit),
    Patch("triton.runtime.autotuner", "Autotuner", "_bench", _benchmark),
    Patch("triton.compiler.compiler", "CompiledKernel", "__getitem__", _index_compiled_kernel),
    Patch("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "run", _run_generated),
    Patch("torch._inductor.output_code", "CompiledFxGraph", "__call__", _call_graph),
)
