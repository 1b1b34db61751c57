"""Lets a new cache take over the address of the one before it, so that it needs neither a capture nor a copy a call.

transformers' `generate` makes a `StaticCache` for every request. Its tensors are written in place and far too large to
stage, so a graph uses them by pointer. When the next cache comes, the two exchange both their bytes and their
addresses: each keeps its values, its views follow, and the graph's guards pass again. One that was exported
stays where it is, and the new cache gets a capture.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat.storage_swap import can_exchange, exchange_addresses, is_held_in_cpp, is_shared
from graphtrack.memory.blob import blob_of
from graphtrack.replay.runtime.cuda import streams_of
from graphtrack.replay.runtime.locking import holding

_CLAIM = "_graphtrack_claim"  # on a storage: its `AddressClaim`, or None if it has passed that on


class AddressClaim:
    """Only the storage that has the address refers to it, so graphs can watch it for that storage's death."""

    def __init__(self, address: "CapturedAddress") -> None:
        self.address = weakref.ref(address)


class Hold:
    """Keeps alive whichever storage has an address, for the next one to take it from."""

    def __init__(self, storage: UntypedStorage | None) -> None:
        self.storage = storage


class CapturedAddress:
    """An address that graphs use. It is lost when its storage dies, which only a `Hold` prevents."""

    def __init__(self, storage: UntypedStorage, tensors: Sequence[Tensor]) -> None:
        self.nbytes, self.claim = storage.nbytes(), weakref.ref(claim := AddressClaim(self))
        self._hold: Callable[[], Hold | None] = lambda: None
        self._assign(storage, tensors, claim)

    def _assign(self, storage: UntypedStorage, tensors: Sequence[Tensor], claim: AddressClaim | None) -> None:
        setattr(storage, _CLAIM, claim)
        self.storage = weakref.ref(storage)
        self._tensors = [weakref.ref(tensor) for tensor in tensors if tensor.untyped_storage() is storage]
        if (hold := self._hold()) is not None:
            hold.storage = storage

    def tensors(self) -> list[Tensor]:
        """Those known to be on its storage."""
        return [tensor for reference in self._tensors if (tensor := reference()) is not None]

    def hold(self) -> Hold:
        self._hold = weakref.ref(hold := self._hold() or Hold(self.storage()))
        return hold

    def give_to(self, storage: UntypedStorage, old: UntypedStorage, tensors: Sequence[Tensor]) -> None:
        spare = old.clone()
        old.copy_(storage)
        storage.copy_(spare)
        exchange_addresses(old, storage)
        self._assign(storage, tensors, self.claim())
        setattr(old, _CLAIM, None)


def _can_follow(old: UntypedStorage | None, new: UntypedStorage) -> bool:
    """One that had an address and is back is in use beside the other, and is better off with a graph of its own."""
    if old is None or old is new:
        return old is new
    return not hasattr(new, _CLAIM) and old.nbytes() == new.nbytes() and can_move(new) and can_move(old)


def can_move(storage: UntypedStorage) -> bool:
    """`.numpy()` makes a storage unresizable, and others know the address of a blob or of shared memory."""
    return can_exchange() and storage.resizable() and blob_of(storage) is None and not is_shared(storage)


def captured_address(storage: UntypedStorage, tensors: Sequence[Tensor]) -> CapturedAddress:
    claim: AddressClaim | None = getattr(storage, _CLAIM, None)
    return (claim.address() if claim else None) or CapturedAddress(storage, tensors)


def swap_in(lock: Any, addresses: list[CapturedAddress], *tensors: Tensor) -> bool:
    """Move each tensor to its address. Returns whether any moved."""
    pairs = {(address, tensor.untyped_storage()) for address, tensor in zip(addresses, tensors, strict=True)}
    one_to_one = len(pairs) == len({address for address, _ in pairs}) == len({storage for _, storage in pairs})
    with holding(lock):
        triples = [(address, address.storage(), new) for address, new in pairs]
        if not one_to_one or not all(_can_follow(old, new) for _, old, new in triples):
            return False
        moving = [(address, old, new) for address, old, new in triples if old is not None and old is not new]
        known = [*tensors, *(tensor for address, _, _ in moving for tensor in address.tensors())]
        if is_held_in_cpp((each for _, old, new in moving for each in (old, new)), known):
            return False
        devices = {new.device for _, _, new in moving if new.device.type == "cuda"}
        for device in devices:
            streams_of(device).follow_all()  # the old cache may be on its way to the host
        for address, old, new in moving:
            with torch.no_grad():
                address.give_to(new, old, tensors)
        for device in devices:
            streams_of(device).drain()  # the old cache's owner may use it on another stream
        return bool(moving)
