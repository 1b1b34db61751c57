"""Checking someone else's graph before each replay."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from graphtrack.checker.accesses import Access
from graphtrack.checker.captures import CheckingObserver
from graphtrack.checker.dependencies import Reliances
from graphtrack.checker.hazards import Finding
from graphtrack.checker.preconditions import Footprint, Reliance, always
from graphtrack.checker.storage_table import Memory, SharedPool, Writer
from graphtrack.liveness.records import Capture
from graphtrack.liveness.spans import Spans


class PoolRead(NamedTuple):
    access: Access
    identity: Memory
    start: int
    end: int
    writer: Writer | None  # an earlier op of the same graph; None if the bytes come from before the replay


class CheckedGraph:
    """What a replay needs to be true, and what it does to the pools."""

    def __init__(self, observer: CheckingObserver, pool: SharedPool, segments: list[dict[str, Any]]) -> None:
        self.capture: Capture = observer.capture
        self._layers: dict[SharedPool, Spans[Writer]] = {}
        self._reads: list[PoolRead] = []
        self._read_pools: list[SharedPool] = []
        self._passed: list[tuple[Hashable, ...]] | None = None
        by_memory: dict[Memory, list[Access]] = {}
        for access in observer.accesses:
            by_memory.setdefault(access.memory, []).append(access)
        self._place(observer, pool, [*observer.strangers, *by_memory])
        self._trace(observer.accesses)
        self._footprint = self._survey(observer, pool, segments, by_memory)

    def _place(self, observer: CheckingObserver, pool: SharedPool, memories: list[Memory]) -> None:
        pool.checked = True
        for memory in memories:
            observer.memories.place(memory)
            if memory.pool is pool and memory in observer.strangers and memory.serial not in observer.atlas.slots:
                memory.maker = self.capture.id
            memory.note_user(self.capture.id)

    def _trace(self, in_order: list[Access]) -> None:
        """Play the graph's ops over the pools: what it leaves in them, and which reads it does not supply itself."""
        reads: dict[tuple[Memory, int, int, Writer | None], PoolRead] = {}
        fresh: dict[SharedPool, Spans[Writer]] = {}
        for access in in_order:
            pool, identity = access.memory.pool, access.memory.identity
            if pool is None:
                continue
            layer = self._layers.setdefault(pool, Spans())
            if access.writes:
                layer.paint(access.start, access.end, access.writer(self.capture.name))
                access.note_filled(self.capture.id)
            elif access.reads and identity is not None:
                for start, end, writer in layer.split(access.start, access.end):
                    if writer is None or writer.storage not in (None, identity.serial):
                        reads.setdefault((identity, start, end, writer), PoolRead(access, identity, start, end, writer))
            if access.memory.maker == self.capture.id:
                fresh.setdefault(pool, Spans()).paint(access.start, access.end, Writer(None))
        # Engines run on from a capture with its outputs, which hold nothing yet. That is no overwriting.
        for pool, layer in fresh.items():
            pool.ledger.write(object(), layer)
        self._reads = list(reads.values())
        self._read_pools = list({read.identity.pool for read in self._reads if read.identity.pool is not None})

    def _survey(
        self,
        observer: CheckingObserver,
        pool: SharedPool,
        segments: list[dict[str, Any]],
        by_memory: dict[Memory, list[Access]],
    ) -> Footprint:
        observer.mentions.finish()
        observer.atlas.add_scopes(observer.mentions.scopes)
        reliances = Reliances(observer.memories, pool, segments, observer.atlas, observer.mentions)
        inputs: list[Reliance] = []
        outputs: list[Reliance] = []
        for memory, used in by_memory.items():
            record = observer.recorder.find(memory.serial)
            # Pinned memory has private pools too, as has the driver's allocator, but no snapshot shows them.
            unseen_pool = not (memory.on_device and segments) and record is not None and record.origin == "intermediate"
            if memory.maker != self.capture.id and not unseen_pool:
                inputs += reliances.of(used)
            elif memory.storage() is not None:
                outputs.append(Reliance(used[-1], used[-1].end, remains=always))
        return Footprint(self.capture.id, observer.memories, inputs, outputs)

    def check(self) -> list[Finding]:
        findings = self._footprint.check()
        if self._reads and (state := [pool.ledger.state() for pool in self._read_pools]) != self._passed:
            spoiled = list(filter(None, map(self._judge, self._reads)))
            self._passed = None if spoiled else state
            findings += spoiled
        return findings

    def _judge(self, read: PoolRead) -> Finding | None:
        access, identity, start, end, writer = read
        if writer is None:
            writer = identity.spoiler(start, end, self.capture.id)
        elif not identity.is_spoiled_by(writer, start, end, self.capture.id):
            return None
        return writer and Finding("overwritten", access, access.memory.names, writer=writer)

    def note_replay(self) -> None:
        for pool, layer in self._layers.items():
            pool.ledger.write(self.capture.id, layer)
