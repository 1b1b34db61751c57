"""The nodes of a capture that are neither ATen's nor Triton's, as accesses to storages.

A kernel's arguments have no types. A word is taken for an address if it is an argument by itself and a tensor starts
there. Any other may be a number, an end pointer or what was left in a struct's padding, so it needs more: the captured
code took that tensor's address, allocated it, or names it.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, UntypedStorage

from graphtrack.checker.foreign_calls import ForeignCall
from graphtrack.checker.missed_launches import MissedLaunches
from graphtrack.checker.pointer_tables import TableSearch
from graphtrack.checker.routes import Router
from graphtrack.checker.used_names import UsedNames
from graphtrack.checker.used_storages import LOWEST_ADDRESS, UsedStorages
from graphtrack.compat import dispatcher, graph_nodes
from graphtrack.compat.graph_nodes import GraphNode
from graphtrack.liveness.accesses import Access, GraphOp
from graphtrack.liveness.records import Op, Site
from graphtrack.memory.layout import byte_range
from graphtrack.observe import frames, sites
from graphtrack.observe.oplog import dtype_name
from graphtrack.observe.recorder import next_step, serial, storage_of


class _TakenAddress(NamedTuple):
    """The tensor behind a `data_ptr()`."""

    storage: weakref.ref[UntypedStorage]
    start: int
    end: int
    dtype: str
    sizes: tuple[int, ...]


class _Word(NamedTuple):
    op: Op
    address: int
    is_alone: bool  # it is a whole argument
    ends: int | None  # the storage that the word before it lies in, if this one is at its end


class ForeignNodes:
    """Reads each node as it is added, since a pool reuses its blocks within a capture."""

    def __init__(self, used: UsedStorages, names: UsedNames, tables: TableSearch, graph: dict[int, GraphOp]) -> None:
        self.missed = MissedLaunches()
        self._used, self._names, self._tables, self._graph = used, names, tables, graph
        self._stream, self._count, self._known_ops = torch.cuda.current_stream().cuda_stream, 0, 0
        self._counter = graph_nodes.counter(self._stream)
        self._pointers: dict[int, _TakenAddress] = {}  # the latest at each address
        self._taken: set[int] = set()  # their storages
        # Those taken since the last op or node, each with the top of the stack, and whether a tensor had no elements.
        self._recent: dict[_TakenAddress, list[tuple[int, int]]] = {}
        self._has_empty_tensor = False
        self._blank: set[int] = set()  # from `empty`, and not written since
        self._declared: list[set[int]] = []  # the arguments of the custom operators that are running
        self._doubtful: list[_Word] = []

    def count_nodes(self) -> int | None:
        return self._counter()

    def skip_nodes(self) -> None:
        self._count = self.count_nodes() or self._count

    def has_new_nodes(self) -> bool:
        return not self._known_ops and (self.count_nodes() or 0) > self._count

    def has_pointers(self) -> bool:
        return bool(self._recent)

    @contextlib.contextmanager
    def around_known_op(self) -> Iterator[None]:
        """Its tensors say what it uses, so its nodes are not read."""
        self._known_ops += 1
        try:
            yield
        finally:
            self.skip_nodes()
            self._known_ops -= 1

    @contextlib.contextmanager
    def around_custom_op(self, given: set[int]) -> Iterator[None]:
        self._declared.append(given)
        try:
            yield
        finally:
            self._declared.pop()

    def note_allocation(self, storage: int) -> None:
        self._blank.add(storage)
        self.missed.note_allocation(storage)

    def note_op(self, written: set[int]) -> None:
        self._blank -= written
        self._recent, self._has_empty_tensor = {}, False
        self.missed.note_op()

    def note_pointer(self, tensor: Tensor, frame: FrameType) -> None:
        if dispatcher.dispatches(type(tensor)) or dispatcher.is_tracing():
            return
        with dispatcher.without_torch_function():
            if (storage := storage_of(tensor)) is None or not tensor.numel():
                self._has_empty_tensor |= storage is not None
                return
            layout = dtype_name(tensor.dtype), tuple(tensor.shape)
            pointer = _TakenAddress(weakref.ref(storage), *byte_range(tensor), *layout)
        self._pointers[pointer.start] = pointer
        self._taken.add(serial(storage))
        self._used.index.add([storage])
        if storage.is_cuda and not sites.is_library(frame.f_code.co_filename):
            self._recent[pointer] = [(id(each), each.f_lasti) for each in itertools.islice(frames.stack(frame), 3)]

    def note_idle_call(self, call: ForeignCall, given: set[int] | None = None) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        if self._known_ops or self.count_nodes() is None or graph_nodes.is_other_graph(self._stream, stream):
            return
        if self._has_empty_tensor and not call.name.startswith(("cuLaunch", "cudaLaunch")):
            self._recent, self._has_empty_tensor = {}, False  # it had nothing to do
            return
        taken = [each for each, stack in self._recent.items() if call.takes(each.start, stack)]
        taken = taken or (list(self._recent) if call.queues_work else [])  # it may have got them packed
        op = Op(0, call.name)
        pointers = [self._access(op, storage, each.start) for each in taken if (storage := each.storage()) is not None]
        self.missed.note_idle_call(call, pointers, given)

    def note_nodes(self, frame: FrameType | None, site: Site | None) -> None:
        start, self._count = self._count, self.count_nodes() or self._count
        streams = dict.fromkeys([torch.cuda.current_stream().cuda_stream, self._stream])
        added = next(filter(None, (graph_nodes.newest(stream, start, self._count) for stream in streams)), None)
        nodes = [None] if added is None else list(map(graph_nodes.read, added))
        self._names.note(frame)
        with dispatcher.without_torch_function():
            storages = {key for node in nodes if node is not None and node.name for key in self._record(node, site)}
        self.missed.note_nodes(None if None in nodes else storages)
        self._recent, self._has_empty_tensor = {}, False

    def finish(self, router: Router) -> None:
        """Judge the doubtful words, now that all the names in the captured code are known."""
        used = self._used
        if self._doubtful:
            used.index.add(used.paths.storages())

        def is_named(key: int) -> bool:
            return any(router.is_spelled_out(end.edge) for end in used.paths.ends.get(key, ()))

        for word in self._doubtful:
            # Whatever the capture allocated may have got its address only later.
            if (storage := used.index.at(word.address)) is None or used.recorder.is_born(storage):
                continue
            may_be_an_end = word.ends is not None and (word.ends in self._taken or is_named(word.ends))
            if is_named(serial(storage)) or (self._starts_a_tensor(word, storage) and not may_be_an_end):
                self._add(word.op, storage, access := self._access(word.op, storage, word.address))
                self._tables.note(word.op, [access], [], follows_addresses=True)

    def _record(self, node: GraphNode, site: Site | None) -> set[int]:
        """Returns the storages that the node may use."""
        recorder, found = self._used.recorder, list[tuple[UntypedStorage, Access]]()
        op = Op(next_step(), node.name, site=site, capture=recorder.capture_id)
        for span, is_target in ((node.source, False), (node.target, True)):
            if span and (storage := self._used.index.at(span.start)) is not None:
                access = self._access(op, storage, span.start, span.stop)
                found.append((storage, replace(access, reads=not is_target, writes=is_target)))
        storages = {access.storage for _, access in found}
        for word, storage in self._words(op, node):
            storages.update([serial(storage)] if storage is not None else ())
            if storage is not None and self._is_address(word, storage):
                # A tensor that holds nothing yet can only be there to be written.
                access = self._access(op, storage, word.address)
                found.append((storage, replace(access, writes=access.storage in self._blank)))
            else:
                self._doubtful.append(word)
        if node.arguments and any(access.writes for _, access in found):
            found = [
                (storage, replace(access, reads=self._holds_a_result(storage, access))) for storage, access in found
            ]
        recorder.recording.ops.append(op)
        self._graph[op.step] = GraphOp({})
        for storage, access in found:
            if not any(access.storage in declared for declared in self._declared):
                self._add(op, storage, access)
        reads, writes = ([access for _, access in found if access.writes == side] for side in (False, True))
        self._tables.note(op, reads, writes, follows_addresses=node.name.startswith("kernel"))
        self._blank -= storages
        return storages

    def _holds_a_result(self, storage: UntypedStorage, access: Access) -> bool:
        """A kernel that has a new tensor to write is taken to read what another graph computed, unless it is zeros."""
        tracked = self._used.table.live.get(storage)
        filler = tracked.filler if tracked is not None and not access.writes else None
        return filler is not None and filler.op.startswith("aten.") and "zero" not in filler.op

    def _words(self, op: Op, node: GraphNode) -> Iterator[tuple[_Word, UntypedStorage | None]]:
        before: UntypedStorage | None = None
        for argument in node.arguments:
            for address in graph_nodes.words_in(argument):
                if address >= LOWEST_ADDRESS:
                    is_end = before is not None and address == before.data_ptr() + before.nbytes()
                    ends = serial(before) if before is not None and is_end else None
                    before = self._used.index.at(address)
                    yield _Word(op, address, len(argument) == 8, ends), before

    def _is_address(self, word: _Word, storage: UntypedStorage) -> bool:
        is_known = serial(storage) in self._taken or self._used.recorder.is_born(storage)
        return is_known or (word.ends is None and self._starts_a_tensor(word, storage))

    def _starts_a_tensor(self, word: _Word, storage: UntypedStorage) -> bool:
        starts = (end.start for end in self._used.paths.ends.get(serial(storage), ()))
        return word.is_alone and (word.address == storage.data_ptr() or word.address in starts)

    def _access(self, op: Op, storage: UntypedStorage, start: int, end: int | None = None) -> Access:
        """With the layout of a tensor that starts there. Failing that, it runs to the end of the storage."""
        key, base, pointer = serial(storage), storage.data_ptr(), self._pointers.get(start)
        layouts = [pointer[2:]] if pointer is not None and pointer.storage() is storage else []
        ends = (each for each in self._used.paths.ends.get(key, ()) if each.start == start)
        layouts = layouts or [(each.end, dtype_name(each.layout[0]), tuple(each.layout[1])) for each in ends]
        limit = base + storage.nbytes()
        last, dtype, sizes = max(layouts, default=(limit, "uint8", (limit - start,)))
        if end is not None and end != last:
            itemsize = getattr(torch, dtype).itemsize
            last, sizes = min(end, limit), ((min(end, limit) - start) // itemsize,)
        return Access(key, base, start, last, op.name, op.site, dtype, sizes)

    def _add(self, op: Op, storage: UntypedStorage, access: Access) -> None:
        self._used.add(storage)
        self._used.show(op, access)
        self._graph[op.step] = GraphOp({}, pointers=(*self._graph[op.step].pointers, access))
