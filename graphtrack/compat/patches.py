"""Replacing methods of other people's classes for a while, also of classes that are not imported yet."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any

from graphtrack.compat.dispatcher import never_compiled
from graphtrack.compat.locks import new_lock


@dataclass(frozen=True, slots=True)
class Patch:
    module: str
    owner: str
    method: str
    around: Callable[..., Any]  # called with the original method, then the instance and the arguments


class Patches:
    """Patches that are in place from the first `acquire` to the last `release`."""

    def __init__(self, *patches: Patch) -> None:
        self._patches = patches
        self._modules = {patch.module for patch in patches}
        self._users = 0
        self._placed: dict[Patch, tuple[type, Any, Any, Any]] = {}  # owner, method, wrapper, class's own entry
        self._lock = new_lock()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                if not self._modules <= sys.modules.keys():
                    sys.meta_path.insert(0, self)
                self._place()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)
            for patch, (owner, _, wrapper, entry) in list(self._placed.items()):
                # If someone has wrapped our wrapper, it stays: it only passes calls on until the next `acquire`.
                if vars(owner).get(patch.method) is wrapper:
                    delattr(owner, patch.method) if entry is None else setattr(owner, patch.method, entry)
                    del self._placed[patch]

    def _place(self) -> None:
        with self._lock:
            for patch in self._patches if self._users else ():
                owner = getattr(sys.modules.get(patch.module), patch.owner, None)
                if owner is not None and hasattr(owner, patch.method) and not self._is_placed(patch, owner):
                    original = getattr(owner, patch.method)
                    wrapper = self._wrap(patch, original)
                    self._placed[patch] = owner, original, wrapper, vars(owner).get(patch.method)
                    setattr(owner, patch.method, wrapper)

    def _is_placed(self, patch: Patch, owner: type) -> bool:
        # Whoever wrapped our wrapper may since have put back the method from before it.
        return patch in self._placed and getattr(owner, patch.method) is not self._placed[patch][1]

    def _wrap(self, patch: Patch, original: Any) -> Any:
        around = patch.around

        @functools.wraps(original)
        @never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if self._users else original(*args, **kwargs)

        return wrapper

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """The import system's hook: lets the other finders load a module, then patches it."""
        if name not in self._modules:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                spec.loader.exec_module = execute
                execute(module)
                self._place()

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]
