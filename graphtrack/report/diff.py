"""Two runs, or two ranks, compared by the source lines that made their storages, and by their graphs and pools."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import astuple, dataclass, field

from rich.console import Console

from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.births import birth_sites
from graphtrack.liveness.naming import graph_names, weight_groups
from graphtrack.liveness.records import Recording, Site
from graphtrack.liveness.text import format_nbytes, format_site, plural, printable
from graphtrack.report.terminal import heading, print_rest, print_table, say
from graphtrack.report.words import graph_count, quote_site, quoted

_COUNTS = "hazards", "graphs", "pools"


@dataclass(slots=True)
class Tally:
    """The storages that one line made: their number, their bytes, and the part alive at the peak and at the end."""

    storage_count: int = 0
    nbytes: int = 0
    at_peak_nbytes: int = 0
    live_nbytes: int = 0
    pinned_nbytes: int = 0


@dataclass(frozen=True, slots=True)
class Totals:
    storage_count: int
    peak_nbytes: int
    live_nbytes: int
    pinned_nbytes: int
    reserved_nbytes: int
    hazard_count: int
    graph_count: int
    pool_count: int


@dataclass(frozen=True, slots=True)
class Change:
    old_site: Site | None
    new_site: Site | None
    old: Tally
    new: Tally
    names: list[str] = field(default_factory=list)  # of the weights, first used there, whose bytes differ


@dataclass(frozen=True, slots=True)
class GraphFacts:
    op_count: int
    pool_sharers: int  # the other graphs in its pool


@dataclass(frozen=True, slots=True)
class GraphChange:
    name: str
    old: GraphFacts | None
    new: GraphFacts | None


@dataclass(frozen=True, slots=True)
class Diff:
    """`changes` has the lines whose tallies differ, the largest difference first."""

    old: Totals
    new: Totals
    changes: list[Change]
    graphs: list[GraphChange]


def compare(old: Liveness, new: Liveness) -> Diff:
    (old_totals, before), (new_totals, after) = _tally(old), _tally(new)
    pairs = _match([site for site in before if site], [site for site in after if site])
    changes = [Change(None, None, before.pop(None, Tally()), after.pop(None, Tally()))]
    changes += [Change(a, b, before.pop(a), after.pop(b)) for a, b in pairs]
    changes += [Change(site, None, tally, Tally()) for site, tally in before.items()]
    changes += [Change(None, site, Tally(), tally) for site, tally in after.items()]
    changes = [change for change in changes if change.old != change.new]
    changes.sort(key=lambda c: -max(abs(a - b) for a, b in zip(astuple(c.old), astuple(c.new), strict=True)))
    old_weights, new_weights = _weights(old.recording), _weights(new.recording)
    for change in changes:
        were, are = old_weights[change.old_site], new_weights[change.new_site]
        change.names.extend(name for name in were | are if were[name] != are[name])
    old_graphs, new_graphs = _graphs(old.recording), _graphs(new.recording)
    graphs = (GraphChange(name, old_graphs.get(name), new_graphs.get(name)) for name in old_graphs | new_graphs)
    return Diff(old_totals, new_totals, changes, [graph for graph in graphs if graph.old != graph.new])


def _weights(recording: Recording) -> defaultdict[Site | None, Counter[str]]:
    """The bytes under each name, by the line that first used them."""
    names, sites = weight_groups(recording), birth_sites(recording)
    found: defaultdict[Site | None, Counter[str]] = defaultdict(Counter)
    for storage in recording.storages:
        if storage.id in names:
            found[sites[storage.id]][names[storage.id]] += storage.nbytes
    return found


def _graphs(recording: Recording) -> dict[str, GraphFacts]:
    graphs = [capture for capture in recording.captures if not capture.warmup]
    names, ops = graph_names(graphs), Counter(op.capture for op in recording.ops)
    pools = Counter(graph.pool for graph in graphs)
    return {names[g.id]: GraphFacts(ops[g.id], 0 if g.pool is None else pools[g.pool] - 1) for g in graphs}


def _tally(liveness: Liveness) -> tuple[Totals, dict[Site | None, Tally]]:
    peak, sites = liveness.peak(), birth_sites(liveness.recording)
    pinned = {pin.storage.id: pin.storage for pin in liveness.pins()}
    tallies: defaultdict[Site | None, Tally] = defaultdict(Tally)
    for storage in liveness.storages:
        tally = tallies[sites[storage.id]]
        nbytes = storage.nbytes if usage.takes_memory(storage) else 0
        tally.storage_count += 1
        tally.nbytes += nbytes
        tally.at_peak_nbytes += nbytes if usage.alive_at(storage, peak.step) else 0
        tally.live_nbytes += nbytes if storage.died is None else 0
        tally.pinned_nbytes += nbytes if storage.id in pinned else 0
    reserved = sum(map(usage.reserved_nbytes, liveness.recording.pools))
    live = usage.live_nbytes(liveness.storages), usage.live_nbytes(pinned.values())
    counts = len(liveness.hazards), graph_count(liveness.recording.captures), len(liveness.recording.pools)
    return Totals(len(liveness.storages), peak.nbytes, *live, reserved, *counts), dict(tallies)


def _match(old: list[Site], new: list[Site]) -> list[tuple[Site, Site]]:
    """Pair the lines of two runs, though the code may have been edited, or lie in another folder."""
    renamed = _match_files({site.file for site in old}, {site.file for site in new})
    keys: list[Callable[[Site], Hashable]] = [
        lambda site: (site.function, site.text, site.line),
        lambda site: (site.function, site.text or site.line),  # the same code, moved up or down
        lambda site: site.line,  # a line that was edited in place
    ]
    pairs: dict[Site, Site] = {}
    for key in keys:
        taken = set(pairs.values())
        waiting = defaultdict(list)
        for site in sorted(set(new) - taken, key=lambda site: (site.line, site.function, site.text), reverse=True):
            waiting[site.file, key(site)].append(site)
        for site in sorted(set(old) - pairs.keys(), key=lambda site: (site.line, site.function, site.text)):
            if site.file in renamed and (twins := waiting[renamed[site.file], key(site)]):
                pairs[site] = twins.pop()
    return list(pairs.items())


def _match_files(old: set[str], new: set[str]) -> dict[str, str]:
    """Pair files whose paths end alike, longest endings first. An ending that fits several files pairs none."""
    renamed = {file: file for file in old & new}
    parts = {file: tuple(file.replace("\\", "/").split("/")) for file in old | new}
    for depth in range(min(max(map(len, parts.values()), default=0), 32), 0, -1):
        unpaired_old, unpaired_new = old - renamed.keys(), new - set(renamed.values())
        old_counts = Counter(parts[file][-depth:] for file in unpaired_old)
        new_counts = Counter(parts[file][-depth:] for file in unpaired_new)
        by_ending = {parts[file][-depth:]: file for file in unpaired_new}
        for file in sorted(unpaired_old):
            if old_counts[ending := parts[file][-depth:]] == new_counts[ending] == 1:
                renamed[file] = by_ending[ending]
    return renamed


def print_diff(console: Console, diff: Diff, top: int) -> None:
    labels = "storages", "peak", "alive at the end", "pinned by views", "reserved by pools", *_COUNTS
    rows = []
    for label, old, new in zip(labels, astuple(diff.old), astuple(diff.new), strict=True):
        write = "{:,}".format if label in ("storages", *_COUNTS) else format_nbytes
        rows.append((label, write(old), write(new), _signed(new - old, write)))
    print_table(console, ("", ">old", ">new", ">change"), rows)
    _print_graphs(console, diff, top)
    if not diff.changes:
        say(console)
        say(console, "Every source line made the same number of storages and bytes in both.")
        return
    heading(console, f"{plural(len(diff.changes), 'source line')} changed")
    headers = ">storages", ">allocated", ">at the peak", ">at the end", ">pinned", "line"
    print_table(console, headers, map(_row, diff.changes[:top]))
    print_rest(console, len(diff.changes), top)


def _print_graphs(console: Console, diff: Diff, top: int) -> None:
    old, new = diff.old, diff.new
    if old.pool_count != new.pool_count:
        reserved = f"{format_nbytes(old.reserved_nbytes)} reserved became {format_nbytes(new.reserved_nbytes)}"
        heading(console, f"{plural(old.pool_count, 'pool')} became {new.pool_count:,}, and {reserved}")
        if new.pool_count > old.pool_count and any(_left_a_pool(graph) for graph in diff.graphs):
            say(console, "Graphs reuse each other's memory only within a pool. By hand, give them one `pool=`.", "dim")
    if diff.graphs:
        heading(console, f"{plural(len(diff.graphs), 'graph')} changed")
        rows = ((printable(graph.name), _facts(graph.old), _facts(graph.new)) for graph in diff.graphs[:top])
        print_table(console, ("", "old", "new"), rows)
        print_rest(console, len(diff.graphs), top)


def _left_a_pool(graph: GraphChange) -> bool:
    return graph.old is not None and graph.new is not None and graph.new.pool_sharers < graph.old.pool_sharers


def _facts(facts: GraphFacts | None) -> str:
    if facts is None:
        return "absent"
    pool = f"shares a pool with {facts.pool_sharers:,} more" if facts.pool_sharers else "shares no pool"
    return f"{plural(facts.op_count, 'op')}, {pool}"


def _row(change: Change) -> list[str]:
    count, *sizes = (new - old for old, new in zip(astuple(change.old), astuple(change.new), strict=True))
    line = quote_site(change.new_site or change.old_site)
    if change.names:
        line = f"{quoted(change.names)}  {line}"
    if not change.old.storage_count or not change.new.storage_count:
        line += "  (only new)" if change.new.storage_count else "  (only old)"
    elif format_site(change.old_site) != format_site(change.new_site):
        line += f"  (was {format_site(change.old_site)})"
    return [_signed(count, "{:,}".format), *(_signed(size, format_nbytes) for size in sizes), line]


def _signed(change: int, write: Callable[[int], str]) -> str:
    return f"{'+' if change > 0 else ''}{write(change)}" if change else ""
