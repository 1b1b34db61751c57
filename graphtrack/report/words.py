"""Sentences that the terminal and the page share."""

from collections import Counter
from collections.abc import Sequence

from graphtrack.liveness.naming import graph_names
from graphtrack.liveness.queries import Pin
from graphtrack.liveness.records import Capture, Pool, Site, Storage
from graphtrack.liveness.text import format_nbytes, format_site, format_view, plural, printable
from graphtrack.liveness.waste import Cause, Waste

PIN_REMEDY = "A view keeps its whole storage alive. Keep a `.clone()` of the view instead, or drop it."
NO_HOLDER = "No Python name leads to it. C++ code, another thread or the graph itself may hold it."

_MOST_NAMES = 3
_CAUSES: dict[Cause, str] = {
    "rounding": "was never used: the allocator reserves whole segments ({segments})",
    "unseen": "is in segments where this dump has no storage: other graphs used them, or a library such as cuBLAS",
    "small_blocks": "is free at the peak in segments for blocks of up to 1 MiB, which larger blocks cannot use",
    "capture_order": "is in earlier graphs' segments, too small for a later graph's blocks. Capture the largest first",
    "gaps": "is free at the peak in blocks that were too small, or too far apart, for what came next",
}


def quoted(names: Sequence[str]) -> str:
    shown = ", ".join(f"`{printable(name)}`" for name in names[:_MOST_NAMES])
    return shown + (f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else "")


def describe_pin(pin: Pin) -> str:
    names = quoted(list(dict.fromkeys(reason.holder.path for reason in pin.reasons)))
    is_one = len(pin.reasons) == 1
    if not pin.reachable_nbytes:
        views = "a 0-sized view" if is_one else "0-sized views"
    else:
        views = f"a {format_view(pin.reasons[0].view)} view" if is_one else "views"
        times = pin.storage.nbytes // pin.reachable_nbytes
        views += f" of {format_nbytes(pin.reachable_nbytes)}: {times:,} times {'its' if is_one else 'their'} size"
    return f"{format_nbytes(pin.storage.nbytes)} is kept alive only by {names}, {views}"


def describe_waste(waste: Waste, pool: Pool) -> str:
    sizes = sorted(Counter(segment.nbytes for segment in pool.segments).items(), reverse=True)
    listed = ", ".join(f"{count} of {format_nbytes(nbytes)}" for nbytes, count in sizes[:_MOST_NAMES])
    segments = listed + (" and smaller ones" if len(sizes) > _MOST_NAMES else "")
    return f"{format_nbytes(waste.nbytes)} {_CAUSES[waste.cause].format(segments=segments)}."


def graph_count(captures: list[Capture]) -> int:
    return sum(not capture.warmup for capture in captures)


def describe_no_graphs(captures: list[Capture]) -> str | None:
    """For a run with no graphs, whose lack of hazards proves nothing."""
    if graph_count(captures):
        return None
    if captures:
        return f"This run has no graphs, only {plural(len(captures), 'warm-up')}. The wrapper's `explain()` says why."
    return "This run has no graphs, so nothing was checked. Start tracking before the capture, in the same process."


def born(storage: Storage) -> str:
    """The verb for a storage's first step. Of one that is older than the recording, only the first use is known."""
    return "made" if storage.born_at or storage.origin in ("intermediate", "output") else "first used"


def graph_labels(captures: list[Capture]) -> dict[int, str]:
    """Map each capture's id to its name as it is printed."""
    names = graph_names(captures)
    return {c.id: ("warm-up of " if c.warmup else "") + printable(names[c.id]) for c in captures}


def quote_site(site: Site | None) -> str:
    """Write a source line with its text, as `model.py:41  y = x * w`."""
    return f"{format_site(site)}  {printable(site.text)}" if site and site.text else format_site(site)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in text.split("\n"))
