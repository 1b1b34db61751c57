"""Buffers that are mere variables during their capture, and are stored on an object afterwards."""

import sys
import weakref

from graphtrack.checker.preconditions import Preconditions
from graphtrack.checker.routes import Router
from graphtrack.checker.used_names import UsedNames
from graphtrack.checker.weak_paths import WeakPaths
from graphtrack.compat import dispatcher
from graphtrack.liveness.records import Site
from graphtrack.observe.sites import user_site

_MOST_SEARCHES = 3
_MOST_REPLAYS = 256


class LateNames:
    """Looks for their paths at the first replay from each of a few lines. One search serves all graphs."""

    def __init__(self) -> None:
        self.replays_left = 0
        self._lines: set[Site | None] = set()
        self._waiting: weakref.WeakSet[Preconditions] = weakref.WeakSet()

    def add(self, preconditions: Preconditions) -> None:
        self._waiting.add(preconditions)
        self._lines.clear()
        self.replays_left = _MOST_REPLAYS

    def note_replay(self) -> None:
        self.replays_left -= 1
        if (site := user_site()) in self._lines:
            return
        self._lines.add(site)
        with dispatcher.without_torch_function():
            self._waiting = weakref.WeakSet(each for each in self._waiting if each.has_unnamed())
            if self._waiting:
                paths, router = WeakPaths(sys._getframe()), Router(UsedNames(sys._getframe()))
                for preconditions in self._waiting:
                    preconditions.adopt_names(paths, router)
        if not self._waiting or len(self._lines) == _MOST_SEARCHES:
            self.replays_left = 0
