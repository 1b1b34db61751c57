"""Record, analyse, plan, generate: from a call to a cached graph."""

import operator
from collections.abc import Callable

import torch

from graphtrack.compat import distributed
from graphtrack.memory import deferred
from graphtrack.memory.collector import uncollected
from graphtrack.observe.source import Lookup
from graphtrack.replay.cached_graph import CachedGraph, never
from graphtrack.replay.guards import exact
from graphtrack.replay.guards.conditions import Guard, guarded
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.plan.derive import derive
from graphtrack.replay.plan.generate import generate
from graphtrack.replay.record.capture import record
from graphtrack.replay.record.trace import Job, Trace, holds_a_buffer, survivors
from graphtrack.replay.runtime.locking import CAPTURE_LOCK, device_lock, holding
from graphtrack.replay.state.lookups import Lookups
from graphtrack.replay.state.snapshot import Snapshot
from graphtrack.replay.state.walk import MAX_SLOTS

# If tensors of a capture got out of sight: what to do once its graph has run, for the only time.
Rescue = Callable[[], Obstacle] | None


def capture_graph(job: Job) -> tuple[CachedGraph, Rescue]:
    """Raises `Obstacle`, with the program's state as it was."""
    try:
        return _capture_graph(job)
    except (Obstacle, torch.OutOfMemoryError) as error:
        if (isinstance(error, Obstacle) and not error.out_of_memory) or not distributed.uses_nccl():
            raise
    with deferred.beside_captures():
        torch.cuda.empty_cache()  # it was put off for NCCL's sake, and torch does not empty it inside a capture
    return _capture_graph(job)


def _capture_graph(job: Job) -> tuple[CachedGraph, Rescue]:
    with holding(device_lock(job.warmup.device)), holding(CAPTURE_LOCK):
        trace = record(job)
        with uncollected():
            plan = derive(trace)
            swap = never if plan.swap is None else guarded("swap", plan.swap[:1], plan.swap[1])
            graph = CachedGraph(generate(plan), plan.watched, plan=plan, swap=swap, recorder=trace.recorder)
            rescue = None if trace.autograd else _audit(trace)
        trace.recorder.mark_outputs(out.storage for out in plan.copies_out)
        trace.pool.graphs.add(graph)
        return graph, rescue


def _audit(trace: Trace) -> Rescue:
    """Between calls nothing in the pool may be anyone's."""
    pool, records, is_held = trace.pool, survivors(trace.recorder), holds_a_buffer(trace.recorder)
    if not records and not is_held:
        pool.note_foreign_blocks()
        return None
    storages = [trace.recorder.watches[record.id]() for record in records]

    def rescue() -> Obstacle:
        for storage in storages:
            if storage is not None and storage.device.type == "cuda" and storage.resizable():
                storage.resize_(storage.nbytes())  # moves it out of the pool
        if is_held:
            pool.end_graphs(why := "its input arena was kept by another function")
            pool.retire(why)
        cause = "it keeps a tensor where graphtrack cannot store the next one"
        remedy = "Return the tensor, or store it in an attribute, a dict or a list."
        return Obstacle(cause, remedy, site=records[0].born_at if records else None, retry=True)

    return rescue


def refusal(snapshot: Snapshot, obstacle: Obstacle) -> CachedGraph:
    """An entry that picks out the calls which would meet the same obstacle."""
    if (slot := snapshot.oversized) is not None:  # the others' guards would cost more than the call
        length = Lookup(len, (Lookups(snapshot)[slot],))
        guards = [Guard("holds", (operator.ge, length, min(len(slot.value), MAX_SLOTS)))]
        return CachedGraph(guarded("refuse", guards, None), obstacle=obstacle)
    with uncollected():
        run = guarded("refuse", exact.slot_guards(snapshot, Lookups(snapshot), exact.SlotUses(), set()), None)
    return CachedGraph(run, exact.known_objects(snapshot), obstacle=obstacle)
