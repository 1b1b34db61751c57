"""The call's result and its stores, as expressions that build them again after a replay."""

import collections
import ctypes
import enum
import functools
import operator
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from graphtrack.compat import autograd, dispatcher, references
from graphtrack.memory import TensorMeta
from graphtrack.memory.layout import is_released
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import Recorder, serial, storage_of
from graphtrack.observe.source import Expr, Lookup, Variable
from graphtrack.replay.buckets import Cuts, Padding
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record import journal
from graphtrack.replay.record.arrays import WatchedArray
from graphtrack.replay.record.journal import Assignment, Journal
from graphtrack.replay.record.stand_ins import Buffer, StandIns
from graphtrack.replay.record.survey import views_a_copy
from graphtrack.replay.runtime.window import Window
from graphtrack.replay.state import slots
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.lookups import Lookups
from graphtrack.replay.state.slots import ABSENT, PLAIN_DICTS, Kind, is_value
from graphtrack.replay.state.walk import MAX_DEPTH

ROWS = Variable()  # of a padded call
_BASES = (object, *PLAIN_DICTS, list, collections.deque, types.SimpleNamespace)


class NewTensor(Variable, frozen=True):
    """A tensor on a storage that was born in the call."""

    window: Window
    is_inference: bool = False


class Output(Struct, frozen=True):
    """A tensor in the result or in a store. It is copied out if `meta.is_memory_planned`, and otherwise an alias."""

    meta: TensorMeta
    value: Variable


class Store(Struct, frozen=True):
    """Something that the call's Python assigned."""

    path: str
    assign: Expr
    counts: bool  # it replaces a number, or changes a length


class Results:
    """Describes the captured call's objects in terms of the slots of a later call. It tells `recorder` what escapes."""

    def __init__(
        self, result: Any, log: Journal, find: Lookups, stand_ins: StandIns, recorder: Recorder, hints: Hints,
        padding: Padding | None, cuts: Cuts,
    ) -> None:  # fmt: skip
        self.outputs: list[Output] = []
        self.new_tensors: dict[NewTensor, Tensor] = {}
        self.new_leaves: dict[int, str] = {}  # the paths of those that need a gradient, by `id`
        self._find, self._stand_ins, self._recorder, self._hints = find, stand_ins, recorder, hints
        self._padded, last_first = log.snapshot.padded(padding), log.snapshot.slots[::-1]
        # The first slot that has each object, or what stood in for it; and the first on each storage.
        objects = (s for s in last_first if s.kind is not Kind.VALUE or _scalar_base(s.value))
        self._slots = {id(s.value): s for s in objects if s.kind is not Kind.SAME}
        self._slots |= {id(new): self._slots.pop(old) for old, new in log.replacements.items() if old in self._slots}
        tensors = log.snapshot.of_kind(Kind.TENSOR)
        self._owners = {serial(stand_ins.seen(s).untyped_storage()): s for s in reversed(tensors)}
        self._cut = {key: trim for key, trim in cuts.items() if key not in self._slots}
        self._returned = {*map(id, tensors_in([result]))} - self._slots.keys() - self._cut.keys()
        self._built: dict[int, Any] = {}
        self._open: set[int] = set()
        self._arrays = [(slot.path, stand_ins.seen(slot)) for slot in log.snapshot.of_kind(Kind.ARRAY)]
        self._over_arrays: set[int] = set()  # the storages that `from_numpy` has made

    def store(self, made: Assignment) -> Store:
        slot, container, is_items = made.slot, self._find[made.container], isinstance(made.key, slice)
        if made.key is journal.ORDER:
            path = made.container.path
            return Store(path, Expr(journal.reorder, (container, self.build(made.new, path))), counts=False)
        path = slot.path if slot else made.container.path if is_items else f"{made.container.path}[{made.key!r}]"
        path = f"{made.container.path}.data" if made.replaces_data else path
        value = self.build(made.new, path)
        if made.container.append_only:
            assign = Expr("method", (container, "extend", value))
        elif is_items:
            assign = Expr(journal.put_items, (container, value))
        elif journal.owning_class(made.container) is not None and made.container.parent is not None:
            assign = Expr(journal.put_attribute, (self._find[made.container.parent], made.key, value))
        elif made.container.kind is Kind.DICT:
            assign = Expr(journal.put_item, (container, self.build(made.key, path), value))
        else:
            is_plain = made.container.kind is Kind.TENSOR and made.new is not ABSENT
            assign = Expr(setattr if is_plain else journal.put_attribute, (container, made.key, value))
        is_number = type(made.old) in (int, float) and slot is not None and not slot.write_only
        is_longer = is_items and not made.container.append_only and len(made.new) != len(made.old)
        return Store(path, assign, is_number or is_longer)

    def build(self, value: Any, path: str) -> Any:
        """A constant, or a `Variable` for what eager would have in the place of `value`."""
        if is_value(value) and _scalar_base(value) is None:
            return value
        if id(value) not in self._built:
            if id(value) in self._open or len(self._open) > MAX_DEPTH:
                raise Obstacle(f"`{path[:60]}` is nested too deeply, or contains itself", "Return plain structures.")
            self._open.add(id(value))
            self._built[id(value)] = self._make(value, path)
            self._open.remove(id(value))
        return self._built[id(value)]

    def _make(self, value: Any, path: str) -> Any:
        slot, cls = self._slots.get(id(value)), type(value)
        if isinstance(value, Tensor):
            made = self._tensor(value, path) if slot is None else self._find[slot]
            is_new = slot is None and self._recorder.is_born(value.untyped_storage())
            meta = TensorMeta(tuple(value.shape), value.stride(), value.dtype, value.nbytes, is_new, path)
            self.outputs.append(Output(meta, made))
            return Expr(self._cut[id(value)].apply, (made, ROWS)) if id(value) in self._cut else made
        if slot is not None:
            return self._find[slot]
        if isinstance(value, type | types.ModuleType | torch.Generator) or _is_plain_function(value):
            return value
        if (base := _scalar_base(value)) is not None:
            made = Expr(base.__new__, (cls, *base.__getnewargs__(value)))
            return Expr("first", (made, self._setting_attributes(made, vars(value), path)))
        if cls is types.BuiltinMethodType:
            return Expr(getattr, (self.build(value.__self__, path), value.__name__))
        if cls is types.MethodType:
            return Expr(cls, (self.build(value.__func__, path), self.build(value.__self__, path)))
        if cls is np.ndarray and not value.dtype.hasobject:
            self._check_unshared(value, path)
            return Expr("method", (value.copy("K"), "copy", "K"))
        if cls is set and is_value(frozenset(value)):
            return Expr(set, (frozenset(value),))
        if isinstance(value, tuple):
            items = Expr("tuple", self._items(value, path))
            return items if cls is tuple else Expr(journal.tuple_like, (cls, items))
        if cls is list:
            return Expr("list", self._items(value, path))
        return self._entries(value, path) if cls is dict else self._object(value, path)

    def _check_unshared(self, array: Any, path: str) -> None:
        """A replay gives a copy of `array`, so a later write to either would not show in the other."""
        for other_path, other in self._arrays:
            if np.may_share_memory(array, np.asarray(other)):
                cause = f"`{path}` shares a numpy array's memory with `{other_path}`"
                raise Obstacle(cause, "Copy it, or make the view outside.")
        self._arrays.append((path, array))

    def _items(self, items: Iterable[Any], path: str) -> tuple[Any, ...]:
        return tuple(self.build(item, f"{path}[{at}]") for at, item in enumerate(items))

    def _entries(self, entries: dict[Any, Any], path: str, *, attributes: bool = False) -> Expr:
        built = []
        for key, item in dict.items(entries):
            label = f".{key}" if attributes else f"[{key!r}]" if is_value(key) else "[...]"
            built += [self.build(key, path), self.build(item, path + label)]
        return Expr("dict", tuple(built))

    def _object(self, value: Any, path: str) -> Expr:
        """Any Python object whose state is its items and its attributes: a dataclass, a ModelOutput, a Distribution."""
        cls, filling = type(value), []
        base = next(c for c in cls.__mro__ if c in _BASES or _is_native(c))
        if base not in _BASES or cls is object or isinstance(value, WatchedArray):
            cause = f"`{path}` is a {cls.__name__}, which cannot be built again after a replay"
            raise Obstacle(cause, "Return tensors, plain values and containers of them.")
        made = self._built[id(value)] = Expr(base.__new__, (cls,))  # its attributes may lead back to it
        if isinstance(value, dict):
            filling.append(Expr(_fill, (made, self._entries(value, path))))
        if isinstance(value, collections.defaultdict):
            filling.append(Expr(setattr, (made, "default_factory", self.build(value.default_factory, path))))
        if isinstance(value, collections.deque):
            filling.append(Expr(collections.deque.__init__, (made, (), value.maxlen)))
        if isinstance(value, list | collections.deque):
            filling.append(Expr(journal.put_items, (made, Expr("list", self._items(value, path)))))
        if (attributes := slots.attribute(value, "__dict__")) is value or id(attributes) in self._slots:
            filling.append(Expr(object.__setattr__, (made, "__dict__", self.build(attributes, path))))
        elif isinstance(attributes, dict) and attributes:
            filling.append(self._setting_attributes(made, attributes, path))
        for name in slots.members(cls):
            member = self.build(slots.attribute(value, name), f"{path}.{name}")
            filling.append(Expr(journal.put_attribute, (made, name, member)))
        return Expr("first", (made, *filling))

    def _setting_attributes(self, made: Variable, attributes: dict[str, Any], path: str) -> Expr:
        own = Expr(object.__getattribute__, (made, "__dict__"))
        return Expr("method", (own, "update", self._entries(attributes, path, attributes=True)))

    # Tensors.

    def _tensor(self, tensor: Tensor, path: str) -> Variable:
        if storage_of(tensor) is None or dispatcher.dispatches(type(tensor)):
            raise Obstacle(f"`{path}` is not a plain dense tensor", "Return dense tensors.")
        if is_released(tensor):
            raise Obstacle(f"the storage of `{path}` has been released", "Release it outside the function.")
        if autograd.is_zero(tensor):  # it has no bytes to copy
            return Expr(functools.partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device), ())
        storage, base = tensor.untyped_storage(), references.base_of(tensor)
        self._recorder.hold(path, tensor)
        if base is not None and tensor.grad_fn and id(base) in self._returned:
            # A view of another output must stay one, for autograd to see a later write to either.
            made = _view(tensor, self.build(base, path), base, -int(base.storage_offset()) * base.itemsize, path)
        elif self._recorder.is_born(storage):
            if tensor.is_cpu and not storage.resizable() and serial(storage) not in self._over_arrays:
                self._over_arrays.add(serial(storage))
                memory = (ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr())
                self._check_unshared(np.asarray(memory), path)
            self.new_tensors[new := NewTensor(Window.of(tensor), tensor.is_inference())] = tensor
            made = new
        elif (buffer := self._stand_ins.buffer_of(storage)) is not None:
            made = self._view_of_input(tensor, buffer, path)
        elif (slot := self._owners.get(serial(storage))) is not None:
            slot = self._slots.get(id(base), slot)
            made = _view(tensor, self._find[slot], slot.value, -slot.value.storage_offset() * slot.value.itemsize, path)
        else:  # no slot leads to it, and the graph ends when it dies
            made = Expr(Window.of(tensor).over, (Lookup(weakref.ref(storage)),))
        if type(tensor) is not Tensor:
            made = Expr(Tensor.as_subclass, (made, type(tensor)))
        if tensor.requires_grad and tensor.is_leaf and (base is None or not base.requires_grad):
            made = Expr("method", (made, "requires_grad_"))
            self.new_leaves[id(tensor)] = path
            if tensor.grad is not None:
                made = Expr("first", (made, Expr(setattr, (made, "grad", self.build(tensor.grad, f"{path}.grad")))))
        return Expr("first", (made, self._setting_attributes(made, vars(tensor), path))) if vars(tensor) else made

    def _view_of_input(self, tensor: Tensor, buffer: Buffer, path: str) -> Variable:
        base = self._slots.get(id(references.base_of(tensor)))
        member = next((member for member in buffer.members if member.slot is base), buffer.lead)
        if member.slot in self._padded:
            raise views_a_copy(path)
        if not buffer.keeps_layout:
            self._hints.exact_strides = True  # it depends on the input's gaps, which its stand-in has narrowed
            raise Obstacle(f"`{path}` is a view of `{member.slot.path}`", "Return a clone.", retry=True)
        real, owner = member.slot.value, self._find[member.slot]
        if buffer.is_array:
            real, owner = torch.from_numpy(real), Expr(torch.from_numpy, (owner,))
        shift = tensor.untyped_storage().data_ptr() - buffer.address if buffer.nbytes else 0
        return _view(tensor, owner, real, shift - member.offset_nbytes, path)


def _view(tensor: Tensor, owner: Variable, real: Tensor, shift_nbytes: int, path: str) -> Variable:
    """`tensor` as a view of `owner`. Its storage starts `shift_nbytes` after `owner`'s first element."""
    window = Window.of(tensor)
    if (window.dtype, window.conj, window.neg) != (real.dtype, real.is_conj(), real.is_neg()):
        if tensor.grad_fn is not None:
            raise Obstacle(f"`{path}` reinterprets an input, with gradients on", "Return a clone.")
        return Expr(_reinterpreted, (window, owner, shift_nbytes))
    shift = window.offset + shift_nbytes // real.itemsize
    layout = window.sizes, window.strides, Expr(operator.add, (Expr("method", (owner, "storage_offset")), shift))
    if tensor.requires_grad:  # one that was made under `no_grad` has no history, yet says that it requires a gradient
        return Expr(_view_in_mode, (tensor.grad_fn is not None, owner, *layout))
    return Expr(Tensor.as_strided, (Expr("method", (owner, "detach")) if real.requires_grad else owner, *layout))


def _reinterpreted(window: Window, owner: Tensor, shift_nbytes: int) -> Tensor:
    return window.over(owner.untyped_storage(), int(owner.storage_offset()) * owner.itemsize + shift_nbytes)


def _view_in_mode(tracked: bool, base: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Tensor:
    with torch.set_grad_enabled(tracked):
        return base.as_strided(sizes, strides, offset)


def _fill(entries: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key, item in items.items():
        journal.put_item(entries, key, item)


def _scalar_base(value: object) -> Any:
    """Of a text or a number that can have attributes, and so an identity that matters."""
    if not type(value).__dictoffset__ or issubclass(type(value), enum.Enum):
        return None
    return next((base for base in (str, int, float, bytes) if issubclass(type(value), base)), None)


def _is_plain_function(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        return not value.__closure__ and is_value(value.__defaults__)
    if not isinstance(value, types.BuiltinFunctionType):
        return False
    owner = value.__self__  # an extension's function may have a capsule there
    return isinstance(owner, type | types.ModuleType) or getattr(owner, value.__name__, None) != value


def _is_native(cls: type) -> bool:
    """Whether instances of `cls` have state in C, which copying attributes would leave behind."""
    is_python = cls.__flags__ & 1 << 9  # Py_TPFLAGS_HEAPTYPE
    return not is_python or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
