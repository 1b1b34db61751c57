"""Remedies that depend on the objects at fault: which options an optimizer has, and whose a counter is."""

import json
import os
import re
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from graphtrack.compat.optimizers import options_of
from graphtrack.observe.frames import local_variables
from graphtrack.observe.sites import is_own, is_torch
from graphtrack.replay.obstacle import may_name
from graphtrack.replay.state.slots import Kind, Slot

IN_A_TENSOR = "Hold the value in a tensor on the device, and pass that in or update it in place (`fill_`)."
STATIC_CACHE = 'Give it a fixed shape (for a cache of transformers, `cache_implementation="static"`).'
_IGNORED_LABEL = -100  # `cross_entropy`'s default
_SCALER = os.path.join("amp", "grad_scaler.py")


class OptimizerStep(NamedTuple):
    optimizer: Optimizer
    is_scaled: bool  # by a `GradScaler`


def optimizer_step(frames: Iterable[FrameType]) -> OptimizerStep | None:
    """The one that these frames are in."""
    found = None
    for frame in frames:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        is_scaler = file.endswith(_SCALER)
        if is_torch(file) and name in ("step", "wrapper") and (is_scaler or f"{os.sep}optim{os.sep}" in file):
            variables = local_variables(frame)
            if isinstance(optimizer := variables.get("optimizer" if is_scaler else "self"), Optimizer):
                is_scaled = variables["self"].is_enabled() if is_scaler else found is not None and found.is_scaled
                found = OptimizerStep(optimizer, is_scaled)
    return found


def for_optimizer(optimizer: Optimizer, *, is_scaled: bool = False, is_scheduled: bool = False) -> str:
    """Names all the options that it lacks at once, and none that it has or cannot take. Empty if it lacks none."""
    name, groups = type(optimizer).__name__, optimizer.param_groups
    device = next((parameter.device.type for group in groups for parameter in group["params"]), "cpu")
    needed = ["capturable"] * (device != "cpu" and "capturable" in optimizer.defaults)
    needed += ["fused"] * (is_scaled or not needed)
    if not options_of(optimizer, device).issuperset(needed):
        return (
            f"`{name}` has no option for that{' on the CPU' * (device == 'cpu')}. "
            "Step it outside the captured function, or use `SGD`, `Adam` or `AdamW`."
        )
    options = [f"{option}=True" for option in needed if not all(group.get(option) for group in groups)]
    for group in (group for group in groups if is_scheduled or "initial_lr" in group):
        if not (isinstance(group["lr"], Tensor) and group["lr"].device.type == device):
            options.insert(0, f'lr=torch.tensor({float(group.get("initial_lr", group["lr"])):g}, device="{device}")')
            break
    without = ", and without `foreach`" * ("fused=True" in options and any(group.get("foreach") for group in groups))
    return f"Make the `{name}` with `{', '.join(options)}`{without}." if options else ""


def _for_schedule(optimizer: Optimizer, codes: list[CodeType]) -> str:
    is_scaled = any(code.co_filename.endswith(_SCALER) and code.co_name == "_unscale_grads_" for code in codes)
    return for_optimizer(optimizer, is_scaled=is_scaled, is_scheduled=True)


def for_counter(slot: Slot, codes: list[CodeType]) -> str:
    """For a number that the call itself changes. `codes` are those that the call has run."""
    scheduler = next((each for each in slot.ancestors() if isinstance(each.value, LRScheduler)), None)
    optimizer = scheduler.value.optimizer if scheduler else _optimizer_of_rate(slot)
    if optimizer is not None:
        lead = f"Call `{scheduler.path}.step()`" if scheduler else "Set the learning rate"
        return f"{lead} outside the captured function. {_for_schedule(optimizer, codes)}".rstrip()
    name = re.findall(r"[^\W\d]\w*", slot.path)[-1]
    readers = [code for code in codes if may_name(code, name)]
    if readers and not any(is_own(code.co_filename) for code in readers):
        return "The count is a library's own. Call that outside the captured function, or leave it to `split`."
    return "Keep the count in a tensor, or outside the function."


def for_changing(slot: Slot, codes: list[CodeType], *, has_other_values: bool, has_other_shape: bool) -> str:
    """For what the program changes between calls."""
    if (optimizer := _optimizer_of_rate(slot)) is not None and (remedy := _for_schedule(optimizer, codes)):
        return remedy + " Set a rate of your own with `fill_`." * ("initial_lr" not in optimizer.param_groups[0])
    if slot.kind is Kind.VALUE and not isinstance(slot.value, str | bytes):
        return IN_A_TENSOR
    if slot.kind is Kind.ARRAY:
        return "Convert it with `torch.as_tensor` first, and compute on the tensor."
    if slot.kind is not Kind.TENSOR:
        return "Keep it the same from call to call."
    if has_other_shape:
        return STATIC_CACHE
    if has_other_values:
        return 'It is on the CPU, so a graph keeps its value. Make it with `device="cuda"`.'
    return "Keep one tensor, and update it in place with `copy_`."


def for_filling(sizes: Iterable[int], dim: int, paths: Iterable[str]) -> str:
    fill = {path: _IGNORED_LABEL if "label" in path else 0 for path in paths}
    option = json.dumps({"sizes": [*sizes], "dim": dim, "fill": fill})
    return f"Pass `buckets={option}`, where each fill must leave the result as it is."


def for_sharing(path: str) -> str:
    argument = re.match(r"args\[\d+\]|[^.\[]*", path)
    return f'Pass `shared=["{argument and argument[0]}"]`.'


def _optimizer_of_rate(slot: Slot) -> Optimizer | None:
    owners = (each.value for each in slot.ancestors()) if slot.key == "lr" else ()
    return next((owner for owner in owners if isinstance(owner, Optimizer)), None)
