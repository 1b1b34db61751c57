"""Which `Kind` a slot is, and so how what it holds is guarded."""

import logging
import operator
import threading
import types
import weakref
from typing import TYPE_CHECKING

import numpy as np
import torch

from graphtrack.compat import dispatcher, nn_modules, references
from graphtrack.observe import children
from graphtrack.observe.children import ABSENT, SEQUENCES, attribute
from graphtrack.observe.recorder import storage_of
from graphtrack.replay.state import hidden, libraries, natives
from graphtrack.replay.state.slots import PLAIN_DICTS, Kind, Slot
from graphtrack.replay.state.snapshot import Transparent

if TYPE_CHECKING:
    from graphtrack.replay.state.walk import SlotWalk

FIELDS = children.CALLABLE_FIELDS | {types.CellType: ("cell_contents",), property: ("fget",)}
_SETS = (set, frozenset, bytearray)
_CONTAINERS = ((np.ndarray, Kind.ARRAY), (dict, Kind.DICT), (SEQUENCES, Kind.SEQUENCE), (_SETS, Kind.SET))
_OPAQUE = (logging.Logger, logging.Handler, torch.Generator, torch.Stream, torch.Event)
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)


def kind_of(walk: "SlotWalk", slot: Slot) -> Kind:
    value = slot.value
    cls = type(value)
    if cls in PLAIN_DICTS:
        return Kind.DICT
    if issubclass(cls, torch.Tensor):
        if dispatcher.dispatches(cls):
            return Kind.OBJECT
        if torch.nn.parameter.is_lazy(value):
            return Kind.IDENTITY
        if storage_of(value) is None or value.is_quantized:
            walk.refuse(f"`{slot.path}` is not a dense tensor", "Use dense tensors.")
            return Kind.IDENTITY
        return Kind.TENSOR
    for bases, kind in _CONTAINERS:
        if issubclass(cls, bases):
            return kind
    if issubclass(cls, hidden.CONSUMED) and cls not in weakref.ProxyTypes:
        if hidden.is_used(walk, slot):
            walk.refuse(f"it uses up `{slot.path}`, a {cls.__name__}", hidden.PASS_IT_IN)
        return Kind.IDENTITY
    if cls is operator.attrgetter or cls is operator.methodcaller:
        walk.names.reflected.add(object)
    if (
        cls in FIELDS
        or children.reader_of(value)
        or issubclass(cls, threading.local)
        or natives.is_bound_to_state(value)
    ):
        return Kind.OBJECT
    if not issubclass(cls, hidden.NOT_NATIVE) and (native := natives.native_bases(cls)):
        if (nbytes := natives.buffer_nbytes(value)) is not None and nbytes <= natives.MAX_VALUE_NBYTES:
            return Kind.OBJECT
        if (nbytes is not None or natives.is_opaque(value, native)) and hidden.is_used(walk, slot):
            walk.refuse(f"it uses `{slot.path}`, a {cls.__name__}, whose state cannot be seen", hidden.PASS_IT_IN)
        holder = slot.parent.parent if slot.parent and slot.parent.step == "namespace" else None
        if holder is not None and not libraries.is_library_module(str(cls.__module__)):
            walk.names.reflected.add(holder.value)  # an extension's helper, which can read any instance whole
    if not has_inside(value) or issubclass(cls, (type, types.ModuleType, Transparent)):
        return Kind.IDENTITY
    by_content = slot.path in walk.loose or (slot.argument is not None and not issubclass(cls, _STATEFUL))
    return Kind.OBJECT if by_content or not can_weakref(value) else Kind.IDENTITY


def is_plain_module(cls: type) -> bool:
    """Whether its instances are modules whose state is all in their dicts."""
    others = (dict, set, *SEQUENCES, threading.local, BaseException, Transparent, torch.jit.ScriptModule)
    is_module = issubclass(cls, torch.nn.Module) and not issubclass(cls, (*others, *hidden.CONSUMED))
    return is_module and not any(children.members(cls))


def has_inside(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, _OPAQUE) or str(cls.__module__).startswith(nn_modules.OPAQUE_PACKAGES):
        return issubclass(cls, Transparent | torch.nn.Module | threading.Thread)
    return cls in FIELDS or isinstance(attribute(value, "__dict__"), dict) or any(children.members(cls))


def can_weakref(value: object) -> bool:
    return references.can_weakref(value) and value is not ABSENT
