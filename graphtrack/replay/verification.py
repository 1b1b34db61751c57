"""`verify=N`: which calls of a graph run for real, and what those are compared with."""

from typing import Any

from graphtrack.replay.guards.conditions import MISS, guarded
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.plan.replay_plan import ReplayPlan
from graphtrack.replay.record.survey import Survey
from graphtrack.replay.record.transcript import Transcript

_REMEDY = "Something that it reads has no guard. Pass that value in, or call `reset()` after changing it."


class Verifier:
    """Of one graph."""

    def __init__(self, plan: ReplayPlan, recorded: Transcript, every: int, survey: Survey | None) -> None:
        self.survey = survey  # which says how a padded result is cut
        self._fits, self._in_place = guarded("fits", plan.guards, None), frozenset(plan.keepalive)
        self._recorded, self._every = recorded, every

    def is_due(self, calls: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call is the graph's, and is to run for real. The graph has had `calls` so far."""
        return (calls + 1) % self._every == 0 and self._fits(args, kwargs) is not MISS

    def difference(self, real: Transcript) -> Obstacle | None:
        found = real.difference(self._recorded, self._in_place)
        return None if found is None else Obstacle(found[0], _REMEDY, site=found[1])
