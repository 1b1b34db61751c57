"""Checking someone else's graph before each replay."""

from collections import defaultdict
from collections.abc import Hashable

from graphtrack.checker.captures import CheckingObserver
from graphtrack.checker.dependencies import DependencyFinder
from graphtrack.checker.graph_names import GraphName
from graphtrack.checker.hazards import Violation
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
        for key in observer.new | uses.keys():
            tracked[key].note_user(self._capture, made=key in made)

        self._left: dict[SharedPool, Spans[Writer]] = {}
        self._reads: list[tuple[PoolRead, TrackedStorage]] = []
        self._trace(in_order, tracked, name)
        self._read_pools = list({i.pool for _, reader in self._reads if (i := reader.identity) and i.pool})
        self._passed: list[tuple[Hashable, ...]] | None = None  # the state of those pools when the reads last passed

        inputs, survivors = dataflow.keepalive(recording), dataflow.survivors(recording)
        finder = DependencyFinder(observer, pool, segments)
        needed = [each for key, used in uses.items() if key in inputs for each in finder.of(tracked[key], used)]
        last = (used[-1] for key, used in uses.items() if key in survivors)
        outputs = [Dependency(tracked[access.storage], access, access.end, remains=always) for access in last]
        self._preconditions = Preconditions(self._capture, observer.storage_table, needed, outputs)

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
        violations = self._preconditions.check()
        if self._reads and (state := [pool.writes.state() for pool in self._read_pools]) != self._passed:
            spoiled = [found for read in self._reads if (found := self._judge(*read))]
            self._passed = None if spoiled else state
            violations += spoiled
        return violations

    def _judge(self, read: PoolRead, reader: TrackedStorage) -> Violation | None:
        writer = reader.spoiler(read.start, read.end, self._capture, read.writer)
        return writer and Violation("overwritten", reader, read.access, reader.names, writer=writer)

    def note_replay(self) -> None:
        for pool, left in self._left.items():
            pool.writes.write(self._capture, left)
