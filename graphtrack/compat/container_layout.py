"""The words of memory that must change when a dict, a list or an object changes.

At import they are checked against every kind of change that they have to reveal. If that fails, it warns, `LAYOUT` is
None, and callers use the ordinary accessors.
"""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from graphtrack.compat import address_space
from graphtrack.compat.address_space import LENGTH, TUPLE_ITEMS, TYPE, WORD, Experiment, Stages, changed, read
from graphtrack.compat.dict_tables import WHOLE, DictUse, table_words

_NEWEST_PYTHON = 3, 14  # a wrong guess at a later one's tables could read memory that is not there
_ITEMS = 24  # in a list
_SET_USED = 24


@dataclass(frozen=True, slots=True)
class Held:
    """What has to live for as long as some words are watched, so that no object passes for one that had its address."""

    keys: list[Any] = field(default_factory=list)
    references: list[weakref.ref[Any]] = field(default_factory=list)
    deaths: list[object] = field(default_factory=list)  # among the `references`

    def words(self) -> list[int]:
        return [id(self.deaths) + LENGTH] if self.references else []


@dataclass(frozen=True, slots=True)
class ContainerLayout:
    dict_version: int | None  # None from Python 3.13 on, where a dict's table is watched instead
    order: tuple[int, ...]  # in an OrderedDict, whose version and table do not follow `move_to_end`

    def words(self, value: Any, held: Held, use: DictUse = WHOLE) -> Stages | None:
        """None if it cannot be watched. Its items are in the last stage, by address alone."""
        at, cls = id(value), type(value)
        if issubclass(cls, dict):
            return self._dict_words(value, held, use)
        if issubclass(cls, list):
            items = read(at + _ITEMS)
            first = [at + TYPE, at + LENGTH, at + _ITEMS, *_own_fields(value, list)]
            return [first, [*range(items, items + WORD * list.__len__(value), WORD)]]
        if issubclass(cls, tuple):  # a subclass's dict lies after the items, unless it is managed
            end = at + cls.__basicsize__ + WORD * tuple.__len__(value)
            return [[at + TYPE, at + LENGTH, *range(at + TUPLE_ITEMS, end, WORD), *_dict_pointer(value)]]
        if cls is set:  # an empty one: what it holds is not watched
            return [[at + TYPE, at + _SET_USED]]
        if issubclass(cls, type):
            return []  # a class keeps its dict for life
        return [[at + TYPE, *_own_fields(value, object)]]

    def _dict_words(self, entries: dict[Any, Any], held: Held, use: DictUse) -> Stages | None:
        at, cls = id(entries), type(entries)
        base = OrderedDict if issubclass(cls, OrderedDict) else dict
        if self.dict_version is not None:  # no other dict has the same
            stages = [[at + self.dict_version]]
        elif (table := table_words(entries, use, held.keys)) is None:
            return None
        elif base is dict:
            stages = [[at + TYPE, *table[0]], *table[1:]]
        else:  # another one at its address could have the same words, and another order
            stages = table
            held.references.append(weakref.ref(entries, held.deaths.append))
        if base is OrderedDict and dict.__len__(entries) > 1:
            stages[0] += [at + word for word in self.order]
        if cls is not base:
            stages[0] += at + TYPE, *_own_fields(entries, base), *[at + base.__dictoffset__] * (base is OrderedDict)
        return stages


def _own_fields(value: object, base: type) -> list[int]:
    """What its class adds to `base`: slots, and the pointer to its dict."""
    cls = type(value)
    fields = range(base.__basicsize__, cls.__basicsize__ - WORD + 1, WORD)
    return [*(id(value) + at for at in fields if at != cls.__weakrefoffset__), *_dict_pointer(value)]


def _dict_pointer(value: object) -> list[int]:
    managed = type(value).__flags__ & 1 << 4  # Py_TPFLAGS_MANAGED_DICT: the pointer lies before the object
    return [id(value) - 3 * WORD] if managed else []


class _Specimen:
    field = 0

    def store(self, value: int) -> None:
        self.field = value


def _experiments() -> Iterable[Experiment]:
    probe = _Specimen()
    for count in range(200):  # until the interpreter has specialized the store
        vars(probe)
        probe.store(count)
    yield vars(probe), lambda _: probe.store(-1)
    yield vars(probe), lambda _: setattr(probe, "other", 1)
    yield vars(probe), lambda _: (delattr(probe, "field"), probe.store(-1))  # type: ignore[func-returns-value]
    yield probe, lambda _: setattr(probe, "__dict__", {})
    for keys in ("", "ab", (1, 2)):
        yield dict.fromkeys(keys), lambda entries: entries.update(new=1)
    for keys in ("ab", (1, 2)):
        yield dict.fromkeys(keys), lambda entries: entries.update(dict.fromkeys(entries, 1))
    yield OrderedDict.fromkeys("abcd"), lambda ordered: [ordered.move_to_end(key) for key in "bd"]
    yield set(), lambda items: items.add(1)
    yield [1, 2], lambda items: items.__setitem__(1, 3)
    yield [1, 2], lambda items: items.pop()


def find_layout() -> ContainerLayout | None:
    if address_space.has_plain_objects() and sys.version_info[:2] <= _NEWEST_PYTHON:
        entries, ordered = {"key": 1}, OrderedDict.fromkeys("abc")
        versions = changed(id(entries), dict.__basicsize__, lambda: entries.update(key=2))
        order = changed(id(ordered), OrderedDict.__basicsize__, lambda: ordered.move_to_end("a"))
        # Python 3.13 still has the version, but a store to an attribute does not change it.
        found = ContainerLayout(versions[0] if versions and sys.version_info < (3, 13) else None, tuple(order))
        if address_space.reveals(lambda value: found.words(value, Held()), _experiments()):
            return found
    address_space.warn_of_layout(f"this build of Python {sys.version.split()[0]} keeps dicts, lists and objects")
    return None


LAYOUT = find_layout()
