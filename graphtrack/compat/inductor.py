"""Compiling one of Dynamo's graphs with Inductor, and reading what Dynamo knows of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Forward and backward, with none of Inductor's own CUDA graphs."""
    from torch._inductor.compile_fx import compile_fx

    # Constant folding turns `zeros_like(x).add_(x)` into `x` itself, which a later write then changes.
    patches = {"triton.cudagraphs": False, "joint_graph_constant_folding": False}
    return compile_fx(graph, inputs, config_patches=patches)  # type: ignore[return-value]


def _placeholders(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def input_names(graph: torch.fx.GraphModule) -> list[str]:
    """Each input as the user would write it: `x`, `self.layer.weight`."""
    names = []
    for node in _placeholders(graph):
        source = getattr(node.meta.get("grapharg"), "source", None)
        name = getattr(source, "name", node.name)
        names.append(name() if callable(name) else name)
    return names


def written_inputs(graph: torch.fx.GraphModule) -> list[int]:
    """The positions of the inputs that tracing saw written."""
    examples = [node.meta.get("example_value") for node in _placeholders(graph)]
    return [
        at
        for at, example in enumerate(examples)
        if isinstance(example, torch.Tensor) and (example.is_inference() or example._version > 0)
    ]


def only_makes_views(graph: torch.fx.GraphModule) -> bool:
    """Whether each node gives a view of an input, so that there is no kernel to launch."""

    def storage(node: torch.fx.Node) -> int | None:
        example = node.meta.get("example_value")
        is_plain = isinstance(example, FakeTensor) and example.layout is torch.strided
        return example.untyped_storage()._cdata if is_plain else None  # type: ignore[union-attr]

    given = {*map(storage, _placeholders(graph))} - {None}
    return all(storage(node) in given for node in graph.graph.nodes if node.op not in ("placeholder", "output"))


def has_custom_ops(graph: torch.fx.GraphModule) -> bool:
    """Whether it calls an operator that is not torch's own. Dynamo does not look inside those."""
    graphs = (module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule))
    targets = (node.target for each in graphs for node in each.nodes)
    operators = (t for t in targets if isinstance(t, torch._ops.OpOverload | torch._ops.OpOverloadPacket))
    return any(str(operator).partition(".")[0] not in ("aten", "prims", "_c10d_functional") for operator in operators)


def on_reset(callback: Callable[[], None]) -> None:
    """Have the next `torch.compiler.reset()` call `callback`, even for a function compiled before the last one."""
    from torch._dynamo import eval_frame

    eval_frame.cached_backends[id(callback)] = _Resetter(callback)  # type: ignore[assignment]


class _Resetter:
    def __init__(self, callback: Callable[[], None]) -> None:
        self.reset = callback
