"""The obstacles that show only once a capture has seen the whole call."""

from typing import Any

import torch

from graphtrack.compat import autograd
from graphtrack.memory import deferred
from graphtrack.observe.recorder import Recorder
from graphtrack.replay.guards.fingerprint import content_of
from graphtrack.replay.obstacle import MOVE_OUT, Obstacle
from graphtrack.replay.record import unseen_kernels
from graphtrack.replay.record.capture_observer import CaptureObserver
from graphtrack.replay.record.journal import Assignment
from graphtrack.replay.record.same_work import Askers, work_of
from graphtrack.replay.record.stand_ins import StandIns
from graphtrack.replay.record.trace import Job
from graphtrack.replay.state.slots import Kind, Slot

_SAVING = "get_rng_state get_state"
_HOOKING = "register_prehook retain_grad register_hook"


def check_call(job: Job, observer: CaptureObserver, stand_ins: StandIns, askers: Askers, *, stores: bool) -> None:
    seen = observer.profile.seen
    if "rewinds" in seen and observer.draws:
        raise Obstacle("it saves or restores a random generator's state", MOVE_OUT, names=_SAVING)
    can_redraw = observer.redraws.is_complete and not (job.warmup.differentiable or observer.rnn_dropout)
    if not can_redraw and (observer.redraws.has_repeats or ("checkpoints" in seen and observer.draws)):
        remedy = "Capture the whole step, backward included, or checkpoint around the wrapper."
        retry = observer.redraws.has_repeats and not observer.redraws.is_complete  # it drew otherwise than its warm-up
        raise Obstacle("it checkpoints random ops, which a replay could not repeat", remedy, names=_SAVING, retry=retry)
    if made := [new for key, new in observer.drawn_from.items() if key not in job.warmup.drawn_from]:
        raise made[0][1]
    if "hooks" in seen and job.warmup.differentiable:
        remedy = "Register hooks on parameters, or on what the function returns."
        raise Obstacle("it registers a backward hook", remedy, names=_HOOKING)
    if "grad" in seen:
        _check_grad_inputs(job, stand_ins.by_slot, observer.profile.grad_inputs)
    observer.cover.judge(stores=stores, takes_pointers="pointers" in seen)
    if observer.ran_mixed_graph:
        raise Obstacle("a compiled callee has both CUDA and C++ kernels", "Keep its tensors on one device.")
    # `kept[:] = given` calls no method of `given`, and leaves no trace where the two are equal.
    kept = (slot.value for slot in job.snapshot.of_kind(Kind.ARRAY) if slot not in stand_ins.by_slot)
    if "numpy" in seen or (job.hints.names.stores_items and any(array.flags.writeable for array in kept)):
        stand_ins.refuse_numpy()
    askers.check(job.warmup.work, work_of(observer.recorder.recording), ran_compiled=observer.ran_compiled)
    if (unseen := observer.unseen) is not None:
        observer.opaque |= bool(unseen.between_ops)
        if unseen.may_use([range(b.address, b.address + b.nbytes) for b in stand_ins.buffers]):
            seen.add("pointers")
        buffers = [buffer for buffer in stand_ins.buffers if buffer.lead.slot not in job.padded]
        unseen_kernels.check_stored_addresses(unseen, buffers, job.hints, job.snapshot)


def check_new_data(job: Job, recorder: Recorder, stand_ins: StandIns, assignments: list[Assignment]) -> None:
    """`tensor.data = new` is a store like any other, if `new` is the call's own and the next call can copy it in."""
    staged = {member.slot for buffer in stand_ins.buffers for member in buffer.members}
    for made in (made for made in assignments if made.replaces_data):
        is_alike = content_of(made.new) == content_of(made.old) and recorder.is_born(made.new.untyped_storage())
        # A backward that comes later would read the new data through the tensors that were saved.
        if not is_alike or made.container not in staged or job.warmup.differentiable:
            path = f"{made.container.path}.data"
            raise Obstacle(f"it assigns `{path}`", "Write in place with `copy_`, under `no_grad`.", path=path)


def check_launches(job: Job, observer: CaptureObserver) -> None:
    """A launch on a stream that is not capturing runs at once, and leaves nothing in the graph."""
    hints = job.hints
    if (unseen := observer.unseen) is None:
        return
    can_launch = unseen_kernels.can_launch(hints, job.snapshot)
    site = unseen.unused_pointer(observer.host.literals.values(), observer.recorder.recording) if can_launch else None
    if site is None and (can_launch or not observer.sees_all):
        site = unseen.unfilled_tensor(observer.recorder.recording)
    if site is not None:
        with deferred.beside_captures():
            torch.cuda.synchronize(observer.device)  # it may yet write to the pool, from a stream unknown
        obstacle = unseen_kernels.missed_launch(site)
        if hints.subject.is_part:  # whose refusals are not reported
            obstacle.warn(obstacle.describe(f"`{hints.subject.name}` runs eagerly"))
        raise obstacle


def _check_grad_inputs(job: Job, stand_ins: dict[Slot, Any], ids: set[int] | None) -> None:
    """`autograd.grad` runs the hooks of its inputs, and a stand-in has none."""
    pinned = job.hints.pinned
    inputs = (s for s in stand_ins if s.kind is Kind.TENSOR and (ids is None or id(stand_ins[s]) in ids))
    if hooked := [slot for slot in inputs if autograd.is_hooked(slot.value)]:
        can_pin = not job.warmup.differentiable and all(s.value.is_leaf for s in hooked)
        retry = can_pin and not pinned.issuperset(paths := [slot.path for slot in hooked])
        pinned.update(paths if retry else ())
        cause = f"it takes a gradient with respect to `{hooked[0].path}`, which has a hook"
        raise Obstacle(cause, "Apply the hook to that gradient yourself.", retry=retry)
