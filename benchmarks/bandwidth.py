"""The copy kernel beside `cudaMemcpyAsync` and `torch._foreach_copy_`: bandwidth, block sizes and host time.

Run by `python -m benchmarks`, or alone with `python -m benchmarks.bandwidth [--quick]`.
"""

import functools
import itertools
import math
import statistics
import sys
import timeit
from collections.abc import Callable, Sequence

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor

import graphtrack
from graphtrack.liveness.text import format_nbytes
from graphtrack.memory.copies import copier
from graphtrack.triton_kernels import Copy, CopyPlan, Tuning

LAYOUTS = ("dense", "sliced", "transposed")
# The payload is split, because a lone dense tensor would be handed to the driver's memcpy.
PIECES = 4
# Several times any GPU's L2 cache. Writing it also keeps the device busy while the host queues the copy.
FLUSH_NBYTES = 256 << 20
# Lanes, tile and warps, with 2 to 8 accesses for each thread.
SWEEP = [(32 * warps * each, tile, warps) for warps in (2, 4, 8) for each in (2, 4, 8) for tile in (32, 64)]


def run(device: torch.device, quick: bool) -> list[Table]:
    if device.type != "cuda":
        return [_host_time(device, quick)]
    # The widest case holds a source twice the payload, a target, and a pair for the memcpy.
    room = (torch.cuda.mem_get_info(device)[0] - FLUSH_NBYTES) // 6
    sizes = [1 << power for power in (range(10, 21, 5) if quick else range(10, 31, 2)) if 1 << power <= room]
    with torch.cuda.device(device):
        tables = [_bandwidth(device, sizes, quick), _sweep(device, min(sizes[-1], 256 << 20), quick)]
        torch.cuda.empty_cache()
        return [*tables, _host_time(device, quick)]


def _bandwidth(device: torch.device, sizes: Sequence[int], quick: bool) -> Table:
    table = _table(
        f"Copy bandwidth on {_name(device)}, GB/s read and written, median (90th percentile of time)",
        ["payload", "source", "graphtrack", "memcpy", "foreach", "of memcpy"],
    )
    table.caption = f"{PIECES} float32 tensors into dense targets. cudaMemcpyAsync moves as many bytes in one piece."
    for nbytes, layout in itertools.product(sizes, LAYOUTS):
        targets, sources = _tensors(device, nbytes, layout)
        flat_target, flat_source = torch.empty(2, nbytes, dtype=torch.uint8, device=device)
        calls = [
            _kernel(targets, sources, Tuning()),
            functools.partial(flat_target.copy_, flat_source),
            functools.partial(torch._foreach_copy_, targets, sources),
        ]
        times = _device_seconds(calls, device, quick)
        cells = [f"{_rate(nbytes, statistics.median(own))} ({_rate(nbytes, _tail(own))})" for own in times]
        share = statistics.median(times[1]) / statistics.median(times[0])
        table.add_row(format_nbytes(nbytes), layout, *cells, f"{share:.0%}")
        del targets, sources, flat_target, flat_source, calls
    return table


def _sweep(device: torch.device, nbytes: int, quick: bool) -> Table:
    table = _table(
        f"Block sizes on {_name(device)}, GB/s for {format_nbytes(nbytes)}", ["lanes", "tile", "warps", *LAYOUTS]
    )
    table.caption = "The first row is the default."
    others = [(1024, 64, 8)] if quick else SWEEP
    tunings = list(dict.fromkeys([Tuning(), *itertools.starmap(Tuning, others)]))
    columns = []
    for layout in LAYOUTS:
        targets, sources = _tensors(device, nbytes, layout)
        times = _device_seconds([_kernel(targets, sources, tuning) for tuning in tunings], device, quick)
        columns.append([_rate(nbytes, statistics.median(own)) for own in times])
    for tuning, *rates in zip(tunings, *columns, strict=True):
        table.add_row(str(tuning.lanes), str(tuning.tile), str(tuning.warps), *rates)
    return table


def _host_time(device: torch.device, quick: bool) -> Table:
    table = _table(
        f"Host microseconds to copy (8, 64) tensors of four dtypes on {_name(device)}",
        ["tensors", "a plan's launch", "copy_many", "_foreach_copy_"],
    )
    dtypes = (torch.float32, torch.int64, torch.bfloat16, torch.bool)
    for count in (1, 8, 32):
        sources = [torch.zeros(8, 64, dtype=dtypes[index % 4], device=device) for index in range(count)]
        targets = [torch.empty_like(source) for source in sources]
        calls = [
            _bound(copier(_copies(targets, sources), device), sources),
            functools.partial(graphtrack.copy_many, targets, sources),
            functools.partial(torch._foreach_copy_, targets, sources),
        ]
        best = [math.inf] * len(calls)
        for _, (index, call) in itertools.product(range(20 if quick else 300), enumerate(calls)):
            # Short bursts, so that a full launch queue never makes the host wait.
            best[index] = min(best[index], timeit.timeit(call, number=20) / 20)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        table.add_row(str(count), *(f"{seconds * 1e6:.1f}" for seconds in best))
    return table


def _tensors(device: torch.device, nbytes: int, layout: str) -> tuple[list[Tensor], list[Tensor]]:
    elements = nbytes // 4 // PIECES
    height = 1 << (elements.bit_length() - 1) // 2
    width = elements // height
    strides = {"dense": (width, 1), "sliced": (2 * width, 1), "transposed": (1, height)}[layout]
    targets = [torch.empty(height, width, device=device) for _ in range(PIECES)]
    return targets, [torch.empty_strided((height, width), strides, device=device) for _ in range(PIECES)]


def _copies(targets: list[Tensor], sources: list[Tensor]) -> list[Copy]:
    return [
        Copy(tuple(source.shape), source.itemsize, target.stride(), source.stride(), target.data_ptr())
        for target, source in zip(targets, sources, strict=True)
    ]


def _kernel(targets: list[Tensor], sources: list[Tensor], tuning: Tuning) -> Callable[[], None]:
    return _bound(CopyPlan(_copies(targets, sources), targets[0].device, tuning).launch, sources)


def _bound(launch: Callable[..., None], sources: list[Tensor]) -> Callable[[], None]:
    stream = torch.cuda.current_stream(sources[0].device).cuda_stream if sources[0].is_cuda else 0
    return functools.partial(launch, stream, 0, *(source.data_ptr() for source in sources))


def _device_seconds(calls: Sequence[Callable[[], object]], device: torch.device, quick: bool) -> list[list[float]]:
    """Time the calls in turn, round after round, each from a cold cache. The first round is left out."""
    flush = torch.empty(FLUSH_NBYTES, dtype=torch.uint8, device=device)
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in calls]
    for _, (own, call) in itertools.product(range(6 if quick else 31), zip(events, calls, strict=True)):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        call()
        end.record()
        own.append((start, end))
    torch.cuda.synchronize(device)
    return [[start.elapsed_time(end) / 1e3 for start, end in own[1:]] for own in events]


def _tail(seconds: list[float]) -> float:
    return statistics.quantiles(seconds, n=10, method="inclusive")[-1]


def _rate(nbytes: int, seconds: float) -> str:
    return f"{2 * nbytes / seconds / 1e9:,.1f}"


def _name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def _table(title: str, headings: Sequence[str]) -> Table:
    table = Table(title=Text(title, style="table.title"))
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


if __name__ == "__main__":
    Console().print(*run(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), "--quick" in sys.argv))
