"""What an `lru_cache` holds, which it shows only to the garbage collector."""

import functools
import gc
from typing import Any

from graphtrack.observe.sites import is_installed, is_library
from graphtrack.replay.state.libraries import is_installed_class
from graphtrack.replay.state.slots import is_value


def cached_function(value: Any) -> Any:
    """The program's own callable behind `value`, if that is an `lru_cache`."""
    if type(value) is not functools._lru_cache_wrapper:
        return None
    inner = function = getattr(value, "__wrapped__", None)
    while isinstance(inner, functools.partial):
        inner = inner.func
    if (code := getattr(inner, "__code__", None)) is None:  # a class, as a singleton's is, or a callable object
        return None if is_installed_class(inner if isinstance(inner, type) else type(inner)) else function
    return None if is_installed(code.co_filename) or is_library(code.co_filename) else function


def cache_entries(cache: Any) -> list[tuple[Any, Any]]:
    """Its keys and results. A bounded cache lists each pair before its table, and an unbounded one has them in it."""
    held = gc.get_referents(cache)
    table = next(each for each in held[::-1] if type(each) is dict and each is not vars(cache))
    if (bound := cache.cache_info().maxsize) is None or not bound:
        return list(table.items())
    keys, pairs, at = set(map(id, table)), [], 0
    while at + 1 < len(held):
        if is_key := id(held[at]) in keys:
            pairs.append((held[at], held[at + 1]))
        at += 1 + is_key
    return pairs


class StillCached:
    """Tells whether a cache has the entries that it had. It may have more."""

    def __init__(self, entries: list[tuple[Any, Any]]) -> None:
        self._ids = {(id(key), id(result)) for key, result in entries}
        # So that nothing takes their addresses. A graph ends when any other thing that it uses dies.
        self._values = [each for entry in entries for each in entry if is_value(each)]

    def __call__(self, cache: Any) -> bool:
        return self._ids <= {(id(key), id(result)) for key, result in cache_entries(cache)}
