"""What one call does with the rows of a bucket, in a form that can be compared with a call that has other rows."""

import collections
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from graphtrack.compat import schemas
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording, Site, View
from graphtrack.observe import operators
from graphtrack.observe.observer import Call
from graphtrack.observe.recorder import serial, storage_of
from graphtrack.replay.buckets import Padding
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES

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


class Left(NamedTuple):
    """A tensor in the call's result or in the program's state."""

    shape: tuple[int, ...]
    origin: Origin


@dataclass(slots=True)
class Sample:
    """It holds no tensor."""

    rows: int
    uses: dict[Place, Use]
    left: dict[str, Any]  # by path: a `Left`, or a plain value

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
        return Sample(
            rows, uses, found | {path: Left((*found[path].shape,), origins[n]) for path, n in numbers.items()}
        )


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
    for op in ops:
        reads, writes = [views[at] for at in op.reads], [views[at] for at in op.writes]
        sources, site = {view.storage for view in reads}, None if op.site == caller else op.site
        unfilled = [v.sizes for v in reads if v.dtype.startswith(_INDEX_TYPES) and v.storage not in filled]
        for group in (group for group in (reached, filled) if sources & group):
            group.update(view.storage for view in writes)
        state = [v for v in writes if not dataflow.is_born(storages[v.storage]) and v.storage not in arguments]
        view = next((views[at] for at in op.aliases if views[at].storage in reached), None)
        counts[op.name, site] += 1
        place, used = (op.name, site, counts[op.name, site]), [origins[v.storage] for v in reads + state]
        for written in (v for v in writes if dataflow.is_born(storages[v.storage])):
            bases.setdefault(written.storage, written)
            is_constant = written.storage in results and written.storage not in reached  # and so may be made once
            made = frozenset() if is_constant else frozenset([place])
            origins[written.storage] = used[0] if op.name in COPIES and used else made
        fixed = [(v.sizes, v.offset if storages[v.storage].origin == "external" else None) for v in state]
        yield place, Use(
            listing[op.step], [v.sizes for v in reads], [v.sizes for v in writes],
            [v.storage in needed for v in writes], used, fixed, unfilled, view, view and bases.get(view.storage),
            not sources.isdisjoint(reached), sources <= arguments,
        )  # fmt: skip
