"""Which ops no graph can hold, judged by their arguments before they run."""

import functools
import itertools
import os
import sys
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch

from graphtrack.compat import dispatcher, distributed, modes, schemas
from graphtrack.observe import frames
from graphtrack.observe.observer import Call
from graphtrack.observe.sites import is_library, site_of
from graphtrack.replay import advice
from graphtrack.replay.obstacle import MOVE_OUT, ON_DEVICE, Obstacle, stack_in

INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
# On CUDA these copy a status or a bound back to the host, though nothing in their schema says so.
_WAITS = {"_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_matrix_exp", "_linalg_check_errors"}
_READ_THEIR_VALUE = {"masked_fill_.Tensor", "masked_fill.Tensor", "index_fill_.int_Tensor", "index_fill.int_Tensor"}
_SOMETIMES_WAIT = {"linspace", "logspace", "searchsorted", "bucketize", "histc", *INDEXING}
_MASKS = (torch.bool, torch.uint8)

_FIXED_SHAPE = "Use a mask of fixed shape (`torch.where`, `masked_fill`), or move this out of the captured function."
RAISED = "its capture raised"
_SCALER_WAITS = "the `GradScaler` asks on the host whether to skip the optimizer's step"


def base_name(call: Call) -> str:
    return call.name.split(".")[1] if call.name.startswith("aten.") else call.name


@functools.lru_cache(maxsize=4096)
def has_rule(op: Any) -> bool:
    """Whether anything here may refuse an ATen operator, or take note of it."""
    overload = str(op).removeprefix("aten.")
    name = overload.partition(".")[0]
    waits = name in _WAITS | _SOMETIMES_WAIT or name.startswith("_to_sparse") or overload in _READ_THEIR_VALUE
    return waits or schemas.has_dynamic_shape(op) or schemas.is_random(op) or schemas.reads_to_host(op)


def check_shape(call: Call) -> None:
    """Refuse an op whose result's shape depends on values."""
    name = base_name(call)
    if not schemas.has_dynamic_shape(call.function) or call.kwargs.get("output_size") is not None:
        return
    if name in INDEXING and not _masks(call):
        return
    if name == "one_hot" and len(call.args) > 1 and call.args[1] > 0:
        return
    what = "indexing with a mask" if name in INDEXING else f"`{name}`"
    raise Obstacle(f"{what} gives a shape that depends on the data", _FIXED_SHAPE)


def group_of(call: Call) -> Any | None:
    return distributed.group_of(call.function, call.args, call.kwargs) if call.is_collective else None


def check_cuda(call: Call, device: torch.device) -> None:
    """Refuse an op whose CUDA kernel would make the host wait."""
    if schemas.is_aten(call.function) and not has_rule(call.function):
        return
    name, args = base_name(call), call.args
    if (group := group_of(call)) is not None and "nccl" not in (backend := distributed.backend_of(group, device)):
        raise Obstacle(f"`{name}` runs on {backend}, whose work no graph can hold", "Use NCCL, or call it outside.")
    if name in INDEXING and (masks := _masks(call)):
        indices = [index for index in args[1] if index is not None]
        fills = len(args) > 2 and args[2].is_cpu and args[2].numel() == 1 and not any(args[3:4])
        if not (fills and len(indices) == 1 and masks[0].is_cuda):  # that one case becomes `masked_fill_`
            raise Obstacle("assigning through a mask counts its entries on the host", _FIXED_SHAPE)
    elif (
        name in _WAITS
        or (call.kind == "aten" and dispatcher.schema(call.function) is None)  # `cond` and its like
        or (name in ("linspace", "logspace") and any(isinstance(a, torch.Tensor) and a.is_cuda for a in args))
        or (name in ("searchsorted", "bucketize") and ("Scalar" in call.name or call.kwargs.get("sorter") is not None))
        or name.startswith("_to_sparse")
        or (name == "histc" and not any(args[2:]))
        or (call.name.removeprefix("aten.") in _READ_THEIR_VALUE and args[-1].is_cuda)
    ):
        raise Obstacle(f"`{name}` waits for the device", MOVE_OUT)


def check_copy_to_host(call: Call) -> None:
    """Of an op on a CUDA device."""
    target = call.kwargs.get("device")
    if any(tensor.is_cpu for tensor in call.writes) or (target is not None and target.type == "cpu"):
        raise host_read()


def _masks(call: Call) -> list[torch.Tensor]:
    return [index for index in call.args[1] if index is not None and index.dtype in _MASKS]


def has_mask(call: Call) -> bool:
    return bool(_masks(call))


def in_optimizer(frame: FrameType | None) -> bool:
    while frame is not None and is_library(frame.f_code.co_filename):
        file = frame.f_code.co_filename
        if f"{os.sep}optim{os.sep}" in file and not file.endswith(("swa_utils.py", "lr_scheduler.py")):
            return True
        frame = frame.f_back
    return False


def in_checkpoint(frame: FrameType | None) -> bool:
    """Whether it is activation checkpointing's own code, and not that of the function which that calls."""
    while frame is not None and is_library(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False


def host_read() -> Obstacle:
    in_libraries = itertools.takewhile(
        lambda frame: is_library(frame.f_code.co_filename), frames.stack(sys._getframe())
    )
    if (step := advice.optimizer_step(in_libraries)) is not None:
        cause = "the optimizer reads its step count or learning rate on the host"
        return Obstacle(_SCALER_WAITS if step.is_scaled else cause, _for_optimizer(step))
    return Obstacle("it reads a tensor's value on the host (`.item()`, `if tensor:`, `.cpu()`)", ON_DEVICE)


def _for_optimizer(step: advice.OptimizerStep) -> str:
    return advice.for_optimizer(step.optimizer, is_scaled=step.is_scaled) or "Step it outside the captured function."


def failed(error: Exception) -> Obstacle:
    """The obstacle for an exception that came out of a capture."""
    traceback, site, stack = error.__traceback__, None, stack_in(error.__traceback__)
    while traceback is not None:
        if not is_library(traceback.tb_frame.f_code.co_filename):
            site = site_of(traceback.tb_frame)
        traceback = traceback.tb_next
    text = " ".join(str(error).split())
    if "capturable" in text and (step := advice.optimizer_step(frame for frame, _ in walk_tb(error.__traceback__))):
        return Obstacle("the optimizer is not capturable", _for_optimizer(step), site=site, stack=stack)
    if "construct a new CUDAGeneratorImpl" in text:
        return Obstacle("it makes a `torch.Generator`", "Make it outside the function.", site=site, stack=stack)
    if "leaf Variable that requires grad" in text:  # a stand-in is a leaf, though the real input need not be
        return Obstacle("it writes an argument in place with gradients on", "Clone it first.", site=site, stack=stack)
    out_of_memory = isinstance(error, torch.OutOfMemoryError)
    cause = f"{RAISED} {type(error).__name__}: {text[:300].rstrip('.')}"
    remedy = "Free some device memory." if out_of_memory else "Move that out of the function."
    return Obstacle(cause, remedy, site=site, stack=stack, retry=True, out_of_memory=out_of_memory)


def dispatching_frame() -> FrameType | None:
    """The frame that called the op under way."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    frame = frame and frame.f_back
    while frame is not None and frame.f_code is modes.SETS_DEVICE:
        frame = frame.f_back
    return frame


def is_inside_op() -> bool:
    return dispatching_frame() is not None


def called_by_user() -> bool:
    frame = dispatching_frame()
    return frame is not None and (
        not is_library(frame.f_code.co_filename) or "<eval_with_key" in frame.f_code.co_filename
    )
