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


def end(op: Op) -> tuple[Any, ...]:
    """As long as a `use`. The op has no views yet."""
    return END, op, None, None, None, None


class OpLog:
    """`entries` has, for each op, the items of a `use` for each tensor, then those of its `end`.

    Add an op's items in one step: another thread may be draining them.
    """

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._views: dict[tuple[Any, ...], int] = {}  # tensors with one layout share a view

    def drain_into(self, recording: Recording) -> None:
        """If it is interrupted, the entries stay for the next time."""
        with _draining:
            if entries := self.entries[:]:
                ops = self._finished(entries, recording)
                del self.entries[: len(entries)]
                recording.ops += ops

    def _finished(self, entries: list[Any], recording: Recording) -> list[Op]:
        """The ops, with their views."""
        ops, known, roles = list[Op](), self._views.get, entries[::_USE]
        keys = zip(*(entries[at::_USE] for at in range(1, _USE)), strict=True)
        upcoming = (entries[_USE * at + 1] for at, role in enumerate(roles) if role is END)
        op: Any = next(upcoming)
        reads, writes, aliases = list[int](), dict[int, None](), list[int]()
        for role, key in zip(roles, keys, strict=True):
            if role is END:
                op.reads, op.writes, op.aliases = tuple(reads), tuple(writes), tuple(aliases)
                ops.append(op)
                op, reads, writes, aliases = next(upcoming, None), [], {}, []
            elif role is READ:
                reads.append(known(key) or self._add_view(key, None, recording))
            elif (view := known(key) or self._add_view(key, op.site, recording)) not in writes:
                if role is WRITE:
                    writes[view] = None
                else:
                    aliases.append(view)
        return ops

    def view_of(self, record: Storage, tensor: Tensor, recording: Recording) -> int:
        key = use(ALIAS, record, tensor)[1:]
        return self._views.get(key) or self._add_view(key, None, recording)

    def _add_view(self, key: tuple[Any, ...], made_at: Site | None, recording: Recording) -> int:
        storage, dtype, offset, sizes, strides = key
        view = View(next_view_id(), storage, dtype_name(dtype), dtype.itemsize, tuple(sizes), strides, offset, made_at)
        recording.views.append(view)
        return self._views.setdefault(key, view.id)
