"""The overview of a run: hazards, pinned bytes, each device's peak, pools and graphs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rich.console import Console

from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.births import birth_sites
from graphtrack.liveness.naming import weight_groups
from graphtrack.liveness.queries import Pin
from graphtrack.liveness.records import Capture, Hazard, Site, Storage
from graphtrack.liveness.text import format_nbytes, format_site, plural, printable
from graphtrack.liveness.waste import Cause, Waste, pool_waste
from graphtrack.report import words
from graphtrack.report.terminal import heading, print_hazard, print_rest, print_table, say

_Sources = dict[int, tuple[Site | None, str | None]]  # each storage's line, and a weight's name


@dataclass(frozen=True, slots=True)
class Share:
    """The storages of one origin that one source line made or first used. Weights are also told apart by `name`."""

    site: Site | None
    origin: str
    storage_count: int
    nbytes: int
    name: str | None


@dataclass(frozen=True, slots=True)
class DeviceSummary:
    device: str
    storage_count: int
    peak_nbytes: int
    peak_step: int
    live_nbytes: int
    at_peak: list[Share]
    share_count: int


@dataclass(frozen=True, slots=True)
class Unneeded:
    """A part of what a pool reserves beyond its needs."""

    cause: Cause
    nbytes: int
    sentence: str


@dataclass(frozen=True, slots=True)
class PoolSummary:
    id: int
    device: str
    reserved_nbytes: int
    needed_nbytes: int
    live_nbytes: int
    captures: list[int]
    at_peak: list[Share]
    share_count: int
    graphs: list[str]
    waste: list[Unneeded]


@dataclass(frozen=True, slots=True)
class CaptureSummary:
    capture: Capture
    op_count: int
    label: str


@dataclass(frozen=True, slots=True)
class Summary:
    """Lists hold their first `top` entries. Counts and totals cover everything."""

    about: dict[str, str]
    storage_count: int
    op_count: int
    peak_nbytes: int
    hazard_count: int
    hazards: list[Hazard]
    pin_count: int
    pinned_nbytes: int
    pins: list[Pin]
    slice_count: int
    sliced_nbytes: int
    slices: list[Pin]
    devices: list[DeviceSummary]
    pool_count: int
    pools: list[PoolSummary]
    capture_count: int
    captures: list[CaptureSummary]
    graph_count: int
    note: str | None  # of a run with no graphs


def summarize(liveness: Liveness, top: int = 10) -> Summary:
    recording = liveness.recording
    weights, labels = weight_groups(recording), words.graph_labels(recording.captures)
    sites = {key: (site, weights.get(key)) for key, site in birth_sites(recording).items()}
    by_device = usage.by_device(recording.storages)
    devices = sorted((_device(*item, sites, top) for item in by_device.items()), key=lambda device: -device.peak_nbytes)
    pins, slices = liveness.pins(), liveness.slices()
    pools = sorted(liveness.pools(), key=lambda pool: -pool.reserved_nbytes)
    waste = pool_waste(recording, pools[:top])
    op_counts = Counter(op.capture for op in recording.ops)
    return Summary(
        about=recording.about,
        storage_count=len(recording.storages),
        op_count=len(recording.ops),
        peak_nbytes=devices[0].peak_nbytes if len(devices) == 1 else liveness.peak_nbytes,
        hazard_count=len(recording.hazards),
        hazards=recording.hazards[:top],
        pin_count=len(pins),
        pinned_nbytes=usage.live_nbytes(pin.storage for pin in pins),
        pins=pins[:top],
        slice_count=len(slices),
        sliced_nbytes=usage.live_nbytes(pin.storage for pin in slices),
        slices=slices[:top],
        devices=devices,
        pool_count=len(pools),
        pools=[_pool(pool, waste[pool.pool.id], recording.captures, labels, sites, top) for pool in pools[:top]],
        capture_count=len(recording.captures),
        captures=[CaptureSummary(c, op_counts[c.id], labels[c.id]) for c in recording.captures[:top]],
        graph_count=words.graph_count(recording.captures),
        note=words.describe_no_graphs(recording.captures),
    )


def _device(device: str, storages: list[Storage], sites: _Sources, top: int) -> DeviceSummary:
    peak = usage.peak(storages)
    shares = _shares(peak.storages, sites)
    live = usage.live_nbytes(storages)
    return DeviceSummary(device, len(storages), peak.nbytes, peak.step, live, shares[:top], len(shares))


def _pool(
    use: usage.PoolUsage, waste: list[Waste], captures: list[Capture], labels: dict[int, str], sites: _Sources, top: int
) -> PoolSummary:
    shares = _shares(use.peak.storages, sites)
    users = [capture.id for capture in captures if capture.pool == use.pool.id]
    figures = use.reserved_nbytes, use.needed_nbytes, use.live_nbytes
    names, causes = (
        [labels[key] for key in users],
        [Unneeded(w.cause, w.nbytes, words.describe_waste(w, use.pool)) for w in waste],
    )
    return PoolSummary(use.pool.id, use.pool.device, *figures, users, shares[:top], len(shares), names, causes)


def _shares(storages: Iterable[Storage], sites: _Sources) -> list[Share]:
    sizes = defaultdict(list)
    for storage in filter(usage.takes_memory, storages):
        sizes[sites[storage.id], storage.origin].append(storage.nbytes)
    shares = (Share(site, origin, len(each), sum(each), name) for ((site, name), origin), each in sizes.items())
    return sorted(shares, key=lambda share: -share.nbytes)


def print_summary(console: Console, summary: Summary) -> None:
    counts = (summary.storage_count, "storage"), (summary.op_count, "op"), (summary.graph_count, "graph")
    say(console, f"{', '.join(plural(*count) for count in counts)}; peak {format_nbytes(summary.peak_nbytes)}", "bold")
    if summary.about:
        say(console, printable(", ".join(f"{key} {value}" for key, value in summary.about.items())), "dim")
    if summary.hazard_count:
        heading(console, plural(summary.hazard_count, "hazard"), "red")
    elif summary.note:
        heading(console, summary.note, "yellow")
    else:
        heading(console, "No hazards", "green")
    for hazard in summary.hazards:
        print_hazard(console, hazard)
    print_rest(console, summary.hazard_count, len(summary.hazards))
    _print_pins(console, summary.pins, summary.pin_count, summary.pinned_nbytes, "pinned by 0-sized or tiny views")
    _print_pins(console, summary.slices, summary.slice_count, summary.sliced_nbytes, "held by much smaller slices")
    for device in summary.devices:
        peak, live = format_nbytes(device.peak_nbytes), format_nbytes(device.live_nbytes)
        heading(console, f"{printable(device.device)}: peak {peak} at step {device.peak_step}, {live} alive at the end")
        _print_shares(console, device.at_peak, device.share_count)
    for pool in summary.pools:
        _print_pool(console, pool)
    print_rest(console, summary.pool_count, len(summary.pools))
    if summary.captures:
        _print_captures(console, summary)


def _print_pool(console: Console, pool: PoolSummary) -> None:
    needed, reserved = format_nbytes(pool.needed_nbytes), format_nbytes(pool.reserved_nbytes)
    share = f" ({pool.needed_nbytes / pool.reserved_nbytes:.0%})" if pool.reserved_nbytes else ""
    heading(console, f"Pool {pool.id} on {printable(pool.device)}: reserves {reserved}, needed {needed}{share}")
    if pool.graphs:
        say(console, f"  for {words.quoted(pool.graphs)}")
    for waste in pool.waste:
        say(console, f"  {waste.sentence}")
    _print_shares(console, pool.at_peak, pool.share_count)


def _print_pins(console: Console, pins: list[Pin], total: int, nbytes: int, what: str) -> None:
    if not pins:
        return
    heading(console, f"{format_nbytes(nbytes)} {what}", "yellow")
    for pin in pins:
        say(console, f"storage {pin.storage.id}: {words.describe_pin(pin)}")
        for what, site in ("view", pin.reasons[0].view.made_at), ("storage", pin.storage.born_at):
            if site:
                say(console, f"  {what + ' made at':<16} {words.quote_site(site)}")
    print_rest(console, total, len(pins))
    say(console, words.PIN_REMEDY, "dim")


def _print_shares(console: Console, shares: list[Share], total: int) -> None:
    if shares:
        rows = ((format_nbytes(s.nbytes), f"{s.storage_count:,}", s.origin, _source(s)) for s in shares)
        print_table(console, (">at the peak", ">storages", "origin", "name, or line"), rows)
    print_rest(console, total, len(shares))


def _source(share: Share) -> str:
    return f"{printable(share.name)}  ({format_site(share.site)})" if share.name else words.quote_site(share.site)


def _print_captures(console: Console, summary: Summary) -> None:
    heading(console, "Graphs")
    rows = []
    for entry in summary.captures:
        capture = entry.capture
        figures = f"{entry.op_count:,}", f"{capture.replays:,}", "" if capture.pool is None else str(capture.pool)
        rows.append((entry.label, *figures, format_site(capture.site)))
    print_table(console, ("", ">ops", ">replays", ">pool", "at"), rows)
    print_rest(console, summary.capture_count, len(summary.captures))
