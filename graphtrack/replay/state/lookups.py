"""How a later call finds each slot again."""

import operator
import types
import weakref

from graphtrack.observe.source import Lookup, Variable
from graphtrack.replay.state.slots import ABSENT, SEQUENCES, Kind, Slot, attribute, class_namespace, members_of
from graphtrack.replay.state.snapshot import Snapshot

ARGS, KWARGS = Variable(), Variable()


class Lookups(dict[Slot, Variable]):
    """Made as they are asked for. They hold keys, but none of the slots' values."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__({snapshot.args: ARGS, snapshot.kwargs: KWARGS})

    def __missing__(self, slot: Slot) -> Variable:
        if slot.parent is None:
            lookup = Lookup("first", (slot.value,)) if slot.kind is Kind.DICT else Lookup(weakref.ref(slot.value))
        else:
            lookup = _step(slot, slot.parent.value, self[slot.parent])
        return self.setdefault(slot, lookup)


def _step(slot: Slot, owner: object, parent: Variable) -> Lookup:
    """None of these runs a subclass's own code."""
    if slot.step == "item":
        if type(owner) is dict or type(owner) in SEQUENCES:
            return Lookup(operator.getitem, (parent, slot.key))
        if isinstance(owner, dict):
            return Lookup(dict.get, (parent, slot.key, ABSENT))
        return Lookup(next(base for base in SEQUENCES if isinstance(owner, base)).__getitem__, (parent, slot.key))
    if slot.step == "nth":
        return Lookup(operator.getitem, (Lookup(list, (Lookup("method", (parent, "values")),)), slot.key))
    if slot.step == "member":
        return Lookup(operator.getitem, (Lookup(members_of, (parent,)), slot.key))
    if slot.step != "attr":
        return Lookup(class_namespace if slot.step == "namespace" else slot.key, (parent,))
    if slot.value is ABSENT:
        return Lookup(attribute, (parent, slot.key))
    is_intercepted = slot.key == "__dict__" and isinstance(type(owner).__getattribute__, types.FunctionType)
    return Lookup(object.__getattribute__ if is_intercepted else getattr, (parent, slot.key))


def address_of(tensor: Variable) -> Lookup:
    return Lookup("method", (tensor, "data_ptr"))
