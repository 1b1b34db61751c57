"""The live side of the storages that graphs use: weak references, paths, and the pools that they lie in."""

import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from torch import Tensor, UntypedStorage

from graphtrack.checker.routes import Route
from graphtrack.liveness.accesses import Access, StoredBytes, Writer
from graphtrack.liveness.records import Pool, Site, Storage
from graphtrack.liveness.spans import Spans, WriteHistory
from graphtrack.memory.blob import blob_of
from graphtrack.memory.segments import Segments, live_blocks, segment_records
from graphtrack.observe.recorder import Recorder, next_id, next_serial, next_step, storage_of
from graphtrack.observe.sites import user_site

Handle = tuple[int, int]
# What an eager op does to a tensor. It writes from nothing ("fills"), from the tensor itself, or from others ("feeds").
EagerUse = Literal["reads", "fills", "updates", "feeds"]

UNACCOUNTED = "no op that was seen: a library's workspace, or a tensor that an extension made"
_MOST_ROUTES = 8


class SharedPool:
    """A private pool of the caching allocator. Its memory stays reserved for as long as one of its graphs lives."""

    def __init__(self) -> None:
        self.record = Pool(next_id(), "cuda")
        self.graphs: set[int] = set()
        self.checked = False  # it has a graph that is neither Inductor's nor graphtrack's
        self.writes = WriteHistory[Writer]()
        self.residents: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # the storages that own its blocks
        self.recorder = Recorder()  # for blocks that no op accounts for

    def add_graph(self, capture: int, segments: Segments, checked: bool) -> None:
        self.graphs.add(capture)
        self.checked |= checked
        self.record.segments = segment_records(segments)
        if segments:
            self.record.device = f"cuda:{segments[0]['device']}"

    def audit(self, segments: Segments, site: Site | None) -> None:
        """Give each live block that holds no known storage a record of its own, so that it shows in reports."""
        live, pool, recording = live_blocks(segments), self.record, self.recorder.recording
        unknown = live.keys() - map(_address, self.residents)
        records = [s for s in recording.storages if s.address in unknown and s.nbytes == live[s.address]]
        for address in unknown - {record.address for record in records}:
            block = next_serial(), pool.device, address, live[address]
            records.append(Storage(*block, "intermediate", next_step(), born_at=site, pool=pool.id, owner=UNACCOUNTED))
        recording.storages[:], recording.pools[:] = records, [pool]


def is_owner(storage: UntypedStorage) -> bool:
    """Whether a storage's death surely frees its memory. One made from an address or by DLPack cannot be resized."""
    return storage.resizable() or ((blob := blob_of(storage)) is not None and blob.has_deleter)


def _address(storage: UntypedStorage) -> int:
    try:
        return storage.data_ptr()
    except RuntimeError:  # Inductor's graph trees make their stale outputs raise
        return 0


def covering(storages: Iterable[UntypedStorage | None], address: int) -> list[UntypedStorage]:
    """The storages that include an address, smallest first."""
    found = (s for s in storages if s is not None and 0 <= address - _address(s) < s.nbytes())
    return sorted(found, key=UntypedStorage.nbytes)


class Follower(Protocol):
    """Something that has to know of the eager ops on a storage."""

    def note_eager(self, use: EagerUse, start: int, end: int) -> None: ...


@dataclass(slots=True, eq=False, weakref_slot=True)
class TrackedStorage:
    """One storage, also after its death."""

    record: Storage
    reference: weakref.ref[UntypedStorage]  # the recorder's, which notes the death in `record`
    is_alias: bool
    owner: "TrackedStorage | None"  # of an alias, if it is known
    stored: StoredBytes
    placed_at: int  # the address that `pool` was looked up for, which tells of a move
    pool: SharedPool | None = None
    moved_at: Site | None = None
    maker: int | None = None  # the capture that allocated it
    users: set[int] = field(default_factory=set)  # two captures are enough to tell that there is another
    names: list[str] = field(default_factory=list)  # at the latest capture that used it
    routes: dict[str, Route] = field(default_factory=dict)
    refilled: bool = False  # by an eager op
    refilled_at: int = -1  # the table's count of replays then
    filler: Writer | None = None  # its maker's first write
    is_filled: bool = True  # False from the end of its maker's capture until something has really written it
    followers: list[weakref.ref[Follower]] = field(default_factory=list)
    # Paths that led elsewhere while the program copied into it, each with whether it led to the copy's source.
    bypassed: dict[str, bool] = field(default_factory=dict)

    @property
    def identity(self) -> "TrackedStorage | None":
        """Whose bytes it reads and writes. None for an alias of something unknown."""
        return self.owner if self.is_alias else self

    @property
    def identity_id(self) -> int | None:
        return None if (identity := self.identity) is None else identity.record.id

    def place(self, pool: SharedPool | None) -> None:
        self.pool = pool or self.pool
        if self.pool is not None and not self.is_alias and (storage := self.reference()) is not None:
            self.pool.residents.add(storage)

    def move(self, address: int, pool: SharedPool | None) -> None:
        self.placed_at, self.moved_at, self.pool = address, user_site(), None
        self.place(pool)

    def note_user(self, capture: int, *, made: bool) -> None:
        self.maker = capture if made else self.maker
        if len(self.users) < 2:
            self.users.add(capture)

    def note_owner(self, owner: "TrackedStorage") -> None:
        self.owner = owner

    def note_paths(self, names: list[str], routes: list[Route]) -> None:
        self.names = names or self.names
        self.record.names = tuple(dict.fromkeys((*self.record.names, *names[:1])))[:_MOST_ROUTES]
        for route in routes:
            if route.path in self.routes or len(self.routes) < _MOST_ROUTES:
                self.routes[route.path] = route

    def add_follower(self, follower: Follower) -> None:
        self.followers = [*(other for other in self.followers if other() is not None), weakref.ref(follower)]

    def tell_followers(self, use: EagerUse, start: int, end: int) -> None:
        for follower in filter(None, map(operator.call, self.followers)):
            follower.note_eager(use, start, end)

    def note_refill(self, replays: int, sources: list[Tensor]) -> None:
        self.refilled, self.refilled_at, (self.identity or self).is_filled = True, replays, True
        for path, route in list(self.routes.items()) if sources else ():
            if path not in self.bypassed and route.leads_elsewhere():
                now = route.follow()
                self.bypassed[path] = now is not None and storage_of(now) in map(storage_of, sources)

    def note_access(self, access: Access, capture: int | None) -> None:
        if (identity := self.identity) is not None:
            identity.stored.add(access, by_maker=capture is not None and capture == identity.maker)

    def spoiler(self, start: int, end: int, reader: int | None, writer: Writer | None = None) -> Writer | None:
        """Who destroyed what the capture `reader` expects in a range: `writer`, or else one of the pool's last."""
        if (identity := self.identity) is None:
            return None
        pool = identity.pool
        last = [(start, end, writer)] if writer else pool.writes.last_writers(start, end) if pool else ()
        return identity.stored.spoiler(last, for_maker=reader is not None and reader == identity.maker)


class StorageTable:
    """The live storages that graphs use or that lie in their pools, and those pools."""

    def __init__(self) -> None:
        self.live: weakref.WeakKeyDictionary[UntypedStorage, TrackedStorage] = weakref.WeakKeyDictionary()
        self.pools: dict[Handle, SharedPool] = {}
        self.moves = self.replays = 0
        self._pool_at: Spans[SharedPool] = Spans()

    def pool_at(self, address: int) -> SharedPool | None:
        pool = self._pool_at.at(address)
        return pool if pool is not None and pool.graphs else None

    def find(self, storage: UntypedStorage | None, just_made: bool = False) -> TrackedStorage | None:
        """The storage's entry, if a graph uses it or it lies in a checked graph's pool."""
        if storage is None:
            return None
        if (tracked := self.live.get(storage)) is not None:
            return tracked
        pool = self.pool_at(storage.data_ptr())
        return self.add(storage, just_made=just_made) if pool is not None and pool.checked else None

    def add(self, storage: UntypedStorage, recorder: Recorder | None = None, just_made: bool = False) -> TrackedStorage:
        """The storage's entry, made at first sight. It shares its record with the capture that `recorder` is for."""
        if (tracked := self.live.get(storage)) is not None:
            return tracked
        recorder, address = recorder or Recorder(), storage.data_ptr()
        record, is_alias = recorder.storage(storage), storage.is_cuda and not is_owner(storage)
        # Later the owner may be dead and another storage in its place, so an alias of unknown age has none.
        around = covering(map(operator.call, self.live.keyrefs()), address) if is_alias and just_made else ()
        owner = next((other for other in map(self.live.__getitem__, around) if not other.is_alias), None)
        tracked = TrackedStorage(record, recorder.watches[record.id], is_alias, owner, StoredBytes(record.id), address)
        tracked.place(self.pool_at(address))
        return self.live.setdefault(storage, tracked)

    def note_move(self, storage: UntypedStorage) -> None:
        if (tracked := self.live.get(storage)) is not None and tracked.placed_at != (address := storage.data_ptr()):
            tracked.move(address, self.pool_at(address))
            self.moves += 1

    def join_pool(self, handle: Handle, capture: int, segments: Segments, checked: bool) -> SharedPool:
        """Add a graph to its pool, which now has `segments`."""
        self.pools = {key: pool for key, pool in self.pools.items() if pool.graphs or key == handle}
        pool = self.pools.get(handle) or self.pools.setdefault(handle, SharedPool())
        pool.add_graph(capture, segments, checked)
        spans: Spans[SharedPool] = Spans()
        for each in self.pools.values():
            for segment in each.record.segments:
                spans.paint(segment.address, segment.address + segment.nbytes, each)
        self._pool_at = spans
        return pool
