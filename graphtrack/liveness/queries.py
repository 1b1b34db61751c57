"""Questions about who holds and who uses a storage, answered by walking the liveness graph."""

import math
from dataclasses import dataclass

from graphtrack.liveness.graph import Graph, record, sources, targets
from graphtrack.liveness.records import Holder, Op, Storage, View
from graphtrack.liveness.text import format_nbytes, format_site, format_view, printable
from graphtrack.liveness.usage import takes_memory

# A storage is pinned if its held views reach no more than one part in this many of it.
TINY = 100
# A slice is worth a word if its storage is this many times its size, and more than a page larger.
MANY, _PAGE_NBYTES = 4, 4096


@dataclass(frozen=True, slots=True)
class Reason:
    """One chain that keeps a storage alive: `holder` holds `view`, which looks into `storage`."""

    holder: Holder
    view: View
    storage: Storage

    def __str__(self) -> str:
        made = f" made at {format_site(self.view.made_at)}" if self.view.made_at else ""
        return (
            f"`{printable(self.holder.path)}` holds a {format_view(self.view)} view{made}, "
            f"of storage {self.storage.id} ({format_nbytes(self.storage.nbytes)})"
        )


@dataclass(frozen=True, slots=True)
class Pin:
    """A live storage of which its holders can reach only `reachable_nbytes`: none, if all their views are 0-sized."""

    storage: Storage
    reachable_nbytes: int
    reasons: list[Reason]

    @property
    def is_tiny(self) -> bool:
        return self.reachable_nbytes * TINY <= self.storage.nbytes

    @property
    def is_notable(self) -> bool:
        return self.is_tiny or self.storage.nbytes - self.reachable_nbytes > _PAGE_NBYTES


@dataclass(frozen=True, slots=True)
class Uses:
    """The ops that read a storage and those that write it, in order."""

    readers: list[Op]
    writers: list[Op]


def view_nbytes(view: View) -> int:
    """Return the bytes of a view's elements, counting an expanded dimension once."""
    distinct = (size if stride else min(size, 1) for size, stride in zip(view.sizes, view.strides, strict=True))
    return math.prod(distinct) * view.itemsize


def why_alive(graph: Graph, storage_id: int) -> list[Reason]:
    """Return the chains that keep a storage alive, the widest view first. A dead storage has none.

    A base that lives only as a view's `_base` is no reason of its own. A blob keeps its owner alive, so the
    holders of a younger blob inside this storage count too: their `Reason.storage` is the blob.
    """
    node = f"storage:{storage_id}"
    storage = record(graph, node)
    if storage.died is not None:
        return []
    blobs = [other for other in sharers(graph, node) if _borrows(record(graph, other), storage)]
    reasons = [
        Reason(record(graph, holder), record(graph, view), record(graph, held))
        for held in (node, *blobs)
        for view in sources(graph, held, "looks_into")
        for holder in sources(graph, view, "holds")
    ]
    named = [reason for reason in reasons if not reason.holder.path.endswith("._base")]
    # Steps in angle brackets cannot be typed, so paths without them make the better answer.
    return sorted(named or reasons, key=lambda reason: (-view_nbytes(reason.view), reason.holder.path.count("<")))


def pins(graph: Graph, times: int = TINY) -> list[Pin]:
    """Return the live storages that are at least `times` the size of their held views, largest first."""
    found = []
    for node in graph:
        storage = record(graph, node)
        if isinstance(storage, Storage) and takes_memory(storage) and (reasons := why_alive(graph, storage.id)):
            # Two names for one window reach no more than one does.
            windows = {(r.storage.id, r.view.offset, r.view.sizes, r.view.strides, r.view.itemsize): r for r in reasons}
            reachable = sum(view_nbytes(reason.view) for reason in windows.values())
            if reachable * times <= storage.nbytes:
                found.append(Pin(storage, reachable, reasons))
    return sorted(found, key=lambda pin: -pin.storage.nbytes)


def uses(graph: Graph, storage_id: int) -> Uses:
    views = sources(graph, f"storage:{storage_id}", "looks_into")

    def in_order(ops: set[str]) -> list[Op]:
        return sorted((record(graph, op) for op in ops), key=lambda op: op.step)

    return Uses(
        in_order({op for view in views for op in targets(graph, view, "read_by")}),
        in_order({op for view in views for op in sources(graph, view, "writes")}),
    )


def sharers(graph: Graph, node: str) -> list[str]:
    """Return the storages that share bytes with this one while both live."""
    return sources(graph, node, "overlaps") + targets(graph, node, "overlaps")


def _borrows(blob: Storage, storage: Storage) -> bool:
    inside = storage.address <= blob.address and blob.address + blob.nbytes <= storage.address + storage.nbytes
    return inside and blob.died is None and blob.owner is not None and storage.owner is None
