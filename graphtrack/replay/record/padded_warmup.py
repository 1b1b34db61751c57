"""Which calls are padded, and which warm-ups a bucket needs.

The first is not padded, so that it has eager's effects whatever padding would do.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from graphtrack.compat import schemas
from graphtrack.errors import GraphtrackError
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording
from graphtrack.observe.recorder import Recorder
from graphtrack.observe.sites import is_installed, is_library
from graphtrack.replay import advice
from graphtrack.replay.buckets import Buckets, Padding, leaves
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.row_mixing import GIVE_A_FILL
from graphtrack.replay.record.row_sample import Listing, Sample, holdings, number_of
from graphtrack.replay.record.rules import RAISED
from graphtrack.replay.record.same_work import OtherPath, is_trusted
from graphtrack.replay.record.survey import Survey, Unpaddable, another_path, appended, views_a_copy
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.slots import Kind, Slot, same_value
from graphtrack.replay.state.snapshot import Snapshot, Subject

_SIZES = frozenset(("len", "shape", "size", "numel", "nelement", "nbytes"))


class Padder:
    """Pads one wrapper's calls, until that is found to be wrong. `tell` warns once for each cause."""

    def __init__(
        self, subject: Subject, buckets: Buckets | None, shared: frozenset[str], tell: Callable[[str, Obstacle], None]
    ) -> None:
        self.subject, self._given, self._buckets, self._shared, self._tell = subject, buckets, buckets, shared, tell
        self._padded_names: list[str] = []  # of the last call's arguments
        self._other_paths: set[object] = set()  # the lines at which a bucket's capture has differed from its warm-up

    def reset(self) -> None:
        self._buckets, self._other_paths = self._given, set()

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
        if padding is None or padding.rows == padding.size:
            return False
        if isinstance(obstacle, OtherPath):
            if is_repeated := (key := (obstacle.site, padding.size)) in self._other_paths:  # else it may be set-up
                error = another_path(padding.rows, "this line", obstacle.site)
                error.only_one_row = padding.rows == 1
                self.stop(error)
            self._other_paths ^= {key}
            return is_repeated
        if not obstacle.cause.startswith(RAISED) or obstacle.out_of_memory:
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
        self._survey = survey if may_pad(survey, padding) else None
        self.real = before if self._survey else hints.snapshot(args, kwargs)
        self.lists_ops = padding.rows < padding.size and not (self._survey and self._survey.is_judged)
        self._given, self._ends = (args, kwargs), _ends(before)
        self._padded = padding.tensors(self.real.args.value, self.real.kwargs.value)  # or those that would have been
        tensors = (slot for slot in self.real.of_kind(Kind.TENSOR, Kind.SAME) if isinstance(slot.value, Tensor))
        self._paths = [(slot.path, number_of(slot.value)) for slot in tensors]  # padding parts `labels` from `ids`
        self._contents = _contents(padding, self.real)

    def cut(self, result: Any, warmup: Warmup, recording: Recording) -> Any:
        """The call's result, as eager would give it."""
        padding, survey = self._padding, self._survey
        if warmup.transcript is not None:
            warmup.transcript.rows = padding.size if survey else padding.rows
        if survey is None:
            return result
        warmup.survey, warmup.is_padded = survey, True
        listing, warmup.listing = warmup.listing, None
        try:
            for path, leaf in leaves(result, "result"):
                if any(
                    leaf is not copy and number_of(leaf) == number_of(copy)
                    for copy in self._padded
                    if isinstance(leaf, Tensor)
                ):
                    raise views_a_copy(path)
            if listing is not None:  # no capture could show in advance what padding does
                left, kept = [*leaves(result, "result")], padding.kept(result)
                sample = Sample.of(padding, padding.size, self._padded, recording, listing, self._paths, left)
                exempt = {path for path, leaf in left if id(leaf) in kept}
                survey.compare(sample, exempt, ran_compiled=self._hints.names.traced)
            return padding.cut(result, survey.cuts(padding, result, []))
        except Unpaddable as error:
            self._padder.stop(error)
            if self._had_effects(warmup, recording):
                what = f"`{self._padder.subject.name}` ran on padded arguments"
                raise GraphtrackError(error.describe(what)) from None
        return self._padder.subject.call(*self._given)

    def _had_effects(self, warmup: Warmup, recording: Recording) -> bool:
        writes = not dataflow.written(recording).isdisjoint(dataflow.inputs(recording))
        draws = any(op.name.startswith("aten.") and schemas.is_random(schemas.named(op.name)) for op in recording.ops)
        after = self._hints.snapshot(self.real.args.value, self.real.kwargs.value)
        assigns = any(_replaced(self.real, after)) or self._ends != _ends(self.real)
        return writes or draws or assigns or bool(warmup.obstacles)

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
        sample.note_stores(self.real, _replaced(self.real, after))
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
        codes = [code for code in list(names.codes.values()) if not is_library(code.co_filename)]
        if any(map(is_trusted, {code.co_filename for code in codes})):
            codes = [code for code in codes if not is_installed(code.co_filename)]
        reads_sizes = any(not _SIZES.isdisjoint(code.co_names) for code in codes)
        known = {slot.path for slot in self.real.slots}
        # A first call may assign in places that had no slot yet, and so does not show whether it did.
        if not reads_sizes or all(slot.path in known for slot in after.slots if slot.write_only):
            survey.add(sample, reads_sizes=reads_sizes)


def suffices(warmup: Warmup, padding: Padding | None, *, compiles: bool, verifies: bool) -> bool:
    """cuDNN's benchmark and a compiled callee prepare for each shape, which they cannot do in a capture.

    A transcript needs the graph's shapes too, but can wait until a capture has shown padding to be right.
    """
    if padding is None:
        return True
    if warmup.survey is None or padding.rows not in warmup.survey.served:
        return padding.rows == padding.size
    tunes = compiles or (torch.backends.cudnn.benchmark and warmup.device.type == "cuda")
    must_pad = tunes or (verifies and warmup.survey.is_judged)
    return warmup.is_padded or not (must_pad and may_pad(warmup.survey, padding))


def may_pad(survey: Survey | None, padding: Padding) -> bool:
    return survey is not None and bool(survey.samples) and survey.leaves_no_rows and padding.rows in survey.served


def covered(warmup: Warmup, padding: Padding | None) -> Padding | None:
    """With the row counts that a graph can serve."""
    if padding is None:
        return None
    survey = warmup.survey
    return dataclasses.replace(padding, served=survey.served if survey and survey.samples else {padding.size})


def _replaced(before: Snapshot, after: Snapshot) -> Iterator[str]:
    now = holdings(after)
    for path, old in holdings(before).items():
        if (new := now.get(path, old)) is not old and (isinstance(old, Tensor) or not same_value(old, new)):
            yield path


def _ends(snapshot: Snapshot) -> list[tuple[int, int]]:
    """Of its lists and deques, as they are now. An append changes them."""
    lists = (slot.value for slot in snapshot.slots if type(slot.value) in (list, collections.deque))
    return [(len(items), id(items[-1]) if items else 0) for items in lists]


def _contents(padding: Padding, snapshot: Snapshot) -> list[tuple[str, Any]]:
    """Of the arguments that padding copies."""
    roots = [(snapshot.kwargs if isinstance(key, str) else snapshot.args).value[key] for key, _ in padding.fills]
    return [(path, id(leaf) if isinstance(leaf, Tensor) else repr(leaf)) for path, leaf in leaves(roots, "")]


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
