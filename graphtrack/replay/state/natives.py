"""State that an object keeps in C, and that code can use with no call for the profile hook to see.

Its bytes and its fields are read, so that they can be guarded. If it can be indexed, counted or tested in some other
way, it is opaque, unless it is known not to change.
"""

import contextlib
import ctypes
import io
import random
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphtrack.observe.children import ABSENT, SEQUENCES

MAX_VALUE_NBYTES = 64 << 10  # of a buffer, an array or a CPU tensor whose contents are compared on every call
_PROTOCOLS = frozenset(
    ("__getitem__", "__setitem__", "__iter__", "__len__", "__contains__", "__bool__", "__float__", "__int__")
)
# The C types of these packages are immutable, or have guards of their own.
_STEADY = {"torch", "numpy", "triton", "types", "typing", "re", "datetime", "functools", "operator", "weakref", "_abc"}
_CUDA_HANDLES = ("CUfunction", "CUkernel", "CUmodule", "CUlibrary", "CUstream", "CUcontext", "cudaStream_t")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SCRIPT_CONTAINERS = ("ScriptDict", "ScriptList")


@dataclass(frozen=True, slots=True)
class NativeField:
    """Reads an attribute that C code computes."""

    name: str
    is_assigned: bool  # by the call's code

    def __call__(self, owner: object) -> Any:
        try:
            return object.__getattribute__(owner, self.name)
        except Exception:
            return ABSENT

    def restore(self, owner: object, old: object) -> None:
        if self.is_assigned:
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(owner, self.name, old)


@dataclass(frozen=True, slots=True)
class NativeBytes:
    """Reads an `array.array`, a `memoryview`, a ctypes object or any other buffer."""

    is_assigned: bool  # by the call's code; otherwise a change is another thread's or process's

    def __call__(self, owner: Any) -> bytes:
        return memoryview(owner).tobytes()

    def restore(self, owner: Any, old: bytes) -> None:
        if self.is_assigned and (view := memoryview(owner)).nbytes == len(old) and view.c_contiguous:
            np.frombuffer(view, np.uint8)[:] = np.frombuffer(old, np.uint8)
        elif self.is_assigned and hasattr(owner, "frombytes"):
            view.release()
            del owner[:]
            owner.frombytes(old)


def buffer_nbytes(value: Any) -> int | None:
    """None unless the object is a buffer whose bytes are its state."""
    if callable(value) or isinstance(value, ctypes._Pointer):
        return None
    try:
        return memoryview(value).nbytes
    except (TypeError, ValueError, BufferError):
        return None


def native_bases(cls: type) -> list[type]:
    """The classes that give instances of `cls` state in C which may change."""
    is_bound = any(base.__name__ == "pybind11_object" for base in cls.__mro__)
    if is_bound and hasattr(cls, "__members__"):  # an enum
        return []
    return [base for base in cls.__mro__[:-1] if (is_bound or _is_native(base)) and not _is_steady(base)]


def _is_native(cls: type) -> bool:
    is_static = not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)
    return is_static or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _is_steady(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    if package == "builtins":  # which is also what an extension's type says if it names no module
        return not cls.__flags__ & _HEAP_TYPE and cls is not memoryview
    is_known = (package in _STEADY and cls is not np.void) or cls.__name__ in ("Decimal", "pybind11_object")
    is_known = is_known or (package == "cuda" and cls.__name__ in _CUDA_HANDLES)
    return is_known and cls.__name__ not in _SCRIPT_CONTAINERS


def is_opaque(value: object, bases: list[type]) -> bool:
    """Whether an operator or a built-in function would read state that no guard can."""
    used = {name for base in bases for name in _PROTOCOLS.intersection(vars(base)) if not _is_python(vars(base)[name])}
    return bool(used - {"__bool__"} if callable(value) else used)


def fields(bases: list[type], names: Collection[str]) -> Iterator[str]:
    """Those of `names` that are computed attributes."""
    for base in bases:
        for name, member in vars(base).items():
            if name in names and not name.startswith("__"):
                is_bound = isinstance(member, property) and not _is_python(member.fget)
                if is_bound or isinstance(member, types.GetSetDescriptorType | types.MemberDescriptorType):
                    yield name


def _is_python(function: object) -> bool:
    return function is None or type(function) is types.FunctionType


def is_bound_to_state(value: Any) -> bool:
    """Whether `value` is a C method of an object that has to be guarded, as `table.get` and `steps.__next__` are."""
    if type(value) not in (types.BuiltinMethodType, types.MethodWrapperType):
        return False
    cls = type(value.__self__)
    if issubclass(cls, (dict, set, *SEQUENCES)):
        return True
    # Files and generators of random numbers matter only if the method is called, which the profile hook judges.
    if issubclass(cls, (types.NoneType, types.ModuleType, type, io.IOBase, random.Random, np.random.RandomState)):
        return False
    return cls.__name__ != "PyCapsule" and "pybind11" not in str(cls.__module__)
