"""A tensor as a kernel sees it, holding nothing alive."""

from typing import NamedTuple

import torch

from graphtrack.compat.autograd import set_lazy_bits
from graphtrack.memory.blob import alias
from graphtrack.memory.layout import extent
from graphtrack.observe.recorder import serial


class Window(NamedTuple):
    storage: int  # its serial number
    device: torch.device
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conj: bool
    neg: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Window":
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Window(
            serial(tensor.untyped_storage()), tensor.device, tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg()
        )

    @property
    def end(self) -> int:
        """The bytes of storage that it needs."""
        return (self.offset + extent(self.sizes, self.strides)) * self.dtype.itemsize

    def at(self, address: int) -> torch.Tensor:
        """The tensor, given where its storage starts. It owns nothing."""
        tensor = alias(address, self.end, self.device, self.dtype, self.sizes, self.strides, self.offset)
        return set_lazy_bits(tensor, self.conj, self.neg)

    def over(self, storage: torch.UntypedStorage, shift_nbytes: int = 0) -> torch.Tensor:
        offset = self.offset + shift_nbytes // self.dtype.itemsize
        tensor = torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, offset, self.sizes, self.strides)
        return set_lazy_bits(tensor, self.conj, self.neg)
