"""A wrapper's graphs in words. Those that take the same inputs are a group, whose rows show only what differs."""

from collections import Counter

from graphtrack.liveness.text import format_nbytes, plural, printable
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.guards.fingerprint import Digest, Fingerprint, in_words
from graphtrack.replay.plan import wording
from graphtrack.replay.plan.replay_plan import ReplayPlan

_GROUPS, _ROWS, _COLUMNS = 4, 8, 3
_Group = dict[CachedGraph, ReplayPlan]


def list_graphs(graphs: list[CachedGraph], first_state: Fingerprint, *, full: bool) -> list[str]:
    """The most replayed come first."""
    groups: dict[object, _Group] = {}
    for graph in sorted(graphs, key=lambda graph: -graph.replays):
        if (plan := graph.plan) is not None:
            key = tuple((given.meta.path, given.meta.dtype, len(given.meta.sizes)) for given in plan.inputs)
            groups.setdefault(key, {})[graph] = plan
    shown = list(groups.values())[: None if full else _GROUPS]
    entries = [_group(group, first_state, None if full else _ROWS // len(shown)) for group in shown]
    return entries + _rest([graph for group in list(groups.values())[len(shown) :] for graph in group])


def _group(group: _Group, first_state: Fingerprint, most: int | None) -> str:
    graphs = list(group)
    if not graphs[1:]:
        return wording.headline(group[graphs[0]], graphs[0].replays)
    ops = {wording.op_count(plan) for plan in group.values()}
    alike = f" of {plural(min(ops), 'op')}" * (len(ops) == 1)
    staged = {wording.staged_nbytes(plan) for plan in group.values()}
    lines = [f"{wording.inputs(*group.values())}: {len(graphs):,} graphs{alike}"]
    for graph, label in list(zip(graphs, _labels(graphs, first_state), strict=True))[:most]:
        facts = [plural(wording.op_count(group[graph]), "op")] * (not alike) + [plural(graph.replays, "replay")]
        facts += [f"{format_nbytes(wording.staged_nbytes(group[graph]))} copied in"] * (len(staged) > 1)
        lines.append(printable(f"{label}: {', '.join(facts)}"))
    return "\n".join(lines + _rest(graphs[len(lines) - 1 :]))


def _labels(graphs: list[CachedGraph], first_state: Fingerprint) -> list[str]:
    """The fewest values that tell the graphs apart: shapes and numbers if they do, or else which object is used."""
    paths = dict.fromkeys(path for graph in graphs for path in graph.differences)
    table = {path: [graph.differences.get(path, first_state.get(path)) for graph in graphs] for path in paths}
    columns = [_values(path, digests) for path, digests in table.items() if None not in digests]
    columns += [_objects(path, digests) for path, digests in table.items()]
    rows: list[tuple[str, ...]] = [()] * len(graphs)
    for column in columns:
        longer = [(*row, cell) for row, cell in zip(rows, column, strict=True)]
        if len(set(longer)) > len(set(rows)) and len(rows[0]) < _COLUMNS:
            rows = longer
    return [", ".join(row) or "the same state" for row in rows]


def _values(path: str, digests: list[Digest | None]) -> list[str]:
    return [f"{path.strip('[]') if path[0] == '[' else path} = {digest and in_words(digest)}" for digest in digests]


def _objects(path: str, digests: list[Digest | None]) -> list[str]:
    numbers = {digest: number for number, digest in enumerate(Counter(digests), 1)}
    return [f"{path} #{numbers[digest]}" if digest else f"no {path}" for digest in digests]


def _rest(graphs: list[CachedGraph]) -> list[str]:
    replays = plural(sum(graph.replays for graph in graphs), "replay")
    return [f"... {len(graphs):,} more with {replays}, in `explain(full=True)`"] if graphs else []
