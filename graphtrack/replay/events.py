"""The captures and drops of a function with its parts and backwards, for `explain()` and the `graphtrack` logger."""

import collections
import logging

from graphtrack.liveness.text import printable
from graphtrack.replay.timing import Timings

logger = logging.getLogger("graphtrack")
_REMEMBERED = 100


def count(counter: collections.Counter[str], text: str, otherwise: str) -> None:
    counter[text if text in counter or len(counter) < _REMEMBERED else otherwise] += 1


class Events:
    def __init__(self) -> None:
        self.timings = Timings()
        self.captures: collections.deque[str] = collections.deque(maxlen=_REMEMBERED)
        self.drops: collections.Counter[str] = collections.Counter()  # by cause
        self._unlogged: collections.deque[tuple[str, str]] = collections.deque(maxlen=4096)

    def captured(self, graph: str, cause: str, entry: str) -> None:
        self.log_drops()
        self.captures.append(printable(entry))
        logger.info("captured %s: %s", graph, printable(cause))

    def dropped(self, graph: str, cause: str) -> None:
        """A finalizer may call this, where a log handler could wait for a lock that its own thread holds."""
        self._unlogged.append((graph, cause))

    def log_drops(self) -> None:
        while self._unlogged:
            try:
                graph, cause = self._unlogged.popleft()
            except IndexError:  # another thread was quicker
                return
            count(self.drops, cause := printable(cause), "of other causes")
            logger.info("dropped %s: %s", graph, cause)
