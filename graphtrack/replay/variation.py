"""Which dimensions of which arguments vary from call to call, and the `buckets` that would pad them."""

import collections
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from graphtrack.replay import advice
from graphtrack.replay.buckets import leaves
from graphtrack.replay.state.snapshot import Subject

_MOST_LEAVES = 64  # of one argument
_NAMED = 3


class Variation:
    def __init__(self) -> None:
        self._ranges: dict[tuple[str, int], tuple[int, int]] = {}  # the least and greatest size, by path and dimension
        self._last: dict[str, tuple[int, ...]] = {}

    def note_call(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = [*((subject.parameter(at), value) for at, value in enumerate(args)), *kwargs.items()]
        found = (itertools.islice(leaves(value, name), _MOST_LEAVES) for name, value in named[subject.is_method :])
        tensors = ((path, value) for path, value in itertools.chain(*found) if isinstance(value, Tensor))
        self.note({path: tuple(tensor.shape) for path, tensor in tensors if not tensor.is_nested})

    def note(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._last, before = dict(shapes), self._ranges
        self._ranges = {
            (path, dim): (min(known := (size, *before.get((path, dim), ()))), max(known))
            for path, shape in shapes.items()
            for dim, size in enumerate(shape)
        }

    def _varying(self) -> dict[tuple[str, int], tuple[int, int]]:
        return {place: sizes for place, sizes in self._ranges.items() if sizes[0] != sizes[1]}

    def describe(self) -> str:
        """Such as "dimension 1 of `ids`, `mask` goes from 3 to 40". Empty if no size varies."""
        paths: dict[tuple[int, int, int], list[str]] = {}
        for (path, dim), sizes in self._varying().items():
            paths.setdefault((dim, *sizes), []).append(path)
        return "; ".join(
            f"dimension {dim} of {_listed(own)} goes from {least} to {most}"
            for (dim, least, most), own in itertools.islice(paths.items(), _NAMED)
        )

    def remedy(self) -> str:
        if not (varying := self._varying()):
            return "Keep the arguments' dtypes, strides and structure, and torch's modes, the same from call to call."
        ((dim, _),) = collections.Counter(dim for _, dim in varying).most_common(1)
        least, most = next(sizes for (_, own), sizes in varying.items() if own == dim)
        paths = [path for (path, own), sizes in varying.items() if own == dim and sizes == (least, most)]
        sizes = [1 << n for n in range(max(least - 1, 0).bit_length(), (most - 1).bit_length() + 1)][-4:]
        by_default = [path for path, shape in self._last.items() if path.isidentifier() and len(shape) > dim]
        if paths != by_default or any("label" in path for path in paths):
            text = f"Pad to a few sizes. {advice.for_filling(sizes, dim, paths)}"
        else:
            text = f"Pad to a few sizes, with `buckets={json.dumps({'sizes': sizes, 'dim': dim} if dim else sizes)}`."
        return text + " That pads one size: keep the others fixed." * (len(paths) < len(varying))


def _listed(paths: Iterable[str]) -> str:
    quoted = [f"`{path}`" for path in paths]
    return ", ".join(quoted[:_NAMED]) + (f" and {len(quoted) - _NAMED} more" if quoted[_NAMED:] else "")
