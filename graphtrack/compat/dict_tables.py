"""The words in which a dict keeps its keys and values. From Python 3.13 on, no version stands for them.

A *combined* table has both in its entries. In a *split* one, as most instances have, the entries are shared by a class
and have only the keys. The values lie apart, followed by a byte for each that gives their order.
"""

import ctypes
from typing import Any, NamedTuple

from graphtrack.compat.address_space import LENGTH, WORD, Stages, read

_KEYS, _VALUES = 32, 40  # in a PyDictObject
_SHAPE, _COUNT, _INDICES = 8, 24, 32  # in a PyDictKeysObject; the first has its sizes and its kind
_GENERAL = 0  # the kind whose entries start with a hash
_SMALL_NBYTES = 4096
_KEYS_FOR_A_LOOKUP = 32  # watching this many costs about as much as looking one up


class DictUse(NamedTuple):
    """What matters of a dict. None stands for all, and for their order."""

    keys: frozenset[Any] | None = None  # whose presence does
    values: frozenset[Any] | None = None  # the keys whose values do


WHOLE = DictUse()


class _DictTable(NamedTuple):
    head: list[int]  # what has to be as it was for the others to lie where they did
    keys: list[int]  # the address of each item's key, in order
    values: list[int]
    has_hashes: bool
    is_large: bool


def table_words(entries: dict[Any, Any], use: DictUse, keys: list[Any]) -> Stages | None:
    """None if the table is not laid out as expected, or if looking keys up would be cheaper than watching it.

    It adds to `keys` those that it knows only by their addresses.
    """
    at, items = id(entries), list(dict.items(entries))
    if not items:
        return [[at + LENGTH]]
    table = _split(read(at + _KEYS), values) if (values := read(at + _VALUES)) else _combined(read(at + _KEYS))
    if [*map(read, table.keys + table.values)] != [id(item[side]) for side in (0, 1) for item in items]:
        return None
    present = [n for n, (key, _) in enumerate(items) if use.values is None or key in use.values]
    words = [table.values[n] for n in present]
    if use.keys is None or use.values is None or not use.keys <= {items[n][0] for n in present}:
        if use.keys is not None and len(items) > _KEYS_FOR_A_LOOKUP * (len(use.keys) + 8):
            return None
        present = [*range(len(items))]  # a key is absent for as long as all the others stay, and their number
    keys += [items[n][0] for n in present]
    words += [table.keys[n] for n in present]
    words += [table.keys[n] - WORD for n in present if table.has_hashes]
    first = [at + _KEYS, at + (_VALUES if values else LENGTH)]  # a split table's head has its length
    # A smaller table may take a large one's address, with no memory behind it.
    return [first, table.head, words] if table.is_large else [first, table.head + words]


def _first_entry(keys: int) -> int:
    return keys + _INDICES + (1 << (read(keys + _SHAPE) >> 8 & 0xFF))


def _combined(keys: int) -> _DictTable:
    start, has_hashes = _first_entry(keys), read(keys + _SHAPE) >> 16 & 0xFF == _GENERAL
    step = WORD * (2 + has_hashes)
    every = range(start + step - WORD, end := start + step * read(keys + _COUNT), step)
    values = [address for address in every if read(address)]  # a deleted entry keeps its place
    return _DictTable([keys + _SHAPE], [at - WORD for at in values], values, has_hashes, end - keys > _SMALL_NBYTES)


def _split(keys: int, values: int) -> _DictTable:
    head, start = read(values), _first_entry(keys)
    order_at, count = values + WORD * (1 + (head & 0xFF)), head >> 8 & 0xFF
    order = ctypes.string_at(order_at, count)
    return _DictTable(
        [values, *range(order_at, order_at + count, WORD)], [start + 2 * WORD * n for n in order],
        [values + WORD * (1 + n) for n in order], False, False,
    )  # fmt: skip
