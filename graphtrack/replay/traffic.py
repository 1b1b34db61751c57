"""Whether a signature comes back often enough for a graph, judged by the calls that no graph has fitted."""

import collections
from dataclasses import dataclass, field

_WINDOW = 32  # misses
_STREAK = 3  # misses of one signature in a row, which outweigh any mix before them
MANY_MISSES = 16


@dataclass(eq=False, slots=True)
class Traffic:
    """The misses of one signature."""

    misses: int = 0
    latest: collections.deque[int] = field(default_factory=lambda: collections.deque(maxlen=MANY_MISSES))  # by call
    waited: int = 0  # misses since it was last let through
    passes: int = 0  # misses that may still be watched, on the way to one capture
    has_recurred: bool = False
    is_guess: bool = False  # it was warmed up on first sight


class RecentMisses:
    def __init__(self) -> None:
        self.streak = 0  # of the last one's signature
        self.new_in_a_row = 0
        self._window = collections.deque[Traffic](maxlen=_WINDOW)

    def note(self, traffic: Traffic, call: int) -> None:
        self.streak = self.streak + 1 if self._window and self._window[-1] is traffic else 1
        self.new_in_a_row = 0 if traffic.misses else self.new_in_a_row + 1
        self._window.append(traffic)
        traffic.misses += 1
        traffic.waited += 1
        traffic.latest.append(call)

    @property
    def signatures(self) -> int:
        return len(set(self._window))

    def recurs(self, traffic: Traffic) -> bool:
        """Among more signatures there are more graphs to pay for, and each pays more slowly."""
        if self.streak >= _STREAK or (traffic.is_guess and self.streak == traffic.misses):
            return True
        return traffic.misses >= 2 + self.signatures**2 // 48
