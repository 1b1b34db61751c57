"""Puts stand-ins in their slots for a capture, sees what the call stores, and then puts everything back."""

import collections
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import Tensor

from graphtrack.compat import autograd, dynamo
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime.window import Window
from graphtrack.replay.state.hints import contents
from graphtrack.replay.state.names import Names
from graphtrack.replay.state.slots import ABSENT, PLAIN_DICTS, Kind, Slot, attribute, is_value, members_of, same_value
from graphtrack.replay.state.snapshot import Snapshot

ORDER = object()  # as an `Assignment`'s key: it is of the order of a dict's keys


@dataclass(frozen=True, slots=True)
class Assignment:
    """The call left `new` at `key` of what `container` holds. For a list, the key is a slice."""

    container: Slot
    key: Any
    old: Any
    new: Any  # ABSENT for a deletion

    @property
    def replaces_data(self) -> bool:
        return self.container.kind is Kind.TENSOR and self.key == "data"

    @property
    def slot(self) -> Slot | None:
        if isinstance(self.key, slice):
            return None
        return self.container.children.get(("item" if self.container.kind is Kind.DICT else "attr", self.key))


def owning_class(container: Slot) -> type | None:
    """A class's dict must be written through the class, which caches its lookups."""
    return container.parent.value if container.step == "namespace" and container.parent else None


def put_item(entries: dict[Any, Any], key: Any, value: Any) -> None:
    """Write an entry without running a subclass's own code, whose effects are stores of their own."""
    base: Any = collections.OrderedDict if isinstance(entries, collections.OrderedDict) else dict
    if value is not ABSENT:
        base.__setitem__(entries, key, value)
    elif key in entries:
        base.__delitem__(entries, key)


def put_attribute(owner: object, name: str, value: Any) -> None:
    base: Any = type if isinstance(owner, type) else object
    if value is not ABSENT:
        base.__setattr__(owner, name, value)
    elif isinstance(owner, type) or attribute(owner, name) is not ABSENT:
        base.__delattr__(owner, name)


def put_items(sequence: Any, items: list[Any]) -> None:
    base: Any = list if isinstance(sequence, list) else collections.deque
    base.clear(sequence)
    base.extend(sequence, items)


def tuple_like(cls: type, items: Any) -> Any:
    """Torch's result types and the like take one sequence, and named tuples are built as plain ones."""
    return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)  # type: ignore[type-var]


def _differs(old: Any, new: Any) -> bool:
    return old is not new and not (is_value(old) and same_value(old, new))


def _is_unchanged(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    return len(before) == len(now) and all(map(is_, [*before, *before.values()], [*now, *now.values()]))


def _could_store(slot: Slot, key: Any, names: Names, is_likely: bool) -> bool:
    """Whether the call's code could have changed this entry. If not, another thread did."""
    if names.traced and slot.step == "root" and key not in names.stored and dynamo.is_own_global(key):
        return False  # the compiled code stays whatever becomes of the capture, and needs this
    if slot.keys is None:
        return True
    holds_attributes = slot.key == "__dict__" or slot.step in ("root", "namespace")
    return key in names.assigned if holds_attributes and not is_likely else key in slot.keys or key in names.mentioned


def _is_reordered(before: list[Any], entries: dict[Any, Any]) -> bool:
    """Whether the keys are in another order than stores would leave: the old ones as they were, then the new."""
    kept = [key for key in before if dict.__contains__(entries, key)]
    return not all(
        old is new or (is_value(old) and old == new) for old, new in zip(kept, members_of(entries), strict=False)
    )


def reorder(entries: dict[Any, Any], keys: list[Any]) -> None:
    for key in keys:
        value = dict.get(entries, key, ABSENT)
        put_item(entries, key, ABSENT)
        put_item(entries, key, value)


def _appended(before: list[Any], now: Any) -> list[Any]:
    """What was appended. A full deque has dropped as many items from its other end."""
    items = list(now)
    is_full = len(items) == getattr(now, "maxlen", None)
    drops = range(len(before) + 1) if is_full else [0]
    dropped = next(n for n in drops if not is_full or all(a is b for a, b in zip(before[n:], items, strict=False)))
    return items[len(before) - dropped :]


class Journal:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.replacements: dict[int, Any] = {}  # by the `id` of the original
        self._substitutions: list[Assignment] = []
        self._before: dict[Slot, Any] = {}
        self._orders: dict[Slot, list[Any]] = {}
        self._attributes: dict[Slot, Any] = {}
        self._tensors: list[tuple[Slot, Tensor, Window, bool, int | None]] = []
        self._classes: dict[Slot, type] = {}
        self._tags: dict[Slot, set[str]] = {}  # the attributes of tensors whose dict has no slot

    def current(self, slot: Slot) -> Any:
        return self.replacements.get(id(slot.value), slot.value)

    def begin(self, stand_ins: dict[Slot, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments to call the function with."""
        snapshot = self.snapshot
        self.replacements = {id(slot.value): stand_in for slot, stand_in in stand_ins.items()}
        self.replacements[id(snapshot.kwargs.value)] = dict(snapshot.kwargs.value)
        args = list(snapshot.args.value)
        holders = [slot for slot in snapshot.slots if slot.kind is Kind.SEQUENCE or type(slot.value) is weakref.ref]
        for slot in reversed(holders):  # children first, so that tuples are rebuilt from the inside
            if type(slot.value) is weakref.ref and id(slot.value()) in self.replacements:  # as an RNN keeps them
                self.replacements[id(slot.value)] = weakref.ref(self.replacements[id(slot.value())])
            elif issubclass(type(slot.value), tuple) and slot.kind is Kind.SEQUENCE:
                items = [self.replacements.get(id(item), item) for item in slot.value]
                if any(new is not old for new, old in zip(items, slot.value, strict=True)):
                    self.replacements[id(slot.value)] = tuple_like(type(slot.value), items)
        for slot in snapshot.slots:
            if id(slot.value) not in self.replacements and slot.step != "attr":
                continue
            value, parent = self.current(slot), slot.parent
            if parent is snapshot.args:
                args[slot.key] = value
            elif parent and parent.kind is not Kind.LAZY and not isinstance(parent.value, tuple | weakref.ref):
                is_grad = parent.kind is Kind.TENSOR and slot.key == "grad" and self.current(parent) is not parent.value
                if (value is not slot.value or is_grad) and slot.kind is not Kind.UNREAD:
                    self._substitute(slot, parent, value)
        self._remember()
        return tuple(args), self.current(snapshot.kwargs)

    def _substitute(self, slot: Slot, parent: Slot, value: Any) -> None:
        key = list(parent.value)[slot.key] if slot.step == "nth" else slot.key
        try:
            if slot.step == "read" or slot.is_fixed:
                raise AttributeError
            self._put(parent, key, value)
        except AttributeError:
            cause = f"`{slot.path}` holds a new tensor on each call, in a place that cannot be assigned to"
            raise Obstacle(cause, "Pass the tensor as an argument.") from None
        self._substitutions.append(Assignment(parent, key, slot.value, value))

    def _put(self, container: Slot, key: Any, value: Any) -> None:
        target = self.current(container)
        if container.kind is Kind.SEQUENCE:
            put_items(target, value) if isinstance(key, slice) else target.__setitem__(key, value)
        elif container.kind is not Kind.DICT:
            put_attribute(target, key, value)
        elif (cls := owning_class(container)) is not None:
            put_attribute(cls, key, value)
        else:
            put_item(target, key, value)

    def _remember(self) -> None:
        current = self.replacements.get
        for slot in self.snapshot.slots:
            value = current(id(slot.value), slot.value)
            if slot.kind is Kind.DICT:
                self._before[slot] = value.copy() if type(value) is dict else dict(dict.items(value) or ())
                if slot.keys is None and slot is not self.snapshot.kwargs and value:
                    self._orders[slot] = members_of(value)
            elif slot.kind is Kind.SEQUENCE and not isinstance(value, tuple):
                self._before[slot] = list(value)
            elif slot.kind is Kind.SET or (slot.kind is Kind.ARRAY and value is slot.value):
                self._before[slot] = value.copy()
            elif slot.kind is Kind.TENSOR:
                state = Window.of(value), value.requires_grad, autograd.version(value)
                self._tensors.append((slot, value.detach(), *state))
                if ("attr", "__dict__") not in slot.children:
                    self._tags[slot] = set(vars(value))
            elif slot.kind is Kind.OBJECT:
                self._classes[slot] = type(slot.value)
            if slot.step == "attr" and slot.parent and slot.key != "__dict__":
                self._attributes[slot] = attribute(self.current(slot.parent), slot.key)

    def end(self, names: Names) -> tuple[list[Assignment], list[Slot], Obstacle | None]:
        """Undo it all. Returns the stores, the tensors whose version rose, and any change that cannot be replayed."""
        stores = [*self._stores(names), *self._new_data()]  # the others may be of views of the old data
        bumped = [slot for slot, _, _, _, before in self._tensors if autograd.version(self.current(slot)) != before]
        obstacles = [*self._undo_the_rest(), *self._undo_tags(names.mentioned)]
        reordered = [
            Assignment(slot, ORDER, keys, members_of(self.current(slot)))
            for slot, keys in self._orders.items()
            if _is_reordered(keys, self.current(slot))
        ]
        for store in stores:
            if isinstance(store.key, slice) and store.container.append_only:
                put_items(store.container.value, self._before[store.container])
            else:
                self._put(store.container, store.key, store.old)
        for store in reversed(self._substitutions):
            self._put(store.container, store.key, store.old)
        for slot in self._orders.keys() & {made.container for made in (*stores, *reordered)}:
            if _is_reordered(self._orders[slot], self.current(slot)):  # a key that is put back goes to the end
                reorder(self.current(slot), self._orders[slot])
        for made in reordered:
            if made.container.argument:
                stores.append(made)
            else:  # as a cache that drops its oldest entry does, which has a new order for each call
                path = made.container.path
                obstacles.append(Obstacle(f"it changes the order of `{path}`", "Do that outside.", path=path))
        self._orders.clear()
        self._before.clear()
        self._attributes.clear()
        self._tensors.clear()
        self._tags.clear()
        self._classes.clear()
        self._substitutions.clear()
        return stores, bumped, next(iter(obstacles), None)

    def _stores(self, names: Names) -> Iterator[Assignment]:
        is_alone, current = len(sys._current_frames()) == 1, self.replacements.get
        for slot, before in self._attributes.items():
            if slot.parent and _differs(before, now := attribute(self.current(slot.parent), slot.key)):
                yield Assignment(slot.parent, slot.key, before, now)
        for slot, before in self._before.items():
            now = current(id(slot.value), slot.value)
            if slot.kind is Kind.DICT:
                if type(now) in PLAIN_DICTS and (not (before or now) or _is_unchanged(before, now)):
                    continue
                for key in [*before, *(key for key in list(now) if key not in before)]:
                    old, new = before.get(key, ABSENT), dict.get(now, key, ABSENT)
                    if _differs(old, new) and _could_store(slot, key, names, is_alone or old is ABSENT):
                        yield Assignment(slot, key, old, new)
            elif slot.append_only:
                if added := _appended(before, now):
                    yield Assignment(slot, slice(len(before), None), [], added)
            elif slot.kind is Kind.SEQUENCE and (len(now) != len(before) or any(map(_differs, before, now))):
                yield Assignment(slot, slice(None), before, list(now))

    def _new_data(self) -> Iterator[Assignment]:
        for slot, alias, window, _, _ in self._tensors:
            if Window.of(tensor := self.current(slot)) != window:
                yield Assignment(slot, "data", alias, tensor.data)

    def _undo_tags(self, mentioned: set[str]) -> Iterator[Obstacle]:
        for slot, before in self._tags.items():
            now = vars(self.current(slot))
            for name in sorted((now.keys() - before) & mentioned):
                del now[name]
                yield Obstacle(f"it sets `{slot.path}.{name}`", "Set it before the call.", path=f"{slot.path}.{name}")

    def _undo_the_rest(self) -> Iterator[Obstacle]:
        for slot, _, _, requires_grad, _ in self._tensors:
            tensor = self.current(slot)
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.requires_grad_(requires_grad)
                yield Obstacle(
                    f"it changes `{slot.path}.requires_grad`", "Do that before the call, or on a `.detach()`."
                )
        for slot, cls in self._classes.items():
            if type(slot.value) is not cls:
                object.__setattr__(slot.value, "__class__", cls)
                yield Obstacle(f"it changes the class of `{slot.path}`", "Do that outside.", names="__class__")
        for slot in self.snapshot.of_kind(Kind.ARRAY, Kind.SET):
            if (before := self._before.get(slot)) is None:
                continue
            if slot.kind is Kind.ARRAY and contents(slot.value) != contents(before):
                slot.value[...] = before
                yield Obstacle(f"it writes the numpy array `{slot.path}`", "Keep that state in a tensor.")
            elif slot.kind is Kind.SET and slot.value != before:
                slot.value.clear()
                slot.value.update(before) if isinstance(before, set) else slot.value.extend(before)
                yield Obstacle(f"it changes `{slot.path}`", "Do that outside the captured function.")
        for slot in self.snapshot.slots:
            if slot.step == "read" and slot.parent and _differs(slot.value, slot.key(slot.parent.value)):
                if hasattr(slot.key, "restore"):
                    slot.key.restore(slot.parent.value, slot.value)
                yield Obstacle(f"it sets `{slot.parent.path}`", "Do that outside the captured function.")
