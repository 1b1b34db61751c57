"""One offline page. The findings are in its HTML; the chart and the details are drawn from data embedded in it."""

from collections import defaultdict
from importlib import resources
from typing import Any

import jinja2
import msgspec

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.births import birth_captures, birth_sites
from graphtrack.liveness.files import StrPath, write_atomically
from graphtrack.liveness.queries import Pin
from graphtrack.liveness.records import Site, Storage
from graphtrack.liveness.text import format_nbytes, format_site, format_view, plural, printable
from graphtrack.report import words
from graphtrack.report.timeline import Timeline, build_timeline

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


def write_page(liveness: Liveness, path: StrPath, *, title: str = "") -> None:
    """Write the page, replacing `path`. Raises `GraphtrackError` if Bokeh is missing or the write fails."""
    try:
        from graphtrack.report import chart
    except ModuleNotFoundError as error:
        raise GraphtrackError(f"the page needs Bokeh ({error}); pip install 'graphtrack[html]'") from error

    pins = liveness.pins()
    made_at = birth_sites(liveness.recording)
    data = _data(liveness, pins, made_at) | {"plots": chart.build_chart(_LAYERS), "layers": _LAYERS}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(nbytes=format_nbytes, site=format_site, printable=printable, plural=plural)
    page = environment.from_string(_asset("page.html")).render(
        title=title,
        recording=liveness.recording,
        devices=data["devices"],
        pins=pins,
        made_at=made_at,
        pinned_nbytes=usage.live_nbytes(pin.storage for pin in pins),
        pools=liveness.pools(),
        words=words,
        style=_asset("page.css"),
        bokeh=chart.bokeh_script(),
        scripts=[_asset(name) for name in ("data.js", "pixels.js", "chart.js", "details.js", "page.js")],
        # With no `<` in it, nothing in the data can end its script element.
        data=msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    )
    write_atomically(path, page.encode())


def _asset(name: str) -> str:
    return resources.files("graphtrack.report").joinpath(name).read_text(encoding="utf-8")


def _data(liveness: Liveness, pins: list[Pin], made_at: dict[int, Site | None]) -> dict[str, Any]:
    """Rows in place of objects, which halves a large page. data.js names the columns."""
    recording = liveness.recording
    timeline = build_timeline(recording)
    labels = words.graph_labels(recording.captures)
    made_in = birth_captures(recording)
    sites: dict[Site, int] = {}

    def at(site: Site | None) -> int | None:
        return sites.setdefault(site, len(sites)) if site else None

    storages = [
        (
            *(s.id, printable(s.device), s.address, s.nbytes, s.origin, s.born, s.died, *timeline.span(s)),
            *(at(made_at[s.id]), at(s.died_at), s.pool, s.owner and printable(s.owner), made_in.get(s.id)),
            words.born(s),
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
        # After all that calls `at`.
        "sites": [(format_site(s), *map(printable, (s.file, s.function, s.text))) for s in sites],
        "pins": [(pin.storage.id, words.describe_pin(pin)) for pin in pins],
        "hazards": [(hazard.storage, hazard.kind) for hazard in recording.hazards],
        "captures": [(c.id, labels[c.id], c.warmup, c.pool) for c in recording.captures],
        **_curves(liveness, timeline),
        "end": timeline.end,
        "words": {"remedy": words.PIN_REMEDY, "noHolder": words.NO_HOLDER},
    }


def _curves(liveness: Liveness, timeline: Timeline) -> dict[str, Any]:
    devices, members = defaultdict(list), defaultdict(list)
    for storage in liveness.storages:
        devices[printable(storage.device)].append(storage)
        members[storage.pool].append(storage)

    def curve(storages: list[Storage]) -> dict[str, Any]:
        points = [(0.0, 0), *((timeline.positions[step], nbytes) for step, nbytes in usage.live_curve(storages))]
        x, y = zip(*points, (timeline.end, points[-1][1]), strict=True)
        return {"x": x, "y": y, "peak": max(y), "live": y[-1]}

    return {
        "devices": sorted(({"name": name, **curve(each)} for name, each in devices.items()), key=lambda d: -d["peak"]),
        "pools": [
            {"id": pool.id, "device": printable(pool.device), "segments": pool.segments, **curve(members[pool.id])}
            for pool in liveness.recording.pools
        ],
    }
