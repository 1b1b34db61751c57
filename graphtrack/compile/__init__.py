"""`torch.compile(model, backend="graphtrack")`: each of Dynamo's graphs is compiled, and then captured."""

import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphtrack.compat import inductor
from graphtrack.errors import GraphtrackError
from graphtrack.liveness.ranges import apart
from graphtrack.memory.layout import span_nbytes
from graphtrack.observe.recorder import next_id, storage_of
from graphtrack.replay.options import parse_options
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
    """Takes the options of `capture`, and "compiler": "inductor", or "aten" for unfused ops, the default on the CPU."""
    if mode not in (None, "default", "reduce-overhead"):
        raise GraphtrackError(f'backend="graphtrack" has no mode {mode!r}. Leave `mode` out.')
    given = dict(options or {})
    compiler = given.pop("compiler", None) or ("inductor" if _uses_cuda(graph) else "aten")
    if compiler not in _COMPILERS:
        raise GraphtrackError(f'"compiler" must be "inductor" or "aten", not {compiler!r}.')
    parsed = parse_options(given, also=("compiler",))
    names = tuple(map(_plain_name, inductor.input_names(graph)))
    written = inductor.written_inputs(graph)
    if not written and inductor.only_makes_views(graph):  # such as a `loss.detach()` after a graph break
        return graph.forward
    function: Callable[..., Any] = graph
    if compiler == "inductor" and not _overlap(inputs, written):
        function = _Compiled(inductor.compile_graph(graph, inputs), graph, written)
    subject = Subject(function, _graph_name(graph), names, has_state=False, calls_python=inductor.has_custom_ops(graph))
    wrapper = Graphed(subject, parsed)
    _wrappers[next_id()] = wrapper
    inductor.on_reset(_forget)
    return wrapper.__call__


class _Compiled:
    """Inductor's code takes its inputs to be apart, and Dynamo does not check that they stay so."""

    def __init__(self, fused: Callable[..., Any], unfused: Callable[..., Any], written: list[int]) -> None:
        self._fused, self._unfused, self._written = fused, unfused, written

    def __call__(self, *args: Any) -> Any:
        return (self._unfused if _overlap(args, self._written) else self._fused)(*args)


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
