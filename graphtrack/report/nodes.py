"""The liveness graph as DOT and as GraphML."""

import json
from xml.sax.saxutils import escape

import msgspec

from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.naming import storage_names
from graphtrack.liveness.records import Capture, Holder, Op, Pool, Site, Storage, View
from graphtrack.liveness.text import format_nbytes, format_site, format_view, printable
from graphtrack.report.words import graph_labels

Record = Storage | View | Op | Capture | Pool | Holder

_SHAPES = {"storage": "cylinder", "view": "box", "op": "ellipse", "capture": "tab", "pool": "box3d", "holder": "note"}
_GRAPHML_TYPES = {str: "string", int: "long", bool: "boolean"}
_LONGEST_LINE = 200  # Graphviz refuses very long strings, and nobody reads them in a drawing


def to_dot(liveness: Liveness) -> bytes:
    fills = {f"storage:{pin.storage.id}": "orange" for pin in liveness.pins()}
    fills |= {f"storage:{hazard.storage}": "tomato" for hazard in liveness.hazards}
    names = _names(liveness)
    lines = [
        "digraph liveness {",
        'rankdir=LR; node [fontname="sans-serif"]; edge [fontname="sans-serif" fontsize=10];',
    ]
    for node, data in liveness.graph.nodes(data=True):
        label = r"\n".join(_dot_text(line) for line in _label(data["record"], names.get(node)))
        fill = f" style=filled fillcolor={fills[node]}" if node in fills else ""
        lines.append(f'"{node}" [label="{label}" shape={_SHAPES[data["kind"]]}{fill}];')
    for source, target, relation in liveness.graph.edges(keys=True):
        # Every op has a `runs` edge. Letting those shape the layout would hide the flow of data.
        style = "color=gray constraint=false" if relation == "runs" else f'label="{relation.replace("_", " ")}"'
        lines.append(f'"{source}" -> "{target}" [{style}];')
    return "\n".join([*lines, "}\n"]).encode()


def _dot_text(text: str) -> str:
    if len(text) > _LONGEST_LINE:
        text = text[:_LONGEST_LINE] + "..."
    # Graphviz expands HTML entities even in plain labels.
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def to_graphml(liveness: Liveness) -> bytes:
    """Written as text: networkx's writer builds an XML tree first, which takes gigabytes for a large run."""
    types: dict[str, str] = {}
    elements, names = [], _names(liveness)
    for node, data in liveness.graph.nodes(data=True):
        label = _label(data["record"], names.get(node))[0]
        values = {"kind": data["kind"], "label": label, **_attributes(data["record"])}
        for name in values.keys() - types.keys():
            types[name] = _GRAPHML_TYPES[type(values[name])]
        body = "".join(f'<data key="{name}">{_xml_text(value)}</data>' for name, value in values.items())
        elements.append(f'<node id="{node}">{body}</node>')
    for number, (source, target, relation) in enumerate(liveness.graph.edges(keys=True)):
        body = f'<data key="relation">{relation}</data>'
        elements.append(f'<edge id="e{number}" source="{source}" target="{target}">{body}</edge>')
    lines = [
        '<?xml version="1.0" encoding="utf-8"?>',
        '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">',
        '<key id="relation" for="edge" attr.name="relation" attr.type="string"/>',
        *(f'<key id="{name}" for="node" attr.name="{name}" attr.type="{types[name]}"/>' for name in sorted(types)),
        '<graph edgedefault="directed">',
        *elements,
        "</graph></graphml>\n",
    ]
    return "\n".join(lines).encode()


def _xml_text(value: str | int) -> str:
    return escape(value) if isinstance(value, str) else str(value).lower()


def _attributes(record: Record) -> dict[str, str | int]:
    """GraphML holds only scalars, and XML has no way to write a control character."""
    attributes: dict[str, str | int] = {}
    for name, value in msgspec.structs.asdict(record).items():
        if isinstance(value, Site):
            attributes[name] = printable(f"{value.file}:{value.line}")
        elif isinstance(value, tuple):
            attributes[name] = json.dumps(msgspec.to_builtins(value), separators=(",", ":"))
        elif value is not None and name != "id":
            attributes[name] = printable(value) if isinstance(value, str) else value
    return attributes


def _names(liveness: Liveness) -> dict[str, str]:
    """Those of the graphs and of the storages that have one, by node."""
    names = {f"storage:{key}": printable(names[0]) for key, names in storage_names(liveness.recording).items()}
    return names | {f"capture:{key}": label for key, label in graph_labels(liveness.recording.captures).items()}


def _label(record: Record, name: str | None) -> list[str]:
    match record:
        case Storage():
            lines = [f"storage {record.id}", f"{format_nbytes(record.nbytes)}, {record.origin}"]
            lines += [name] if name else []
            site = record.born_at
        case View():
            lines, site = [format_view(record)], record.made_at
        case Op():
            lines, site = [printable(record.name), f"step {record.step}"], record.site
        case Capture():
            lines, site = [name or ""], record.site
        case Pool():
            lines, site = [f"pool {record.id}", format_nbytes(usage.reserved_nbytes(record))], None
        case Holder():
            lines, site = [printable(record.path)], record.site
    return [*lines, format_site(site)] if site else lines
