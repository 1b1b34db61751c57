"""What a recorded call does with each storage. `capture`, its engines and `track()` decide by these answers.

They read the records and not the networkx object, which costs more to build than a capture may. Each takes the
recording of one call, and knows storages by their ids.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from graphtrack.liveness.planner import Lifetime
from graphtrack.liveness.records import Op, Recording, Storage, View
from graphtrack.liveness.spans import Spans

_BORN = ("intermediate", "output")


def is_born(storage: Storage) -> bool:
    """Whether the call allocated it."""
    return storage.origin in _BORN


def inputs(recording: Recording) -> set[int]:
    """The storages that were there before the call."""
    return {storage.id for storage in recording.storages if storage.origin not in _BORN}


def arguments(recording: Recording) -> dict[int, int]:
    """For each input that is an argument, or a storage of its own over an argument's bytes: that argument."""
    found: dict[int, int] = {}
    spans: dict[str, Spans[int]] = defaultdict(Spans)
    outside = [storage for storage in recording.storages if storage.origin not in _BORN]
    for storage in outside:
        if storage.origin == "input":
            found[storage.id] = storage.id
            spans[storage.device].paint(storage.address, storage.address + storage.nbytes, storage.id)
    for storage in outside if found else ():
        if (owner := spans[storage.device].at(storage.address)) is not None:
            found.setdefault(storage.id, owner)
    return found


def keepalive(recording: Recording) -> set[int]:
    """The inputs that a graph uses where they are, so that each must stay alive and in place."""
    return inputs(recording) - arguments(recording).keys()


def read(recording: Recording) -> set[int]:
    """The storages whose bytes an op reads."""
    storage_of = _storages_of(recording)
    return _with_arguments(recording, {storage_of[view] for op in recording.ops for view in op.reads})


def written(recording: Recording) -> set[int]:
    """The storages that are written in place: by an op other than the one that allocates them."""
    storage_of, born = _storages_of(recording), {s.id: s.born for s in recording.storages if is_born(s)}
    found = {storage_of[view] for op in recording.ops for view in op.writes if born.get(storage_of[view]) != op.step}
    return _with_arguments(recording, found)


def survivors(recording: Recording) -> set[int]:
    """The storages that the call allocated and that are still alive."""
    return {storage.id for storage in recording.storages if is_born(storage) and storage.died is None}


def escaping(recording: Recording) -> set[int]:
    """The storages that the call allocated and left with a holder: in its result, or in the program's state."""
    held = {holder.view for holder in recording.holders}
    return {view.storage for view in recording.views if view.id in held} - inputs(recording)


def lifetimes(storages: Iterable[Storage]) -> list[Lifetime]:
    """From each one's birth to its death, as eager has them."""
    return [Lifetime(s.born, sys.maxsize if s.died is None else s.died, s.nbytes) for s in storages]


def needed_ops(recording: Recording, ops: Sequence[Op], effects: Collection[int], results: set[int]) -> list[Op]:
    """Those of `ops` that `results` depend on. `effects` are the steps of ops that matter beyond what they write."""
    storage_of, needed, found = _storages_of(recording) if ops else {}, set(results), []
    for op in reversed(ops):
        if op.step in effects or any(storage_of[view] in needed for view in op.writes):
            needed.update(storage_of[view] for view in op.reads + op.writes + op.aliases)
            found.append(op)
    return found[::-1]


def live_ranges(recording: Recording, ops: Sequence[Op], first: set[int], last: set[int]) -> dict[int, Lifetime]:
    """When each storage's bytes matter, counted in `ops`: `first` are filled before them, and `last` read after."""
    if not (ops or first or last):
        return {}
    storage_of, nbytes = _storages_of(recording), {storage.id: storage.nbytes for storage in recording.storages}
    used = ([storage_of[view] for view in op.reads + op.writes + op.aliases] for op in ops)
    born, died = dict[int, int](), {}
    for at, storages in enumerate([first, *used, last]):
        for storage in storages:
            born.setdefault(storage, at)
            died[storage] = at + 1
    for view in recording.views:
        if view.storage in born:  # it may have been larger than it is at the end
            nbytes[view.storage] = max(nbytes[view.storage], end_nbytes(view))
    return {storage: Lifetime(born[storage], died[storage], nbytes[storage]) for storage in born}


def end_nbytes(view: View) -> int:
    last = view.offset + sum((size - 1) * stride for size, stride in zip(view.sizes, view.strides, strict=True))
    return 0 if 0 in view.sizes else (last + 1) * view.itemsize


def _storages_of(recording: Recording) -> dict[int, int]:
    return {view.id: view.storage for view in recording.views}


def _with_arguments(recording: Recording, storages: set[int]) -> set[int]:
    return storages | {argument for storage, argument in arguments(recording).items() if storage in storages}
