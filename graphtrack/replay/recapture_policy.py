"""The graphs of one signature, and the budget that decides when another is worth capturing."""

import collections
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphtrack.observe.source import Source, Variable
from graphtrack.replay.buckets import Padding
from graphtrack.replay.cached_graph import Graph
from graphtrack.replay.guards import fingerprint as marking
from graphtrack.replay.guards.exact import MISS, Reader
from graphtrack.replay.guards.fingerprint import Marks
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.warmup import Lessons, Warmup
from graphtrack.replay.state.slots import Kind, Slot, is_value
from graphtrack.replay.state.snapshot import Snapshot

_REMEMBERED = 256  # states, or values of one slot
_FREE_WASTE = 3  # captures that may go unused before more evidence is asked for
_CHANGES = 4  # of one slot, with no graph paying off in between


@dataclass(slots=True)
class State:
    """A state of the slots that has been warmed up."""

    warmup: Warmup
    sightings: int = 1
    graph: Graph | None = None  # the last one captured in it

    @property
    def is_warm(self) -> bool:
        """A graph that was captured here and then missed calls for another warm-up, unless it only lost its pool."""
        return self.graph is None or self.graph.only_lost_its_pool


@dataclass(slots=True)
class Rest:
    """While one slot gets a new value on every call, that slot is all that is looked at."""

    obstacle: Obstacle
    read: Callable[[tuple[Any, ...], dict[str, Any]], Hashable]
    seen: collections.OrderedDict[Hashable, int] = field(default_factory=collections.OrderedDict)


def remember(table: collections.OrderedDict[Any, Any], key: Any, value: Any, limit: int = _REMEMBERED) -> None:
    table[key] = value
    table.move_to_end(key)
    while len(table) > limit:
        table.popitem(last=False)


@dataclass(slots=True)
class Family:
    graphs: list[Graph] = field(default_factory=list)  # most recently used first
    states: collections.OrderedDict[int, State] = field(default_factory=collections.OrderedDict)
    last_marks: Marks = field(default_factory=dict)
    last_tensors: Marks = field(default_factory=dict)  # by path, even if the slot has held None since
    last_state: State | None = None  # if the last miss warmed it up
    changes: collections.Counter[str] = field(default_factory=collections.Counter)
    counters: dict[str, int] = field(default_factory=dict)  # paths that the call itself counts in: changes to allow
    recent: collections.deque[Graph] = field(default_factory=lambda: collections.deque(maxlen=12))
    captures: int = 0
    failures: int = 0
    last_failure: str = ""
    rest: Rest | None = None
    cause: str = ""  # of the next capture
    _credited: Graph | None = None

    @property
    def patience(self) -> int:
        """How often a state must have been met before it is captured. It doubles with each wasted capture."""
        enough = 3 if self.captures < 16 else 16
        wasted = sum(graph.replays < enough and not graph.only_lost_its_pool for graph in self.recent)
        return 1 if wasted <= _FREE_WASTE else 4 << (wasted - _FREE_WASTE)

    def is_resting(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.rest is None:
            return False
        value = self.rest.read(args, kwargs)
        if value is MISS:
            self.rest = None
            return False
        remember(self.rest.seen, value, count := self.rest.seen.get(value, 0) + 1)
        return count <= self.patience

    def visit(self, snapshot: Snapshot, lessons: Lessons, padding: Padding | None) -> State | None:
        """Note a call that no graph fits. Returns its state, if that has been met before."""
        if self.recent and self.recent[-1] is not self._credited and self.recent[-1].replays >= 3:
            self._credited = self.recent[-1]
            self.changes.clear()
            self.rest = None
        old, marks = self.last_marks, marking.marks_of(snapshot, lessons, padding)
        changed = marking.changed_paths(old, marks)
        if changed:
            self.cause = "; ".join(marking.describe_change(path, old[path], marks[path]) for path in changed[:3])
        state = self.states.get(digest_of(marks))
        if state is None and changed:
            slots = {slot.path: slot for slot in snapshot.slots}
            moved = {path for path in changed if self._count(slots[path], old[path], marks[path], snapshot, lessons)}
            if moved:
                lessons.loose |= moved
                marks = marking.marks_of(snapshot, lessons, padding)
                only_tensors = all(marks[path].kind is not Kind.IDENTITY for path in moved)
                if len(moved) == len(changed) and only_tensors and old.keys() == marks.keys() and self.last_state:
                    remember(self.states, digest_of(marks), state := self.last_state)
        self.last_marks, self.last_state = marks, None
        self.last_tensors |= {path: mark for path, mark in marks.items() if mark.kind is Kind.TENSOR}
        return state

    def note_warmup(
        self, state: State, before: Snapshot, after: Snapshot, lessons: Lessons, padding: Padding | None,
        is_born: Callable[[torch.UntypedStorage], bool],
    ) -> None:  # fmt: skip
        """File a warm-up under the state that it met, or if part of that went unseen, under the state that it left."""
        met, left = self.last_marks, marking.marks_of(after, lessons, padding)
        tensors = after.of_kind(Kind.TENSOR)
        made = {s.path for s in tensors if is_born(s.value.untyped_storage()) and not lessons.is_planned(s)}
        lessons.renewed |= {s.path for s in tensors if s.argument and is_born(s.value.untyped_storage())}
        if before.names_size == after.names_size or met.keys() == left.keys():
            for path in marking.changed_paths(met, left):
                if path in made and met[path][:2] == left[path][:2]:
                    lessons.loose.add(path)  # the call itself rebinds it
                elif met[path].counts and left[path].counts:
                    self.counters.setdefault(path, 2)
            now = marking.marks_of(before, lessons, padding)  # which tensors are staged may just have changed
            self.last_marks = met | {
                path: met[path]._replace(place=now[path].place) for path in now if now[path] != met[path]
            }
        else:
            self.last_marks = left
            if made:  # perhaps lazily, and then the next call takes a path that has not been warmed up
                return
        remember(self.states, digest_of(self.last_marks), state)
        self.last_state = state

    def _count(self, slot: Slot, old: marking.Mark, new: marking.Mark, snapshot: Snapshot, lessons: Lessons) -> bool:
        """Count a change of one slot. Returns whether the slot should be staged, or known by content, from now on."""
        path = slot.path
        self.changes[path] += 1
        old = self.last_tensors.get(path, old) if new.kind is Kind.TENSOR else old
        can_loosen = path not in lessons.loose and path not in lessons.pinned and slot.argument not in lessons.shared
        if old[:2] == new[:2] and can_loosen:
            lessons.renewed.add(path)
            if isinstance(slot.value, torch.nn.Parameter | torch.nn.Module):
                return self.changes[path] >= _CHANGES  # a few adapters in turn are better served by a graph each
            is_cheap = slot.kind is Kind.TENSOR and slot.argument and path not in lessons.written
            return self.changes[path] >= (1 if is_cheap or slot.key == "grad" else 2)
        if self.changes[path] >= self.counters.get(path, _CHANGES) and self.rest is None:
            self.rest = Rest(self._obstacle(slot, old, new), _reader(slot, snapshot))
            self.rest.seen[self.rest.read(snapshot.args.value, snapshot.kwargs.value)] = 1
        return False

    def _obstacle(self, slot: Slot, old: marking.Mark, new: marking.Mark) -> Obstacle:
        change = marking.describe_change(slot.path, old, new)
        if slot.path in self.counters:
            return Obstacle(f"it counts in Python ({change})", "Keep the count in a tensor, or outside the function.")
        remedy = "Keep it the same from call to call."
        if new.kind is Kind.VALUE:
            remedy = (
                "Hold the value in a tensor on the device and update that in place (an optimizer takes a tensor `lr`)."
            )
        elif new.kind is Kind.ARRAY:
            remedy = "Convert it with `torch.as_tensor` first, and compute on the tensor."
        elif new.kind is Kind.TENSOR:
            remedy = "Keep its shape and address fixed (a static cache), and its values on the device."
        return Obstacle(f"`{slot.path}` keeps changing ({change})", remedy)


def digest_of(marks: Marks) -> int:
    return hash(frozenset(marks.items()))


def _reader(slot: Slot, snapshot: Snapshot) -> Callable[[tuple[Any, ...], dict[str, Any]], Hashable]:
    read = Reader(source := Source("replay", args=Variable(), kwargs=Variable(), miss=MISS), snapshot)
    source.body.append(f"return {source.read(f'{source.constant(_token)}({read(slot)})')}")
    return source.build()


def _token(value: Any) -> Hashable:
    content = marking.content_of(value, valued=True)
    return content if is_value(value) or isinstance(content, tuple | int) else (content, id(value))
