"""Reading the graph that a stream is capturing into. Where the driver cannot or will not say, the answer is None."""

import ctypes
import functools
import itertools
import re
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from graphtrack.triton_kernels import driver

_ACTIVE = _INVALID_VALUE = 1
_KERNEL, _MEMCPY, _MEMSET, _EMPTY, _WAIT_EVENT, _RECORD_EVENT = 0, 1, 2, 5, 6, 7
_HOST_MEMORY = 1
_END, _BUFFER, _BUFFER_SIZE = 0, 1, 2  # the tags in a launch's `extra`
_CALLS = (
    "cuStreamGetCaptureInfo_v3 cuGraphGetNodes cuGraphNodeGetType cuGraphKernelNodeGetParams_v2 cuFuncGetParamInfo"
    " cuGraphMemcpyNodeGetParams cuGraphMemsetNodeGetParams"
)


class GraphNode(NamedTuple):
    name: str
    arguments: tuple[bytes, ...] = ()  # a kernel's, which have no types
    source: range = range(0)  # the addresses that a copy reads
    target: range = range(0)  # and those that a copy or a memset writes


class _KernelParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("dimensions", c_uint * 7),
        ("arguments", POINTER(c_void_p)),
        ("extra", POINTER(c_void_p)),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


class _CopyEnd(ctypes.Structure):
    """The source or the destination in a CUDA_MEMCPY3D."""

    _fields_ = (
        ("position", c_size_t * 4),
        ("memory_type", c_int),
        ("host", c_uint64),
        ("device", c_uint64),
        ("rest", c_uint64 * 4),
    )


class _CopyParams(ctypes.Structure):
    _fields_ = (("ends", _CopyEnd * 2), ("extent", c_size_t * 3))


class _FillParams(ctypes.Structure):
    """CUDA_MEMSET_NODE_PARAMS."""

    _fields_ = (
        ("address", c_uint64),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("itemsize", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    )


@functools.cache
def _driver() -> Any:
    """None before CUDA 12.4."""
    try:
        library = None if torch.version.hip else driver.library()
    except OSError:
        return None
    return library if all(hasattr(library, name) for name in _CALLS.split()) else None


def is_readable() -> bool:
    return _driver() is not None


def _graph(stream: int) -> c_void_p | None:
    """Asked anew each time: an error that invalidates a capture may destroy its graph."""
    status, graph = c_int(), c_void_p()
    if (cuda := _driver()) is None:
        return None
    failed = cuda.cuStreamGetCaptureInfo_v3(c_void_p(stream), byref(status), None, byref(graph), None, None, None)
    return None if failed or status.value != _ACTIVE or not graph else graph


def counter(stream: int) -> Callable[[], int | None]:
    """What gives the number of nodes. It is called twice for each op, so its arguments are made once."""
    if (cuda := _driver()) is None:
        return lambda: None
    status, graph, size = c_int(), c_void_p(), c_size_t()
    asked = c_void_p(stream), byref(status), None, byref(graph), None, None, None
    find_graph = functools.partial(cuda.cuStreamGetCaptureInfo_v3, *asked)
    count_nodes = functools.partial(cuda.cuGraphGetNodes, graph, None, byref(size))
    return lambda: None if find_graph() or status.value != _ACTIVE or not graph or count_nodes() else size.value


def is_other_graph(stream: int, other: int) -> bool:
    """Whether `other` captures into another graph than `stream`, such as the body of a conditional node."""
    ours, theirs = _graph(stream), _graph(other)
    return ours is not None and theirs is not None and ours.value != theirs.value


def newest(stream: int, start: int, end: int) -> list[int] | None:
    """The nodes that were added since there were `start`. There are `end` now.

    The driver promises no order, so its list is trusted only if the stream's last nodes are at its end, or were until
    another stream of the capture added these.
    """
    if (graph := _graph(stream)) is None:
        return None
    nodes, size, status = (c_void_p * end)(), c_size_t(end), c_int()
    if _driver().cuGraphGetNodes(graph, nodes, byref(size)) or size.value != end:
        return None
    if not start:
        return [node or 0 for node in nodes]
    tail, edges = POINTER(c_void_p)(), c_void_p()
    answers = byref(status), None, None, byref(tail), byref(edges), byref(size)
    if _driver().cuStreamGetCaptureInfo_v3(c_void_p(stream), *answers) or status.value != _ACTIVE or not tail:
        return None
    added, last = [node or 0 for node in nodes[start:]], set(tail[: size.value])
    # In a list that had the newest first, the stream's last node would come right after the added ones.
    return added if last & set(added) or (nodes[start - 1] in last and start - 1 != len(added)) else None


def read(node: int) -> GraphNode | None:
    """The node's capture must still be under way."""
    cuda, handle, kind = _driver(), c_void_p(node), c_int()
    if cuda.cuGraphNodeGetType(handle, byref(kind)):
        return None
    if kind.value == _KERNEL:
        kernel = _KernelParams()
        arguments = None if cuda.cuGraphKernelNodeGetParams_v2(handle, byref(kernel)) else _arguments(kernel)
        return GraphNode(_kernel_name(kernel), tuple(arguments)) if arguments else None
    if kind.value == _MEMCPY:
        copy = _CopyParams()
        if cuda.cuGraphMemcpyNodeGetParams(handle, byref(copy)):
            return None
        ends = [(end.host if end.memory_type == _HOST_MEMORY else end.device) + end.position[0] for end in copy.ends]
        return _transfer("memcpy", ends, copy.extent[0], copy.extent[1] * copy.extent[2])
    if kind.value == _MEMSET:
        fill = _FillParams()
        if cuda.cuGraphMemsetNodeGetParams(handle, byref(fill)):
            return None
        return _transfer("memset", [fill.address], fill.itemsize * fill.width, fill.height)
    return GraphNode("") if kind.value in (_EMPTY, _WAIT_EVENT, _RECORD_EVENT) else None


def _transfer(name: str, ends: list[int], row_nbytes: int, rows: int) -> GraphNode:
    """Several rows have gaps between them, so of those only the starts are given."""
    if rows > 1:
        return GraphNode(name, tuple(end.to_bytes(8, "little") for end in ends))
    spans = [range(0), *(range(end, end + row_nbytes) for end in ends)]
    return GraphNode(name, (), *spans[-2:])


def _kernel_name(kernel: _KernelParams) -> str:
    ask, name = getattr(_driver(), "cuFuncGetName" if kernel.function else "cuKernelGetName", None), c_char_p()
    if ask is None or ask(byref(name), c_void_p(kernel.function or kernel.kernel)) or not name.value:
        return "kernel"
    text = name.value.decode(errors="replace")
    signature = torch._C._demangle(text) if text.startswith("_Z") else text  # type: ignore[attr-defined]
    return "kernel." + re.split(r"[<(]", signature.replace("(anonymous namespace)::", ""))[0].removeprefix("void ")


def words(node: int) -> list[int] | None:
    """What may be addresses in a node."""
    if (found := read(node)) is None:
        return None
    ends = [span.start for span in (found.source, found.target) if span.start]
    return [word for argument in found.arguments for word in words_in(argument)] + ends


def bytes_at(address: int, nbytes: int) -> bytes:
    return bytes((ctypes.c_char * nbytes).from_address(address))


def words_in(data: bytes) -> list[int]:
    return memoryview(data[: len(data) // 8 * 8]).cast("Q").tolist()


def _arguments(kernel: _KernelParams) -> list[bytes] | None:
    places = _parameters(kernel)
    if kernel.arguments:
        if places is None or not all(addresses := kernel.arguments[: len(places)]):
            return None
        return [bytes_at(address, len(place)) for address, place in zip(addresses, places, strict=True)]
    if (packed := _packed(kernel.extra) if kernel.extra else None) is None:
        return None
    return [packed[place.start : place.stop] for place in places] if places else [packed]


def _parameters(kernel: _KernelParams) -> list[range] | None:
    """Where each one lies in a packed buffer."""
    describe = _driver().cuFuncGetParamInfo if kernel.function else getattr(_driver(), "cuKernelGetParamInfo", None)
    if describe is None or not (function := kernel.function or kernel.kernel):
        return None
    found, offset, nbytes = list[range](), c_size_t(), c_size_t()
    while not (status := describe(c_void_p(function), c_size_t(len(found)), byref(offset), byref(nbytes))):
        found.append(range(offset.value, offset.value + nbytes.value))
    return found if status == _INVALID_VALUE else None


def _packed(extra: Any) -> bytes | None:
    given = {}
    for at in itertools.count(0, 2):
        if (tag := extra[at] or _END) not in (_BUFFER, _BUFFER_SIZE):
            break
        given[tag] = extra[at + 1]
    if not (given.get(_BUFFER) and given.get(_BUFFER_SIZE)):
        return None
    return bytes_at(given[_BUFFER], c_size_t.from_address(given[_BUFFER_SIZE]).value)
