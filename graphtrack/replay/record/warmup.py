"""The warm-up: a real call, observed to learn what a capture has to have ready."""

import contextlib
import functools
import threading
import weakref
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from graphtrack.compat import autograd, dispatcher, modes
from graphtrack.liveness import dataflow, sizing
from graphtrack.observe.recorder import Recorder, serial, storage_of
from graphtrack.replay import interrupts
from graphtrack.replay.obstacle import Obstacle, Stack
from graphtrack.replay.record.observers import WarmupObserver
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.record.redraws import Draw
from graphtrack.replay.record.row_sample import Listing
from graphtrack.replay.record.same_work import Work, work_of
from graphtrack.replay.record.survey import Survey
from graphtrack.replay.record.transcript import Transcript
from graphtrack.replay.runtime import resizing
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.slots import Kind
from graphtrack.replay.state.snapshot import Snapshot

_SEVERAL_DEVICES = "it uses more than one CUDA device", "Capture each device's part on its own."


@dataclass(slots=True)
class Warmup:
    """What a capture has to have ready."""

    device: torch.device
    generators: list[torch.Generator]
    drawn_from: dict[int, Any]  # generators on any device, kept alive so that no new one has the same address
    draws: list[Draw] | None  # if it checkpoints, and they are understood
    upload_nbytes: int
    seed_nbytes: int
    has_checks: bool
    runs_backward: bool
    differentiable: bool
    groups: frozenset[str]  # of its collectives, and those expected of its backward
    rnn_dropout: bool  # cuDNN's
    threads: set[int]  # cuDNN and its like keep their handles and plans for each thread
    work: Work
    transcript: Transcript | None  # for `verify`
    # For splitting.
    op_count: int  # of those that touch bytes
    obstacles: list[Obstacle]  # that it passed, and a capture would stop at unless they come only once
    first_calls: dict[CodeType, Stack]  # how each function was first reached
    certain: set[Stack]  # where those are that no capture could get past
    backward_at: Stack  # of its last backward
    given_shapes: dict[str, torch.Size]  # of the tensors in its arguments, by path
    made_shapes: set[torch.Size]  # of the new tensors in its result, and in its arguments

    doubt: Obstacle | None  # one that a capture would notice too late, so the next warm-up says if it recurs

    obstacle: Obstacle | None = None  # known in advance, perhaps only once its outputs have been differentiated
    outputs_are_hooked: bool = False
    listing: Listing | None = None  # until it is surveyed
    survey: Survey | None = None  # of a call that could have been padded
    is_padded: bool = False
    count: int = 1

    def suffices(self, calls: int) -> bool:
        if self.doubt is not None and self.obstacle is None:
            return False
        return self.count >= calls and (self.device.type == "cpu" or threading.get_ident() in self.threads)

    def note_made(self, after: Snapshot, recorder: Recorder) -> None:
        given = (slot.value for slot in after.of_kind(Kind.TENSOR) if slot.argument)
        self.made_shapes |= {tensor.shape for tensor in given if recorder.is_born(tensor.untyped_storage())}

    def add(self, earlier: "Warmup") -> None:
        self.count += earlier.count
        self.threads |= earlier.threads
        if earlier.doubt is not None:
            self.obstacle = self.obstacle or self.doubt

    @dispatcher.never_compiled
    def note_backward(self, output: weakref.ref[Tensor], grads: object) -> None:
        """How the program differentiates the warm-up's outputs says whether it could do the same with a replay's."""
        if torch.is_grad_enabled():
            remedy = "Capture the whole step, backward included."
            self.obstacle = Obstacle("its backward is differentiated again", remedy)
        self.outputs_are_hooked |= autograd.is_hooked(output())


def warm_up(
    hints: Hints, before: Snapshot, transcript: Transcript | None = None, *, lists_ops: bool = False
) -> tuple[Any, Warmup, Recorder]:
    recorder, profile = Recorder(), Profile(hints, before.slots)
    recorder.begin(hints.subject.name, before.inputs(), warmup=True)
    for slot in before.of_kind(Kind.TENSOR):
        if slot.argument:
            recorder.storage(slot.value.untyped_storage(), "input")
    observer = transcript.observer(recorder, profile) if transcript else WarmupObserver(recorder, profile)
    if lists_ops:
        observer.list_ops()
    conditions = transcript.conditions(is_traced=hints.names.traced) if transcript else contextlib.nullcontext()
    interruptible = interrupts.Allowed()
    given_shapes = {slot.path: slot.value.shape for slot in before.of_kind(Kind.TENSOR) if slot.argument}
    try:
        with conditions, modes.observable(), resizing.skipping(resizing.keeps_size), observer, profile, interruptible:
            result = hints.subject.call(before.args.value, before.kwargs.value)
    finally:
        observer.teach(hints, observer.device)
    new = _new_tensors(result, recorder)
    has_history = any(t.grad_fn is not None for t in new) or (hints.differentiable and torch.is_grad_enabled())
    arguments = (slot.value.device for slot in before.of_kind(Kind.TENSOR) if slot.argument and slot.value.is_cuda)
    device = observer.device if observer.device.type == "cuda" else next(arguments, observer.device)
    differentiable = "backward" not in profile.seen and has_history
    observer.judge_streams({serial(tensor.untyped_storage()) for tensor in new})
    obstacles = profile.obstacles | (observer.cpu_reads if device.type == "cpu" else {})
    if inner := next((s for s in before.of_kind(Kind.TENSOR) if s.value.grad_fn is not None), None):
        for stack in profile.backwards:
            cause = f"its backward would go on through the history of `{inner.path}`"
            obstacles[stack] = Obstacle(cause, "Detach that tensor, or compute it inside the function.", stack=stack)
    warmup = Warmup(
        device=device,
        generators=observer.generators,
        drawn_from=observer.drawn_from,
        draws=observer.draw_log.draws() if "checkpoints" in profile.seen else None,
        upload_nbytes=observer.upload_nbytes,
        seed_nbytes=sizing.pool_nbytes(recorder.recording, str(device)) if device.type == "cuda" else 0,
        has_checks=observer.reads_on_host,
        runs_backward="backward" in profile.seen,
        differentiable=differentiable,
        groups=frozenset(observer.groups | hints.backward_groups if differentiable else observer.groups),
        rnn_dropout=observer.rnn_dropout,
        threads={threading.get_ident()},
        work=work_of(recorder.recording, observer.inner_steps),
        transcript=transcript,
        op_count=sum(bool(op.writes) for op in recorder.recording.ops),
        obstacles=list(obstacles.values()),
        first_calls=profile.first_calls,
        certain=observer.certain,
        backward_at=max(profile.backwards, key=lambda stack: [offset for _, offset in stack], default=()),
        given_shapes=given_shapes,
        listing=observer.listing,
        made_shapes={tensor.shape for tensor in new},
        doubt=next(iter(profile.doubts), None),
        obstacle=Obstacle(*_SEVERAL_DEVICES) if len(observer.devices) > 1 else None,
    )
    for tensor in new if warmup.differentiable else ():
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(functools.partial(warmup.note_backward, weakref.ref(tensor)))
    return result, warmup, recorder


def _new_tensors(value: Any, recorder: Recorder) -> list[Tensor]:
    tensors = (leaf for leaf in _leaves(value) if isinstance(leaf, Tensor) and storage_of(leaf) is not None)
    return [tensor for tensor in tensors if recorder.is_born(tensor.untyped_storage())]


def _leaves(result: Any) -> list[Any]:
    try:
        leaves = pytree.tree_leaves(result)
    except RecursionError:
        return []
    inner = [list(vars(leaf).values()) for leaf in leaves if hasattr(leaf, "__dict__")]
    return [*leaves, *(item for items in inner for item in items)]


def note_uses(hints: Hints, recorder: Recorder, *snapshots: Snapshot) -> None:
    """Which slots' tensors a warm-up has read, and which it has written in place."""
    read, written = dataflow.read(recorder.recording), dataflow.written(recorder.recording)
    for slot in (slot for snapshot in snapshots for slot in snapshot.of_kind(Kind.TENSOR)):
        is_born = recorder.is_born(storage := slot.value.untyped_storage())
        if serial(storage) in written and not (is_born and slot.key == "grad"):
            hints.written.add(slot.path)
        if serial(storage) in read and not is_born:
            hints.read.add(slot.path)
