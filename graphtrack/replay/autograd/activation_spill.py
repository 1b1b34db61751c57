"""A forward's claim on the pool that holds what it saved, until its backward has run."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import references
from graphtrack.compat.storage import raw_stream
from graphtrack.errors import GraphtrackError, HazardError
from graphtrack.memory.copies import copier
from graphtrack.observe.fast_path import watched_calls
from graphtrack.replay.autograd.saving import Recycling
from graphtrack.replay.guards.fast_check import StorageCheck
from graphtrack.replay.runtime.arena import aligned
from graphtrack.replay.runtime.pool import ReplayPool
from graphtrack.triton_kernels import Copy

Block = tuple[torch.device, int, int]  # with its address and length


class SecondBackward(GraphtrackError, RuntimeError):
    """A `RuntimeError` too, as eager's is."""

    def __init__(self, name: str) -> None:
        super().__init__(f"Trying to backward through the graph a second time: what `{name}` saved is gone.")


class Activations:
    """The bytes that a forward leaves in its pool for its backward, and how to move them out and back.

    `saved` are the tensors that the backward reads. Of their storages, `outside` are used where they are, and `inputs`
    are copies of arguments. `memory` is what the addresses lie in, and `bucket` the rows that they are padded to.
    """

    def __init__(
        self, name: str, owner: object, pool: ReplayPool, *, blocks: Iterable[Block], saved: list[Tensor],
        outside: dict[UntypedStorage, str], inputs: dict[int, str], memory: object, recycling: Recycling | None,
        bucket: int | None, is_compiled: bool,
    ) -> None:  # fmt: skip
        self.name, self.owner, self.pool, self.inputs, self._memory = name, owner, pool, inputs, memory
        self.recycling, self.bucket, self.is_compiled = recycling, bucket, is_compiled
        self.outside, self.outside_names = StorageCheck(outside), [*outside.values()]
        self._blocks: dict[torch.device, list[tuple[int, int]]] = defaultdict(list)
        for device, address, nbytes in blocks:
            if nbytes:
                self._blocks[device].append((address, nbytes))
        self._windows = [*filter(self._covers, (tensor.untyped_storage() for tensor in saved))]
        self._copiers: dict[tuple[torch.device, bool], Callable[..., None]] = {}

    def holds(self, storage: UntypedStorage) -> bool:
        if any(recorder.is_born(storage) for recorder in watched_calls()):
            return False  # in recycled bytes, and a replay copies it out like any output
        return self._covers(storage)

    def _covers(self, storage: UntypedStorage) -> bool:
        address = storage.data_ptr()
        return any(0 <= address - start < nbytes for start, nbytes in self._blocks.get(storage.device, ()))

    def keeps_memory(self, storage: UntypedStorage, nbytes: int) -> bool:
        """A custom backward may free an activation once it has read it. The next forward needs those bytes again."""
        is_held = self.holds(storage) if storage.resizable() else self._covers(storage)  # a lent one counts as born
        if is_held and nbytes > storage.nbytes():
            raise GraphtrackError(f"A custom backward in `{self.name}` grows a saved tensor's storage. Grow a clone.")
        return is_held

    def users(self) -> int:
        """How many tensors look at the saved bytes."""
        return sum(map(references.users_of, self._windows))

    def allocate(self) -> list[Tensor]:
        sizes = {device: sum(aligned(nbytes) for _, nbytes in blocks) for device, blocks in self._blocks.items()}
        return [torch.empty(nbytes, dtype=torch.uint8, device=device) for device, nbytes in sizes.items()]

    def move(self, outside: list[Tensor], *, out: bool) -> None:
        for (device, blocks), buffer in zip(self._blocks.items(), outside, strict=True):
            if (device, out) not in self._copiers:
                ends = [{"source" if out else "target": address} for address, _ in blocks]
                copies = [Copy((n,), 1, (1,), (1,), **end) for (_, n), end in zip(blocks, ends, strict=True)]  # type: ignore[arg-type]
                self._copiers[device, out] = copier(copies, device)
            addresses, at = [], buffer.data_ptr()
            for _, nbytes in blocks:
                addresses.append(at)
                at += aligned(nbytes)
            stream = 0
            if device.type == "cuda":
                stream = raw_stream(device.index)
                buffer.record_stream(torch.cuda.current_stream(device))
            self._copiers[device, out](stream, 0, *addresses)


class Lease:
    """One forward's claim on its pool. It lives on the storage of a saved tensor, so autograd decides when it ends."""

    def __init__(self, activations: Activations) -> None:
        self.activations, self.owner = activations, activations.owner
        self._outside: list[Any] = [
            *map(operator.call, activations.outside.storages)
        ]  # alive, as eager would keep them
        self._spilled: list[Tensor] | None = None
        activations.pool.lease_to(self)

    def spill(self) -> None:
        if self._spilled is None:
            spilled = self.activations.allocate()
            self.activations.move(spilled, out=True)
            self._spilled = spilled

    def reclaim(self) -> None:
        if (moved := self.activations.outside.first_moved()) is not None:
            path = self.activations.outside_names[moved]
            message = f"the backward of `{self.activations.name}` needs {path}, which has moved since the forward."
            raise HazardError("moved", f"{message}\nResize it after the backward, or run the forward again.")
        pool = self.activations.pool
        if pool.cuda is not None:
            pool.cuda.streams.follow()
        if pool.lease() is not self:
            if self._spilled is None:
                raise SecondBackward(self.activations.name)
            pool.vacate()
            self.activations.move(self._spilled, out=False)
            pool.lease_to(self)
