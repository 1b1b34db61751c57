"""A slot is a place where a call could find a value: an argument, an attribute, an entry, a cell, a global."""

import collections
import enum
import math
import pathlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from graphtrack.observe.children import ABSENT, ATOMS, SEQUENCES, attribute, class_namespace, members

__all__ = ["ABSENT", "SEQUENCES", "attribute", "class_namespace", "members"]

# "nth" is a dict's value by position, and "member" a key or a set's item. For "read" and "view" the key is a function
# of the parent. A "view" is made anew each time, so only what lies behind it can be compared.
Step = Literal["root", "item", "nth", "member", "attr", "namespace", "read", "view"]
PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class Kind(enum.Enum):
    """What a slot holds, which says how it is guarded."""

    __hash__ = object.__hash__  # `Enum`'s own is written in Python

    VALUE = enum.auto()  # immutable: by type and value
    IDENTITY = enum.auto()  # the very object; if we look inside, it is the root of a region
    SAME = enum.auto()  # whatever an earlier slot holds
    UNREAD = enum.auto()  # the call can only replace it
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    SET = enum.auto()
    DICT = enum.auto()
    SEQUENCE = enum.auto()
    OBJECT = enum.auto()  # by type and attributes
    LAZY = enum.auto()  # a large container: by type, and by what the call asks of it


@dataclass(eq=False, slots=True)
class Slot:
    path: str
    value: Any
    parent: "Slot | None"
    step: Step
    key: Any
    argument: str | None = None  # the parameter that it came through, unless a module or the like lies on the way
    depth: int = 0
    kind: Kind = Kind.VALUE
    children: dict[Any, "Slot"] = field(default_factory=dict)
    keys: frozenset[Any] | None = None  # of a dict: those whose presence matters, or None for all
    append_only: bool = False  # of a list: the call changes it only at its end, and its items have no slots
    write_only: bool = False
    first: "Slot | None" = None  # for SAME
    is_fixed: bool = False  # no stand-in can be put there

    def ancestors(self) -> Iterator["Slot"]:
        slot = self.parent
        while slot is not None:
            yield slot
            slot = slot.parent

    def subtree(self) -> Iterator["Slot"]:
        yield self
        for child in self.children.values():
            yield from child.subtree()


_SCALARS = (int, float, complex, str, bytes, type(None), range, type(...), type(ABSENT), pathlib.PurePath, np.generic)
_TORCH_SCALARS = (torch.dtype, torch.device, torch.layout, torch.memory_format, np.dtype, enum.Enum)
_COMMON: dict[type, bool] = {dict: False, collections.OrderedDict: False, set: False, list: False}
_COMMON |= dict.fromkeys((int, float, bool, str, type(None)), True)
_EXACT = frozenset((float, tuple, list, torch.device, torch.Size))


def is_value(value: object) -> bool:
    """Whether `value` is immutable all the way down."""
    kind = type(value)
    if type(kind) is type and kind in _COMMON:
        return _COMMON[kind]
    if issubclass(kind, _SCALARS) or issubclass(kind, _TORCH_SCALARS):
        return kind is not np.void  # a record is a view of its array
    if type(value) is slice:
        return is_value((value.start, value.stop, value.step))
    return issubclass(kind, tuple | frozenset) and (are_atoms(value) or all(map(is_value, value)))  # type: ignore[call-overload]


def are_atoms(items: Any) -> bool:
    """A quick test for many plain numbers or texts. False for a few."""
    return type(items) in (tuple, frozenset) and len(items) > 16 and ATOMS.issuperset(map(type, items))


def same_value(one: Any, other: Any) -> bool:
    """Equality as a kernel would see it: 1 is not 1.0, -0.0 is not 0.0, and NaN is NaN."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is int or type(one) is str:
        return one == other  # type: ignore[no-any-return]
    if type(one) not in _EXACT and not _same_attributes(one, other):
        return False
    if isinstance(one, float | np.floating):
        return bool(one == other and math.copysign(1, one) == math.copysign(1, other)) or (
            one != one and other != other
        )
    if isinstance(one, slice | range):
        return same_value((one.start, one.stop, one.step), (other.start, other.stop, other.step))
    if isinstance(one, complex):
        return same_value((one.real, one.imag), (other.real, other.imag))
    if isinstance(one, tuple | list | frozenset):
        return len(one) == len(other) and all(map(same_value, one, other))
    base = next((base for base in (str, int, bytes) if isinstance(one, base)), None)  # a subclass may ignore case
    return bool(one == other if base is None else base.__eq__(one, other))  # type: ignore[call-arg]


def _same_attributes(one: Any, other: Any) -> bool:
    """A subclass of `str` or `float` may carry more than its value."""
    if isinstance(one, enum.Enum | type) or not isinstance(
        one, int | float | complex | str | bytes | tuple | frozenset
    ):
        return True
    mine, theirs = (
        {name: attribute(each, name) for name in members(type(each))} | getattr(each, "__dict__", {})
        for each in (one, other)
    )
    return mine.keys() == theirs.keys() and all(
        value is theirs[name] or (is_value(value) and same_value(value, theirs[name])) for name, value in mine.items()
    )


def members_of(container: Any) -> list[Any]:
    """A dict's keys or a set's items, listed without running a subclass's own code."""
    if type(container) is dict:
        return list(container)
    base: Any = next(base for base in (collections.OrderedDict, dict, set, frozenset) if isinstance(container, base))
    return list(base.__iter__(container))
