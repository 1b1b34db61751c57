"""Moving a storage to another address, views and all."""

import collections
import ctypes
import functools
import gc
from collections.abc import Iterable

import torch

from graphtrack.compat.references import base_of, users_of

_HAS_METHOD = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # from torch 2.12


class _StorageImpl(ctypes.Structure):
    """How it begins in torch 2.11. A `DataPtr` is an address, a deleter, the deleter's argument and a device."""

    _fields_ = (("base", ctypes.c_uint64 * 2), ("data_ptr", ctypes.c_uint64 * 4), ("nbytes", ctypes.c_int64))


@functools.cache
def can_exchange() -> bool:
    if _HAS_METHOD:
        return True
    impl = _StorageImpl.from_address((storage := torch.UntypedStorage(24, device="cpu"))._cdata)
    address, _, argument, _ = impl.data_ptr
    return bool(address == argument == storage.data_ptr() and impl.nbytes == storage.nbytes())


def exchange_addresses(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """They have the same size and device, and neither is a lazy clone."""
    if _HAS_METHOD:
        one._swap_data_ptr_(other)  # type: ignore[attr-defined]
    else:
        first, second = (_StorageImpl.from_address(storage._cdata).data_ptr for storage in (one, other))
        first[:], second[:] = second[:], first[:]


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether other processes can know its address. CUDA IPC gives a storage a deleter of its own."""
    return storage.is_shared() if storage.device.type == "cpu" else not torch._C._has_Standard_Deleter(storage._cdata)


def is_held_in_cpp(storages: Iterable[torch.UntypedStorage], likely: Iterable[torch.Tensor]) -> bool:
    """Whether anything but Python's tensors holds one of the storages, as a DLPack export does.

    If they have more tensors than the `likely` ones, all objects are searched, which takes a tenth of a second.
    """
    unexplained = _unexplained(list(storages), likely)
    plain = torch.Tensor, torch.nn.Parameter
    return bool(unexplained and _unexplained(unexplained, [each for each in gc.get_objects() if type(each) in plain]))


def _unexplained(storages: list[torch.UntypedStorage], tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    """The storages whose counts of references, or whose tensors' counts, are more than `tensors` account for."""
    with torch._C.DisableTorchFunction():
        known = {id(tensor): tensor for tensor in tensors}
        bases = [base for tensor in known.values() if (base := base_of(tensor)) is not None]
        views, on = collections.Counter(map(id, bases)), collections.defaultdict(list)
        for tensor in filter(torch._C._has_storage, (known | {id(base): base for base in bases}).values()):
            on[torch._C._storage_id(tensor)].append(tensor)  # type: ignore[attr-defined]
    # Python's own object counts as one, for a storage and for a tensor.
    return [
        storage
        for storage in storages
        if users_of(storage) != 1 + len(on[storage._cdata])
        or any(tensor._use_count() != 1 + views[id(tensor)] for tensor in on[storage._cdata])
    ]
