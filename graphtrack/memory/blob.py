"""Tensors over foreign memory, whose owner hears of their death."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat.dispatcher import never_traced
from graphtrack.compat.storage import Unobserved, storage_at, stream_is_capturing
from graphtrack.errors import GraphtrackError
from graphtrack.memory import deferred
from graphtrack.memory.allocators import Allocator, allocate, get_allocator
from graphtrack.memory.data_ptr import Claim, DataPtr, Deleter, deleter_calls, take_claim
from graphtrack.memory.devices import CPU, Device, located_device, parsed_device, present_device
from graphtrack.memory.layout import Layout, checked_layout
from graphtrack.memory.regions import Region, region_of
from graphtrack.triton_kernels import driver

_ATTRIBUTE = "_graphtrack_blob"


@dataclass(frozen=True, slots=True)
class Blob:
    """What is known of a storage that `from_blob` made."""

    address: int
    owner: str | None  # in words; None for a bare address, which keeps nothing alive
    has_deleter: bool  # so the storage's death gives the memory back


def blob_of(storage: UntypedStorage) -> Blob | None:
    blob: Blob | None = getattr(storage, _ATTRIBUTE, None)
    # `share_memory_()` moves a storage to memory of its own.
    return blob if blob is not None and blob.address == storage.data_ptr() else None


def alias(
    address: int,
    nbytes: int,
    device: torch.device,
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> Tensor:
    """A tensor with a storage of its own that owns nothing. Unchecked, and unseen by modes."""
    with Unobserved():
        return torch.empty(0, dtype=dtype, device=device).set_(
            storage_at(address, nbytes, device), offset, sizes, strides
        )


@never_traced
def from_blob(
    data: Any,
    sizes: Iterable[int],
    strides: Iterable[int] | None = None,
    *,
    storage_offset: int = 0,
    dtype: torch.dtype,
    device: Device | None = None,
    deleter: Deleter | None = None,
    context: Any = None,
    owner: object = None,
) -> Tensor:
    """Return a tensor over memory that is already there, without copying it.

    `data` is an address, a `DataPtr` (whose ownership moves to the tensor), a writable buffer, or an object with
    `__cuda_array_interface__`. The address 0 allocates. `device` defaults to that of `data`: for an address, the CPU.

    `deleter(data, context)`, or `deleter(data)` if there is no context, runs once, when the last view of the
    tensor's storage has died and no capture is under way. `owner`, and a buffer or an array, live until then.

    Raises `GraphtrackError`, naming the argument, and then the caller still owns the memory.

    >>> from_blob(bytearray(range(6)), (2, 2), (3, 1), storage_offset=1, dtype=torch.uint8).tolist()
    [[1, 2], [4, 5]]
    """
    deferred.flush()
    layout = checked_layout(sizes, strides, storage_offset, dtype)
    if isinstance(data, DataPtr) and (deleter is not None or context is not None):
        raise GraphtrackError("`data` is a DataPtr, which has its own `deleter` and `context`. Use `with_cleanup`.")
    calls, kept = deleter_calls(deleter, data, context), [context, owner]
    region = region_of(data)
    try:
        device = _claimed_device(region, device)
        if region.nbytes is None and not region.address:
            tensor, claim, source = _allocated(layout, present_device(device), None)
            return _adopt(tensor, claim.extended(calls, kept), source, has_deleter=True)
        tensor = _tensor_over(region, layout, device)
    except BaseException:
        if region.export is not None:
            region.export.release()  # Or the traceback would stop the caller from closing the buffer.
        raise
    if isinstance(data, DataPtr):
        words = _in_words(owner, data.deleter, data.context)
        return _adopt(tensor, take_claim(data).extended([], kept), words, has_deleter=True)
    if region.export is not None:
        calls.insert(0, region.export.release)  # First, so that the deleter can close the buffer.
    exporter = None if region.nbytes is None else data
    words = _in_words(owner, deleter, exporter, context)
    return _adopt(tensor, Claim(calls, [*kept, data, region.storage]), words, has_deleter=deleter is not None)


@never_traced
def empty_strided(
    sizes: Iterable[int],
    strides: Iterable[int] | None,
    *,
    dtype: torch.dtype,
    device: Device = "cpu",
    allocator: Allocator | None = None,
) -> Tensor:
    """Return an uninitialised tensor that owns memory from `allocator`, by default the device type's.

    Raises `GraphtrackError` for a bad argument or a wrong answer from the allocator, whose own errors pass through.

    >>> empty_strided((2, 3), (1, 2), dtype=torch.float32).stride()
    (1, 2)
    """
    layout = checked_layout(sizes, strides, 0, dtype)
    return _adopt(*_allocated(layout, present_device(device), allocator), has_deleter=True)


def _allocated(layout: Layout, device: torch.device, allocator: Allocator | None) -> tuple[Tensor, Claim, str]:
    allocator = get_allocator(device.type) if allocator is None else allocator
    pointer = allocate(layout.nbytes, device, allocator)
    try:
        tensor = _tensor_over(Region(pointer.data, layout.nbytes), layout, device)
    except GraphtrackError as error:
        del pointer
        raise GraphtrackError(f"`allocator` ({type(allocator).__name__}) returned unusable memory: {error}") from None
    return tensor, take_claim(pointer), f"allocator {type(allocator).__name__}"


def _claimed_device(region: Region, device: Device | None) -> torch.device:
    if device is None:
        return region.device or CPU
    claimed = parsed_device(device)
    if region.device is None:
        return claimed
    if claimed.type != region.device.type or len({claimed.index, region.device.index} - {None}) > 1:
        raise GraphtrackError(f"`data` is on {region.device}, but `device` is '{claimed}'.")
    return region.device if claimed.index is None else claimed


def _tensor_over(region: Region, layout: Layout, device: torch.device) -> Tensor:
    sizes, strides, offset, dtype, needed = layout
    nbytes = needed if region.nbytes is None else region.nbytes if region.address else 0
    if needed > nbytes:
        raise GraphtrackError(
            f"`sizes` {sizes}, `strides` {strides} and `storage_offset` {offset} reach {needed} bytes of {dtype}, "
            f"past the end of `data`, which has {nbytes}."
        )
    if region.address + nbytes > 1 << 64:
        raise GraphtrackError(f"`data` ({region.address:#x}) and its {nbytes} bytes reach past 64 bits.")
    if needed and region.address % dtype.itemsize:
        raise GraphtrackError(
            f"`data` ({region.address:#x}) is misaligned: {dtype} needs a multiple of {dtype.itemsize} bytes."
        )
    device = located_device(region.address, nbytes, device)
    if region.stream is not None and not stream_is_capturing():
        with driver.on_device(device.index):
            driver.synchronize(region.stream)
    return alias(region.address, nbytes, device, dtype, sizes, strides, offset)


def _adopt(tensor: Tensor, claim: Claim, owner: str | None, *, has_deleter: bool) -> Tensor:
    with Unobserved():
        storage = tensor.untyped_storage()
    setattr(storage, _ATTRIBUTE, Blob(storage.data_ptr(), owner, has_deleter))
    claim.end_with(storage)
    return tensor


def _in_words(owner: object, deleter: Deleter | None, *others: object) -> str | None:
    """Only names of types and functions: a `repr` can be slow, or read the device."""
    holder = next((item for item in (owner, *others) if item is not None), None)
    words = [] if holder is None else [type(holder).__name__]
    if deleter is not None:
        words.append(f"deleter {getattr(deleter, '__qualname__', type(deleter).__name__)}")
    return ", ".join(words) or None
