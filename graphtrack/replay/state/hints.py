"""What a wrapper has learned about its function's slots, from warm-ups and from captures that failed."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from graphtrack.compat import nn_modules
from graphtrack.memory.layout import is_released
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.natives import MAX_VALUE_NBYTES
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.replay.state.snapshot import Snapshot, Subject
from graphtrack.replay.state.walk import take_snapshot

__all__ = ["MAX_VALUE_NBYTES", "Hints", "contents"]

LARGE_NBYTES = 256 << 10  # from here on, an argument is worth using in place if it stays put


@dataclass(slots=True)
class Hints:
    subject: Subject
    shared: frozenset[str]
    can_split: bool = False
    names: Names = field(default_factory=Names)
    loose: set[str] = field(default_factory=set)  # paths that keep getting new tensors or objects
    pinned: set[str] = field(default_factory=set)  # paths of tensors that cannot be staged
    written: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    renewed: set[str] = field(default_factory=set)  # paths of tensors that the call has made, or that were replaced
    valued: set[str] = field(default_factory=set)  # paths of arrays and CPU tensors whose values get baked in
    scalars: dict[str, bytes] = field(default_factory=dict)  # the values of those that could be uploaded instead
    varying: set[str] = field(default_factory=set)  # the paths of those that have changed since
    differentiable: bool = False  # it leaves tensors with a history in places other than its result
    exact_strides: bool = False
    backward_groups: set[str] = field(default_factory=set)  # the process groups that its backwards have used
    workspaces: int = 0  # how many private streams need one of cuBLAS's

    def snapshot(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
        return take_snapshot(self.subject, args, kwargs, self.names, loose=self.loose)

    def note_varying(self, snapshot: Snapshot) -> None:
        for slot in snapshot.of_kind(Kind.TENSOR) if self.scalars else ():
            path, value = slot.path, slot.value
            can_read = path in self.scalars and value.is_cpu and value.nbytes <= MAX_VALUE_NBYTES
            if can_read and not is_released(value) and contents(value) != self.scalars[path]:
                del self.scalars[path]
                self.varying.add(path)
                self.valued.discard(path)

    def is_planned(self, slot: Slot) -> bool:
        """Whether the tensor or array in `slot` is to be copied to a static buffer, rather than used where it is."""
        value = slot.value
        if slot.is_fixed:
            return False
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


def contents(value: Any) -> bytes:
    """The bytes of a small array or CPU tensor."""
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value.tolist()).encode()
