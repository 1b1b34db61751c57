"""Hazards as they are found, and in words."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphtrack.checker.storage_table import TrackedStorage
from graphtrack.liveness.accesses import Access, Writer
from graphtrack.liveness.naming import obscurity
from graphtrack.liveness.records import HazardKind, Site
from graphtrack.liveness.text import format_nbytes, format_site, printable
from graphtrack.observe.holders import search
from graphtrack.observe.merge import held_storage
from graphtrack.observe.recorder import serial

Cause = Literal["missed_launch", "unfilled", "unhooked", "skipped", "doubled", "not_accumulated"]

_MOST_NAMES = 4
_REMEDIES: dict[HazardKind, str] = {
    "freed": "Keep the tensor alive for as long as the graph, or capture again.",
    "moved": "Give the tensor its full size before the capture and leave it there, or capture again.",
    "rebound": "Write the new values in place with `copy_`, or capture again.",
    "overwritten": (
        "Allocate lasting buffers before the capture. Clone an output before another graph of its pool replays,"
        "\nor give that graph a pool of its own."
    ),
    "not_captured": (
        "Join the stream to the capture with `stream.wait_stream(capturing)` before the op and"
        "\n`capturing.wait_stream(stream)` after it, or do the work before the capture."
    ),
}


class _Wording(NamedTuple):
    """For a cause that its kind's own words would not explain."""

    headline: str
    label: str  # of the access's line
    now: str  # and of the line that is running, if it is another
    remedy: str


_KEEP_GRADIENTS = (
    "Clear gradients with `zero_grad(set_to_none=False)`, or keep the graph's own and assign them to `.grad`"
    "\nafter each replay."
)
_CAUSES: dict[Cause, _Wording] = {
    "missed_launch": _Wording(
        "{op}{on_name} added nothing to {graph}, so it failed or ran on a stream that is not part of the capture.",
        "launched",
        "capture",
        "Launch on `torch.cuda.current_stream().cuda_stream`, and not on stream 0 or one that was looked up earlier.",
    ),
    "unfilled": _Wording(
        "{graph} would read {name}, which only {writer} fills, and that has never been replayed.",
        "captured",
        "replayed",
        "A capture runs nothing. Make lasting tensors before it, as a warm-up does, or replay that graph first.",
    ),
    "unhooked": _Wording(
        "{graph} would compute a gradient into a tensor that {name} no longer holds, and that nothing can read.",
        "captured",
        "replayed",
        _KEEP_GRADIENTS,
    ),
    "skipped": _Wording(
        "The optimizer would miss the gradient that {graph} computed into a tensor that {name} no longer holds.",
        "captured",
        "step",
        _KEEP_GRADIENTS,
    ),
    "doubled": _Wording(
        "{name} is a graph's own buffer, and its replay wrote over it. The new gradient would be added to itself.",
        "added",
        "",
        "Give `.grad` a tensor of its own before the first backward pass, or set it to `None` before each one.",
    ),
    "not_accumulated": _Wording(
        "{name} is the buffer of {graph}, so each replay since it was zeroed wrote over the gradient before it.",
        "captured",
        "step",
        "To add up gradients, give each parameter a `.grad` of zeros before the capture.",
    ),
}


@dataclass(slots=True)
class Violation:
    kind: HazardKind
    storage: TrackedStorage | None  # a launch that was missed may have none
    access: Access
    names: list[str] = field(default_factory=list)  # the paths that led to the tensor at capture, likeliest first
    note: str = ""
    writer: Writer | None = None
    cause: Cause | None = None

    def key(self) -> tuple[object, ...]:
        """Violations with one key are one mistake, however often it is made."""
        storage = None if self.kind == "not_captured" and self.cause != "unfilled" else self.access.storage
        return self.kind, self.cause, self.access.op, self.access.site, storage, self.writer and self.writer.site


def paths_by_storage() -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for link in search({}):
        if (storage := held_storage(link)) is not None:
            found.setdefault(serial(storage), []).append(link.path())
    for holders in found.values():  # a view's base is no second holder
        distinct = [path for path in dict.fromkeys(holders) if not path.endswith("._base")] or holders
        holders[:] = sorted(distinct, key=obscurity)
    return found


def quoted(names: list[str]) -> str:
    shown = ", ".join(f"`{printable(name)}`" for name in names[:_MOST_NAMES])
    return shown + (f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else "")


def _headline(violation: Violation, graph: str | None, name: str) -> str:
    access, writer = violation.access, violation.writer
    if violation.cause is not None:
        on_name, op = f" on {name}" if name.startswith("`") else "", f"`{printable(access.op)}`"
        parts = {"graph": graph, "name": name, "on_name": on_name, "op": op, "writer": writer and writer.graph}
        return _CAUSES[violation.cause].headline.format_map(parts)
    actor = graph or f"`{printable(access.op)}`"
    would = f"{actor} would {'write' if access.writes and not access.reads else 'read'}"
    if violation.kind == "freed":
        return f"{would} {name}, whose memory has been freed."
    if violation.kind == "moved":
        return f"{would} the old address of {name}, whose memory has moved."
    if violation.kind == "rebound":
        return f"{would} a tensor that {name} no longer holds."
    if writer is not None:
        culprit = str(writer.graph or "an eager op")
        return f"{would} {name}, whose bytes {'it' if culprit == graph else culprit} wrote over through another tensor."
    return f"`{printable(access.op)}` on {name} runs on a stream that is not part of the capture of {graph}."


def _rows(violation: Violation, graph: str | None, now: Site | None) -> list[tuple[str, Site | None, str]]:
    access, storage = violation.access, violation.storage
    tensor = f"{access.dtype}{list(access.sizes)}, {format_nbytes(access.end - access.start)}"
    label, last = ("captured", "replayed") if graph else ("read", "")
    if violation.cause is not None:
        _, label, last, _ = _CAUSES[violation.cause]
    elif violation.kind == "not_captured":
        label, last = "launched", "capture"
    rows = [(label, access.site, tensor if access.dtype else "")]
    is_dropped = violation.kind == "freed" or violation.cause in ("unhooked", "skipped")
    if storage is not None and is_dropped and storage.reference() is None:
        rows.append(("freed", storage.record.died_at, ""))
    elif storage is not None and violation.kind == "moved":
        rows.append(("moved", storage.moved_at, ""))
    elif violation.writer is not None:
        rows.append(("written", violation.writer.site, printable(violation.writer.op)))
    return [*rows, (last, now, "")] if last else rows


def format_rows(rows: list[tuple[str, Site | None, str]]) -> Iterator[str]:
    width = max(len(format_site(site)) for _, site, _ in rows)
    for label, site, extra in rows:
        text = printable(site.text) if site else ""
        yield f"  {label:9} {format_site(site):{width}}   {text}      {extra}".rstrip()


def describe(violations: list[Violation], graph: str | None, now: Site | None) -> str:
    """The first violation in full, and the others by name.

    `graph` is None for an eager op. `now` is the line of the replay, or of the start of a capture under way.
    """
    holders, first = paths_by_storage(), violations[0]
    held_by = holders.get(first.access.storage, [])
    names = list(dict.fromkeys(first.names + held_by)) if first.kind == "overwritten" else first.names or held_by
    lines = [_headline(first, graph, quoted(names[:1]) or "a nameless tensor")]
    lines += format_rows(_rows(first, graph, now))
    if len(names) > 1 and first.kind != "rebound":
        lines.append(f"  its other names: {quoted(names[1:])}")
    elif not first.cause and (former := [name for name in names[1:] if name not in held_by and "<" not in name]):
        lines.append(f"  it was also {quoted(former)}")
    if first.note:
        lines.append(f"  {first.note}")
    if first.kind == "rebound" and first.storage is not None and first.storage.reference() is not None:
        keeper = quoted(held_by) or "something that no Python path leads to"
        lines.append(f"  the old tensor is kept alive by {keeper}")
    elif first.kind == "moved":
        lines.append(f"  nothing keeps the old memory; the storage is held by {quoted(held_by) or 'no Python path'}")
    others = (other.names or holders.get(other.access.storage) for other in violations[1:])
    if named := [name for name in dict.fromkeys(known[0] for known in others if known) if name not in names]:
        lines.append(f"  the same goes for {quoted(named)}")
    return "\n".join([*lines, _CAUSES[first.cause].remedy if first.cause else _REMEDIES[first.kind]])
