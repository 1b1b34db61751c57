"""What `track()` knows of the storages that graphs use, and of the pools that they lie in."""

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import UntypedStorage

from graphtrack.checker.routes import Route
from graphtrack.compat.dispatcher import never_compiled
from graphtrack.liveness.records import Pool, Site, Storage
from graphtrack.liveness.spans import Ledger, Spans
from graphtrack.liveness.usage import reserved_nbytes
from graphtrack.memory.blob import blob_of
from graphtrack.memory.segments import segment_records
from graphtrack.observe.recorder import Recorder, known_serial, next_id, next_serial, next_step, serial
from graphtrack.observe.sites import user_site

Handle = tuple[int, int]

UNACCOUNTED = "no op that was seen: a library's workspace, or a tensor that an extension made"


class Writer(NamedTuple):
    storage: int | None  # the serial that it wrote through; None for bytes that could be anyone's
    op: str = ""
    site: Site | None = None
    graph: str | None = None  # None for an eager op


class SharedPool:
    """A private pool of the caching allocator. Its memory stays reserved for as long as one of its graphs lives."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.record = Pool(next_id(), "cuda")
        self.graphs: set[int] = set()
        self.checked = False  # it has a graph that is neither Inductor's nor graphtrack's
        self.ledger: Ledger[Writer] = Ledger()
        self.residents: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # the storages that own its blocks
        self.recorder = Recorder()  # for blocks that no op accounts for
        self._unaccounted: dict[int, Storage] = {}

    @property
    def nbytes(self) -> int:
        return reserved_nbytes(self.record)

    def resize(self, segments: list[dict[str, Any]]) -> None:
        self.record.segments = segment_records(segments)
        if segments:
            self.record.device = f"cuda:{segments[0]['device']}"

    def audit(self, segments: list[dict[str, Any]], site: Site | None) -> None:
        """Give each live block that holds no known storage a record of its own, so that it shows in reports."""
        blocks = (block for segment in segments for block in segment["blocks"] if block["state"] == "active_allocated")
        live = {block["address"]: block["requested_size"] for block in blocks}
        known = set(map(_address, self.residents))
        recording = self.recorder.recording
        for address, record in list(self._unaccounted.items()):
            if address in known or live.get(address) != record.nbytes:
                recording.storages.remove(self._unaccounted.pop(address))
        for address in live.keys() - known - self._unaccounted.keys():
            record = Storage(next_serial(), self.record.device, address, live[address], "intermediate", next_step())
            record.born_at, record.pool, record.owner = site, self.record.id, UNACCOUNTED
            self._unaccounted[address] = record
            recording.storages.append(record)
        recording.pools[:] = [self.record]


def is_owner(storage: UntypedStorage) -> bool:
    """Whether a storage's death surely frees its memory. One made from an address or by DLPack cannot be resized."""
    return storage.resizable() or ((blob := blob_of(storage)) is not None and blob.has_deleter)


def _address(storage: UntypedStorage) -> int:
    try:
        return storage.data_ptr()
    except RuntimeError:  # Inductor's graph trees make their stale outputs raise
        return 0


def covering(storages: Iterable[UntypedStorage], address: int) -> list[UntypedStorage]:
    """The storages that include an address, smallest first."""
    return sorted((s for s in storages if 0 <= address - _address(s) < s.nbytes()), key=UntypedStorage.nbytes)


@dataclass(slots=True, eq=False)
class Memory:
    """One storage, also after its death."""

    serial: int
    storage: weakref.ref[UntypedStorage]
    address: int
    on_device: bool
    is_alias: bool
    owner: "Memory | None" = None  # of an alias that was seen being made
    pool: SharedPool | None = None
    maker: int | None = None  # the capture that allocated it
    first_user: int | None = None  # a capture
    has_several_users: bool = False
    # The bytes that were stored through it. Any others hold what an unseen kernel left, or nothing of value.
    filled_by_maker: Spans[bool] = field(default_factory=Spans)
    filled_by_others: Spans[bool] = field(default_factory=Spans)
    refilled: bool = False  # by an eager op
    names: list[str] = field(default_factory=list)  # at the latest capture that used it
    cast_of: int | None = None  # the serial of the weight that autocast's cache made it from
    routes: dict[str, Route] = field(default_factory=dict)
    bypassed: set[str] = field(default_factory=set)  # paths that led elsewhere while the program copied into it
    moved_at: Site | None = None
    died_at: Site | None = None

    @property
    def identity(self) -> "Memory | None":
        """Whose bytes it reads and writes. None for an alias of something unknown."""
        return self.owner if self.is_alias else self

    def note_user(self, capture: int) -> None:
        self.has_several_users |= self.first_user not in (None, capture)
        self.first_user = self.first_user or capture

    def is_used_by_another(self, capture: int) -> bool:
        return self.has_several_users or self.first_user not in (None, capture)

    def is_spoiled_by(self, writer: Writer, start: int, end: int, reader: int | None) -> bool:
        """Whether `writer`, being the last to write a range, destroyed what the capture `reader` expects there."""
        if writer.storage in (None, self.serial):
            return False
        ours = reader is not None and reader == self.maker  # then only a store before the read counts
        return self.filled_by_others.touches(start, end) or (not ours and self.filled_by_maker.touches(start, end))

    def spoiler(self, start: int, end: int, reader: int | None) -> Writer | None:
        spans = self.pool.ledger.last_writers(start, end) if self.pool else ()
        return next((writer for low, high, writer in spans if self.is_spoiled_by(writer, low, high, reader)), None)


@never_compiled
def _forget(table: dict[int, Memory], key: int, reference: Any) -> None:
    if (memory := table.pop(key, None)) is not None:
        memory.died_at = user_site()


class Memories:
    """The live storages that graphs use or that lie in their pools, and those pools."""

    def __init__(self) -> None:
        self.live: dict[int, Memory] = {}
        self.pools: dict[Handle, SharedPool] = {}
        self.moves = 0
        self._pool_at: Spans[SharedPool] = Spans()

    def known(self, storage: UntypedStorage) -> Memory | None:
        return self.live.get(known_serial(storage) or 0)

    def pool_at(self, address: int) -> SharedPool | None:
        pool = self._pool_at.at(address)
        return pool if pool is not None and pool.graphs else None

    def meet(self, storage: UntypedStorage, *, just_made: bool = False) -> Memory:
        if (memory := self.known(storage)) is not None:
            return memory
        key, address = serial(storage), storage.data_ptr()
        reference, is_alias = weakref.ref(storage, functools.partial(_forget, self.live, key)), not is_owner(storage)
        memory = Memory(key, reference, address, storage.is_cuda, storage.is_cuda and is_alias)
        # Later the owner may be dead and another storage in its place, so an alias of unknown age has none.
        if memory.is_alias and just_made:
            owners = (other.storage() for other in list(self.live.values()) if not other.is_alias)
            found = covering((owner for owner in owners if owner is not None), address)
            memory.owner = self.known(found[0]) if found else None
        self.place(memory)
        self.live[key] = memory
        return memory

    def place(self, memory: Memory) -> None:
        memory.pool = self.pool_at(memory.address) or memory.pool
        if memory.pool is not None and not memory.is_alias and (storage := memory.storage()) is not None:
            memory.pool.residents.add(storage)

    def note_move(self, storage: UntypedStorage) -> None:
        if (memory := self.known(storage)) is not None and memory.address != storage.data_ptr():
            memory.address, memory.moved_at, memory.pool = storage.data_ptr(), user_site(), None
            self.place(memory)
            self.moves += 1

    def join_pool(self, handle: Handle, capture: int, segments: list[dict[str, Any]]) -> SharedPool:
        """Add a graph to its pool, which now has `segments`."""
        self.pools = {key: pool for key, pool in self.pools.items() if pool.graphs or key == handle}
        pool = self.pools.get(handle) or self.pools.setdefault(handle, SharedPool(handle))
        pool.graphs.add(capture)
        pool.resize(segments)
        spans: Spans[SharedPool] = Spans()
        for each in self.pools.values():
            for segment in each.record.segments:
                spans.paint(segment.address, segment.address + segment.nbytes, each)
        self._pool_at = spans
        return pool
