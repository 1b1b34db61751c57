"""The CUDA engine: capturing, and the streams, workspaces and lifetimes that a real GPU cares about."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from graphtrack.compat import cublas, distributed, graphs, modes
from graphtrack.compat.storage import Unobserved, raw_stream
from graphtrack.memory import deferred, segments
from graphtrack.replay.obstacle import Obstacle
from graphtrack.triton_kernels import driver


class GuardedGraph(torch.cuda.CUDAGraph):
    guarded = True  # tells `track()` that it has nothing to check


def _on_death(owner: object, action: Callable[..., None], *args: Any) -> None:
    """Destroying a graph or a pool in the middle of anyone's capture breaks that capture."""
    held = [functools.partial(action, *args)]
    weakref.finalize(owner, lambda: deferred.when_safe(held.pop())).atexit = False


def release_cache(*, host: bool = False) -> None:
    """Return cached segments to the driver, but not beside NCCL: a free waits for the device, and so for other ranks.

    Torch still does it when an allocation outside a capture fails.
    """
    if not distributed.uses_nccl():
        with deferred.beside_captures():
            torch.cuda.empty_cache()
            if host:
                graphs.empty_host_cache()


def live_blocks(pool: graphs.PoolHandle) -> dict[int, int]:
    return segments.live_blocks(segments.allocator_segments(pool))


def block_states(pool: graphs.PoolHandle) -> set[str]:
    return {block["state"] for block in segments.blocks(segments.allocator_segments(pool))}


@contextlib.contextmanager
def branched(trunk: torch.cuda.Stream, branch: torch.cuda.Stream) -> Iterator[None]:
    """Make `branch` current, and order its work as if it were queued on `trunk`."""
    branch.wait_stream(trunk)
    try:
        with torch.cuda.stream(branch):
            yield
    finally:
        trunk.wait_stream(branch)


class Streams:
    """A device's capture stream, and the order of everything that uses its pools. Callers hold the device's lock."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.capture = graphs.private_stream(device)
        self.private = [self.capture]  # the others take the matmuls of a call's side streams
        self._last = torch.cuda.current_stream(device)
        self.last_raw = self._last.cuda_stream
        # A stream that is not torch's may be destroyed between calls, so an event stands for its work.
        self.is_external, self._left = graphs.is_external(self._last), torch.cuda.Event()
        self._workspaces = torch.cuda.graph_pool_handle()
        self._holds_workspaces = False
        self.pools = 0
        deferred.wait_for_captures_of(
            device.index, lambda: self.capture.cuda_stream if self.is_external else self.last_raw
        )

    def follow(self) -> None:
        """Graphs share memory, so the current stream must wait for the one that used it last."""
        if raw_stream(self.device.index) != self.last_raw:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(self._left) if self.is_external else current.wait_stream(self._last)
            self._last, self.last_raw, self.is_external = current, current.cuda_stream, graphs.is_external(current)
            self.leave()

    def leave(self) -> None:
        """After queueing work that uses a pool."""
        if self.is_external and raw_stream(self.device.index) == self.last_raw:
            self._left.record(self._last)

    @contextlib.contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        self.follow()
        try:
            with branched(self._last, self.capture):
                yield
        finally:
            self.leave()

    def drain(self) -> None:
        """Wait for every replay. Waiting for the whole device would break a capture on another thread."""
        with deferred.beside_captures():
            is_current = raw_stream(self.device.index) == self.last_raw
            (self._left if self.is_external and not is_current else self._last).synchronize()

    def follow_all(self) -> None:
        """Have the current stream wait for those of `torch.cuda.Stream()`. One of NCCL's might wait for this rank."""
        self.follow()
        with deferred.beside_captures():
            for stream in () if distributed.uses_nccl() else graphs.pooled_streams(self.device):
                if not (driver.is_capturing(self.device.index, stream.cuda_stream) or stream.query()):
                    self._last.wait_stream(stream)

    def prime_workspaces(self, count: int = 1) -> None:
        """Put this thread's cuBLAS workspaces for the first `count` private streams in a pool of their own.

        Graphs keep writing to a workspace after torch has freed it, as it does whenever a graph is destroyed or
        Inductor captures. Freed into this pool, the bytes can only ever become a workspace again.
        """
        self.private += [graphs.private_stream(self.device) for _ in range(len(self.private), count)]
        for stream in self.private[:count] if cublas.CACHES_WORKSPACES else ():
            with Unobserved(), modes.raw(), branched(self._last, stream):
                self._multiply()

    def _multiply(self) -> None:
        with graphs.allocating_in(self.device, self._workspaces):
            if self._holds_workspaces:
                graphs.release_pool(self.device, self._workspaces)  # one reference is enough
            self._holds_workspaces = True
            matrix, out = torch.ones(2, 16, 16, dtype=torch.float32, device=self.device)
            torch.mm(matrix, matrix, out=out)
            torch.addmm(matrix[0], matrix, matrix, out=out)

    def release_workspaces(self) -> None:
        if self._holds_workspaces and not self.pools and not live_blocks(self._workspaces):
            graphs.release_pool(self.device, self._workspaces)
            self._workspaces, self._holds_workspaces = torch.cuda.graph_pool_handle(), False


@functools.cache
def streams_of(device: torch.device) -> Streams:
    return Streams(device)


class CudaPool:
    """An allocator pool. Its one large segment is cut up anew by each graph, so graphs of any size can share it."""

    def __init__(self, device: torch.device, seed_nbytes: int) -> None:
        self.streams = streams_of(device)
        self.handle = torch.cuda.graph_pool_handle()
        self.broken = False
        if seed_nbytes:
            release_cache()  # what the warm-up left in the cache is what the pool is about to need
        # Torch cannot capture into a pool whose last graph has died, so this one lives as long as the pool.
        anchor = GuardedGraph()
        self.streams.pools += 1
        _on_death(self, _destroy_pool, self.streams, anchor)
        with deferred.undisturbed(), self._capturing(anchor):
            torch.empty(seed_nbytes, dtype=torch.uint8, device=device)
            torch.zeros(1, device=device)

    @contextlib.contextmanager
    def capture(self, graph: "CudaGraph", generators: Iterable[torch.Generator], workspaces: int) -> Iterator[None]:
        with deferred.undisturbed():
            self.streams.prime_workspaces(workspaces)
            graphs.register_generators(graph.graph, generators, self.streams.device)
            with self._capturing(graph.graph), graphs.without_cudnn_benchmark():
                yield

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        with self.streams.on_capture_stream():
            # Thread-local: NCCL's watchdog and the data loader's pinning thread go on calling CUDA meanwhile.
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
            try:
                yield
            except BaseException:
                with contextlib.suppress(Obstacle):
                    self._end(graph)
                raise
            self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        torch.cuda.set_stream(self.streams.capture)
        try:
            with graphs.without_empty_graph_warning():
                graph.capture_end()
        except RuntimeError as error:
            self.broken = True
            graphs.recover_from_invalid_capture(self.streams.device, self.handle)
            cause = f"CUDA refused its capture ({str(error).splitlines()[0]})"
            raise Obstacle(cause, "Look for a wait, an allocation or a stream that is never joined.") from None


class CudaGraph:
    """A graph, and the memory that has to outlive its last replay."""

    def __init__(self, pool: CudaPool, generators: int = 0) -> None:
        self.graph = GuardedGraph(**graphs.room_for_generators(generators))
        self.streams = pool.streams
        self.groups: set[str] = set()  # the process groups of its collectives, and of its backward's
        self._kept: list[object] = [pool]
        _on_death(self, _destroy_graph, pool.streams, self.graph, self._kept)

    def keep(self, *memory: object) -> None:
        self._kept += memory


def _destroy_graph(streams: Streams, graph: torch.cuda.CUDAGraph, kept: list[object]) -> None:
    streams.drain()  # teardown does not wait for replays
    graph.reset()
    kept.clear()


def _destroy_pool(streams: Streams, anchor: torch.cuda.CUDAGraph) -> None:
    anchor.reset()
    streams.pools -= 1
    streams.release_workspaces()
    release_cache(host=True)
