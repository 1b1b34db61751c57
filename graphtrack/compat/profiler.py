"""Named ranges in `torch.profiler`."""

import contextlib
from typing import Any

from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

profiler_state: Any = profiler  # its `_is_profiler_enabled` is the cheapest way to ask, so a replay reads that itself
_NO_RANGE = contextlib.nullcontext()


def named_range(name: str) -> contextlib.AbstractContextManager[None]:
    """Unlike `record_function`, it dispatches no op that an observer would see."""
    return _RecordFunctionFast(name) if profiler_state._is_profiler_enabled else _NO_RANGE
