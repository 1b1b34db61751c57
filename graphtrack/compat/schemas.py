"""What ATen's operators are, and the cheapest ways to call them again."""

import functools
from collections.abc import Callable
from typing import Any

import torch

aten: Any = torch.ops.aten
_BINDINGS: Any = torch._C._VariableFunctions  # not `torch`, whose functions a library may have replaced

# Beside the pointwise ones: their `out=` form runs the same kernel as their plain form.
_SAME_KERNEL = {"mm", "addmm", "bmm", "baddbmm", "cat", "_softmax", "_log_softmax", "gelu", "index_select", "amax"}
_SAME_KERNEL |= {"native_batch_norm", "max_pool2d_with_indices"}
# Their bindings in `torch` take the schema's arguments, and parse them in half the time.
_ARITHMETIC = {"add", "sub", "mul", "div"}
_BOUND = _ARITHMETIC | {"mm", "addmm", "bmm", "cat", "neg", "tanh", "sigmoid", "exp", "rsqrt", "sin", "cos"}
_FUNCTIONS = {f"{name}.{'Tensor' if name in _ARITHMETIC else 'default'}" for name in _BOUND}
_METHODS = {"view.default", "t.default", "transpose.int", "permute.default", "unsqueeze.default", "expand.default"}


def _tags(function: Any) -> Any:
    return function.tags if isinstance(function, torch._ops.OpOverload) else ()


def is_aten(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload) and function.namespace == "aten"


@functools.lru_cache(maxsize=4096)
def named(name: str) -> Any:
    """The operator that prints as `aten.add.Tensor`, say. None unless it is ATen's."""
    namespace, *parts = name.split(".")
    return functools.reduce(getattr, parts, aten) if namespace == "aten" else None


def bind(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an ATen operator by their names, with its defaults. Empty for any other."""
    arguments = op._schema.arguments if (op := named(name)) is not None else ()
    return {
        a.name: args[at] if at < len(args) else kwargs.get(a.name, a.default_value) for at, a in enumerate(arguments)
    }


def draws(name: str, given: dict[str, Any]) -> bool:
    """Whether a call uses up random numbers. Attention and RNN ops are tagged so even with no dropout."""
    op = named(name)
    return (
        op is not None and is_random(op) and bool(given.get("dropout_p", given.get("dropout", "attention" not in name)))
    )


@functools.cache
def with_generator(op: Any) -> Any:
    """The overload of a random ATen operator that takes the same arguments and `generator=`, or None."""

    def others(each: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in each._schema.arguments if a.name != "generator"]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    takers = (each for each in overloads if any(a.name == "generator" and a.kwarg_only for a in each._schema.arguments))
    return next((each for each in takers if others(each) == others(op)), None)


def is_random(function: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in _tags(function)


def is_pointwise(function: Any) -> bool:
    return torch.Tag.pointwise in _tags(function)


def has_dynamic_shape(function: Any) -> bool:
    return torch.Tag.dynamic_output_shape in _tags(function)


def reads_to_host(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload) and _reads_to_host(function)


@functools.lru_cache(maxsize=4096)
def _reads_to_host(op: Any) -> bool:
    return torch.Tag.data_dependent_output in op.tags or op in (aten.is_nonzero.default, aten.item.default)


def changes_metadata(function: Any) -> bool:
    return torch.Tag.inplace_view in _tags(function) or (is_aten(function) and function._opname in ("resize_", "set_"))


def is_plain_copy(function: Any) -> bool:
    return function in (aten.clone.default, aten._to_copy.default)


def unwrapped(function: Any) -> Callable[..., Any]:
    return function._op if isinstance(function, torch._ops.OpOverload) else function  # type: ignore[no-any-return]


def cheapest(op: Any) -> Callable[..., Any]:
    """What makes the same call of the dispatcher as an ATen operator, with the least parsing of arguments."""
    name = str(op).removeprefix("aten.")
    bindings = _BINDINGS if name in _FUNCTIONS else torch._C.TensorBase if name in _METHODS else None
    return op._op if bindings is None else getattr(bindings, op._opname)  # type: ignore[no-any-return]


def _inputs(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


def out_variant(function: Any, args: list[Any]) -> tuple[Callable[..., Any], list[str]] | None:
    """The form of an operator that is given its results, with their keywords, where that gives the same bits."""
    if function is aten.native_batch_norm.default and args[5]:
        return None  # in training, its `out=` form on the CPU never computes the batch's statistics
    return _out_variant(function) if is_aten(function) else None


@functools.cache
def _out_variant(op: Any) -> tuple[Callable[..., Any], list[str]] | None:
    if op is aten.relu.default:  # its own `out=` form is a generated copy
        return functools.partial(torch.clamp_min, min=0), ["out"]
    if torch.Tag.pointwise not in op.tags and op._opname not in _SAME_KERNEL:
        return None
    for other in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        outs = [argument.name for argument in other._schema.arguments if argument.is_out]
        is_known = outs == ["out"] or (outs and op._opname in _SAME_KERNEL)
        if is_known and torch.Tag.generated not in other.tags and _inputs(other) == _inputs(op):
            return getattr(_BINDINGS, op._opname) if op._opname in _BOUND else other._op, outs
    return None
