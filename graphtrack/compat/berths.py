"""Moving a storage to another address, views and all. Torch 2.11 cannot."""

import collections
import gc
from collections.abc import Iterable

import torch

from graphtrack.compat.references import base_of, users_of

CAN_EXCHANGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def exchange_addresses(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether other processes can know its address. CUDA IPC gives a storage a deleter of its own."""
    return storage.is_shared() if storage.device.type == "cpu" else not torch._C._has_Standard_Deleter(storage._cdata)


def is_held_in_cpp(storage: torch.UntypedStorage, likely: Iterable[torch.Tensor]) -> bool:
    """Whether anything but Python's tensors holds the storage, as a DLPack export does.

    If there are more of those than the `likely` ones, all objects are searched, which takes a tenth of a second.
    """
    if _are_all_holders(storage, likely):
        return False
    plain = torch.Tensor, torch.nn.Parameter
    return not _are_all_holders(storage, [found for found in gc.get_objects() if type(found) in plain])


def _is_on(storage: torch.UntypedStorage, tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and torch._C._storage_id(tensor) == storage._cdata  # type: ignore[attr-defined]


def _are_all_holders(storage: torch.UntypedStorage, tensors: Iterable[torch.Tensor]) -> bool:
    with torch._C.DisableTorchFunction():
        known = {id(t): t for t in tensors if _is_on(storage, t)}
        bases = [base for tensor in known.values() if (base := base_of(tensor)) is not None]
        known |= {id(base): base for base in bases if _is_on(storage, base)}
        views = collections.Counter(map(id, bases))
        # Python's own object counts as one, for a storage and for a tensor.
        return users_of(storage) == 1 + len(known) and all(t._use_count() == 1 + views[at] for at, t in known.items())
