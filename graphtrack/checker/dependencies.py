"""At the end of a capture: who owns the memory that the graph touches, and by which paths the program knows it."""

import dataclasses
import functools
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.checker.accesses import Access
from graphtrack.checker.preconditions import Reliance, always, never
from graphtrack.checker.routes import Route, Router, address_of
from graphtrack.checker.storage_table import Memories, Memory, SharedPool, covering, is_owner
from graphtrack.checker.used_names import Mentions
from graphtrack.checker.weak_paths import Atlas, Slot
from graphtrack.liveness.spans import Spans
from graphtrack.memory.blob import blob_of
from graphtrack.memory.segments import allocator_segments
from graphtrack.observe.children import Via
from graphtrack.observe.recorder import storage_of
from graphtrack.triton_kernels import driver

_MOST_ROUTES = 8


def _block_at(segments: list[dict[str, Any]], address: int) -> dict[str, Any] | None:
    around = (segment for segment in segments if 0 <= address - segment["address"] < segment["total_size"])
    return next((b for segment in around for b in segment["blocks"] if 0 <= address - b["address"] < b["size"]), None)


def _is_allocated(address: int) -> bool:
    block = _block_at(allocator_segments(), address)
    return block is not None and block["state"] == "active_allocated"


def _is_mapped(address: int) -> bool:
    return bool(torch.version.hip) or driver.place_of(address).kind != "host"


def _any_alive(references: list[weakref.ref[UntypedStorage]]) -> bool:
    return any(reference() is not None for reference in references)


def _all_storages() -> Iterator[UntypedStorage]:
    """Those of every tensor that has a Python object. This takes a fifth of a second in a large program."""
    tensors = (value for value in gc.get_objects() if issubclass(type(value), Tensor))
    return (storage for storage in map(storage_of, tensors) if storage is not None)


class Reliances:
    """Works them out for one capture."""

    def __init__(
        self, memories: Memories, pool: SharedPool, segments: list[dict[str, Any]], atlas: Atlas, mentions: Mentions
    ) -> None:
        self._memories, self._pool, self._segments, self._atlas = memories, pool, segments, atlas
        self._router = Router(mentions)
        self._private: Spans[bool] = Spans()
        for segment in segments:
            if tuple(segment["segment_pool_id"]) != (0, 0):
                self._private.paint(segment["address"], segment["address"] + segment["total_size"], True)

    def of(self, accesses: list[Access]) -> Iterator[Reliance]:
        """What follows from the graph's accesses to one storage that it did not allocate."""
        first, end = accesses[0], max(access.end for access in accesses)
        reliance = self._named(Reliance(first, end), accesses)
        memory = first.memory
        if self._private.at(first.base):
            self._in_a_pool(reliance)
        elif memory.is_alias:
            yield from self._owners(reliance, accesses)
        elif not memory.on_device:
            yield from self._host_owners(reliance, accesses)
        yield reliance

    def _in_a_pool(self, reliance: Reliance) -> None:
        """Only later captures into the same pool get its free blocks, and the ledger follows those."""
        memory = reliance.access.memory
        if (pool := memory.pool) is None or pool is self._pool:
            reliance.remains = always
            return
        owners = list(map(weakref.ref, covering(pool.residents, reliance.access.start))) if memory.is_alias else []
        reliance.remains = lambda: bool(pool.graphs) or _any_alive(owners)
        reliance.foreign, reliance.note = memory.is_alias, "it lay in the pool of a graph that is gone"

    def _owners(self, alias: Reliance, accesses: list[Access]) -> Iterator[Reliance]:
        memory, address = alias.access.memory, alias.access.start
        block = _block_at(self._segments, address)
        allocated = block is not None and block["state"] == "active_allocated"
        owner = memory.owner or self._owner_among(self._atlas.storages(), address)
        if owner is None and allocated:
            owner = self._owner_among(self._every_storage, address)
        if owner is not None:
            memory.owner, alias.remains = owner, always
            yield self._through(alias, owner, accesses)
        elif allocated:  # only C++ has the owner, as after an export by DLPack
            alias.remains = functools.cache(functools.partial(_is_allocated, address))
        else:
            alias.foreign, alias.note = True, "it is an alias, and whoever owned the memory has freed it"
            alias.remains = functools.partial(_is_mapped, address) if block is None else never

    def _host_owners(self, reliance: Reliance, accesses: list[Access]) -> Iterator[Reliance]:
        """Pinned storages do not tell whether they own their memory, so only some aliases can be recognised."""
        storage = reliance.access.memory.storage()
        if storage is None or is_owner(storage):
            return
        others = covering(self._atlas.storages(), reliance.access.start)
        others = [other for other in others if other is not storage and (is_owner(other) or not blob_of(other))]
        is_blob = blob_of(storage) is not None
        if others and (is_blob or is_owner(others[-1]) or others[-1].nbytes() > storage.nbytes()):
            reliance.remains = always
            yield self._through(reliance, self._memories.meet(others[-1]), accesses)
        else:
            reliance.remains = always if is_blob else functools.partial(_any_alive, list(map(weakref.ref, others)))

    def _through(self, alias: Reliance, owner: Memory, accesses: list[Access]) -> Reliance:
        access = dataclasses.replace(alias.access, memory=owner, base=owner.address)
        reliance = self._named(Reliance(access, alias.end), accesses)
        reliance.note = "the graph uses it through an alias" + "".join(f", `{name}`" for name in alias.names[:1])
        return reliance

    def _owner_among(self, storages: Iterable[UntypedStorage], address: int) -> Memory | None:
        found = [storage for storage in covering(storages, address) if storage.is_cuda and is_owner(storage)]
        return self._memories.meet(found[0]) if found else None

    @functools.cached_property
    def _every_storage(self) -> list[UntypedStorage]:
        return list(_all_storages())

    def _named(self, reliance: Reliance, accesses: list[Access]) -> Reliance:
        memory, start = reliance.access.memory, min(access.start for access in accesses)
        slots = self._atlas.slots.get(memory.serial, [])
        touched = [slot for slot in slots if slot.start < reliance.end and start < slot.end]
        routes = [self._router.route(slot) for slot in _without_shared_cells(touched or slots)]
        routes.sort(key=lambda route: (not route.taken, not route.steps, not route.spelled_out))
        reliance.names = list(dict.fromkeys(route.path for route in routes if not route.path.endswith("._base")))
        if touched:
            # A slot that was given a new tensor during the capture is the captured code's own business.
            followable = [route for route in routes if route.steps]
            taken = [route for route in followable if route.taken]
            likeliest = [route for route in taken if route.spelled_out] or taken or followable
            reliance.routes = [route for route in likeliest if not _leads_elsewhere(route)]
        if not slots and (weights := self._atlas.slots.get(memory.cast_of or 0)):
            reliance.names = [f"{self._router.route(weights[0]).path}.to({reliance.access.dtype})"]
            reliance.note = "autocast caches such casts only until its block ends: pass it `cache_enabled=False`"
        memory.names = reliance.names or memory.names
        for route in reliance.routes:
            if route.path in memory.routes or len(memory.routes) < _MOST_ROUTES:
                memory.routes[route.path] = route
        return reliance


def _leads_elsewhere(route: Route) -> bool:
    return address_of(route.follow()) not in (None, route.start)


def _without_shared_cells(slots: list[Slot]) -> list[Slot]:
    """A cell that a running function shares is one of its variables, and those are rebound all the time."""
    variables = {slot.edge.key for slot in slots if slot.edge.via is Via.LOCAL}
    return [slot for slot in slots if slot.edge.via is not Via.CELL or slot.edge.key not in variables]
