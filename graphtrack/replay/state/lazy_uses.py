"""What captures have shown of a function's use of large containers. Only what it uses of one gets slots."""

import collections
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from graphtrack.replay.state.slots import ABSENT

LARGE = 1024  # items, with those of the containers inside
_READINGS, _STOPS = 256, 4  # of one container, before all of it gets slots
_STOPS_IN_ALL, _RAISE = 8, 32  # after so many, a container has to be so many times as large


class Reading(NamedTuple):
    """One question to a container. It is the key of a "read" slot, whose value is the answer."""

    kind: Literal["item", "contains", "len", "bool", "attribute"]
    key: Any = None

    def __call__(self, container: Any) -> Any:
        kind, key = self
        if kind == "item":
            if isinstance(container, dict):
                return dict.get(container, key, ABSENT)
            return container[key] if -len(container) <= key < len(container) else ABSENT
        if kind == "contains":
            return key in container
        return getattr(container, key) if kind == "attribute" else len(container) if kind == "len" else bool(container)

    def path(self, owner: str) -> str:
        spellings = {"item": "{0}[{1!r}]", "contains": "({1!r} in {0})", "attribute": "{0}.{1}"}
        return spellings.get(self.kind, self.kind + "({0})").format(owner, self.key)


@dataclass(slots=True)
class LazyUses:
    """By path. `size` grows with each thing that is learned."""

    readings: dict[str, dict[Reading, None]] = field(default_factory=dict)
    whole: set[str] = field(default_factory=set)  # every item gets a slot
    forced: set[str] = field(default_factory=set)  # lazy, however small
    large: int = LARGE
    size: int = 0
    _stops: collections.Counter[str] = field(default_factory=collections.Counter)
    _grown: set[str] = field(default_factory=set)

    def add(self, path: str, reading: Reading) -> None:
        if reading not in (known := self.readings.setdefault(path, {})):
            known[reading] = None
            self.size += 1
            if len(known) > _READINGS:
                self.use_whole(path)

    def use_whole(self, path: str) -> None:
        self.size += path not in self.whole
        self.whole.add(path)

    def force(self, path: str) -> None:
        self.size += path not in self.forced
        self.forced.add(path)

    def note_growth(self, path: str) -> None:
        """Of a container that has grown between two calls. A history does so for ever, and is seldom read."""
        if path in self._grown:
            self.force(path)
        self._grown.add(path)

    def note_stop(self, path: str) -> None:
        """A capture has to begin again. This bounds how often."""
        self._stops[path] += 1
        if self._stops[path] >= _STOPS:
            self.use_whole(path)
        if not self._stops.total() % _STOPS_IN_ALL:
            self.large *= _RAISE
            self.size += 1
