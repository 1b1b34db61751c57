"""Tensors of addresses, and the storages that they lead to."""

import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphtrack.checker.dependencies import DependencyFinder
from graphtrack.checker.hazards import Violation, quoted
from graphtrack.checker.preconditions import Dependency, Preconditions
from graphtrack.checker.routes import Router
from graphtrack.checker.storage_table import EagerUse, SharedPool, TrackedStorage
from graphtrack.checker.used_names import UsedNames
from graphtrack.checker.used_storages import LOWEST_ADDRESS, AddressIndex, UsedStorages
from graphtrack.checker.weak_paths import WeakPaths
from graphtrack.compat import graph_nodes
from graphtrack.compat.launches import kernel_source
from graphtrack.compat.storage import Unobserved
from graphtrack.liveness.accesses import Access
from graphtrack.liveness.records import Op
from graphtrack.memory import deferred
from graphtrack.memory.segments import native_segments
from graphtrack.observe.oplog import dtype_name
from graphtrack.observe.recorder import serial

DTYPES = frozenset({torch.int64, torch.uint64})
_DTYPE_NAMES = frozenset(map(dtype_name, DTYPES))
_MOST_NBYTES = 1 << 20
_MOST_DOWNLOADS = 16  # of one table for one graph: each waits for the device
_POINTER_TYPE = re.compile(r"pointer_type|\bpi32_t\b")
_TYPE_OF_A_NAME = re.compile(r"(\.to\(|\bcast\(.*,)\s*\w+\.(dtype|type)\s*[,)]")  # the name may be a pointer's


def _sources(kernel: Any, found: set[str]) -> set[str]:
    if (source := kernel_source(kernel)) is not None and source[0] not in found:
        found.add(source[0])
        for name in set(re.findall(r"(\w+)\(", source[0])):
            _sources(source[1].get(name), found)
    return found


def pointer_casts(kernel: Any) -> tuple[bool, bool]:
    """Whether a Triton kernel or its callees may make a pointer of an integer, and whether they surely do."""
    text = "".join(_sources(kernel, set()))
    return bool(_POINTER_TYPE.search(text) or _TYPE_OF_A_NAME.search(text)), bool(_POINTER_TYPE.search(text))


def _addresses(data: bytes) -> set[int]:
    words = np.frombuffer(data, np.int64, len(data) // 8)
    return set(words[words >= LOWEST_ADDRESS].tolist())


@dataclass(slots=True, eq=False)
class TableUse:
    """Integers from outside the graph that reach a kernel which can load through them."""

    access: Access
    addresses: set[int] | None  # of a host tensor, which may be gone by the end of the capture
    kernel: Op | None = None  # the first
    is_expected: bool = False  # it is a table even if it has no addresses yet


class TableSearch:
    """Follows 64-bit integers through a capture's ops, from the tensors that hold them to the kernels."""

    def __init__(self, used: UsedStorages) -> None:
        self._used = used
        self._uses: dict[tuple[int, int, int], TableUse] = {}
        self._computed: dict[int, dict[TableUse, None]] = {}  # what the storages that the graph writes are made from

    def found(self) -> list[TableUse]:
        return [use for use in self._uses.values() if use.kernel is not None]

    def note(
        self, op: Op, reads: list[Access], writes: list[Access], *, follows_addresses: bool, expects: bool = False
    ) -> None:
        sources = {use: None for access in reads if access.dtype in _DTYPE_NAMES for use in self._sources(access)}
        for use in sources if follows_addresses else ():
            use.kernel = use.kernel or op
            use.is_expected |= expects or use.access.dtype == "uint64"
        for access in writes:
            if access.dtype in _DTYPE_NAMES:
                self._computed.setdefault(access.storage, {}).update(sources)

    def _sources(self, access: Access) -> list[TableUse]:
        if access.storage in self._computed:
            return list(self._computed[access.storage])
        tracked, nbytes = self._used.tracked.get(access.storage), access.end - access.start
        if tracked is None or nbytes > _MOST_NBYTES:
            return []
        if (key := (access.storage, access.start, access.end)) not in self._uses:
            on_host = tracked.record.device == "cpu"
            addresses = _addresses(graph_nodes.bytes_at(access.start, nbytes)) if on_host else None
            self._uses[key] = TableUse(access, addresses)
        return [self._uses[key]]


class PointerTable:
    """One graph's view of a table. It is read again only after an eager write, and before a hazard is reported."""

    def __init__(self, use: TableUse, used: UsedStorages, pool: SharedPool, capture: int) -> None:
        self._use, self._storage = use, used.tracked[use.access.storage]
        self._table, self._pool, self._capture = used.table, pool, capture
        self._targets: dict[int, list[Dependency]] = {}  # by address
        self._preconditions: Preconditions | None = None
        self._downloads_left, self._is_dirty = _MOST_DOWNLOADS, False
        self._addresses: set[int] = set()

    def start(self, used: UsedStorages, finder: DependencyFinder) -> bool:
        """Read it for the first time. Returns whether it is worth watching."""
        use = self._use
        if use.addresses is None and self._storage.maker == self._capture:
            return False
        self._addresses = (self._download() if use.addresses is None else use.addresses) or set()
        if self._addresses:
            used.index.add(used.paths.storages())
        for access in self._aim(self._addresses, used.index, used.paths, finder, used):
            used.show(use.kernel or Op(0, ""), access)
        if is_table := bool(self._targets) or use.is_expected:
            self._storage.add_follower(self)
        return is_table

    def note_eager(self, use: EagerUse, start: int, end: int) -> None:
        access = self._use.access
        if use != "reads" and start < access.end and access.start < end:
            self._is_dirty = True
            if start <= access.start and access.end <= end:  # else more may follow, so it waits for the replay
                self._reload()

    def check(self) -> list[Violation]:
        if self._is_dirty:
            self._reload()
        if self._preconditions is None or not (found := self._preconditions.check()):
            return []
        # Another graph, or a copy that no op shows, may have put it right.
        return self.check() if self._downloads_left and self._reload() else found

    def _reload(self) -> bool:
        """Returns whether the targets have changed."""
        was_dirty, self._is_dirty = self._is_dirty, False
        if not self._downloads_left:  # the program keeps it up to date all the time
            self._preconditions = None
        elif (addresses := self._download()) is not None and (was_dirty or addresses != self._addresses):
            paths, self._addresses = WeakPaths(sys._getframe()), addresses
            index = AddressIndex([*paths.storages(), *self._table.live])
            router = Router(UsedNames(sys._getframe()))
            finder = DependencyFinder(self._table, paths, router, self._pool, native_segments())
            self._aim(addresses, index, paths, finder, None)
            self._is_dirty = not self._downloads_left  # so that the next check lets it go
            return True
        return False

    def _download(self) -> set[int] | None:
        access, storage = self._use.access, self._storage.reference()
        if storage is None or storage.data_ptr() != access.base or access.base + storage.nbytes() < access.end:
            return None  # that is a hazard of its own
        self._downloads_left -= 1
        with Unobserved(), deferred.beside_captures():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return _addresses(whole[access.start - access.base : access.end - access.base].cpu().numpy().tobytes())

    def _aim(
        self,
        addresses: set[int],
        index: AddressIndex,
        paths: WeakPaths,
        finder: DependencyFinder,
        used: UsedStorages | None,
    ) -> list[Access]:
        """An address with no storage keeps the target that it had, which is then a freed one."""
        targets, accesses, kernel = {}, [], self._use.kernel or Op(0, "")
        names = self._storage.names or finder.names_of(self._use.access.storage)
        note = f"the kernel gets its address from the table {quoted(names[:1])}".rstrip()
        for address in sorted(addresses):
            if (storage := index.at(address)) is None:
                targets.update({address: self._targets[address]} if address in self._targets else {})
                continue
            tracked: TrackedStorage = used.add(storage) if used else self._table.add(storage)
            if tracked.maker == self._capture:
                continue
            base, ends = (
                storage.data_ptr(),
                [end for end in paths.ends.get(serial(storage), ()) if end.start == address],
            )
            end = ends[0].end if ends else address + 1
            dtype, sizes = ends[0].layout if ends else (torch.uint8, (1,))
            access = Access(serial(storage), base, address, end, kernel.name, kernel.site, dtype_name(dtype), (*sizes,))
            tracked.note_user(self._capture, made=False)
            targets[address] = finder.of(tracked, [access])
            targets[address][0].note = targets[address][0].note or note
            accesses.append(access)
        self._targets = targets
        # With no capture of its own, a slot may be rebound to any other target.
        self._preconditions = Preconditions(None, self._table, [each for some in targets.values() for each in some], [])
        return accesses
