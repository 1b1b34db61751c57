"""`torch.compile(model, backend="graphtrack")`: each of Dynamo's graphs is compiled, and then captured."""

import dataclasses
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphtrack.compat import inductor
from graphtrack.compile import checkpoints, scalars
from graphtrack.compile.batch_sizes import SizesFromTensors, narrowed
from graphtrack.errors import GraphtrackError
from graphtrack.liveness.ranges import apart
from graphtrack.memory.layout import span_nbytes
from graphtrack.observe.recorder import next_id, storage_of
from graphtrack.replay.buckets import Buckets
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.options import NAMES, Options, parse_options
from graphtrack.replay.state.snapshot import Subject
from graphtrack.replay.wrapper import Graphed

__all__ = ["backend", "compiled"]

_COMPILERS = ("inductor", "aten")
_wrappers: weakref.WeakValueDictionary[int, Graphed] = weakref.WeakValueDictionary()


def compiled() -> list[Graphed]:
    """The live wrappers that the backend has made, oldest first: one for each graph of Dynamo's that has work."""
    return list(_wrappers.values())


def _forget() -> None:
    for wrapper in compiled():
        wrapper.reset()
    _wrappers.clear()


def backend(
    graph: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes Inductor's modes and options, those of `capture`, and "compiler": "inductor", or "aten" for unfused ops."""
    parsed, compiler, settings = _parse(mode, options or {})
    names, written = tuple(map(_plain_name, inductor.input_names(graph))), inductor.written_inputs(graph)
    if not written and inductor.only_makes_views(graph):  # such as a `loss.detach()` after a graph break
        return graph.forward
    name, examples = _graph_name(graph), inductor.input_examples(graph)
    buckets = parsed.buckets and _buckets_for(parsed.buckets, name, names, examples)
    # Only among unfused ops can one be found that mixes padded rows into the real ones.
    compiler = compiler or ("inductor" if _uses_cuda(graph) and buckets is None else "aten")
    function: Callable[..., Any] = graph
    if compiler == "inductor" and not _overlap(inputs, written):
        if scalars.has_cpu_scalars(graph) and _uses_cuda(graph):
            settings = inductor.joint_pass(scalars.upload_scalars) | settings
        fused = inductor.compile_graph(graph, inputs, settings)
        function = _Compiled(fused, graph, written, inductor.size_check(graph) if buckets else None)
    elif scalars.has_cpu_scalars(graph):
        scalars.keep_in_tensors(graph)
    checkpoints.call_directly(graph)  # Inductor is done with it
    if buckets is not None:
        function = SizesFromTensors(function, examples)
        kept = function.kept
        names = tuple(names[at] for at in kept)
    subject = Subject(function, name, names, has_state=False, calls_python=inductor.has_custom_ops(graph))
    wrapper = Graphed(subject, dataclasses.replace(parsed, buckets=buckets))
    _wrappers[next_id()] = wrapper
    inductor.on_reset(_forget)
    return wrapper.__call__ if buckets is None else lambda *args: wrapper(*[args[at] for at in kept])


def _parse(mode: str | None, options: Mapping[str, Any]) -> tuple[Options, str | None, dict[str, Any]]:
    """Our options, the compiler if they ask for one, and Inductor's settings."""
    theirs = {
        key: value for key, value in options.items() if key not in (*NAMES, "compiler") and inductor.is_option(key)
    }
    ours = {key: value for key, value in options.items() if key not in theirs}
    if (compiler := ours.pop("compiler", None)) not in (None, *_COMPILERS):
        raise GraphtrackError(f'"compiler" must be "inductor" or "aten", not {compiler!r}.')
    try:
        settings = inductor.settings(mode, theirs)
    except RuntimeError as error:
        raise GraphtrackError(f"Inductor refuses that mode or option: {error}") from None
    if settings and compiler == "aten":
        raise GraphtrackError(f'"compiler": "aten" has no use for Inductor\'s setting {next(iter(settings))!r}.')
    return parse_options(ours, also=("compiler", "and Inductor's")), "inductor" if settings else compiler, settings


def _buckets_for(given: Buckets, name: str, names: Sequence[str], examples: Sequence[Any]) -> Buckets | None:
    found = narrowed(given, names, examples)
    if found is None and not inductor.makes_sizes_dynamic():
        found = Obstacle("`dynamic=False` gives each size a graph of Dynamo's own", "Leave `dynamic` out.")
    if isinstance(found, Obstacle):
        found.warn(found.describe(f"`{name}` is not padded"))
        return None
    return found


class _Compiled:
    """Inductor's code takes its inputs to be apart, and Dynamo does not check that they stay so, nor padded sizes."""

    def __init__(
        self, fused: Callable[..., Any], unfused: Callable[..., Any], written: list[int],
        fits: Callable[[Sequence[Any]], bool] | None,
    ) -> None:  # fmt: skip
        self._fused, self._unfused, self._written, self._fits = fused, unfused, written, fits

    def __call__(self, *args: Any) -> Any:
        can_fuse = not _overlap(args, self._written) and (self._fits is None or self._fits(args))
        return (self._fused if can_fuse else self._unfused)(*args)


def _overlap(args: Sequence[Any], written: list[int]) -> bool:
    if not written:
        return False
    tensors = {
        at: arg for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and storage_of(arg) and arg.numel()
    }
    layout = [(span_nbytes(tensor), at in written, ()) for at, tensor in tensors.items()]
    return not apart(layout, *(tensor.data_ptr() for tensor in tensors.values()))


def _uses_cuda(graph: torch.fx.GraphModule) -> bool:
    examples = (node.meta.get("example_value") for node in graph.graph.nodes)
    return any(isinstance(example, torch.Tensor) and example.is_cuda for example in examples)


def _plain_name(source: str) -> str:
    """`L['self']._modules['fc']._parameters['weight']` is `self.fc.weight`."""
    source = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", source)
    return re.sub(r"\b[LG]\['([^']*)'\]", r"\1", source)


def _graph_name(graph: torch.fx.GraphModule) -> str:
    traces = (node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
    found = next(filter(None, (re.search(r'File "[^"]*", line \d+, in (\S+)', trace) for trace in traces)), None)
    return found[1].removeprefix("torch_dynamo_resume_in_") if found else "compiled graph"
