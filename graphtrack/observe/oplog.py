"""Ops as they are noted during a run: a flat list, from which the records of views are made when someone asks."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from graphtrack.compat.locks import new_lock
from graphtrack.liveness.records import Op, Recording, Site, Storage, View

READ, WRITE, ALIAS, END = "read", "write", "alias", "end"
_USE = 6  # items

next_view_id = itertools.count(1).__next__
_draining = new_lock()  # for every log's entries, which any thread may ask for


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def use(role: str, record: Storage, tensor: Tensor) -> tuple[Any, ...]:
    return role, record.id, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


class OpLog:
    """`entries` has, for each op, the items of a `use` for each tensor, then `END` and the `Op` without its views.

    Add an op's items in one step: another thread may be draining them.
    """

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._views: dict[tuple[Any, ...], int] = {}  # tensors with one layout share a view

    def drain_into(self, recording: Recording) -> None:
        """If it is interrupted, the entries stay for the next time."""
        with _draining:
            entries, ops, at = self.entries[:], [], 0
            while at < len(entries):
                at = self._finish(entries, at, recording)
                ops.append(entries[at - 1])
            del self.entries[:at]
            recording.ops += ops

    def view_of(self, record: Storage, tensor: Tensor, recording: Recording) -> int:
        key = use(ALIAS, record, tensor)[1:]
        return self._views.get(key) or self._add_view(key, None, recording)

    def _finish(self, entries: list[Any], start: int, recording: Recording) -> int:
        """Give its views to the op whose items begin at `start`. Returns where they end."""
        end = start
        while entries[end] is not END:
            end += _USE
        op: Op = entries[end + 1]
        reads: list[int] = []
        aliases: list[int] = []
        writes: dict[int, None] = {}  # in order
        for at in range(start, end, _USE):
            role, key = entries[at], tuple(entries[at + 1 : at + _USE])
            view = self._views.get(key) or self._add_view(key, None if role is READ else op.site, recording)
            if role is WRITE:
                writes[view] = None
            elif view not in writes:
                (reads if role is READ else aliases).append(view)
        op.reads, op.writes, op.aliases = tuple(reads), tuple(writes), tuple(aliases)
        return end + 2

    def _add_view(self, key: tuple[Any, ...], made_at: Site | None, recording: Recording) -> int:
        storage, dtype, offset, sizes, strides = key
        view = View(next_view_id(), storage, dtype_name(dtype), dtype.itemsize, tuple(sizes), strides, offset, made_at)
        recording.views.append(view)
        return self._views.setdefault(key, view.id)
