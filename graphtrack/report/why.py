"""The story of one storage, where it came from and who holds and uses it, or of one graph."""

from dataclasses import dataclass

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from graphtrack.liveness import Liveness, dataflow, queries
from graphtrack.liveness.births import birth_captures, birth_sites
from graphtrack.liveness.graph import around, build_graph, record
from graphtrack.liveness.naming import graph_names, storage_names
from graphtrack.liveness.records import Capture, Hazard, Op, Site, Storage
from graphtrack.liveness.text import format_nbytes, format_site, format_view, plural, printable
from graphtrack.report.terminal import hazard_text
from graphtrack.report.words import NO_HOLDER, PIN_REMEDY, born, describe_pin, graph_labels, quote_site, quoted


@dataclass(frozen=True, slots=True)
class Story:
    storage: Storage
    site: Site | None
    reasons: list[queries.Reason]
    pinned: str | None
    readers: list[Op]
    writers: list[Op]
    shares_bytes_with: list[Storage]
    names: list[str]
    hazards: list[Hazard]
    graphs: dict[int, str]  # of the readers and writers, by `Op.capture`


@dataclass(frozen=True, slots=True)
class NamedStorage:
    storage: Storage
    name: str | None


@dataclass(frozen=True, slots=True)
class GraphStory:
    """`needs` are the storages that it uses and did not make, and `leaves` those that it made and are still alive."""

    capture: Capture
    name: str
    op_count: int
    hazards: list[Hazard]
    needs: list[NamedStorage]
    leaves: list[NamedStorage]


def tell(liveness: Liveness, storages: list[Storage]) -> list[Story]:
    nearby = around(liveness.recording, {storage.id for storage in storages})
    graph, sites = build_graph(nearby), birth_sites(nearby)
    names, labels = storage_names(nearby), graph_labels(nearby.captures)
    pins = {pin.storage.id: describe_pin(pin) for pin in queries.pins(graph, queries.MANY) if pin.is_notable}
    stories = []
    for storage in storages:
        key, uses = storage.id, queries.uses(graph, storage.id)
        story = Story(
            storage=storage,
            site=sites[key],
            reasons=queries.why_alive(graph, key),
            pinned=pins.get(key),
            readers=uses.readers,
            writers=uses.writers,
            shares_bytes_with=[record(graph, node) for node in queries.sharers(graph, f"storage:{key}")],
            names=names.get(key, []),
            hazards=[hazard for hazard in nearby.hazards if hazard.storage == key],
            graphs={op.capture: labels[op.capture] for op in uses.readers + uses.writers if op.capture is not None},
        )
        stories.append(story)
    return stories


def tell_graphs(liveness: Liveness, captures: list[Capture]) -> list[GraphStory]:
    if not captures:
        return []
    recording = liveness.recording
    names, labels, made_in = storage_names(recording), graph_names(recording.captures), birth_captures(recording)
    storage_of = {view.id: view.storage for view in recording.views}
    stories = []
    for capture in captures:
        ops = [op for op in recording.ops if op.capture == capture.id]
        used = {storage_of[view] for op in ops for view in op.reads + op.writes + op.aliases}
        needs, leaves = [], []
        for storage in sorted(map(liveness.storage, sorted(used)), key=lambda s: (s.died is None, -s.nbytes)):
            entry = NamedStorage(storage, next(iter(names.get(storage.id, ())), None))
            if not dataflow.is_born(storage) or made_in[storage.id] != capture.id:
                needs.append(entry)
            elif storage.died is None:
                leaves.append(entry)
        hazards = [hazard for hazard in recording.hazards if hazard.capture == capture.id]
        stories.append(GraphStory(capture, labels[capture.id], len(ops), hazards, needs, leaves))
    return stories


def print_story(console: Console, story: Story, top: int) -> None:
    storage = story.storage
    place = printable(storage.device) + ("" if storage.pool is None else f", in pool {storage.pool}")
    name = f" {quoted(story.names[:1])}" if story.names else ""
    title = f"storage {storage.id}: {format_nbytes(storage.nbytes)} on {place}, {storage.origin}"
    tree = Tree(Text(f"{title}{name}, {'alive' if storage.died is None else 'freed'}", "bold"))
    _hazards(tree, story.hazards, top)
    if story.pinned:
        tree.add(Text(f"{story.pinned}. {PIN_REMEDY}", "yellow"))
    tree.add(Text(f"{born(storage)} at step {storage.born}, {quote_site(story.site)}"))
    if storage.died is not None:
        tree.add(Text(f"freed at step {storage.died}, {quote_site(storage.died_at)}"))
    elif not story.reasons:
        tree.add(Text(NO_HOLDER))
    if storage.owner is not None:
        tree.add(Text(f"its bytes belong to {printable(storage.owner)}"))
    _branch(tree, "held by", "name", [_holding(reason, storage) for reason in story.reasons], top)
    sharers = [f"storage {s.id}: {format_nbytes(s.nbytes)}, {s.origin}" for s in story.shares_bytes_with]
    _branch(tree, "shares bytes with", "storage", sharers, top)
    for label, ops in ("written by", story.writers), ("read by", story.readers):
        _branch(tree, label, "op", [_use(op, story.graphs) for op in ops], top)
    console.print(tree)


def print_graph_story(console: Console, story: GraphStory, top: int) -> None:
    capture = story.capture
    name = f"{'warm-up of' if capture.warmup else 'graph'} {quoted([story.name])}"
    pool = "" if capture.pool is None else f", in pool {capture.pool}"
    tree = Tree(Text(f"{name}: {plural(story.op_count, 'op')}, {plural(capture.replays, 'replay')}{pool}", "bold"))
    _hazards(tree, story.hazards, top)
    tree.add(Text(f"recorded at {quote_site(capture.site)}"))
    _branch(tree, "given", "tensor", list(map(printable, capture.inputs)), top)
    for line in capture.plan:
        tree.add(Text(printable(line)))
    for label, entries in ("needs", story.needs), ("leaves", story.leaves):
        _branch(tree, label, "storage", list(map(_entry, entries)), top)
    console.print(tree)


def _hazards(tree: Tree, hazards: list[Hazard], top: int) -> None:
    for hazard in hazards[:top]:
        tree.add(hazard_text(hazard))
    _rest(tree, len(hazards), top)


def _use(op: Op, graphs: dict[int, str]) -> str:
    graph = "" if op.capture is None else f" in {graphs[op.capture]}"
    return f"step {op.step}  {printable(op.name)}{graph}  {quote_site(op.site)}"


def _entry(entry: NamedStorage) -> str:
    storage, name = entry.storage, f" {quoted([entry.name])}" if entry.name else ""
    state = "" if storage.died is None else f", freed at {format_site(storage.died_at)}"
    return f"storage {storage.id}: {format_nbytes(storage.nbytes)}, {storage.origin}{name}{state}"


def _holding(reason: queries.Reason, storage: Storage) -> str:
    frame = f" (in {printable(site.function)}, {format_site(site)})" if (site := reason.holder.site) else ""
    through = "" if reason.storage.id == storage.id else f" of blob {reason.storage.id}"
    made = f" made at {quote_site(reason.view.made_at)}" if reason.view.made_at else ""
    return f"`{printable(reason.holder.path)}`{frame}\na {format_view(reason.view)} view{through}{made}"


def _branch(tree: Tree, label: str, noun: str, lines: list[str], top: int) -> None:
    if not lines:
        return
    branch = tree.add(Text(f"{label} {plural(len(lines), noun)}"))
    for line in lines[:top]:
        branch.add(Text(line))
    _rest(branch, len(lines), top)


def _rest(tree: Tree, total: int, top: int) -> None:
    if total > top:
        tree.add(Text(f"and {total - top:,} more (--top shows more)", "dim"))
