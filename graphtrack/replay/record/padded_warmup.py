"""Which calls are padded, and which warm-ups a bucket needs.

The first is not padded, so that it has eager's effects whatever padding would do.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording
from graphtrack.observe.recorder import Recorder
from graphtrack.observe.sites import is_installed, is_library
from graphtrack.replay import advice
from graphtrack.replay.buckets import Buckets, Padding, leaves
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.row_mixing import GIVE_A_FILL
from graphtrack.replay.record.row_sample import Listing, Sample, number_of
from graphtrack.replay.record.rules import RAISED
from graphtrack.replay.record.survey import Survey, Unpaddable, appended
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.replay.state.snapshot import Snapshot, Subject

_SIZES = frozenset(("len", "shape", "size", "numel", "nelement", "nbytes"))


class Padder:
    """Pads one wrapper's calls, until that is found to be wrong. `tell` warns once for each cause."""

    def __init__(
        self, subject: Subject, buckets: Buckets | None, shared: frozenset[str], tell: Callable[[str, Obstacle], None]
    ) -> None:
        self.subject, self._given, self._buckets, self._shared, self._tell = subject, buckets, buckets, shared, tell
        self._padded_names: list[str] = []  # of the last call's arguments

    def reset(self) -> None:
        self._buckets = self._given

    def padding(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Padding | None:
        if self._buckets is None:
            return None
        named: list[tuple[int | str, str, Any]] = [(at, self.subject.parameter(at), v) for at, v in enumerate(args)]
        named += [(key, key, v) for key, v in kwargs.items()]
        padding = self._buckets.padding(named, self._shared)
        if padding is None or padding.fills:
            self._padded_names = [name for key, name, _ in named if padding and (key, ()) in padding.fills]
            return padding
        found = (leaf for _, name, value in named[self.subject.is_method :] for leaf in leaves(value, name))
        sizes, dim = self._buckets.sizes, self._buckets.dim
        paths = (path for path, leaf in found if isinstance(leaf, Tensor) and leaf.dim() > dim)
        remedy = "Pass it a tensor with that dimension, or leave `buckets` out."
        if some := [*itertools.islice(paths, 8)]:
            remedy = advice.for_filling(sizes, dim, some)
        self._tell("is not padded", Obstacle("`buckets` finds no tensor to pad among its arguments", remedy))
        return None

    def stop(self, error: Unpaddable) -> None:
        if error.only_one_row and self._buckets is not None:
            self._buckets = dataclasses.replace(self._buckets, sizes=tuple(sorted({1, *self._buckets.sizes})))
        else:
            if error.remedy == GIVE_A_FILL and self._given is not None:
                error.remedy = advice.for_filling(self._given.sizes, self._given.dim, self._padded_names)
            self._buckets = None
            self._tell("is not padded", error.bare())

    def stops_for(self, obstacle: Obstacle, padding: Padding | None) -> bool:
        """Whether padded rows may have failed a capture. A padded warm-up would then raise the same error for real."""
        is_error = obstacle.cause.startswith(RAISED) and not obstacle.out_of_memory
        if not is_error or padding is None or padding.rows == padding.size:
            return False
        remedy = 'If padded rows are the cause, give a "fill" that it accepts.'
        self.stop(Unpaddable(f"with padded rows, {obstacle.cause}", remedy, site=obstacle.site, stack=obstacle.stack))
        return True

    def note_split(self) -> None:
        if self._buckets is not None:
            cause = "it is split, and only a whole call can be padded"
            self._tell("is not padded", Obstacle(cause, "Remove what `explain()` says splits it, or pad it yourself."))

    def note_capture(self, warmup: Warmup) -> None:
        if warmup.survey is not None and warmup.survey.doubt is not None:
            self._tell("is padded, which may change its result", warmup.survey.doubt)


class PaddedWarmup:
    """One warm-up of a call in a bucket. `before` has the padded arguments, and `real` those that it runs on.

    They are the same only if `survey`, of an earlier warm-up that was not padded, shows that to be safe.
    """

    def __init__(
        self, padder: Padder, padding: Padding, survey: Survey | None, hints: Hints, before: Snapshot,
        args: tuple[Any, ...], kwargs: dict[str, Any],
    ) -> None:  # fmt: skip
        self._padder, self._padding, self._hints, self._before = padder, padding, hints, before
        self._survey = survey if _may_pad(survey, padding) else None
        self.real = before if self._survey else hints.snapshot(args, kwargs)
        self.is_sample = self._survey is None and padding.rows < padding.size
        self._padded = padding.tensors(self.real.args.value, self.real.kwargs.value)  # or those that would have been
        tensors = (slot for slot in self.real.of_kind(Kind.TENSOR, Kind.SAME) if isinstance(slot.value, Tensor))
        self._paths = [(slot.path, number_of(slot.value)) for slot in tensors]  # padding parts `labels` from `ids`
        self._contents = _contents(padding, self.real)

    def cut(self, result: Any, warmup: Warmup) -> Any:
        """The call's result, as eager would give it."""
        if self._survey is None:
            return result
        warmup.survey, warmup.is_padded = self._survey, True
        try:
            return self._padding.cut(result, self._survey.cuts(self._padding, result, []))
        except Unpaddable as error:
            self._padder.stop(error)
            raise GraphtrackError(error.describe(f"`{self._padder.subject.name}` ran on padded arguments")) from None

    def finish(
        self, warmup: Warmup, earlier: Warmup | None, recorder: Recorder, result: Any, after: Snapshot
    ) -> Snapshot:
        """Survey a call that was not padded. Returns the slots that it left, with the padded arguments."""
        if self._survey is not None:
            return after
        padding, survey = self._padding, earlier.survey if earlier else None
        warmup.upload_nbytes *= -(-padding.size // padding.rows)
        if warmup.listing is None:
            warmup.survey, warmup.is_padded = survey, True
        else:
            listing, warmup.listing = warmup.listing, None
            warmup.survey = survey if survey and padding.rows not in survey.served else Survey(padding)
            try:
                self._add_sample(warmup.survey, recorder.recording, listing, result, after)
            except Unpaddable as error:
                self._padder.stop(error)
        return self._hints.snapshot(self._before.args.value, self._before.kwargs.value)

    def _add_sample(self, survey: Survey, recording: Recording, listing: Listing, result: Any, after: Snapshot) -> None:
        padding, names, state = self._padding, self._hints.names, [*_state(after)]
        paths = [*self._paths, *((slot.path, number_of(slot.value)) for slot in after.of_kind(Kind.TENSOR))]
        left = [*leaves(result, "result"), *((path, leaf) for _, path, leaf in state)]
        sample = Sample.of(padding, padding.rows, self._padded, recording, listing, paths, left)
        born = dataflow.survivors(recording)
        stores_rows = any(
            isinstance(leaf, Tensor) and slot.key != "grad" and number_of(leaf) in born and padding.rows in leaf.shape
            for slot, _, leaf in state
        )
        is_written = not dataflow.written(recording).isdisjoint(map(number_of, self._padded))
        changes_a_copy = is_written or self._contents != _contents(padding, after)
        survey.leaves_no_rows &= not (stores_rows or changes_a_copy or _writes_rows(sample, after))
        if names.traced and not survey.leaves_no_rows:
            cause = (
                "a compiled callee needs a real padded call, which would leave padding in its state or its arguments"
            )
            raise Unpaddable(cause, "Return what it stores.")
        own = (code for code in list(names.codes.values()) if not is_library(code.co_filename))
        reads_sizes = any(not _SIZES.isdisjoint(c.co_names) and not is_installed(c.co_filename) for c in own)
        survey.add(sample, reads_sizes=reads_sizes)


def suffices(warmup: Warmup, padding: Padding | None, *, compiles: bool) -> bool:
    """cuDNN's benchmark and a compiled callee prepare for each shape, which they cannot do in a capture."""
    if padding is None:
        return True
    if warmup.survey is None or padding.rows not in warmup.survey.served:
        return padding.rows == padding.size
    tunes = compiles or (torch.backends.cudnn.benchmark and warmup.device.type == "cuda")
    return warmup.is_padded or not (tunes and _may_pad(warmup.survey, padding))


def _may_pad(survey: Survey | None, padding: Padding) -> bool:
    return survey is not None and bool(survey.samples) and survey.leaves_no_rows and padding.rows in survey.served


def covered(warmup: Warmup, padding: Padding | None) -> Padding | None:
    """With the row counts that a graph can serve."""
    if padding is None:
        return None
    survey = warmup.survey
    return dataclasses.replace(padding, served=survey.served if survey and survey.samples else {padding.size})


def _contents(padding: Padding, snapshot: Snapshot) -> list[tuple[str, int]]:
    """Of the arguments that padding copies."""
    roots = [(snapshot.kwargs if isinstance(key, str) else snapshot.args).value[key] for key, _ in padding.fills]
    return [(path, id(leaf)) for path, leaf in leaves(roots, "")]


def _state(snapshot: Snapshot) -> Iterator[tuple[Slot, str, Any]]:
    for slot in (slot for slot in snapshot.slots if slot.parent is not None and not slot.children):
        if slot.kind is Kind.LAZY and not slot.append_only:  # a capture would give slots to what the call stores there
            continue
        for path, leaf in appended(slot.path, slot.value) if slot.append_only else leaves(slot.value, slot.path):
            yield slot, path, leaf


def _writes_rows(sample: Sample, after: Snapshot) -> bool:
    """Whether the call writes a region of its state that may be as long as its rows."""
    rows, uses = sample.rows, sample.uses.values()
    whole = {tuple(s.value.shape) for s in after.of_kind(Kind.TENSOR) if rows not in s.value.shape or not s.argument}
    regions = [shape for use in uses for shape, _ in use.state if shape not in whole]
    regions += [shape for use in uses if use.state for shape in use.unfilled]
    return any(rows in shape for shape in regions)
