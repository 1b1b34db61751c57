"""Decides what to do with a call that the last graph did not fit: replay another, warm up, capture, or run eagerly."""

import collections
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphtrack.compat import modes
from graphtrack.errors import GraphtrackError, GraphtrackWarning, UncapturableError
from graphtrack.liveness import Liveness
from graphtrack.liveness.text import printable
from graphtrack.memory import deferred
from graphtrack.memory.collector import uncollected
from graphtrack.observe import merge
from graphtrack.observe.recorder import Recorder, next_id, serial
from graphtrack.replay import interrupts, signature
from graphtrack.replay.buckets import Padding
from graphtrack.replay.cached_graph import Graph
from graphtrack.replay.guards.exact import MISS
from graphtrack.replay.history import History
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.options import Options
from graphtrack.replay.pipeline import capture_graph, refusal
from graphtrack.replay.recapture_policy import Family, State
from graphtrack.replay.record import rules
from graphtrack.replay.record.capture import Job
from graphtrack.replay.record.observers import WarmupObserver
from graphtrack.replay.record.warmup import Lessons, Warmup, mark_outputs, note_writes, warm_up
from graphtrack.replay.runtime.pool import shrink_pools
from graphtrack.replay.state.snapshot import Snapshot, Subject

_NEW_SIGNATURES = 32  # in a row, before new ones stop being observed
_ATTEMPTS = 3


@dataclass(slots=True)
class _Call:
    """The caller's arguments, and those that the function sees, which differ if they are padded."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    padding: Padding | None
    family: Family
    snapshot: Snapshot

    def unpad(self, result: Any, padding: Padding, observer: WarmupObserver) -> Any:
        """After a warm-up on padded copies: pass its writes on to the real arguments, and cut its result."""
        copies = [slot.value for slot in self.snapshot.padded(padding)]
        for key, copy in zip(padding.fills, copies, strict=True):
            if serial(copy.untyped_storage()) in observer.written:
                real = self.kwargs[key] if isinstance(key, str) else self.args[key]
                real.copy_(copy.narrow(padding.buckets.dim, 0, padding.rows))
        own = {serial(copy.untyped_storage()) for copy in copies}
        return padding.cut(result, lambda t: observer.is_born(s := t.untyped_storage()) or serial(s) in own)


class Selector:
    """Not thread-safe: its wrapper holds a lock."""

    def __init__(self, subject: Subject, options: Options, graph_backward: Callable[..., Any]) -> None:
        self.subject, self.options = subject, options
        self.history = History(subject.name)
        self.last = Graph()
        self._graph_backward = graph_backward
        self._lessons = Lessons(subject, options.shared)
        self._families: collections.OrderedDict[signature.Signature, Family] = collections.OrderedDict()
        self._graphs: dict[Graph, None] = {}  # least recently used first
        self._warmed: Recorder | None = None
        self._new_signatures = 0
        self._token = object()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and self._graphs:  # at exit this module's globals may be gone
            self.reset()

    def reset(self) -> None:
        for graph in list(self._graphs):
            graph.end("it was reset")
        self._graphs, self._warmed, self._new_signatures = {}, None, 0
        self._families.clear()
        self._lessons = Lessons(self.subject, self.options.shared)
        shrink_pools()

    def graphs(self) -> list[Graph]:
        return [graph for graph in self._graphs if graph.ended is None and graph.obstacle is None]

    def liveness(self) -> Liveness:
        recorders = [self._warmed] if self._warmed else []
        recorders += [recorder for graph in self.graphs() for recorder in graph.recorders()]
        return merge.liveness(recorders, {self.subject.name: self.subject.function})

    # One call.

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, insist: bool = False) -> Any:
        """With `insist`, a warm state is captured whatever the budget says."""
        deferred.flush()
        padding = self._padding(args, kwargs)
        key = signature.signature(args, kwargs, padding)
        if (family := self._families.get(key)) is None:
            family = self._new_family(key)
            if self._new_signatures > _NEW_SIGNATURES:
                cause = f"more than {_NEW_SIGNATURES} calls in a row had new shapes or modes"
                return self.run_eagerly(args, kwargs, Obstacle(cause, "Pad them to a few sizes, with `buckets=`."))
        else:
            self._families.move_to_end(key)
            self._new_signatures = 0
        moored = (graph for graph in family.graphs if graph.moor is not None and graph.moor(args, kwargs))
        for graph in itertools.chain(family.graphs, moored):
            if (result := graph.run(args, kwargs)) is not MISS:
                self._touch(family, graph)
                if graph.obstacle is not None:
                    return self.run_eagerly(args, kwargs, graph.obstacle)
                return self._replayed(graph, result)
        self._forget_ended(family)
        if not insist and family.is_resting(args, kwargs) and family.rest is not None:
            return self.run_eagerly(args, kwargs, family.rest.obstacle, once="budget")
        seen = padding.pad(args, kwargs) if padding else (args, kwargs)
        with interrupts.Held():
            return self._miss(_Call(args, kwargs, padding, family, self._lessons.snapshot(*seen)), insist)

    def _miss(self, call: _Call, insist: bool) -> Any:
        family = call.family
        if call.snapshot.obstacle is not None:
            return self.run_eagerly(call.args, call.kwargs, call.snapshot.obstacle)
        was_resting = family.rest is not None
        state = family.visit(call.snapshot, self._lessons, call.padding)
        if family.rest is not None and not was_resting and not insist:
            return self.run_eagerly(call.args, call.kwargs, family.rest.obstacle, once="budget")
        if state is None or not state.is_warm or not state.warmup.suffices(self.options.warmup):
            if insist:
                raise GraphtrackError(
                    f"`{self.subject.name}` was replayed in a checkpointed forward, and that graph is gone or no "
                    f"longer fits ({family.cause}). Reset it, or change what it reads, only after the backward."
                )
            return self._warm_up(call, state)
        if state.sightings < family.patience and not insist and state.graph is None:
            state.sightings += 1
            cause = f"its captures are seldom used again ({family.cause})"
            return self.run_eagerly(call.args, call.kwargs, Obstacle(cause, _SELDOM), once="budget")
        return self._capture(call, state)

    def _warm_up(self, call: _Call, state: State | None, why: str = "to warm up") -> Any:
        self.history.ran_eagerly(why)
        result, warmup, observer = warm_up(self._lessons, call.snapshot)
        if state is not None and state.is_warm:
            warmup.count += state.warmup.count
            warmup.threads |= state.warmup.threads
        self._note_warmup(call, warmup, observer)
        if call.padding is not None:
            result = call.unpad(result, call.padding, observer)
        mark_outputs(observer.recorder)
        self._warmed = observer.recorder
        return result

    @uncollected()
    def _note_warmup(self, call: _Call, warmup: Warmup, observer: WarmupObserver) -> None:
        lessons, before = self._lessons, call.snapshot
        after = lessons.snapshot(before.args.value, before.kwargs.value)
        for snapshot in (before, after):
            note_writes(lessons, snapshot, observer)
        if after.obstacle is None:
            call.family.note_warmup(State(warmup), before, after, lessons, call.padding, observer.is_born)

    def _capture(self, call: _Call, state: State) -> Any:
        family = call.family
        job = Job(self._lessons, state.warmup, call.snapshot, call.padding, self._token, self._graph_backward)
        if state.graph is not None and state.graph.ended:
            family.cause = state.graph.ended
        try:
            captured = capture_graph(job)
        except Obstacle as error:
            obstacle = error.bare()
        except GraphtrackError:
            raise
        except RuntimeError as error:  # out of memory, most likely, while making room
            obstacle = rules.failed(error)
        else:
            graph = state.graph = captured.graph
            if (result := graph.run(call.args, call.kwargs)) is not MISS:
                self._adopt(family, graph)
                self.history.captured(family.cause)
                self._replayed(graph, result)
                self._dump()
                if captured.rescue is not None:
                    graph.end("it kept a tensor out of sight")
                    self._note_failure(call, captured.rescue())
                else:
                    family.failures = 0
                return result
            graph.end("its guards failed at once")
            obstacle = Obstacle("something that it reads changes by itself", "Pass that value in.", retry=True)
        if self._note_failure(call, obstacle):
            return self.run_eagerly(call.args, call.kwargs, obstacle)
        call.snapshot = self._lessons.snapshot(call.snapshot.args.value, call.snapshot.kwargs.value)
        family.visit(call.snapshot, self._lessons, call.padding)
        return self._warm_up(call, None, f"to warm up again, since {obstacle.cause}")

    def _note_failure(self, call: _Call, obstacle: Obstacle) -> bool:
        """Returns whether such calls are now refused."""
        family = call.family
        family.failures += 1
        if (
            obstacle.retry
            and family.failures < _ATTEMPTS
            and (family.failures < 2 or obstacle.cause != family.last_failure)
        ):
            family.last_failure = obstacle.cause
            return False
        snapshot = self._lessons.snapshot(call.args, call.kwargs)
        self._add(family, refusal(snapshot, obstacle))
        return True

    def run_eagerly(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], obstacle: Obstacle, *, once: str | None = None
    ) -> Any:
        name = self.subject.name
        if self.options.strict:
            self._dump()
            raise UncapturableError(obstacle.describe(f"`{name}` cannot be graphed"))
        if self.history.is_news(once or re.sub(r" \(.*", "", obstacle.cause)):
            self._dump()
            _warn(obstacle.describe(f"`{name}` runs eagerly"), obstacle)
        self.history.ran_eagerly(obstacle)
        with interrupts.Allowed():
            return self.subject.function(*args, **kwargs)

    # Bookkeeping.

    def _padding(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Padding | None:
        if self.options.buckets is None:
            return None
        named: list[tuple[int | str, str, Any]] = [(at, self.subject.parameter(at), v) for at, v in enumerate(args)]
        return self.options.buckets.padding(named + [(key, key, v) for key, v in kwargs.items()], self.options.shared)

    def _new_family(self, key: signature.Signature) -> Family:
        previous = next(reversed(self._families), None)
        named = (
            f"{self.subject.parameter(k) if isinstance(k, int) else k}: {signature.describe(v)}" for k, v in key[1]
        )
        cause = f"a new signature ({', '.join(named)[:300]})"
        if previous is not None and previous[0] != key[0]:
            changed = (name for name, old, new in zip(modes.ALL, previous[0], key[0], strict=True) if old != new)
            cause += f", with a change of {' and '.join(changed)}"
        self._new_signatures += 1
        self._families[key] = family = Family(cause=cause)
        if len(self._families) > 4 * self.options.max_graphs + 64:
            idle = (k for k, old in self._families.items() if all(graph.ended for graph in old.graphs))
            del self._families[next(idle)]
        return family

    def _replayed(self, graph: Graph, result: Any) -> Any:
        self.last = graph
        graph.replays += 1
        self.history.replays += 1
        return result

    def _touch(self, family: Family, graph: Graph) -> None:
        self._graphs[graph] = self._graphs.pop(graph, None)
        if family.graphs[0] is not graph:
            family.graphs.remove(graph)
            family.graphs.insert(0, graph)

    def _adopt(self, family: Family, graph: Graph) -> None:
        family.recent.append(graph)
        family.captures += 1
        family.counters |= dict.fromkeys(graph.counters, 1)
        self._add(family, graph)

    def _add(self, family: Family, graph: Graph) -> None:
        family.graphs.insert(0, graph)
        self._graphs = {known: None for known in (*self._graphs, graph) if known.ended is None}
        peers = [known for known in self._graphs if known.groups == graph.groups]  # the same ranks have these
        for oldest in peers[: -self.options.max_graphs]:
            oldest.end(f"it was the least recently used of {self.options.max_graphs} graphs")
            shrink_pools()

    def _forget_ended(self, family: Family) -> None:
        if ended := [graph for graph in family.graphs if graph.ended is not None]:
            family.cause = ended[0].ended or ""
            family.graphs = [graph for graph in family.graphs if graph.ended is None]

    def _dump(self) -> None:
        if self.options.dump is None:
            return
        name = re.sub(r"[^\w.-]+", "_", self.subject.name).strip("_.")
        try:
            self.liveness().save(self.options.dump / f"{name}-{os.getpid()}-{next_id()}.json")
        except GraphtrackError as error:
            if self.history.is_news("dump"):
                _warn(printable(f"`{self.subject.name}` could not write its dump: {error}"), Obstacle("", ""))


_SELDOM = "Keep what it reads the same from call to call, or raise `max_graphs`."


def _warn(message: str, obstacle: Obstacle) -> None:
    site = obstacle.site
    if site is None:
        warnings.warn(message, GraphtrackWarning, stacklevel=2)
    else:
        warnings.warn_explicit(message, GraphtrackWarning, site.file, site.line)
