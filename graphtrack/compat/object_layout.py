"""The words of memory that must change when a dict, a list, an object or a tensor changes.

No offset is assumed. Each is found by experiment on objects of our own, and then checked against every kind of
change that it has to reveal. If that fails, `layout()` is None and callers use the ordinary accessors.
"""

import ctypes
import functools
import sysconfig
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

WORD = 8
MAX_RANK = 5  # a TensorImpl keeps more sizes than this out of line
_TYPE, _LENGTH, _ITEMS = 8, 16, 24  # in PyObject, PyVarObject, and a list
_TUPLE_ITEMS = tuple.__basicsize__  # Python 3.14 keeps a hash before them
_SET_USED = 24

# All of the address space, in words. Index with `address // WORD - 1`: numpy takes a null base for "allocate".
_EVERYTHING: Any = (ctypes.c_uint64 * 2**54).from_address(WORD)
MEMORY = np.frombuffer(_EVERYTHING, dtype=np.uint64)
MEMORY.flags.writeable = False


@dataclass(frozen=True, slots=True)
class Offsets:
    dict_version: int | None  # None where only tensors can be watched: from Python 3.13 on
    impl: int  # in the Python tensor
    impl_fields: tuple[int, ...]  # storage, autograd metadata, rank, offset, dtype, dispatch keys
    sizes: int
    strides: int
    autograd: int  # in the TensorImpl
    requires_grad: tuple[int, int]  # in the AutogradMeta: the flag, and `grad_fn`
    data: int  # in the StorageImpl
    order: tuple[int, ...]  # in an OrderedDict, whose version does not follow `move_to_end`

    def storage_words(self, storage: torch.UntypedStorage) -> range:
        """Its address, and its deleter, which changes when a lazy clone begins to share the bytes."""
        return range(storage._cdata + self.data, storage._cdata + self.data + 2 * WORD, WORD)

    def address_words(self, tensor: torch.Tensor) -> list[list[int]]:
        """Those of `words` that `data_ptr()` depends on."""
        storage, _, _, offset, dtype, _ = (tensor._cdata + field for field in self.impl_fields)
        return [[id(tensor) + _TYPE, id(tensor) + self.impl], [storage, offset, dtype], [_read(storage) + self.data]]

    def words(self, value: Any) -> list[list[int]]:
        """Addresses, in stages. Those of a stage are safe to read while the earlier stages are unchanged."""
        at = id(value)
        if isinstance(value, dict):
            assert self.dict_version is not None
            order = self.order if isinstance(value, OrderedDict) and len(value) > 1 else ()
            return [[at + self.dict_version, *(at + word for word in order)]]
        if isinstance(value, torch.Tensor):
            impl, dimensions = value._cdata, range(0, WORD * value.dim(), WORD)
            fields = (*self.impl_fields, *(start + step for start in (self.sizes, self.strides) for step in dimensions))
            autograd = _read(impl + self.autograd)
            last = [
                *self.storage_words(value.untyped_storage()),
                *(autograd + at for at in self.requires_grad if autograd),
            ]
            return [[at + _TYPE, at + self.impl], [impl + field for field in fields], last]
        pointer = _dict_pointer(value)
        if isinstance(value, list):
            items = _read(at + _ITEMS)
            return [[at + _TYPE, at + _LENGTH, at + _ITEMS, *pointer], [*range(items, items + WORD * len(value), WORD)]]
        if isinstance(value, tuple):
            items = at + _TUPLE_ITEMS
            return [[at + _TYPE, at + _LENGTH, *range(items, items + WORD * len(value), WORD), *pointer]]
        if isinstance(value, set):  # an empty one: what it holds is not watched
            return [[at + _TYPE, at + _SET_USED]]
        cls = type(value)
        if isinstance(value, type):
            return [[]]  # a class keeps its dict for life
        fields = range(_TYPE, cls.__basicsize__ - WORD + 1, WORD)  # type: ignore[assignment]
        return [[*(at + field for field in fields if field != cls.__weakrefoffset__), *pointer]]


def can_watch(tensor: torch.Tensor) -> bool:
    """A view needs a gradient as soon as its base does, which changes none of its own words."""
    return tensor.is_leaf and not tensor._is_view() and tensor.dim() <= MAX_RANK


def items_of(items: tuple[Any, ...]) -> bytes:
    """The addresses in a tuple."""
    first = (id(items) + _TUPLE_ITEMS) // WORD - 1
    return MEMORY[first : first + len(items)].tobytes()


def depth(value: object) -> int:
    """How many stages the words of a container take."""
    return 2 if isinstance(value, list) else 1


def _read(address: int) -> int:
    return int(MEMORY[address // WORD - 1])


def _block(address: int, nbytes: int) -> list[int]:
    return [_read(address + offset) for offset in range(0, nbytes, WORD)]


def _dict_pointer(value: object) -> list[int]:
    managed = type(value).__flags__ & 1 << 4  # Py_TPFLAGS_MANAGED_DICT: the pointer lies before the object
    return [id(value) - 3 * WORD] if managed else []


def _changed(address: int, nbytes: int, change: Callable[[], object]) -> list[int]:
    before = _block(address, nbytes)
    change()
    return [WORD * at for at, (old, new) in enumerate(zip(before, _block(address, nbytes), strict=True)) if old != new]


def _find_layout() -> Offsets:
    entries = {"key": 1}
    versions = _changed(id(entries), dict.__basicsize__, lambda: entries.update(key=2))
    ordered = OrderedDict.fromkeys("abc")
    order = _changed(id(ordered), OrderedDict.__basicsize__, lambda: ordered.move_to_end("a"))
    tensor = torch.empty(4096, dtype=torch.float32, device="cpu").as_strided((7, 11), (131, 3), 17)
    impl, storage = tensor._cdata, tensor.untyped_storage()
    # A TensorImpl takes 22 or 23 words, and malloc rounds either up to 23.
    words = _block(impl, 23 * WORD)
    storage_at, sizes, strides, offset, keys = (
        WORD * words.index(known) for known in (storage._cdata, 7, 131, 17, torch._C._dispatch_keys(tensor).raw_repr())
    )
    plain = tensor.detach()
    (autograd,) = (at for at in _changed(plain._cdata, sizes, plain.requires_grad_) if at > storage_at)
    meta = _read(plain._cdata + autograd)
    flag = _first_change(meta, plain)
    history, *_ = _changed(meta, flag, lambda: _give_history(plain))
    return Offsets(
        dict_version=versions[0] if len(versions) == 1 else None,
        impl=WORD * _block(id(tensor), torch._C.TensorBase.__basicsize__).index(impl),
        impl_fields=(storage_at, autograd, sizes - WORD, offset, offset + 2 * WORD, keys),
        sizes=sizes,
        strides=strides,
        autograd=autograd,
        requires_grad=(flag, history),
        data=WORD * _block(storage._cdata, 6 * WORD).index(storage.data_ptr()),
        order=tuple(order),
    )


def _give_history(tensor: torch.Tensor) -> None:
    with torch.enable_grad():
        tensor.add_(torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True))


def _first_change(meta: int, tensor: torch.Tensor) -> int:
    """The word of an AutogradMeta that `requires_grad_` flips. It stops there, so it reads nothing past the end."""
    for offset in range(0, 32 * WORD, WORD):
        tensor.requires_grad_(True)
        if _changed(meta + offset, WORD, lambda: tensor.requires_grad_(False)):
            return offset
    raise ValueError("requires_grad was not found")


class _Specimen:
    field = 0

    def store(self, value: int) -> None:
        self.field = value


Experiment = tuple[object, Callable[[Any], object]]


def _container_experiments() -> Iterable[Experiment]:
    probe = _Specimen()
    for count in range(200):  # until the interpreter has specialized the store
        vars(probe)
        probe.store(count)
    yield vars(probe), lambda _: probe.store(-1)
    yield probe, lambda _: setattr(probe, "__dict__", {})
    yield OrderedDict.fromkeys("abcd"), lambda ordered: [ordered.move_to_end(key) for key in "bd"]
    yield set(), lambda items: items.add(1)
    yield [1, 2], lambda items: items.__setitem__(1, 3)


def _tensor_experiments() -> Iterable[Experiment]:
    def matrix() -> torch.Tensor:
        return torch.zeros(20, dtype=torch.float32, device="cpu")[:16].view(4, 4).detach()

    def rebind(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], None]:
        return lambda tensor: setattr(tensor, "data", change(tensor))

    yield matrix(), rebind(lambda tensor: tensor.clone())
    yield matrix(), rebind(lambda tensor: tensor.t())
    yield matrix(), rebind(lambda tensor: tensor[:2])
    yield matrix(), rebind(lambda tensor: tensor.as_strided((4, 4), (4, 1), 1))
    yield matrix(), rebind(lambda tensor: tensor.view(torch.int32))
    yield matrix(), lambda tensor: tensor.unsqueeze_(2)
    yield matrix(), lambda tensor: tensor.untyped_storage().resize_(4096)
    yield matrix(), torch._lazy_clone
    yield matrix(), lambda tensor: tensor.requires_grad_()
    yield matrix().requires_grad_(), lambda tensor: tensor.requires_grad_(False)
    yield matrix().requires_grad_().requires_grad_(False), _give_history
    yield matrix(), lambda tensor: torch._C._set_neg(tensor, True)


def _reveals(found: Offsets, value: object, change: Callable[[Any], object]) -> bool:
    stages = [(stage, [*map(_read, stage)]) for stage in found.words(value)]
    change(value)
    return any([*map(_read, stage)] != before for stage, before in stages)


@functools.cache
def layout() -> Offsets | None:
    if sysconfig.get_config_var("Py_GIL_DISABLED") or ctypes.sizeof(ctypes.c_void_p) != WORD:
        return None
    try:
        with torch.inference_mode(False):
            found = _find_layout()
            pair = found, None
            if items_of(pair) != np.array([*map(id, pair)], dtype=np.uint64).tobytes():
                return None
            if not all(_reveals(found, *each) for each in _tensor_experiments()):
                return None
            sees_containers = found.dict_version and all(_reveals(found, *each) for each in _container_experiments())
            return found if sees_containers else replace(found, dict_version=None)
    except (ValueError, AttributeError):
        return None
