"""What an object holds, read without running the user's code. The searches for holders and for guards both ask here."""

import collections
import contextvars
import enum
import functools
import gc
import multiprocessing.synchronize
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtrack.compat import nn_modules, references
from graphtrack.observe.sites import is_installed


class _Absent:
    def __repr__(self) -> str:
        return "<unset>"


ABSENT = _Absent()
SEQUENCES = (list, tuple, collections.deque)
ATOMS = {type(None), _Absent, bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size}
_UNORDERED = (set, frozenset, types.MappingProxyType, type(functools.cache(len)))

# What built-in types keep outside any dict. The first are the parts of callables.
CALLABLE_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
}
_PASSED_ON = CALLABLE_FIELDS | {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.BuiltinMethodType: ("__self__",),
}
CALL_FIELDS = frozenset(name for names in _PASSED_ON.values() for name in names)
_FIELDS = _PASSED_ON | {
    types.TracebackType: ("tb_frame", "tb_next"),
    types.GeneratorType: ("gi_frame",),
    types.CoroutineType: ("cr_frame",),
    types.AsyncGeneratorType: ("ag_frame",),
    BaseException: ("__traceback__", "__cause__", "__context__", "args"),
    np.ndarray: ("base",),
}


def attribute(owner: object, name: str) -> Any:
    """Read an attribute that is not in a dict, past the owner's own `__getattribute__` and `__getattr__`."""
    try:
        return (threading.local if issubclass(type(owner), threading.local) else object).__getattribute__(owner, name)
    except (AttributeError, ValueError):  # ValueError: an empty cell
        return ABSENT


def members(cls: type) -> Iterator[str]:
    """The attributes that a Python class keeps in `__slots__`."""
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            yield from (name for name, member in vars(base).items() if type(member) is types.MemberDescriptorType)


def items(sequence: Any) -> list[Any]:
    base: Any = next(base for base in SEQUENCES if issubclass(type(sequence), base))
    return list(base.__iter__(sequence))


def cells(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def class_namespace(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, which is a new proxy each time."""
    return gc.get_referents(vars(cls))[0]  # type: ignore[no-any-return]


def _context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _cached_value(function: Any) -> Any:
    return function() if function.cache_info().currsize else ABSENT


def _wrapped_mapping(view: Any) -> Any:
    return gc.get_referents(view)[0]


def _proxied(proxy: Any) -> Any:
    try:
        return proxy.__sizeof__.__self__
    except (ReferenceError, AttributeError):
        return ABSENT


_NO_ENTRIES: dict[Any, Any] = {}
_READERS: dict[type, Callable[[Any], Any]] = {
    contextvars.ContextVar: _context_value,
    weakref.ref: weakref.ref.__call__,
    types.MappingProxyType: _wrapped_mapping,
    threading.Event: threading.Event.is_set,
    multiprocessing.synchronize.Event: multiprocessing.synchronize.Event.is_set,
    **dict.fromkeys(weakref.ProxyTypes, _proxied),
    **dict.fromkeys(map(type, (_NO_ENTRIES.keys(), _NO_ENTRIES.values(), _NO_ENTRIES.items())), _wrapped_mapping),
    nn_modules.CustomOp: nn_modules.custom_op_function,
}


def reader_of(value: Any) -> Callable[[Any], Any] | None:
    """How to get at the one value inside an object that keeps it out of its attributes."""
    if type(value) is functools._lru_cache_wrapper:  # as in `@cache def get_model():`
        code = getattr(value.__wrapped__, "__code__", None)
        return _cached_value if code and not code.co_argcount and not is_installed(code.co_filename) else None
    if value is threading.current_thread:
        return operator.call
    for cls in type(value).__mro__:
        if cls in _READERS:
            return _READERS[cls]
    return None


class Via(enum.Enum):
    """How an object is reached from its parent, given a key."""

    LOCAL = enum.auto()
    GLOBAL = enum.auto()
    ATTRIBUTE = enum.auto()  # in the parent's `__dict__`
    FIELD = enum.auto()  # by `getattr`, which runs no Python code for it
    KEY = enum.auto()
    INDEX = enum.auto()
    CELL = enum.auto()
    OTHER = enum.auto()  # the key is only a label


class ObjectKey:
    """A dict's key that is an object, known by its `id` for as long as it lives, so that it is not kept alive."""

    __slots__ = ("_identity", "_kind", "_witness")

    def __init__(self, key: Any) -> None:
        """Raises `TypeError` or `RuntimeError` if nothing can tell of the key's death."""
        self._identity, self._kind = id(key), type(key).__name__
        # A weak reference to a tensor breaks `swap_tensors`.
        self._witness = references.weak(key.untyped_storage() if issubclass(type(key), Tensor) else key)

    def __repr__(self) -> str:
        return f"<{self._kind}>"

    @staticmethod
    def index(entries: dict[Any, Any], _: None) -> dict[int, Any]:
        return dict(zip(map(id, dict.keys(entries)), dict.values(entries), strict=True))

    @staticmethod
    def look_up(index: dict[int, Any], key: "ObjectKey") -> Any:
        return None if key._witness() is None else index.get(key._identity)


Children = Iterable[tuple[Via, Any, Any]]  # each with its key
Lister = Callable[[Any], Children]


def _is_plain(key: Any) -> bool:
    return type(key) in ATOMS or isinstance(key, enum.Enum) or (type(key) is tuple and all(map(_is_plain, key)))


def _entries(value: dict[Any, Any]) -> Children:
    for key, item in list(dict.items(value)):
        if not _is_plain(key):
            try:
                entry = Via.KEY, ObjectKey(key), item
            except (TypeError, RuntimeError):
                entry = Via.OTHER, f"[<{type(key).__name__}>]", item  # type: ignore[assignment]
            yield entry
            yield Via.OTHER, ".<key>", key
        elif type(item) not in ATOMS:
            yield Via.KEY, key, item


def _indexed(sequence: Any) -> Children:
    found = items(sequence)
    return () if ATOMS.issuperset(map(type, found)) else ((Via.INDEX, *pair) for pair in enumerate(found))


def attributes(value: Any) -> Children:
    scope = attribute(value, "__dict__")
    return [(Via.ATTRIBUTE, name, item) for name, item in list(scope.items()) if type(item) not in ATOMS]


def _fields(names: tuple[str, ...], value: Any) -> Children:
    return ((Via.FIELD, name, attribute(value, name)) for name in names)


def _tensor(tensor: Tensor) -> Children:
    yield Via.OTHER, "._base", references.base_of(tensor)
    if tensor.is_leaf or tensor.retains_grad:
        yield Via.FIELD, "grad", tensor.grad
    yield Via.OTHER, ".grad_fn", tensor.grad_fn


_LISTERS: list[tuple[Any, Lister]] = [
    (dict, _entries),
    (SEQUENCES, _indexed),
    (types.FunctionType, lambda value: [(Via.CELL, name, attribute(c, "cell_contents")) for name, c in cells(value)]),
    *((base, functools.partial(_fields, names)) for base, names in _FIELDS.items()),
    (Tensor, _tensor),
    (contextvars.ContextVar, lambda variable: [(Via.OTHER, ".get()", variable.get(None))]),
    (_UNORDERED, lambda value: [(Via.OTHER, ".<item>", item) for item in gc.get_referents(value)]),
]


def listers(kind: type) -> list[Lister]:
    """The ways to list all that an instance of `kind` holds. They may leave out `ATOMS`, which hold nothing."""
    found: list[Lister] = [attributes] if kind.__dictoffset__ or issubclass(kind, threading.local) else []
    found += [lister for base, lister in _LISTERS if issubclass(kind, base)]
    if slots := tuple(members(kind)):
        found.append(functools.partial(_fields, slots))
    if references.is_node(kind):
        found.append(lambda node: [(Via.OTHER, *pair) for pair in references.held_by_node(node)])
    return found
