"""Whether a signature, or a value of a slot that keeps changing, comes back often enough for a graph."""

import collections
import itertools
from dataclasses import dataclass, field

_WINDOW = 32  # misses
_STREAK = 3  # misses of one signature in a row, which outweigh any mix before them
_SCATTERED, _COMMON = 16, 6  # signatures in the window; misses of one of them there
_FEW = 4
MANY_MISSES = 16


@dataclass(eq=False, slots=True)
class Traffic:
    """The misses of one signature or value: the calls with it that no graph has fitted."""

    misses: int = 0
    latest: collections.deque[int] = field(default_factory=lambda: collections.deque(maxlen=MANY_MISSES))  # by call
    waited: int = 0  # misses since it was last let through
    passes: int = 0  # misses that may still be watched, on the way to one capture
    prepaid: int = 0  # of what they will cost
    has_recurred: bool = False
    is_guess: bool = False  # it was warmed up on first sight


class RecentMisses:
    def __init__(self) -> None:
        self.streak = 0  # of the last one's signature
        self.new_in_a_row = 0
        self._window = collections.deque[Traffic](maxlen=_WINDOW)

    def note(self, traffic: Traffic) -> None:
        self.streak = self.streak + 1 if self._window and self._window[-1] is traffic else 1
        self.new_in_a_row = 0 if traffic.misses else self.new_in_a_row + 1
        self._window.append(traffic)
        traffic.misses += 1
        traffic.waited += 1

    @property
    def signatures(self) -> int:
        return len(set(self._window))

    @property
    def is_rare(self) -> bool:
        """Whether the last one's signature is one of many, and no commoner than the others."""
        is_common = self.streak >= _STREAK or self._window.count(self._window[-1]) >= _COMMON
        return self.signatures > _SCATTERED and not is_common

    @property
    def is_repeat(self) -> bool:
        """Whether the last one's signature was also that of one of the few before it."""
        return self._window[-1] in itertools.islice(reversed(self._window), 1, 1 + _FEW)

    def recurs(self, traffic: Traffic) -> bool:
        """Among more signatures there are more graphs to pay for, and each pays more slowly."""
        if self.streak >= _STREAK or (traffic.is_guess and self.streak == traffic.misses):
            return True
        return traffic.misses >= 2 + self.signatures**2 // 48
