"""The one way in which graphtrack replaces other people's functions for a while, also of modules not imported yet."""

import collections
import contextlib
import functools
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from graphtrack.compat.dispatcher import never_compiled
from graphtrack.compat.locks import new_lock


class Patch(NamedTuple):
    module: str
    owner: str  # a class, or "" for the module itself
    method: str
    around: Callable[..., Any]  # called with the original function, then the arguments


class Patches:
    """Patches that are in place from the first `acquire` to the last `release`. Several may go around one function."""

    def __init__(self, *patches: Patch) -> None:
        self._patches = collections.Counter(patches)

    def acquire(self) -> None:
        with _lock:
            _users.update(self._patches)
            _update()

    def release(self) -> None:
        with _lock:
            operator.isub(_users, self._patches)  # drops those that reach 0
            _update()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *error: object) -> None:
        self.release()


class _Wrapped:
    """One function, and the wrapper that stands in its place."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.entry = owner, name, vars(owner).get(name)
        self.original = self._call = getattr(owner, name)

        @functools.wraps(self.original)
        @never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._wrapper = wrapper
        setattr(owner, name, wrapper)

    def apply(self, arounds: list[Callable[..., Any]]) -> bool:
        """Returns whether the wrapper is still there. If someone has wrapped it, it stays and passes calls on."""
        self._call = _composed(self.original, arounds)
        if not arounds and vars(self.owner).get(self.name) is self._wrapper:
            delattr(self.owner, self.name) if self.entry is None else setattr(self.owner, self.name, self.entry)
        return getattr(self.owner, self.name) is not self.original


_lock = new_lock()  # for the two tables
_users: collections.Counter[Patch] = collections.Counter()
_wrapped: dict[tuple[Any, str], _Wrapped] = {}


def _update() -> None:
    arounds: dict[tuple[Any, str], list[Callable[..., Any]]] = {key: [] for key in _wrapped}
    for patch in _users:
        module = sys.modules.get(patch.module)
        if (owner := getattr(module, patch.owner, None) if patch.owner else module) and hasattr(owner, patch.method):
            arounds.setdefault((owner, patch.method), []).append(patch.around)
    for key, wanted in arounds.items():
        # Whoever wrapped our wrapper may since have put back the function from before it.
        if key in _wrapped and not _wrapped[key].apply(wanted):
            del _wrapped[key]
        if wanted and key not in _wrapped:
            _wrapped.setdefault(key, _Wrapped(*key)).apply(wanted)
    awaits_import = any(patch.module not in sys.modules for patch in _users)
    if awaits_import != (_ImportHook in sys.meta_path):
        sys.meta_path.insert(0, _ImportHook) if awaits_import else sys.meta_path.remove(_ImportHook)


class _ImportHook:
    """Lets the other finders load a module, then patches it."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if all(patch.module != name for patch in list(_users)):
            return None
        later = itertools.islice(itertools.dropwhile(lambda finder: finder is not cls, list(sys.meta_path)), 1, None)
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                spec.loader.exec_module = execute
                execute(module)
                with _lock:
                    _update()

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


class ThreadPatch(threading.local):
    """A patch whose behaviour each thread chooses for itself. Other threads get the original function."""

    def __init__(self, module: str, owner: str, name: str) -> None:
        self._arounds: tuple[Callable[..., Any], ...] = ()
        self._patches = Patches(Patch(module, owner, name, self._call))

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _composed(function, self._arounds)(*args, **kwargs)

    @contextlib.contextmanager
    def around(self, around: Callable[..., Any]) -> Iterator[None]:
        before = self._arounds
        with self._patches:
            try:
                self._arounds += (around,)
                yield
            finally:
                self._arounds = before


def _composed(function: Callable[..., Any], arounds: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    for around in arounds:
        function = functools.partial(around, function)
    return function
