"""Maps from byte ranges to values, and who wrote each byte of a pool last."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")

_MOST_LAYERS = 64


class Spans(Generic[Value]):
    """Disjoint half-open ranges, each with a value other than None."""

    __slots__ = ("_ends", "_starts", "_values")

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._values: list[Value] = []

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        return zip(self._starts, self._ends, self._values, strict=True)

    def paint(self, start: int, end: int, value: Value) -> None:
        if start >= end:
            return
        # Neighbours that only touch are included, so that equal values join.
        first, last = bisect_left(self._ends, start), bisect_right(self._starts, end)
        pieces = [(start, end, value)]
        if first < last and self._starts[first] < start:
            same = self._values[first] == value
            left = self._starts[first], end if same else start, self._values[first]
            pieces = [left] if same else [left, *pieces]
        if first < last and self._ends[last - 1] > end:
            start = pieces.pop()[0] if self._values[last - 1] == value else end
            pieces.append((start, self._ends[last - 1], self._values[last - 1]))
        self._starts[first:last], self._ends[first:last], self._values[first:last] = zip(*pieces, strict=True)

    def at(self, address: int) -> Value | None:
        index = bisect_right(self._ends, address)
        return self._values[index] if index < len(self._starts) and self._starts[index] <= address else None

    def touches(self, start: int, end: int) -> bool:
        return start < end and bisect_right(self._ends, start) < bisect_left(self._starts, end)

    def split(self, start: int, end: int) -> Iterator[tuple[int, int, Value | None]]:
        """The pieces of a range in order, with None for the gaps."""
        if start >= end:
            return
        for index in range(bisect_right(self._ends, start), bisect_left(self._starts, end)):
            if start < self._starts[index]:
                yield start, self._starts[index], None
            yield max(start, self._starts[index]), min(end, self._ends[index]), self._values[index]
            start = self._ends[index]
        if start < end:
            yield start, end, None


class WriteHistory(Generic[Value]):
    """A pile of layers, one for each writer. Writing again only moves a layer to the top, whatever its size."""

    __slots__ = ("_layers",)

    def __init__(self) -> None:
        self._layers: dict[Hashable, Spans[Value]] = {}

    def write(self, writer: Hashable, layer: Spans[Value]) -> None:
        layers = self._layers
        layers.pop(writer, None)
        layers[writer] = layer
        if len(layers) > _MOST_LAYERS:
            flat: Spans[Value] = Spans()
            for key in list(layers)[: _MOST_LAYERS // 2]:
                for span in layers.pop(key):
                    flat.paint(*span)
            self._layers = {object(): flat, **layers}

    def clear(self) -> None:
        self._layers = {}

    def state(self) -> tuple[Hashable, ...]:
        """Equal states give equal answers."""
        return tuple(self._layers)

    def last_writers(self, start: int, end: int) -> Iterator[tuple[int, int, Value]]:
        pending = [(start, end)]
        for layer in reversed(list(self._layers.values())):
            pieces = [piece for span in pending for piece in layer.split(*span)]
            yield from ((low, high, value) for low, high, value in pieces if value is not None)
            if not (pending := [(low, high) for low, high, value in pieces if value is None]):
                return
