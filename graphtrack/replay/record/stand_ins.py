"""Static buffers for a graph's planned inputs, and the stand-ins through which the capture sees them."""

import weakref
from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, UntypedStorage

from graphtrack.compat.autograd import leaf_like, set_lazy_bits
from graphtrack.liveness.ranges import chains
from graphtrack.memory import from_blob
from graphtrack.memory.devices import CPU
from graphtrack.memory.layout import byte_range, extent, span_nbytes
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.arrays import WatchedArray
from graphtrack.replay.runtime.arena import aligned, byte_buffer
from graphtrack.replay.runtime.pool import ReplayPool
from graphtrack.replay.runtime.window import Window
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.replay.state.snapshot import Snapshot

_KEEP_GAPS_NBYTES = 64 << 10


class Member(Struct, frozen=True, eq=False):
    """A planned input, at `offset_nbytes` in its buffer. It holds no tensor but through `slot`."""

    slot: Slot
    offset_nbytes: int
    strides: tuple[int, ...]  # of the stand-in, in elements


class Buffer(Struct, frozen=True, eq=False):
    """One input; or several that overlap, which are copied as one range of bytes so that they still do."""

    members: list[Member]
    device: torch.device
    nbytes: int
    address: int = 0
    storage: int = 0  # the serial number of the stand-ins' storage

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


def lay_out(planned: list[Slot], written: Collection[str], *, exact: bool) -> list[Buffer]:
    """`written` are the paths that the call is known to write. With `exact`, stand-ins keep every stride."""
    buffers = [_array_buffer(slot) for slot in planned if slot.kind is Kind.ARRAY]
    for group in chains((slot for slot in planned if slot.kind is Kind.TENSOR), lambda slot: byte_range(slot.value)):
        if len(group) > 1 and any(slot.path in written for slot in group):
            buffers.append(_span_buffer(group))
        else:
            buffers += [_tensor_buffer(slot, exact) for slot in group]
    order = {slot: at for at, slot in enumerate(planned)}
    return sorted(buffers, key=lambda buffer: order[buffer.lead.slot])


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
    array, itemsize = slot.value, slot.value.itemsize
    if any(stride < 0 or stride % itemsize for stride in array.strides):  # torch takes no such array
        array = np.empty_like(array, order="K")
    strides = narrowed_gaps(array.shape, tuple(stride // itemsize for stride in array.strides), itemsize)
    return Buffer([Member(slot, 0, strides)], CPU, extent(array.shape, strides) * itemsize)


class StandIns:
    """Gives each buffer its address, and each member a stand-in. Those on the CPU have the real values."""

    def __init__(
        self,
        buffers: list[Buffer],
        pool: ReplayPool,
        snapshot: Snapshot,
        hints: Hints,
        recorder: Recorder,
        *,
        leaves: bool,
    ) -> None:
        self._snapshot, self._hints = snapshot, hints
        self.buffers: list[Buffer] = []
        self.by_slot: dict[Slot, Any] = {}
        self.at_offset_zero: set[Slot] = set()  # inputs whose storage offset the call relies on
        self.obstacle: Obstacle | None = None  # in case the user's code swallows it
        self.host_arena = byte_buffer(sum(aligned(b.nbytes) for b in buffers if b.device != pool.device), CPU)
        used, on_use = {pool.device: 0, CPU: 0}, weakref.WeakMethod(self.refuse_numpy)
        for buffer in buffers:
            arena = pool.arena if buffer.device == pool.device else self.host_arena
            address = arena.data_ptr() + used[buffer.device]
            used[buffer.device] += aligned(buffer.nbytes)
            with torch.inference_mode(False):
                blob = from_blob(address, (buffer.nbytes,), dtype=torch.uint8, device=buffer.device, owner=arena)
            self.buffers.append(
                replace(buffer, address=address, storage=recorder.storage(blob.untyped_storage(), "input").id)
            )
            for member in buffer.members:
                made = _array_stand_in(member, blob, on_use) if buffer.is_array else _tensor_stand_in(member, blob)
                self.by_slot[member.slot] = made
        # A forward needs leaves of its own: the real ones have hooks, and accumulators that belong to another stream.
        for slot in snapshot.of_kind(Kind.TENSOR) if leaves else ():
            if slot.value.requires_grad and slot not in self.by_slot:
                self.by_slot[slot] = _dressed_as(slot.value.detach(), slot.value)

    def seen(self, slot: Slot) -> Any:
        """What the call finds in a tensor's slot."""
        return self.by_slot.get(slot, slot.value)

    def buffer_of(self, storage: UntypedStorage) -> Buffer | None:
        number, device, address = serial(storage), storage.device, storage.data_ptr()  # `from_numpy` makes its own
        covering = (b for b in self.buffers if b.device == device and 0 <= address - b.address < b.nbytes)
        return next(chain((buffer for buffer in self.buffers if buffer.storage == number), covering), None)

    def name_of(self, storage: UntypedStorage) -> str:
        """For a message: the first slot in which the call finds a tensor on that storage."""
        slots = (s for s in self._snapshot.of_kind(Kind.TENSOR) if self.seen(s).untyped_storage() is storage)
        return next((f"`{slot.path}`" for slot in slots), "a tensor")

    def refuse_numpy(self) -> None:
        """Raises `Obstacle` if there are staged arrays, which numpy may have computed with."""
        if arrays := [buffer.lead.slot.path for buffer in self.buffers if buffer.is_array]:
            self._hints.valued.update(arrays)
            remedy = "Convert it with `torch.as_tensor` first, and compute on the tensor."
            self.obstacle = self.obstacle or Obstacle(
                f"numpy computes with `{'`, `'.join(arrays)}`", remedy, retry=True
            )
            raise self.obstacle.bare()

    def is_constant(self, storage: UntypedStorage) -> bool:
        """Of memory that numpy owns."""
        if self.buffer_of(storage) is not None:
            return False
        arrays = (slot.value for slot in self._snapshot.of_kind(Kind.ARRAY))
        if storage.nbytes() and not any(0 <= storage.data_ptr() - a.ctypes.data <= a.nbytes for a in arrays):
            self.refuse_numpy()
        return True

    def check_as_strided(self, tensor: Tensor, *, has_offset: bool) -> None:
        if (buffer := self.buffer_of(tensor.untyped_storage())) is None or buffer.is_array:
            return
        slot, real = buffer.lead.slot, buffer.lead.slot.value
        if span_nbytes(real) > real.nbytes or buffer.members[1:] or (has_offset and real.storage_offset()):
            self._hints.pinned.add(slot.path)
            cause = f"`as_strided` can reach memory outside `{slot.path}`"
            raise Obstacle(cause, "Pass the whole tensor, and slice it inside.", retry=True)
        if has_offset:
            self.at_offset_zero.add(slot)

    def disown(self) -> None:
        """The autograd graph keeps the leaves, and must not keep the user's memory."""
        for slot, stand_in in self.by_slot.items():
            if slot.kind is Kind.TENSOR and stand_in.requires_grad and stand_in.is_leaf:
                stand_in.grad = None
                with torch.inference_mode(False):
                    stand_in.data = Window.of(stand_in).at(stand_in.untyped_storage().data_ptr())


def _tensor_stand_in(member: Member, blob: Tensor) -> Tensor:
    real = member.slot.value
    with torch.inference_mode(real.is_inference()), torch.no_grad():
        tensor = torch.empty(0, dtype=real.dtype, device=real.device)
        tensor.set_(blob.untyped_storage(), member.offset_nbytes // real.itemsize, real.shape, member.strides)
        set_lazy_bits(tensor, real.is_conj(), real.is_neg())
        if real.is_cpu:
            once = tuple(slice(None) if stride else slice(1) for stride in real.stride())
            torch.Tensor.copy_(tensor[once], real.as_subclass(Tensor)[once])
        return _dressed_as(tensor, real)


def _dressed_as(tensor: Tensor, real: Tensor) -> Tensor:
    """A leaf over `tensor`'s memory with the class, the attributes and the `requires_grad` of `real`."""
    leaf = leaf_like(tensor, real)
    leaf.__dict__ = real.__dict__
    return leaf


def _array_stand_in(member: Member, blob: Tensor, on_use: weakref.WeakMethod[Any]) -> WatchedArray:
    array = array_over(blob.numpy(), member)
    np.copyto(array, member.slot.value)
    watched = array.view(WatchedArray)
    watched.on_use = lambda: (refuse := on_use()) and refuse()
    return watched


def array_over(memory: Any, member: Member) -> np.ndarray[Any, Any]:
    real = member.slot.value
    return np.ndarray(real.shape, real.dtype, memory, strides=[stride * real.itemsize for stride in member.strides])
