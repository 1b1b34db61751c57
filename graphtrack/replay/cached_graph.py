"""One entry of a wrapper's cache: a plan with its generated function, or a refusal."""

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from graphtrack.liveness.records import Capture
from graphtrack.liveness.text import format_site
from graphtrack.memory import TensorMeta
from graphtrack.observe.oplog import next_view_id
from graphtrack.observe.recorder import Recorder, next_step, serial
from graphtrack.observe.sites import user_site
from graphtrack.replay.guards.conditions import MISS, Run
from graphtrack.replay.guards.fingerprint import Digest
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.plan import wording
from graphtrack.replay.plan.replay_plan import ReplayPlan
from graphtrack.replay.record.survey import Survey
from graphtrack.replay.record.transcript import Transcript
from graphtrack.replay.runtime.address_swap import Hold
from graphtrack.replay.runtime.pool import Need


@dataclass(frozen=True, slots=True)
class Meta:
    """What a graph does with each tensor that goes in or comes out."""

    inputs: list[TensorMeta]
    outputs: list[TensorMeta]


@dataclass(slots=True)
class Baseline:
    """What `verify` compares a graph's real calls with."""

    fits: Run  # the graph's guards alone
    in_place: frozenset[int]  # the storages that the graph uses where they are
    transcript: Transcript
    survey: Survey | None  # which says how a padded result is cut
    verified_at: int = 0  # the graph's `replays` then


def never(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return MISS


class CachedGraph:
    """`run` checks the guards and replays, or returns `MISS`. With an `obstacle` it only checks: such calls are eager.

    It ends when one of the `watched` objects dies. `swap` tries to make a call fit, and says whether it did anything.
    """

    def __init__(
        self, run: Run = never, watched: Iterable[tuple[weakref.ref[Any], str]] = (), *, plan: ReplayPlan | None = None,
        swap: Run = never, recorder: Recorder | None = None, obstacle: Obstacle | None = None,
    ) -> None:  # fmt: skip
        self.run, self.swap, self.plan, self.obstacle, self._recorder = run, swap, plan, obstacle, recorder
        self.meta = Meta([i.meta for i in plan.inputs], [o.meta for o in plan.outputs]) if plan else Meta([], [])
        self.need, self.owner, self.groups = (
            (plan.need, plan.owner, plan.groups) if plan else (Need(), None, set[str]())
        )
        self.addresses = plan.addresses if plan else frozenset()
        self.holds: list[Hold] = []  # on its `addresses`, while a new cache is expected
        self.replays = 0
        self.used_at = 0  # the call of its wrapper that last replayed it, near enough
        self.baseline: Baseline | None = None
        self.ended: str | None = None  # why
        self.only_lost_its_pool = False  # so it can be captured again with no warm-up
        self.on_end: Callable[[str], None] | None = None
        self.differences: dict[str, Digest | None] = {}  # of its state from that of its wrapper's first graph
        self._watches = [self._watch(reference(), name) for reference, name in watched]

    def _watch(self, value: object, name: str) -> weakref.ref[Any] | None:
        graph = weakref.ref(self)

        def on_death(_: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
            if (alive := graph()) is not None and not is_exiting():  # at exit, modules' globals may be gone
                alive.end(f"{name} was freed at {format_site(user_site())}")

        return on_death(None) if value is None else weakref.ref(value, on_death)  # type: ignore[func-returns-value]

    def end(self, why: str, *, only_lost_its_pool: bool = False) -> None:
        """Safe on any thread and inside a finalizer: it only drops references."""
        if self.ended is None:
            self.ended, self.only_lost_its_pool = why, only_lost_its_pool
            self.run, self.swap, self.plan, self._recorder, self._watches = never, never, None, None, []
            self.baseline, self.holds = None, []
            if self.on_end is not None:
                self.on_end(why)

    @property
    def record(self) -> Capture | None:
        """What dumps have of it, until it ends."""
        return None if (recorder := self._recorder) is None else recorder.recording.captures[0]

    def recorders(self) -> list[Recorder]:
        """The capture's recorder, and one with the replays' outputs that are small views of large storages."""
        plan, captured, outputs = self.plan, self._recorder, Recorder()
        if plan is None or captured is None:
            return []
        recording = captured.recording
        recording.captures[0] = replace(recording.captures[0], replays=self.replays, plan=wording.describe(plan))
        for out in plan.copies_out:
            for storage in list(out.copies or ()):
                outputs.add_storage(storage, "output", next_step(), captured.watches[out.storage].record.born_at)
                views = (view for view in recording.views if view.storage == out.storage)
                outputs.recording.views += [replace(v, id=next_view_id(), storage=serial(storage)) for v in views]
        return [captured, outputs]
