"""A slot is a place where a call could find a value: an argument, an attribute, an entry, a cell, a global."""

import collections
import contextvars
import ctypes
import enum
import functools
import gc
import math
import operator
import pathlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from graphtrack.compat import nn_modules
from graphtrack.observe.sites import is_installed

Step = Literal["root", "item", "nth", "attr", "namespace", "read"]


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


class _Absent:
    def __repr__(self) -> str:
        return "<unset>"


ABSENT = _Absent()


@dataclass(eq=False, slots=True)
class Slot:
    path: str
    value: Any
    parent: "Slot | None"
    step: Step
    key: Any
    argument: str | None  # the parameter that it came through, unless a module or the like lies on the way
    kind: Kind = Kind.VALUE
    depth: int = 0
    children: dict[Any, "Slot"] = field(default_factory=dict)
    keys: frozenset[Any] | None = None  # of a dict: those whose presence matters, or None for all
    append_only: bool = False  # of a list: the call never looks at its items
    write_only: bool = False
    first: "Slot | None" = None  # for SAME

    def ancestors(self) -> Iterator["Slot"]:
        slot = self.parent
        while slot is not None:
            yield slot
            slot = slot.parent

    def subtree(self) -> Iterator["Slot"]:
        yield self
        for child in self.children.values():
            yield from child.subtree()


_SCALARS = (int, float, complex, str, bytes, type(None), range, type(...), _Absent, pathlib.PurePath, np.generic)
_TORCH_SCALARS = (torch.dtype, torch.device, torch.layout, torch.memory_format, np.dtype, enum.Enum)
SEQUENCES = (list, tuple, collections.deque)


_COMMON: dict[type, bool] = {dict: False, collections.OrderedDict: False, set: False, list: False}
_COMMON |= dict.fromkeys((int, float, bool, str, type(None)), True)


def is_value(value: object) -> bool:
    """Whether `value` is immutable all the way down."""
    kind = type(value)
    if type(kind) is type and kind in _COMMON:
        return _COMMON[kind]
    if issubclass(kind, _SCALARS) or issubclass(kind, _TORCH_SCALARS):
        return True
    if isinstance(value, slice):
        return is_value((value.start, value.stop, value.step))
    return issubclass(kind, tuple | frozenset) and all(map(is_value, value))  # type: ignore[call-overload]


def same_value(one: Any, other: Any) -> bool:
    """Equality as a kernel would see it: 1 is not 1.0, -0.0 is not 0.0, and NaN is NaN."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, float | np.floating):
        return bool(one == other and math.copysign(1, one) == math.copysign(1, other)) or (
            one != one and other != other
        )
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(same_value, one, other))
    return bool(one == other)


def class_namespace(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, which is a new proxy each time."""
    namespace: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return namespace


def attribute(owner: object, name: str) -> Any:
    """Read an attribute that is not in a dict, without running the owner's own code."""
    try:
        return (threading.local if isinstance(owner, threading.local) else object).__getattribute__(owner, name)
    except (AttributeError, ValueError):  # ValueError: an empty cell
        return ABSENT


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _cached_value(function: Any) -> Any:
    return function() if function.cache_info().currsize else ABSENT


_READERS: dict[type, Callable[[Any], Any]] = {
    contextvars.ContextVar: _context_value,
    weakref.ref: weakref.ref.__call__,
    types.MappingProxyType: lambda proxy: gc.get_referents(proxy)[0],
    threading.Event: threading.Event.is_set,
    ctypes.c_int.__mro__[1]: operator.attrgetter("value"),  # any C scalar, as in a `multiprocessing.Value`
    nn_modules.CustomOp: nn_modules.custom_op_function,
}


def reader_of(value: Any) -> Callable[[Any], Any] | None:
    """How to get at the one value inside an object that keeps it out of its attributes."""
    if type(value) is functools._lru_cache_wrapper:  # as in `@cache def get_model():`
        code = getattr(value.__wrapped__, "__code__", None)
        return _cached_value if code and not code.co_argcount and not is_installed(code.co_filename) else None
    return next((_READERS[cls] for cls in type(value).__mro__ if cls in _READERS), None)


def members(cls: type) -> Iterator[str]:
    """The attributes that a Python class keeps in `__slots__`."""
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            yield from (name for name, member in vars(base).items() if isinstance(member, types.MemberDescriptorType))
