"""Writes the heart of a replay: stage the inputs, launch the graph, copy out what was written."""

import bisect
import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtrack.compat import autograd, dynamo, graphs
from graphtrack.memory.copies import copier
from graphtrack.memory.layout import span_nbytes
from graphtrack.observe.source import Source, commas
from graphtrack.replay.buckets import Padding
from graphtrack.replay.guards.exact import Reader
from graphtrack.replay.record.results import Fresh
from graphtrack.replay.record.stand_ins import Buffer, Member, array_over
from graphtrack.replay.runtime.pool import LOCK, Pool
from graphtrack.replay.runtime.window import Window
from graphtrack.replay.state.slots import Slot
from graphtrack.triton_kernels import Copy, Pad

Range = tuple[int, int]


@dataclass(slots=True)
class Launch:
    """The parts of one replay."""

    pool: Pool
    buffers: list[Buffer]
    fresh: dict[int, Fresh]
    address_of: Callable[[int], int]  # of a storage born in the call, by serial number
    outside: list[tuple[Range, bool]]  # the memory that is used by pointer, and whether it is written
    bumped: list[Slot]
    padding: Padding | None
    padded: dict[Slot, Tensor]  # with the fill
    host: Callable[[], None] | None
    graph: Any = None
    uploaded: list[Slot] = field(default_factory=list)  # the CPU tensors that feed a CUDA graph
    raise_failed: Callable[[], None] | None = None
    vacate: Callable[[], object] | None = None
    partial_outputs: dict[weakref.ref[torch.UntypedStorage], int] = field(default_factory=dict)


def write_launch(read: Reader, launch: Launch, attach: Sequence[str]) -> None:
    """Put the launch before the source's body. `attach` are lines to run while the pool is still this call's."""
    source, device = read.source, launch.pool.device
    constant = source.constant
    tensors = [buffer for buffer in launch.buffers if buffer.nbytes and buffer.used and not buffer.is_array]
    addresses = {member: source.read(f"{read(member.slot)}.data_ptr()") for b in tensors for member in b.members}
    if whole := [address for member, address in addresses.items() if member.slot not in launch.padded]:
        source.require(" and ".join(whole))  # none has had its storage released
    _write_overlap_checks(read, launch, tensors, addresses)
    allocations, targets = _allocations(source, launch)
    locked = [f"{constant(launch.vacate)}()"] if launch.vacate else []
    locked += _staging(read, launch, tensors, addresses)
    if launch.host is not None:
        locked.append(f"{constant(launch.host)}()")
    if launch.graph is not None:
        locked.append(f"{constant(launch.graph)}.replay()")
    locked += _copying_out(source, launch, tensors, addresses, targets)
    if launch.bumped:
        locked.append(f"{constant(autograd.bump_versions)}(({commas(map(read, launch.bumped))}))")
    locked += attach
    before = [f"{constant(launch.raise_failed)}()"] if launch.raise_failed else []
    if launch.pool.cuda is None:
        lines = ["stream = 0", *allocations]
    else:
        source.require(f"not {constant(graphs.hot('is_capturing'))}()")
        source.require(f"{constant(graphs.hot('current_device'))}() == {torch.cuda.current_device()}")
        streams = constant(launch.pool.cuda.streams)
        lines = [f"stream = {constant(graphs.hot('raw_stream'))}({device.index})", *allocations]
        if launch.uploaded:
            lines.append(f"{constant(_await_pinned)}({commas(map(read, launch.uploaded))})")
        locked.insert(0, f"if stream != {streams}.last_raw: {streams}.follow()")
    lines += [f"with {constant(LOCK)}:", *(f" {line}" for line in locked or ["pass"])]
    if launch.pool.cuda is not None and torch.cuda.current_device() != device.index:
        lines = [f"with {constant(torch.cuda.device)}({device.index}):", *(f" {line}" for line in lines)]
    source.body[:0] = [*before, *lines]
    source.body += before


# Inputs.


def _await_pinned(*tensors: Tensor) -> None:
    """The host is about to read them, and a copy from the device to a pinned one may still be queued."""
    if any(map(Tensor.is_pinned, tensors)):
        torch.cuda.current_stream().synchronize()


def _copy_of(member: Member, buffer: Buffer, *, back: bool = False) -> Copy:
    real, address = member.slot.value, buffer.address + member.offset_nbytes
    if back:
        return Copy(tuple(real.shape), real.itemsize, real.stride(), member.strides, source=address)
    if len(buffer.members) > 1:
        return Copy((buffer.nbytes - member.offset_nbytes,), 1, (1,), (1,), target=address)
    return Copy(tuple(real.shape), real.itemsize, member.strides, real.stride(), target=address)


def _staging(read: Reader, launch: Launch, tensors: list[Buffer], addresses: dict[Member, str]) -> list[str]:
    source, lines = read.source, []
    for buffer in launch.buffers:
        if buffer.is_array and buffer.nbytes:
            array = array_over((ctypes.c_byte * buffer.nbytes).from_address(buffer.address), buffer.lead)
            lines.append(f"{source.constant(np.copyto)}({source.constant(array)}, {read(buffer.lead.slot)})")
    by_device: dict[torch.device, list[Buffer]] = defaultdict(list)
    for buffer in tensors:
        by_device[buffer.device].append(buffer)
    if launch.padding is None:
        launchers = [source.constant(copier([_copy_of(b.lead, b) for b in group], d)) for d, group in by_device.items()]
    else:
        plans = _PaddedPlans(launch.padding, launch.padded, by_device)
        source.require(f"plan := {source.constant(plans.select)}({commas(map(read, launch.padded))})")
        source.checks.append("rows = plan[0]")
        launchers = [f"plan[1][{at}]" for at in range(len(by_device))]
    for launcher, group in zip(launchers, by_device.values(), strict=True):
        rows = 0 if launch.padding is None else "rows"
        lines.append(f"{launcher}(stream, {rows}, {commas(addresses[buffer.lead] for buffer in group)})")
    return lines


class _PaddedPlans:
    """A staging plan for each layout of the padded arguments: their strides may depend on how many rows they have."""

    def __init__(self, padding: Padding, padded: dict[Slot, Tensor], buffers: dict[torch.device, list[Buffer]]) -> None:
        self._dim, self._rows = padding.buckets.dim, range(padding.fewest, padding.size + 1)
        self._expected = [self._rest(slot.value) for slot in padded]
        position = {slot: at for at, slot in enumerate(padded)}
        self._pads = [Pad(self._dim, bytes(fill.reshape(1).view(torch.uint8).tolist())) for fill in padded.values()]
        self._copies = {
            device: [(_copy_of(buffer.lead, buffer), position.get(buffer.lead.slot)) for buffer in group]
            for device, group in buffers.items()
        }
        self._plans: dict[tuple[tuple[int, ...], ...], list[Callable[..., None]]] = {}

    def _rest(self, tensor: Tensor) -> tuple[Any, ...]:
        shape, dim = tensor.shape, self._dim
        flags = tensor.requires_grad and torch.is_grad_enabled(), tensor.is_conj(), tensor.is_neg()
        return shape[:dim], shape[dim + 1 :], tensor.dtype, tensor.device, flags

    def select(self, *tensors: Tensor) -> tuple[int, list[Callable[..., None]]] | None:
        rows = tensors[0].shape[self._dim]
        if rows not in self._rows or [*map(self._rest, tensors)] != self._expected:
            return None
        if any(tensor.shape[self._dim] != rows or not isinstance(tensor, Tensor) for tensor in tensors):
            return None
        strides = tuple([tensor.stride() for tensor in tensors])
        if strides not in self._plans:
            if len(self._plans) > 4 * len(self._rows) + 16:
                return None
            with LOCK:
                self._plans[strides] = [
                    copier([copy if at is None else self._padded(copy, strides[at], at) for copy, at in copies], device)
                    for device, copies in self._copies.items()
                ]
        return rows, self._plans[strides]

    def _padded(self, copy: Copy, strides: tuple[int, ...], at: int) -> Copy:
        return Copy(copy.sizes, copy.itemsize, copy.target_strides, strides, copy.target, None, self._pads[at])


# Overlap.


def _edges(ranges: list[Range]) -> list[int]:
    """The starts and ends, alternating, of the union of the ranges."""
    edges: list[int] = []
    for start, end in sorted(ranges):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        elif end > start:
            edges += [start, end]
    return edges


def apart(inputs: list[tuple[int, bool, list[int]]], *starts: int) -> bool:
    """Whether no input overlaps anything, where one of the two is written.

    Each input is its length, whether it is written, and the edges of the outside memory that it must stay clear of.
    """
    end = written_end = 0
    for start, (nbytes, written, edges) in sorted(zip(starts, inputs, strict=True), key=_first):
        if start < (end if written else written_end):
            return False
        stop = start + nbytes
        if edges and ((at := bisect.bisect_right(edges, start)) & 1 or (at < len(edges) and edges[at] < stop)):
            return False
        if stop > end:
            end = stop
        if written and stop > written_end:
            written_end = stop
    return True


def _first(pair: tuple[int, Any]) -> int:
    return pair[0]


def overlap_layout(buffers: list[Buffer], outside: list[tuple[Range, bool]]) -> list[tuple[int, bool, list[int]]]:
    everything, written = _edges([r for r, _ in outside]), _edges([r for r, is_written in outside if is_written])
    lengths = [b.nbytes - b.lead.offset_nbytes if b.members[1:] else span_nbytes(b.lead.slot.value) for b in buffers]
    return [(n, b.written, everything if b.written else written) for n, b in zip(lengths, buffers, strict=True)]


def _write_overlap_checks(read: Reader, launch: Launch, tensors: list[Buffer], addresses: dict[Member, str]) -> None:
    source = read.source
    for buffer in tensors:
        for member in buffer.members[1:]:
            distance = member.offset_nbytes - buffer.lead.offset_nbytes
            source.require(f"{addresses[member]} - {addresses[buffer.lead]} == {distance}")
    layout = overlap_layout(tensors, launch.outside)
    if any(written or edges for _, written, edges in layout):
        for at, buffer in enumerate(tensors):
            if buffer.lead.slot in launch.padded:  # never written, and its start tells whose memory it lies in
                layout[at] = 1, False, layout[at][2]
        starts = commas(addresses[buffer.lead] for buffer in tensors)
        source.require(f"{source.constant(functools.partial(apart, layout))}({starts})")


# Outputs.


def _allocations(source: Source, launch: Launch) -> tuple[list[str], dict[int, str]]:
    """Lines that make the new tensors, and for each new storage the variable of a tensor that starts it."""
    constant, lines, targets = source.constant, [], {}
    for number, fresh in launch.fresh.items():
        allocate = constant(dynamo.allocator(fresh.device))
        (variable, first), *others = fresh.tensors.items()
        fills = first.end == fresh.nbytes and not (first.offset or first.conj or first.neg)
        if fills and not others:
            targets[number] = variable
            lines.append(f"{variable} = {allocate}(*{constant((first.sizes, first.strides, first.dtype))})")
            continue
        base = targets[number] = source.variable()
        dtype = first.dtype if fresh.nbytes % first.dtype.itemsize == 0 else torch.uint8
        lines.append(f"{base} = {allocate}(*{constant(((fresh.nbytes // dtype.itemsize,), (1,), dtype))})")
        lines += [
            f"{variable} = {_window_on(source, base, dtype, window)}" for variable, window in fresh.tensors.items()
        ]
        if 2 * max(_payload_nbytes(window) for window in fresh.tensors.values()) < fresh.nbytes:
            lines.append(f"{constant(_note_partial)}({constant(launch.partial_outputs)}, {base}, {number})")
    return lines, targets


def _payload_nbytes(window: Window) -> int:
    return torch.Size(window.sizes).numel() * window.dtype.itemsize


def _note_partial(known: dict[weakref.ref[torch.UntypedStorage], int], base: Tensor, twin: int) -> None:
    """A small view of a large storage is worth showing in `liveness()`, which sees nothing else of a replay."""
    if len(known) < 1024:
        known[weakref.ref(base.untyped_storage(), known.pop)] = twin


def _window_on(source: Source, base: str, dtype: torch.dtype, window: Window) -> str:
    if window.dtype != dtype or window.conj or window.neg:
        return f"{source.constant(window.over)}({base}.untyped_storage())"
    # Detached, or autograd would take it for a view, and forbid writing to it once it has a history.
    return f"{base}.as_strided(*{source.constant((window.sizes, window.strides, window.offset))}).detach()"


def _copying_out(
    source: Source, launch: Launch, tensors: list[Buffer], addresses: dict[Member, str], targets: dict[int, str]
) -> list[str]:
    by_device: dict[torch.device, list[tuple[Copy, str]]] = defaultdict(list)
    for number, fresh in launch.fresh.items():
        if fresh.nbytes:
            copy = Copy((fresh.nbytes,), 1, (1,), (1,), source=launch.address_of(number))
            by_device[fresh.device].append((copy, f"{targets[number]}.data_ptr()"))
    for buffer in tensors:
        for member in buffer.members if buffer.written else ():
            by_device[buffer.device].append((_copy_of(member, buffer, back=True), addresses[member]))
    return [
        f"{source.constant(copier([copy for copy, _ in group], device))}(stream, 0, {commas(a for _, a in group)})"
        for device, group in by_device.items()
    ]
