"""The process's memory, read as words."""

import ctypes
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphtrack.errors import GraphtrackWarning

WORD = 8
TYPE, LENGTH = 8, 16  # in a PyObject, and in a list, a tuple or a dict
TUPLE_ITEMS = tuple.__basicsize__  # Python 3.14 keeps a hash before them
_MANY_WORDS = 512  # from here on `take` is quicker than an index, which checks its bounds first

# Index with `address // WORD - 1`: numpy takes a null base for "allocate".
_EVERYTHING: Any = (ctypes.c_uint64 * 2**54).from_address(WORD)
MEMORY = np.frombuffer(_EVERYTHING, dtype=np.uint64)
MEMORY.flags.writeable = False

Stages = list[list[int]]  # addresses: those of a stage are safe to read while the earlier stages are unchanged
Witness = list[tuple[NDArray[np.int64], bytearray]]  # for each stage: its indices in `MEMORY`, and what they held
Experiment = tuple[object, Callable[[Any], object]]  # an object, and a change that its words have to reveal


def has_plain_objects() -> bool:
    """Whether an object starts with a reference count and a type, and its `id` is its address."""
    is_usual = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    if not (is_usual and ctypes.sizeof(ctypes.c_void_p) == WORD and object.__basicsize__ == 2 * WORD):
        return False
    return [*memoryview(items_of((int, str))).cast("Q")] == [id(int), id(str)]


def warn_of_layout(what: str) -> None:
    warnings.warn(
        f"graphtrack does not recognise how {what} in memory, so it checks them one by one before each replay. "
        "The results are the same, but a large model's calls take several times the host time.",
        GraphtrackWarning,
        stacklevel=2,
    )


def read(address: int) -> int:
    return _EVERYTHING[address // WORD - 1]  # type: ignore[no-any-return]


def block(address: int, nbytes: int) -> list[int]:
    return _EVERYTHING[address // WORD - 1 : (address + nbytes) // WORD - 1]  # type: ignore[no-any-return]


def items_of(items: tuple[Any, ...]) -> bytes:
    """The addresses of a tuple's items, in a fraction of the time that `id` would take."""
    first = (id(items) + TUPLE_ITEMS) // WORD - 1
    return MEMORY[first : first + len(items)].tobytes()


def changed(address: int, nbytes: int, change: Callable[[], object]) -> list[int]:
    """The offsets of the words that `change` alters."""
    before = block(address, nbytes)
    change()
    return [WORD * at for at, (old, new) in enumerate(zip(before, block(address, nbytes), strict=True)) if old != new]


def indices(addresses: list[int]) -> NDArray[np.int64]:
    return np.array(addresses, dtype=np.int64) // WORD - 1


def witness(stages: Iterable[list[int]]) -> Witness:
    """The words as they are now."""
    return [(words, bytearray(MEMORY[words])) for words in map(indices, stages)]


def is_unchanged(stages: Witness) -> bool:
    for words, expected in stages:
        # A `bytearray` compares itself with any buffer, which saves a copy.
        if expected != (MEMORY[words] if len(words) < _MANY_WORDS else MEMORY.take(words, mode="wrap")):
            return False
    return True


def reveals(words_of: Callable[[Any], Stages | None], experiments: Iterable[Experiment]) -> bool:
    """Whether each object's words stay as they are until it is changed, and no longer."""
    for value, change in experiments:
        if not is_unchanged(before := witness(words_of(value) or ())):
            return False
        change(value)
        if is_unchanged(before):
            return False
    return True
