"""Compiling one of Dynamo's graphs with Inductor, and reading what Dynamo knows of it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._subclasses import FakeTensor


def is_option(name: object) -> bool:
    from torch._inductor import config

    return isinstance(name, str) and name.replace("-", "_") in config._config  # type: ignore[attr-defined]


def settings(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's, less those of its own CUDA graphs. Raises `RuntimeError` for a mode or a value that it refuses."""
    if mode in (None, "default", "reduce-overhead") and not options:
        return {}
    from torch._inductor import list_mode_options

    given = {**list_mode_options(mode or "default"), **options}
    others = {name: value for name, value in given.items() if not name.startswith("triton.cudagraph")}
    return torch._TorchCompileInductorWrapper(None, others, None).config


def joint_pass(apply: Callable[[torch.fx.Graph], None]) -> dict[str, Any]:
    """The setting that runs it on forward and backward together. The caches know it by its file's contents."""
    from torch._inductor import config

    return {} if config.joint_custom_pre_pass else {"joint_custom_pre_pass": _GraphPass(apply)}


class _GraphPass(CustomGraphPass):
    def __init__(self, apply: Callable[[torch.fx.Graph], None]) -> None:
        self._apply = apply

    def __call__(self, graph: torch.fx.Graph) -> None:
        self._apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((inspect.getfile(self._apply),))


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], given: Mapping[str, Any]) -> Callable[..., Any]:
    """Forward and backward, with none of Inductor's own CUDA graphs."""
    from torch._inductor.compile_fx import compile_fx

    # Constant folding turns `zeros_like(x).add_(x)` into `x` itself, which a later write then changes.
    patches = {**given, "triton.cudagraphs": False, "joint_graph_constant_folding": False}
    return compile_fx(graph, inputs, config_patches=patches)  # type: ignore[return-value]


def _placeholders(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def input_examples(graph: torch.fx.GraphModule) -> list[Any]:
    return [*map(example_of, _placeholders(graph))]


def symbols_of(size: object) -> set[object]:
    """None for a size that is static."""
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def size_check(graph: torch.fx.GraphModule) -> Callable[[Sequence[Any]], bool]:
    """Once it is compiled: whether inputs have sizes that its kernels are right for."""
    sizes = {at: size for at, size in enumerate(input_examples(graph)) if symbols_of(size)}
    if not sizes:
        return lambda inputs: True
    shapes = next(iter(sizes.values())).node.shape_env
    text = shapes.produce_guards_expression([*sizes.values()], guards=shapes.get_pruned_guards([*sizes.values()]))
    places = [*sizes]
    return lambda inputs: not text or shapes.evaluate_guards_expression(text, [inputs[at] for at in places])


def makes_sizes_dynamic() -> bool:
    """Whether Dynamo will, once it has seen a second one. Not with `dynamic=False`."""
    from torch._dynamo import config

    return bool(config.automatic_dynamic_shapes or not config.assume_static_by_default)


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
    examples = input_examples(graph)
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
