"""Static buffers for a graph's planned inputs, and the stand-ins through which the capture sees them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtrack.compat.autograd import leaf_like, set_lazy_bits
from graphtrack.memory import from_blob
from graphtrack.memory.devices import CPU
from graphtrack.memory.layout import extent, span_nbytes
from graphtrack.observe.recorder import serial
from graphtrack.replay.record.arrays import WatchedArray
from graphtrack.replay.runtime.arena import aligned, byte_buffer
from graphtrack.replay.runtime.pool import Pool
from graphtrack.replay.state.slots import Kind, Slot

_KEEP_GAPS_NBYTES = 64 << 10


@dataclass(eq=False, slots=True)
class Member:
    """A planned input, at `offset_nbytes` in its buffer. It holds no tensor but through `slot`."""

    slot: Slot
    offset_nbytes: int
    strides: tuple[int, ...]  # of the stand-in, in elements


@dataclass(eq=False, slots=True)
class Buffer:
    """One input; or several that overlap, which are copied as one range of bytes so that they still do."""

    members: list[Member]
    device: torch.device
    nbytes: int
    address: int = 0
    storage: int = 0  # the serial number of the stand-ins' storage
    used: bool = False  # if not, it is never filled
    written: bool = False

    @property
    def lead(self) -> Member:
        return self.members[0]

    @property
    def is_array(self) -> bool:
        return self.lead.slot.kind is Kind.ARRAY

    @property
    def keeps_layout(self) -> bool:
        """Whether an offset into the buffer means the same in the real input."""
        real = self.lead.slot.value
        if self.is_array:
            return bool(real.strides == tuple(stride * real.itemsize for stride in self.lead.strides))
        return bool(real.stride() == self.lead.strides)


@dataclass(slots=True)
class Staging:
    buffers: list[Buffer]
    arena_nbytes: int
    kept: list[object] = field(default_factory=list)

    def buffer_at(self, device: torch.device, address: int) -> Buffer | None:
        return next((b for b in self.buffers if b.device == device and 0 <= address - b.address < b.nbytes), None)


def plan_staging(planned: list[Slot], device: torch.device, written: Collection[str], *, exact: bool) -> Staging:
    """`written` are the paths that the call is known to write. With `exact`, stand-ins keep every stride."""
    buffers = [_array_buffer(slot) for slot in planned if slot.kind is Kind.ARRAY]
    for group in _overlapping([slot for slot in planned if slot.kind is Kind.TENSOR]):
        if len(group) > 1 and any(slot.path in written for slot in group):
            buffers.append(_span_buffer(group))
        else:
            buffers += [_tensor_buffer(slot, exact) for slot in group]
    order = {slot: at for at, slot in enumerate(planned)}
    buffers.sort(key=lambda buffer: order[buffer.lead.slot])
    return Staging(buffers, sum(aligned(buffer.nbytes) for buffer in buffers if buffer.device == device))


def _overlapping(tensors: list[Slot]) -> list[list[Slot]]:
    groups: list[list[Slot]] = []
    end = 0
    for slot in sorted(tensors, key=lambda slot: slot.value.data_ptr()):
        start = slot.value.data_ptr()
        if start >= end or not slot.value.numel():
            groups.append([])
        groups[-1].append(slot)
        end = max(end, start + span_nbytes(slot.value))
    return groups


def _span_buffer(group: list[Slot]) -> Buffer:
    start = group[0].value.data_ptr()
    start -= start % max(slot.value.itemsize for slot in group)  # every member stays aligned
    members = [Member(slot, slot.value.data_ptr() - start, slot.value.stride()) for slot in group]
    return Buffer(members, group[0].value.device, max(m.offset_nbytes + span_nbytes(m.slot.value) for m in members))


def _tensor_buffer(slot: Slot, exact: bool) -> Buffer:
    tensor = slot.value
    strides = tensor.stride()
    if not exact and span_nbytes(tensor) > max(2 * tensor.nbytes, _KEEP_GAPS_NBYTES):
        strides = narrowed_gaps(tuple(tensor.shape), strides, tensor.itemsize)
    return Buffer([Member(slot, 0, strides)], tensor.device, extent(tensor.shape, strides) * tensor.itemsize)


def narrowed_gaps(sizes: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Strides with small gaps where `strides` has gaps, so that `view`, `reshape` and `contiguous` do the same.

    >>> narrowed_gaps((4, 8), (50_000, 1), 4)
    (12, 1)
    """
    result, real_end, end = list(strides), 1, 1
    unit = max(16 // itemsize, 1)
    for dim in sorted((d for d in range(len(sizes)) if sizes[d] > 1 and strides[d]), key=lambda d: strides[d]):
        if strides[dim] < real_end:
            return strides  # its dimensions interleave
        gap = 2 if end == 1 else (end // unit + 1) * unit
        result[dim] = end if strides[dim] == real_end else min(gap, strides[dim])
        real_end, end = strides[dim] * sizes[dim], result[dim] * sizes[dim]
    return tuple(result)


def _array_buffer(slot: Slot) -> Buffer:
    like = np.empty_like(slot.value, order="K")
    return Buffer([Member(slot, 0, tuple(stride // like.itemsize for stride in like.strides))], CPU, like.nbytes)


def make_stand_ins(staging: Staging, pool: Pool, on_numpy_use: Callable[[], None]) -> dict[Slot, Any]:
    """Give each buffer its address, and return a stand-in for each member. Those on the CPU have the real values."""
    others = [buffer for buffer in staging.buffers if buffer.device != pool.device]
    private = byte_buffer(sum(aligned(buffer.nbytes) for buffer in others), CPU)
    staging.kept.append(private)
    used, stand_ins = {pool.device: 0, CPU: 0}, {}
    for buffer in staging.buffers:
        arena = pool.arena if buffer.device == pool.device else private
        buffer.address = arena.data_ptr() + used[buffer.device]
        used[buffer.device] += aligned(buffer.nbytes)
        with torch.inference_mode(False):
            blob = from_blob(buffer.address, (buffer.nbytes,), dtype=torch.uint8, device=buffer.device, owner=arena)
        buffer.storage = serial(blob.untyped_storage())
        for member in buffer.members:
            make = _array_stand_in(member, blob, on_numpy_use) if buffer.is_array else _tensor_stand_in(member, blob)
            stand_ins[member.slot] = make
    return stand_ins


def _tensor_stand_in(member: Member, blob: Tensor) -> Tensor:
    real = member.slot.value
    with torch.inference_mode(real.is_inference()), torch.no_grad():
        tensor = torch.empty(0, dtype=real.dtype, device=real.device)
        tensor.set_(blob.untyped_storage(), member.offset_nbytes // real.itemsize, real.shape, member.strides)
        set_lazy_bits(tensor, real.is_conj(), real.is_neg())
        if real.is_cpu:
            once = tuple(slice(None) if stride else slice(1) for stride in real.stride())
            torch.Tensor.copy_(tensor[once], real.as_subclass(Tensor)[once])
        return dressed_as(tensor, real)


def dressed_as(tensor: Tensor, real: Tensor) -> Tensor:
    """A leaf over `tensor`'s memory with the class, the attributes and the `requires_grad` of `real`."""
    leaf = leaf_like(tensor, real)
    leaf.__dict__ = real.__dict__
    return leaf


def _array_stand_in(member: Member, blob: Tensor, on_use: Callable[[], None]) -> WatchedArray:
    array = array_over(blob.numpy(), member)
    np.copyto(array, member.slot.value)
    watched = array.view(WatchedArray)
    watched.on_use = on_use
    return watched


def array_over(memory: Any, member: Member) -> np.ndarray[Any, Any]:
    real = member.slot.value
    return np.ndarray(real.shape, real.dtype, memory, strides=[stride * real.itemsize for stride in member.strides])
