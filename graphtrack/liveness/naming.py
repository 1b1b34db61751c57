"""What graphs and storages are called. Every report takes its names from here."""

import re
from collections import defaultdict
from itertools import zip_longest

from graphtrack.liveness.dataflow import is_born
from graphtrack.liveness.records import Capture, Hazard, Recording

_QUOTED = re.compile(r"`([^`\n]+)`")
_INDEX = re.compile(r"(\[[0-9]+\])")


def graph_names(captures: list[Capture]) -> dict[int, str]:
    """Map each capture's id to a name that no other graph has. A warm-up may have its graph's.

    Namesakes are told apart by the first input in which they differ, or else by a number.
    """
    names = {capture.id: capture.name for capture in captures}
    for group in _namesakes(captures, names):
        columns = zip_longest(*(capture.inputs for capture in group))
        differing = next((column for column in columns if len(set(column)) > 1), ())
        for capture, given in zip(group, differing, strict=False):
            if given is not None and capture.name.endswith(")"):
                names[capture.id] = f"{capture.name[:-1]}, {given})"
    for group in _namesakes(captures, names):
        for number, capture in enumerate(sorted(group, key=lambda capture: capture.id)[1:], 2):
            names[capture.id] += f" #{number}"
    return names


def _namesakes(captures: list[Capture], names: dict[int, str]) -> list[list[Capture]]:
    groups = defaultdict(list)
    for capture in captures:
        groups[names[capture.id], capture.warmup].append(capture)
    return [group for group in groups.values() if len(group) > 1]


def storage_names(recording: Recording) -> dict[int, list[str]]:
    """Map the ids of storages that have names to those: their holders now, then what a graph or a hazard knew."""
    found = defaultdict(list)
    views = {view.id: view for view in recording.views} if recording.holders else {}
    for holder in recording.holders:
        if not holder.path.endswith("._base"):
            found[views[holder.view].storage].append(holder.path)
    not_tensors = {c.name for c in recording.captures} | {op.name for op in recording.ops if recording.hazards}
    for hazard in recording.hazards:
        if hazard.storage is not None:
            headline = _QUOTED.findall(hazard.message.partition("\n")[0])
            found[hazard.storage] += [name for name in headline if name not in not_tensors][-1:]
    for storage in recording.storages:
        if storage.names:
            found[storage.id] += storage.names
    return {key: sorted(dict.fromkeys(names), key=obscurity) for key, names in found.items() if names}


def weight_groups(recording: Recording) -> dict[int, str]:
    """Map the id of each named storage that is older than the recording to its name, with `*` for indices that vary.

    So the layers of a model have one name between them: `model.layers[*].mlp.weight`.
    """
    names, alike = storage_names(recording), defaultdict[tuple[str, ...], dict[int, list[str]]](dict)
    for storage in recording.storages:
        if storage.id in names and not is_born(storage):
            parts = _INDEX.split(names[storage.id][0])
            alike[tuple(parts[::2])][storage.id] = parts
    groups: dict[int, str] = {}
    for members in alike.values():
        name = "".join(each[0] if len(set(each)) == 1 else "[*]" for each in zip(*members.values(), strict=True))
        groups |= dict.fromkeys(members, name)
    return groups


def obscurity(path: str) -> tuple[bool, bool]:
    """`engine.logits` says more than a helper's `x`, and either says more than a way through a closure."""
    return "<" in path or ".grad_fn" in path, path.isidentifier()


def quoted_names(hazard: Hazard) -> list[str]:
    """Return all that a hazard's message puts in backticks."""
    return _QUOTED.findall(hazard.message)
