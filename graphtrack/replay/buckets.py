"""Padding one dimension up to a few sizes, so that many batch sizes share a few graphs."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from graphtrack.errors import GraphtrackError
from graphtrack.replay.pickling import GainsFields

_FORM = '`buckets` must be a list of sizes, or a dict with "sizes" and optionally "dim", "fill" and "keep"'


@dataclass(frozen=True)
class Buckets(GainsFields):
    sizes: tuple[int, ...]
    dim: int = 0
    fill: Mapping[str, complex] | None = None  # by argument; None pads every tensor argument with zeros
    keep: frozenset[int] = frozenset()  # the positions, among the result's tensors, of those that are never cut

    @staticmethod
    def parse(given: Any) -> "Buckets":
        spec = dict(given) if isinstance(given, Mapping) else {"sizes": given}
        if unknown := spec.keys() - {"sizes", "dim", "fill", "keep"}:
            raise GraphtrackError(f"{_FORM}; it has {sorted(map(str, unknown))[0]!r}.")
        sizes, dim, fill, keep = spec.get("sizes"), spec.get("dim", 0), spec.get("fill"), spec.get("keep", ())
        if not _are_integers(sizes, 1) or not sizes:
            raise GraphtrackError(f"{_FORM}; the sizes must be positive integers, not {sizes!r}.")
        if not _are_integers([dim], 0) or not _are_integers(keep, 0):
            raise GraphtrackError(f'{_FORM}; "dim" must be an integer, and "keep" a list of them, none negative.')
        numbers = isinstance(fill, Mapping) and all(isinstance(value, int | float | complex) for value in fill.values())
        if fill is not None and not (numbers and fill):
            raise GraphtrackError(f'{_FORM}; "fill" must map argument names to numbers, not {fill!r}.')
        return Buckets(tuple(sorted(set(sizes))), dim, None if fill is None else dict(fill), frozenset(keep))

    def padding(self, named: Sequence[tuple[int | str, str, Any]], shared: frozenset[str]) -> "Padding | None":
        """How to pad a call, given each argument's position or keyword, name and value. None past the last bucket."""
        fills, rows = {}, {}
        for key, name, value in named:
            has_dim = isinstance(value, Tensor) and value.dim() > self.dim
            if self.fill is None:
                if not has_dim or name in shared:
                    continue
            elif name not in self.fill or value is None:
                continue
            elif not has_dim:
                raise GraphtrackError(f"`buckets` pads dimension {self.dim} of `{name}`, which has no such dimension.")
            fills[key] = _element(name, 0 if self.fill is None else self.fill[name], value.dtype)
            rows[name] = value.shape[self.dim]
        if len(set(rows.values())) > 1:
            sizes = ", ".join(f"`{name}` has {count}" for name, count in rows.items())
            raise GraphtrackError(f'`buckets` pads dimension {self.dim}, where {sizes}. Name those to pad in "fill".')
        count = next(iter(rows.values()), 0)
        at = bisect.bisect_left(self.sizes, count)
        if not count or at == len(self.sizes):
            return None
        return Padding(self, self.sizes[at - 1] + 1 if at else 1, self.sizes[at], count, fills)


def _are_integers(values: Any, least: int) -> bool:
    return isinstance(values, list | tuple | range) and all(type(value) is int and value >= least for value in values)


def _element(name: str, fill: complex, dtype: torch.dtype) -> Tensor:
    try:
        element = torch.tensor(fill, dtype=dtype, device="cpu")
    except (RuntimeError, TypeError, OverflowError):
        element = None
    if element is None or not (dtype.is_floating_point or dtype.is_complex or element.item() == fill):
        raise GraphtrackError(f"`buckets` fills `{name}` with {fill!r}, which {dtype} cannot hold.")
    return element


@dataclass(frozen=True, slots=True)
class Padding:
    """One call's bucket: it takes `fewest` to `size` rows, and this call has `rows`."""

    buckets: Buckets
    fewest: int
    size: int
    rows: int
    fills: dict[int | str, Tensor]  # by position or keyword

    def pad(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as the graph will see them, for a warm-up or a capture."""
        dim = self.buckets.dim

        def padded(key: int | str, value: Any) -> Any:
            if key not in self.fills:
                return value
            shape = (*value.shape[:dim], self.size - self.rows, *value.shape[dim + 1 :])
            return torch.cat([value, self.fills[key].to(value.device).expand(shape)], dim).contiguous()

        return tuple(padded(*item) for item in enumerate(args)), {key: padded(key, v) for key, v in kwargs.items()}

    def cuts(self, position: int, tensor: Tensor) -> bool:
        dim = self.buckets.dim
        return position not in self.buckets.keep and tensor.dim() > dim and tensor.shape[dim] == self.size

    def cut_tensors(self, result: Any, is_new: Callable[[Tensor], bool]) -> dict[int, Tensor]:
        """The tensors of a result that are to be cut back, by `id`."""
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        return {id(tensor): tensor for at, tensor in enumerate(tensors) if self.cuts(at, tensor) and is_new(tensor)}

    def cut(self, result: Any, is_new: Callable[[Tensor], bool]) -> Any:
        long = self.cut_tensors(result, is_new)
        return pytree.tree_map(lambda t: t.narrow(self.buckets.dim, 0, self.rows) if id(t) in long else t, result)
