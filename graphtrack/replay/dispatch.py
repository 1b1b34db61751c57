"""Decides what to do with a call that the last graph did not fit: replay another, warm up, capture, or run eagerly."""

import contextlib
import itertools
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from graphtrack.compat import out_arguments, profile_hook
from graphtrack.compat.locks import new_lock
from graphtrack.compat.modes import saved_tensor_hooks
from graphtrack.errors import GraphtrackError, UncapturableError
from graphtrack.liveness import Liveness, dataflow
from graphtrack.liveness.text import printable
from graphtrack.memory import deferred
from graphtrack.memory.collector import uncollected
from graphtrack.observe import merge
from graphtrack.observe.recorder import Recorder, next_id
from graphtrack.replay import budget, interrupts, signature
from graphtrack.replay.buckets import Padding
from graphtrack.replay.budget import UNWATCHED, Budget, Shortfall
from graphtrack.replay.cache import EVICTED, Candidates, GraphCache
from graphtrack.replay.cached_graph import CachedGraph
from graphtrack.replay.guards.conditions import MISS
from graphtrack.replay.guards.fingerprint import Fingerprint
from graphtrack.replay.history import WARM_UP, History
from graphtrack.replay.obstacle import Obstacle, code_of
from graphtrack.replay.options import Options
from graphtrack.replay.pipeline import capture_graph, refusal
from graphtrack.replay.recapture_policy import WarmState
from graphtrack.replay.record import padded_warmup, rules
from graphtrack.replay.record.padded_warmup import PaddedWarmup, Padder
from graphtrack.replay.record.same_work import OtherPath
from graphtrack.replay.record.survey import Survey, Unpaddable
from graphtrack.replay.record.trace import Job
from graphtrack.replay.record.transcript import Transcript
from graphtrack.replay.record.warmup import Warmup, note_uses, warm_up
from graphtrack.replay.runtime import locking
from graphtrack.replay.runtime.pool import Lessee
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.snapshot import Snapshot, Subject
from graphtrack.replay.verification import Verifier


class _Miss(NamedTuple):
    """A call that no graph fits. `snapshot` has the arguments that the function sees, which may be padded."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    padding: Padding | None
    candidates: Candidates
    snapshot: Snapshot


class _RealCall(Struct, frozen=True):
    """A decision, made under the wrapper's lock, to run the function itself once that is released."""

    run: Callable[..., Any]


class Cutter(Protocol):
    """Splitting, as a dispatcher sees it. A function that one of these returns is called in the subject's place."""

    @property
    def is_losing(self) -> bool:
        """Whether it has been splitting calls like the last, and to no gain."""

    def divert(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        """For a call that no graph fits."""

    def admitted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        """For one that was not diverted, and that the budget allows to be watched."""

    def refused(self, obstacle: Obstacle) -> Callable[..., Any] | None:
        """For a call that would run eagerly, with a warning."""

    def warmed_up(self, warmup: Warmup) -> None: ...


class Turns:
    """What a wrapper shares with its parts, whose captures put stand-ins in the same state."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.real_calls: dict[int, int] = {}  # the thread of each one under way, by the `id` of its `kwargs`

    def are_others_running(self) -> bool:
        """After a fork they are gone, and one that waits for its next part stays put while the lock is held."""
        threads = set(self.real_calls.values()) - {threading.get_ident()}
        frames = sys._current_frames() if threads else {}
        return any(thread in frames and frames[thread].f_code is not locking.wait_for.__code__ for thread in threads)


class Dispatcher:
    """`lock` is for all of its state and its graphs'. It is held over a replay and a capture, but no real call."""

    def __init__(
        self, subject: Subject, options: Options, wrap_backward: Callable[[Subject], Any], history: History,
        turns: Turns, cutter: Cutter | None, parts: Callable[[], list["Dispatcher"]],
    ) -> None:  # fmt: skip
        self.subject, self.options, self.lock, self.history = subject, options, turns.lock, history
        self._turns, self._real_calls, self._cutter, self._parts = turns, turns.real_calls, cutter, parts
        self.cache = GraphCache(subject, options.max_graphs)
        self.budget = Budget(subject, options, history, self.cache)
        self.last = self.first_try = CachedGraph()  # the wrapper tries the latter itself, unless calls are verified
        self._verifier = Verifier(options, history, self.cache, turns.lock)
        self._verify = bool(self._verifier.every)
        self._warmups = max(options.warmup, 2 if self._verify else 0)  # a first call is no measure for the others
        self._wrap_backward = wrap_backward
        self._padder = Padder(subject, options.buckets, options.shared, history.tell)
        self._hints = Hints(subject, options.shared, cutter is not None and not options.strict)
        self._warmed: Recorder | None = None
        self._token = Lessee(turns.lock)
        self._plain_call = _RealCall(lambda args, kwargs: subject.function(*args, **kwargs))
        self._last_refused: Obstacle | None = None  # with no split to be had for it

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # at exit this module's globals may be gone
            self.cache.clear()

    def reset(self) -> None:
        self.cache.clear()  # first, or the graphs would end for the death of what is replaced here
        self._hints, self._warmed = Hints(self.subject, self.options.shared, self._hints.can_split), None
        self._verifier.reset()
        self._padder.reset()
        self.budget = Budget(self.subject, self.options, self.history, self.cache)

    def liveness(self) -> Liveness:
        recorders = [self._warmed] if self._warmed else []
        graphs = [graph for each in (self, *self._parts()) for graph in each.cache.graphs()]
        recorders += [recorder for graph in graphs for recorder in graph.recorders()]
        return merge.liveness(recorders, {self.subject.name: self.subject.function})

    # One call.

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        insist: bool = False,
        eager: str | Obstacle | None = None,
    ) -> Any:
        """With `insist`, a warm state is captured whatever the budget says. `eager` is a reason not to graph it."""
        try:
            try:  # as `locking.holding` does. Each split call comes this way.
                self.lock.acquire(False) or locking.wait_for(self.lock)
                outcome = self._choose(args, kwargs, insist) if eager is None else self._eagerly(eager)
                if type(outcome) is not _RealCall:
                    return outcome
                self._real_calls[id(kwargs)] = threading.get_ident()
            except locking.Stalled:
                outcome = _RealCall(self.call_without_a_turn)
                self._real_calls[id(kwargs)] = threading.get_ident()
            finally:
                try:  # noqa: SIM105
                    self.lock.release()
                except RuntimeError:
                    pass
            return outcome.run(args, kwargs)
        finally:
            self._real_calls.pop(id(kwargs), None)

    def call_without_a_turn(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.history.ran_eagerly("rather than wait any longer for another thread")
        with locking.captures_suspended():
            return self.subject.function(*args, **kwargs)

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], insist: bool) -> Any:
        deferred.flush()
        cutter, has_graphs = self._cutter, self.cache.has_graphs
        if cutter is not None and not has_graphs and (instead := cutter.divert(args, kwargs)):
            return self._diverted(instead)
        padding = self._padder.padding(args, kwargs)
        graphs = (candidates := self.cache.find(signature.signature(args, kwargs, padding))).graphs
        swapped = (graph for graph in graphs if graph.swap(args, kwargs) is True)
        for graph in itertools.chain(graphs, swapped) if graphs else ():
            is_verified = self._verify and not insist
            if is_verified and (run := self._verifier.real_call(graph, candidates, self._hints, args, kwargs, padding)):
                return _RealCall(run)
            if (result := graph.run(args, kwargs)) is not MISS:
                self.cache.touch(candidates, graph)
                return self._replayed(graph, result) if graph.obstacle is None else self._eagerly(graph.obstacle)
        self.cache.held.note_miss()
        if cutter is not None and has_graphs and not insist and (instead := cutter.divert(args, kwargs)):
            return self._diverted(instead)
        lost_its_pool = False
        if graphs and (ended := [graph for graph in graphs if graph.ended is not None]):
            candidates.policy.cause, lost_its_pool = ended[0].ended or "", ended[0].only_lost_its_pool
            graphs[:] = [graph for graph in graphs if graph not in ended]
            for graph in ended:
                self.budget.note_end(graph)
        if not insist:
            if candidates.is_watched and (obstacle := candidates.policy.backs_off(args, kwargs)):
                outcome = self._eagerly(obstacle, once="budget")
                if outcome is self._plain_call and not self.budget.loses_caches:
                    self.budget.note_plain_call(candidates.policy.backoff)
                return outcome
            is_renewal = lost_its_pool and self.budget.may_renew()
            if not is_renewal and (why := self.budget.judge(candidates, self.last, args, kwargs)):
                return self._unwatched(why)
            if cutter is not None and (instead := cutter.admitted(args, kwargs)):
                return self._diverted(instead)
        self.budget.spend(candidates.traffic, budget.WALK)
        seen = padding.pad(args, kwargs) if padding else (args, kwargs)
        with interrupts.Postponed(), uncollected():
            if not profile_hook.gets_events():
                return self._eagerly("inside a trace function, as at a debugger's prompt, where no call can be watched")
            is_alone = not self._turns.are_others_running()
            return self._miss(_Miss(args, kwargs, padding, candidates, self._hints.snapshot(*seen)), insist, is_alone)

    def _miss(self, miss: _Miss, insist: bool, is_alone: bool) -> Any:
        policy = miss.candidates.policy
        if miss.snapshot.obstacle is not None:
            if miss.snapshot.oversized is not None:
                self.cache.add(miss.candidates, refusal(miss.snapshot, miss.snapshot.obstacle))
            return self._eagerly(miss.snapshot.obstacle)
        was_backing_off = policy.backoff is not None
        state = policy.visit(miss.snapshot, self._hints, miss.padding)
        if policy.backoff is not None and not was_backing_off and not insist:
            return self._eagerly(policy.backoff.obstacle, once="budget")
        is_warm = state is not None and state.is_warm and state.warmup.suffices(self._warmups)
        if state is None or not is_warm or not self._suits_padding(state, miss):
            if insist:
                raise GraphtrackError(
                    f"`{self.subject.name}` was replayed in a checkpointed forward, and that graph is gone or no "
                    f"longer fits ({policy.cause}). Reset it, or change what it reads, only after the backward."
                )
            return self._warming_up(miss, state, WARM_UP, state.warmup.survey if state and is_warm else None)
        if state.sightings < policy.patience and not insist and state.graph is None:
            state.sightings += 1
            cause = f"its captures are seldom used again ({policy.cause})"
            remedy = "Keep that the same for longer. A number can go in a tensor on the device."
            if policy.cause.startswith(EVICTED):
                remedy = f"Pass `max_graphs={2 * self.options.max_graphs}`."
            return self._eagerly(Obstacle(cause, remedy, is_general=True), once="budget")
        if not is_alone:  # a capture would put its stand-ins in those calls' way, and take their stores for its own
            deadline = time.monotonic() + locking.PATIENCE_SECONDS
            while self._turns.are_others_running():
                if time.monotonic() > deadline:
                    return self._eagerly("since another thread's eager call was still under way")
                time.sleep(0.001)
            miss = self._afresh(miss)
        return self._capture(miss, state)

    def _suits_padding(self, state: WarmState, miss: _Miss) -> bool:
        compiles = self._hints.names.traced
        return padded_warmup.suffices(state.warmup, miss.padding, compiles=compiles, verifies=self._verify)

    def _capture(self, miss: _Miss, state: WarmState) -> Any:
        policy = miss.candidates.policy
        if state.graph is not None and state.graph.ended:
            policy.cause = state.graph.ended
        self.budget.spend(miss.candidates.traffic, budget.CAPTURE)
        try:
            padding = padded_warmup.covered(state.warmup, miss.padding)
            job = Job(self._hints, state.warmup, miss.snapshot, padding, self._token, self._wrap_backward)
            with self.history.phase("capture"):
                state.graph, rescue = capture_graph(job)
        except Unpaddable as error:
            self._padder.stop(error)
            return self._eagerly("since it cannot be padded")
        except Obstacle as error:
            obstacle = error.bare()
        except GraphtrackError:
            raise
        except RuntimeError as error:  # out of memory, most likely, while making room
            obstacle = rules.failed(error)
        else:
            self._padder.note_capture(state.warmup)
            if self._verify and rescue is None and not self._suits_padding(state, miss):
                state.graph.end("it only showed that padding is right")
                state.graph = None
                policy.visit((miss := self._afresh(miss)).snapshot, self._hints, miss.padding)
                return self._warming_up(miss, state, WARM_UP, state.warmup.survey)
            if (result := (graph := state.graph).run(miss.args, miss.kwargs)) is not MISS:
                self._verifier.note_capture(graph, state.warmup)
                policy.note_capture(graph)
                self.cache.add(miss.candidates, graph)
                self.history.captured(graph, policy.cause, policy.last_fingerprint)
                self._replayed(graph, result)
                self._dump()
                if rescue is None:
                    policy.failures = 0
                else:
                    graph.end("it kept a tensor out of sight")
                    self._is_refused(miss, rescue())
                return result
            graph.end("its guards failed at once")
            obstacle = Obstacle("something that it reads changes by itself", "Pass that value in.", retry=True)
        if self._padder.stops_for(obstacle, miss.padding):
            return self._eagerly("since it cannot be padded")
        if self._is_refused(miss, obstacle):
            return self._eagerly(obstacle)
        policy.visit((miss := self._afresh(miss)).snapshot, self._hints, miss.padding)
        survey = None if isinstance(obstacle, OtherPath) else state.warmup.survey
        return self._warming_up(miss, None, f"to warm up again, since {obstacle.cause}", survey)

    def _is_refused(self, miss: _Miss, obstacle: Obstacle) -> bool:
        if is_refused := miss.candidates.policy.gives_up(obstacle):
            self.cache.add(miss.candidates, refusal(self._hints.snapshot(miss.args, miss.kwargs), obstacle))
        return is_refused

    def _replayed(self, graph: CachedGraph, result: Any) -> Any:
        self.last.used_at = graph.used_at = self.history.calls
        self.last = graph
        if not self._verify:
            self.first_try = graph
        graph.replays += 1
        self.history.replayed()
        return result

    # Real calls.

    def _eagerly(self, why: str | Obstacle, *, once: str | None = None) -> _RealCall:
        if once == "budget" and self.budget.loses_caches:
            return self._unwatched(self.budget.put_off())
        if isinstance(why, Obstacle) and why is not self._last_refused:
            if self._cutter is not None and self._cutter.is_losing:
                once = "budget"
            elif self._cutter is not None and (instead := self._cutter.refused(why)):
                return self._diverted(instead)
            why.locate(self.history.first_calls or code_of(self.subject.function))
            if self.options.strict:
                self._dump()
                raise UncapturableError(why.describe(f"`{self.subject.name}` cannot be graphed"))
            if self.history.is_news(once or re.sub(r" \(.*", "", why.cause)):
                self._dump()
                why.warn(why.describe(f"`{self.subject.name}` runs eagerly"))
            self._last_refused = None if saved_tensor_hooks() else why
        self.history.ran_eagerly(why)
        return self._plain_call

    def _unwatched(self, why: Shortfall) -> _RealCall:
        if self.options.strict:
            return self._eagerly(self.budget.obstacle(why))
        if not self.subject.is_part:  # the whole function speaks for it
            self.budget.warn(self.history)
        self.history.ran_eagerly(UNWATCHED)
        self.budget.note_plain_call()
        return self._plain_call

    def _diverted(self, instead: Callable[..., Any]) -> _RealCall:
        self._padder.note_split()
        self.budget.can_pad = False

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            with out_arguments.patched_for(self._hints.names.mentioned):  # a split call may count its ops with a mode
                captures, result = self.history.captures, instead(*args, **kwargs)
            if self.history.captures != captures:
                self._dump()
            return result

        return _RealCall(run)

    def _warming_up(self, miss: _Miss, state: WarmState | None, why: str, survey: Survey | None) -> _RealCall:
        """The call is padded only if `survey`, of an earlier one that was not, shows that to be safe."""
        self.history.ran_eagerly(why)
        self.budget.spend(miss.candidates.traffic, budget.WARM_UP)
        met, hints = miss.candidates.policy.last_fingerprint, self._hints
        padded = None
        if miss.padding is not None:
            padded = PaddedWarmup(self._padder, miss.padding, survey, hints, miss.snapshot, miss.args, miss.kwargs)
        return _RealCall(lambda args, kwargs: self._warm_up(miss, state, met, hints, padded))

    def _warm_up(
        self, miss: _Miss, state: WarmState | None, met: Fingerprint, hints: Hints, padded: PaddedWarmup | None
    ) -> Any:
        before, real = miss.snapshot, padded.real if padded else miss.snapshot
        with interrupts.Postponed(), self.history.phase("warm-up"):
            transcript = Transcript(real) if self._verify else None
            result, warmup, recorder = warm_up(hints, real, transcript, lists_ops=bool(padded and padded.lists_ops))
            result = padded.cut(result, warmup, recorder.recording) if padded else result
            self.history.first_calls = warmup.first_calls
            recorder.mark_outputs(dataflow.survivors(recorder.recording))
            self._real_calls.pop(id(miss.kwargs), None)
            with contextlib.suppress(locking.Stalled), locking.holding(self.lock), uncollected():
                if state is not None and state.is_warm:
                    warmup.add(state.warmup)
                note_uses(hints, recorder, real, after := hints.snapshot(real.args.value, real.kwargs.value))
                warmup.note_made(after, recorder)
                if padded:
                    after = padded.finish(warmup, state.warmup if state else None, recorder, result, after)
                if after.obstacle is None:
                    policy = miss.candidates.policy
                    policy.note_warmup(WarmState(warmup), met, before, after, hints, miss.padding, recorder.is_born)
                del after  # before the collector is back, which would go through all its slots
                self._warmed, self._last_refused = recorder, None
                self.budget.note_warmup(warmup)
                if self._cutter is not None:
                    self._cutter.warmed_up(warmup)
        return result

    # Bookkeeping.

    def _afresh(self, miss: _Miss) -> _Miss:
        return miss._replace(snapshot=self._hints.snapshot(miss.snapshot.args.value, miss.snapshot.kwargs.value))

    def _dump(self) -> None:
        if self.options.dump is None:
            return
        name = re.sub(r"[^\w.-]+", "_", self.subject.name).strip("_.")
        try:
            self.liveness().save(self.options.dump / f"{name}-{os.getpid()}-{next_id()}.json")
        except GraphtrackError as error:
            if self.history.is_news("dump"):
                Obstacle("", "").warn(printable(f"`{self.subject.name}` could not write its dump: {error}"))
