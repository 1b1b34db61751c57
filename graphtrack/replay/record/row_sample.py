"""What one call does with the rows of a bucket, in a form that can be compared with a call that has other rows."""

import collections
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtrack.compat import schemas
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording, Site, View
from graphtrack.observe import operators
from graphtrack.observe.observer import Call
from graphtrack.observe.recorder import serial, storage_of
from graphtrack.replay.buckets import Padding
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES
from graphtrack.replay.state.slots import is_value
from graphtrack.replay.state.snapshot import Snapshot

Place = tuple[str, Site | None, int]  # an op's name, its line, and how often that has come before
Origin = frozenset[Any]  # each way to name where a tensor's values come from; none, if that is not known
Listing = dict[int, dict[str, Any]]  # the arguments of a call's ops, by step
COPIES = ("aten.clone.default", "aten._to_copy.default")  # layouts and autocast's cache decide whether these run
_INDEX_TYPES = ("int", "uint", "bool")


class Shape(tuple[int, ...]):
    """A tensor, among an op's arguments."""


def arguments_of(call: Call) -> dict[str, Any]:
    """By name, with defaults, and with no tensor kept. Empty unless the op is ATen's."""
    if call.name == operators.LITERAL and (made := call.args[0]).is_cpu and made.nbytes <= MAX_VALUE_NBYTES:
        return {"value": made.tolist()} if made.untyped_storage().resizable() else {}  # numpy's memory is an input
    return {name: _without_tensors(value) for name, value in schemas.bind(call.name, call.args, call.kwargs).items()}


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_without_tensors, value)]
    if isinstance(value, Tensor):
        return Shape(() if value.is_nested else value.shape)
    return value if isinstance(value, int | float | complex | str | None) else type(value)


class Use(NamedTuple):
    """One op."""

    arguments: dict[str, Any]
    reads: list[tuple[int, ...]]
    results: list[tuple[int, ...]]
    needed: list[bool]  # of each of those: whether the call's result or the program's state depends on it
    origins: list[Origin]  # of what it reads, and of the state that it writes
    state: list[tuple[tuple[int, ...], int | None]]  # what it writes of tensors from outside, with fixed offsets
    unfilled: list[tuple[int, ...]]  # the integers that it reads, unless they come from integers with a fill
    view: View | None  # that it makes of the rows
    base: View | None  # as which that view's storage was first seen
    reads_rows: bool
    reads_only_arguments: bool
    has_only_given_indices: bool  # it reads integers, and all of them come from the padded arguments
    short_reads: list[int]  # the lengths of the slices among its operands that stop before the end, as `x[:-1]` does
    short_writes: list[int]


class _ShortSlice(NamedTuple):
    view: View
    dim: int
    whole: int  # the length of what it was cut from

    @staticmethod
    def of(view: View, given: dict[str, Any]) -> "_ShortSlice | None":
        dim = given["dim"] % len(view.sizes)
        start, _, step = slice(given["start"], given["end"], given["step"]).indices(whole := given["self"][dim])
        is_short = view.strides[dim] and start + view.sizes[dim] * step < whole
        return _ShortSlice(view, dim, whole) if is_short else None

    def covers(self, other: View) -> bool:
        """Whether `other`, on the same storage, is the slice or a view of it that keeps that dimension."""
        own, stride = self.view, self.view.strides[self.dim]
        if (other.offset, math.prod(other.sizes)) == (own.offset, math.prod(own.sizes)):
            return True
        starts_alike = (other.offset // stride - own.offset // stride) % self.whole == 0
        return starts_alike and (own.sizes[self.dim], stride) in zip(other.sizes, other.strides, strict=True)


class Left(NamedTuple):
    """A tensor in the call's result or in the program's state."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: Origin


@dataclass(slots=True)
class Sample:
    """It holds no tensor."""

    rows: int
    uses: dict[Place, Use]
    left: dict[str, Any]  # by path: a `Left`, or a plain value
    held: dict[str, Any] = field(default_factory=dict)  # before the call, by path: `Tensor`, or a plain value
    stored: tuple[str, ...] = ()  # the paths at which the call assigned

    @staticmethod
    def of(
        padding: Padding, rows: int, padded: Collection[Tensor], recording: Recording, listing: Listing,
        paths: Iterable[tuple[str, int]], left: Iterable[tuple[str, Any]],
    ) -> "Sample":  # fmt: skip
        """`paths` are those of the tensors from outside, with the serial numbers of their storages."""
        found, outside = dict(left), dataflow.inputs(recording)
        origins: dict[int, Origin] = collections.defaultdict(frozenset)
        for path, number in (pair for pair in paths if pair[1] in outside):
            origins[number] |= {path, number}
        numbers = {path: number_of(leaf) for path, leaf in found.items() if isinstance(leaf, Tensor)}
        results = outside | dataflow.survivors(recording)
        uses = dict(_uses(padding, padded, recording, listing, origins, results))
        tensors = {path: Left((*found[path].shape,), found[path].dtype, origins[n]) for path, n in numbers.items()}
        return Sample(rows, uses, found | tensors)

    def note_stores(self, before: Snapshot, paths: Iterable[str]) -> None:
        self.held = {path: Tensor if isinstance(value, Tensor) else value for path, value in holdings(before).items()}
        self.stored = tuple(paths)


def holdings(snapshot: Snapshot) -> dict[str, Any]:
    """The tensors and plain values that Python code could replace, by path."""
    slots = (slot for slot in snapshot.slots if slot.step in ("item", "attr") and slot.key != "grad")
    return {slot.path: slot.value for slot in slots if isinstance(slot.value, Tensor) or is_value(slot.value)}


def number_of(tensor: Tensor) -> int:
    return 0 if (storage := storage_of(tensor)) is None else serial(storage)


def _uses(
    padding: Padding, padded: Collection[Tensor], recording: Recording, listing: Listing, origins: dict[int, Origin],
    results: set[int],
) -> Iterator[tuple[Place, Use]]:  # fmt: skip
    views, storages = {v.id: v for v in recording.views}, {s.id: s for s in recording.storages}
    ops, caller = [op for op in recording.ops if op.step in listing], recording.captures[0].site
    needed = results | {views[at].storage for op in dataflow.needed_ops(recording, ops, (), results) for at in op.reads}
    bases = {number_of(t): View(0, 0, "", 0, (*t.shape,), t.stride(), int(t.storage_offset())) for t in padded}
    arguments, reached = set(bases), set(bases)
    filled = {number_of(t) for t in padded if padding.buckets.fill is not None and not t.is_floating_point()}
    counts = collections.Counter[tuple[str, Site | None]]()
    short = collections.defaultdict[int, list[_ShortSlice]](list)  # by storage

    def lengths(operands: list[View]) -> list[int]:
        found = (next((s for s in short[view.storage] if s.covers(view)), None) for view in operands)
        return [each.view.sizes[each.dim] for each in found if each]

    for op in ops:
        reads, writes = [views[at] for at in op.reads], [views[at] for at in op.writes]
        sources, site = {view.storage for view in reads}, None if op.site == caller else op.site
        unfilled = [v.sizes for v in reads if v.dtype.startswith(_INDEX_TYPES) and v.storage not in filled]
        indices = {v.storage for v in reads if v.dtype.startswith("int")} - {v.storage for v in writes}
        for made in (views[at] for at in op.aliases if op.name == "aten.slice.Tensor"):
            short[made.storage] += filter(None, [_ShortSlice.of(made, listing[op.step])])
        for group in (group for group in (reached, filled) if sources & group):
            group.update(view.storage for view in writes)
        state = [v for v in writes if not dataflow.is_born(storages[v.storage]) and v.storage not in arguments]
        view = next((views[at] for at in op.aliases if views[at].storage in reached), None)
        counts[op.name, site] += 1
        place, used = (op.name, site, counts[op.name, site]), [origins[v.storage] for v in reads + state]
        for written in (v for v in writes if dataflow.is_born(storages[v.storage])):
            bases.setdefault(written.storage, written)
            is_constant = written.storage in results and written.storage not in reached  # and so may be made once
            origin = frozenset() if is_constant else frozenset([place])
            origins[written.storage] = used[0] if op.name in COPIES and used else origin
        fixed = [(v.sizes, v.offset if storages[v.storage].origin == "external" else None) for v in state]
        yield place, Use(
            listing[op.step], [v.sizes for v in reads], [v.sizes for v in writes],
            [v.storage in needed for v in writes], used, fixed, unfilled, view, view and bases.get(view.storage),
            not sources.isdisjoint(reached), sources <= arguments, bool(indices) and indices <= reached,
            lengths(reads), lengths(writes),
        )  # fmt: skip
