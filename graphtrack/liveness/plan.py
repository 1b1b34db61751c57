"""A memory plan for a recording's intermediates."""

from collections import Counter
from dataclasses import dataclass

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import dataflow, planner
from graphtrack.liveness.births import birth_captures
from graphtrack.liveness.naming import graph_names
from graphtrack.liveness.records import Recording, Storage
from graphtrack.liveness.usage import takes_memory


@dataclass(frozen=True, slots=True)
class Plan:
    """An offset in one arena of `nbytes` for each storage id. No arena can be smaller than `lower_bound`."""

    offsets: dict[int, int]
    nbytes: int
    lower_bound: int


def plan(recording: Recording, capture: int | str | None, device: str | None, alignment: int) -> Plan:
    storages = _chosen(recording, _id_of(recording, capture) if isinstance(capture, str) else capture, device)
    lifetimes = dataflow.lifetimes(storages)
    offsets, nbytes = planner.assign_offsets(lifetimes, alignment)
    planner.verify(lifetimes, offsets, nbytes)
    by_id = {storage.id: offset for storage, offset in zip(storages, offsets, strict=True)}
    return Plan(by_id, nbytes, planner.lower_bound(lifetimes, alignment))


def _id_of(recording: Recording, name: str) -> int:
    graphs = graph_names([capture for capture in recording.captures if not capture.warmup])
    if (key := next((key for key, known in graphs.items() if known == name), None)) is None:
        raise GraphtrackError(f"this recording has no graph {name!r}; it has {list(graphs.values())}")
    return key


def _chosen(recording: Recording, capture: int | None, device: str | None) -> list[Storage]:
    if capture is not None and capture not in (known := [c.id for c in recording.captures]):
        raise GraphtrackError(f"this recording has no capture {capture!r}; it has {known}")
    if device is not None and device not in (devices := sorted({s.device for s in recording.storages})):
        raise GraphtrackError(f"this recording has no storage on {device!r}; it has {devices}")
    made = birth_captures(recording)
    wanted = {capture} if capture is not None else {c.id for c in recording.captures if not c.warmup}
    storages = [s for s in recording.storages if s.id in made and (not wanted or made[s.id] in wanted)]
    if device is None:
        totals: Counter[str] = Counter()
        for storage in storages:
            totals[storage.device] += storage.nbytes if takes_memory(storage) else 0
        device = max(totals, key=totals.__getitem__, default=None)
    return [storage for storage in storages if storage.device == device]
