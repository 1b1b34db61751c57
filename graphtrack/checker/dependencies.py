"""At the end of a capture: who owns the memory that the graph touches, and by which paths the program knows it."""

import functools
import gc
import weakref
from collections.abc import Iterable
from dataclasses import replace

import msgspec
import torch
from torch import Tensor, UntypedStorage

from graphtrack.checker.preconditions import Dependency, always, never
from graphtrack.checker.routes import Router
from graphtrack.checker.storage_table import SharedPool, StorageTable, TrackedStorage, covering, is_owner
from graphtrack.checker.weak_paths import PathEnd, WeakPaths
from graphtrack.liveness.accesses import Access
from graphtrack.liveness.spans import Spans
from graphtrack.memory.blob import blob_of
from graphtrack.memory.segments import Segments, allocator_segments, blocks
from graphtrack.observe.children import Via
from graphtrack.observe.recorder import storage_of
from graphtrack.triton_kernels import driver


def _state_at(segments: Segments, address: int) -> str | None:
    """That of the allocator's block, or None if the address is not the allocator's."""
    around = [segment for segment in segments if 0 <= address - segment["address"] < segment["total_size"]]
    return next((block["state"] for block in blocks(around) if 0 <= address - block["address"] < block["size"]), None)


def _is_allocated(address: int) -> bool:
    return _state_at(allocator_segments(), address) == "active_allocated"


def _is_mapped(address: int) -> bool:
    return bool(torch.version.hip) or driver.place_of(address).kind != "host"


def _any_alive(references: list[weakref.ref[UntypedStorage]]) -> bool:
    return any(reference() is not None for reference in references)


class DependencyFinder:
    """Works them out for one capture."""

    def __init__(
        self, table: StorageTable, paths: WeakPaths, router: Router, pool: SharedPool, segments: Segments
    ) -> None:
        self._table, self._paths, self._router, self._pool, self._segments = table, paths, router, pool, segments
        self.casts: dict[int, int] = {}  # the weight that autocast's cache made a storage from
        self._private: Spans[bool] = Spans()
        for segment in segments:
            if tuple(segment["segment_pool_id"]) != (0, 0):
                self._private.paint(segment["address"], segment["address"] + segment["total_size"], True)

    def of(self, tracked: TrackedStorage, accesses: list[Access]) -> list[Dependency]:
        """What follows from the graph's accesses to one storage that it did not allocate."""
        found = self._named(tracked, accesses[0], accesses)
        if self._private.at(found.access.base):
            return [self._in_a_pool(found)]
        if tracked.is_alias:
            return self._with_owner(found, accesses)
        return self._with_host_owner(found, accesses) if tracked.record.device == "cpu" else [found]

    def names_of(self, storage: int) -> list[str]:
        return [self._router.route(end).path for end in self._paths.ends.get(storage, ())]

    def _in_a_pool(self, found: Dependency) -> Dependency:
        """Only later captures into the same pool get its free blocks, and its write history follows those."""
        pool, is_alias = found.storage.pool, found.storage.is_alias
        if pool is None or pool is self._pool:
            return replace(found, remains=always)
        owners = list(map(weakref.ref, covering(pool.residents, found.access.start))) if is_alias else []
        note = "it lay in the pool of a graph that is gone"
        return replace(found, remains=lambda: bool(pool.graphs) or _any_alive(owners), foreign=is_alias, note=note)

    def _with_owner(self, alias: Dependency, accesses: list[Access]) -> list[Dependency]:
        state = _state_at(self._segments, address := alias.access.start)
        owner = alias.storage.owner or self._owner_among(self._paths.storages(), address)
        if owner is None and state == "active_allocated":
            owner = self._owner_among(self._every_storage, address)
        if owner is not None:
            alias.storage.note_owner(owner)
            return self._through(alias, owner, accesses)
        if state == "active_allocated":  # only C++ has the owner, as after an export by DLPack
            return [replace(alias, remains=functools.cache(functools.partial(_is_allocated, address)))]
        note = "it is an alias, and whoever owned the memory has freed it"
        remains = functools.partial(_is_mapped, address) if state is None else never
        return [replace(alias, remains=remains, foreign=True, note=note)]

    def _with_host_owner(self, found: Dependency, accesses: list[Access]) -> list[Dependency]:
        """Pinned storages do not tell whether they own their memory, so only some aliases can be recognised."""
        if (storage := found.storage.reference()) is None or is_owner(storage):
            return [found]
        others = covering(self._paths.storages(), found.access.start)
        others = [other for other in others if other is not storage and (is_owner(other) or not blob_of(other))]
        is_blob = blob_of(storage) is not None
        if others and (is_blob or is_owner(others[-1]) or others[-1].nbytes() > storage.nbytes()):
            return self._through(found, self._table.add(others[-1]), accesses)
        remains = always if is_blob else functools.partial(_any_alive, list(map(weakref.ref, others)))
        return [replace(found, remains=remains)]

    def _through(self, alias: Dependency, owner: TrackedStorage, accesses: list[Access]) -> list[Dependency]:
        first = msgspec.structs.replace(alias.access, storage=owner.record.id, base=owner.placed_at)
        note = "the graph uses it through an alias" + "".join(f", `{name}`" for name in alias.names[:1])
        return [replace(self._named(owner, first, accesses), note=note), replace(alias, remains=always)]

    def _owner_among(self, storages: Iterable[UntypedStorage | None], address: int) -> TrackedStorage | None:
        return next((self._table.add(s) for s in covering(storages, address) if s.is_cuda and is_owner(s)), None)

    @functools.cached_property
    def _every_storage(self) -> list[UntypedStorage | None]:
        """Those of every tensor that has a Python object. This takes a fifth of a second in a large program."""
        return [storage_of(value) for value in gc.get_objects() if issubclass(type(value), Tensor)]

    def _named(self, tracked: TrackedStorage, first: Access, accesses: list[Access]) -> Dependency:
        start, end = min(access.start for access in accesses), max(access.end for access in accesses)
        ends, note = self._paths.ends.get(first.storage, []), ""
        touched = [each for each in ends if each.start < end and start < each.end]
        routes = [self._router.route(each) for each in _without_shared_cells(touched or ends)]
        routes.sort(key=lambda route: (not route.taken, not route.hops, not route.spelled_out))
        names = list(dict.fromkeys(route.path for route in routes if not route.path.endswith("._base")))
        followable = [route for route in routes if touched and route.hops]
        taken = [route for route in followable if route.taken]
        likeliest = [route for route in taken if route.spelled_out] or taken or followable
        # A path that was given a new tensor during the capture is the captured code's own business.
        watched = [route for route in likeliest if not route.leads_elsewhere()]
        if not ends and (weights := self._paths.ends.get(self.casts.get(first.storage, 0))):
            names = [f"{self._router.route(weights[0]).path}.to(torch.{first.dtype})"]
            note = "autocast caches such casts only until its block ends: pass it `cache_enabled=False`"
        tracked.note_paths(names, watched)
        fills_it = _writes_every_element(first) and (first.start, first.end) == (start, end)
        is_scratch = fills_it and accesses[-1].reads and not accesses[-1].writes
        return Dependency(tracked, first, end, names, watched, note=note, is_scratch=is_scratch)


def _writes_every_element(access: Access) -> bool:
    is_sparse = not access.op.startswith("aten.") or any(word in access.op for word in ("index", "mask", "scatter"))
    return access.writes and not access.reads and not is_sparse


def _without_shared_cells(ends: list[PathEnd]) -> list[PathEnd]:
    """A cell that a running function shares is one of its variables, and those are rebound all the time."""
    variables = {end.edge.key for end in ends if end.edge.via is Via.LOCAL}
    return [end for end in ends if end.edge.via is not Via.CELL or end.edge.key not in variables]
