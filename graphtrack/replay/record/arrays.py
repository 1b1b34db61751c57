"""The stand-in for a numpy array, which notices when numpy computes with it: a graph would not repeat that."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from graphtrack.observe.bytecode import decode


class WatchedArray(np.ndarray[Any, Any]):
    """Views pass in silence, since torch can take them as they are. Anything else calls `on_use`."""

    on_use: Callable[[], None]
    _measured_at: tuple[int, int, bool] | None = None

    def __array_finalize__(self, original: Any) -> None:
        if isinstance(original, WatchedArray):
            self.on_use = original.on_use
            if self.size and not np.may_share_memory(self.view(np.ndarray), original.view(np.ndarray)):
                self.on_use()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if not isinstance(item, WatchedArray):
            if self._measured_at == (place := _caller()) and place[2]:
                return type(item)(0)
            self.on_use()
        return item

    def __len__(self) -> int:
        self._measured_at = _caller()
        return super().__len__()


def _caller() -> tuple[int, int, bool]:
    """Which instruction has called a special method, and whether it is a subscript.

    In `tensor[rows]` torch takes the length and then each item, only to see that none is a slice or the like.
    """
    frame = sys._getframe().f_back.f_back  # type: ignore[union-attr]
    assert frame is not None
    found = next((each for each in decode(frame.f_code) if each.offset == frame.f_lasti), None)
    return id(frame), frame.f_lasti, found is not None and found.op in ("BINARY_SUBSCR", "STORE_SUBSCR")


def _using(name: str) -> Callable[..., Any]:
    def method(self: WatchedArray, *args: Any, **kwargs: Any) -> Any:
        if name == "__index__":  # `torch.Tensor(array)` tries it, to see whether it was given sizes
            np.ndarray.__index__(self)
        self.on_use()
        return getattr(np.ndarray, name)(self, *args, **kwargs)

    return method


_USES = (
    "__array_ufunc__ __array_function__ __setitem__ __bool__ __int__ __float__ __complex__ __index__ __contains__ "
    "__repr__ __str__ __reduce_ex__ item tolist tobytes argmax argmin argsort nonzero dot take searchsorted fill sort"
)
for _name in _USES.split():
    setattr(WatchedArray, _name, _using(_name))
