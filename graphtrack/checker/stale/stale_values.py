"""A `stale` hazard as it is found, in words, and what silences it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal

from graphtrack.checker.hazards import format_rows, paths_by_storage, quoted
from graphtrack.errors import GraphtrackError
from graphtrack.liveness.records import HazardKind, Site
from graphtrack.liveness.text import format_site, printable

# The first four show when the program changes something, and the others when the graph replays a second time.
Cause = Literal["value", "length", "hook", "gradient", "advanced", "drawn", "rebinds", "initialises"]

_WORDS: dict[Cause, tuple[str, str]] = {
    "value": (
        "{graph} was captured with {name} = {then}, and that is now {now}.",
        "Keep the value in a device tensor and write it in place, or capture again.",
    ),
    "length": (
        "{graph} was captured with {name} = {then}, and that is now {now}.",
        "Capture again: a replay does the work for the items that were there.",
    ),
    "hook": (
        "{graph} was captured {now} in {name}, and a replay runs no Python.",
        "Set the hooks up before the capture, or capture again.",
    ),
    "gradient": (
        "{graph} was captured while {name} had no `grad`, and would leave out the one that it has now.",
        "Give every parameter a gradient before the capture, if only zeros, or capture again.",
    ),
    "advanced": (
        "{graph} would not advance {name}, as the captured code did{then}.",
        "Keep it in a device tensor and update that in place. If no op uses it, advance it beside each replay.",
    ),
    "drawn": (
        "{graph} would repeat what the captured code drew from {name} on the host.",
        "Draw on the device, or draw before each replay and write the result into a device tensor.",
    ),
    "rebinds": (
        "{graph} would start from the same tensor as last time, since the captured code rebound {name}.",
        "Write the new state in place with `copy_`.",
    ),
    "initialises": (
        "{graph} would reset {name}, which the optimizer made during the capture.",
        "Take one step before the capture, so that the optimizer has its state.",
    ),
}
_LINE = re.compile(r"(.+):([0-9]+)")
_WORD = re.compile(r"[^\W\d]\w*")


@dataclass(frozen=True, slots=True)
class StaleValue:
    kind: ClassVar[HazardKind] = "stale"

    cause: Cause
    path: str
    site: Site | None  # where it was read
    caller: Site | None  # the program's own line, which is another if `site` is in a library
    then: str = ""
    now: str = ""
    defined: Site | None = None  # of a hook
    storage: int | None = None  # of the gradient or the CPU tensor, which may have better names

    def key(self) -> tuple[object, ...]:
        return self.kind, self.cause, self.path, self.site


def describe_stale(found: list[StaleValue], graph: str | None, now: Site | None) -> str:
    """The first in full, and the others by name."""
    first, (headline, remedy) = found[0], _WORDS[found[0].cause]
    lines = [
        headline.format(graph=graph, name=quoted([first.path]), then=printable(first.then), now=printable(first.now))
    ]
    rows = [("read", first.site, "")]
    rows += [("captured", first.caller, "")] if first.caller not in (None, first.site) else []
    rows += [("hook", first.defined, "")] if first.defined else []
    lines += format_rows([*rows, ("replayed", now, "")])
    if first.storage is not None:
        held_by = paths_by_storage().get(first.storage, [])
        names = [name.removesuffix(".grad") if first.cause == "gradient" else name for name in held_by]
        if names := [name for name in names if name != first.path]:
            lines.append(f"  its other names: {quoted(names)}")
    if others := [path for path in dict.fromkeys(each.path for each in found) if path != first.path]:
        lines.append(f"  also stale: {quoted(others)}")
    choices = _WORD.findall(first.path)[-1:] + ([format_site(first.site)] if first.site == first.caller else [])
    return "\n".join([*lines, remedy, f"If it is meant, add {' or '.join(map(repr, choices))} to `ignore`."])


def parse_ignored(ignore: Iterable[str], stale: bool) -> tuple[str, ...]:
    rules = (ignore,) if isinstance(ignore, str) or not isinstance(ignore, Iterable) else tuple(ignore)
    for rule in rules:
        if not isinstance(rule, str) or not rule.strip():
            raise GraphtrackError(
                f"`ignore` takes names such as 'cache.length' and lines such as 'model.py:41', not {rule!r}."
            )
    if rules and not stale:
        raise GraphtrackError("`ignore` only silences `stale` hazards, and those are not switched on.")
    return rules


def is_ignored(found: StaleValue, rules: Iterable[str]) -> bool:
    return any(_names(rule, found.path) or _is_at(rule, found.site) or _is_at(rule, found.caller) for rule in rules)


def _names(rule: str, path: str) -> bool:
    """A name stands for whole steps of a path, and so also for all that lies behind them."""
    before, after = (r"(?<!\w)" if rule[0].isalnum() or rule[0] == "_" else ""), r"(?!\w)" if rule[-1] != "]" else ""
    return re.search(before + re.escape(rule) + after, path) is not None


def _is_at(rule: str, site: Site | None) -> bool:
    if site is None or (match := _LINE.fullmatch(rule)) is None or int(match[2]) != site.line:
        return False
    return site.file == match[1] or site.file.endswith("/" + match[1].removeprefix("./"))
