"""Whether many tensors start where they did, in a fraction of the time that asking each one takes."""

from typing import Any

import numpy as np
from torch import Tensor

from graphtrack.compat import dispatcher, object_layout
from graphtrack.compat.object_layout import MEMORY, WORD

_LONGEST_BACKOFF = 1024


class AddressCheck:
    """While it is given the same objects, it compares the words of memory that their addresses are computed from."""

    def __init__(self, addresses: list[int]) -> None:
        self._addresses = addresses
        self._items: bytes | None = None
        self._stages: list[tuple[Any, bytes]] = []
        self._backoff = self._countdown = 2  # a graph that is replayed once never pays for its words

    def __call__(self, tensors: tuple[Any, ...]) -> bool:
        """Raises on anything that is not a tensor."""
        if self._items is not None and object_layout.items_of(tensors) == self._items:
            for words, expected in self._stages:
                if MEMORY[words].tobytes() != expected:
                    break
            else:
                return True
        with dispatcher.without_torch_function():
            if [*map(Tensor.data_ptr, tensors)] != self._addresses:
                return False
            self._countdown -= 1
            if not self._countdown:
                self._countdown = self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
                self._watch(tensors)
        return True

    def _watch(self, tensors: tuple[Tensor, ...]) -> None:
        with dispatcher.without_modes():
            if (layout := object_layout.layout()) is None:
                return
        stages = zip(*map(layout.address_words, tensors), strict=True)
        indices = [np.array(stage, np.int64).ravel() // WORD - 1 for stage in stages]
        self._stages = [(words, MEMORY[words].tobytes()) for words in indices]
        self._items = object_layout.items_of(tensors)
