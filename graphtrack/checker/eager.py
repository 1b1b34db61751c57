"""Watching the ops between replays: they read graphs' outputs, fill their inputs and move their storages."""

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, UntypedStorage

from graphtrack.checker import accesses
from graphtrack.checker.accesses import Access
from graphtrack.checker.hazards import Finding
from graphtrack.checker.routes import address_of
from graphtrack.checker.storage_table import Memories, Memory, Writer
from graphtrack.compat import dispatcher, launches
from graphtrack.compat.storage import stream_is_capturing
from graphtrack.liveness.spans import Spans
from graphtrack.memory.layout import byte_range
from graphtrack.observe import sites
from graphtrack.observe.observer import Call, Interceptor, Observer, is_composite
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import storage_of


class Watched(Protocol):
    memories: Memories
    lock: Any

    def is_capturing(self) -> bool: ...

    def sole_observer(self) -> Observer | None: ...

    def report(self, found: list[Finding]) -> None: ...


def _find(memories: Memories, storage: UntypedStorage | None, just_made: bool = False) -> Memory | None:
    """The storage's entry, if a graph uses it or it lies in a graph's pool."""
    if storage is None:
        return None
    if (memory := memories.known(storage)) is not None:
        return memory
    pool = memories.pool_at(storage.data_ptr())
    return memories.meet(storage, just_made=just_made) if pool is not None and pool.checked else None


def _note_refill(memory: Memory, copied: bool) -> None:
    memory.refilled = True
    for path, route in list(memory.routes.items()) if copied else ():
        if path not in memory.bypassed and address_of(route.follow()) not in (None, route.start):
            memory.bypassed.add(path)


def _under(observer: Observer, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dispatcher.insert(observer, 0)
    try:
        return op(*args, **kwargs)
    finally:
        dispatcher.remove(observer)


class EagerWatcher(Interceptor):
    """The one mode that stays on a thread's stack for as long as `track()` is on."""

    passive = True

    def __init__(self) -> None:
        super().__init__()
        self.session: Watched | None = None
        self.threads: set[int] = set()  # not autograd's, which inherit the capture's observer along with this mode

    def _is_idle(self) -> bool:
        session = self.session
        return session is None or not session.memories.live or (session.is_capturing() and stream_is_capturing())

    def _absent_observer(self) -> Observer | None:
        """The observer of another thread's capture, if this thread is adding to it."""
        observer, thread = self.session.sole_observer() if self.session else None, threading.get_ident()
        if observer is None or thread == observer.thread or thread not in self.threads:
            return None
        return observer if stream_is_capturing() else None

    def on_operator(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_idle():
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
        if (session := self.session) is None:
            return call.function(*call.args, **call.kwargs)
        reads, just_made = accesses.certain_reads(call), accesses.may_make_aliases(call)
        with dispatcher.without_torch_function():
            finding = self._check(session.memories, call, reads)
        if finding is not None:
            session.report([finding])
        self.look_inside(call)
        result = call.function(*call.args, **call.kwargs)
        with dispatcher.without_torch_function(), session.lock:
            self._note(session.memories, call, reads, result, just_made)
        return result

    def _check(self, memories: Memories, call: Call, reads: list[Tensor]) -> Finding | None:
        for tensor in reads:
            memory = _find(memories, storage_of(tensor))
            if memory is None or memory.pool is None or (identity := memory.identity) is None:
                continue
            if (writer := identity.spoiler(*byte_range(tensor), None)) is not None:
                access = Access.of(memory, tensor, True, False, call.name, sites.user_site())
                return Finding("overwritten", access, writer=writer)
        return None

    def _note(self, memories: Memories, call: Call, reads: list[Tensor], result: Any, just_made: bool) -> None:
        for tensor in call.writes if call.touches_bytes else tensors_in(call.args[:1]):
            storage = storage_of(tensor)
            if storage is not None and (memory := _find(memories, storage, just_made)) is not None:
                memories.note_move(storage)
                if call.touches_bytes:
                    updated = any(read is tensor for read in reads)
                    _note_refill(memory, copied=bool(reads) and not updated)
                    self._note_write(memory, tensor, call, updated)
        for tensor in tensors_in([result]):
            storage = storage_of(tensor)
            if storage is not None and memories.known(storage) is None:
                # A `MemPool` lets eager ops allocate among a graph's blocks.
                memory = _find(memories, storage, just_made)
                if memory is not None and call.touches_bytes and not memory.is_alias:
                    self._note_write(memory, tensor, call, False)

    def _note_write(self, memory: Memory, tensor: Tensor, call: Call, updated: bool) -> None:
        if memory.pool is not None:
            access = Access.of(memory, tensor, updated, True, call.name, sites.site_above(sys._getframe().f_back))
            layer: Spans[Writer] = Spans()
            layer.paint(access.start, access.end, access.writer(None))
            memory.pool.ledger.write((memory.serial, access.start, access.end, updated), layer)
            access.note_filled(None)
