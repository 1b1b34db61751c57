"""`Liveness`: a recording, and the questions that can be put to it."""

from functools import cached_property

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import queries, usage
from graphtrack.liveness.dump import SIZE_LIMIT, read_dump, write_dump
from graphtrack.liveness.files import StrPath
from graphtrack.liveness.graph import Graph, build_graph, narrow
from graphtrack.liveness.plan import Plan, plan
from graphtrack.liveness.records import Hazard, Recording, Storage
from graphtrack.liveness.text import format_nbytes, plural


class Liveness:
    """Which storages a run had, when each lived, who used it and who still holds it.

    It holds plain records and no tensors. Get one from `.liveness()` of a wrapper or a tracker, or from `load`.
    """

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def __repr__(self) -> str:
        counts = f"{plural(len(self.storages), 'storage')}, {plural(len(self.recording.ops), 'op')}"
        return f"<Liveness: {counts}, {plural(len(self.hazards), 'hazard')}, peak {format_nbytes(self.peak_nbytes)}>"

    @cached_property
    def graph(self) -> Graph:
        """The whole run as a `networkx.MultiDiGraph`, built on first use. Nodes have a `kind` and a `record`."""
        return build_graph(self.recording)

    @property
    def storages(self) -> list[Storage]:
        """Every storage that was seen. One that is still alive has `died is None`."""
        return self.recording.storages

    @property
    def hazards(self) -> list[Hazard]:
        return self.recording.hazards

    @cached_property
    def peak_nbytes(self) -> int:
        """The most bytes alive at one step, over all devices. Bytes that storages share count once."""
        return self.peak().nbytes

    def peak(self, device: str | None = None) -> usage.Peak:
        """Return the peak of one device or of all, with its step and the storages alive there."""
        return usage.peak([s for s in self.storages if device is None or s.device == str(device)])

    def pools(self) -> list[usage.PoolUsage]:
        """Return each pool's reserved bytes beside the bytes that its storages needed."""
        return usage.pool_usage(self.recording)

    def pins(self) -> list[queries.Pin]:
        """Return the live storages whose held views reach 1% of them or less, largest first."""
        return [pin for pin in self._pins if pin.is_tiny]

    def slices(self) -> list[queries.Pin]:
        """Return the other live storages whose held views reach a quarter of them or less, as `logits[:, -1]` may."""
        return [pin for pin in self._pins if pin.is_notable and not pin.is_tiny]

    def pinned_by_empty_views(self) -> list[Storage]:
        """Return the live storages that only 0-sized views hold, largest first."""
        return [pin.storage for pin in self.pins() if pin.reachable_nbytes == 0]

    def why_alive(self, storage: Storage | int) -> list[queries.Reason]:
        """Return the chains (holder, view, storage) that keep a storage alive. Each prints as a sentence.

        The list is empty if the storage is dead, or if no Python path to it was found.
        Raises `GraphtrackError` if the storage is not one of `storages`, or the id of one.
        """
        found = self.storage(storage)
        return queries.why_alive(self._held, found.id) if f"storage:{found.id}" in self._held else []

    def uses(self, storage: Storage | int) -> queries.Uses:
        """Return the ops that read a storage and those that write it."""
        return queries.uses(self.graph, self.storage(storage).id)

    def storage(self, storage: Storage | int) -> Storage:
        """Return this recording's record of a storage, given its id or another recording's record of it."""
        key = storage.id if isinstance(storage, Storage) else storage
        if not isinstance(key, int):
            raise GraphtrackError(f"expected one of `.storages` or its id, not a {type(storage).__name__}")
        if key not in self._by_id:
            raise GraphtrackError(f"this recording has no storage {key}")
        return self._by_id[key]

    def plan(self, capture: int | str | None = None, *, device: str | None = None, alignment: int = 64) -> Plan:
        """Give each intermediate and output an offset in one arena, verified to overlap nothing that it lives beside.

        By default it plans all captures but the warm-ups (everything, if there are none), on the device where they
        allocate most. Raises `GraphtrackError` on a graph's name, a capture id or a device that the recording lacks.
        """
        return plan(self.recording, capture, None if device is None else str(device), alignment)

    def save(self, path: StrPath) -> None:
        """Write a dump, gzipped if `path` ends in `.gz`, creating missing folders.

        Raises `GraphtrackError` if it cannot be written, and then leaves no partial file.
        """
        write_dump(self.recording, path)

    @cached_property
    def _by_id(self) -> dict[int, Storage]:
        return {storage.id: storage for storage in self.storages}

    @cached_property
    def _pins(self) -> list[queries.Pin]:
        return queries.pins(self._held, queries.MANY)

    @cached_property
    def _held(self) -> Graph:
        """The part of the graph that says who holds what: live storages, without ops."""
        return build_graph(narrow(self.recording, {s.id for s in self.storages if s.died is None}, ops=False))


def load(path: StrPath, *, size_limit: int = SIZE_LIMIT) -> Liveness:
    """Read a dump, plain or gzipped. Loading runs no code and needs no torch.

    Raises `GraphtrackError`, with a one-line reason, on a file that is cut, foreign, newer than this graphtrack,
    inconsistent, or longer than `size_limit` bytes of JSON.
    """
    return Liveness(read_dump(path, size_limit))
