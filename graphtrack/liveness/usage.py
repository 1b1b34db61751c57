"""How many bytes are alive, and when.

Storages can share bytes: a blob lies over its owner, and so does a tensor made from a numpy array or by DLPack.
Each such byte is counted once.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from graphtrack.liveness.ranges import chains
from graphtrack.liveness.records import Pool, Recording, Storage


@dataclass(frozen=True, slots=True)
class Peak:
    """The most bytes alive at once, the first step with that many, and the storages alive there, largest first."""

    nbytes: int
    step: int
    storages: list[Storage]


@dataclass(frozen=True, slots=True)
class PoolUsage:
    """What a pool reserves, the most that its storages needed at once, and what they still take."""

    pool: Pool
    reserved_nbytes: int
    live_nbytes: int
    peak: Peak

    @property
    def needed_nbytes(self) -> int:
        return self.peak.nbytes


def alive_at(storage: Storage, step: int) -> bool:
    return storage.born <= step and (storage.died is None or step < storage.died)


def live_curve(storages: Iterable[Storage]) -> list[tuple[int, int]]:
    """Return `(step, bytes alive from that step on)` for each step with a birth or a death."""
    change: defaultdict[int, int] = defaultdict(int)
    for cluster in _clusters(storages):
        coverage = _Coverage()
        for step, is_birth, storage in events(cluster):
            count = 1 if is_birth else -1
            change[step] += count * storage.nbytes if len(cluster) == 1 else coverage.add(storage, count)
    steps = sorted(change)
    return list(zip(steps, accumulate(change[step] for step in steps), strict=True))


def peak(storages: list[Storage]) -> Peak:
    step, nbytes = max(live_curve(storages), key=lambda point: point[1], default=(0, 0))
    return Peak(nbytes, step, sorted((s for s in storages if alive_at(s, step)), key=lambda s: -s.nbytes))


def live_nbytes(storages: Iterable[Storage]) -> int:
    """Return the bytes that were still alive when the recording was taken."""
    return covered_nbytes(s for s in storages if s.died is None)


def covered_nbytes(storages: Iterable[Storage]) -> int:
    """Return the bytes that lie in any of the storages, whenever they lived."""
    return sum(max(s.address + s.nbytes for s in cluster) - cluster[0].address for cluster in _clusters(storages))


def by_device(storages: Iterable[Storage]) -> defaultdict[str, list[Storage]]:
    devices = defaultdict(list)
    for storage in storages:
        devices[storage.device].append(storage)
    return devices


def reserved_nbytes(pool: Pool) -> int:
    return sum(segment.nbytes for segment in pool.segments)


def pool_usage(recording: Recording) -> list[PoolUsage]:
    members = defaultdict(list)
    for storage in recording.storages:
        members[storage.pool].append(storage)
    return [
        PoolUsage(pool, reserved_nbytes(pool), live_nbytes(members[pool.id]), peak(members[pool.id]))
        for pool in recording.pools
    ]


def share_bytes(a: Storage, b: Storage) -> bool:
    """Tell whether two storages cover one byte at one step."""
    step = max(a.born, b.born)
    return (
        a.device == b.device
        and a.address > 0 < b.address
        and max(a.address, b.address) < min(a.address + a.nbytes, b.address + b.nbytes)
        and alive_at(a, step)
        and alive_at(b, step)
    )


def overlaps(storages: Iterable[Storage]) -> Iterator[tuple[Storage, Storage]]:
    """Yield each pair that `share_bytes`, the older storage first."""
    for cluster in _clusters(storages):
        if len(cluster) == 1:
            continue
        coverage = _Coverage()
        live: dict[int, Storage] = {}
        for _, is_birth, storage in events(cluster):
            gained = coverage.add(storage, 1 if is_birth else -1)
            if not is_birth:
                del live[storage.id]
                continue
            if gained < storage.nbytes:
                yield from ((older, storage) for older in live.values() if share_bytes(older, storage))
            live[storage.id] = storage


def takes_memory(storage: Storage) -> bool:
    return storage.nbytes > 0 and storage.device != "meta"


def events(storages: list[Storage]) -> list[tuple[int, bool, Storage]]:
    """Births and deaths in order. Within a step deaths come first, which makes room for the births."""
    found = [(s.died, False, s) for s in storages if s.died is not None and s.died > s.born]
    found += [(s.born, True, s) for s in storages if s.died is None or s.died > s.born]
    found.sort(key=lambda event: event[0])
    return found


def _clusters(storages: Iterable[Storage]) -> Iterator[list[Storage]]:
    """Group storages whose address ranges chain together. Most groups are small, which keeps the sweeps linear."""
    devices = defaultdict(list)
    for storage in filter(takes_memory, storages):
        if storage.address:
            devices[storage.device].append(storage)
        else:
            yield [storage]  # its address is unknown, so it is taken to share nothing
    for members in devices.values():
        yield from chains(members, lambda storage: (storage.address, storage.address + storage.nbytes))


class _Coverage:
    """How many storages cover each address: `counts[i]` of them from `edges[i]` up to the next edge."""

    def __init__(self) -> None:
        self.edges = [-1]
        self.counts = [0]

    def add(self, storage: Storage, count: int) -> int:
        """Add a storage (1) or take it away (-1), and return the change in covered bytes."""
        edges, counts = self.edges, self.counts
        first, last = self._split(storage.address), self._split(storage.address + storage.nbytes)
        change = 0
        for i in range(first, last):
            if counts[i] == 0 or counts[i] + count == 0:
                change += edges[i + 1] - edges[i]
            counts[i] += count
        for i in (last, first):
            if counts[i] == counts[i - 1]:
                del edges[i], counts[i]
        return change * count

    def _split(self, address: int) -> int:
        at = bisect_left(self.edges, address)
        if at == len(self.edges) or self.edges[at] != address:
            self.edges.insert(at, address)
            self.counts.insert(at, self.counts[at - 1])
        return at
