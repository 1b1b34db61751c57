"""The callable that `capture` returns for a function or a method."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import itertools
import re
import types
import weakref
from collections.abc import Callable
from sys import modules
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from graphtrack.compat import autograd, dispatcher, modes
from graphtrack.compat.dynamo import EVAL_FRAME, forces_eager
from graphtrack.compat.modes import dispatch_depth, saved_tensor_hooks
from graphtrack.compat.profiler import profiler_state
from graphtrack.compat.storage import stream_is_capturing
from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness
from graphtrack.liveness.text import printable
from graphtrack.replay.cached_graph import Meta
from graphtrack.replay.disabling import disabling_threads, why_disabled
from graphtrack.replay.dispatch import Cutter, Dispatcher, Turns
from graphtrack.replay.events import Events
from graphtrack.replay.explanation import Explanation, total
from graphtrack.replay.guards.conditions import MISS
from graphtrack.replay.history import History, MeasuredCall, Stats
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.options import Options
from graphtrack.replay.runtime.locking import LONG_PATIENCE_SECONDS, Stalled, holding, wait_for
from graphtrack.replay.split.parts import Context
from graphtrack.replay.split.splitter import Splitter
from graphtrack.replay.state.snapshot import Subject, Transparent

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# For each checkpointed region: which of its calls were replays. Its recomputation has to save the same tensors.
_checkpointed: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()
_recomputing: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_live: weakref.WeakValueDictionary[int, "Graphed"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def subject_of(function: Callable[..., Any], options: Options, *, is_method: bool = False) -> Subject:
    is_module = isinstance(function, torch.nn.Module)
    name = type(function).__name__ if is_module else getattr(function, "__qualname__", type(function).__name__)
    try:
        parameters = inspect.signature(function.forward if is_module else function).parameters  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        return Subject(function, name, (), is_method)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    wanted = {"shared": options.shared, "buckets": (options.buckets and options.buckets.fill) or ()}
    for option, names in wanted.items():
        for unknown in (
            () if takes_any else sorted(n for n in names if _argument(option, n) not in (*parameters, "args"))
        ):
            raise GraphtrackError(
                f"`{option}` names {unknown!r}, but the arguments of `{name}` are: {', '.join(parameters)}."
            )
    positional = tuple(p.name for p in parameters.values() if p.kind in _POSITIONAL)
    return Subject(function, name.rpartition("<locals>.")[2], positional, is_method)


def _argument(option: str, path: str) -> str:
    """`buckets` can name a tensor inside an argument."""
    return re.split(r"[.\[]", path)[0] if option == "buckets" or path.startswith("args[") else path


class Graphed(Transparent):
    """A function whose calls are replayed from graphs."""

    def __init__(
        self, subject: Subject, options: Options, events: Events | None = None,
        part_of: tuple[Turns, Cutter] | None = None,
    ) -> None:  # fmt: skip
        """A part or a backward is given the `events` of its function."""
        if not isinstance(subject.function, torch.nn.Module):
            functools.update_wrapper(self, subject.function, updated=())
        self.__wrapped__ = subject.function
        self.options = options
        self._by_instance: dict[int, tuple[Graphed, object]] = {}  # as a method: by the instance's `id`, until it dies
        self._history = history = History(subject.name, events)
        (turns, cutter), self._splitter = part_of or (Turns(), None), None
        if options.split and subject.has_state and cutter is None:
            context = Context(functools.partial(_wrap_part, options, history.events, turns), options.strict)
            cutter = self._splitter = Splitter(subject, history, context)
        self._lock, self._dispatcher = turns.lock, Dispatcher(
            subject, options, functools.partial(_wrap_backward, options.strict, history.events), history, turns, cutter,
            self._splitter.dispatchers if self._splitter else list,
        )  # fmt: skip
        _live[next(_numbers)] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        if dispatch_depth() or saved_tensor_hooks() or disabling_threads or (EVAL_FRAME in modules and forces_eager()):
            return self._call_in_context(args, kwargs)
        history, lock, is_stalled, measured = self._history, self._lock, False, None
        try:
            if history.replays >= history.next_timed or profiler_state._is_profiler_enabled:
                measured = MeasuredCall(history)
            try:  # as `locking.holding` does, which would cost a microsecond
                lock.acquire(False) or wait_for(lock)
                graph = self._dispatcher.first_try
                if (result := graph.run(args, kwargs)) is not MISS:
                    graph.replays += 1
                    history.replays += 1
                    return result
            except Stalled:
                is_stalled = True
            finally:
                try:  # noqa: SIM105
                    lock.release()
                except RuntimeError:
                    pass
            return (self._dispatcher.call_without_a_turn if is_stalled else self._select)(args, kwargs)
        finally:
            if measured is not None:
                measured.end()

    def _select(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, insist: bool = False) -> Any:
        if self._dispatcher.budget.calls_to_skip and not insist:
            return self._dispatcher.call(args, kwargs, eager=self._dispatcher.budget.skip())
        if not insist and (why := why_disabled()):
            return self._disabled(args, kwargs, why)
        if stream_is_capturing():
            return self._inline(args, kwargs, "inside another capture")
        why = "under a tracer, a function transform or a torch function mode" if modes.is_transformed() else None
        return self._dispatcher.call(args, kwargs, insist=insist, eager=why)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any], why: str) -> Any:
        self._history.ran_eagerly(why)
        return self.__wrapped__(*args, **kwargs)

    def _disabled(self, args: tuple[Any, ...], kwargs: dict[str, Any], why: str) -> Any:
        self._history.ran_eagerly(why)
        start, result = perf_counter(), self.__wrapped__(*args, **kwargs)
        if self._history.is_whole:
            self._history.events.timings.sample("disabled", perf_counter() - start)
        return result

    def _call_in_context(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call under a dispatch mode or saved-tensor hooks, which a replay would go around, or with graphs off."""
        active = dispatcher.modes()
        if not all(getattr(mode, "passive", False) for mode in active):
            return self._inline(args, kwargs, "inside another captured function, or under a dispatch mode")
        if stream_is_capturing():
            return self._inline(args, kwargs, "inside another capture")
        hooks = saved_tensor_hooks() if torch.is_grad_enabled() else None
        checkpoint = autograd.checkpoint_of(hooks[0]) if hooks else None
        if checkpoint is None and (why := why_disabled()):
            return self._disabled(args, kwargs, why)
        with contextlib.ExitStack() as stack:
            for mode in reversed(active):
                stack.enter_context(dispatcher.suspended(mode))
            stack.callback(MeasuredCall(self._history).end)
            if hooks is None:
                return self._select(args, kwargs)
            if checkpoint is not None:
                return self._call_checkpointed(args, kwargs, *checkpoint)
            cause = "saved-tensor hooks are active, and a graph keeps what it saves in its pool"
            return self._dispatcher.call(
                args, kwargs, eager=Obstacle(cause, "Call it outside the hooks.", is_general=True)
            )

    def _call_checkpointed(self, args: tuple[Any, ...], kwargs: dict[str, Any], region: Any, recomputing: bool) -> Any:
        replayed = _checkpointed.setdefault(region, [])
        if not recomputing:
            at, before = len(replayed), self._history.replays_on_this_thread
            replayed.append(False)
            result = self._select(args, kwargs)
            replayed[at] = self._history.replays_on_this_thread > before
            return result
        hook = saved_tensor_hooks()[0]  # type: ignore[index]  # a new one for each recomputation
        at = _recomputing[hook] = _recomputing.get(hook, -1) + 1
        if at < len(replayed) and replayed[at]:
            return self._select(args, kwargs, insist=True)
        return self._dispatcher.call(args, kwargs, eager="to recompute a checkpointed call that was eager")

    @property
    def stats(self) -> Stats:
        return self._history.stats

    def liveness(self) -> Liveness:
        """The storages, views and ops of the last warm-up and of every graph, with who holds what now."""
        with holding(self._lock, LONG_PATIENCE_SECONDS):
            return self._dispatcher.liveness()

    def meta(self) -> Meta:
        """A `TensorMeta` for each input and output of the graph that was replayed last."""
        if not self._history.replays:
            raise GraphtrackError(f"`{self._dispatcher.subject.name}` has no graph yet. See its `explain()`.")
        return self._dispatcher.last.meta

    def explain(self, *, full: bool = False) -> str:
        """In words: what it gained and cost, its problems, and its graphs. Long lists are cut short unless `full`."""
        with holding(self._lock, LONG_PATIENCE_SECONDS):
            explanation = self._explanation(_wrappers())
            return "\n".join(explanation.summary(full=full) + explanation.details(full=full))

    def _explanation(self, wrappers: list["Graphed"]) -> Explanation:
        own = [each._dispatcher for each in wrappers if each._history.events is self._history.events]
        return Explanation(self._dispatcher, self._splitter, own)

    def reset(self) -> None:
        """Drop the graphs and give their memory back. `stats` goes on counting."""
        with holding(self._lock, LONG_PATIENCE_SECONDS):
            self._dispatcher.reset()
            if self._splitter is not None:
                self._splitter.reset()
        self._history.events.log_drops()

    # Transparency.

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it has graphs and statistics for each instance."""
        if instance is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self
        if is_dynamo_compiling():
            return types.MethodType(self.__wrapped__, instance)
        return types.MethodType((self._by_instance.get(id(instance)) or self._add_instance(instance))[0], instance)

    def _add_instance(self, instance: object) -> tuple["Graphed", object]:
        """Instances that cannot be referred to weakly share one wrapper."""
        table, key = self._by_instance, id(instance) if type(instance).__weakrefoffset__ else 0
        if key not in table:
            watch = weakref.ref(instance, functools.partial(table.pop, key)) if key else None
            options = self.options
            table.setdefault(key, (Graphed(subject_of(self.__wrapped__, options, is_method=True), options), watch))
        return table[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `_torchdynamo_orig_callable` and its like would lead around the wrapper
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        function, options = self.__wrapped__, self.options
        module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
        with contextlib.suppress(AttributeError, ImportError, TypeError):
            if _lookup(module, name) is self:  # a decorated function: its name now means the wrapper
                return _lookup, (module, name)
        return rewrap, (function, options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graphed":
        return rewrap(copy.deepcopy(self.__wrapped__, memo), self.options)

    def __repr__(self) -> str:
        return f"<graphtrack.capture of {self._dispatcher.subject.name}>"


class _Methods(dict[Graphed, Graphed]):
    """Named by pickles of instances that kept their methods' wrappers in an attribute."""


def _wrappers() -> list[Graphed]:
    """With parts and backwards. Other threads may be making more."""
    return [wrapper for reference in _live.valuerefs() if (wrapper := reference()) is not None]


def explain(*, full: bool = False) -> str:
    """What each live wrapper has gained and cost, with its problems: the backend's too, and the most called first.

    With `full`, each has all of its own `explain(full=True)`.
    """
    everything = _wrappers()
    whole = [each for each in everything if each._history.is_whole and (each.stats.calls or not each._by_instance)]
    called = sorted((each for each in whole if each._history.stats.calls), key=lambda each: -each._history.stats.calls)
    reports, pools = [], set()
    for wrapper in called:
        with holding(wrapper._lock, LONG_PATIENCE_SECONDS):
            explanation = wrapper._explanation(everything)
            reports.append(explanation.summary(full=full) + (explanation.details(full=True) if full else []))
            pools |= explanation.pools
    if idle := dict.fromkeys(f"`{each._history.name}`" for each in whole if not each.stats.calls):
        reports.append([printable(f"Never called: {', '.join(idle)}.")])
    return "\n\n".join([total([each._history for each in called], pools), *map("\n".join, reports)])


def rewrap(function: Callable[..., Any], options: Options) -> Graphed:
    return Graphed(subject_of(function, options), options)


def _lookup(module: Any, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _wrap_backward(strict: bool, events: Events, subject: Subject) -> Graphed:
    return Graphed(subject, Options(strict=strict, max_graphs=8, split=False, verify=0), events)


def _wrap_part(
    options: Options, events: Events, turns: Turns, subject: Subject, cutter: Cutter
) -> tuple[Graphed, Dispatcher]:
    wrapper = Graphed(subject, dataclasses.replace(options, buckets=None, dump=None), events, (turns, cutter))
    return wrapper, wrapper._dispatcher
