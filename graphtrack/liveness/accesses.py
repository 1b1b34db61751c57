"""The byte ranges that a graph's ops read and write, and what that does to a pool which several storages share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from graphtrack.liveness.records import Recording, Site
from graphtrack.liveness.spans import Spans


class Access(Struct, frozen=True, gc=False):
    """One op's use of one range of addresses. A view with gaps counts from its first byte to its last."""

    storage: int
    base: int  # the storage's address at the time
    start: int
    end: int
    op: str
    site: Site | None
    dtype: str
    sizes: tuple[int, ...]
    reads: bool = False  # for certain
    writes: bool = False


class GraphOp(NamedTuple):
    """What a graph holds of an op, beyond the op's record."""

    addresses: Mapping[int, int]  # of the storages that the device reaches, as they were then
    custom: bool = False  # its schema does not tell an output buffer from a tensor that it updates
    pointers: tuple[Access, ...] = ()  # through bare addresses


class Writer(NamedTuple):
    storage: int | None  # that it wrote through; None for bytes that could be anyone's
    op: str = ""
    site: Site | None = None
    graph: object = None  # its name, for `str`; None for an eager op


class PoolRead(NamedTuple):
    access: Access
    start: int
    end: int
    writer: Writer | None  # an earlier op of the same graph; None if the bytes come from before the replay


def with_origins(recording: Recording, allocated: Mapping[int, bool]) -> Recording:
    """A copy that takes the allocator's word on which storages the call made. An extension allocates with no op."""
    origins = {key: "intermediate" if made else "external" for key, made in allocated.items()}
    return replace(recording, storages=[replace(s, origin=origins.get(s.id, s.origin)) for s in recording.storages])


def in_order(recording: Recording, graph: Mapping[int, GraphOp]) -> Iterator[Access]:
    """What a replay does. `graph` has the ops that were captured, by step."""
    views, born = {view.id: view for view in recording.views}, {s.id: s.born for s in recording.storages}
    for op in (op for op in recording.ops if op.step in graph):
        addresses, custom, pointers = graph[op.step]
        certain = set(op.reads).difference(op.writes if custom else ())
        reads = [key for key in op.reads if key in certain]
        # A result that an op inside this one allocated is on record as an alias, and is this one's work too.
        given = {storage for key in op.reads + op.writes if born[storage := views[key].storage] != op.step}
        writes = [*op.writes, *(key for key in op.aliases if views[key].storage not in given)]
        for at, view in enumerate(map(views.__getitem__, reads + writes)):
            if (base := addresses.get(view.storage)) is not None and 0 not in view.sizes:
                length = 1 + sum((size - 1) * stride for size, stride in zip(view.sizes, view.strides, strict=True))
                span = base + view.offset * view.itemsize, base + (view.offset + length) * view.itemsize
                use = view.id in certain, at >= len(reads)
                yield Access(view.storage, base, *span, op.name, op.site, view.dtype, view.sizes, *use)
        yield from pointers


def pool_effects(
    accesses: Iterable[Access], owners: Mapping[int, int | None], graph: object
) -> tuple[Spans[Writer], list[PoolRead]]:
    """The last writers that the accesses leave behind, and their reads of bytes that they do not supply themselves.

    `owners` says whose bytes each storage stands for: its own, those that it is an alias of, or None if unknown.
    """
    left, reads = Spans[Writer](), dict[object, PoolRead]()
    for access in accesses:
        owner = owners[access.storage]
        if access.writes:
            left.paint(access.start, access.end, Writer(owner, access.op, access.site, graph))
        elif access.reads and owner is not None:
            for start, end, writer in left.split(access.start, access.end):
                if writer is None or writer.storage not in (None, owner):
                    reads.setdefault((owner, start, end, writer), PoolRead(access, start, end, writer))
        elif not access.reads:  # a kernel that got the bare address may have filled it
            for start, end, writer in list(left.split(access.start, access.end)):
                if writer is None:
                    left.paint(start, end, Writer(None))
    return left, list(reads.values())


class StoredBytes(Struct, frozen=True):
    """The bytes that were stored through a storage. Any others hold what an unseen kernel left, or nothing of value."""

    storage: int
    by_maker: Spans[bool] = field(default_factory=Spans)  # the graph that allocated it
    by_others: Spans[bool] = field(default_factory=Spans)

    def add(self, access: Access, *, by_maker: bool) -> None:
        """An update in place does not count: what it started from may be the work of an unseen kernel."""
        if access.writes and not access.reads:
            (self.by_maker if by_maker else self.by_others).paint(access.start, access.end, True)

    def spoiler(self, last_writers: Iterable[tuple[int, int, Writer]], *, for_maker: bool) -> Writer | None:
        """The first that destroyed what a reader expects. The maker expects nothing of its own earlier replays."""
        for start, end, writer in last_writers:
            expected = self.by_others.touches(start, end) or (not for_maker and self.by_maker.touches(start, end))
            if expected and writer.storage not in (None, self.storage):
                return writer
        return None
