"""From what a user types to what a dump has: ids, names and lines, as any report or hazard prints them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness
from graphtrack.liveness.births import birth_sites
from graphtrack.liveness.naming import graph_names, quoted_names, storage_names
from graphtrack.liveness.records import Capture, Hazard, Op, Recording, Site, Storage
from graphtrack.liveness.text import printable

_LINE = re.compile(r"(.+):([0-9]{1,30})")


@dataclass(frozen=True, slots=True)
class Found:
    """With `graphs`, the storages are those that they use. `hazards` are those that have no storage to show them."""

    storages: list[Storage]
    graphs: list[Capture] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)


def look_up(liveness: Liveness, wanted: str | None) -> Found:
    """Return the closest kind of match, or with nothing to look for the live storages.

    Pinned storages come first, then those with a hazard, then live ones, each by size.
    Raises `GraphtrackError` if nothing matches.
    """
    if wanted is None:
        found = Found([storage for storage in liveness.storages if storage.died is None])
    elif number := re.fullmatch("(?:storage )?([0-9]{1,30})", wanted):
        found = Found([liveness.storage(int(number[1]))])
    else:
        matches = _matches(liveness.recording, wanted.strip().strip("`"))
        found = next((match for match in matches if match.storages or match.graphs or match.hazards), Found([]))
        if found == Found([]) and _LINE.fullmatch(wanted):
            raise GraphtrackError(f"no storage was made, used or freed at {printable(wanted)}; `summary` lists lines")
        if found == Found([]):
            raise GraphtrackError(f"no tensor's or graph's name contains {wanted!r}; give an id, FILE:LINE or a name")
    pinned, in_danger = {pin.storage.id for pin in liveness.pins()}, {hazard.storage for hazard in liveness.hazards}
    found.storages.sort(key=lambda s: (s.id not in pinned, s.died is not None, s.id not in in_danger, -s.nbytes))
    return found


def _matches(recording: Recording, wanted: str) -> Iterator[Found]:
    """Closest first: someone who asks for `x` means `x`, and not `context.mask`."""
    storage_of = {view.id: view.storage for view in recording.views}
    paths = [(key, name) for key, names in storage_names(recording).items() for name in names]
    paths += [(storage_of[holder.view], holder.path) for holder in recording.holders]
    labels = graph_names(recording.captures)

    def storages(ids: set[int | None]) -> list[Storage]:
        return [storage for storage in recording.storages if storage.id in ids]

    def named(fits: Callable[[str], bool]) -> Found:
        return Found(storages({key for key, name in paths if fits(name) or fits(printable(name))}))

    def used_by(fits: Callable[[Op], bool]) -> set[int | None]:
        return {storage_of[view] for op in recording.ops if fits(op) for view in op.reads + op.writes + op.aliases}

    def graphs(fits: Callable[[str], bool], *, warmups: bool = False) -> Found:
        chosen = [c for c in recording.captures if fits(labels[c.id]) or fits(printable(labels[c.id]))]
        chosen = [capture for capture in chosen if capture.warmup == warmups] or chosen
        ids = {capture.id for capture in chosen}
        return Found(storages(used_by(lambda op: op.capture in ids)), chosen)

    def hazards(fits: Callable[[Hazard], bool]) -> Found:
        chosen = list(filter(fits, recording.hazards))
        return Found(storages({hazard.storage for hazard in chosen}), [], [h for h in chosen if h.storage is None])

    yield named(wanted.__eq__)
    yield graphs(wanted.__eq__)
    yield graphs(lambda name: wanted in (f"warm-up of {name}", f"warm-up of `{name}"), warmups=True)
    yield graphs(lambda name: name.startswith((f"{wanted}(", f"{wanted}, line")))
    if line := _LINE.fullmatch(wanted):
        here, sites = _at(line[1], int(line[2])), birth_sites(recording)
        made: set[int | None] = {view.storage for view in recording.views if here(view.made_at)}
        yield Found(storages(made | {s.id for s in recording.storages if here(sites[s.id]) or here(s.died_at)}))
        yield Found(storages(used_by(lambda op: here(op.site))))
        yield hazards(lambda hazard: wanted in hazard.message.split())
    yield hazards(lambda hazard: wanted in quoted_names(hazard))
    part = re.compile(r"\[[0-9]+\]".join(map(re.escape, wanted.split("[*]"))))  # as tables join a model's layers
    yield named(lambda name: wanted in name or part.search(name) is not None)
    yield graphs(lambda name: wanted in name)
    # What a method knew as `self.cache` is `runner.cache` to its caller, and the other way round.
    root, dot, rest = wanted.partition(".")
    for find in (named, graphs) if dot else ():
        yield find(lambda name: name.endswith(f".{rest}") if root == "self" else name == f"self.{rest}")
    yield hazards(lambda hazard: any(wanted in name for name in quoted_names(hazard)))


def _at(file: str, line: int) -> Callable[[Site | None], bool]:
    end = "/" + file.replace("\\", "/").removeprefix("./").lstrip("/")
    return lambda site: site is not None and site.line == line and f"/{site.file}".replace("\\", "/").endswith(end)
