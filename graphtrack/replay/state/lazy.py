"""The walk's step into a large container, which has slots only for what the call uses.

Names cannot tell: `x.data` anywhere in the call makes a dataset's `self.data` reachable. So a capture finds a proxy in
the container's place (`record/proxies.py`), and a container is lazy only where one can be put.
"""

import collections
import types
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from graphtrack.compat import nn_modules
from graphtrack.replay.state.lazy_uses import LARGE
from graphtrack.replay.state.mentions import APPEND, Keys
from graphtrack.replay.state.natives import MAX_VALUE_NBYTES
from graphtrack.replay.state.slots import PLAIN_DICTS, SEQUENCES, Kind, Slot, attribute, is_value, members
from graphtrack.replay.state.snapshot import Snapshot

if TYPE_CHECKING:
    from graphtrack.replay.state.walk import SlotWalk

CONTAINERS = (dict, *SEQUENCES, set)
BUFFERS = (np.ndarray, bytearray)
TYPES = (*CONTAINERS, *BUFFERS)
PLAIN = (*PLAIN_DICTS, *SEQUENCES, set, np.ndarray)  # of the others, and of subclasses, any use is one of all
APPENDABLE = (list, collections.deque)
_FEW = 16  # the items of a container this short are each judged on their own


def add(walk: "SlotWalk", slot: Slot, keys: Keys, *, fresh: bool) -> bool:
    """Make the slot of an instance of `TYPES` lazy, if it should be. `keys` are those that its bytecode uses."""
    value, names, uses = slot.value, walk.names, walk.names.lazy
    if slot.key in nn_modules.BOOKKEEPING or callable(value):
        return False
    is_forced = slot.path in uses.forced
    if slot.path in uses.whole or not (is_forced or _is_large(value, uses.large, walk.attributes)):
        return False
    only_appends = keys == frozenset([APPEND]) and type(value) in APPENDABLE
    is_bounded = only_appends or (keys is not None and type(value) in PLAIN_DICTS)
    is_input = isinstance(value, BUFFERS) and slot.parent in (walk.snapshot.args, walk.snapshot.kwargs)
    if (is_bounded and not is_forced) or is_input or _is_model(value):
        return False
    # Compiled code has guards of its own, and `type(x)` sees through a proxy.
    if names.traced or names.asks_types or not walk.subject.can_restart or not _is_replaceable(slot, walk.snapshot):
        return False
    if not fresh:  # another name has given it slots already, so the walk begins again
        uses.force(slot.path)
        return True
    slot.kind, slot.append_only = Kind.LAZY, type(value) in APPENDABLE
    for reading in list(uses.readings.get(slot.path, ())) if type(value) in PLAIN else ():
        try:
            found = reading(value)
        except (TypeError, AttributeError, ValueError):  # it was of another type
            continue
        walk.add(slot, "read", reading, found, reading.path(slot.path))
    return True


def check_aliases(walk: "SlotWalk") -> None:
    """A container stays lazy only if the call cannot get around its proxy."""
    if not (lazy := walk.snapshot.of_kind(Kind.LAZY)):
        return
    fixed = {slot.first for slot in walk.snapshot.of_kind(Kind.SAME) if not _is_replaceable(slot, walk.snapshot)}
    for slot in lazy:
        holders = [slot]  # a tuple is replaced along with its item
        while (parent := holders[-1].parent) is not None and isinstance(parent.value, tuple):
            holders.append(parent)
        if id(slot.value) in walk.rooted or not fixed.isdisjoint(holders):
            walk.names.lazy.use_whole(slot.path)


def paths(snapshot: Snapshot) -> set[str]:
    """Those at which a capture finds a proxy."""
    return {slot.path for slot in snapshot.of_kind(Kind.LAZY, Kind.SAME) if (slot.first or slot).kind is Kind.LAZY}


def _first(container: Any) -> Any:
    if isinstance(container, dict):
        return next(iter(dict.values(container)), None)
    return next(_base(container).__iter__(container), None)


def _base(container: Any) -> Any:
    """Whose methods run none of a subclass's own code."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def length(container: Any) -> int:
    return _base(container).__len__(container)  # type: ignore[no-any-return]


def _is_large(value: Any, limit: int, attributes: frozenset[str]) -> bool:
    """Whether it has more than `limit` items, with those of the containers among them and in their `attributes`."""
    if issubclass(type(value), BUFFERS):
        nbytes = value.nbytes if isinstance(value, np.ndarray) else len(value)
        return nbytes * LARGE > limit * MAX_VALUE_NBYTES
    if length(value) <= _FEW:
        return False
    pending = [value]
    while pending:  # items are counted before they are added, so a huge container or a cycle ends this at once
        if issubclass(cls := type(each := pending.pop()), CONTAINERS):
            if (limit := limit - length(each)) < 0:
                return True
            pending += list(dict.values(each) if issubclass(cls, dict) else _base(each).__iter__(each))
        elif not (is_value(each) or callable(each) or issubclass(cls, torch.Tensor | types.ModuleType)):
            own = attribute(each, "__dict__")
            named = (own[name] for name in attributes.intersection(own)) if type(own) is dict else ()
            pending += [inner for inner in named if issubclass(type(inner), CONTAINERS)]
    return False


def _is_model(value: Any) -> bool:
    """A call uses all of a list of layers or weights, and all of an optimizer's state."""
    if isinstance(value, BUFFERS):
        return False
    is_keyed_by_objects = isinstance(value, dict) and not is_value(next(dict.__iter__(value), None))
    return is_keyed_by_objects or issubclass(type(_first(value)), torch.nn.Parameter | torch.nn.Module)


def _is_replaceable(slot: Slot, snapshot: Snapshot) -> bool:
    if (parent := slot.parent) is None or slot.is_fixed:
        return False
    if parent is snapshot.args or parent.kind is Kind.LAZY:
        return True
    if slot.step == "attr":
        return type(parent.value) is types.CellType or slot.key in members(type(parent.value))
    return slot.step in ("item", "nth") and (not isinstance(parent.value, tuple) or _is_replaceable(parent, snapshot))
