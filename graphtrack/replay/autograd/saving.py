"""What a captured forward saves for its backward, and how that backward reuses the bytes once it has read them."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from graphtrack.compat import dispatcher, graphs
from graphtrack.compat.storage import Unobserved
from graphtrack.observe.recorder import Recorder, storage_of
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime.cuda import block_states, live_blocks, release_cache
from graphtrack.replay.runtime.pool import Need, ReplayPool
from graphtrack.replay.runtime.window import Window


class Saved:
    """One tensor that the capture's autograd graph has saved."""

    __slots__ = ("__weakref__", "is_lent", "most_reads", "reads", "tensor", "window")

    def __init__(self, tensor: Tensor) -> None:
        with Unobserved():
            self.tensor: Tensor | None = tensor.detach()
            is_plain = storage_of(tensor) is not None and not dispatcher.dispatches(type(tensor))
            self.window = Window.of(tensor) if is_plain else None
        self.reads = self.most_reads = 0  # in this backward, and in any one before it
        self.is_lent = False

    def point_at(self, address: int | None) -> None:
        """From now on it owns nothing: it looks at its storage's place in the pool, or with None at nothing."""
        with torch.inference_mode(False):
            self.tensor = None if address is None or self.window is None else self.window.at(address)

    def unpack(self) -> Tensor:
        tensor = self.tensor
        if tensor is None:
            raise Obstacle("it reads a saved tensor more often than before", "Read it once.", retry=True)
        self.reads += 1
        if self.is_lent and self.reads == self.most_reads:
            self.tensor = None
        with Unobserved():
            return tensor.detach()  # a custom backward may change the layout of what it gets


@contextlib.contextmanager
def saving_into(saved: weakref.WeakSet[Saved]) -> Iterator[None]:
    def pack(tensor: Tensor) -> Saved:
        saved.add(one := Saved(tensor))
        return one

    with torch.autograd.graph.saved_tensors_hooks(pack, Saved.unpack):
        yield


class Recycling:
    """Lets a backward that frees its graph be captured in the forward's pool, where it frees what eager would.

    Made while the forward's tensors are alive. For the backward's capture the allocator is put back in that state,
    and each `Saved` owns its block until its last read.
    """

    def __init__(self, pool: ReplayPool, saved: Iterable[Saved]) -> None:
        assert pool.cuda is not None
        self._pool, self._cuda = pool, pool.cuda
        self._blocks = live_blocks(pool.cuda.handle)
        self._state = graphs.pool_state(pool.device, pool.cuda.handle)
        plain = ((one, one.tensor.untyped_storage()) for one in saved if one.window and one.tensor is not None)
        self._saved = [(one, storage.data_ptr()) for one, storage in plain if storage.data_ptr() in self._blocks]

    @staticmethod
    def is_possible(pool: ReplayPool) -> bool:
        return pool.cuda is not None and block_states(pool.cuda.handle) <= {"inactive", "active_allocated"}

    def restart(self) -> None:
        """Call it before each backward."""
        for saved, _ in self._saved:
            saved.reads, saved.most_reads = 0, max(saved.reads, saved.most_reads)

    def pool(self, device: torch.device, need: Need) -> ReplayPool | None:
        """None if somebody owns a block, as a `ctx` attribute does: going back to the forward's state would free it."""
        if device != self._pool.device or self._cuda.broken or block_states(self._cuda.handle) != {"inactive"}:
            return None
        if need.seed_nbytes:
            release_cache()  # the warm-up ran on the capture stream, whose cache nobody else can use
        return self._pool.annex(need.arena_nbytes)

    @contextlib.contextmanager
    def lending(self, pool: ReplayPool, recorder: Recorder) -> Iterator[None]:
        if pool.cuda is not self._cuda:
            yield
            return
        windows = [saved.tensor for saved, _ in self._saved]
        try:
            self._lend(recorder)
            yield
        finally:
            for (saved, _), window in zip(self._saved, windows, strict=True):
                saved.tensor, saved.is_lent = window, False

    def _lend(self, recorder: Recorder) -> None:
        storages = graphs.restore_pool(self._pool.device, self._state, self._blocks)
        for saved, address in self._saved:
            assert saved.window is not None
            recorder.storage(storages[address], "intermediate")
            with torch.inference_mode(False):
                saved.tensor, saved.is_lent = saved.window.over(storages[address]), True
