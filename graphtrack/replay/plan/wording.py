"""A plan in words, for `explain()` and for dumps."""

from typing import assert_never

from graphtrack.liveness.text import format_nbytes, plural, printable
from graphtrack.memory import TensorMeta
from graphtrack.observe.oplog import dtype_name
from graphtrack.observe.source import Expr
from graphtrack.replay.plan.replay_plan import HostOps, Input, LaunchGraph, QueueUploads, ReplayPlan, Step

_MOST = 4  # entries of a list that are spelled out
_WIDTH = 100  # of those, in characters


def op_count(plan: ReplayPlan) -> int:
    steps = (step for step in plan.steps if not isinstance(step, QueueUploads))
    return sum(len(step.ops) if isinstance(step, HostOps) else step.op_count for step in steps)


def staged_nbytes(plan: ReplayPlan) -> int:
    return sum(given.meta.nbytes for given in plan.inputs if given.copy_in is not None or given.copy_back is not None)


def inputs(*plans: ReplayPlan) -> str:
    """Of plans that take the same tensors. A size in which they differ is a `*`."""
    tensors = [_tensor([given.meta for given in same]) for same in zip(*(p.inputs[:_MOST] for p in plans), strict=True)]
    return printable(f"({', '.join(tensors + ['...'] * bool(plans[0].inputs[_MOST:]))})")


def headline(plan: ReplayPlan, replays: int) -> str:
    in_place = sum(not given.meta.is_memory_planned for given in plan.inputs)
    return (
        f"{inputs(plan)}: {plural(op_count(plan), 'op')}, {plural(replays, 'replay')}, "
        f"{format_nbytes(staged_nbytes(plan))} copied in, {plural(in_place, 'argument')} used in place"
    )


def describe(plan: ReplayPlan) -> tuple[str, ...]:
    """A line for each part of the plan that is not empty."""
    regions = [region for guard in plan.guards if guard.kind == "state" for region in guard.args]
    on_state = f"{sum(len(region.guards) for region in regions):,} on its state"
    sources = [source for step in plan.steps if isinstance(step, QueueUploads) for _, source in step.uploads]
    uploaded = {id(source.args[0] if type(source) is Expr else source) for source in sources}  # a view, or all of it
    parts = {
        "guards": [f"{len(plan.guards) - bool(regions):,} on each call", *[on_state] * bool(regions)],
        "inputs": [f"{given.meta.path} {_fate(given, id(given.value) in uploaded)}" for given in plan.inputs],
        "steps": [*map(_step, plan.steps)],
        "outputs": [
            f"{o.meta.path} {'copied out' if o.meta.is_memory_planned else 'as an alias'}" for o in plan.outputs
        ],
        "stores": [store.path for store in plan.stores],
        "keepalive": [plural(len(plan.keepalive), "storage")] * bool(plan.keepalive),
    }
    return tuple(printable(f"{part}: {_listed(entries)}") for part, entries in parts.items() if entries)


def _listed(entries: list[str]) -> str:
    shown = max(n for n in range(1, _MOST + 1) if n == 1 or len("; ".join(entries[:n])) <= _WIDTH)
    return "; ".join(entries[:shown]) + (f"; and {len(entries) - shown:,} more" if entries[shown:] else "")


def _tensor(metas: list[TensorMeta]) -> str:
    sizes = (str(own[0]) if len(set(own)) == 1 else "*" for own in zip(*(meta.sizes for meta in metas), strict=True))
    return f"{metas[0].path}: {dtype_name(metas[0].dtype)}[{', '.join(sizes)}]"


def _fate(given: Input, is_uploaded: bool) -> str:
    if not given.meta.is_memory_planned:
        return "written in place" if given.is_written else "in place"
    if given.is_written:
        return "staged and copied back"
    return "staged" if given.copy_in is not None else "uploaded" if is_uploaded else "not read"


def _step(step: Step) -> str:
    match step:
        case HostOps():
            return f"{plural(len(step.ops), 'op')} on the host"
        case QueueUploads():
            return f"{plural(len(step.uploads), 'upload')} with no wait"
        case LaunchGraph():
            return f"a CUDA graph of {plural(step.op_count, 'op')}"
        case _:
            assert_never(step)
