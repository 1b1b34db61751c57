"""One captured graph, as its wrapper sees it."""

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from graphtrack.liveness.text import format_site
from graphtrack.memory import TensorMeta
from graphtrack.observe.oplog import next_view_id
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.observe.sites import user_site
from graphtrack.replay.guards.exact import MISS
from graphtrack.replay.obstacle import Obstacle

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True, slots=True)
class Meta:
    """What a graph does with each tensor that goes in or comes out."""

    inputs: list[TensorMeta]
    outputs: list[TensorMeta]


class Need(NamedTuple):
    """What a graph asks of its pool."""

    arena_nbytes: int = 0
    seed_nbytes: int = 0


def never(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return MISS


@dataclass(eq=False, slots=True, weakref_slot=True)
class Graph:
    """`run` checks the guards and replays, or returns `MISS`. It holds all of the graph's memory."""

    run: Run = never
    moor: Run | None = None  # moves a new cache to where the graph expects it; see `berths`
    obstacle: Obstacle | None = None  # if set, `run` only checks, and calls that pass run eagerly
    recorder: Recorder | None = None
    meta: Meta = field(default_factory=lambda: Meta([], []))
    need: Need = field(default_factory=Need)
    groups: frozenset[str] = frozenset()  # the process groups of its collectives, and of its backward's
    replays: int = 0
    ended: str | None = None  # why
    only_lost_its_pool: bool = False  # so it can be captured again with no warm-up
    counters: list[str] = field(default_factory=list)  # the paths of the numbers that the call changes
    # Replays' outputs that are small views of large storages, each with the serial number of its captured twin.
    partial_outputs: dict[weakref.ref[torch.UntypedStorage], int] = field(default_factory=dict)
    _watches: list[weakref.ref[Any]] = field(default_factory=list)

    def end(self, why: str, *, only_lost_its_pool: bool = False) -> None:
        """Safe on any thread and inside a finalizer: it only drops references."""
        if self.ended is None:
            self.ended, self.only_lost_its_pool = why, only_lost_its_pool
            self.recorder, self._watches = None, []
            self.run, self.moor = never, None

    def give_way(self, why: str) -> bool:
        """End for the sake of other graphs, to be captured again elsewhere. Returns whether it did.

        One with collectives stays: every rank must launch a graph from the same capture, and the cause may be local.
        """
        if not self.groups:
            self.end(why, only_lost_its_pool=True)
        return not self.groups

    def recorders(self) -> list[Recorder]:
        """The capture's recorder, and one with the partial outputs that are alive now."""
        captured, outputs = self.recorder, Recorder()
        if captured is None:
            return []
        captured.recording.captures[0].replays = self.replays
        for reference, twin in list(self.partial_outputs.items()):
            if (storage := reference()) is not None and (original := captured.find(twin)) is not None:
                outputs.storage(storage, "output").born_at = original.born_at
                views = (view for view in captured.recording.views if view.storage == twin)
                outputs.recording.views += [replace(v, id=next_view_id(), storage=serial(storage)) for v in views]
        return [captured, outputs]

    def end_with(self, objects: Iterable[tuple[object, str]]) -> None:
        """End when one of the objects dies. Each comes with its name."""
        graph = weakref.ref(self)

        def watch(value: object, name: str) -> weakref.ref[Any]:
            def on_death(_: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
                if (alive := graph()) is not None and not is_exiting():  # at exit, modules' globals may be gone
                    alive.end(f"{name} was freed at {format_site(user_site())}")

            return weakref.ref(value, on_death)

        self._watches += [watch(value, name) for value, name in objects]
