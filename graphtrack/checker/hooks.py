"""Attaching the one session to the process, and taking it off again."""

import sys
import threading
from typing import Any

from graphtrack.checker.eager import EagerWatcher
from graphtrack.checker.session import Audience, Session
from graphtrack.compat import dispatcher, launches
from graphtrack.compat.graph_hooks import graph_hooks
from graphtrack.compat.locks import new_lock

_WATCHER = EagerWatcher()
_session: Session | None = None
_session_lock = new_lock()
_thread = threading.local()


def _begin(begin: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = _session
    return session.begin(begin, graph, sys._getframe(2), *args, **kwargs) if session else begin(graph, *args, **kwargs)


def _end(end: Any, graph: Any) -> Any:
    return session.end(end, graph) if (session := _session) else end(graph)


def _replay(replay: Any, graph: Any) -> Any:
    return session.replay(replay, graph) if (session := _session) else replay(graph)


def _reset(reset: Any, graph: Any) -> Any:
    return session.reset(reset, graph) if (session := _session) else reset(graph)


def _resize(resize: Any, storage: Any, /, *args: Any) -> Any:
    result = resize(storage, *args)
    if session := _session:
        session.memories.note_move(storage)
    return result


def _run_thread(run: Any, thread: threading.Thread) -> None:
    watch_thread()
    try:
        run(thread)
    finally:
        unwatch_thread()


_HOOKS = graph_hooks(begin=_begin, end=_end, replay=_replay, reset=_reset, resize=_resize, thread=_run_thread)


def watch_thread() -> None:
    _thread.watches = getattr(_thread, "watches", 0) + 1
    if _thread.watches == 1:
        dispatcher.insert(_WATCHER, 0)
        _WATCHER.threads.add(threading.get_ident())


def unwatch_thread() -> None:
    _thread.watches = max(getattr(_thread, "watches", 0) - 1, 0)
    if not _thread.watches:
        dispatcher.remove(_WATCHER)
        _WATCHER.threads.discard(threading.get_ident())


def join(tracker: Audience) -> Session:
    global _session
    with _session_lock:
        if _session is None:
            _session = _WATCHER.session = Session()
            _HOOKS.acquire()
            launches.HOOKS.acquire()
        _session.audience = [*_session.audience, tracker]
        return _session


def leave(tracker: Audience, session: Session) -> None:
    global _session
    with _session_lock:
        session.audience = [other for other in session.audience if other is not tracker]
        if not session.audience:
            _session = _WATCHER.session = None
            launches.HOOKS.release()
            _HOOKS.release()
            session.close()
