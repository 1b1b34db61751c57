"""What is settled before a capture begins: that it can succeed, and which inputs get stand-ins."""

import torch

from graphtrack.compat import cudnn
from graphtrack.compat.accumulators import has_gradient_hooks
from graphtrack.replay.obstacle import DRAW_OUTSIDE, Obstacle
from graphtrack.replay.record.stand_ins import Buffer, lay_out
from graphtrack.replay.record.trace import Job
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES, Hints
from graphtrack.replay.state.slots import Kind
from graphtrack.replay.state.snapshot import Snapshot


def prepare(job: Job) -> None:
    """Raises `Obstacle` if the capture is certain to fail."""
    if job.warmup.obstacle is not None:
        raise job.warmup.obstacle.bare()
    _check_device(job.warmup)
    _check_names(job.hints, job.snapshot)
    _keep_hooked_leaves(job)


def _check_device(warmup: Warmup) -> None:
    device = warmup.device
    if device.type == "cuda" and (allocator := torch.cuda.get_allocator_backend()) != "native":
        cause = f"torch's CUDA allocator is `{allocator}`, which does not show what is in a graph's pool"
        remedy = "Use the native one: take `backend:` out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF."
        raise Obstacle(cause, remedy if allocator == "cudaMallocAsync" else "Use the native one.", is_general=True)
    if warmup.rnn_dropout and cudnn.dropout_state(device) is None:
        cause = "the generator was seeded since its last call, and cuDNN seeds an RNN's dropout on the host"
        raise Obstacle(cause, "Seed it once, before the first call.", retry=True, is_general=True)


def _check_names(hints: Hints, snapshot: Snapshot) -> None:
    """Some facts about a tensor are read with no op and no call, and are not the same for a stand-in."""
    own, tensors = hints.names.own, snapshot.of_kind(Kind.TENSOR)
    if "_version" in own:
        raise Obstacle(
            "it reads a tensor's `_version`", "Rebuild what depends on it outside the function.", path="_version"
        )
    if "default_rng" in own:
        raise Obstacle("it makes a numpy random generator", DRAW_OUTSIDE, path="default_rng")
    if own & {"is_leaf", "grad_fn"} and (inner := next((s for s in tensors if not s.value.is_leaf), None)):
        raise Obstacle(f"it may ask whether `{inner.path}` is a leaf", "Ask that outside the function.")
    keys = {id(key) for slot in snapshot.of_kind(Kind.DICT) if slot.keys is None for key in slot.value}
    hints.pinned.update(slot.path for slot in tensors if id(slot.value) in keys)


def _keep_hooked_leaves(job: Job) -> None:
    """A stand-in has none of its leaf's hooks, so a backward inside the call has to meet the leaf itself."""
    if job.hints.names.runs_backward:
        job.hints.pinned.update(s.path for s in job.snapshot.of_kind(Kind.TENSOR) if has_gradient_hooks(s.value))


def buffers_for(job: Job) -> list[Buffer]:
    """Choose the planned inputs."""
    hints, snapshot, device, padded = job.hints, job.snapshot, job.warmup.device, job.padded
    planned = [s for s in snapshot.of_kind(Kind.TENSOR, Kind.ARRAY) if s in padded or hints.is_planned(s)]
    # A gradient that the call only drops or replaces needs no buffer. If the capture does use it, that is by pointer.
    planned = [slot for slot in planned if slot.key != "grad" or slot.path in hints.written or slot.path in hints.read]
    planned = [slot for slot in planned if slot.kind is Kind.ARRAY or slot.value.is_cpu or slot.value.device == device]
    for slot in snapshot.of_kind(Kind.ARRAY):
        if slot not in planned and (slot.value.nbytes > MAX_VALUE_NBYTES or slot.value.dtype.hasobject):
            raise Obstacle(f"numpy computes with `{slot.path}`, too large to compare on each call", "Make it a tensor.")
    return lay_out(planned, hints.written, exact=hints.exact_strides)
