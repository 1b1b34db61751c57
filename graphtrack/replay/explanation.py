"""`explain()`: whether it helped, then the problems, worst first, and then the graphs."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from graphtrack.liveness.text import format_nbytes, plural, printable
from graphtrack.replay.cache import EVICTED, RESET
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.disabling import DISABLED
from graphtrack.replay.dispatch import Dispatcher
from graphtrack.replay.graph_listing import list_graphs
from graphtrack.replay.history import IN_PARTS, History
from graphtrack.replay.plan import wording
from graphtrack.replay.runtime.pool import ReplayPool, held_nbytes
from graphtrack.replay.split.parts import TOO_SMALL
from graphtrack.replay.split.splitter import Splitter

_FEW = 3  # entries of a list that are shown
_PARTS, _WIDTH = 10, 160  # lines, and characters
_KEEP_TENSOR = "\nIf that goes on, keep one tensor and write to it with `copy_`."
_KEEP_CACHE = "\nGive each request's cache the same size (for `generate`, pass `max_cache_len`)."


@dataclass(frozen=True, slots=True)
class Explanation:
    """Of a function whose lock is held."""

    dispatcher: Dispatcher
    splitter: Splitter | None
    family: list[Dispatcher]  # with those of its parts and backwards

    @property
    def graphs(self) -> list[CachedGraph]:
        return [graph for each in self.family for graph in each.cache.graphs()]

    @property
    def history(self) -> History:
        return self.dispatcher.history

    @property
    def pools(self) -> set[ReplayPool]:
        return {plan.pool for graph in self.graphs if (plan := graph.plan) is not None}

    def summary(self, *, full: bool) -> list[str]:
        self.history.events.log_drops()
        stats, facts = self.history.stats, filter(None, (self._ops(), self._memory(), *self._times()))
        disabled = stats.calls - (calls := _enabled_calls(self.history))
        others = f", and {disabled:,} more with graphs disabled" * bool(disabled)
        return [
            printable(f"`{self.history.name}`: {plural(calls, 'call')}, {stats.replays:,} replayed ")
            + f"({_share(stats.replays, calls)}, {plural(stats.captures, 'capture')}), "
            + f"{stats.eager_calls - disabled:,} eager{others}.",
            *(f"  {fact}" for fact in facts),
            *_section("Problems:", self._problems(), None if full else _FEW),
        ]

    def details(self, *, full: bool) -> list[str]:
        history, last = self.history, self.dispatcher.last.plan
        eager = [f"{calls:,} {why}" for why, calls in history.eager.most_common()]
        captures = list(history.events.captures)
        parts = self.splitter.explain() if self.splitter else []
        title = f"Parts, in {plural(history.stats.split_calls, 'split call')}:"
        if not history.stats.split_calls:
            title = "Parts, none of which has had a graph:"
            parts *= full or history.eager[IN_PARTS] >= history.replays  # or else it fits one graph after all
        if not full:
            captures = [f"... {len(captures) - _FEW:,} earlier"] * bool(captures[_FEW:]) + captures[-_FEW:]
            parts = sorted(parts, key=lambda part: part.endswith(TOO_SMALL.cause)) if parts[_PARTS:] else parts
            captures, parts = [*map(_shortened, captures)], [*map(_shortened, parts)]
        return [
            *_section("Graphs:", list_graphs(self.dispatcher.cache.graphs(), history.first_state, full=full)),
            *_section("The last replay's plan:", wording.describe(last) if last else ()),
            *_section(title, parts, None if full else _PARTS),
            *_section("Captures:", captures),
            *_section("Eager calls:", eager, None if full else 2 * _FEW),
        ]

    def _ops(self) -> str:
        stats, plan, calls = self.history.stats, self.dispatcher.last.plan, _enabled_calls(self.history)
        if not stats.split_calls:
            each = f"; the last replay had {wording.op_count(plan):,}, all in one graph" if plan else ""
            return f"ops: about {_share(stats.replays, calls)} ran in graphs{each}" if stats.replays else ""
        if self.splitter is None or self.splitter.op_counts is None:
            last = f"; its last call had {self.splitter.graphed_ops:,} in graphs" if self.splitter else ""
            return f"ops: the eager ones are not counted until the split has settled{last}"
        graphed, total = self.splitter.op_counts
        replayed = stats.replays - stats.split_calls * (1 - graphed / max(total, 1))
        return (
            f"ops: about {_share(replayed, calls)} ran in graphs; "
            f"a split call has {graphed:,} of {plural(total, 'op')} in graphs ({_share(graphed, total)})"
        )

    def _memory(self) -> str:
        if not (pools := self.pools):
            return ""
        own = set(self.graphs)
        is_shared = any(graph not in own and graph.ended is None for pool in pools for graph in list(pool.graphs))
        shared = ", shared with other wrappers" * is_shared
        return f"memory: {format_nbytes(held_nbytes(pools))} for {plural(len(own), 'graph')}{shared}"

    def _times(self) -> Iterable[str]:
        timings = self.history.events.timings
        if timings.phases:
            warming, capturing = (_duration(timings.spent_seconds[phase]) for phase in ("warm-up", "capture"))
            yield f"start-up: {warming} warming up, {capturing} capturing"
        if (replay := timings.typical_seconds("replay")) is None:
            return
        lead = f"host time, not the device's: {_duration(replay)} a replay"
        if (eager := timings.typical_seconds("disabled")) is not None:
            yield f"{lead}, {_duration(eager)} an eager call with graphs disabled"
            if eager > replay:
                needed = math.ceil(sum(timings.spent_seconds.values()) / (eager - replay))
                yield f"  Where the host is what a call waits for, {plural(needed, 'replay')} would repay the start-up."
        elif (warmup := timings.typical_seconds("warm-up")) is not None:
            yield f"{lead}, {_duration(warmup)} a warm-up, which is far slower than an eager call"
            yield "  To time eager calls, make a few under `graphtrack.disabled()`."
        if (plan := self.dispatcher.last.plan) is not None and plan.checked and plan.pool.cuda:
            yield "  A replay waits for the device, to read its checks. A distribution takes `validate_args=False`."

    def _problems(self) -> list[str]:
        """Each is weighed in the calls that it cost."""
        history, variation = self.history, self.history.variation
        found: list[tuple[float, str]] = [
            (calls, f"{plural(calls, 'call')} ran eagerly: {why}") for why, calls in history.refused.items()
        ]
        refused = Counter[str]()
        for backward in (each for each in self.family if not (each.history.is_whole or each.subject.is_part)):
            refused.update(dict(backward.history.refused))  # whose lock is not held
        found += [(calls, f"{plural(calls, 'backward')} ran eagerly: {why}") for why, calls in refused.items()]
        found += [(history.stats.calls, message) for message in history.warnings]
        for calls, obstacle in self.dispatcher.budget.problems():
            found.append((calls, obstacle.at(None).describe(f"{plural(calls, 'call')} ran eagerly")))
        for cause, drops in history.events.drops.items():
            remedy = ""
            if cause.startswith(EVICTED):
                remedy = f"\nPass `max_graphs={self.dispatcher.options.max_graphs + drops}` to keep them all."
                if (sizes := variation.describe()) and self.dispatcher.budget.can_pad:
                    remedy += printable(f" Or have fewer: {sizes}.") + f"\n{printable(variation.remedy())}"
            elif "was freed" in cause:
                remedy = _KEEP_CACHE if re.match(r"`[^`]*(cache|past_key)", cause) else _KEEP_TENSOR
            if cause != RESET:  # a warm-up and a capture each
                lead = f"{drops:,} graphs were dropped, each" if drops > 1 else "1 graph was dropped,"
                found.append((2 * drops, f"{lead} since {cause}.{remedy}".rstrip()))
        for share, text in self.splitter.problems if self.splitter else ():
            found.append((share * history.stats.split_calls, text))
        return [text for _, text in sorted(found, key=lambda problem: -problem[0])]


def total(histories: list[History], pools: set[ReplayPool]) -> str:
    """The first line of a report on several wrappers."""
    calls, replays = sum(map(_enabled_calls, histories)), sum(each.replays for each in histories)
    seconds = sum(sum(each.events.timings.spent_seconds.values()) for each in histories)
    return (
        f"{plural(len(histories), 'wrapper')}: {plural(calls, 'call')}, {replays:,} replayed "
        f"({_share(replays, calls)}); {format_nbytes(held_nbytes(pools))} held; {_duration(seconds)} of start-up."
    )


def _enabled_calls(history: History) -> int:
    return history.calls - history.eager[DISABLED]


def _section(title: str, entries: Iterable[str], most: int | None = None) -> list[str]:
    entries = list(entries)
    if most is not None and entries[most + 1 :]:
        entries[most:] = [f"... {len(entries) - most:,} more, in `explain(full=True)`"]
    return [title, *("  " + re.sub("\n *", "\n    ", entry) for entry in entries)] if entries else []


def _shortened(entry: str) -> str:
    """A segment is named after each function that it crosses, the outermost last."""
    name = re.split(r": |\(", entry)[0]
    *inner, outermost = name.split(" and ")
    if inner[1:]:
        entry = f"{outermost} and {len(inner)} more{entry.removeprefix(name)}"
    return entry if len(entry) <= _WIDTH else entry[: _WIDTH - 4].rpartition(" ")[0] + " ..."


def _share(part: float, whole: int) -> str:
    """Only all is 100%."""
    return f"{min(part / max(whole, 1), 1 if part == whole else 0.99):.0%}"


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"
