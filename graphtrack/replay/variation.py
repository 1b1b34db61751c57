"""Which dimensions of which arguments vary from call to call, and the `buckets` that would pad them."""

import collections
import itertools
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from graphtrack.replay import advice
from graphtrack.replay.buckets import leaves
from graphtrack.replay.state.snapshot import Subject

_MOST_LEAVES = 64  # of one argument
_NAMED = 3
_CALLS = 8  # that are kept, to see which sizes go together and which arguments come and go
_Place = tuple[str, int]  # a path and a dimension


class Variation:
    def __init__(self) -> None:
        self._ranges: dict[_Place, tuple[int, int]] = {}  # the least and greatest size
        self._latest = collections.deque[dict[_Place, int]](maxlen=_CALLS)
        self._others: set[str] = set()  # the paths that have no tensor, but an array or a list

    def note_call(self, subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = [*((subject.parameter(at), value) for at, value in enumerate(args)), *kwargs.items()]
        named = named[subject.is_method :]
        found = (itertools.islice(leaves(value, name), _MOST_LEAVES) for name, value in named)
        tensors = ((path, value) for path, value in itertools.chain(*found) if isinstance(value, Tensor))
        shapes = {path: tuple(tensor.shape) for path, tensor in tensors if not tensor.is_nested}
        others = {name: value.shape for name, value in named if type(value) is np.ndarray}
        others |= {name: (len(value),) for name, value in named if type(value) in (list, tuple)}
        sizes = {(path, dim): size for path, shape in (shapes | others).items() for dim, size in enumerate(shape)}
        self._latest.append(sizes)
        latest = {place: size for each in self._latest for place, size in each.items()}
        self._ranges = {
            place: (min(known := (size, *self._ranges.get(place, ()))), max(known)) for place, size in latest.items()
        }
        self._others = {path for path, _ in self._ranges if path in others or path in self._others} - shapes.keys()

    def _go_together(self, one: _Place, other: _Place) -> bool:
        return all(sizes[one] == sizes[other] for sizes in self._latest if one in sizes and other in sizes)

    def _varying(self) -> dict[_Place, tuple[int, int]]:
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
        lead = next(place for place in varying if place[1] == dim)
        paths = [path for path, own in varying if own == dim and self._go_together(lead, (path, dim))]
        least, most = min(varying[path, dim][0] for path in paths), max(varying[path, dim][1] for path in paths)
        sizes = [1 << n for n in range(max(least - 1, 0).bit_length(), (most - 1).bit_length() + 1)][-4:]
        others = [path for path in paths if path in self._others]
        by_default = [path for path, own in self._ranges if own == dim and path.isidentifier()]
        by_default = [path for path in by_default if path in others or path not in self._others]
        if paths != by_default or any("label" in path for path in paths):
            text = f"Pad to a few sizes. {advice.for_filling(sizes, dim, paths)}"
        else:
            text = f"Pad to a few sizes, with `buckets={json.dumps({'sizes': sizes, 'dim': dim} if dim else sizes)}`."
        text = f"Make a tensor of {_listed(others)} before the call. " * bool(others) + text
        return text + " That pads one size: keep the others fixed." * (len(paths) < len(varying))


def _listed(paths: Iterable[str]) -> str:
    quoted = [f"`{path}`" for path in paths]
    return ", ".join(quoted[:_NAMED]) + (f" and {len(quoted) - _NAMED} more" if quoted[_NAMED:] else "")
