"""A Chrome trace, for ui.perfetto.dev. Its clock counts ops, one a millisecond: a dump holds no times."""

import json
from collections.abc import Iterator
from typing import Any

from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.naming import storage_names
from graphtrack.liveness.records import Storage
from graphtrack.liveness.text import format_nbytes, format_site, printable
from graphtrack.report.timeline import Timeline, build_timeline
from graphtrack.report.words import graph_labels, printable_lines, quote_site

_OP_US = 1000


def to_perfetto(liveness: Liveness) -> bytes:
    timeline = build_timeline(liveness.recording)
    events, names = list(_op_events(liveness, timeline)), storage_names(liveness.recording)
    for pid, (device, storages) in enumerate(usage.by_device(liveness.storages).items(), 2):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": printable(device)}})
        events += _storage_events(liveness, storages, names, timeline, pid)
    about = {"clock": "one op a millisecond, in order; not time", **liveness.recording.about}
    return json.dumps({"traceEvents": events, "otherData": about}, separators=(",", ":")).encode()


def _op_events(liveness: Liveness, timeline: Timeline) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "ops (1 ms stands for one op)"}}
    # A track for each capture: captures on several threads interleave, and slices on one track must nest.
    tracks: dict[int | None, int] = {None: 1}
    yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": 1, "args": {"name": "outside any capture"}}
    for tid, (capture, label) in enumerate(graph_labels(liveness.recording.captures).items(), 2):
        tracks[capture] = tid
        yield {"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": label}}
    storage_of = {view.id: view.storage for view in liveness.recording.views}
    for op in liveness.recording.ops:
        touched = {"reads": [storage_of[v] for v in op.reads], "writes": [storage_of[v] for v in op.writes]}
        where = {"pid": 1, "tid": tracks[op.capture], "ts": timeline.positions[op.step] * _OP_US, "dur": _OP_US}
        details = {"step": op.step, "line": quote_site(op.site), **touched}
        yield {"ph": "X", "name": printable(op.name), "cat": "op", **where, "args": details}
    for hazard in liveness.hazards:
        where = {"pid": 1, "tid": tracks[hazard.capture], "ts": timeline.end * _OP_US}
        details = {"message": printable_lines(hazard.message), "storage": hazard.storage}
        yield {"ph": "i", "s": "t", "name": f"hazard: {hazard.kind}", "cat": "hazard", **where, "args": details}


def _storage_events(
    liveness: Liveness, storages: list[Storage], names: dict[int, list[str]], timeline: Timeline, pid: int
) -> Iterator[dict[str, Any]]:
    for storage in storages:
        start, end = timeline.span(storage)
        # Lifetimes do not nest, so they are async slices. Perfetto gives each name a track.
        shared = {"name": storage.origin, "cat": "storage", "id": str(storage.id), "pid": pid, "tid": pid}
        details = {
            "storage": storage.id,
            "names": list(map(printable, names.get(storage.id, ()))),
            "size": format_nbytes(storage.nbytes),
            "nbytes": storage.nbytes,
            "address": hex(storage.address),
            "pool": storage.pool,
            "born_at": quote_site(storage.born_at),
            "died_at": None if storage.died is None else format_site(storage.died_at),
            "held_by": [printable(reason.holder.path) for reason in liveness.why_alive(storage)],
        }
        yield {"ph": "b", **shared, "ts": start * _OP_US, "args": details}
        yield {"ph": "e", **shared, "ts": end * _OP_US}
    for step, nbytes in usage.live_curve(storages):
        yield {
            "ph": "C",
            "name": "alive",
            "pid": pid,
            "ts": timeline.positions[step] * _OP_US,
            "args": {"bytes": nbytes},
        }
