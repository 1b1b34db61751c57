"""Watching the ops between replays: they read graphs' outputs, fill their inputs and move their storages."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from graphtrack.checker.captures import access_to, certain_reads, may_make_aliases
from graphtrack.checker.graph_gradients import held_gradients
from graphtrack.checker.hazards import Violation
from graphtrack.checker.session import Session
from graphtrack.checker.storage_table import EagerUse, TrackedStorage
from graphtrack.compat import dispatcher, launches, optimizer_steps
from graphtrack.compat.storage import stream_is_capturing
from graphtrack.liveness.accesses import pool_effects
from graphtrack.memory.layout import byte_range
from graphtrack.observe import sites
from graphtrack.observe.observer import Call, Interceptor, Observer, is_composite
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import storage_of

_SUMS = frozenset({"aten.add_.Tensor", "aten.add.Tensor", "aten._foreach_add_.List"})


def _under(observer: Observer, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dispatcher.insert(observer, 0)
    try:
        return op(*args, **kwargs)
    finally:
        dispatcher.remove(observer)


class EagerWatcher(Interceptor):
    """The one mode that stays on a thread's stack for as long as `track()` is on."""

    passive = True

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._thread = threading.local()
        self._not_gradients: weakref.WeakSet[TrackedStorage] = weakref.WeakSet()

    def watch_thread(self, change: int) -> None:
        """Count this thread's reasons to be watched up or down."""
        before = getattr(self._thread, "watches", 0)
        self._thread.watches = max(before + change, 0)
        if not self._thread.watches:
            dispatcher.remove(self)
        elif not before:
            dispatcher.insert(self, 0)

    def run_thread(self, run: Any, thread: threading.Thread) -> None:
        self.watch_thread(+1)
        try:
            run(thread)
        finally:
            self.watch_thread(-1)

    def _is_idle(self) -> bool:
        return not self._session.storage_table.live or (bool(self._session.capturing) and stream_is_capturing())

    def _absent_observer(self) -> Observer | None:
        """The observer of another thread's capture, if this thread is adding to it."""
        captures = tuple(self._session.capturing.values())
        observer = captures[0].observer if len(captures) == 1 else None
        # Autograd's threads have no count. They inherit the capture's observer along with this mode.
        if observer is None or threading.get_ident() == observer.thread or not getattr(self._thread, "watches", 0):
            return None
        return observer if stream_is_capturing() else None

    def on_operator(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_idle():
            if op is optimizer_steps.OPEN_RANGE:
                self._session.steps.check(args[0])
            return super().on_operator(op, types, args, kwargs)
        if (observer := self._absent_observer()) is not None:
            return _under(observer, op, args, kwargs)
        if not types and is_composite(op, args, kwargs) and not dispatcher.modes():
            return dispatcher.decompose(op, args, kwargs)
        return op(*args, **kwargs)

    def on_launch(self, launch: launches.Launch) -> Any:
        if not self._is_idle():
            return super().on_launch(launch)
        if (observer := self._absent_observer()) is not None:
            return observer.on_launch(launch)
        return launch.function(*launch.args, **launch.kwargs)

    def on_compiled(self, graph: launches.CompiledGraph, inputs: list[Any]) -> Any:
        return self._inside(graph.function, inputs)

    def run(self, call: Call) -> Any:
        reads = certain_reads(call)
        with dispatcher.without_torch_function():
            violation = self._check(call, reads) or self._check_accumulation(call)
        if violation is not None:
            self._session.report([violation])
        self.look_inside(call)
        result = call.function(*call.args, **call.kwargs)
        with dispatcher.without_torch_function(), self._session.lock:
            self._note(call, reads, result)
        return result

    def _check(self, call: Call, reads: list[Tensor]) -> Violation | None:
        for tensor in reads:
            tracked = self._session.storage_table.find(storage_of(tensor))
            if tracked is not None and tracked.followers:
                tracked.tell_followers("reads", *byte_range(tensor))
            if tracked is not None and tracked.pool and (writer := tracked.spoiler(*byte_range(tensor), None)):
                return Violation("overwritten", tracked, access_to(tensor, call.name, sites.user_site()), writer=writer)
        return None

    def _check_accumulation(self, call: Call) -> Violation | None:
        """Autograd keeps the first gradient that it is given as `.grad`, and adds the next one to it."""
        if call.name not in _SUMS or len(call.reads) % 2:
            return None
        pairs = zip(call.reads, call.reads[len(call.reads) // 2 :], strict=False)
        return next(filter(None, (self._check_sum(call, *pair) for pair in pairs)), None)

    def _check_sum(self, call: Call, total: Tensor, term: Tensor) -> Violation | None:
        tracked = self._session.storage_table.find(storage_of(total))
        if tracked is None or tracked.filler is None or storage_of(term) is not tracked.reference():
            return None
        if byte_range(total) != byte_range(term) or tracked in self._not_gradients:
            return None
        held = (names for _, gradient, names in held_gradients() if storage_of(gradient) is tracked.reference())
        if (names := next(held, None)) is None:
            self._not_gradients.add(tracked)  # the search is slow
            return None
        access = access_to(total, call.name, sites.user_site() or sites.backward_site())
        return Violation("overwritten", tracked, access, names, writer=tracked.filler, cause="doubled")

    def _note(self, call: Call, reads: list[Tensor], result: Any) -> None:
        table, just_made = self._session.storage_table, may_make_aliases(call)
        for tensor in call.writes if call.touches_bytes else tensors_in(call.args[:1]):
            if (storage := storage_of(tensor)) is not None and (tracked := table.find(storage, just_made)) is not None:
                table.note_move(storage)
                if call.touches_bytes:
                    updated = any(read is tensor for read in reads)
                    tracked.note_refill(table.replays, [] if updated else reads)
                    if tracked.followers:
                        is_fed = any(read is not tensor for read in reads)
                        use: EagerUse = "feeds" if is_fed else "updates" if reads else "fills"
                        tracked.tell_followers(use, *byte_range(tensor))
                    _note_write(tracked, tensor, call, updated)
        for tensor in tensors_in([result]):
            if (storage := storage_of(tensor)) is not None and storage not in table.live:
                # A `MemPool` lets eager ops allocate among a graph's blocks.
                tracked = table.find(storage, just_made)
                if tracked is not None and call.touches_bytes and not tracked.is_alias:
                    _note_write(tracked, tensor, call, False)


def _note_write(tracked: TrackedStorage, tensor: Tensor, call: Call, updated: bool) -> None:
    if tracked.pool is not None:
        access = access_to(tensor, call.name, sites.user_site(), reads=updated, writes=True)
        left, _ = pool_effects([access], {access.storage: tracked.identity_id}, None)
        tracked.pool.writes.write((access.storage, access.start, access.end, updated), left)
        tracked.note_access(access, None)
