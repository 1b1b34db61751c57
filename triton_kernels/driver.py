"""The few CUDA calls that PyTorch does not expose, through ctypes, so that no C compiler is needed."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, Literal, NamedTuple

_ATTRIBUTE_MEMORY_TYPE, _ATTRIBUTE_IS_MANAGED, _ATTRIBUTE_DEVICE_ORDINAL = 2, 8, 9
_MEMORY_TYPE_DEVICE = 2
_CAPTURE_MODE_RELAXED = 2
_STREAM_NON_BLOCKING = 1
_NOT_READY, _IMPLICIT_CAPTURE = 600, 906


class CudaError(RuntimeError):
    """A CUDA call failed. PyTorch raises a RuntimeError for the same failures."""


class Place(NamedTuple):
    """Where CUDA says that an address is."""

    kind: Literal["host", "device", "managed"]
    ordinal: int


@functools.cache
def library() -> Any:
    """The driver. Raises OSError where there is none."""
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _runtime() -> Any:
    # PyTorch has loaded its CUDA runtime into the global namespace. A second copy would keep its own state.
    return ctypes.CDLL(None)


def check(status: int, doing: str) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise CudaError(f"CUDA error {status} while {doing}: {(text.value or b'unknown error').decode()}")


def place_of(address: int) -> Place:
    """An address that CUDA has never heard of is the host's."""
    attributes = (c_int * 3)(_ATTRIBUTE_MEMORY_TYPE, _ATTRIBUTE_IS_MANAGED, _ATTRIBUTE_DEVICE_ORDINAL)
    answers = (c_int * 3)()
    slots = (c_void_p * 3)(*range(ctypes.addressof(answers), ctypes.addressof(answers) + 12, 4))
    check(library().cuPointerGetAttributes(3, attributes, slots, c_void_p(address)), "looking up an address")
    memory_type, managed, index = answers
    return Place("managed" if managed else "device" if memory_type == _MEMORY_TYPE_DEVICE else "host", index)


@functools.cache
def primary_context(index: int) -> int:
    """The context that PyTorch uses on a device."""
    device, context = c_int(), c_void_p()
    check(library().cuDeviceGet(byref(device), index), f"finding device {index}")
    check(library().cuDevicePrimaryCtxRetain(byref(context), device), f"opening device {index}")
    return context.value or 0


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """Make a device's context current."""
    previous = c_void_p()
    library().cuCtxGetCurrent(byref(previous))
    check(library().cuCtxSetCurrent(c_void_p(primary_context(index))), f"switching to device {index}")
    try:
        yield
    finally:
        # To PyTorch a thread with no context is on device 0, so that one can stay, as after any runtime call.
        if previous.value or index:
            library().cuCtxSetCurrent(previous)


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Let this thread allocate, and wait for a stream that is not capturing, without breaking a capture."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    failed = _runtime().cudaThreadExchangeStreamCaptureMode(byref(mode))  # after a fault, when no capture is left
    try:
        yield
    finally:
        if not failed:
            _runtime().cudaThreadExchangeStreamCaptureMode(byref(mode))


@functools.cache
def private_stream(index: int) -> int:
    """A stream that nothing else queues work on or captures. PyTorch's come from a shared pool of 32."""
    stream = c_void_p()
    with on_device(index):
        check(_runtime().cudaStreamCreateWithFlags(byref(stream), _STREAM_NON_BLOCKING), "creating a stream")
    return stream.value or 0


def is_healthy(index: int) -> bool:
    """False after a kernel has faulted, when every call on the device fails."""
    try:
        with on_device(index), beside_captures():
            return _runtime().cudaStreamQuery(c_void_p(private_stream(index))) in (0, _NOT_READY)
    except CudaError:
        return False


def is_capturing(index: int, stream: int) -> bool:
    """Whether any thread is capturing a stream, so that waiting for it would break the capture."""
    status = c_int()
    with on_device(index):
        error = library().cuStreamIsCapturing(c_void_p(stream), byref(status))
    return bool(status.value or error == _IMPLICIT_CAPTURE)


def synchronize(stream: int) -> None:
    check(library().cuStreamSynchronize(c_void_p(stream)), "waiting for a stream")


def upload(address: int, data: bytes, stream: int) -> None:
    """Return once `data` is on the device, so that work on any stream sees it."""
    check(library().cuMemcpyAsync(c_void_p(address), data, c_size_t(len(data)), c_void_p(stream)), "uploading")
    synchronize(stream)


def load_function(cubin: bytes, name: str) -> int:
    """Load a kernel into the current context, for good: a graph may replay it at any time."""
    module, function = c_void_p(), c_void_p()
    check(library().cuModuleLoadData(byref(module), cubin), f"loading {name}")
    check(library().cuModuleGetFunction(byref(function), module, name.encode()), f"loading {name}")
    return function.value or 0


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_nbytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )
