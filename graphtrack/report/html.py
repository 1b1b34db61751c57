"""One offline page. The findings are in its HTML; the chart and the details are drawn from data embedded in it."""

from collections.abc import Iterable
from importlib import resources
from typing import Any

import jinja2
import msgspec

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.births import birth_sites
from graphtrack.liveness.files import StrPath, write_atomically
from graphtrack.liveness.naming import quoted_names, storage_names
from graphtrack.liveness.records import Site
from graphtrack.liveness.text import format_nbytes, format_site, format_view, plural, printable
from graphtrack.liveness.waste import pool_waste
from graphtrack.report import words
from graphtrack.report.shapes import describe_shapes
from graphtrack.report.timeline import build_timeline

# Fill and outline, from the bottom layer up. Only trouble gets a warm colour.
_LAYERS = {
    "dimmed": ("#eef0f3", "#dde1e6"),
    "external": ("#c3c9d1", "#8b94a0"),
    "intermediate": ("#8fb4de", "#3f6fa5"),
    "input": ("#8fd0c3", "#2f8a79"),
    "output": ("#a9d18a", "#578a32"),
    "blob": ("#c4a6dd", "#7d55a3"),
    "pinned": ("#ff9f1c", "#b35f00"),
    "hazard": ("#e5484d", "#a3161b"),
}
# Each may use those before it.
_SCRIPTS = "data", "elements", "curve", "pixels", "chart", "search", "filters", "details", "table", "page"


def write_page(liveness: Liveness, path: StrPath, *, title: str = "") -> None:
    """Write the page, replacing `path`. Raises `GraphtrackError` if Bokeh is missing or the write fails."""
    try:
        from graphtrack.report import chart
    except ModuleNotFoundError as error:
        raise GraphtrackError(f"the page needs Bokeh ({error}); pip install 'graphtrack[html]'") from error

    pins, slices = liveness.pins(), liveness.slices()
    made_at = birth_sites(liveness.recording)
    data = _data(liveness, made_at) | {"plots": chart.build_chart(_LAYERS), "layers": _LAYERS}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(nbytes=format_nbytes, site=format_site, printable=printable, plural=plural)
    page = environment.from_string(_asset("page.html")).render(
        title=title,
        recording=liveness.recording,
        devices=data["devices"],
        pins=pins,
        made_at=made_at,
        pinned_nbytes=usage.live_nbytes(pin.storage for pin in pins),
        slices=slices,
        sliced_nbytes=usage.live_nbytes(pin.storage for pin in slices),
        pools=data["pools"],
        words=words,
        style=_asset("page.css"),
        bokeh=chart.bokeh_script(),
        scripts=[_asset(f"{name}.js") for name in _SCRIPTS],
        # With no `<` in it, nothing in the data can end its script element.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )
    write_atomically(path, page.encode())


def _asset(name: str) -> str:
    return resources.files("graphtrack.report").joinpath(name).read_text(encoding="utf-8")


def _data(liveness: Liveness, made_at: dict[int, Site | None]) -> dict[str, Any]:
    """Rows in place of objects, which halves a large page. data.js names the columns."""
    recording = liveness.recording
    timeline = build_timeline(recording)
    labels, names, shapes = words.graph_labels(recording.captures), storage_names(recording), describe_shapes(recording)
    sites: dict[Site, int] = {}

    def at(site: Site | None) -> int | None:
        return sites.setdefault(site, len(sites)) if site else None

    storages = [
        (
            *(s.id, printable(s.device), s.address, s.nbytes, s.origin, s.born, s.died, *timeline.span(s)),
            *(at(made_at[s.id]), at(s.died_at), s.pool, s.owner and printable(s.owner)),
            *(words.born(s), shapes.get(s.id, ""), _printable(names.get(s.id, ()))),
        )
        for s in recording.storages
    ]
    ops = sorted(recording.ops, key=lambda op: op.step)
    reasons = ((s.id, reason) for s in recording.storages if s.died is None for reason in liveness.why_alive(s))
    return {
        "storages": storages,
        "views": [(v.id, v.storage, format_view(v), v.strides, v.offset, at(v.made_at)) for v in recording.views],
        "ops": [(op.step, printable(op.name), at(op.site), op.capture, op.reads, op.writes, op.aliases) for op in ops],
        "reasons": [(key, printable(r.holder.path), at(r.holder.site), r.view.id) for key, r in reasons],
        "captures": [
            (c.id, labels[c.id], c.warmup, c.pool, at(c.site), c.replays, _printable(c.inputs), _printable(c.plan))
            for c in recording.captures
        ],
        # After all that calls `at`.
        "sites": [(format_site(s), *map(printable, (s.file, s.function, s.text))) for s in sites],
        "pins": [(pin.storage.id, words.describe_pin(pin), pin.is_tiny) for pin in liveness.pins() + liveness.slices()],
        "hazards": [
            (h.storage, h.capture, h.kind, words.printable_lines(h.message), _printable(quoted_names(h)))
            for h in recording.hazards
        ],
        "devices": _devices(liveness),
        "pools": _pools(liveness),
        "end": timeline.end,
        "words": {"noHolder": words.NO_HOLDER},
    }


def _printable(texts: Iterable[str]) -> list[str]:
    return list(map(printable, texts))


def _devices(liveness: Liveness) -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = [
        {"name": printable(name), "peak": usage.peak(storages).nbytes, "live": usage.live_nbytes(storages)}
        for name, storages in usage.by_device(liveness.storages).items()
    ]
    return sorted(devices, key=lambda device: -device["peak"])


def _pools(liveness: Liveness) -> list[dict[str, Any]]:
    pools = sorted(liveness.pools(), key=lambda use: -use.reserved_nbytes)
    waste = pool_waste(liveness.recording, pools)
    return [
        {
            "id": use.pool.id,
            "device": printable(use.pool.device),
            "segments": use.pool.segments,
            "reserved": use.reserved_nbytes,
            "needed": use.needed_nbytes,
            "spare": max(use.reserved_nbytes - use.needed_nbytes, 0),
            "live": use.live_nbytes,
            "waste": [words.describe_waste(part, use.pool) for part in waste[use.pool.id]],
            "atPeak": [storage.id for storage in use.peak.storages],
        }
        for use in pools
    ]
