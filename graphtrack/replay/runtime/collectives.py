"""Graphs with collectives end with their process groups, and first: NCCL waits for the graphs that use a communicator.

Until then they never give way to another graph. See `Graph.give_way`.
"""

import atexit
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from graphtrack.compat import distributed
from graphtrack.replay.cached_graph import Graph
from graphtrack.replay.runtime.cuda import CudaGraph
from graphtrack.replay.runtime.pool import LOCK

# By the name of a group. A CUDA graph outlives its `Graph` while an output of it has a history.
_users: dict[str, weakref.WeakKeyDictionary[CudaGraph, weakref.ref[Graph]]] = {}
# Their memory goes back after a wait for their last replay, which may hang until the abort is over.
_aborted: list[CudaGraph] = []


def join_groups(graph: Graph, cuda: CudaGraph, groups: Iterable[str]) -> None:
    for name in groups:
        graph.groups |= {name}
        _aborted.clear()
        if name not in _users:
            _users[name] = weakref.WeakKeyDictionary()
            _HOOKS.acquire()
        _users[name][cuda] = weakref.ref(graph)


def joining_later(graph: Graph, cuda: CudaGraph, expected: set[str]) -> Callable[[set[str]], None]:
    """For a forward, whose backward dies with it. What is called with the groups also adds them to `expected`."""
    forward, launched = weakref.ref(graph), weakref.ref(cuda)

    def join(groups: set[str]) -> None:
        expected.update(groups)
        if (graph := forward()) and (cuda := launched()):
            join_groups(graph, cuda, groups)

    return join


def _end_graphs(name: str, *, wait: bool) -> None:
    if (users := _users.pop(name, None)) is None:
        return
    _HOOKS.release()
    for cuda, reference in list(users.items()):
        if wait:
            cuda.streams.drain()
        else:
            _aborted.append(cuda)
        cuda.graph.reset()
        if (graph := reference()) is not None:
            graph.end("its process group was destroyed")


def _shutdown(shutdown: Callable[..., Any], group: Any) -> Any:
    with LOCK:
        _end_graphs(distributed.name_of(group), wait=True)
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
