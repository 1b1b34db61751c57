"""Reading running frames without prolonging the life of anything in them."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from graphtrack.compat import profile_hook


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables."""
    variables, code = frame.f_locals, frame.f_code
    copy = dict(variables)
    # Before Python 3.13 the frame keeps `f_locals`, a snapshot that would outlive a `del`. It is left alone if the
    # program has it too (three references are the frame's, ours and the call's), or if a debugger writes it back.
    snapshot = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if snapshot and frame.f_trace is None and sys.getrefcount(variables) <= 3:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            variables.pop(name, None)
        profile_hook.forget_snapshot(frame)
    return copy
