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
            entries, ops = self.entries[:], []
            at, uses = 0, list[tuple[str, tuple[Any, ...]]]()
            while at < len(entries):
                if entries[at] is END:
                    ops.append(self._finish(entries[at + 1], uses, recording))
                    at, uses = at + 2, []
                else:
                    uses.append((entries[at], tuple(entries[at + 1 : at + _USE])))
                    at += _USE
            del self.entries[:at]
            recording.ops += ops

    def view_of(self, record: Storage, tensor: Tensor, recording: Recording) -> int:
        key = use(ALIAS, record, tensor)[1:]
        return self._views.get(key) or self._add_view(key, None, recording)

    def _finish(self, op: Op, uses: list[tuple[str, tuple[Any, ...]]], recording: Recording) -> Op:
        views: dict[str, list[int]] = {READ: [], WRITE: [], ALIAS: []}
        written: set[int] = set()
        for role, key in uses:
            view = self._views.get(key) or self._add_view(key, None if role is READ else op.site, recording)
            if view not in written:
                views[role].append(view)
            if role is WRITE:
                written.add(view)
        op.reads, op.writes, op.aliases = map(tuple, views.values())
        return op

    def _add_view(self, key: tuple[Any, ...], made_at: Site | None, recording: Recording) -> int:
        storage, dtype, offset, sizes, strides = key
        view = View(next_view_id(), storage, dtype_name(dtype), dtype.itemsize, tuple(sizes), strides, offset, made_at)
        recording.views.append(view)
        return self._views.setdefault(key, view.id)
