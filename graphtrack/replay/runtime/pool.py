"""The memory that graphs share: an arena for their inputs, and room for their intermediates.

Between calls nothing in a device's shared pool is anyone's, so its graphs replay in any order. A forward that will be
differentiated leaves its saved tensors behind, so it goes to a pool that it can lease. Graphs with collectives
keep to pools of their own, where nothing that one rank does alone can spoil them.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import torch

from graphtrack.compat.locks import new_lock
from graphtrack.observe.recorder import next_id
from graphtrack.replay.cached_graph import Graph, Need
from graphtrack.replay.runtime.arena import byte_buffer
from graphtrack.replay.runtime.cuda import CudaPool

_MIN_ARENA_NBYTES, _STEP_NBYTES = 256 << 10, 2 << 20


class Lease(Protocol):
    owner: object

    def spill(self) -> None:
        """Copy what the pool holds for this lease elsewhere."""


class Pool:
    """It lives as long as its graphs do."""

    def __init__(
        self, device: torch.device, size: Need, owner: object | None, cuda: CudaPool | None = None,
        groups: frozenset[str] = frozenset(),
    ) -> None:  # fmt: skip
        self.id = next_id()
        self.device = device
        self.size = size
        self.groups = groups
        self.owners = set() if owner is None else {owner}  # the wrappers that lease it; none for the shared pool
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.foreign: set[int] = set()  # the addresses of blocks that a library has kept
        self.lease: Callable[[], Lease | None] = _nobody
        self.cuda = cuda or (CudaPool(device, size.seed_nbytes) if device.type == "cuda" else None)
        self.arena = byte_buffer(size.arena_nbytes, device)
        self._scratch: Callable[[], torch.Tensor | None] = _nobody
        self._annex: Callable[[], Pool | None] = _nobody

    def fits(self, need: Need) -> bool:
        return all(has >= wants for has, wants in zip(self.size, need, strict=True))

    def annex(self, arena_nbytes: int) -> "Pool":
        """The same room for intermediates, for backwards. It has its own arena: their forwards' inputs are in this."""
        annex = self._annex()
        if annex is None or annex.size.arena_nbytes < arena_nbytes:
            self._annex = weakref.ref(annex := Pool(self.device, Need(_rounded(arena_nbytes)), None, self.cuda))
        return annex

    def scratch(self, nbytes: int) -> torch.Tensor:
        """Room for the host engine's intermediates. Graphs planned into a smaller one keep theirs."""
        scratch = self._scratch()
        if scratch is None or scratch.nbytes < nbytes:
            self._scratch = weakref.ref(scratch := byte_buffer(nbytes, torch.device("cpu")))
        return scratch

    def vacate(self) -> Lease | None:
        """Make the pool free to overwrite. Returns the lease that had to move out."""
        lease, self.lease = self.lease(), _nobody
        if lease is not None:
            lease.spill()
        return lease

    def evict(self) -> None:
        """End the lease and keep nothing of it."""
        self.lease = _nobody

    def retire(self, why: str) -> None:
        """Take no more graphs, and let those here be captured again elsewhere."""
        _pools[self.device].pop(self.id, None)
        for graph in list(self.graphs):
            graph.give_way(why)

    def end_graphs(self, why: str, but: Graph) -> None:
        """For when their replays would overwrite what is now somebody's."""
        for graph in set(self.graphs) - {but}:
            graph.end(why, only_lost_its_pool=True)


def _nobody() -> None:
    return None


_pools: defaultdict[torch.device, weakref.WeakValueDictionary[int, Pool]] = defaultdict(weakref.WeakValueDictionary)
# Held while a pool is written to. One for all devices: captures change settings of the whole process.
LOCK = new_lock()


def _rounded(nbytes: int) -> int:
    if nbytes <= 4 * _STEP_NBYTES:
        return max(_MIN_ARENA_NBYTES, 1 << (nbytes - 1).bit_length())
    return -(-nbytes // _STEP_NBYTES) * _STEP_NBYTES


def pool_for(device: torch.device, need: Need, owner: object | None, groups: frozenset[str]) -> Pool:
    """The shared pool, or for an `owner` one to lease: its own, or else one that is not on lease."""
    pools = [pool for pool in _pools[device].values() if bool(pool.owners) == (owner is not None)]
    pools = [pool for pool in pools if pool.groups == groups and (pool.cuda is None or not pool.cuda.broken)]
    pools = [pool for pool in pools if (lease := pool.lease()) is None or lease.owner is owner]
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
    pool = Pool(device, size, owner, groups=groups)
    _pools[device][pool.id] = pool
    return pool


def shrink_pools() -> None:
    """After graphs were dropped on purpose: retire the pools that are now mostly unused."""
    for pools in list(_pools.values()):
        for pool in list(pools.values()):
            graphs = [graph for graph in list(pool.graphs) if graph.ended is None]
            needs = [] if any(graph.groups for graph in graphs) else [graph.need for graph in graphs]
            if needs and sum(pool.size) > 2 * sum(map(max, zip(*needs, strict=True))) + 2 * _STEP_NBYTES:
                pool.retire("its pool was replaced by a smaller one")
