"""Lets a new cache take over the address of the one before it, so that it needs neither a capture nor a copy a call.

transformers' `generate` makes a `StaticCache` for every request. Its tensors are written in place and far too large to
stage, so a graph uses them by pointer. When the next cache comes, the two exchange both their bytes and their
addresses: each keeps its values, its views follow, and the graph's guards pass again. One that was exported
stays where it is, and the new cache gets a capture.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat.storage_swap import CAN_EXCHANGE, exchange_addresses, is_held_in_cpp, is_shared
from graphtrack.memory.blob import blob_of
from graphtrack.replay.runtime.cuda import streams_of
from graphtrack.replay.runtime.locking import holding

_ADDRESS = "_graphtrack_address"  # on a storage: a weak reference to the `CapturedAddress` that it has, or once had


class CapturedAddress:
    """An address that graphs use. It keeps its last storage alive, for the next one to take the address from."""

    def __init__(self, storage: UntypedStorage, tensors: Sequence[Tensor]) -> None:
        self.storage, self.tensors = storage, _on(storage, tensors)
        setattr(storage, _ADDRESS, weakref.ref(self))

    def accepts(self, storage: UntypedStorage) -> bool:
        # One that had the address and is back is in use beside the other, and is better off with a graph of its own.
        is_new = not hasattr(storage, _ADDRESS) and can_move(storage) and can_move(self.storage)
        return storage is self.storage or (is_new and storage.nbytes() == self.storage.nbytes())

    def give_to(self, storage: UntypedStorage, tensors: Sequence[Tensor]) -> None:
        spare = self.storage.clone()
        self.storage.copy_(storage)
        storage.copy_(spare)
        exchange_addresses(self.storage, storage)
        self.storage, self.tensors = storage, _on(storage, tensors)
        setattr(storage, _ADDRESS, weakref.ref(self))


def can_move(storage: UntypedStorage) -> bool:
    """`.numpy()` makes a storage unresizable, and others know the address of a blob or of shared memory."""
    return CAN_EXCHANGE and storage.resizable() and blob_of(storage) is None and not is_shared(storage)


def _on(storage: UntypedStorage, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.untyped_storage() is storage]


def captured_address(storage: UntypedStorage, tensors: Sequence[Tensor]) -> CapturedAddress:
    known: CapturedAddress | None = getattr(storage, _ADDRESS, lambda: None)()
    return known if known is not None and known.storage is storage else CapturedAddress(storage, tensors)


def swap_in(lock: Any, addresses: list[CapturedAddress], *tensors: Tensor) -> bool:
    """Move each tensor to its address. Returns whether any moved."""
    pairs = {(address, tensor.untyped_storage()) for address, tensor in zip(addresses, tensors, strict=True)}
    one_to_one = len(pairs) == len({address for address, _ in pairs}) == len({storage for _, storage in pairs})
    with holding(lock):
        if not one_to_one or not all(address.accepts(storage) for address, storage in pairs):
            return False
        moving = [(address, storage) for address, storage in pairs if address.storage is not storage]
        known = [*tensors, *(tensor for address, _ in moving for tensor in address.tensors)]
        if is_held_in_cpp((each for address, storage in moving for each in (address.storage, storage)), known):
            return False
        for address, storage in moving:
            if storage.device.type == "cuda":
                streams_of(storage.device).follow()
            with torch.no_grad():
                address.give_to(storage, tensors)
        for device in {storage.device for _, storage in moving if storage.device.type == "cuda"}:
            streams_of(device).drain()  # the old cache's owner may use it on another stream
        return bool(moving)
