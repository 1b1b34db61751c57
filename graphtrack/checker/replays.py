"""Checking someone else's graph before each replay."""

from collections import defaultdict
from collections.abc import Hashable

from graphtrack.checker.captures import CheckingObserver
from graphtrack.checker.dependencies import DependencyFinder
from graphtrack.checker.graph_gradients import GraphGradients, gradients_read
from graphtrack.checker.graph_names import GraphName
from graphtrack.checker.hazards import Violation
from graphtrack.checker.pointer_tables import PointerTable
from graphtrack.checker.preconditions import Dependency, Preconditions, always
from graphtrack.checker.storage_table import SharedPool, TrackedStorage
from graphtrack.liveness import accesses, dataflow
from graphtrack.liveness.accesses import Access, PoolRead, Writer
from graphtrack.liveness.spans import Spans
from graphtrack.memory.segments import Segments


class CheckedGraph:
    """What a replay needs to be true, and what it does to the pools. The queries of `liveness` decide both."""

    def __init__(self, observer: CheckingObserver, pool: SharedPool, segments: Segments, name: GraphName) -> None:
        self._capture, tracked = observer.capture.id, observer.storages
        recording = observer.finish(pool if segments else None)
        in_order, uses = list(accesses.in_order(recording, observer.graph)), defaultdict[int, list[Access]](list)
        for access in in_order:
            uses[access.storage].append(access)
        made = {storage.id for storage in recording.storages if dataflow.is_born(storage)}
        for key in observer.used.new | uses.keys():
            tracked[key].note_user(self._capture, made=key in made)

        self._left: dict[SharedPool, Spans[Writer]] = {}
        self._reads: list[tuple[PoolRead, TrackedStorage]] = []
        self._trace(in_order, tracked, name)
        self._read_pools = list({i.pool for _, reader in self._reads if (i := reader.identity) and i.pool})
        self._passed: list[tuple[Hashable, ...]] | None = None  # the state of those pools when the reads last passed

        inputs, survivors = dataflow.keepalive(recording), dataflow.survivors(recording)
        finder = DependencyFinder(observer.storage_table, observer.paths, observer.router, pool, segments)
        finder.casts = observer.casts
        needed = [each for key, used in uses.items() if key in inputs for each in finder.of(tracked[key], used)]
        last = (used[-1] for key, used in uses.items() if key in survivors)
        outputs = [Dependency(tracked[access.storage], access, access.end, remains=always) for access in last]
        self.preconditions = Preconditions(self._capture, observer.storage_table, needed, outputs)

        self._awaited: list[tuple[Access, TrackedStorage]] = []  # reads of what another graph has yet to fill
        self._fills: list[TrackedStorage] = []  # until the first replay
        self._follow_fills(in_order, tracked, name)
        tables = (PointerTable(use, observer.used, pool, self._capture) for use in observer.tables.found())
        self._tables = [table for table in tables if table.start(observer.used, finder)]
        self._gradients_read = gradients_read(tracked, uses) or None
        gradients = GraphGradients(observer.capture, tracked, uses) if observer.ran_backward else None
        self.gradients = gradients if gradients is not None and gradients.by_leaf else None

    def _follow_fills(self, in_order: list[Access], tracked: dict[int, TrackedStorage], name: GraphName) -> None:
        first: dict[TrackedStorage, Access] = {}
        for access in in_order:
            if (storage := tracked[access.storage].identity) is None or storage.record.device == "cpu":
                continue
            if access.writes and storage.maker == self._capture and storage.filler is None:
                storage.filler, storage.is_filled = Writer(access.storage, access.op, access.site, name), False
            if not storage.is_filled and (access.writes or not access.reads):
                self._fills.append(storage)
            first.setdefault(storage, access)
        self._awaited = [
            (access, storage)
            for storage, access in first.items()
            if access.reads and not storage.is_filled and storage.maker != self._capture
        ]

    def _trace(self, in_order: list[Access], tracked: dict[int, TrackedStorage], name: GraphName) -> None:
        owners = {key: storage.identity_id for key, storage in tracked.items()}
        for pool in filter(None, dict.fromkeys(tracked[access.storage].pool for access in in_order)):
            inside = [access for access in in_order if tracked[access.storage].pool is pool]
            self._left[pool], reads = accesses.pool_effects(inside, owners, name)
            self._reads += [(read, tracked[read.access.storage]) for read in reads]
            # Engines run on from a capture with its outputs, which hold nothing yet. That is no overwriting.
            unfilled = Spans[Writer]()
            for access in inside:
                tracked[access.storage].note_access(access, self._capture)
                if tracked[access.storage].maker == self._capture:
                    unfilled.paint(access.start, access.end, Writer(None))
            pool.writes.write(object(), unfilled)

    def check(self) -> list[Violation]:
        violations = self.preconditions.check()
        for table in self._tables:
            violations += table.check()
        if self.gradients is not None:
            violations += self.gradients.check_replay()
        if self._gradients_read is not None:
            violations += [found for gradients in self._gradients_read for found in gradients.check_reader()]
        if self._reads and (state := [pool.writes.state() for pool in self._read_pools]) != self._passed:
            spoiled = [found for read in self._reads if (found := self._judge(*read))]
            self._passed = None if spoiled else state
            violations += spoiled
        if self._awaited:
            self._awaited = [(access, storage) for access, storage in self._awaited if not storage.is_filled]
            for access, storage in self._awaited:
                names, filler = storage.names, storage.filler
                violations.append(Violation("not_captured", storage, access, names, writer=filler, cause="unfilled"))
        return violations

    def _judge(self, read: PoolRead, reader: TrackedStorage) -> Violation | None:
        writer = reader.spoiler(read.start, read.end, self._capture, read.writer)
        return writer and Violation("overwritten", reader, read.access, reader.names, writer=writer)

    def note_replay(self) -> None:
        while self._fills:
            self._fills.pop().is_filled = True
        if self._gradients_read is not None:
            for gradients, zeroes in self._gradients_read.items():
                gradients.note_reader(zeroes)
        for pool, left in self._left.items():
            pool.writes.write(self._capture, left)
