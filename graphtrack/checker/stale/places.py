"""Where an attribute or an item is kept, found out without running the program's own code."""

from collections.abc import Hashable
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphtrack.compat.references import MODULE_TABLES
from graphtrack.observe.children import ABSENT, SEQUENCES, attribute, class_namespace
from graphtrack.replay.state.slots import Slot, is_value

# The `id` of a dict, a list or an object, and a key in it. The two below stand in for an `id`, and the third for a key.
Place = tuple[int, Hashable]
CELL, ANY_OBJECT, WHOLE = 0, 1, object()

_OF_MODULES = torch.nn.Module.__getattr__


def _attribute(owner: Any, name: str) -> tuple[Place, Any] | None:
    """Where an attribute is kept, and its value. None if it would take the program's own code to find out."""
    cls = type(owner)
    if issubclass(cls, Tensor) and name == "grad":
        return ((id(owner), name), owner.grad) if owner.is_leaf else None
    own = None if issubclass(cls, type) else attribute(owner, "__dict__")
    if isinstance(own, dict):
        for table in (own, *map(own.get, MODULE_TABLES)) if issubclass(cls, torch.nn.Module) else (own,):
            if table is not None and name in table:
                return (id(table), name), table[name]
    for base in (owner if own is None else cls).__mro__:
        if (value := vars(base).get(name, ABSENT)) is not ABSENT:
            if type(value) is MemberDescriptorType and own is not None:
                return (id(owner), name), attribute(owner, name)
            if hasattr(type(value), "__get__"):
                return None
            if own is None or not isinstance(own, dict) or not is_value(value):
                return (id(class_namespace(base)), name), value
            return (id(own), name), value  # a default, which the instance may come to shadow
    is_computed = getattr(cls, "__getattr__", _OF_MODULES) is not _OF_MODULES or cls is ModuleType
    return ((id(own), name), ABSENT) if isinstance(own, dict) and not is_computed else None


def is_indexed(owner: Any) -> bool:
    cls = type(owner)
    return cls in SEQUENCES or issubclass(cls, tuple) or (cls is np.ndarray and owner.ndim == 1)


def _item(owner: Any, key: Any) -> tuple[Place, Any] | None:
    cls = type(owner)
    if issubclass(cls, dict) and (is_value(key) or issubclass(type(key), Tensor)):
        return (id(owner), key if is_value(key) else id(key)), dict.get(owner, key, ABSENT)
    if is_indexed(owner) and type(key) is int and -len(owner) <= key < len(owner):
        return (id(owner), key % len(owner)), owner[key]
    return None


def select(owner: Any, is_item: bool, key: Any) -> tuple[Place, Any] | None:
    if is_item:
        return _item(owner, key)
    if issubclass(type(owner), tuple) and key in (fields := getattr(type(owner), "_fields", ())):
        return _item(owner, fields.index(key))
    return _attribute(owner, key) if type(key) is str else None


def place_of(slot: Slot) -> Place | None:
    if slot.parent is None or slot.step not in ("item", "attr"):
        return None
    return (CELL, slot.path.partition("#")[0]) if slot.key == "cell_contents" else (id(slot.parent.value), slot.key)
