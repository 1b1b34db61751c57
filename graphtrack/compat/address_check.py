"""Whether many tensors are where they were, in a fraction of the time that asking each one takes."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor

from graphtrack.compat import dispatcher, object_layout
from graphtrack.compat.address_space import Witness, is_unchanged, items_of, witness

_LONGEST_BACKOFF = 1024


class AddressCheck:
    """While it is given the same objects, it compares the words of memory that their addresses are computed from.

    With `layouts`, a check of all the tensors, it also compares the words which that depends on.
    """

    def __init__(self, addresses: list[int], layouts: Callable[..., bool] | None = None) -> None:
        self._addresses, self._layouts = addresses, layouts
        self._watched: tuple[bytes | None, Witness, set[int]] = None, [], set()
        self._backoff = self._countdown = 2  # a graph that is replayed once never pays for its words

    def __call__(self, tensors: tuple[Any, ...], others: tuple[Any, ...] = ()) -> bool:
        """None of `tensors` may be among `others`. Raises on anything that is not a tensor."""
        items, words, ids = self._watched
        # The caller holds these objects, so their words are safe to read, whether or not they are those of last time.
        if items is not None and items_of(tensors) == items and is_unchanged(words):
            return not others or ids.isdisjoint(map(id, others))
        with dispatcher.without_torch_function():
            if [*map(Tensor.data_ptr, tensors)] != self._addresses or (self._layouts and not self._layouts(*tensors)):
                return False
            self._countdown -= 1
            if not self._countdown:
                self._countdown = self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
                self._watch(tensors)
        return not others or {*map(id, others)}.isdisjoint(map(id, tensors))

    def _watch(self, tensors: tuple[Tensor, ...]) -> None:
        with dispatcher.without_modes():
            layout = object_layout.layout()
        if layout and (self._layouts is None or all(map(object_layout.can_watch, tensors))):
            stages = zip(*map(layout.tensor_words if self._layouts else layout.address_words, tensors), strict=True)
            self._watched = items_of(tensors), witness([*chain(*stage)] for stage in stages), {*map(id, tensors)}
