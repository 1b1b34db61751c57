"""Staging padded arguments, whose strides may depend on how many rows they have."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from graphtrack.memory.copies import copier
from graphtrack.replay.runtime.locking import holding
from graphtrack.triton_kernels import Copy

# For each device: its copies, each with its position among the padded tensors if it is of one.
Copies = dict[torch.device, list[tuple[Copy, int | None]]]


def layout_beside(dim: int, tensor: Tensor) -> tuple[Any, ...]:
    """All that must be the same of a padded tensor from call to call."""
    shape, flags = tensor.shape, (tensor.requires_grad and torch.is_grad_enabled(), tensor.is_conj(), tensor.is_neg())
    return shape[:dim], shape[dim + 1 :], tensor.dtype, tensor.device, flags


class PaddedStaging:
    """Makes launchers for each set of strides that it meets."""

    def __init__(self, dim: int, rows: Collection[int], layouts: tuple[Any, ...], copies: Copies, lock: Any) -> None:
        self._dim, self._rows, self._layouts, self._copies, self._lock = dim, rows, [*layouts], copies, lock
        self._launchers: dict[tuple[tuple[int, ...], ...], list[Callable[..., None]]] = {}

    def select(self, *tensors: Tensor) -> tuple[int, list[Callable[..., None]]] | None:
        """The rows and a launcher for each device, or None if the tensors are not for this bucket."""
        rows = tensors[0].shape[dim := self._dim]
        if rows not in self._rows or [layout_beside(dim, tensor) for tensor in tensors] != self._layouts:
            return None
        if any(tensor.shape[dim] != rows or not isinstance(tensor, Tensor) for tensor in tensors):
            return None
        strides = tuple([tensor.stride() for tensor in tensors])
        if strides not in self._launchers:
            if len(self._launchers) > 4 * len(self._rows) + 16:
                return None
            with holding(self._lock):
                self._launchers[strides] = [
                    copier(
                        [c if at is None else dataclasses.replace(c, source_strides=strides[at]) for c, at in own], d
                    )
                    for d, own in self._copies.items()
                ]
        return rows, self._launchers[strides]
