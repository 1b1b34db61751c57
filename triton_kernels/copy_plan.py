"""A list of copies, prepared ahead of time so that a launch costs the host little."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_void_p
from typing import Any

import torch

from . import driver
from .codegen import Launch, address_names, define_launch
from .copy import Copy, simplify
from .device_table import DeviceTable
from .loading import SLOT_COUNTS, loaded_kernel, require_driver
from .table import Tuning, build_table

_DEFAULT_TUNING = Tuning()
# Triton adds pointers to scratch memory after a kernel's own parameters. The driver reads as many as there are.
_HIDDEN_PARAMETERS = 4
_STREAM_AT = driver.LaunchConfig.stream.offset


class CopyPlan:
    """Copies on one CUDA device, compiled, loaded and described to the device ahead of time.

    `launch(raw_stream, rows, *addresses)` queues them. It takes, for each copy in order, the target's address if
    the copy fixes none, then the source's. `rows` is how many rows of each padded copy are real. There is one
    device call for every 128 addresses, and none if no bytes move.

    A launch checks nothing: the caller answers for addresses, `rows` and overlap. `launch` keeps all that it needs
    alive, and may be dropped while its work is queued, but not while a graph that recorded it can still replay.
    Plans can be made and launched on any thread, with any device current, and during a capture.

    Raises `TritonUnavailable` if the copies need the kernel and it cannot run. One dense copy does not need it.
    """

    __slots__ = ("launch",)

    def __init__(self, copies: Sequence[Copy], device: torch.device, tuning: Tuning = _DEFAULT_TUNING) -> None:
        require_driver()
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        moving = {number: copy for number, copy in enumerate(copies) if 0 not in copy.sizes}
        names: dict[str, Any] = {"retry": functools.partial(_retry, index)}
        body: list[str] = []
        if len(moving) == 1 and not simplify(*moving.values()).dims:
            body += _memcpy(*moving.popitem(), names)
        for suffix, group in enumerate(_groups(moving)):
            body += _kernel_launch(group, index, tuning, str(suffix), names)
        self.launch: Launch = define_launch(copies, body, names)
        if torch.cuda.device_count() > 1:
            # Stream 0 is the current device's: with another one current, a copy could succeed, out of order.
            names |= {"current": torch.cuda.current_device, "switch": functools.partial(_switch, index, self.launch)}
            arguments = ", ".join(["stream", "rows", *address_names(enumerate(copies))])
            self.launch = define_launch(copies, [f"if current() != {index}: return switch({arguments})", *body], names)


def _groups(copies: dict[int, Copy]) -> Iterator[dict[int, Copy]]:
    group: dict[int, Copy] = {}
    used = 0
    for number, copy in copies.items():
        slots = (copy.target is None) + (copy.source is None)
        if used + slots > SLOT_COUNTS[-1]:
            yield group
            group, used = {}, 0
        group[number] = copy
        used += slots
    if group:
        yield group


def _memcpy(number: int, copy: Copy, names: dict[str, Any]) -> list[str]:
    """The lines that queue one dense copy. What they use is added to `names`."""
    # Converting what is fixed beforehand is faster than declaring argument types, and than `cuda.bindings`.
    pointer = c_void_p.from_param
    names |= {"memcpy": driver.library().cuMemcpyAsync, "pointer": pointer, "nbytes": pointer(simplify(copy).nbytes)}
    names |= {"target": pointer(copy.target), "source": pointer(copy.source)}
    target = f"pointer(t{number})" if copy.target is None else "target"
    source = f"pointer(s{number})" if copy.source is None else "source"
    arguments = f"{target}, {source}, nbytes, pointer(stream)"
    return [f"if memcpy({arguments}): retry(memcpy, {arguments})"]


def _kernel_launch(group: dict[int, Copy], index: int, tuning: Tuning, suffix: str, names: dict[str, Any]) -> list[str]:
    """The lines that launch one group. What they use is added to `names`."""
    table, addresses = build_table(list(group.values()), tuning), address_names(group.items())
    slots = next(count for count in SLOT_COUNTS if count >= len(addresses))
    function, binary = loaded_kernel(index, slots, table.tiled, tuning)
    config = driver.LaunchConfig((table.blocks, 1, 1), (binary.threads, 1, 1), binary.shared_nbytes)
    uploaded = DeviceTable(table.data, index)
    names |= {
        "run": driver.library().cuLaunchKernelEx,
        f"function{suffix}": c_void_p.from_param(function),
        # "n" packs twice as fast as "q". The gap is the configuration's empty list of attributes.
        f"pack{suffix}": struct.Struct(f"n{ctypes.sizeof(config) - _STREAM_AT - 8}x{1 + len(addresses)}n").pack_into,
        f"streams{suffix}": uploaded.streams,
        f"frames{suffix}": [],
        f"new_frame{suffix}": functools.partial(_new_frame, config, slots, uploaded, table.blocks_offset),
    }
    arguments = f"config, function{suffix}, parameters, None"
    # Other threads run until the driver has read a frame, so each launch borrows one. A lock would cost more.
    return [
        f"streams{suffix}.add(stream)",
        f"try: buffer, config, parameters = frame = frames{suffix}.pop()",
        f"except IndexError: buffer, config, parameters = frame = new_frame{suffix}()",
        f"pack{suffix}({', '.join(['buffer', str(_STREAM_AT), 'stream', 'rows', *addresses])})",
        f"if run({arguments}): retry(run, {arguments})",
        f"frames{suffix}.append(frame)",
    ]


def _new_frame(
    config: driver.LaunchConfig, slots: int, table: DeviceTable, blocks_offset: int
) -> tuple[bytearray, object, object]:
    """One buffer with the configuration and the parameters, so that one call writes all that changes."""
    buffer = bytearray(bytes(config) + bytes(8 * (1 + slots + _HIDDEN_PARAMETERS)))
    buffer += struct.pack("QQ", table.address, table.address + blocks_offset)
    memory = (ctypes.c_char * len(buffer)).from_buffer(buffer)
    start = ctypes.addressof(memory)
    *others, headers, blocks = range(start + ctypes.sizeof(config), start + len(buffer), 8)
    return buffer, byref(memory), byref((c_void_p * (2 + len(others)))(headers, blocks, *others))


def _retry(index: int, call: Callable[..., int], *arguments: object) -> None:
    """A thread that has made no CUDA call yet has no context, and the driver queued nothing."""
    with driver.on_device(index):
        driver.check(call(*arguments), "launching a copy")


def _switch(index: int, launch: Launch, *arguments: int) -> None:
    with driver.on_device(index):
        launch(*arguments)
