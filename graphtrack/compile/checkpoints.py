"""Dynamo's checkpointed regions, in a graph that runs unfused."""

from torch.fx import GraphModule

_REGIONS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def call_directly(graph: GraphModule) -> None:
    """Those operators are marks for a compiler. Run as they are, they recompute with new random numbers."""
    for module in [module for module in graph.modules() if isinstance(module, GraphModule)]:
        regions = [node for node in module.graph.nodes if getattr(node.target, "__name__", None) in _REGIONS]
        for node in regions:
            body, *args = node.args
            with module.graph.inserting_after(node):
                node.replace_all_uses_with(module.graph.call_module(body.target, tuple(args)), propagate_meta=True)
            module.graph.erase_node(node)
        if regions:
            module.recompile()
