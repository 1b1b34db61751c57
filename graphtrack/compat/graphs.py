"""CUDA streams and allocator pools, as far as capturing needs them."""

import contextlib
import ctypes
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from graphtrack.compat.patches import ThreadPatch
from graphtrack.compat.storage import storage_at

_C: Any = torch._C
_NON_BLOCKING = 1

PoolHandle = tuple[int, int]


def hot(name: str) -> Callable[..., Any]:
    """The C function behind `torch.cuda`'s, for generated code. A CPU-only build has none of them."""
    function: Callable[..., Any] = getattr(_C, _HOT[name])
    return function


_HOT = {
    "raw_stream": "_cuda_getCurrentRawStream",
    "is_capturing": "_cuda_isCurrentStreamCapturing",
    "current_device": "_cuda_getDevice",
}


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """A non-blocking stream that nobody else has. `torch.cuda.Stream()` hands the same one out again after 32."""
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # makes the device's context current on this thread
        create = getattr(ctypes.CDLL(None), "cudaStreamCreateWithFlags", None)  # torch loads the runtime globally
        if create is None:
            return torch.cuda.Stream(priority=-1)  # the least used of torch's own
        torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value or 0, device)


@functools.cache
def pooled_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Of normal and high priority. They are handed out in turn, so a whole round changes nobody's next one."""
    return [torch.cuda.Stream(device, priority) for priority in (0, -1) for _ in range(32)]


def is_external(stream: torch.cuda.Stream) -> bool:
    """Whether someone other than torch made the stream, and may destroy it. Its handle then serves as its id."""
    return bool(stream.cuda_stream) and stream.stream_id == stream.cuda_stream


@contextlib.contextmanager
def allocating_in(device: torch.device, pool: PoolHandle) -> Iterator[None]:
    """Route the current stream's allocations to `pool`. Each use takes a reference, for `release_pool` to drop."""
    _C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: PoolHandle) -> None:
    _C._cuda_releasePool(device.index, pool)


def empty_host_cache() -> None:
    """The pinned allocator keeps 48 KiB of books for each dead pool."""
    _C._host_emptyCache()


def pool_state(device: torch.device, pool: PoolHandle) -> object:
    """How the pool is cut into blocks now, and which of them are allocated."""
    return _C._cuda_getCheckpointState(device.index, pool)


def restore_pool(device: torch.device, state: object, blocks: dict[int, int]) -> dict[int, torch.UntypedStorage]:
    """Put an idle pool back in `state`. Returns an owner for each of its `blocks`, which are sizes by address."""
    storages = {at: storage_at(at, nbytes, device) for at, nbytes in blocks.items()}
    _C._cuda_setCheckpointPoolState(device.index, state, [], [storage._cdata for storage in storages.values()])
    return storages


def room_for_generators(count: int) -> dict[str, Any]:
    """The keywords of a `CUDAGraph` that uses so many besides the default one. Where there is a limit, it is 8."""
    has_limit = count >= 8 and "num_rng_states" in inspect.signature(torch.cuda.CUDAGraph.__new__).parameters
    return {"num_rng_states": count + 1} if has_limit else {}


def register_generators(
    graph: torch.cuda.CUDAGraph, generators: Iterable[torch.Generator], device: torch.device
) -> None:
    if torch.__version__ < "2.14":  # later versions do it themselves, and complain if asked
        with torch.cuda.device(device):  # the seed that replays read is put on the current one
            for generator in generators:
                graph.register_generator_state(generator)


@contextlib.contextmanager
def without_cudnn_benchmark() -> Iterator[None]:
    """Cached plans are still used. A stand-in's alignment can miss the cache, and timing kernels is illegal here."""
    previous = _C._get_cudnn_benchmark()
    _C._set_cudnn_benchmark(False)
    try:
        yield
    finally:
        _C._set_cudnn_benchmark(previous)


@contextlib.contextmanager
def without_empty_graph_warning() -> Iterator[None]:
    """`catch_warnings` would make the program show again each warning that it shows only once."""
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    filters.insert(0, ignoring := ("ignore", re.compile("The CUDA Graph is empty"), Warning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset them
            filters.remove(ignoring)


def recover_from_invalid_capture(device: torch.device, pool: PoolHandle) -> None:
    """Do what an older `capture_end` skips when CUDA has invalidated the capture."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device.index, pool)
        _C._cuda_releasePool(device.index, pool)
    # The default generator believes that the capture is still going on until another one ends.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()


_IS_CAPTURING = ThreadPatch("torch.cuda.graphs", "", "_cuda_isCurrentStreamCapturing")


def answering_capturing(answer: Callable[[Callable[[], bool]], bool]) -> contextlib.AbstractContextManager[None]:
    """Have `torch.cuda.is_current_stream_capturing()` call `answer` on this thread, with a way to the truth."""
    return _IS_CAPTURING.around(lambda real: answer(lambda: torch.cuda.is_initialized() and real()))
