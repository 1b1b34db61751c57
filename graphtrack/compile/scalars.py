"""A float that changes comes into Dynamo's graph as a CPU scalar tensor. No graph may hold its value."""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from graphtrack.compat.inductor import example_of

_COMMUTING = (operator.add, operator.mul, torch.add, torch.mul)
_ARITHMETIC = (*_COMMUTING, operator.sub, operator.truediv, torch.sub, torch.div)
_ON_NUMBERS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_CONSTANT = torch.ops.aten.scalar_tensor.default  # as the 1 of `1 - t` becomes


def _is_cpu_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and not value.dim()


def has_cpu_scalars(graph: GraphModule) -> bool:
    return any(_is_cpu_scalar(example_of(node)) for node in graph.graph.find_nodes(op="placeholder"))


def keep_in_tensors(graph: GraphModule) -> None:
    """For unfused ops: arithmetic takes the scalar tensor itself, and not its `.item()`."""
    items = [item for item in graph.graph.find_nodes(op="call_method", target="item") if _is_float_input(item.args[0])]
    numbers = set(items)
    for node in graph.graph.nodes:
        if _is_exact(node) and not numbers.isdisjoint(node.all_input_nodes):
            numbers.add(node)
    while staying := {
        number
        for number in numbers
        if not all(user in numbers or _takes_either(user, number) for user in number.users)
        or not (number in items or numbers.issuperset(number.all_input_nodes))
    }:
        numbers -= staying
    for item in numbers.intersection(items):
        item.replace_all_uses_with(item.args[0])
        graph.graph.erase_node(item)
    graph.recompile()


def _is_float_input(node: Node) -> bool:
    is_float = _is_cpu_scalar(example := example_of(node)) and example.dtype is torch.float64
    return is_float and node.op == "placeholder" and len(node.users) == 1


def _is_exact(node: Node) -> bool:
    """Whether it is arithmetic on floats that float64 tensors would do alike. Those would divide by zero."""
    is_on_floats = node.target in _ON_NUMBERS and isinstance(example_of(node), torch.SymFloat)
    return is_on_floats and not (node.target is operator.truediv and isinstance(node.args[1], Node))


def _takes_either(node: Node, number: Node) -> bool:
    """Whether its result is the same for a scalar tensor."""
    if node.op != "call_function" or node.target not in _ARITHMETIC or len(node.args) != 2 or node.kwargs:
        return False
    left, right = node.args[::-1] if node.args[0] is number and node.target in _COMMUTING else node.args
    other = example_of(left) if isinstance(left, Node) and right is number else None
    return isinstance(other, torch.Tensor) and other.is_floating_point() and other.dim() > 0


def upload_scalars(graph: Graph) -> None:
    """For Inductor: each CPU scalar that only feeds pointwise work on the device is copied there first."""
    devices = {node.meta["val"].device for node in graph.nodes if _is_on_device(node.meta.get("val"))}
    placeholders = graph.find_nodes(op="placeholder")
    for node in _movable(graph) if len(devices) == 1 else ():
        value, (device,), moved = node.meta["val"], devices, node
        if node.op == "placeholder":
            users = [user for user in node.users if user.op != "output"]
            with graph.inserting_after(placeholders[-1]):
                moved = graph.call_function(torch.ops.prims.device_put.default, (node, device, True))
            for user in users:
                user.replace_input_with(node, moved)
        elif node.target is _CONSTANT:
            node.update_kwarg("device", device)
        with value.fake_mode:
            moved.meta["val"] = torch.empty((), dtype=value.dtype, device=device)


def _is_on_device(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def _is_pointwise(node: Node) -> bool:
    is_cast = node.target is torch.ops.prims.convert_element_type.default
    return is_cast or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _movable(graph: Graph) -> list[Node]:
    """The scalar inputs and what is computed from them and constants, less any that meets a tensor that stays."""
    scalars = [node for node in graph.nodes if node.users and _is_cpu_scalar(node.meta.get("val"))]
    moving = {node for node in scalars if node.op == "placeholder" or node.target is _CONSTANT or _is_pointwise(node)}

    def can_take(user: Node, node: Node) -> bool:
        if user.op == "output":
            return node.op == "placeholder"
        return user in moving or (_is_pointwise(user) and _is_on_device(user.meta.get("val")))

    while staying := {
        node
        for node in moving
        if not (moving.issuperset(node.all_input_nodes) and all(can_take(user, node) for user in node.users))
    }:
        moving -= staying
    return [node for node in scalars if node in moving]
