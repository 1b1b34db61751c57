"""Turns a finished capture into a `Graph`: one generated function that guards, replays and makes the effects."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from graphtrack.compat import autograd, cudnn, distributed
from graphtrack.liveness import records
from graphtrack.memory import TensorMeta, deferred
from graphtrack.memory.collector import uncollected
from graphtrack.memory.layout import is_released
from graphtrack.memory.segments import allocator_segments, segment_records
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import serial
from graphtrack.observe.source import Source, Variable, commas
from graphtrack.replay.autograd import activation_spill, backward
from graphtrack.replay.autograd.saving import Recycling
from graphtrack.replay.cached_graph import Graph, Meta
from graphtrack.replay.guards.exact import MISS, Reader, Uses, write_guards
from graphtrack.replay.guards.fast_check import StorageTripwire
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.plan import generate
from graphtrack.replay.plan.derive import Footprint
from graphtrack.replay.plan.generate import Launch
from graphtrack.replay.record.capture import Job, Take, prepare, record
from graphtrack.replay.record.results import Effects, ExactStridesNeeded, Whereabouts
from graphtrack.replay.runtime import address_swap, collectives
from graphtrack.replay.runtime.cuda import live_blocks
from graphtrack.replay.runtime.pool import LOCK
from graphtrack.replay.runtime.window import Window
from graphtrack.replay.state.slots import Kind, Slot
from graphtrack.replay.state.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Captured:
    """A graph; and if tensors of its capture got out of sight, what to do once it has run, for the only time."""

    graph: Graph
    rescue: Callable[[], Obstacle] | None


def capture_graph(job: Job) -> Captured:
    """Raises `Obstacle`, with the program's state as it was."""
    try:
        return _capture_graph(job)
    except (Obstacle, torch.OutOfMemoryError) as error:
        if (isinstance(error, Obstacle) and not error.out_of_memory) or not distributed.uses_nccl():
            raise
    with deferred.beside_captures():
        torch.cuda.empty_cache()  # it was put off for NCCL's sake, and torch does not empty it inside a capture
    return _capture_graph(job)


def _capture_graph(job: Job) -> Captured:
    with LOCK:
        with uncollected():
            take = prepare(job)
        try:
            record(take)
            with uncollected():
                return _Assembly(take).finish()
        except BaseException as error:
            if isinstance(error, ExactStridesNeeded):
                job.lessons.exact_strides = True
            take.result, take.stores, take.stand_ins = None, [], {}
            if take.pool.cuda is not None and take.pool.cuda.broken:
                take.pool.retire("CUDA refused a capture in its pool")
            raise
        finally:
            take.release()


def refusal(snapshot: Snapshot, obstacle: Obstacle) -> Graph:
    """An entry that picks out the calls which would meet the same obstacle."""
    graph = Graph(obstacle=obstacle)
    read = Reader(source := Source("replay", args=Variable(), kwargs=Variable(), miss=MISS), snapshot)
    graph.end_with((value, "an object that it used") for value in write_guards(read, snapshot, Uses(), set()))
    source.body.append("return None")
    graph.run = source.build()
    return graph


class _Assembly:
    def __init__(self, take: Take) -> None:
        self.take, self.job, self.lessons = take, take.job, take.job.lessons
        self.graph = Graph(recorder=take.recorder, need=take.need)
        self.snapshot = self._widest_snapshot()
        self.read = Reader(Source("replay", args=Variable(), kwargs=Variable(), miss=MISS), self.snapshot)
        self.leaves: dict[int, Slot] = {}  # by the `id` of their stand-ins
        self.tensors = self.snapshot.of_kind(Kind.TENSOR)
        self.footprint = Footprint(take, self.snapshot)
        self.outside = self.footprint.outside

    def _widest_snapshot(self) -> Snapshot:
        """Code that ran only in the capture may lead to more slots. They are added to the snapshot's trees."""
        known = self.job.snapshot
        if self.lessons.names.size != known.names_size:
            known.extend(self.lessons.snapshot(known.args.value, known.kwargs.value))
        if known.obstacle is not None:
            raise known.obstacle
        return known

    def finish(self) -> Captured:
        take, source = self.take, self.read.source
        self.footprint.check_memory()
        uses = self.footprint.uses()
        vocabulary = {op.name for op in take.recorder.recording.ops} | self.lessons.names.mentioned
        watched = write_guards(self.read, self.snapshot, uses, vocabulary)
        self.footprint.guard_hidden_memory(self.read, uses)
        effects, result = self._effects()
        parts = self._histories(effects)
        # One part's backward must leave another's bytes alone, and a restored block forgets which streams use it.
        recycles = len(parts) == 1 and not take.observer.side_streams and Recycling.is_possible(take.pool)
        recycling = Recycling(take.pool, take.saved) if recycles else None
        fresh_addresses = self._let_go(effects)
        survivors = take.survivors("intermediate")
        host = take.observer.host.finish([s for s in survivors if s.device.type == "cpu"], take.pool.scratch)

        def address_of(number: int) -> int:
            return fresh_addresses[number] if number in fresh_addresses else take.observer.host.address(number)

        launch = self._launch(effects, address_of, host)
        attach = self._attach(parts, survivors, address_of, recycling) if parts else []
        generate.write_launch(self.read, launch, attach)
        if take.observer.rnn_dropout:
            state = functools.partial(cudnn.dropout_state, take.pool.device)
            source.require(f"{source.constant(state)}() == {state()}")
        source.body.append(f"return {result}")
        source.body.append(source.constant(self._kept()))  # never reached: it makes the function hold the memory
        self.graph.run = source.build()
        self._describe(effects, uses, watched)
        return Captured(self.graph, self._audit([] if parts else survivors, bool(parts)))

    # Effects.

    def _effects(self) -> tuple[Effects, str]:
        take = self.take
        known: dict[int, Slot] = {}
        for slot in self.snapshot.slots:
            if slot.kind not in (Kind.VALUE, Kind.SAME):
                known.setdefault(id(take.journal.current(slot)), slot)
        by_storage = {
            serial(slot.value.untyped_storage()): slot
            for slot in reversed(self.tensors)
            if slot not in take.stand_ins or self._is_leaf_copy(slot)
        }
        effects = Effects(
            self.read, Whereabouts(known, by_storage, take.buffer_of, take.observer.is_born, set(take.padded))
        )
        if (padding := self.job.padding) is not None:
            long = padding.cut_tensors(take.result, lambda tensor: take.observer.is_born(tensor.untyped_storage()))
            effects.cut = dict.fromkeys(long, padding.buckets.dim)
        effects.returned = {id(leaf) for leaf in tensors_in([take.result])}
        result = effects.build(take.result, "result")
        for store in take.stores:
            effects.store(store)
            target = store.slot
            is_number = type(store.old) in (int, float) and target is not None and not target.write_only
            is_longer = (
                isinstance(store.key, slice) and not store.container.append_only and len(store.new) != len(store.old)
            )
            if is_number or is_longer:
                self.graph.counters.append((target or store.container).path)
        return effects, result

    def _is_leaf_copy(self, slot: Slot) -> bool:
        return bool(self.take.stand_ins[slot].untyped_storage() is slot.value.untyped_storage())

    def _is_local_leaf(self, leaf: torch.Tensor) -> bool:
        """Whether the call made `leaf` itself, as with `x.detach().requires_grad_()`."""
        storage = leaf.untyped_storage()
        if self.take.observer.is_born(storage) or self.take.buffer_of(storage) is not None:
            return True
        twins = [slot.value for slot in self.tensors if slot.value.untyped_storage() is storage]
        return bool(twins) and not any(twin is leaf for twin in twins)

    def _histories(self, effects: Effects) -> list[backward.Part]:
        outputs, effects.with_history = effects.with_history, {}
        if not outputs:
            return []
        if self.job.warmup.differentiable:
            parts = backward.parts_of(outputs, set(map(id, self.take.stand_ins.values())), self._is_local_leaf)
            if self.job.warmup.outputs_are_hooked and any(part.interior for part in parts):
                raise Obstacle(backward.HOOKED, "Capture the part before that output and the part after it separately.")
            self._check_saved()
            return parts
        if not self.job.warmup.runs_backward:
            self.lessons.differentiable = True
            raise Obstacle("it stores a tensor that needs a gradient", "Detach it.", retry=True)
        if not all(map(autograd.is_spent, outputs.values())):
            raise Obstacle("it runs a backward, and leaves a tensor for another", "Detach it, or split the function.")
        variables, constant = commas(outputs), self.read.source.constant
        self.read.source.body.insert(
            0, f"{variables} = {constant(backward.mark_spent)}({constant(self.lessons.subject.name)}, {variables})"
        )
        return []

    def _check_saved(self) -> None:
        for tensor in (saved.tensor for saved in self.take.saved if saved.window is not None):
            if tensor is not None and is_released(tensor):
                name = self.take.name_of(tensor.untyped_storage())
                cause = f"it releases the storage of {name}, which it has saved for its backward"
                raise Obstacle(cause, "Capture the whole step, backward included.")

    def _let_go(self, effects: Effects) -> dict[int, int]:
        """Drop every tensor of the capture. Returns the addresses of those on CUDA that replays still need."""
        take, addresses = self.take, {}
        needed = {*effects.fresh, *(saved.window.storage for saved in take.saved if saved.window)}
        for found, storage in take.recorder.live():
            if found.id in needed:
                if found.origin == "intermediate" and storage.device.type == "cpu":
                    take.observer.host.keep(storage)
                else:
                    addresses[found.id] = storage.data_ptr()
        for saved in take.saved:
            if saved.window is not None and take.recorder.find(saved.window.storage) is not None:
                saved.tensor = None
        for slot, stand_in in take.stand_ins.items():
            if slot.kind is Kind.TENSOR and stand_in.requires_grad and stand_in.is_leaf:
                stand_in.grad = None
                with torch.inference_mode(False):  # the autograd graph keeps it, and must not keep the user's memory
                    stand_in.data = Window.of(stand_in).at(stand_in.untyped_storage().data_ptr())
        self.leaves = {id(stand_in): slot for slot, stand_in in take.stand_ins.items()}
        take.result, take.stores, take.stand_ins = None, [], {}
        take.journal.replacements.clear()
        return addresses

    # The launch.

    def _launch(self, effects: Effects, address_of: Callable[[int], int], host: Callable[[], None] | None) -> Launch:
        take, setting = self.take, self.take.observer.setting
        launch = Launch(
            take.pool, take.staging.buffers, effects.fresh, address_of, self.footprint.ranges(), take.bumped,
            self.job.padding, take.padded, host, partial_outputs=self.graph.partial_outputs,
        )  # fmt: skip
        if take.cuda is not None and setting.uploads is not None:
            launch.graph = take.cuda.graph
            on_host = (slot for slot in self.tensors if slot.value.is_cpu and slot.value.dim())
            launch.uploaded = [s for s in on_host if s.argument or serial(s.value.untyped_storage()) in self.outside]
            launch.raise_failed = setting.checks.raise_failed if setting.checks else None
            setting.uploads.send_constants()
        if take.pool.owners:
            launch.vacate = activation_spill.vacater(take.pool, self.job.owner, self.graph)
        return launch

    def _kept(self) -> list[object]:
        take, setting = self.take, self.take.observer.setting
        kept: list[object] = [take.pool, take.staging.kept, take.observer.host.kept, setting.uploads, setting.checks]
        if take.cuda is None:
            return kept
        take.cuda.kept += kept
        return [take.cuda]

    def _attach(
        self, parts: list[backward.Part], survivors: list[UntypedStorage], address_of: Callable[[int], int],
        recycling: Recycling | None,
    ) -> list[str]:  # fmt: skip
        take, name = self.take, self.lessons.subject.name
        blocks = {b.storage: (b.device, b.address, b.nbytes) for b in take.staging.buffers}
        blocks |= {serial(storage): (storage.device, storage.data_ptr(), storage.nbytes()) for storage in survivors}
        pointers = set()
        for saved in take.saved:
            if (window := saved.window) is not None and (found := take.recorder.find(window.storage)) is not None:
                with torch.inference_mode(False):
                    saved.tensor = window.at(address_of(window.storage))
                if found.origin == "intermediate":
                    blocks[found.id] = window.device, address_of(found.id), found.nbytes
                elif found.id in self.outside:
                    pointers.add(found.id)
        slots = [slot for slot in self.tensors if serial(slot.value.untyped_storage()) in pointers]
        paths = {serial(slot.value.untyped_storage()): f"`{slot.path}`" for slot in slots}
        residence = activation_spill.Residence(name, self.job.owner, take.pool, list(blocks.values()), self._kept())
        outside = {number: storage for number, storage in self.outside.items() if number in pointers}
        residence.outside = StorageTripwire(outside.values())
        residence.outside_paths = [paths.get(number, "a tensor") for number in outside]
        windows = (saved.tensor for saved in take.saved if saved.window is not None and saved.tensor is not None)
        residence.windows = [*filter(residence.holds, (window.untyped_storage() for window in windows))]
        residence.is_padded = bool(take.padded)
        residence.inputs = {
            serial(saved.tensor.untyped_storage()): buffer.lead.slot.path
            for saved in take.saved
            for buffer in take.staging.buffers
            if saved.tensor is not None and saved.window is not None and saved.window.storage == buffer.storage
        }
        residence.is_compiled, residence.recycling = take.observer.ran_compiled, recycling
        on_collectives = take.cuda and collectives.joining_later(self.graph, take.cuda, self.lessons.backward_groups)
        graphed = functools.partial(self.job.graph_backward, on_collectives)
        backwards = [backward.Backward(part, residence, graphed) for part in parts]
        attach = self.read.source.constant(backward.attacher(residence, backwards))
        triples = []
        for part in parts:
            leaves = [self.leaves[id(leaf)] for leaf in part.leaves]
            # Stepping one head's optimizer must not spoil the backward of another.
            needed = (s for s in slots if not s.value.is_inference() and (s in leaves or not s.value.requires_grad))
            groups = part.outputs, map(self.read, leaves), map(self.read, needed)
            triples.append(f"({commas(f'({commas(group)})' for group in groups)})")
        return [f"{commas(v for part in parts for v in part.outputs)} = {attach}({commas(triples)})"]

    # Bookkeeping.

    def _describe(self, effects: Effects, uses: Uses, watched: list[object]) -> None:
        take, graph = self.take, self.graph
        paths = {serial(slot.value.untyped_storage()): f"`{slot.path}`" for slot in reversed(self.tensors)}
        names = {id(slot.value): f"`{slot.path}`" for slot in reversed(self.snapshot.slots)}
        moored = self._moor(uses)
        mortal = ((number, storage) for number, storage in self.outside.items() if number not in moored)
        graph.end_with((storage, paths.get(number, "a tensor that it used")) for number, storage in mortal)
        graph.end_with((value, names[id(value)]) for value in watched)
        staged = {member.slot for buffer in take.staging.buffers for member in buffer.members}
        inputs = [s for s in self.snapshot.of_kind(Kind.TENSOR, Kind.ARRAY) if s.argument or s in staged]
        graph.meta = Meta([_meta(slot, slot in staged) for slot in inputs], effects.outputs)
        for number in effects.fresh:
            if (found := take.recorder.find(number)) is not None:
                found.origin = "output"
        if take.pool.cuda is not None:
            segments = segment_records(allocator_segments(take.pool.cuda.handle))
            take.recorder.add_pool(records.Pool(take.pool.id, str(take.pool.device), segments))
        if take.cuda is not None:
            collectives.join_groups(graph, take.cuda, self.job.warmup.groups | take.observer.groups)
        take.pool.graphs.add(graph)

    def _moor(self, uses: Uses) -> set[int]:
        """Give berths to the caches that are likely to be replaced. Returns their storages' serial numbers."""
        lessons = self.lessons
        caches = [slot for slot in self.tensors if id(slot.value) in uses.by_pointer and lessons.is_cache(slot)]
        caches = [
            s for s in caches if s.argument not in lessons.shared and address_swap.can_move(s.value.untyped_storage())
        ]
        if not self.take.observer.sees_all:  # a kernel may have kept their addresses
            return set()
        if self.job.warmup.differentiable or not any(slot.path in lessons.renewed for slot in caches):
            return set()
        self.graph.moor = address_swap.write_mooring(self.snapshot, caches)
        return {serial(slot.value.untyped_storage()) for slot in caches}

    def _audit(self, survivors: list[UntypedStorage], keeps_history: bool) -> Callable[[], Obstacle] | None:
        """Between calls nothing in the pool may be anyone's."""
        take, pool = self.take, self.take.pool
        held = not keeps_history and bool(take.survivors("input"))
        if not survivors and not held:
            if pool.cuda is not None and not keeps_history and live_blocks(pool.cuda.handle).keys() - pool.foreign:
                # A library has kept memory that no op accounts for. Later graphs avoid it; earlier ones do not.
                pool.foreign = set(live_blocks(pool.cuda.handle))
                pool.end_graphs("a library kept memory in its pool", but=self.graph)
            return None
        site = next((found.born_at for s in survivors if (found := take.recorder.find(serial(s))) is not None), None)

        def rescue() -> Obstacle:
            for storage in survivors:
                if storage.device.type == "cuda" and storage.resizable():
                    storage.resize_(storage.nbytes())  # moves it out of the pool
            if held:
                pool.end_graphs(why := "its input arena was kept by another function", but=self.graph)
                pool.retire(why)
            cause = "it keeps a tensor where graphtrack cannot store the next one"
            return Obstacle(
                cause, "Return the tensor, or store it in an attribute, a dict or a list.", site=site, retry=True
            )

        return rescue


def _meta(slot: Slot, planned: bool) -> TensorMeta:
    value: Any = slot.value
    if slot.kind is Kind.ARRAY:
        dtype = getattr(torch, value.dtype.name, torch.uint8)
        strides = tuple(stride // value.itemsize for stride in value.strides)
        return TensorMeta(value.shape, strides, dtype, value.nbytes, planned, slot.path)
    return TensorMeta(tuple(value.shape), value.stride(), value.dtype, value.nbytes, planned, slot.path)
