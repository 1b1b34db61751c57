"""For `verify`: a real call's ops with their scalars and storages, and the first difference between two calls."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtrack.compat import dispatcher, graphs, modes
from graphtrack.liveness.records import Op, Site
from graphtrack.observe import operators
from graphtrack.observe.observer import Call
from graphtrack.observe.recorder import Recorder, serial, storage_of
from graphtrack.replay.record.observers import WarmupObserver
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.record.same_work import asker
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES
from graphtrack.replay.state.slots import Kind
from graphtrack.replay.state.snapshot import Snapshot

_ADDRESSES = range(1 << 40, 1 << 57)  # a tensor that is copied, or new, has another on each call
_PLAIN: tuple[Any, ...] = (*operators.SCALARS, complex, torch.memory_format)


class _Operand(NamedTuple):
    layout: str
    places: frozenset[tuple[str | int, int]]  # each way to name its storage, with its offset from there
    hidden: int | None  # the serial number of an outside storage that no slot leads to
    name: str


class _Entry(NamedTuple):
    op: str
    site: Site | None
    scalars: tuple[str, ...]
    operands: tuple[_Operand, ...]


class Transcript:
    """It holds no tensor."""

    def __init__(self, before: Snapshot) -> None:
        self.entries: list[_Entry] = []
        self.ran_compiled = False
        self.rows = 0  # of a call in a bucket, with any padding
        self._slots: dict[int, list[tuple[str, int]]] = defaultdict(list)  # paths and byte offsets, by serial number
        self._born: dict[int, int] = {}  # in the order of their first use
        self._unaligned: set[str] = set()
        for slot in before.of_kind(Kind.TENSOR):
            offset = slot.value.storage_offset() * slot.value.itemsize
            self._slots[serial(slot.value.untyped_storage())].append((slot.path, offset))
            self._unaligned.update([slot.path] if offset % 16 else ())

    @contextlib.contextmanager
    def conditions(self, *, is_traced: bool) -> Iterator[None]:
        """As in a capture, so that the ops depend neither on earlier casts nor on the values in a mask."""

        def answer(real: Callable[[], bool]) -> bool:
            return asker()[1] == "transformers" or real()

        with modes.without_autocast_cache(only_clear=is_traced), graphs.answering_capturing(answer):
            yield

    def observer(self, recorder: Recorder, profile: Profile) -> WarmupObserver:
        return _Transcriber(recorder, profile, self)

    def add(self, call: Call, site: Site | None, recorder: Recorder) -> None:
        values = [*_flat([call.args, [*call.kwargs.values()]])]
        operands = tuple(self._operand(value, recorder) for value in values if isinstance(value, Tensor))
        if call.name == operators.LITERAL:
            made = call.args[0]  # numpy's memory is not resizable, and is an input
            is_constant = made.is_cpu and made.nbytes <= MAX_VALUE_NBYTES and made.untyped_storage().resizable()
            values, operands = [*_flat([made.tolist()])] if is_constant else [], ()
        scalars = tuple(_in_words(value) for value in values if not isinstance(value, Tensor))
        self.entries.append(_Entry(call.name, site, scalars, operands))

    def _operand(self, tensor: Tensor, recorder: Recorder) -> _Operand:
        if (storage := storage_of(tensor)) is None:
            return _Operand(str(tensor.dtype), frozenset([("", 0)]), None, "a tensor")
        number, offset = serial(storage), int(tensor.storage_offset()) * tensor.itemsize
        layout = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        if recorder.is_born(storage):
            place = f"#{self._born.setdefault(number, len(self._born))} {tensor.stride()}", offset
            return _Operand(layout, frozenset([place]), None, "a tensor that the call made")
        slots = self._slots.get(number, [])
        places = frozenset[tuple[str | int, int]]([(number, offset), *((path, offset - at) for path, at in slots)])
        name = f"`{slots[0][0]}`" if slots else "a tensor that no argument or attribute leads to"
        return _Operand(layout, places, None if slots else number, name)

    def difference(self, recorded: "Transcript", in_place: Container[int]) -> tuple[str, Site | None] | None:
        """The first, in words. `in_place` are the serial numbers of the storages that the graph uses where they are."""
        if self.ran_compiled and self._unaligned != recorded._unaligned:
            return None  # Inductor copies such inputs first
        for now, then in itertools.zip_longest(self.entries, recorded.entries):
            if now is None or (then and now.op != then.op and len(self.entries) < len(recorded.entries)):
                return f"the graph runs `{then.op}`, and a real call did not", then.site
            if then is None or now.op != then.op or len(now.operands) != len(then.operands):
                return f"a real call ran `{now.op}`, and the graph does not", now.site
            for new, old in itertools.zip_longest(now.scalars, then.scalars, fillvalue="nothing"):
                if new != old:
                    return f"a real call gave `{now.op}` {new:.60}, and the graph has {old:.60}", now.site
            for given, kept in zip(now.operands, then.operands, strict=True):
                if given.layout != kept.layout:
                    return f"a real call gave `{now.op}` a {given.layout}, and the graph a {kept.layout}", now.site
                if given.places.isdisjoint(kept.places) and (kept.hidden is None or kept.hidden in in_place):
                    other = "other memory" if given.name == kept.name else kept.name
                    return f"a real call gave `{now.op}` {given.name}, and the graph uses {other}", now.site
        return None


class _Transcriber(WarmupObserver):
    def __init__(self, recorder: Recorder, profile: Profile, transcript: Transcript) -> None:
        super().__init__(recorder, profile)
        self._transcript = transcript

    def allow_fast_path(self, device: torch.device | None, stream: int | None = None) -> None:
        """That path keeps no scalars."""

    def on_recorded(self, call: Call, result: Any, op: Op) -> None:
        super().on_recorded(call, result, op)
        self._transcript.ran_compiled = self.ran_compiled
        if (call.touches_bytes or call.name == operators.LITERAL) and not self.is_in_whole_op:
            with dispatcher.without_torch_function():
                self._transcript.add(call, op.site, self.recorder)


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else (value,)


def _in_words(value: Any) -> str:
    if type(value) is int and value in _ADDRESSES:
        return "an address"
    return repr(value) if isinstance(value, _PLAIN) else f"a {type(value).__name__}"
