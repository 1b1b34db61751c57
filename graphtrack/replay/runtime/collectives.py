"""Graphs with collectives end with their process groups, and first: NCCL waits for the graphs that use a communicator.

Until then they never give way to another graph. See `ReplayPool.retire`.
"""

import atexit
import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from graphtrack.compat import distributed
from graphtrack.replay.runtime.cuda import CudaGraph
from graphtrack.replay.runtime.locking import LONG_PATIENCE_SECONDS, device_lock, holding
from graphtrack.replay.runtime.pool import ReplayPool

# By the name of a group. A CUDA graph outlives its cache entry while an output of it has a history.
_users: dict[str, weakref.WeakKeyDictionary[CudaGraph, weakref.ref[ReplayPool]]] = {}
# Their memory goes back after a wait for their last replay, which may hang until the abort is over.
_aborted: list[CudaGraph] = []


def join_groups(cuda: CudaGraph, pool: ReplayPool, groups: Iterable[str]) -> None:
    for name in groups:
        cuda.groups.add(name)
        _aborted.clear()
        if name not in _users:
            _users[name] = weakref.WeakKeyDictionary()
            _HOOKS.acquire()
        _users[name][cuda] = weakref.ref(pool)


def joining_later(cuda: CudaGraph, pool: ReplayPool, expected: set[str]) -> Callable[[set[str]], None]:
    """For a forward, whose backward dies with it. What is called with the groups also adds them to `expected`."""
    forward = weakref.ref(cuda)

    def join(groups: set[str]) -> None:
        expected.update(groups)
        if (cuda := forward()) is not None:
            join_groups(cuda, pool, groups)

    return join


def _end_graphs(name: str, *, wait: bool) -> None:
    if (users := _users.pop(name, None)) is None:
        return
    _HOOKS.release()
    for cuda, pool in list(users.items()):
        if wait:
            cuda.streams.drain()
        else:
            _aborted.append(cuda)
        cuda.graph.reset()
        for graph in list(getattr(pool(), "graphs", ())):
            if graph.groups is cuda.groups:
                graph.end("its process group was destroyed")


def _shutdown(shutdown: Callable[..., Any], group: Any) -> Any:
    name = distributed.name_of(group)
    with contextlib.ExitStack() as stack:
        for device in sorted({cuda.streams.device for cuda in _users.get(name, ())}, key=str):
            stack.enter_context(holding(device_lock(device), LONG_PATIENCE_SECONDS))
        _end_graphs(name, wait=True)
    return shutdown(group)


def _abort(abort: Callable[..., Any], group: Any) -> Any:
    _end_graphs(distributed.name_of(group), wait=False)  # with no lock: the thread that hangs may hold it
    return abort(group)


@atexit.register
def _end_all() -> None:
    """A group that the program never destroyed aborts itself as Python exits."""
    for name in list(_users):
        _end_graphs(name, wait=False)


_HOOKS = distributed.group_hooks(shutdown=_shutdown, abort=_abort)
