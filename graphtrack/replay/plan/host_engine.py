"""The host engine's replay: one line for each CPU op, on tensors that were made at their addresses in advance."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphtrack.compat import modes, schemas
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.source import Source, commas
from graphtrack.replay.plan.replay_plan import HostOps
from graphtrack.replay.record.host_ops import HostOp
from graphtrack.replay.runtime.window import Window


def write_host_ops(step: HostOps) -> Callable[[], None]:
    source = Source("host_ops")
    tensor = functools.cache(lambda window: source.constant(window.at(step.addresses[window.storage])))
    text = functools.partial(_text, source, tensor)
    contexts = ", ".join(f"{source.constant(each)}()" for each in modes.RAW)  # `raw` itself would cost twice as much
    with modes.raw(), source.block(f"with {contexts}:"):
        for number, copy in step.literals.items():
            window = Window(number, copy.device, torch.uint8, (copy.nbytes(),), (1,), 0, False, False)
            source.body.append(f"{tensor(window)}.copy_({text(window.over(copy))})")
        source.body += [_line(op, text) for op in step.ops]
    return source.build()


def _text(source: Source, tensor: Callable[[Window], str], value: Any) -> str:
    if isinstance(value, list) and any(isinstance(item, Window | list) for item in value):
        return f"[{commas(_text(source, tensor, item) for item in value)}]"
    return tensor(value) if isinstance(value, Window) else source.constant(value)


def _line(op: HostOp, text: Callable[[Any], str]) -> str:
    arguments = commas([*map(text, op.args), *(f"{name}={text(value)}" for name, value in op.kwargs.items())])
    targets = [window for window in op.results if window is not None]
    if targets and len(op.results) == len(targets):
        if schemas.is_plain_copy(op.function) and 0 not in targets[0].strides:
            return f"{text(targets[0])}.copy_({text(op.args[0])})"
        if (variant := schemas.out_variant(op.function, op.args)) is not None:
            outs = commas(f"{name}={text(target)}" for name, target in zip(variant[1], targets, strict=True))
            return f"{text(variant[0])}({arguments}{outs})"
    call = f"{text(schemas.unwrapped(op.function))}({arguments})"
    return f"{text(_store)}({call}, {text(op.results)})" if targets else call


def _store(result: Any, targets: list[Tensor | None]) -> None:
    for target, value in zip(targets, [result] if type(result) is Tensor else tensors_in([result]), strict=True):
        if target is not None:
            if 0 in target.stride():  # broadcast: write each element once
                once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
                target, value = target[once], value[once]
            target.copy_(value)
