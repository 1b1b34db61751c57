"""One op's use of one range of bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphtrack.checker.storage_table import Memory, Writer
from graphtrack.liveness.records import Site
from graphtrack.memory.layout import byte_range
from graphtrack.observe import operators
from graphtrack.observe.observer import Call


@dataclass(slots=True)
class Access:
    memory: Memory
    base: int  # the storage's address at the time
    start: int
    end: int
    reads: bool  # for certain
    writes: bool
    op: str
    site: Site | None
    dtype: torch.dtype
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, memory: Memory, tensor: Tensor, reads: bool, writes: bool, op: str, site: Site | None) -> "Access":
        base = tensor.untyped_storage().data_ptr()
        return cls(memory, base, *byte_range(tensor), reads, writes, op, site, tensor.dtype, tensor.shape)

    def writer(self, graph: str | None) -> Writer:
        identity = self.memory.identity
        return Writer(None if identity is None else identity.serial, self.op, self.site, graph)

    def note_filled(self, capture: int | None) -> None:
        """An update in place does not count: what it started from may be the work of an unseen kernel."""
        if not self.reads and (identity := self.memory.identity) is not None:
            by_maker = capture is not None and capture == identity.maker
            (identity.filled_by_maker if by_maker else identity.filled_by_others).paint(self.start, self.end, True)


def is_custom(call: Call) -> bool:
    return call.kind == "aten" and operators.describe(call.function).custom


def may_make_aliases(call: Call) -> bool:
    """Whether a storage that first shows among the call's results was made by it, even if it owns nothing."""
    return call.name.startswith("aten.set_.") or is_custom(call)


def certain_reads(call: Call) -> list[Tensor]:
    """A custom operator's schema does not tell an output buffer from a tensor that it updates."""
    if not call.writes or not is_custom(call):
        return call.reads
    written = set(map(id, call.writes))
    return [tensor for tensor in call.reads if id(tensor) not in written]
