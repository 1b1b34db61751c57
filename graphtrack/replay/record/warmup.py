"""What a wrapper has learned about its function, and the warm-up call that teaches most of it."""

import functools
import sys
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from graphtrack.compat import autograd, dispatcher, modes, nn_modules
from graphtrack.liveness.planner import Lifetime
from graphtrack.liveness.sizing import seed_nbytes
from graphtrack.memory.layout import is_released
from graphtrack.observe.recorder import Recorder, serial, storage_of
from graphtrack.replay import interrupts
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.journal import MAX_VALUE_NBYTES
from graphtrack.replay.record.observers import WarmupObserver, Watcher
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.runtime import resizing
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.replay.state.snapshot import Snapshot, Subject
from graphtrack.replay.state.walk import take_snapshot

LARGE_NBYTES = 256 << 10  # from here on, an argument is worth using in place if it stays put


@dataclass(slots=True)
class Lessons:
    subject: Subject
    shared: frozenset[str]
    names: Names = field(default_factory=Names)
    loose: set[str] = field(default_factory=set)  # paths that keep getting new tensors or objects
    pinned: set[str] = field(default_factory=set)  # paths of tensors that cannot be staged
    written: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    renewed: set[str] = field(default_factory=set)  # paths of tensors that the call has made, or that were replaced
    valued: set[str] = field(default_factory=set)  # paths of arrays and CPU tensors whose values get baked in
    differentiable: bool = False  # it leaves tensors with a history in places other than its result
    exact_strides: bool = False
    backward_groups: set[str] = field(default_factory=set)  # the process groups that its backwards have used
    workspaces: int = 0  # how many private streams need one of cuBLAS's

    def snapshot(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
        return take_snapshot(self.subject, args, kwargs, self.names, loose=self.loose)

    def is_planned(self, slot: Slot) -> bool:
        """Whether the tensor or array in `slot` is to be copied to a static buffer, rather than used where it is."""
        value = slot.value
        if slot.kind is Kind.ARRAY:
            can_stage = value.dtype.kind in "biufc" and slot.path not in self.valued
            return can_stage and bool(slot.argument or slot.path in self.loose or value.nbytes > MAX_VALUE_NBYTES)
        if slot.argument in self.shared or slot.path in self.pinned or is_released(value):
            return False
        if slot.path in self.loose or not slot.argument:
            return slot.path in self.loose
        is_weight = isinstance(value, torch.nn.Parameter) or nn_modules.is_static_to_dynamo(value)
        return not (is_weight or value.nbytes >= LARGE_NBYTES or self.is_cache(slot))

    def is_cache(self, slot: Slot) -> bool:
        """Whether `slot` is a tensor inside an object that was passed in, and the call writes it in place."""
        in_object = any(above.kind is Kind.OBJECT for above in slot.ancestors())
        in_object = in_object or (not self.subject.has_state and "." in slot.path)  # Dynamo has flattened it
        return bool(slot.argument) and in_object and slot.path in self.written

    def learn_from(self, observer: Watcher, device: torch.device) -> None:
        profile = observer.profile
        if observer.groups and self.subject.on_collectives is not None:
            self.subject.on_collectives(observer.groups)
        if device.type == "cuda":
            self.workspaces = max(self.workspaces, observer.workspaces.count(device), "extension" in profile.seen)
        self.names.runs_backward = self.names.runs_backward or "backward" in profile.seen
        self.exact_strides = self.exact_strides or self.names.traced or not self.subject.has_state


@dataclass(slots=True)
class Warmup:
    """What a capture has to have ready."""

    device: torch.device
    generators: list[torch.Generator]
    upload_nbytes: int
    seed_nbytes: int
    has_checks: bool
    runs_backward: bool
    differentiable: bool
    groups: frozenset[str]  # of its collectives, and those expected of its backward
    rnn_dropout: bool  # cuDNN's
    threads: set[int]  # cuDNN and its like keep their handles and plans for each thread
    obstacle: Obstacle | None = None  # known in advance, perhaps only once its outputs have been differentiated
    outputs_are_hooked: bool = False
    count: int = 1

    def suffices(self, calls: int) -> bool:
        return self.count >= calls and (self.device.type == "cpu" or threading.get_ident() in self.threads)


def warm_up(lessons: Lessons, before: Snapshot) -> tuple[Any, Warmup, WarmupObserver]:
    """A real call, observed."""
    recorder, profile = Recorder(), Profile(lessons.names)
    recorder.begin(lessons.subject.name, warmup=True)
    for slot in before.of_kind(Kind.TENSOR):
        if slot.argument:
            recorder.storage(slot.value.untyped_storage(), "input")
    observer, interruptible = WarmupObserver(recorder, profile), interrupts.Allowed()
    try:
        with modes.observable(), resizing.skipping(resizing.keeps_size), observer, profile, interruptible:
            result = lessons.subject.function(*before.args.value, **before.kwargs.value)
    finally:
        lessons.learn_from(observer, observer.device)
    outputs = [leaf for leaf in _leaves(result) if isinstance(leaf, Tensor) and storage_of(leaf) is not None]
    new = [tensor for tensor in outputs if observer.is_born(tensor.untyped_storage())]
    has_history = any(t.grad_fn is not None for t in new) or (lessons.differentiable and torch.is_grad_enabled())
    arguments = (slot.value.device for slot in before.of_kind(Kind.TENSOR) if slot.argument and slot.value.is_cuda)
    device = observer.device if observer.device.type == "cuda" else next(arguments, observer.device)
    differentiable = "backward" not in profile.seen and has_history
    warmup = Warmup(
        device=device,
        generators=observer.generators,
        upload_nbytes=observer.upload_nbytes,
        seed_nbytes=seed_nbytes(_lifetimes(recorder, str(observer.device))) if observer.device.type == "cuda" else 0,
        has_checks=observer.reads_on_host,
        runs_backward="backward" in profile.seen,
        differentiable=differentiable,
        groups=frozenset(observer.groups | lessons.backward_groups if differentiable else observer.groups),
        rnn_dropout=observer.rnn_dropout,
        threads={threading.get_ident()},
    )
    if len(observer.devices) > 1:
        warmup.obstacle = Obstacle("it uses more than one CUDA device", "Capture each device's part on its own.")
    for tensor in new if warmup.differentiable else ():
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(functools.partial(_note_backward, warmup, weakref.ref(tensor)))
    return result, warmup, observer


@dispatcher.never_compiled
def _note_backward(warmup: Warmup, output: weakref.ref[Tensor], grads: object) -> None:
    """How the program differentiates the warm-up's outputs says whether it could do the same with a replay's."""
    if torch.is_grad_enabled():
        warmup.obstacle = Obstacle("its backward is differentiated again", "Capture the whole step, backward included.")
    warmup.outputs_are_hooked |= autograd.is_hooked(output())


def _leaves(result: Any) -> list[Any]:
    try:
        leaves = pytree.tree_leaves(result)
    except RecursionError:
        return []
    inner = [list(vars(leaf).values()) for leaf in leaves if hasattr(leaf, "__dict__")]
    return [*leaves, *(item for items in inner for item in items)]


def _lifetimes(recorder: Recorder, device: str) -> list[Lifetime]:
    born = (s for s in recorder.storages if s.origin == "intermediate" and s.device == device)
    return [Lifetime(s.born, sys.maxsize if s.died is None else s.died, s.nbytes) for s in born]


def note_writes(lessons: Lessons, snapshot: Snapshot, observer: WarmupObserver) -> None:
    tensors = snapshot.of_kind(Kind.TENSOR)
    mine = (s for s in tensors if s.key != "grad" or not observer.is_born(s.value.untyped_storage()))
    lessons.written.update(slot.path for slot in mine if serial(slot.value.untyped_storage()) in observer.written)
    old = (slot for slot in tensors if not observer.is_born(slot.value.untyped_storage()))
    lessons.read.update(slot.path for slot in old if serial(slot.value.untyped_storage()) in observer.read)


def mark_outputs(recorder: Recorder) -> None:
    """What was born in a call and is still alive at its end is an output."""
    for record, _ in recorder.live():
        if record.origin == "intermediate":
            record.origin = "output"
