"""Writes the code that, after a replay, builds the call's result and makes its stores again."""

import collections
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import dispatcher, references
from graphtrack.memory import TensorMeta
from graphtrack.memory.layout import is_released
from graphtrack.observe.recorder import serial, storage_of
from graphtrack.observe.source import commas
from graphtrack.replay.guards.exact import Reader
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record import journal
from graphtrack.replay.record.arrays import WatchedArray
from graphtrack.replay.record.journal import Store
from graphtrack.replay.record.stand_ins import Buffer
from graphtrack.replay.runtime.window import Window
from graphtrack.replay.state import slots
from graphtrack.replay.state.slots import ABSENT, Kind, Slot, is_value
from graphtrack.replay.state.walk import MAX_DEPTH

_BASES = (
    object,
    dict,
    collections.OrderedDict,
    collections.defaultdict,
    list,
    collections.deque,
    types.SimpleNamespace,
)


@dataclass(slots=True)
class Fresh:
    """A storage that was born in the call and outlives it. Each replay copies it, whole, to a new one."""

    device: torch.device
    nbytes: int
    tensors: dict[str, Window] = field(default_factory=dict)  # by variable


@dataclass(slots=True)
class Whereabouts:
    """Where the tensors and objects of the captured call come from."""

    slots: dict[int, Slot]  # by the `id` of a slot's value, or of what stood in for it
    tensors: dict[int, Slot]  # a tensor slot for each outside storage, by serial number
    buffer_of: Callable[[UntypedStorage], Buffer | None]
    is_born: Callable[[UntypedStorage], bool]
    padded: set[Slot]


class Effects:
    """Appends to the source's body. The caller puts the lines that fill `fresh`'s variables before that."""

    def __init__(self, read: Reader, whereabouts: Whereabouts) -> None:
        self.read, self.source, self.where = read, read.source, whereabouts
        self.fresh: dict[int, Fresh] = {}
        self.with_history: dict[str, Tensor] = {}  # the new tensors that have a `grad_fn`, by variable
        self.outputs: list[TensorMeta] = []
        self.returned: set[int] = set()  # the `id`s of the result's tensors
        self.cut: dict[int, int] = {}  # the dimension to cut back to `rows`, by a tensor's `id`
        self._built: dict[int, str] = {}
        self._open: set[int] = set()

    def store(self, store: Store) -> None:
        constant, slot = self.source.constant, store.slot
        container = self.read(store.container)
        path = slot.path if slot is not None else f"{store.container.path}[{store.key!r}]"
        value = self.build(store.new, store.container.path if isinstance(store.key, slice) else path)
        if store.container.append_only:
            line = f"{container}.extend({value})"
        elif isinstance(store.key, slice):
            line = f"{constant(journal.put_items)}({container}, {value})"
        elif journal.owning_class(store.container) is not None:
            assert store.container.parent is not None
            owner = self.read(store.container.parent)
            line = f"{constant(journal.put_attribute)}({owner}, {constant(store.key)}, {value})"
        elif store.container.kind is Kind.DICT:
            line = f"{constant(journal.put_item)}({container}, {self.build(store.key, path)}, {value})"
        elif store.new is ABSENT or store.container.kind is not Kind.TENSOR:
            line = f"{constant(journal.put_attribute)}({container}, {constant(store.key)}, {value})"
        else:
            line = f"{container}.{store.key} = {value}"
        self.source.body.append(line)

    def build(self, value: Any, path: str) -> str:
        """An expression for what eager would have in the place of `value`."""
        if is_value(value):
            return self.source.constant(value)
        if id(value) not in self._built:
            if id(value) in self._open or len(self._open) > MAX_DEPTH:
                raise Obstacle(f"`{path[:60]}` is nested too deeply, or contains itself", "Return plain structures.")
            self._open.add(id(value))
            self._built[id(value)] = self._make(value, path)
            self._open.remove(id(value))
        return self._built[id(value)]

    def _make(self, value: Any, path: str) -> str:
        slot = self.where.slots.get(id(value))
        if isinstance(value, Tensor):
            is_new = slot is None and storage_of(value) is not None and self.where.is_born(value.untyped_storage())
            self.outputs.append(TensorMeta(tuple(value.shape), value.stride(), value.dtype, value.nbytes, is_new, path))
        if slot is not None:
            return self.read(slot)
        if isinstance(value, Tensor):
            tensor = self._tensor(value, path)
            if id(value) in self.cut:
                return self.source._assign(self.source.body, f"{tensor}.narrow({self.cut[id(value)]}, 0, rows)")
            return tensor
        constant, cls = self.source.constant, type(value)
        if isinstance(value, type | types.ModuleType | torch.Generator) or _is_plain_function(value):
            return constant(value)
        if cls is np.ndarray and not value.dtype.hasobject:
            return self.source._assign(self.source.body, f"{constant(value.copy())}.copy()")
        if cls is set and is_value(frozenset(value)):
            return self.source._assign(self.source.body, f"set({constant(frozenset(value))})")
        if isinstance(value, tuple):
            items = f"({self._items(value, path)})"
            return self.source._assign(
                self.source.body, items if cls is tuple else f"{constant(journal.tuple_like)}({constant(cls)}, {items})"
            )
        if cls is list:
            return self.source._assign(self.source.body, f"[{self._items(value, path)}]")
        if cls is dict:
            return self.source._assign(self.source.body, self._entries(value, path))
        return self._object(value, path)

    def _items(self, items: Any, path: str) -> str:
        return commas(self.build(item, f"{path}[{at}]") for at, item in enumerate(items))

    def _entries(self, entries: dict[Any, Any], path: str, *, attributes: bool = False) -> str:
        pairs = (
            f"{self.build(key, path)}: {self.build(item, f'{path}.{key}' if attributes else f'{path}[{_label(key)}]')}"
            for key, item in dict.items(entries)
        )
        return f"{{{commas(pairs)}}}"

    def _object(self, value: Any, path: str) -> str:
        """Any Python object whose state is its items and its attributes: a dataclass, a ModelOutput, a Distribution."""
        constant, cls = self.source.constant, type(value)
        base = next(c for c in cls.__mro__ if c in _BASES or _is_native(c))
        if base not in _BASES or cls is object or isinstance(value, WatchedArray):
            cause = f"`{path}` is a {cls.__name__}, which cannot be built again after a replay"
            raise Obstacle(cause, "Return tensors, plain values and containers of them.")
        made = self.source._assign(self.source.body, f"{constant(base.__new__)}({constant(cls)})")
        self._built[id(value)] = made  # its attributes may lead back to it
        lines = []
        if isinstance(value, dict):
            lines.append(f"{constant(_fill)}({made}, {self._entries(value, path)})")
        if isinstance(value, collections.defaultdict):
            lines.append(f"{made}.default_factory = {self.build(value.default_factory, path)}")
        if isinstance(value, collections.deque):
            lines.append(f"{constant(collections.deque.__init__)}({made}, (), {value.maxlen})")
        if isinstance(value, list | collections.deque):
            lines.append(f"{constant(journal.put_items)}({made}, [{self._items(value, path)}])")
        if isinstance(attributes := slots.attribute(value, "__dict__"), dict) and attributes:
            entries = self._entries(attributes, path, attributes=True)
            lines.append(f"object.__getattribute__({made}, '__dict__').update({entries})")
        for name in slots.members(cls):
            member = self.build(slots.attribute(value, name), f"{path}.{name}")
            lines.append(f"{constant(journal.put_attribute)}({made}, {constant(name)}, {member})")
        self.source.body += lines
        return made

    # Tensors.

    def _tensor(self, tensor: Tensor, path: str) -> str:
        if storage_of(tensor) is None or dispatcher.dispatches(type(tensor)):
            raise Obstacle(f"`{path}` is not a plain dense tensor", "Return dense tensors.")
        if is_released(tensor):
            raise Obstacle(f"the storage of `{path}` has been released", "Release it outside the function.")
        storage = tensor.untyped_storage()
        base = references.base_of(tensor)
        if (
            base is not None
            and tensor.grad_fn
            and id(base) in self.returned - self.where.slots.keys() - self.cut.keys()
        ):
            # A view of another output must stay one, for autograd to see a later write to either.
            made = self._view(tensor, self.build(base, path), base, -int(base.storage_offset()) * base.itemsize, path)
        elif self.where.is_born(storage):
            made = self._new_tensor(tensor, storage)
        elif (buffer := self.where.buffer_of(storage)) is not None:
            made = self._view_of_input(tensor, buffer, path)
        elif (slot := self.where.tensors.get(serial(storage))) is not None:
            slot = self.where.slots.get(id(references.base_of(tensor)), slot)
            shift = -slot.value.storage_offset() * slot.value.itemsize
            made = self._view(tensor, self.read(slot), slot.value, shift, path)
        else:
            owner = self.source.read(f"{self.source.constant(weakref.ref(storage))}()")
            self.source.require(f"{owner} is not None")
            made = self.source._assign(self.source.body, f"{self.source.constant(Window.of(tensor).over)}({owner})")
        if type(tensor) is not Tensor:
            cls = self.source.constant(type(tensor))
            made = self.source._assign(self.source.body, f"{self.source.constant(Tensor.as_subclass)}({made}, {cls})")
        if tensor.requires_grad and tensor.is_leaf and references.base_of(tensor) is None:
            self.source.body.append(f"{made}.requires_grad_()")
        if vars(tensor):
            self.source.body.append(f"vars({made}).update({self._entries(vars(tensor), path, attributes=True)})")
        return made

    def _new_tensor(self, tensor: Tensor, storage: UntypedStorage) -> str:
        fresh = self.fresh.setdefault(serial(storage), Fresh(tensor.device, storage.nbytes()))
        fresh.tensors[variable := self.source.variable()] = Window.of(tensor)
        if tensor.grad_fn is not None:
            self.with_history[variable] = tensor
        return variable

    def _view_of_input(self, tensor: Tensor, buffer: Buffer, path: str) -> str:
        base = self.where.slots.get(id(references.base_of(tensor)))
        member = next((member for member in buffer.members if member.slot is base), buffer.lead)
        if not buffer.keeps_layout or member.slot in self.where.padded:
            raise ExactStridesNeeded(f"`{path}` is a view of `{member.slot.path}`", "Return a clone.", retry=True)
        real, variable = member.slot.value, self.read(member.slot)
        if buffer.is_array:
            real, variable = torch.from_numpy(real), f"{self.source.constant(torch.from_numpy)}({variable})"
        shift = tensor.untyped_storage().data_ptr() - buffer.address if buffer.nbytes else 0
        return self._view(tensor, variable, real, shift - member.offset_nbytes, path)

    def _view(self, tensor: Tensor, owner: str, real: Tensor, shift_nbytes: int, path: str) -> str:
        """`tensor` as a view of `owner`. Its storage starts `shift_nbytes` after `owner`'s first element."""
        window, constant = Window.of(tensor), self.source.constant
        if (window.dtype, window.conj, window.neg) == (real.dtype, real.is_conj(), real.is_neg()):
            offset = f"{owner}.storage_offset() + {window.offset + shift_nbytes // real.itemsize}"
            # A view that was made under `no_grad` has no history, yet says that it requires a gradient.
            base = f"{owner}.detach()" if real.requires_grad and not tensor.requires_grad else owner
            layout = f"{constant(window.sizes)}, {constant(window.strides)}, {offset}"
            if not tensor.requires_grad:
                return self.source._assign(self.source.body, f"{constant(Tensor.as_strided)}({base}, {layout})")
            return self.source._assign(
                self.source.body, f"{constant(_view_in_mode)}({tensor.grad_fn is not None}, {base}, {layout})"
            )
        if tensor.grad_fn is not None:
            raise Obstacle(f"`{path}` reinterprets an input, with gradients on", "Return a clone.")
        shift = f"{owner}.storage_offset() * {real.itemsize} + {shift_nbytes}"
        return self.source._assign(self.source.body, f"{constant(window.over)}({owner}.untyped_storage(), {shift})")


class ExactStridesNeeded(Obstacle):
    """The call depends on an input's gaps, which its stand-in has narrowed."""


def _view_in_mode(tracked: bool, base: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    with torch.set_grad_enabled(tracked):
        return base.as_strided(sizes, strides, offset)


def _fill(entries: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key, item in items.items():
        journal.put_item(entries, key, item)


def _label(key: object) -> str:
    return repr(key) if is_value(key) else "..."


def _is_plain_function(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        return not value.__closure__ and is_value(value.__defaults__)
    return isinstance(value, types.BuiltinFunctionType) and not isinstance(value.__self__, Tensor)


def _is_native(cls: type) -> bool:
    """Whether instances of `cls` have state in C, which copying attributes would leave behind."""
    is_python = cls.__flags__ & 1 << 9  # Py_TPFLAGS_HEAPTYPE
    return not is_python or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
