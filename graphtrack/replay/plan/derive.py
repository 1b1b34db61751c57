"""From a trace to a plan. What becomes of each storage is the answer of a query in `liveness.dataflow`."""

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import UntypedStorage
from torch.nn.utils.rnn import PackedSequence

from graphtrack.compat import cudnn, dynamo, graphs
from graphtrack.liveness import dataflow, ranges
from graphtrack.liveness.planner import assign_offsets
from graphtrack.memory import TensorMeta
from graphtrack.memory.devices import CPU
from graphtrack.memory.layout import byte_range, span_nbytes
from graphtrack.observe.recorder import serial
from graphtrack.observe.source import Expr, Lookup
from graphtrack.replay.guards import exact
from graphtrack.replay.guards.conditions import Guard
from graphtrack.replay.guards.fast_check import StorageCheck
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.plan.gradients import attach_history
from graphtrack.replay.plan.replay_plan import (
    CopyOut,
    HostOps,
    Input,
    LaunchGraph,
    PaddedInputs,
    QueueUploads,
    ReplayPlan,
    Step,
)
from graphtrack.replay.plan.uploading import awaited, queued_uploads, still_staged
from graphtrack.replay.record.stand_ins import Buffer, Member, array_over
from graphtrack.replay.record.trace import Trace, survivors
from graphtrack.replay.runtime import address_swap, generators
from graphtrack.replay.runtime.staging import layout_beside
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES
from graphtrack.replay.state.lookups import address_of
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.triton_kernels import Copy, Pad

# These read a CPU tensor of sizes through its pointer, above the dispatcher.
_READ_INDICES = {"tensor_split", "_pad_packed_sequence", "_pack_padded_sequence"}
_STREAMS = (torch.cuda.Stream, torch.cuda.ExternalStream)


def derive(trace: Trace) -> ReplayPlan:
    """Raises `Obstacle` if no plan can do what the call did."""
    job, pool, cuda, find = trace.job, trace.pool, trace.cuda, trace.find
    storages = _Storages(trace)
    uses = _slot_uses(trace, storages)
    guards = (*_guards(trace, storages, uses), *_staging_guards(trace, storages))
    queued = queued_uploads(trace, storages.buffers, storages.written)
    host, addresses, memory = _place_on_host(trace, storages, queued or {})
    steps: list[Step] = [host] if host.ops else []
    if queued:
        steps.append(QueueUploads(tuple(queued.values())))
        storages.staged = still_staged(trace, storages.staged, queued)
    if cuda is not None:
        uploaded = awaited(trace, storages.buffers, storages.keepalive, queued)
        op_count = len(storages.recording.ops) - len(trace.host_ops)
        streams = {s.value: s for s in job.snapshot.of_kind(Kind.IDENTITY) if type(s.value) in _STREAMS}
        sides = tuple(find[slot] for stream, slot in streams.items() if stream in trace.side_streams)
        steps.append(LaunchGraph(cuda.graph.graph, op_count, uploaded, cuda.checks or None, cuda.trailing, sides))
        cuda.uploads.send_constants()
        cuda.graph.keep(*memory, cuda.uploads, cuda.checks)
        memory = (cuda.graph,)
    padded = None
    if (padding := job.padding) is not None and storages.padded:
        layouts = {find[slot]: layout_beside(padding.buckets.dim, slot.value) for slot in storages.padded}
        padded = PaddedInputs(padding.buckets.dim, padding.served, (*layouts,), (*layouts.values(),))
    caches = _swappable(trace, uses)
    mortal = storages.keepalive.keys() - {storages.tensors[slot] for slot in caches}
    watched: list[tuple[weakref.ref[Any], str]] = [
        (weakref.ref(storages.keepalive[n]), storages.names.get(n, "a tensor that it used")) for n in mortal
    ]
    values = [slot.value for slot in caches]
    claimed = [address_swap.captured_address(value.untyped_storage(), values) for value in values]
    watched += [(address.claim, f"`{slot.path}`") for address, slot in zip(claimed, caches, strict=True)]
    return ReplayPlan(
        guards=guards,
        inputs=tuple(_inputs(trace, storages)),
        padded=padded,
        steps=tuple(steps),
        copies_out=tuple(_copies_out(trace, addresses)),
        bumped=tuple(find[slot] for slot in trace.bumped),
        history=attach_history(trace, storages.keepalive, storages.names, addresses, memory),
        outputs=trace.outputs,
        result=trace.result,
        stores=trace.stores,
        checked=job.hints.subject if trace.has_checks else None,
        keepalive=tuple(sorted(storages.keepalive)),
        watched=(*watched, *exact.known_objects(job.snapshot)),
        swap=_swap(trace, caches, claimed) if caches else None,
        addresses=frozenset(claimed),
        memory=memory,
        pool=pool,
        need=trace.need,
        owner=job.owner,
        groups=cuda.graph.groups if cuda else set(),
        switches_device=cuda is not None and torch.cuda.current_device() != pool.device.index,
    )


class _Storages:
    """The queries' answers, joined with the slots and the buffers."""

    def __init__(self, trace: Trace) -> None:
        job, recording = trace.job, trace.recorder.recording
        self.recording, self.padded = recording, job.padded
        self.live = {record.id: storage for record, storage in trace.recorder.live()}
        self.tensors = {slot: serial(slot.value.untyped_storage()) for slot in job.snapshot.of_kind(Kind.TENSOR)}
        self.names = {number: f"`{slot.path}`" for slot, number in reversed(self.tensors.items())}
        self.buffers = {member.slot: buffer for buffer in trace.buffers for member in buffer.members}
        self.keepalive: dict[int, UntypedStorage] = {}
        for record in filter(None, map(trace.recorder.find, dataflow.keepalive(recording))):
            if record.id in self.live:
                self.keepalive[record.id] = self.live[record.id]
            elif record.nbytes:
                cause = "it frees a tensor that was there before the call, or wraps memory that torch did not allocate"
                cause += " (as DLPack does)"
                remedy = "Keep that tensor in an attribute, or pass it in. Call `from_dlpack` outside."
                raise Obstacle(cause, remedy, site=record.died_at, retry=True, names="from_dlpack")
        self.written = dataflow.written(recording)
        used, self.staged = dataflow.read(recording) | self.written, list[Buffer]()  # those that a replay fills
        for buffer in trace.buffers:
            is_read_only = buffer.is_array or buffer.lead.slot in self.padded
            if is_read_only and buffer.storage in self.written:
                remedy = "A numpy array or a padded tensor can only be read."
                raise Obstacle(f"it writes `{buffer.lead.slot.path}` in place", remedy)
            if trace.takes_pointers and not is_read_only:
                self.written.add(buffer.storage)  # by a kernel that was only given its address
            is_used = is_read_only or buffer.storage in used or not trace.sees_all or job.warmup.differentiable
            self.staged += [buffer] if is_used and buffer.nbytes else []
        self.baked = trace.baked | {to for alias, to in dataflow.arguments(recording).items() if alias in trace.baked}


# Guards.


def _slot_uses(trace: Trace, storages: _Storages) -> exact.SlotUses:
    hints, by_value = trace.job.hints, set()
    reads_indices = not _READ_INDICES.isdisjoint(hints.names.mentioned)
    for slot in trace.job.snapshot.of_kind(Kind.TENSOR, Kind.ARRAY):
        number = storages.buffers[slot].storage if slot in storages.buffers else storages.tensors.get(slot)
        is_index = reads_indices and slot.value.dtype is torch.int64 and slot.value.is_cpu and slot.value.dim() < 2
        if (
            number is None or number in storages.baked or is_index or _has_batch_sizes(slot)
        ):  # None for an array that is not staged
            if slot.value.nbytes > MAX_VALUE_NBYTES:
                raise Obstacle(f"it reads `{slot.path}` on the host", "Move that tensor to the device.")
            by_value.add(id(slot.value))
            hints.valued.add(slot.path)
    in_place = (
        s for s, number in storages.tensors.items() if number in storages.keepalive and s not in storages.buffers
    )
    return exact.SlotUses(
        by_pointer={id(slot.value) for slot in in_place},
        by_value=by_value,
        padded={id(slot.value) for slot in storages.padded},
        replaced={slot for _, slot in trace.assigned},
        stored_into={container for container, _ in trace.assigned},
        may_store=hints.names.may_store,
    )


def _has_batch_sizes(slot: Slot) -> bool:
    """An RNN reads those of a packed batch through their pointer too. A part of its `forward` takes them by name."""
    is_field = slot.key == 1 and slot.parent is not None and issubclass(type(slot.parent.value), PackedSequence)
    return slot.kind is Kind.TENSOR and slot.value.is_cpu and (is_field or slot.path == "batch_sizes")


def _guards(trace: Trace, storages: _Storages, uses: exact.SlotUses) -> Iterator[Guard]:
    vocabulary = {op.name for op in storages.recording.ops} | trace.job.hints.names.mentioned
    yield from exact.slot_guards(trace.job.snapshot, trace.find, uses, vocabulary)
    # Storages that no slot leads to can still be seen to move, and to change where their value counts.
    reached = {n for slot, n in storages.tensors.items() if id(slot.value) in uses.by_pointer and slot.value.numel()}
    if hidden := {number: storage for number, storage in storages.keepalive.items() if number not in reached}:
        yield Guard("setting", (StorageCheck(hidden.values()).first_moved, None))
    for storage in (hidden[number] for number in hidden.keys() & storages.baked):
        yield Guard("contents", (Lookup(weakref.ref(storage)), storage.tolist(), UntypedStorage.tolist))
    for slot in trace.at_offset_zero:
        yield Guard("empty", (Lookup("method", (trace.find[slot], "storage_offset")),))
    if trace.cuda is not None:
        yield Guard("setting", (graphs.hot("is_capturing"), False))
        yield Guard("setting", (graphs.hot("current_device"), torch.cuda.current_device()))
    if trace.cuda is not None and trace.draws:
        given = (generator for generator, _ in trace.job.warmup.drawn_from.values() if generator.device.type == "cuda")
        for generator in (generators.default_generator(trace.pool.device), *given):
            yield Guard("holds", (generators.has_state, generator, generator.graphsafe_get_state()))
    if trace.rnn_dropout:
        yield Guard("setting", (state := functools.partial(cudnn.dropout_state, trace.pool.device), state()))


def _staging_guards(trace: Trace, storages: _Storages) -> Iterator[Guard]:
    """A copy stands for its input only while that lies as it did: apart from all else, where either is written."""
    outside = {n: (s.data_ptr(), s.data_ptr() + s.nbytes()) for n, s in storages.keepalive.items()}
    written = ranges.union_edges(outside[number] for number in outside.keys() & storages.written)
    everything, layout = ranges.union_edges(outside.values()), dict[Buffer, tuple[int, bool, list[int]]]()
    for buffer in (buffer for buffer in storages.staged if not buffer.is_array):
        lead, *others = buffer.members
        start, is_written = address_of(trace.find[lead.slot]), buffer.storage in storages.written
        if lead.slot in storages.padded:  # never written, and its start tells whose memory it lies in
            layout[buffer] = 1, False, written
            continue
        nbytes = buffer.nbytes - lead.offset_nbytes if others else span_nbytes(lead.slot.value)
        layout[buffer] = nbytes, is_written, everything if is_written else written
        yield Guard("true", (start,))  # its storage has not been released
        for other in others:
            yield Guard(
                "distance", (address_of(trace.find[other.slot]), start, other.offset_nbytes - lead.offset_nbytes)
            )
    yield from _array_guards(trace, storages, [buffer for buffer in layout if buffer.storage in storages.written])
    starts = {buffer: buffer.lead.slot.value.data_ptr() for buffer in layout}
    if not ranges.apart([*layout.values()], *starts.values()):
        for buffer, (_, is_written, _) in layout.items():
            paths = [member.slot.path for member in buffer.members]
            trace.job.hints.written.update(paths if is_written else ())
            trace.job.hints.pinned.update(() if ranges.apart([layout[buffer]], starts[buffer]) else paths)
        raise Obstacle("an argument overlaps memory that it writes", "Pass a clone.", retry=True)
    if any(is_written or edges for _, is_written, edges in layout.values()):
        addresses = (address_of(trace.find[buffer.lead.slot]) for buffer in layout)
        yield Guard("holds", (ranges.apart, [*layout.values()], *addresses))


def _array_guards(trace: Trace, storages: _Storages, written: list[Buffer]) -> Iterator[Guard]:
    """An array is read before the call's ops run, so it must not share memory with a CPU tensor that they write."""
    kept = (storage for number, storage in storages.keepalive.items() if number in storages.written)
    edges = ranges.union_edges((s.data_ptr(), s.data_ptr() + s.nbytes()) for s in kept if s.device == CPU)
    tensors = [member.slot for buffer in written if buffer.device == CPU for member in buffer.members]
    for slot in trace.job.snapshot.of_kind(Kind.ARRAY) if edges or tensors else ():
        if not _is_clear_of(edges, slot.value, *(each.value for each in tensors)):
            cause = f"the numpy array `{slot.path}` shares memory with a tensor that it writes"
            raise Obstacle(cause, "Read the tensor instead.", path=slot.path)
        yield Guard("holds", (_is_clear_of, edges, trace.find[slot], *(trace.find[each] for each in tensors)))


def _is_clear_of(edges: Sequence[int], array: Any, *tensors: torch.Tensor) -> bool:
    first, reaches = array.ctypes.data, [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    start, stop = first + sum(min(r, 0) for r in reaches), first + sum(max(r, 0) for r in reaches) + array.itemsize
    others = (byte_range(tensor) for tensor in tensors)
    return ranges.apart([(stop - start, False, edges)], start) and all(b <= start or stop <= a for a, b in others)


# Inputs.


def _inputs(trace: Trace, storages: _Storages) -> Iterator[Input]:
    staged = set(storages.staged)
    for slot in trace.job.snapshot.of_kind(Kind.TENSOR, Kind.ARRAY):
        if (buffer := storages.buffers.get(slot)) is None and not slot.argument:
            continue
        meta, device = _meta(slot, buffer is not None), slot.value.device if slot.kind is Kind.TENSOR else CPU
        is_written = (storages.tensors.get(slot) if buffer is None else buffer.storage) in storages.written
        copies = () if buffer is None or buffer not in staged else _copies(trace, storages, buffer, slot)
        yield Input(meta, trace.find[slot], device, is_written, *copies)


def _copies(trace: Trace, storages: _Storages, buffer: Buffer, slot: Slot) -> tuple[Any, Copy | None]:
    member: Member = next(member for member in buffer.members if member.slot is slot)
    if buffer.is_array:
        return array_over((ctypes.c_byte * buffer.nbytes).from_address(buffer.address), member), None
    real, address, pad = slot.value, buffer.address + member.offset_nbytes, None
    back = Copy(tuple(real.shape), real.itemsize, real.stride(), member.strides, source=address)
    if (padding := trace.job.padding) is not None and slot in storages.padded:
        pad = Pad(padding.buckets.dim, bytes(storages.padded[slot].reshape(1).view(torch.uint8).tolist()))
    copy: Copy | None = Copy(back.sizes, back.itemsize, member.strides, real.stride(), target=address, pad=pad)
    if buffer.members[1:]:
        whole = Copy((buffer.nbytes - member.offset_nbytes,), 1, (1,), (1,), target=address)
        copy = whole if member is buffer.lead else None
    return copy, back if buffer.storage in storages.written else None


def _meta(slot: Slot, planned: bool) -> TensorMeta:
    value: Any = slot.value
    if slot.kind is Kind.ARRAY:
        dtype = getattr(torch, value.dtype.name, torch.uint8)
        strides = tuple(stride // value.itemsize for stride in value.strides)
        return TensorMeta(value.shape, strides, dtype, value.nbytes, planned, slot.path)
    return TensorMeta(tuple(value.shape), value.stride(), value.dtype, value.nbytes, planned, slot.path)


def _swappable(trace: Trace, uses: exact.SlotUses) -> list[Slot]:
    """The caches, if they are likely to be replaced. A kernel that is not seen may have kept their addresses."""
    hints, tensors = trace.job.hints, trace.job.snapshot.of_kind(Kind.TENSOR)
    caches = [
        s for s in tensors if id(s.value) in uses.by_pointer and hints.is_cache(s) and s.argument not in hints.shared
    ]
    caches = [slot for slot in caches if address_swap.can_move(slot.value.untyped_storage())]
    is_renewed = any(slot.path in hints.renewed for slot in caches)
    return caches if is_renewed and trace.sees_all and not trace.job.warmup.differentiable else []


def _swap(trace: Trace, caches: list[Slot], addresses: list[address_swap.CapturedAddress]) -> tuple[Guard, Expr]:
    values, found = [slot.value for slot in caches], [trace.find[slot] for slot in caches]
    guard = Guard("holds", (dynamo.tensor_check(values), *found))
    return guard, Expr(address_swap.swap_in, (trace.pool.lock, addresses, *found))


# Steps and outputs.


def _place_on_host(
    trace: Trace, storages: _Storages, queued: Container[int]
) -> tuple[HostOps, dict[int, int], tuple[object, ...]]:
    """Returns the CPU ops that matter, the address of each storage on any device, and the memory that those lie in."""
    recording = storages.recording
    addresses = {record.id: record.address for record in recording.storages}
    on_host = {record.id for record in recording.storages if record.device == "cpu"}
    saved = {one.window.storage for one in trace.autograd.saved if one.window} if trace.autograd else set()
    kept = {record.id: storages.live.get(record.id) for record in survivors(trace.recorder) if record.id in on_host}
    fixed = (dataflow.inputs(recording) - trace.borrowed - trace.literals.keys()) | kept.keys()
    results = (dataflow.escaping(recording) | saved) & on_host
    effects = {each.op.step for each in trace.host_ops if each.has_effects}
    ops = dataflow.needed_ops(recording, [each.op for each in trace.host_ops], effects, results | fixed)
    restored = {number: copy for number, copy in trace.literals.items() if number in storages.written}
    for number in trace.literals.keys() - restored.keys() - kept.keys():
        addresses[number] = kept.setdefault(number, trace.literals[number]).data_ptr()  # type: ignore[union-attr]
    lives = dataflow.live_ranges(recording, ops, set(restored), results)
    lives = {number: life for number, life in lives.items() if number not in fixed and number not in kept}
    offsets, nbytes = assign_offsets([*lives.values()])
    scratch, steps = trace.pool.scratch(nbytes), {op.step for op in ops}
    addresses |= {number: scratch.data_ptr() + offset for number, offset in zip(lives, offsets, strict=True)}
    needed = tuple(each for each in trace.host_ops if each.op.step in steps and each.op.step not in queued)
    return HostOps(needed, addresses, restored), addresses, (trace.pool, trace.host_arena, scratch, *kept.values())


def _copies_out(trace: Trace, addresses: dict[int, int]) -> Iterator[CopyOut]:
    tensors, escaping = defaultdict(list), dataflow.escaping(trace.recorder.recording)
    for tensor in trace.new_tensors:
        tensors[tensor.window.storage].append(tensor)
    for record in (record for record in trace.recorder.storages if record.id in escaping):
        own = tuple(tensors[record.id])
        is_partial = all(2 * torch.Size(t.window.sizes).numel() * t.window.dtype.itemsize < record.nbytes for t in own)
        copies = weakref.WeakSet[UntypedStorage]() if is_partial else None
        yield CopyOut(record.id, torch.device(record.device), addresses[record.id], record.nbytes, own, copies)
