"""Padding one dimension up to a few sizes, so that many batch sizes share a few graphs."""

import ast
import bisect
import collections
import copy
import functools
import re
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from graphtrack.errors import GraphtrackError
from graphtrack.observe.children import attribute, members
from graphtrack.replay.pickling import GainsFields

_FORM = '`buckets` must be a list of sizes, or a dict with "sizes" and optionally "dim", "fill" and "keep"'

_STEP = re.compile(r"""\.(\w+)|\[(\d+|'[^'\\]*'|"[^"\\]*")\]""")
_NOT_DATA = (torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType, types.MethodType)
_PLAIN = (int, float, complex, bool, str, bytes, range, types.NoneType)
_DEPTH = 64

Step = tuple[bool, Any]  # whether it is an attribute, and its name or key
Route = tuple[int | str, tuple[Step, ...]]  # an argument's position or keyword, and the way from there to a tensor


class Trim(NamedTuple):
    """How a padded result is cut back."""

    dims: tuple[int, ...]
    makes_contiguous: bool = False  # again, for a `view` of it to work

    def apply(self, tensor: Tensor, rows: int) -> Tensor:
        for dim in self.dims:
            tensor = tensor.narrow(dim, 0, rows)
        return tensor.contiguous() if self.makes_contiguous else tensor


Cuts = dict[int, Trim]  # by a tensor's `id`


@dataclass(frozen=True)
class Buckets(GainsFields):
    sizes: tuple[int, ...]
    dim: int = 0
    fill: Mapping[str, complex] | None = None  # by path; None pads every tensor argument with zeros
    keep: frozenset[int] = frozenset()  # the positions, among the result's tensors, of those that are never cut
    only: frozenset[str] | None = None  # under the backend, the inputs that are a batch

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
        """How to pad a call, given each argument's position or keyword, name and value.

        None past the last bucket. It has no `fills` if the call has nothing to pad.
        """
        fills, rows = {}, {}
        for route, name, value in self._candidates(named):
            has_dim = isinstance(value, Tensor) and value.dim() > self.dim
            if value is None or (self.fill is None and (not has_dim or name in shared)):
                continue
            if not has_dim:
                raise GraphtrackError(f"`buckets` pads dimension {self.dim} of `{name}`, which has no such dimension.")
            fills[route] = _element(name, 0 if self.fill is None else self.fill[name], value.dtype)
            rows[name] = value.shape[self.dim]
        if not fills:
            return Padding(self, 0, 0, 0, fills)
        if len(set(rows.values())) > 1:
            sizes = ", ".join(f"`{name}` has {count}" for name, count in rows.items())
            remedy = (
                'Name those to pad in "fill"' if self.fill is None else 'Give all in "fill" one size, as `expand` does'
            )
            raise GraphtrackError(f"`buckets` pads dimension {self.dim}, where {sizes}. {remedy}.")
        count = next(iter(rows.values()), 0)
        at = bisect.bisect_left(self.sizes, count)
        if not count or at == len(self.sizes):
            return None
        return Padding(self, self.sizes[at - 1] + 1 if at else 1, self.sizes[at], count, fills)

    def _candidates(self, named: Sequence[tuple[int | str, str, Any]]) -> Iterator[tuple[Route, str, Any]]:
        for key, name, value in named:
            if self.only is not None and name not in self.only:
                continue
            if self.fill is None:
                yield (key, ()), name, value
            for path in self.fill or ():
                if path.startswith(name) and (steps := _steps(path[len(name) :])) is not None:
                    yield (key, steps), path, functools.reduce(_follow, steps, value)


@functools.lru_cache(maxsize=256)
def _steps(text: str) -> tuple[Step, ...] | None:
    found = list(_STEP.finditer(text))
    if "".join(step[0] for step in found) != text:
        return None
    return tuple((True, step[1]) if step[1] else (False, ast.literal_eval(step[2])) for step in found)


def _follow(value: Any, step: Step) -> Any:
    """None where there is nothing."""
    is_attribute, key = step
    if is_attribute:
        return getattr(value, key, None)
    if isinstance(value, Mapping):
        return value.get(key)
    return value[key] if isinstance(value, Sequence) and type(key) is int and key < len(value) else None


def _replacing(owner: Any, step: Step, item: Any) -> Any:
    """A shallow copy of `owner` with another item."""
    is_attribute, key = step
    if isinstance(owner, tuple):
        at = owner._fields.index(key) if is_attribute else key  # type: ignore[attr-defined]
        items = (*owner[:at], item, *owner[at + 1 :])
        return type(owner)(*items) if hasattr(owner, "_fields") else type(owner)(items)
    owner = copy.copy(owner)
    if is_attribute and not (isinstance(owner, Mapping) and key in owner):
        object.__setattr__(owner, key, item)  # it may be frozen
    else:
        owner[key] = item
    return owner


def _inside(value: Any) -> list[tuple[Step, Any]]:
    if isinstance(value, dict):
        return [((False, key), item) for key, item in dict.items(value)]
    if isinstance(value, list | tuple | collections.deque):
        return [((False, at), item) for at, item in enumerate(value)]
    if isinstance(value, _NOT_DATA):
        return []
    own = own if isinstance(own := attribute(value, "__dict__"), dict) else {}
    named = own | {name: attribute(value, name) for name in members(type(value))}
    return [((True, name), item) for name, item in named.items()]


def leaves(value: Any, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in containers and plain objects, with their paths. An array gives its shape."""
    if isinstance(value, Tensor | np.number | np.bool_) or type(value) in _PLAIN:
        yield path, value
    elif isinstance(value, np.ndarray):
        yield from leaves(value.shape, f"{path}.shape")
    elif id(value) not in above and len(above) < _DEPTH:
        for (is_attribute, key), item in _inside(value):
            yield from leaves(item, f"{path}.{key}" if is_attribute else f"{path}[{key!r}]", (*above, id(value)))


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
    fills: dict[Route, Tensor]
    served: Collection[int] = ()  # for a capture: the row counts for which padding is known to be right

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """What a call has at each of the routes."""
        roots = ((kwargs[key] if isinstance(key, str) else args[key], steps) for key, steps in self.fills)
        return [functools.reduce(_follow, steps, root) for root, steps in roots]

    def pad(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments as the graph will see them. The containers on the way to a padded tensor are copies."""
        dim, given = self.buckets.dim, dict[Any, Any](enumerate(args)) | kwargs

        def padded(value: Any, steps: tuple[Step, ...], fill: Tensor) -> Any:
            if steps:
                return _replacing(value, steps[0], padded(_follow(value, steps[0]), steps[1:], fill))
            shape = (*value.shape[:dim], self.size - self.rows, *value.shape[dim + 1 :])
            return torch.cat([value, fill.to(value.device).expand(shape)], dim).contiguous()

        for (key, steps), fill in self.fills.items():
            given[key] = padded(given[key], steps, fill)
        return tuple(given[at] for at in range(len(args))), {key: given[key] for key in kwargs}

    def kept(self, result: Any) -> list[int]:
        """The `id`s of the result's tensors that the user has exempted from cutting."""
        tensors = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)] if self.buckets.keep else []
        return [id(tensor) for at, tensor in enumerate(tensors) if at in self.buckets.keep]

    def cut(self, value: Any, cuts: Cuts, above: tuple[int, ...] = ()) -> Any:
        """The result of a real padded call, as eager would give it."""
        if isinstance(value, Tensor):
            return cuts[id(value)].apply(value, self.rows) if id(value) in cuts else value
        inner = (*above, id(value))
        for step, item in _inside(value) if id(value) not in above and len(above) < _DEPTH else ():
            if (short := self.cut(item, cuts, inner)) is not item:
                value = _replacing(value, step, short)
        return value
