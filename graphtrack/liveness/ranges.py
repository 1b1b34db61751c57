"""Which half-open ranges of bytes overlap."""

import bisect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
_FIRST = operator.itemgetter(0)


def chains(items: Iterable[Item], range_of: Callable[[Item], tuple[int, int]]) -> list[list[Item]]:
    """Group items whose ranges overlap, directly or through others. All are in order, and an empty one is alone."""
    groups, empty, reach = list[list[Item]](), [], 0
    for (start, end), item in sorted(((range_of(item), item) for item in items), key=lambda pair: pair[0][0]):
        if start == end:
            empty.append([item])
            continue
        if start >= reach:
            groups.append([])
        groups[-1].append(item)
        reach = max(reach, end)
    return groups + empty


def any_crossing(starts: Sequence[int], lengths: Sequence[int]) -> bool:
    """A quick way to rule `crossing_ranges` out. An empty range inside another counts here."""
    return any(map(operator.gt, sorted(map(operator.add, starts, lengths)), sorted(starts)[1:]))


def crossing_ranges(starts: Sequence[int], lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the pairs of indices, lower first, whose ranges intersect."""
    open_ranges: list[int] = []
    reach = 0
    for index in sorted(range(len(starts)), key=starts.__getitem__):
        start, length = starts[index], lengths[index]
        if not length:
            continue
        if start >= reach:
            open_ranges, reach = [index], start + length
            continue
        open_ranges = [other for other in open_ranges if starts[other] + lengths[other] > start]
        for other in open_ranges:
            yield min(index, other), max(index, other)
        open_ranges.append(index)
        reach = max(reach, start + length)


def union_edges(ranges: Iterable[tuple[int, int]]) -> list[int]:
    """The starts and ends, alternating, of the union of half-open ranges."""
    groups = chains(((start, end) for start, end in ranges if end > start), lambda pair: pair)
    return [edge for group in groups for edge in (group[0][0], max(end for _, end in group))]


def apart(ranges: Sequence[tuple[int, bool, Sequence[int]]], *starts: int) -> bool:
    """Whether no range overlaps anything, where one of the two is written. It runs at every replay.

    Each range is its length, whether it is written, and the `union_edges` of other memory that it must stay clear of.
    """
    end = written_end = 0
    for start, (nbytes, written, edges) in sorted(zip(starts, ranges, strict=True), key=_FIRST):
        if start < (end if written else written_end):
            return False
        stop = start + nbytes
        if edges and ((at := bisect.bisect_right(edges, start)) & 1 or (at < len(edges) and edges[at] < stop)):
            return False
        if stop > end:
            end = stop
        if written and stop > written_end:
            written_end = stop
    return True
