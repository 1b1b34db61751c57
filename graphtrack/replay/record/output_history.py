"""The autograd graph behind a capture's outputs."""

import functools
import inspect
import weakref
from typing import Any

import torch

from graphtrack.compat import autograd
from graphtrack.memory.layout import is_released
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.observe.source import Variable
from graphtrack.replay.autograd import backward
from graphtrack.replay.autograd.saving import Recycling, Saved
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.capture_observer import CaptureObserver
from graphtrack.replay.record.results import Results
from graphtrack.replay.record.stand_ins import StandIns
from graphtrack.replay.record.trace import Autograd, Job
from graphtrack.replay.runtime.pool import ReplayPool
from graphtrack.replay.state.slots import Kind


def history_of(
    results: Results, job: Job, observer: CaptureObserver, stand_ins: StandIns, pool: ReplayPool,
    all_saved: weakref.WeakSet[Saved],
) -> tuple[Autograd | None, tuple[Variable, ...]]:  # fmt: skip
    """Of new tensors that have a `grad_fn`: their autograd graph, or else those that cannot be differentiated."""
    outputs: dict[Variable, torch.Tensor] = {v: t for v, t in results.new_tensors.items() if t.grad_fn}
    warmup, leaves = job.warmup, {id(stand_in): slot for slot, stand_in in stand_ins.by_slot.items()}
    if not outputs or not warmup.differentiable:
        if outputs and not warmup.runs_backward:
            job.hints.differentiable = True
            raise Obstacle("it stores a tensor that needs a gradient", "Detach it.", retry=True)
        if not all(map(autograd.is_spent, outputs.values())):
            remedy = "Detach it, or split the function."
            raise Obstacle("it runs a backward, and leaves a tensor for another", remedy, stack=warmup.backward_at)
        return None, tuple(outputs)
    parts = backward.parts_of(
        outputs, leaves, functools.partial(_is_local_leaf, job, observer.recorder, stand_ins, results.new_leaves)
    )
    if warmup.outputs_are_hooked and any(part.interior for part in parts):
        raise Obstacle(backward.HOOKED, "Capture the part before that output and the part after it separately.")
    for tensor in (saved.tensor for saved in all_saved if saved.window is not None):
        if tensor is not None and is_released(tensor):
            name = stand_ins.name_of(tensor.untyped_storage())
            cause = f"it releases the storage of {name}, which it has saved for its backward"
            raise Obstacle(cause, "Capture the whole step, backward included.")
    _check_saved_attributes(job, stand_ins, parts, all_saved)
    # One part's backward must leave another's bytes alone, and a restored block forgets which streams use it.
    recycles = len(parts) == 1 and not observer.side_streams and Recycling.is_possible(pool)
    recycling = Recycling(pool, all_saved) if recycles else None
    return Autograd(parts, all_saved, leaves, recycling, observer.ran_compiled), ()


def _check_saved_attributes(
    job: Job, stand_ins: StandIns, parts: list[backward.Subgraph], all_saved: weakref.WeakSet[Saved]
) -> None:
    """A captured backward gets its saved tensors as plain ones, without a `main_grad` or the like."""
    functions: set[Any] = {autograd.function_of(node) for part in parts for node in part.contexts}
    codes = (getattr(inspect.unwrap(cls.backward), "__code__", None) for cls in functions)
    names = {name for code in codes if code is not None for name in code.co_names}
    storages = {saved.window.storage for saved in all_saved if saved.window is not None}
    for slot in job.snapshot.of_kind(Kind.TENSOR) if names else ():
        if (used := names & vars(slot.value).keys()) and serial(stand_ins.seen(slot).untyped_storage()) in storages:
            cause = f"a custom backward uses `{slot.path}.{min(used)}`, which a saved tensor would not have"
            raise Obstacle(cause, "Capture the whole step, backward included.", path=slot.path)


def _is_local_leaf(
    job: Job, recorder: Recorder, stand_ins: StandIns, new_leaves: dict[int, str], leaf: torch.Tensor
) -> bool:
    """Whether the call made `leaf` itself, as with `x.detach().requires_grad_()`."""
    if id(leaf) in new_leaves:  # a replay's outputs are siblings, so no gradient would reach it
        cause = f"it makes `{new_leaves[id(leaf)]}` need a gradient, and leaves a tensor computed from it"
        raise Obstacle(
            cause, "Call `requires_grad_()` outside, and pass that tensor in.", names="requires_grad requires_grad_"
        )
    storage = leaf.untyped_storage()
    if recorder.is_born(storage) or stand_ins.buffer_of(storage) is not None:
        return True
    twins = [s.value for s in job.snapshot.of_kind(Kind.TENSOR) if s.value.untyped_storage() is storage]
    return bool(twins) and not any(twin is leaf for twin in twins)
