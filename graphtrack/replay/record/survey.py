"""What padding does to a call, found by comparing a real call that has fewer rows with one that fills the bucket."""

import collections
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording, Site
from graphtrack.observe.recorder import serial, storage_of
from graphtrack.replay.buckets import Cuts, Padding, leaves
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.journal import Assignment
from graphtrack.replay.record.rules import Mixing
from graphtrack.replay.state.slots import Kind
from graphtrack.replay.state.snapshot import Snapshot

Shape = tuple[int, ...]
Place = tuple[str, Site | None, int]  # an op's name, its line, and how often that has come before
_INDEX_TYPES = ("int", "uint", "bool")
_INDEXED = re.compile(r"aten\._?(index|scatter|put|masked_scatter)")
_APPENDED = 16  # of the items at the end of a list


class Unpaddable(Obstacle):
    """The function can be graphed, but only for each size on its own."""


class _Use(NamedTuple):
    """One op's tensors."""

    reads: list[Shape]
    result: Shape | None  # of the first tensor that it writes
    state: list[tuple[Shape, int | None]]  # what it writes of tensors from outside the call, with fixed offsets
    unfilled: list[Shape]  # the integers that it reads, unless they come from integers that the user gave a fill for
    view: tuple[Shape, int] | None  # that it makes of padded rows, with its offset
    reads_rows: bool
    sums_argument: bool


def _uses(recording: Recording, padded: Collection[Tensor], *, has_fill: bool) -> dict[Place, _Use]:
    views, storages = {v.id: v for v in recording.views}, {s.id: s for s in recording.storages}
    starts = {serial(tensor.untyped_storage()): int(tensor.storage_offset()) for tensor in padded}
    reached = set(starts)
    filled = {serial(t.untyped_storage()) for t in padded if has_fill and not t.is_floating_point()}
    found, counts = {}, collections.Counter[tuple[str, Site | None]]()
    for op in recording.ops:
        reads, writes = [views[at] for at in op.reads], [views[at] for at in op.writes]
        sources = {view.storage for view in reads}
        unfilled = [v.sizes for v in reads if v.dtype.startswith(_INDEX_TYPES) and v.storage not in filled]
        for group in (group for group in (reached, filled) if sources & group):
            group.update(view.storage for view in writes)
        outside = (v for v in writes if not dataflow.is_born(storages[v.storage]) and v.storage not in starts)
        alias = next((views[at] for at in op.aliases if views[at].storage in reached), None)
        counts[op.name, op.site] += 1
        found[op.name, op.site, counts[op.name, op.site]] = _Use(
            [view.sizes for view in reads],
            writes[0].sizes if writes else None,
            [(v.sizes, v.offset if storages[v.storage].origin == "external" else None) for v in outside],
            unfilled,
            None if alias is None else (alias.sizes, alias.offset - starts.get(alias.storage, 0)),
            not sources.isdisjoint(reached),
            op.name.startswith("aten.sum.") and sources <= starts.keys(),
        )
    return found


def _sizes(found: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    return {path: tuple(leaf.shape) if isinstance(leaf, Tensor) else leaf for path, leaf in found}


def _appended(path: str, items: Any) -> Iterator[tuple[str, Any]]:
    for back, item in enumerate([*items][: -_APPENDED - 1 : -1], 1):
        yield from leaves(item, f"{path}[-{back}]")


def _stored(made: Assignment) -> Iterator[tuple[str, Any]]:
    path = made.container.path
    if made.container.append_only:
        return _appended(path, made.new)
    if made.slot is not None or isinstance(made.key, slice):
        return leaves(made.new, made.slot.path if made.slot else path)
    return leaves(made.new, f"{path[5:-1]}.{made.key}" if path.startswith("vars(") else f"{path}[{made.key!r}]")


@dataclass(slots=True)
class Survey:
    """Of a warm-up with no padding."""

    rows: int
    uses: dict[Place, _Use]
    mixed: list[Mixing]
    sizes: dict[str, Any]  # by path, in the result and in the state: a tensor's shape, or a number
    leaves_no_rows: bool  # a real padded call would leave none of its padding in the program's state
    doubt: Obstacle | None = None  # where padded rows change the result, once a capture has shown that

    @staticmethod
    def of(
        padding: Padding, padded: list[Tensor], recording: Recording, mixed: list[Mixing],
        result: Any, after: Snapshot,
    ) -> "Survey":  # fmt: skip
        sizes, born, rows = _sizes(leaves(result, "result")), dataflow.survivors(recording), padding.rows
        uses = _uses(recording, padded, has_fill=padding.buckets.fill is not None)
        whole = {
            tuple(slot.value.shape)
            for slot in after.of_kind(Kind.TENSOR)
            if rows not in slot.value.shape or not slot.argument
        }
        regions = [shape for use in uses.values() for shape, _ in use.state if shape not in whole]
        regions += [shape for use in uses.values() if use.state for shape in use.unfilled]
        stores_rows = any(rows in shape for shape in regions)
        for slot in (slot for slot in after.slots if slot.parent is not None and not slot.children):
            found = [*(_appended(slot.path, slot.value) if slot.append_only else leaves(slot.value, slot.path))]
            sizes |= _sizes(iter(found))
            long = (leaf for _, leaf in found if isinstance(leaf, Tensor) and storage_of(leaf) and rows in leaf.shape)
            stores_rows |= slot.key != "grad" and any(serial(tensor.untyped_storage()) in born for tensor in long)
        return Survey(rows, uses, mixed, sizes, not stores_rows)

    def check_writes(self, padding: Padding) -> None:
        """Raises `Unpaddable` where this call alone shows that padded rows would change the program's state."""
        for (name, site, _), use in self.uses.items():
            is_blind = _INDEXED.match(name) and any(self.rows in shape for shape in use.unfilled)
            if use.state and use.reads_rows and (padding.buckets.fill is None or is_blind):
                raise _writes_state(name, site)

    def compare(self, padding: Padding, padded: list[Tensor], recording: Recording, mixed: list[Mixing]) -> None:
        """With a padded capture's ops. Raises `Unpaddable`, or notes a `doubt`."""
        has_fill, doubts = padding.buckets.fill is not None, []
        for place, use in _uses(recording, padded, has_fill=has_fill).items():
            name, site, _ = place
            if (real := self.uses.get(place)) is None:
                if use.state and self.rows > 1:  # one row often takes other ops
                    raise _writes_state(name, site)
                continue
            for (shape, offset), (real_shape, real_offset) in zip(use.state, real.state, strict=False):
                moved = offset != real_offset and None not in (offset, real_offset)
                if shape != real_shape or moved or use.unfilled != real.unfilled:
                    raise _writes_state(name, site)
            if use.view and real.view and use.view[0] == real.view[0] and use.view[1] != real.view[1]:
                doubts.append(Obstacle("an index from the end may pick a padded row", _BY_LENGTH, site=site))
            is_reduced = use.reads != real.reads and use.result is not None and use.result == real.result
            if is_reduced and use.reads_rows and not has_fill and not use.sums_argument:
                doubts.append(_reduces(name, site))
        for (name, site, extent), real_op in zip(mixed, self.mixed, strict=False) if not has_fill else ():
            doubts += [_reduces(name, site)] if (name, site) == real_op[:2] and extent != real_op[2] else []
        self.doubt = next(iter(doubts), None)

    def cuts(self, padding: Padding, result: Any, assignments: list[Assignment]) -> Cuts:
        """Of a padded call: the dimensions to cut back. Raises `Unpaddable` if that would not give eager's values."""
        cuts: dict[int, tuple[int, ...]] = dict.fromkeys(padding.kept(result), ())
        for path, leaf in [*leaves(result, "result"), *(item for made in assignments for item in _stored(made))]:
            if not isinstance(leaf, Tensor):
                if (real := self.sizes.get(path, leaf)) != leaf and real == real:
                    raise Unpaddable(f"the number `{path}` would count padded rows", "Compute it outside.")
            elif id(leaf) not in cuts:
                cuts[id(leaf)] = self._long_dims(path, tuple(leaf.shape), padding.size)
        return {key: dims for key, dims in cuts.items() if dims}

    def _long_dims(self, path: str, shape: Shape, size: int) -> tuple[int, ...]:
        real = self.sizes.get(path)
        if real is None and size not in shape and not path.startswith("result"):
            return ()
        if isinstance(real, tuple) and len(real) == len(shape):
            dims = tuple(dim for dim in range(len(shape)) if shape[dim] != real[dim])
            if all((real[dim], shape[dim]) == (self.rows, size) for dim in dims):
                return dims
        cause = f"`{path}` would have the shape {list(shape)}, whose padding cannot be cut off"
        raise Unpaddable(cause, "Keep the padded dimension as it is, and reshape outside the function.")


_BY_LENGTH = "Pass the real length in a tensor, and index with that."


def _writes_state(name: str, site: Site | None) -> Unpaddable:
    remedy = 'Write through an index that is an argument, and give it a spare slot in "fill".'
    return Unpaddable(f"padded rows would reach a write to its state (`{name}`)", remedy, site=site)


def _reduces(name: str, site: Site | None) -> Obstacle:
    remedy = 'Give each padded argument a "fill" that leaves the result alone, such as -100 for labels.'
    return Obstacle(f"rows of zeros reach a reduction (`{name}`)", remedy, site=site)
