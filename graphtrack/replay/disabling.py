"""The ways to turn graphs off: `disabled()`, torch's "force_eager" stance, and GRAPHTRACK_DISABLE."""

import contextlib
import os
import threading
from collections.abc import Iterator

from graphtrack.compat.dynamo import forces_eager

_VARIABLE = "GRAPHTRACK_DISABLE"
_ENCODED_VARIABLE = os.environ.encodekey(_VARIABLE)
DISABLED = "under `graphtrack.disabled()`"
disabling_threads: list[int] = []  # once for each open `disabled()`. A replay only asks whether this is empty.


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """On this thread, make every wrapper a plain call. The graphs are kept, and `explain()` times these calls.

    >>> import graphtrack, torch
    >>> double = graphtrack.capture(lambda x: x * 2)
    >>> with disabled():
    ...     [double(torch.tensor([n])).item() for n in range(3)], double.stats.replays
    ([0, 2, 4], 0)
    """
    disabling_threads.append(thread := threading.get_ident())
    try:
        yield
    finally:
        disabling_threads.remove(thread)


def why_disabled() -> str | None:
    if disabling_threads and threading.get_ident() in disabling_threads:
        return DISABLED
    if forces_eager():
        return 'under the stance "force_eager"'
    # `get` takes a microsecond to find that a name is absent, and each split call would pay it.
    if _ENCODED_VARIABLE not in getattr(os.environ, "_data", (_ENCODED_VARIABLE,)):
        return None
    return None if os.environ.get(_VARIABLE, "0") in ("", "0") else f"because {_VARIABLE} is set"
