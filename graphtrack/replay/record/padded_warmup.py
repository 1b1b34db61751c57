"""Which warm-ups a bucket needs. The first is not padded, so that it has eager's effects whatever padding would do."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtrack.liveness import dataflow
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.replay.buckets import Padding, leaves
from graphtrack.replay.record.survey import Survey, Unpaddable
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.snapshot import Snapshot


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
