"""The captures and drops of a function with its parts and backwards, for `explain()` and the `graphtrack` logger."""

import collections
import itertools
import logging

from graphtrack.liveness.records import Capture
from graphtrack.liveness.text import printable
from graphtrack.replay.timing import Timings

logger = logging.getLogger("graphtrack")
_REMEMBERED, _MOST_NAMES = 100, 4096


def count(counter: collections.Counter[str], text: str, otherwise: str) -> None:
    counter[text if text in counter or len(counter) < _REMEMBERED else otherwise] += 1


class Events:
    def __init__(self) -> None:
        self.timings = Timings()
        self.captures: collections.deque[str] = collections.deque(maxlen=_REMEMBERED)
        self.drops: collections.Counter[str] = collections.Counter()  # by cause
        self._unlogged: collections.deque[tuple[str, str]] = collections.deque(maxlen=4096)
        self._first_inputs = collections.OrderedDict[str, tuple[str, ...]]()  # of the first graph that had each name
        self._living: set[str] = set()

    def name_for(self, graph: Capture) -> str:
        """The name that it keeps for life. An input, or else a number, tells it from earlier graphs."""
        first = self._first_inputs.setdefault(graph.name, graph.inputs)
        if len(self._first_inputs) > _MOST_NAMES:
            self._first_inputs.popitem(last=False)
        other = next((given for given in graph.inputs if given not in first), None)
        stem = f"{graph.name[:-1]}, {other})" if other else graph.name
        names = itertools.chain([stem], (f"{stem} #{number}" for number in itertools.count(2)))
        self._living.add(name := next(name for name in names if name not in self._living))
        return name

    def captured(self, graph: str, cause: str, when: str) -> None:
        self.log_drops()
        cause = cause.removesuffix(f" ({graph.rpartition('(')[2]}")  # a signature that the name gives in full
        self.captures.append(printable(f"{graph}{when}: {cause}"))
        logger.info("captured `%s`: %s", printable(graph), printable(cause))

    def dropped(self, graph: str, cause: str) -> None:
        """A finalizer may call this, where a log handler could wait for a lock that its own thread holds."""
        self._living.discard(graph)
        self._unlogged.append((graph, cause))

    def log_drops(self) -> None:
        while self._unlogged:
            try:
                graph, cause = self._unlogged.popleft()
            except IndexError:  # another thread was quicker
                return
            count(self.drops, cause := printable(cause), "of other causes")
            logger.info("dropped `%s`: %s", printable(graph), cause)
