"""What padding does to a call, found by comparing real calls that have fewer rows with one that fills the bucket."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from graphtrack.compat import schemas
from graphtrack.liveness.records import Site
from graphtrack.observe.sites import is_installed
from graphtrack.replay.buckets import Cuts, Padding, Trim, leaves
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record import row_mixing
from graphtrack.replay.record.journal import ORDER, Assignment
from graphtrack.replay.record.row_sample import COPIES, Left, Origin, Sample, Use, number_of
from graphtrack.replay.record.same_work import is_trusted
from graphtrack.replay.state.slots import same_value

_INDEXED = re.compile(r"aten\._?(index|scatter|put|masked_scatter)")
_APPENDED = 16  # of the items at the end of a list
_SAMPLES = 8  # row counts of a bucket that run for real, if the function may tell them apart


class Unpaddable(Obstacle):
    """The function can be graphed, but only for each size on its own. Perhaps that holds only for a single row."""

    only_one_row = False


def another_path(rows: int, goal: str, site: Site | None = None) -> Unpaddable:
    remedy = "Do the same for any number of rows, and choose outside the function."
    return Unpaddable(f"with {rows} rows it takes another path to {goal}", remedy, site=site)


def views_a_copy(path: str) -> Unpaddable:
    return Unpaddable(f"`{path}` is a view of a padded argument", "Return a clone.")


def appended(path: str, items: Any) -> Iterator[tuple[str, Any]]:
    for back, item in enumerate([*items][: -_APPENDED - 1 : -1], 1):
        yield from leaves(item, f"{path}[-{back}]")


def left_by(result: Any, assignments: Iterable[Assignment]) -> Iterator[tuple[str, Any]]:
    yield from leaves(result, "result")
    for made in (made for made in assignments if made.key is not ORDER):
        path = made.container.path
        if made.container.append_only:
            yield from appended(path, made.new)
        elif made.slot is not None or isinstance(made.key, slice):
            yield from leaves(made.new, made.slot.path if made.slot else path)
        else:
            yield from leaves(made.new, f"{path[5:-1]}.{made.key}" if path[:5] == "vars(" else f"{path}[{made.key!r}]")


class Survey:
    """Of one bucket in one state. A graph shares `served`, so a later real call can widen it with no new capture."""

    def __init__(self, padding: Padding) -> None:
        self._fewest, self._size, self._has_fill = padding.fewest, padding.size, padding.buckets.fill is not None
        self.served = {padding.size}
        self.leaves_no_rows = True  # a real padded call would leave none of its padding in the program's state
        self.doubt: Obstacle | None = None  # why its results are as good as eager's, but not the same
        self.samples: list[Sample] = []  # a call that fills the bucket does not show which sizes come from the rows
        self._captured: Sample | None = None
        self._kept: set[str] = set()  # the paths of the tensors that the user has exempted from cutting
        self._checks_ops, self._reads_sizes, self._trusts_packages = True, False, False

    @property
    def is_judged(self) -> bool:
        """Whether its samples have been compared with a padded call."""
        return self._captured is not None

    def add(self, real: Sample, *, reads_sizes: bool) -> None:
        """Raises `Unpaddable`."""
        self._reads_sizes |= reads_sizes
        for (name, site, _), use in real.uses.items():
            is_blind = _INDEXED.match(name) and any(real.rows in shape for shape in use.unfilled)
            if use.state and use.reads_rows and (is_blind or not self._has_fill):
                raise _writes_state(name, site)
        if self._captured is not None:
            self._judge(real, self._captured)
        self.samples.append(real)
        sampled = {sample.rows for sample in self.samples}
        self.served |= sampled
        if not reads_sizes and not any(row_mixing.takes_fixed_rows(p[0], u, real.rows) for p, u in real.uses.items()):
            self.served.update(range(self._fewest, self._size))
        elif len(sampled) >= _SAMPLES:  # a threshold between two counts would have shown at one of them
            self.served.update(range(min(sampled), self._size))

    def compare(self, captured: Sample, kept: set[str], *, ran_compiled: bool) -> None:
        """Raises `Unpaddable`, or may note a `doubt`. A compiled callee has other kernels for each size."""
        self._kept, self._checks_ops = kept, not ran_compiled
        self._trusts_packages = any(site and is_trusted(site.file) for _, site, _ in captured.uses)
        for real in self.samples:
            self._judge(real, captured)
        self._captured = captured

    def _judge(self, real: Sample, captured: Sample) -> None:
        try:
            self._compare_ops(real, captured)
            for path, left in captured.left.items():
                self._compare_left(real, path, left)
            self._compare_rest(real, captured)
        except Unpaddable as error:
            if real.rows == 1:  # which broadcasts, and often takes other ops
                error.only_one_row, self._fewest = True, 2
                self.samples = [sample for sample in self.samples if sample is not real]
                self.served -= {1} if self.samples else self.served - {self._size}
            raise

    def _is_exempt(self, site: Site | None) -> bool:
        """In a capture, transformers may compute the same values by other ops, and so may a package that calls it."""
        return self._trusts_packages and site is not None and is_installed(site.file)

    def _compare_ops(self, real: Sample, captured: Sample) -> None:
        judge = functools.partial(row_mixing.problem, added=self._size - real.rows, has_fill=self._has_fill)
        for place, use in captured.uses.items():
            name, site, _ = place
            is_own = self._checks_ops and name not in COPIES and not self._is_exempt(site)
            if (other := real.uses.get(place)) is None:
                if use.state:
                    raise _writes_state(name, site)
            elif _writes_elsewhere(other, use):
                raise _writes_state(name, site)
            elif found := judge(name, other, use, is_trusted=self._is_exempt(site)):
                raise Unpaddable(*found, site=site)
            elif use.results != other.results and schemas.draws(name, use.arguments):
                remedy = "They are as random as eager's, but not the same ones. Draw outside to get those."
                self.doubt = Obstacle(f"`{name}` draws random numbers for the padded rows too", remedy, site=site)
            if is_own and any(use.needed) and (other is None or not _are_same(other.origins, use.origins)):
                raise another_path(real.rows, f"`{name}`", site)

    def _compare_rest(self, real: Sample, captured: Sample) -> None:
        """What only the real call did."""
        missing = [path for path in real.left if path.startswith("result") and path not in captured.left]
        # If what it replaced is not there any more, it was initializing.
        is_repeated = all(same_value(real.held[path], captured.held.get(path, ...)) for path in real.stored)
        if self._reads_sizes and is_repeated:
            missing += [path for path in real.stored if not path.startswith(captured.stored)]
        for path in missing[:1]:
            raise another_path(real.rows, f"`{path}`")
        for (name, site, _), use in ((place, use) for place, use in real.uses.items() if place not in captured.uses):
            if use.state and self._reads_sizes and self.is_judged and self._checks_ops and not self._is_exempt(site):
                raise another_path(real.rows, f"`{name}`", site)

    def _compare_left(self, real: Sample, path: str, left: Any) -> None:
        known = real.left.get(path, ... if path.startswith("result") or isinstance(left, Left) else left)
        if not isinstance(left, Left):
            if known != left and known == known:
                raise Unpaddable(f"`{path}` would depend on the padded rows' count", "Compute it outside.")
        elif path not in self._kept:
            self._long_dims(real, path, left.shape)
            is_own = self._checks_ops and not any(type(n) is tuple and self._is_exempt(n[1]) for n in left.origin)
            if isinstance(known, Left) and (
                known.dtype != left.dtype or (is_own and not _are_same([known.origin], [left.origin]))
            ):
                raise another_path(real.rows, f"`{path}`")

    def cuts(self, padding: Padding, result: Any, assignments: list[Assignment]) -> Cuts:
        """Of a padded call: the dimensions to cut back. Raises `Unpaddable` if that would not give eager's shapes."""
        cuts: dict[int, tuple[int, ...]] = dict.fromkeys(padding.kept(result), ())
        tensors: dict[int, Tensor] = {}
        for path, leaf in left_by(result, assignments):
            if not isinstance(leaf, Tensor):
                self._compare_left(self.samples[0], path, leaf)
            elif id(tensors.setdefault(id(leaf), leaf)) not in cuts:
                cuts[id(leaf)] = self._long_dims(self.samples[0], path, tuple(leaf.shape))
        users = Counter(map(number_of, tensors.values()))  # a copy would part those that share a storage
        alone = {key for key, tensor in tensors.items() if tensor.is_contiguous() and users[number_of(tensor)] == 1}
        return {key: Trim(dims, dims != (0,) and key in alone) for key, dims in cuts.items() if dims}

    def _long_dims(self, real: Sample, path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if path not in real.left and self._size not in shape and not path.startswith("result"):
            return ()
        dims, first = (
            _differing(each.left.get(path), shape, each.rows, self._size) for each in (real, self.samples[0])
        )
        if dims is not None and dims == first:
            return dims
        cause = f"`{path}` would have the shape {list(shape)}, whose padding cannot be cut off"
        raise Unpaddable(cause, "Keep the padded dimension as it is, and reshape outside the function.")


def _differing(real: Any, shape: tuple[int, ...], rows: int, size: int) -> tuple[int, ...] | None:
    """None unless the shapes differ only in dimensions that are the rows."""
    if not isinstance(real, Left) or len(real.shape) != len(shape):
        return None
    dims = tuple(dim for dim in range(len(shape)) if shape[dim] != real.shape[dim])
    return dims if all((real.shape[dim], shape[dim]) == (rows, size) for dim in dims) else None


def _are_same(real: list[Origin], padded: list[Origin]) -> bool:
    return len(real) == len(padded) and all(a & b or not (a and b) for a, b in zip(real, padded, strict=True))


def _writes_elsewhere(real: Use, padded: Use) -> bool:
    return any(
        shape != real_shape or (offset != at and None not in (offset, at)) or padded.unfilled != real.unfilled
        for (shape, offset), (real_shape, at) in zip(padded.state, real.state, strict=False)
    )


def _writes_state(name: str, site: Site | None) -> Unpaddable:
    remedy = 'Write through an index that is an argument, and give it a spare row in "fill".'
    return Unpaddable(f"padded rows would reach a write to its state (`{name}`)", remedy, site=site)
