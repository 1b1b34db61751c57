"""The storages of one capture, and the one that a bare address lies in."""

import weakref
from collections.abc import Iterable

import torch
from torch import UntypedStorage

from graphtrack.checker.storage_table import StorageTable, TrackedStorage, covering, is_owner
from graphtrack.checker.weak_paths import WeakPaths
from graphtrack.compat.storage import Unobserved
from graphtrack.liveness.accesses import Access
from graphtrack.liveness.records import Op, View
from graphtrack.liveness.spans import Spans
from graphtrack.observe.oplog import next_view_id
from graphtrack.observe.recorder import Recorder

LOWEST_ADDRESS = 1 << 32  # below it, an integer is a size


def _is_pinned(storage: UntypedStorage) -> bool:
    """In torch 2.11 the storage's own method warns."""
    with Unobserved():
        return (
            storage.device.type == "cpu" and torch.empty(0, device="cpu", dtype=torch.uint8).set_(storage).is_pinned()
        )


class AddressIndex:
    """Live storages that a device can reach, by address. Where several overlap it gives the owner."""

    def __init__(self, storages: Iterable[UntypedStorage | None]) -> None:
        self._spans: Spans[weakref.ref[UntypedStorage]] = Spans()
        self._waiting: list[weakref.ref[UntypedStorage]] = []  # most captures never ask
        self.add(storages)

    def add(self, storages: Iterable[UntypedStorage | None]) -> None:
        self._waiting += (weakref.ref(storage) for storage in storages if storage is not None)

    def at(self, address: int) -> UntypedStorage | None:
        while self._waiting:
            if (storage := self._waiting.pop()()) is not None and storage.nbytes():
                self._insert(storage)
        if (storage := self._indexed(address)) is None:
            return None
        return storage if storage.is_cuda or _is_pinned(storage) else None

    def _indexed(self, address: int) -> UntypedStorage | None:
        reference = self._spans.at(address)
        return next(iter(covering([reference()], address)), None) if reference else None

    def _insert(self, storage: UntypedStorage) -> None:
        try:
            start = storage.data_ptr()
        except RuntimeError:  # a stale output of Inductor's graph trees
            return
        if is_owner(storage) or self._indexed(start) is None:
            self._spans.paint(start, start + storage.nbytes(), weakref.ref(storage))


class UsedStorages:
    def __init__(self, table: StorageTable, recorder: Recorder, paths: WeakPaths) -> None:
        self.table, self.recorder, self.paths = table, recorder, paths
        self.tracked: dict[int, TrackedStorage] = {}
        self.new: set[int] = set()  # those that the table got from this capture
        self.index = AddressIndex(paths.storages())

    def add(self, storage: UntypedStorage, just_made: bool = False) -> TrackedStorage:
        if (key := self.recorder.storage(storage).id) not in self.tracked:
            if storage not in self.table.live:
                self.new.add(key)
            self.tracked[key] = self.table.add(storage, self.recorder, just_made)
            self.index.add([storage])
        return self.tracked[key]

    def show(self, op: Op, access: Access) -> None:
        """Give an op's record a use that no tensor stands for. One of unknown direction shows as a read."""
        view = View(next_view_id(), access.storage, "uint8", 1, (access.end - access.start,), (1,))
        view.offset = access.start - access.base
        self.recorder.recording.views.append(view)
        if access.writes:
            op.writes += (view.id,)
        else:
            op.reads += (view.id,)
