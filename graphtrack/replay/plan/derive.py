"""What a finished capture did with memory that was not its own: read it, wrote it, or baked its values in."""

import weakref

import torch

from graphtrack.observe.recorder import serial
from graphtrack.replay.guards.exact import Reader, Uses
from graphtrack.replay.guards.fast_check import StorageTripwire
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.plan import generate
from graphtrack.replay.record.capture import Take
from graphtrack.replay.record.journal import MAX_VALUE_NBYTES
from graphtrack.replay.state.slots import Kind
from graphtrack.replay.state.snapshot import Snapshot

# These read a CPU tensor of sizes through its pointer, above the dispatcher.
_READ_INDICES = {"tensor_split", "_pad_packed_sequence", "_pack_padded_sequence"}


class Footprint:
    def __init__(self, take: Take, snapshot: Snapshot) -> None:
        self.take, self.snapshot, self.lessons = take, snapshot, take.job.lessons
        self.tensors = snapshot.of_kind(Kind.TENSOR)
        # The memory that the graph uses where it is, with what it was.
        self.outside = {
            found.id: storage
            for found, storage in take.recorder.live()
            if found.origin != "intermediate" and take.buffer_of(storage) is None
        }

    def ranges(self) -> list[tuple[generate.Range, bool]]:
        written = self.take.observer.written
        return [((s.data_ptr(), s.data_ptr() + s.nbytes()), number in written) for number, s in self.outside.items()]

    def check_memory(self) -> None:
        take, written = self.take, self.take.observer.written
        for found in take.recorder.storages:
            buffer = take.staging.buffer_at(torch.device(found.device), found.address)
            if buffer is not None and found.origin != "intermediate":
                buffer.written = buffer.written or found.id in written
                buffer.used = buffer.used or found.id in take.observer.touched or found.id in take.observer.read
            elif found.origin not in ("intermediate", "input") and found.died is not None and found.nbytes:
                cause = "it frees a tensor that was there before the call, or wraps memory that torch did not allocate"
                raise Obstacle(
                    cause, "Keep that tensor in an attribute, or pass it in.", site=found.died_at, retry=True
                )
        for buffer in take.staging.buffers:
            slot = buffer.lead.slot
            buffer.used = (
                buffer.used or not take.observer.sees_all or self.take.job.warmup.differentiable or slot in take.padded
            )
            if buffer.written and (buffer.is_array or slot in take.padded):
                raise Obstacle(
                    f"it writes `{slot.path}` in place", "A numpy array or a padded tensor can only be read."
                )
            if "pointers" in take.observer.profile.seen and not buffer.is_array and slot not in take.padded:
                buffer.written = True  # by a kernel that was only given its address
        self._check_overlap()

    def _check_overlap(self) -> None:
        buffers = [
            b for b in self.take.staging.buffers if b.nbytes and not b.is_array and b.lead.slot not in self.take.padded
        ]
        layout, starts = (
            generate.overlap_layout(buffers, self.ranges()),
            [b.lead.slot.value.data_ptr() for b in buffers],
        )
        if generate.apart(layout, *starts):
            return
        for buffer, one, start in zip(buffers, layout, starts, strict=True):
            paths = {member.slot.path for member in buffer.members}
            self.lessons.written |= paths if buffer.written else set()
            self.lessons.pinned |= set() if generate.apart([one], start) else paths
        raise Obstacle("an argument overlaps memory that it writes", "Pass a clone.", retry=True)

    def uses(self) -> Uses:
        take, observer = self.take, self.take.observer
        staged = {member.slot: buffer for buffer in take.staging.buffers for member in buffer.members}
        uses = Uses(padded={id(slot.value) for slot in take.padded})
        uses.replaced = {store.slot for store in take.stores if store.slot is not None}
        uses.stored_into = {store.container for store in take.stores}
        reads_indices = not _READ_INDICES.isdisjoint(self.lessons.names.mentioned)
        valued = {take.buffer_of(s) for found, s in take.recorder.live() if found.id in observer.valued}
        for slot in self.snapshot.of_kind(Kind.TENSOR, Kind.ARRAY):
            if slot in staged:
                is_valued = staged[slot] in valued
            elif slot.kind is Kind.ARRAY:
                is_valued = True
            else:
                number = serial(slot.value.untyped_storage())
                is_valued = number in observer.valued
                if (
                    number in self.outside
                    or slot.argument in self.lessons.shared
                    or not (observer.sees_all or slot.key == "grad")
                ):
                    uses.by_pointer.add(id(slot.value))
                    self.outside.setdefault(number, slot.value.untyped_storage())
            if is_valued or (
                reads_indices and slot.value.dtype is torch.int64 and slot.value.is_cpu and slot.value.dim() < 2
            ):
                if slot.value.nbytes > MAX_VALUE_NBYTES:
                    raise Obstacle(f"it reads `{slot.path}` on the host", "Move that tensor to the device.")
                uses.by_value.add(id(slot.value))
                self.lessons.valued.add(slot.path)
        return uses

    def guard_hidden_memory(self, read: Reader, uses: Uses) -> None:
        """Storages that no slot leads to can still be seen to move, and to change where their value counts."""
        source = read.source
        reached = {
            serial(s.value.untyped_storage())
            for s in self.tensors
            if id(s.value) in uses.by_pointer and s.value.numel()
        }
        hidden = {number: storage for number, storage in self.outside.items() if number not in reached}
        if hidden:
            source.require(f"{source.constant(StorageTripwire(hidden.values()).first_moved)}() is None")
        for storage in (storage for number, storage in hidden.items() if number in self.take.observer.valued):
            source.require(f"{source.constant(weakref.ref(storage))}().tolist() == {source.constant(storage.tolist())}")
        for slot in self.take.at_offset_zero:
            source.require(f"not {read(slot)}.storage_offset()")
