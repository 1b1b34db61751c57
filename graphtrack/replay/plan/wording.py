"""A plan in words, for `explain()` and for dumps."""

from typing import assert_never

from graphtrack.liveness.text import format_nbytes, plural, printable
from graphtrack.memory import TensorMeta
from graphtrack.observe.oplog import dtype_name
from graphtrack.replay.plan.replay_plan import HostOps, Input, LaunchGraph, ReplayPlan, Step

_MOST = 4  # entries of a list that are spelled out


def headline(plan: ReplayPlan, replays: int) -> str:
    inputs = [given.meta for given in plan.inputs]
    ops = sum(len(step.ops) if isinstance(step, HostOps) else step.op_count for step in plan.steps)
    staged = sum(meta.nbytes for meta in inputs if meta.is_memory_planned)
    in_place = sum(not meta.is_memory_planned for meta in inputs)
    return printable(
        f"({', '.join([*map(_tensor, inputs[:_MOST]), *['...'] * bool(inputs[_MOST:])])}): {plural(ops, 'op')}, "
        f"{plural(replays, 'replay')}, {format_nbytes(staged)} copied in, {plural(in_place, 'argument')} used in place"
    )


def describe(plan: ReplayPlan) -> tuple[str, ...]:
    """A line for each part of the plan that is not empty."""
    regions = [region for guard in plan.guards if guard.kind == "state" for region in guard.args]
    on_state = f"{sum(len(region.guards) for region in regions):,} on its state"
    parts = {
        "guards": [f"{len(plan.guards) - bool(regions):,} on each call", *[on_state] * bool(regions)],
        "inputs": [f"{given.meta.path} {_fate(given)}" for given in plan.inputs],
        "steps": [*map(_step, plan.steps)],
        "outputs": [
            f"{o.meta.path} {'copied out' if o.meta.is_memory_planned else 'as an alias'}" for o in plan.outputs
        ],
        "stores": [store.path for store in plan.stores],
        "keepalive": [plural(len(plan.keepalive), "storage")] * bool(plan.keepalive),
    }
    return tuple(printable(f"{part}: {_listed(entries)}") for part, entries in parts.items() if entries)


def _listed(entries: list[str]) -> str:
    return "; ".join(entries[:_MOST]) + (f"; and {len(entries) - _MOST:,} more" if entries[_MOST:] else "")


def _tensor(meta: TensorMeta) -> str:
    return f"{meta.path}: {dtype_name(meta.dtype)}{list(meta.sizes)}"


def _fate(given: Input) -> str:
    if not given.meta.is_memory_planned:
        return "written in place" if given.is_written else "in place"
    return "staged and copied back" if given.is_written else "not read" if given.copy_in is None else "staged"


def _step(step: Step) -> str:
    match step:
        case HostOps():
            return f"{plural(len(step.ops), 'op')} on the host"
        case LaunchGraph():
            return f"a CUDA graph of {plural(step.op_count, 'op')}"
        case _:
            assert_never(step)
