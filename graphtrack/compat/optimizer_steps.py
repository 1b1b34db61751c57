"""Seeing an optimizer's step begin: `torch.optim` opens a range of the profiler around each one, which is an op."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

OPEN_RANGE = torch.ops.profiler._record_function_enter_new.default
STEP_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"


class StartingStep(NamedTuple):
    optimizer: torch.optim.Optimizer
    may_set_gradients: bool  # by a closure or a hook


def step_in(range_name: str, variables_of: Callable[[FrameType], dict[str, Any]]) -> StartingStep | None:
    """The step that is opening a range on this thread, if it is one."""
    frame = sys._getframe().f_back if range_name.startswith("Optimizer.step#") else None
    while frame is not None and frame.f_code.co_qualname != STEP_WRAPPER:
        frame = frame.f_back
    if frame is None:
        return None
    variables = variables_of(frame)
    optimizer, *arguments = list(variables["args"]) + list(variables["kwargs"].values())
    return StartingStep(optimizer, any(map(callable, arguments)) or bool(optimizer._optimizer_step_pre_hooks))
