"""Replays pay for watching and capturing. A call that they do not pay for runs as plain eager.

All of it is counted in calls and none by a clock, so ranks that make the same calls decide alike.
"""

import enum
from collections import Counter
from typing import Any

from graphtrack.replay.cache import NEW_SIGNATURE, Candidates, GraphCache
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.history import History
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.options import Options
from graphtrack.replay.recapture_policy import Backoff
from graphtrack.replay.record.warmup import Warmup
from graphtrack.replay.state.snapshot import Subject
from graphtrack.replay.traffic import MANY_MISSES, RecentMisses, Traffic

UNWATCHED = "while no graph was likely to pay"
# Host time, in eager calls. A replay earns up to one, and a warm-up or a capture comes on top of a walk.
WALK, WARM_UP, CAPTURE = 10, 30, 50
_OPS_TO_EARN_HALF = 16  # much of the cost is the same for any number of ops, and the gain is not
_EAGER_CALLS_TO_EARN_ONE = 16
_GRAPHS_ON_CREDIT = 12
_CALLS_TO_BORROW_ONE = 8  # for a rare signature, whose graph pays slowly
_PATIENCE = 8  # misses that a signature waits, once the credit is used up
_GUESSES = 4  # signatures that may be warmed up on first sight and not recur
_CALLS_TO_GUESS_AGAIN = 2048  # and twice as many each time
_FREE_EVICTIONS = 4
_LONG_DROUGHT = 512  # misses in a row with no replay between them
_MOST_NEW_IF_STRICT = 32  # signatures in a row
_WORTH_A_WARNING = 20  # signatures that have not recurred, or calls that ran eagerly for another reason
_FEW = 3
_MISSES_TO_SKIP, _MISSES_TO_SKIP_WITH_GRAPHS = 64, 256  # in a row, with none of them watched
_MOST_OPS_TO_SKIP = 300  # beside more, looking for a graph costs nothing to speak of
_SHAPES_NOTED = 64  # of so many new signatures, and from then on of one in so many


class Shortfall(enum.StrEnum):
    """Why a call is not watched."""

    NEW = "its shapes or modes seldom come back"
    UNPAID = "its replays have not paid for its captures"
    FULL = "more shapes or states take turns than it keeps graphs"


class Budget:
    """Of one dispatcher."""

    def __init__(self, subject: Subject, options: Options, history: History, cache: GraphCache) -> None:
        self._subject, self._options, self._history, self._cache = subject, options, history, cache
        self.can_pad = not subject.is_part
        self.shortfall: Shortfall | None = None  # at the last miss
        self._lost = Counter[Shortfall]()  # calls; for `NEW`, all those of signatures that have not recurred yet
        self._warmups = max(options.warmup, 1)
        self._price = self._warmups * (WALK + WARM_UP) + WALK + CAPTURE  # of one graph
        self._buckets = len(options.buckets.sizes) if options.buckets else 0  # the user has asked for those graphs
        self._guesses = 1 if subject.is_part else _GUESSES + self._buckets
        self._debt, self._worth = 0.0, 1.0  # the latter is what a replay earns
        self._calls, self._replays = history.calls, history.replays  # at the last miss
        self._next_guess = history.calls + _CALLS_TO_GUESS_AGAIN
        self._recent, self._drought = RecentMisses(), 0
        self._is_small, self._futile, self._futile_since = False, 0, history.replays  # plain calls in a row
        self.calls_to_skip = 0  # plain eager calls to make, before looking for a graph again
        self._skipped_for: Obstacle | None = None
        self._signatures = self._waiting = 0  # all that have missed, and those that have not recurred yet
        self._lost_caches = 0  # graphs in a row that ended with a cache, unpaid
        self._cause = ""  # of the capture that was last put off

    def spend(self, traffic: Traffic, cost: int) -> None:
        self._futile = 0
        self._debt += max(cost - traffic.prepaid, 0)
        traffic.prepaid = max(traffic.prepaid - cost, 0)

    def note_warmup(self, warmup: Warmup) -> None:
        self._worth = (warmup.op_count + 1) / (warmup.op_count + 1 + _OPS_TO_EARN_HALF)
        self._is_small = warmup.op_count < _MOST_OPS_TO_SKIP
        self.can_pad = not (self._subject.is_part or warmup.obstacles)

    def note_end(self, graph: CachedGraph) -> None:
        """Credit is for graphs that may yet pay, so what one has left unpaid counts twice."""
        if graph.obstacle is None and not graph.only_lost_its_pool:
            self._debt += (unpaid := max(self._price - graph.replays * self._worth, 0))
            if graph.addresses:
                self._lost_caches = self._lost_caches + 1 if unpaid else 0

    @property
    def loses_caches(self) -> bool:
        """Whether its graphs keep ending with their requests' caches, as those of its parts would if it were split."""
        return self._lost_caches >= _FEW and self._debt > 0 and not (self._subject.is_part or self._options.strict)

    def may_renew(self) -> bool:
        """A graph that only lost its pool, which is no fault of the traffic's."""
        return self._debt < (_GRAPHS_ON_CREDIT + self._options.max_graphs) * self._price

    def judge(
        self, candidates: Candidates, last: CachedGraph, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Shortfall | None:
        """Note a call that no graph fits. Returns why not to watch it. `last` is the graph that was replayed last."""
        traffic, calls, replays = candidates.traffic, self._history.calls, self._history.replays
        earned, passed = replays - self._replays, calls - self._calls
        self._calls, self._replays = calls, replays
        self._debt = max(self._debt - self._worth * (earned + (passed - earned) / _EAGER_CALLS_TO_EARN_ONE), 0)
        self._recent.note(traffic)
        traffic.latest.append(calls)
        self._drought = 0 if earned else self._drought + 1
        if earned:
            last.used_at = calls
        if calls >= self._next_guess:  # a growing cache, to split the call around, shows only so
            self._guesses, self._next_guess = max(self._guesses, _GUESSES), 2 * calls
        if traffic.misses == 1:
            self._signatures += 1
            self._waiting += 1
            if self._signatures <= _SHAPES_NOTED or not self._signatures % _SHAPES_NOTED:
                self._history.variation.note_call(self._subject, args, kwargs)
        self.shortfall = self._shortfall(candidates, traffic)
        if not traffic.has_recurred:
            self._lost[Shortfall.NEW] += 1
        if self.shortfall not in (None, Shortfall.NEW):
            self._lost[self.shortfall] += 1
            self._cause = candidates.policy.cause if candidates.is_watched else ""
        return self.shortfall

    def _shortfall(self, candidates: Candidates, traffic: Traffic) -> Shortfall | None:
        if traffic.misses > 1 and not traffic.has_recurred and (self._options.strict or self._recent.recurs(traffic)):
            self._waiting -= 1
            self._guesses += traffic.is_guess
            self._lost[Shortfall.NEW] -= traffic.misses - 1
            traffic.has_recurred = True
        if self._options.strict:
            return Shortfall.NEW if self._recent.new_in_a_row > _MOST_NEW_IF_STRICT else None
        if not traffic.has_recurred and (traffic.misses > 1 or not self._guesses):
            return Shortfall.NEW
        if not self._has_room(candidates):
            return Shortfall.FULL
        if not traffic.passes:
            if not self._can_pay(candidates):
                return Shortfall.UNPAID
            traffic.passes, traffic.waited = self._warmups + 3, 0
        traffic.passes -= 1
        if not traffic.has_recurred:
            self._guesses -= 1
            traffic.is_guess = True
        elif traffic.passes == self._warmups + 2:  # or shapes in turn would all be let in before any was captured
            self._debt += max(self._price - traffic.prepaid, 0)
            traffic.prepaid = self._price
        return None

    def _can_pay(self, candidates: Candidates) -> bool:
        """Past its credit, each two more graphs double the wait. So what repeats for long enough is always graphed."""
        traffic, over = candidates.traffic, self._debt / self._price - 2 * self._buckets
        backoff = candidates.policy.backoff if candidates.is_watched else None
        if traffic.has_recurred and (backoff.recent if backoff else self._recent).is_rare:
            return over + 1 <= min(self._calls * self._worth / _CALLS_TO_BORROW_ONE / self._price, _GRAPHS_ON_CREDIT)
        over -= _GRAPHS_ON_CREDIT
        is_steady = min(traffic.waited, self._recent.streak) * self._worth >= _LONG_DROUGHT
        return over < 0 or traffic.waited >= _PATIENCE << int(over / 2) or is_steady

    def _has_room(self, candidates: Candidates) -> bool:
        """If graphs are dropped as they come, shapes that take turns each lose theirs just before they need it."""
        if self._cache.evictions < _FREE_EVICTIONS or (oldest := self._cache.next_to_drop()) is None:
            return True
        if self._calls - oldest.used_at >= self._price * self._options.max_graphs:  # that pays for replacing them all
            return True
        if candidates.graphs:  # its misses may be of many states
            return min(self._drought, self._recent.streak) >= _LONG_DROUGHT
        latest = candidates.traffic.latest
        return len(latest) == MANY_MISSES and latest[0] > oldest.used_at

    def put_off(self) -> Shortfall:
        """Count a call that is not split, since that would pay no better."""
        self._lost[why := Shortfall.UNPAID] += 1
        self.shortfall = why
        return why

    def note_plain_call(self, backoff: Backoff | None = None) -> None:
        """After a long run of them with no sign of a repeat, only one call in about eight is looked at."""
        self._futile = self._futile + 1 if self._futile_since == self._history.replays else 1
        self._futile_since = self._history.replays
        self._history.time_no_call_before_a_replay()
        enough = _MISSES_TO_SKIP_WITH_GRAPHS if self._cache.has_graphs else _MISSES_TO_SKIP
        if self._futile < enough or not self._is_small or self._subject.is_part:  # the whole function skips for it
            return
        if self._futile > enough and (backoff.recent if backoff else self._recent).is_repeat:  # across skipped calls
            self._futile = enough - _MISSES_TO_SKIP // 2
        else:  # unevenly, so as not to keep in step with a cycle
            self.calls_to_skip, self._skipped_for = 4 + self._futile % 7, backoff.obstacle if backoff else None

    def skip(self) -> str | Obstacle:
        """Count one of `calls_to_skip`. Returns why it is eager."""
        self.calls_to_skip = max(self.calls_to_skip - 1, 0)
        if self._skipped_for is None and self.shortfall is not None:
            self._lost[self.shortfall] += 1
        return self._skipped_for or UNWATCHED

    # In words.

    def warn(self, whole: History) -> None:
        """Of the last miss, once. Not of a few shapes that wait their turn, nor of what could not be graphed anyway."""
        if (why := self.shortfall) is None or (whole.refused and not whole.captures):
            return
        is_lasting = (self._waiting if why is Shortfall.NEW else self._lost[why]) >= _WORTH_A_WARNING
        if is_lasting and whole.is_news("budget"):
            obstacle = self.obstacle(why)
            obstacle.warn(obstacle.describe(f"`{whole.name}` runs eagerly"))

    def problems(self) -> list[tuple[int, Obstacle]]:
        """With the calls that each has cost. A few shapes may come only once with nothing amiss."""
        lost = ((why, calls) for why, calls in self._lost.items() if why is not Shortfall.NEW or self._waiting > _FEW)
        return [(calls, self.obstacle(why)) for why, calls in lost]

    def obstacle(self, why: Shortfall) -> Obstacle:
        if why is Shortfall.UNPAID and self.loses_caches:
            remedy = "Give every request's cache the same size, such as the largest."
            return Obstacle(f"{why} (each request's cache needs graphs of its own)", remedy, is_general=True)
        variation = self._history.variation
        sizes, remedy = variation.describe(), variation.remedy()
        if sizes and not self.can_pad:
            remedy = "Pad to a few sizes before the call."
        if why is not Shortfall.NEW and self._cause and not (sizes and self._cause.startswith(NEW_SIGNATURE)):
            sizes, remedy = self._cause, "Keep that the same from call to call."
        if why is Shortfall.FULL:
            remedy += f" Or raise `max_graphs`, which is {self._options.max_graphs}."
        elif why is Shortfall.UNPAID:
            remedy += " With `strict=True` it captures whatever that costs."
        return Obstacle(why + f" ({sizes})" * bool(sizes), remedy, is_general=True)
