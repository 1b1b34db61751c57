"""The memory that graphs share: an arena for their inputs, and room for their intermediates.

Between calls nothing in a device's shared pool is anyone's, so its graphs replay in any order. A forward that will be
differentiated leaves its saved tensors behind, so it goes to a pool that it can lease. Graphs with collectives
keep to pools of their own, where nothing that one rank does alone can spoil them.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from graphtrack.memory.segments import allocator_segments, in_pool
from graphtrack.observe.recorder import next_id
from graphtrack.replay.runtime.arena import byte_buffer
from graphtrack.replay.runtime.cuda import CudaPool, live_blocks
from graphtrack.replay.runtime.locking import device_lock

_MIN_ARENA_NBYTES, _STEP_NBYTES = 256 << 10, 2 << 20


class Need(NamedTuple):
    """What a graph asks of its pool."""

    arena_nbytes: int = 0
    seed_nbytes: int = 0


@dataclass(frozen=True, eq=False)
class Lessee:
    """Stands for a wrapper. The parts of one function have the same `family`, and all need their leases at once."""

    family: object


class PooledGraph(Protocol):
    need: Need
    owner: object
    groups: set[str]
    ended: str | None

    def end(self, why: str, *, only_lost_its_pool: bool = False) -> None: ...


class Spillable(Protocol):
    owner: object

    def spill(self) -> None:
        """Copy what the pool holds for this lease elsewhere."""


class ReplayPool:
    """It lives as long as its graphs do."""

    def __init__(
        self, device: torch.device, size: Need, owner: object | None, cuda: CudaPool | None = None,
        groups: frozenset[str] = frozenset(),
    ) -> None:  # fmt: skip
        self.id = next_id()
        self.device = device
        self.lock = device_lock(device)
        self.size = size
        self.groups = groups
        self.owners = set() if owner is None else {owner}  # the wrappers that lease it; none for the shared pool
        self.graphs: weakref.WeakSet[PooledGraph] = weakref.WeakSet()
        self._foreign: set[int] = set()  # the addresses of blocks that a library has kept
        self.lease: Callable[[], Spillable | None] = _nobody
        self.cuda = cuda or (CudaPool(device, size.seed_nbytes) if device.type == "cuda" else None)
        self.arena = byte_buffer(size.arena_nbytes, device)
        self._evictions: Counter[object] = Counter()  # by the owner that made another's lease move out
        self._departed: weakref.WeakSet[Any] = weakref.WeakSet()  # owners that have given way
        self._scratch: Callable[[], torch.Tensor | None] = _nobody
        self._annex: Callable[[], ReplayPool | None] = _nobody

    def fits(self, need: Need) -> bool:
        return all(has >= wants for has, wants in zip(self.size, need, strict=True))

    def annex(self, arena_nbytes: int) -> "ReplayPool":
        """The same room for intermediates, for backwards. It has its own arena: their forwards' inputs are in this."""
        annex = self._annex()
        if annex is None or annex.size.arena_nbytes < arena_nbytes:
            self._annex = weakref.ref(annex := ReplayPool(self.device, Need(_rounded(arena_nbytes)), None, self.cuda))
        return annex

    def scratch(self, nbytes: int) -> torch.Tensor:
        """Room for the host engine's intermediates. Graphs planned into a smaller one keep theirs."""
        scratch = self._scratch()
        if scratch is None or scratch.nbytes < nbytes:
            self._scratch = weakref.ref(scratch := byte_buffer(nbytes, torch.device("cpu")))
        return scratch

    def vacate(self, owner: object = None) -> None:
        """Make the pool free to overwrite. An `owner` that keeps evicting another wrapper gets a pool of its own."""
        lease, self.lease = self.lease(), _nobody
        if lease is None:
            return
        lease.spill()
        if owner is not None and owner is not lease.owner and not self.groups:
            self._evictions[owner] += 1
            if self._evictions[owner] == 2:
                del self._evictions[owner]
                self._give_way(
                    "another function needs its pool until a backward", [g for g in self.graphs if g.owner is owner]
                )
                self.owners = self.owners - {owner} | {lease.owner}
                self._departed.add(owner)

    def is_open_to(self, owner: object) -> bool:
        lease, family = self.lease(), getattr(owner, "family", None)
        is_shared = owner not in self.owners and any(getattr(each, "family", None) is family for each in self.owners)
        return (lease is None or lease.owner is owner) and not is_shared and owner not in self._departed

    def lease_to(self, lease: Spillable) -> None:
        self.lease = weakref.ref(lease)

    def evict(self) -> None:
        """End the lease and keep nothing of it."""
        self.lease = _nobody

    def retire(self, why: str) -> None:
        """Take no more graphs, and let those here be captured again elsewhere."""
        _pools[self.device].pop(self.id, None)
        self._give_way(why, list(self.graphs))

    def end_graphs(self, why: str) -> None:
        """For when their replays would overwrite what is now somebody's."""
        for graph in list(self.graphs):
            graph.end(why, only_lost_its_pool=True)

    def note_foreign_blocks(self) -> None:
        """After a capture: a library may have kept memory that no op accounts for. Only later graphs avoid it."""
        if self.cuda is not None and (blocks := set(live_blocks(self.cuda.handle))) - self._foreign:
            self._foreign = blocks
            self.end_graphs("a library kept memory in its pool")

    def _give_way(self, why: str, graphs: list[PooledGraph]) -> None:
        """One with collectives stays: all ranks must launch graphs of the same capture, and the cause may be local."""
        for graph in graphs:
            if not graph.groups:
                graph.end(why, only_lost_its_pool=True)


def _nobody() -> None:
    return None


_pools: defaultdict[torch.device, weakref.WeakValueDictionary[int, ReplayPool]] = defaultdict(
    weakref.WeakValueDictionary
)


def _rounded(nbytes: int) -> int:
    if nbytes <= 4 * _STEP_NBYTES:
        return max(_MIN_ARENA_NBYTES, 1 << (nbytes - 1).bit_length())
    return -(-nbytes // _STEP_NBYTES) * _STEP_NBYTES


def pool_for(device: torch.device, need: Need, owner: object | None, groups: frozenset[str]) -> ReplayPool:
    """The shared pool, or for an `owner` one to lease: its own, or else one that is not on lease."""
    pools = [pool for pool in _pools[device].values() if bool(pool.owners) == (owner is not None)]
    pools = [pool for pool in pools if pool.groups == groups and (pool.cuda is None or not pool.cuda.broken)]
    pools = [pool for pool in pools if owner is None or pool.is_open_to(owner)]
    if groups:  # those that are too small stay, for the graphs in them
        pools = [pool for pool in pools if pool.fits(need)]
    pool = min(pools, key=lambda pool: owner not in pool.owners, default=None)
    size = Need(_rounded(need.arena_nbytes), need.seed_nbytes)
    if pool is not None:
        if pool.fits(need):
            pool.owners |= set() if owner is None else {owner}
            return pool
        size = Need(*map(max, size, pool.size))
        pool.retire("its pool was replaced by a larger one")
    del pool, pools  # the old memory goes before the new comes
    pool = ReplayPool(device, size, owner, groups=groups)
    _pools[device][pool.id] = pool
    return pool


def held_nbytes(pools: set[ReplayPool]) -> int:
    """Their arenas, the host engine's room, and what CUDA's allocator has reserved for them."""
    handles = {pool.cuda.handle for pool in pools if pool.cuda is not None}
    everything = allocator_segments() if handles else []
    reserved = sum(segment["total_size"] for handle in handles for segment in in_pool(everything, handle))
    buffers = (buffer for pool in pools for buffer in (pool.arena, pool._scratch()) if buffer is not None)
    return int(reserved + sum(buffer.nbytes for buffer in buffers))


def shrink_pools() -> None:
    """After graphs were dropped on purpose: retire the pools that are now mostly unused."""
    for pools in list(_pools.values()):
        for pool in list(pools.values()):
            graphs = [graph for graph in list(pool.graphs) if graph.ended is None]
            needs = [] if any(graph.groups for graph in graphs) else [graph.need for graph in graphs]
            if needs and sum(pool.size) > 2 * sum(map(max, zip(*needs, strict=True))) + 2 * _STEP_NBYTES:
                pool.retire("its pool was replaced by a smaller one")
