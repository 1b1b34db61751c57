"""Values that a call asks the process for: an environment variable, a logger's level. Each gets a slot."""

from collections.abc import Callable, Hashable
from typing import Any


class Readings:
    """The root of their slots. A reader is given this object, and returns what the call would get."""

    def __init__(self) -> None:
        self.readers: dict[Hashable, tuple[str, Callable[[Any], Any]]] = {}  # with their paths

    def add(self, key: Hashable, path: str, reader: Callable[[Any], Any]) -> None:
        self.readers.setdefault(key, (path, reader))
