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

from graphtrack.compat import dynamo
from graphtrack.compat.storage_swap import CAN_EXCHANGE, exchange_addresses, is_held_in_cpp, is_shared
from graphtrack.memory.blob import blob_of
from graphtrack.observe.source import Source, Variable, commas
from graphtrack.replay.guards.exact import Reader
from graphtrack.replay.runtime.cuda import streams_of
from graphtrack.replay.runtime.pool import LOCK
from graphtrack.replay.state.slots import Slot
from graphtrack.replay.state.snapshot import Snapshot

_BERTH = "_graphtrack_berth"  # on a storage: a weak reference to the berth that it has, or once had


class Berth:
    """An address that graphs use. It keeps its last storage alive, for the next one to take the address from."""

    def __init__(self, storage: UntypedStorage, tensors: list[Tensor]) -> None:
        self.storage, self.tensors = storage, tensors
        setattr(storage, _BERTH, weakref.ref(self))

    def accepts(self, storage: UntypedStorage) -> bool:
        # One that had a berth and is back is in use beside the other, and is better off with a graph of its own.
        is_new = not hasattr(storage, _BERTH) and can_move(storage) and can_move(self.storage)
        return storage is self.storage or (is_new and storage.nbytes() == self.storage.nbytes())

    def take(self, storage: UntypedStorage, tensors: Sequence[Tensor]) -> None:
        if storage is not (old := self.storage):
            spare = old.clone()
            old.copy_(storage)
            storage.copy_(spare)
            exchange_addresses(old, storage)
            self.storage, self.tensors = storage, _on(storage, tensors)
            setattr(storage, _BERTH, weakref.ref(self))


def can_move(storage: UntypedStorage) -> bool:
    """`.numpy()` makes a storage unresizable, and others know the address of a blob or of shared memory."""
    return CAN_EXCHANGE and storage.resizable() and blob_of(storage) is None and not is_shared(storage)


def _on(storage: UntypedStorage, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.untyped_storage() is storage]


def _berth_of(storage: UntypedStorage, tensors: Sequence[Tensor]) -> Berth:
    berth: Berth | None = getattr(storage, _BERTH, lambda: None)()
    return berth if berth is not None and berth.storage is storage else Berth(storage, _on(storage, tensors))


def write_mooring(snapshot: Snapshot, slots: list[Slot]) -> Callable[[tuple[Any, ...], dict[str, Any]], bool]:
    """A function that moves a call's tensors at `slots` into their berths, and says whether it moved any."""
    read = Reader(source := Source("replay", args=Variable(), kwargs=Variable(), miss=False), snapshot)
    tensors = commas(map(read, slots))
    values = [slot.value for slot in slots]
    source.require(f"{source.constant(dynamo.tensor_check(values))}({tensors})")
    berths = [_berth_of(value.untyped_storage(), values) for value in values]
    source.body.append(f"return {source.constant(_moor)}({source.constant(berths)}, ({tensors}))")
    return source.build()


def _moor(berths: list[Berth], tensors: Sequence[Tensor]) -> bool:
    pairs = {(berth, tensor.untyped_storage()) for berth, tensor in zip(berths, tensors, strict=True)}
    one_to_one = len(pairs) == len({berth for berth, _ in pairs}) == len({storage for _, storage in pairs})
    with LOCK:
        if not one_to_one or not all(berth.accepts(storage) for berth, storage in pairs):
            return False
        moving = [(berth, storage) for berth, storage in pairs if berth.storage is not storage]
        known = [*tensors, *(tensor for berth, _ in moving for tensor in berth.tensors)]
        if is_held_in_cpp((each for berth, storage in moving for each in (berth.storage, storage)), known):
            return False
        for berth, storage in moving:
            if storage.device.type == "cuda":
                streams_of(storage.device).follow()
            with torch.no_grad():
                berth.take(storage, tensors)
        for device in {storage.device for _, storage in moving if storage.device.type == "cuda"}:
            streams_of(device).drain()  # the old cache's owner may use it on another stream
        return bool(moving)
