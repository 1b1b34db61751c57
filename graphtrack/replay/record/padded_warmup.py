"""Which calls are padded, and which warm-ups a bucket needs.

The first is not padded, so that it has eager's effects whatever padding would do.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import dataflow
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.replay.buckets import Buckets, Padding, leaves
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.survey import Survey, Unpaddable
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.snapshot import Snapshot, Subject


class Padder:
    """Pads one wrapper's calls, until that is found to be wrong. `tell` warns once for each cause."""

    def __init__(
        self, subject: Subject, buckets: Buckets | None, shared: frozenset[str], tell: Callable[[str, Obstacle], None]
    ) -> None:
        self.subject, self._given, self._buckets, self._shared, self._tell = subject, buckets, buckets, shared, tell

    def reset(self) -> None:
        self._buckets = self._given

    def padding(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Padding | None:
        if self._buckets is None:
            return None
        named: list[tuple[int | str, str, Any]] = [(at, self.subject.parameter(at), v) for at, v in enumerate(args)]
        padding = self._buckets.padding(named + [(key, key, v) for key, v in kwargs.items()], self._shared)
        if padding is None or padding.fills:
            return padding
        remedy = """Name each tensor to pad in "fill", by its path if it is inside an argument: `batch['ids']`."""
        self._tell("is not padded", Obstacle("`buckets` finds no tensor to pad among its arguments", remedy))
        return None

    def stop(self, error: Unpaddable) -> None:
        self._buckets = None
        self._tell("is not padded", error.bare())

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
        self._given = Given.of(padding, self.real)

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
        try:
            survey = earlier.survey if earlier else None
            note(warmup, survey, self._given, recorder, result, after, compiles=self._hints.names.traced)
        except Unpaddable as error:
            self._padder.stop(error)
        return self._hints.snapshot(self._before.args.value, self._before.kwargs.value)


def _is_short(survey: Survey | None, padding: Padding) -> bool:
    """A call that fills its bucket does not show which sizes come from the rows."""
    return survey is not None and survey.rows < padding.size


def suffices(warmup: Warmup, padding: Padding | None, *, compiles: bool) -> bool:
    """cuDNN's benchmark and a compiled callee prepare for each shape, which they cannot do in a capture."""
    if padding is None:
        return True
    if not _is_short(warmup.survey, padding):
        return padding.rows == padding.size
    tunes = compiles or (torch.backends.cudnn.benchmark and warmup.device.type == "cuda")
    return warmup.is_padded or not (tunes and may_pad(warmup.survey, padding))


def may_pad(survey: Survey | None, padding: Padding | None) -> bool:
    return survey is not None and padding is not None and survey.leaves_no_rows and _is_short(survey, padding)


def covered(warmup: Warmup, padding: Padding | None) -> Padding | None:
    """With the row counts that a graph can serve, given what is known."""
    if padding is None or _is_short(warmup.survey, padding):
        return padding
    return dataclasses.replace(padding, fewest=padding.size)


class Given(NamedTuple):
    """The arguments of a warm-up that is not padded, before it runs."""

    padding: Padding
    padded: list[Tensor]  # those that would have been
    contents: list[tuple[str, int]]

    @staticmethod
    def of(padding: Padding, real: Snapshot) -> "Given":
        return Given(padding, padding.tensors(real.args.value, real.kwargs.value), _contents(padding, real))


def _contents(padding: Padding, snapshot: Snapshot) -> list[tuple[str, int]]:
    """Of the arguments that padding copies."""
    roots = [(snapshot.kwargs if isinstance(key, str) else snapshot.args).value[key] for key, _ in padding.fills]
    return [(path, id(leaf)) for path, leaf in leaves(roots, "")]


def note(
    warmup: Warmup,
    earlier: Survey | None,
    given: Given,
    recorder: Recorder,
    result: Any,
    after: Snapshot,
    *,
    compiles: bool,
) -> None:
    """Give a warm-up its survey. Raises `Unpaddable`."""
    padding, padded, contents = given
    warmup.upload_nbytes *= -(-padding.size // padding.rows)
    if padding.rows == padding.size:
        warmup.survey, warmup.is_padded = earlier, True
        return
    survey = warmup.survey = Survey.of(padding, padded, recorder.recording, warmup.mixed, result, after)
    written = dataflow.written(recorder.recording) & {serial(tensor.untyped_storage()) for tensor in padded}
    if written or contents != _contents(padding, after):
        survey.leaves_no_rows = False  # a padded call would change a copy
    survey.check_writes(padding)
    if compiles and not survey.leaves_no_rows:
        cause = "a compiled callee needs a real padded call, which would leave padding in its state or its arguments"
        raise Unpaddable(cause, "Return what it stores.")
