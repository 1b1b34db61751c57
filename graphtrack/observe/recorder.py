"""Turns live storages and tensors into records, without keeping any of them alive."""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from graphtrack.compat.dispatcher import never_compiled
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Capture, Holder, Origin, Pool, Recording, Site, Storage
from graphtrack.memory.blob import blob_of
from graphtrack.observe.oplog import OpLog
from graphtrack.observe.sites import site_above, user_site

SERIAL = "_graphtrack_serial"

next_step = itertools.count().__next__
next_serial = itertools.count(1).__next__
next_id = itertools.count(1).__next__  # for captures and pools

subscribers: list[Callable[["Recorder"], None]] = []  # told of each recorder that begins a capture


def serial(storage: UntypedStorage) -> int:
    """The storage's identity in this process. It stays on the object, which lives as long as the memory's owner."""
    attributes = storage.__dict__
    return attributes.get(SERIAL) or attributes.setdefault(SERIAL, next_serial())  # type: ignore[no-any-return]


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """The memory of a strided tensor. None for sparse, nested, meta and wrapper tensors, which have none to show."""
    try:
        if tensor.is_meta or tensor.is_nested:
            return None
        storage = tensor.untyped_storage()
        storage.data_ptr()
    except RuntimeError:
        return None
    return storage


_device_name = functools.cache(str)


class _Watch(weakref.ref[UntypedStorage]):
    """Held weakly: a strong reference would prolong the lifetime being measured."""

    __slots__ = ("record",)
    record: Storage


@never_compiled
def note_death(watch: Any) -> None:
    record = watch.record
    try:
        record.died_at = site_above(sys._getframe(1))
    except ValueError:  # a thread with no Python of its own
        record.died_at = None
    record.died = next_step()


class Recorder:
    """Fills a `Recording`. Deaths are noted for as long as the recorder lives."""

    def __init__(self) -> None:
        self._recording = Recording()
        self.storages = self._recording.storages
        self.log = OpLog()
        self.capture_id: int | None = None
        self.watches: dict[int, _Watch] = {}  # by serial number

    @property
    def recording(self) -> Recording:
        self.log.drain_into(self._recording)
        return self._recording

    def begin(self, name: str, inputs: tuple[str, ...] = (), *, warmup: bool = False) -> Capture:
        """Start a capture, to which later ops belong. The first of `inputs` becomes part of its name."""
        name += f"({inputs[0]})" if inputs else ""
        capture = Capture(next_id(), name, user_site(), warmup=warmup, inputs=inputs)
        self._recording.captures.append(capture)
        self.capture_id = capture.id
        for subscriber in list(subscribers):
            subscriber(self)
        return capture

    def storage(self, storage: UntypedStorage, origin: Origin = "external") -> Storage:
        """The storage's record, made at first sight."""
        watch = self.watches.get(serial(storage))
        return watch.record if watch is not None else self.add_storage(storage, origin, next_step(), None)

    def add_storage(self, storage: UntypedStorage, origin: Origin, born: int, site: Site | None) -> Storage:
        record = self.add_result(storage, born, site)
        record.origin = origin
        if (blob := blob_of(storage)) is not None:
            record.origin, record.owner = "input" if origin == "input" else "blob", blob.owner
        return record

    def add_result(self, storage: UntypedStorage, born: int, site: Site | None) -> Storage:
        """For a storage that torch has just allocated."""
        device, address = _device_name(storage.device), storage.data_ptr()
        number = storage.__dict__.setdefault(SERIAL, next_serial())
        watch = _Watch(storage, note_death)
        watch.record = record = Storage(number, device, address, storage.nbytes(), "intermediate", born, None, site)
        self.watches[number] = watch
        self.storages.append(record)
        return record

    def record_of(self, tensor: Tensor) -> Storage | None:
        """The record of the tensor's storage, if it has one already."""
        try:
            return None if tensor.is_nested else self.known(tensor.untyped_storage())
        except RuntimeError:
            return None

    def known(self, storage: UntypedStorage) -> Storage | None:
        watch = self.watches.get(storage.__dict__.get(SERIAL, 0))
        return None if watch is None else watch.record

    def find(self, serial: int) -> Storage | None:
        watch = self.watches.get(serial)
        return None if watch is None else watch.record

    def is_born(self, storage: UntypedStorage) -> bool:
        return (record := self.known(storage)) is not None and dataflow.is_born(record)

    def hold(self, path: str, tensor: Tensor) -> None:
        """Note that the call leaves a tensor at `path`."""
        view = self.log.view_of(self.storage(tensor.untyped_storage()), tensor, self.recording)
        self._recording.holders.append(Holder(path, view))

    def refresh(self) -> None:
        """Note where the live storages are now: their own `resize_` is no op."""
        for record, storage in self.live():
            record.address, record.nbytes = storage.data_ptr(), storage.nbytes()

    def mark_outputs(self, serials: Iterable[int]) -> None:
        for number in serials:
            self.watches[number].record.origin = "output"

    def live(self) -> Iterator[tuple[Storage, UntypedStorage]]:
        for watch in list(self.watches.values()):
            if (storage := watch()) is not None:
                yield watch.record, storage

    def add_pool(self, pool: Pool) -> None:
        """Make `pool` the current capture's, and that of the storages inside its segments."""
        self.recording.pools[:] = [*(other for other in self.recording.pools if other.id != pool.id), pool]
        if self.capture_id is not None:
            self._recording.captures[-1].pool = pool.id
        # A storage that died before the capture may have had an address which the pool got later.
        ops = self.recording.ops
        start = next((op.step for op in ops if self.capture_id and op.capture == self.capture_id), 0)
        for record in self.storages:
            current = record.device == pool.device and (record.died is None or record.died > start)
            if current and any(0 <= record.address - part.address < part.nbytes for part in pool.segments):
                record.pool = pool.id
