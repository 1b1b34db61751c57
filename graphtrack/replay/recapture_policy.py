"""For the calls of one signature: which states are warm, and when another capture is worth its cost."""

import collections
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphtrack.observe.source import Lookup
from graphtrack.replay import advice
from graphtrack.replay.buckets import Padding
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.guards import fingerprint
from graphtrack.replay.guards.conditions import MISS, guarded
from graphtrack.replay.guards.fingerprint import Fingerprint
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.lookups import Lookups
from graphtrack.replay.state.slots import Kind, Slot, is_value
from graphtrack.replay.state.snapshot import Snapshot
from graphtrack.replay.traffic import RecentMisses, Traffic

_REMEMBERED = 256  # states, or values of one slot
_FREE_WASTE = 3  # captures that may go unused before more evidence is asked for
_ATTEMPTS = 3  # captures that may fail in a row, if each teaches something
_CHANGES = 4  # of one slot, with no graph paying off in between
_PAID_OFF = 256  # replays
_STAGED_NBYTES = 4 << 30  # that may be copied in to save one capture
_FEWEST_REPLAYS = 16  # that such a copy is reckoned with, since it also takes memory
_PART_CHANGES = 2  # in a part, where giving up costs only the statements that read the slot


@dataclass(slots=True)
class WarmState:
    """A state of the slots that has been warmed up."""

    warmup: Warmup
    sightings: int = 1
    graph: CachedGraph | None = None  # the last one captured in it

    @property
    def is_warm(self) -> bool:
        """A graph that was captured here and then missed calls for another warm-up, unless it only lost its pool."""
        return self.graph is None or self.graph.only_lost_its_pool


@dataclass(slots=True)
class Backoff:
    """While one slot gets a new value on every call, that slot is all that is looked at."""

    obstacle: Obstacle
    read: Callable[[tuple[Any, ...], dict[str, Any]], Hashable]
    recent: RecentMisses = field(default_factory=RecentMisses)
    _seen: collections.OrderedDict[Hashable, Traffic] = field(default_factory=collections.OrderedDict)

    def note(self, value: Hashable) -> Traffic:
        remember(self._seen, value, traffic := self._seen.get(value) or Traffic())
        self.recent.note(traffic)
        return traffic


def remember(table: collections.OrderedDict[Any, Any], key: Any, value: Any, limit: int = _REMEMBERED) -> None:
    table[key] = value
    table.move_to_end(key)
    while len(table) > limit:
        table.popitem(last=False)


@dataclass(slots=True)
class RecapturePolicy:
    cause: str  # of the next capture
    states: collections.OrderedDict[int, WarmState] = field(default_factory=collections.OrderedDict)
    last_fingerprint: Fingerprint = field(default_factory=dict)
    last_tensors: Fingerprint = field(default_factory=dict)  # by path, even if the slot has held None since
    last_state: WarmState | None = None  # if the last miss warmed it up
    changes: collections.Counter[str] = field(default_factory=collections.Counter)
    counters: dict[str, int] = field(default_factory=dict)  # paths that the call itself counts in: changes to allow
    recent: collections.deque[CachedGraph] = field(default_factory=lambda: collections.deque(maxlen=12))
    captures: int = 0
    failures: int = 0
    last_failure: str = ""
    backoff: Backoff | None = None
    _credited: CachedGraph | None = None
    _floats: set[str] = field(default_factory=set)  # paths
    _rebound: dict[str, int] = field(default_factory=dict)  # the bytes of tensors that were replaced for good, by path

    @property
    def patience(self) -> int:
        """How often a state must have been met before it is captured. It doubles with each wasted capture."""
        enough = 3 if self.captures < 16 else 16
        wasted = sum(graph.replays < enough and not graph.only_lost_its_pool for graph in self.recent)
        return 1 if wasted <= _FREE_WASTE else 4 << (wasted - _FREE_WASTE)

    def backs_off(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Obstacle | None:
        """If the slot that keeps changing has a value that has not come back often enough."""
        if self.backoff is None or (value := self.backoff.read(args, kwargs)) is MISS:
            self.backoff = None
            return None
        traffic = self.backoff.note(value)
        traffic.has_recurred = traffic.has_recurred or self.backoff.recent.recurs(traffic)
        return None if traffic.has_recurred and traffic.misses > self.patience else self.backoff.obstacle

    def visit(self, snapshot: Snapshot, hints: Hints, padding: Padding | None) -> WarmState | None:
        """Note a call that no graph fits. Returns its state, if that has been met before."""
        if self.recent and self.recent[-1] is not self._credited and self.recent[-1].replays >= 3:
            self._credited = self.recent[-1]
            # A float that has a new value every few calls is no reason to capture, if the call can be split instead.
            kept = self._floats if hints.can_split and self._credited.replays < _PAID_OFF else set()
            # Nor is a tensor that is rebound every few calls, if copying it in costs less.
            budget_nbytes = _STAGED_NBYTES // max(self._credited.replays, _FEWEST_REPLAYS)
            kept = kept | self._rebound.keys() if sum(self._rebound.values()) <= budget_nbytes else kept
            self.changes = collections.Counter({path: self.changes[path] for path in kept})
            self.backoff = None
        known = set(hints.varying)
        hints.note_varying(snapshot)
        if varying := hints.varying - known:
            self.cause = f"`{min(varying)}` has another value, and is uploaded from now on"
        old, digests = self.last_fingerprint, fingerprint.fingerprint_of(snapshot, hints, padding)
        changed = fingerprint.changed_paths(old, digests)
        if changed and self.captures:  # until then, the cause is that the signature is new
            self.cause = "; ".join(fingerprint.describe_change(path, old[path], digests[path]) for path in changed[:3])
        state = self.states.get(_key(digests))
        if state is None and changed:
            slots = {slot.path: slot for slot in snapshot.slots}
            moved = {path for path in changed if self._count(slots[path], old[path], digests[path], snapshot, hints)}
            if moved:
                hints.loose |= moved
                digests = fingerprint.fingerprint_of(snapshot, hints, padding)
                only_tensors = all(digests[path].kind is not Kind.IDENTITY for path in moved)
                if len(moved) == len(changed) and only_tensors and old.keys() == digests.keys() and self.last_state:
                    remember(self.states, _key(digests), state := self.last_state)
        self.last_fingerprint, self.last_state = digests, None
        self.last_tensors |= {path: digest for path, digest in digests.items() if digest.kind is Kind.TENSOR}
        return state

    def note_warmup(
        self, state: WarmState, met: Fingerprint, before: Snapshot, after: Snapshot, hints: Hints,
        padding: Padding | None, is_born: Callable[[torch.UntypedStorage], bool],
    ) -> None:  # fmt: skip
        """File a warm-up under the state that it met, or if part of that went unseen, under the state that it left."""
        left = fingerprint.fingerprint_of(after, hints, padding)
        tensors = after.of_kind(Kind.TENSOR)
        made = {s.path for s in tensors if is_born(s.value.untyped_storage()) and not hints.is_planned(s)}
        hints.renewed |= {s.path for s in tensors if s.argument and is_born(s.value.untyped_storage())}
        if before.names_size == after.names_size or met.keys() == left.keys():
            for path in fingerprint.changed_paths(met, left):
                if path in made and met[path][:2] == left[path][:2]:
                    hints.loose.add(path)  # the call itself rebinds it
                elif met[path].counts and left[path].counts:
                    self.counters.setdefault(path, 2)
            now = fingerprint.fingerprint_of(before, hints, padding)  # which tensors are staged may just have changed
            self.last_fingerprint = met | {
                path: met[path]._replace(place=now[path].place) for path in now if now[path] != met[path]
            }
        else:
            self.last_fingerprint = left
            if made:  # perhaps lazily, and then the next call takes a path that has not been warmed up
                return
        if (known := self.states.get(key := _key(self.last_fingerprint))) is not None and known.graph is None:
            state.warmup.threads.update(known.warmup.threads)  # they warmed up side by side
        remember(self.states, key, state)
        self.last_state = state

    def note_capture(self, graph: CachedGraph) -> None:
        self.recent.append(graph)
        self.captures += 1
        self.counters |= {store.path: 1 for store in (graph.plan.stores if graph.plan else ()) if store.counts}

    def gives_up(self, obstacle: Obstacle) -> bool:
        """Note a failed capture. Returns whether such calls are to be refused from now on."""
        self.failures += 1
        is_new, self.last_failure = self.failures < 2 or obstacle.cause != self.last_failure, obstacle.cause
        return not (obstacle.retry and self.failures < _ATTEMPTS and is_new)

    def _count(
        self, slot: Slot, old: fingerprint.Digest, new: fingerprint.Digest, snapshot: Snapshot, hints: Hints
    ) -> bool:
        """Count a change of one slot. Returns whether the slot should be staged, or known by content, from now on."""
        path = slot.path
        self.changes[path] += 1
        if path not in self.counters and (history := _history_at(slot, old, new)):
            hints.names.lazy.note_growth(history.path)
        self._floats |= {path} if isinstance(slot.value, float) else set()
        old = self.last_tensors.get(path, old) if new.kind is Kind.TENSOR else old
        can_loosen = path not in hints.loose and path not in hints.pinned and slot.argument not in hints.shared
        if old[:2] == new[:2] and can_loosen:
            hints.renewed.add(path)
            if slot.kind is Kind.TENSOR and not hints.is_cache(slot) and not self._may_return(slot):
                self._rebound[path] = slot.value.nbytes
            if isinstance(slot.value, torch.nn.Parameter | torch.nn.Module):
                return self.changes[path] >= _CHANGES  # a few adapters in turn are better served by a graph each
            is_cheap = slot.kind is Kind.TENSOR and slot.argument and path not in hints.written
            return self.changes[path] >= (1 if is_cheap or slot.key == "grad" else 2)
        is_new_number = hints.subject.is_part and new.kind is not Kind.IDENTITY and not isinstance(slot.value, bool)
        is_restless = isinstance(slot.value, float) and not self.captures  # it has not stood still for one capture
        allowed = (1 if is_restless else _PART_CHANGES) if is_new_number else _CHANGES
        if self.changes[path] >= self.counters.get(path, allowed) and self.backoff is None:
            self.backoff = Backoff(
                self._obstacle(slot, old, new, hints), guarded("read", (), Lookup(_token, (Lookups(snapshot)[slot],)))
            )
            self.backoff.note(self.backoff.read(snapshot.args.value, snapshot.kwargs.value))
        return False

    def _may_return(self, slot: Slot) -> bool:
        """Weights that were swapped out, and whose graph lives on."""
        return isinstance(slot.value, torch.nn.Parameter) and bool(self.recent) and self.recent[-1].ended is None

    def _obstacle(self, slot: Slot, old: fingerprint.Digest, new: fingerprint.Digest, hints: Hints) -> Obstacle:
        change, codes = fingerprint.describe_change(slot.path, old, new), list(hints.names.codes.values())
        if slot.path in self.counters:
            remedy = advice.for_counter(slot, codes)
            return Obstacle(f"it counts in Python ({change})", remedy, path=slot.path)
        has_other_shape = fingerprint.in_words(old) != fingerprint.in_words(new)
        is_by_value = slot.path in hints.valued and old.content != new.content
        remedy = advice.for_changing(slot, codes, has_other_values=is_by_value, has_other_shape=has_other_shape)
        change = change.removeprefix(f"`{slot.path}` ").removeprefix("changed ")
        change = change if change.startswith("from ") else f"it {change}"
        return Obstacle(f"`{slot.path}` keeps changing ({change})", remedy, path=slot.path)


def _history_at(slot: Slot, old: fingerprint.Digest, new: fingerprint.Digest) -> Slot | None:
    """The container of the program's state, if this change is one that adding to it makes."""
    if slot.argument and not any(above.kind is Kind.OBJECT for above in slot.ancestors()):
        return None
    if slot.parent is not None and type(slot.parent.value) is collections.deque and slot.kind is Kind.VALUE:
        return slot.parent  # a full one keeps its length
    lengths: Any = old.content, new.content
    is_container = old.kind is new.kind and new.kind in (Kind.SEQUENCE, Kind.DICT, Kind.SET)
    return slot if is_container and lengths[0] < lengths[1] else None


def _key(digests: Fingerprint) -> int:
    return hash(frozenset(digests.items()))


def _token(value: Any) -> Hashable:
    content = fingerprint.content_of(value, valued=True)
    return content if is_value(value) or isinstance(content, tuple | int) else (content, id(value))
