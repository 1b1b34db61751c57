"""Observing someone else's capture."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.checker import accesses
from graphtrack.checker.accesses import Access
from graphtrack.checker.hazards import Finding
from graphtrack.checker.storage_table import Memories, Memory, covering
from graphtrack.checker.used_names import Mentions
from graphtrack.checker.weak_paths import Atlas
from graphtrack.compat import dispatcher, references
from graphtrack.compat.storage import stream_is_capturing
from graphtrack.liveness.records import Site
from graphtrack.observe import sites
from graphtrack.observe.observer import Call, Observer
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import Recorder, serial, storage_of

_LOWEST_ADDRESS = 1 << 32  # below it, an integer is a size
_COPIES = ("aten.copy_.", "aten._to_copy.", "aten._foreach_copy_.")


class PassiveObserver(Observer):
    """Only records. Inductor's graph trees keep their own books, and free and alias on purpose."""

    passive = True

    def __init__(self, name: str) -> None:
        super().__init__(Recorder())
        self.capture = self.recorder.begin(name)


def _is_captured(device: torch.device) -> bool:
    if device.index in (None, torch.cuda.current_device()):
        return stream_is_capturing()
    with torch.cuda.device(device):
        return stream_is_capturing()


def _device_of(call: Call) -> torch.device | None:
    """The CUDA device that a call queues work on."""
    if not call.touches_bytes:
        return None
    for tensor in call.reads + call.writes:
        if tensor.is_cuda:
            return tensor.device
    # A factory, or a copy from the host. `zeros_like` takes its device from the argument that it does not read.
    device = call.kwargs.get("device") if call.kind == "aten" else None
    device = device or next((tensor.device for tensor in tensors_in(call.args[:1])), None)
    if device is None and call.kind == "launch":
        return torch.device("cuda")
    return device if isinstance(device, torch.device) and device.type == "cuda" else None


class CheckingObserver(PassiveObserver):
    """Also notes which bytes each op touches, and how the program reached them."""

    def __init__(self, name: str, memories: Memories, caller: FrameType, report: Callable[..., None]) -> None:
        super().__init__(name)
        self.memories, self._report = memories, report
        self.accesses: list[Access] = []
        self.strangers: set[Memory] = set()  # first met in this capture
        self.mentions = Mentions(caller)
        # Now, and not at the end: by then the captured code may have dropped or rebound what it read.
        self.atlas = Atlas()
        self.atlas.add_stack(caller)

    def run(self, call: Call) -> Any:
        self.mentions.note(sys._getframe().f_back)
        reads, just_made = accesses.certain_reads(call), accesses.may_make_aliases(call)
        with dispatcher.without_torch_function():
            device = _device_of(call)
            captured = device is not None and _is_captured(device)
            given = set(map(id, map(storage_of, call.reads + call.writes)))
            strays = [] if device is None or captured else self._accesses(call, reads, [], sites.user_site())
        self._refuse(strays)
        self.look_inside(call)
        result = self.perform(call, site := self.site())
        with dispatcher.without_torch_function():
            made = self._made(result, given, just_made)
            found = [] if device is None else self._accesses(call, reads, made, site)
        if captured:
            self.accesses += found
        elif not strays:
            self._refuse(found)  # a factory has no tensor to show until it has run
        return result

    def _refuse(self, strays: list[Access]) -> None:
        if strays:
            self._report([Finding("not_captured", strays[0])], self.capture, self.capture.site)

    def _memory(self, storage: UntypedStorage, just_made: bool = False) -> Memory:
        if (memory := self.memories.known(storage)) is None:
            self.strangers.add(memory := self.memories.meet(storage, just_made=just_made))
        return memory

    def _made(self, result: Any, given: set[int], just_made: bool) -> list[Tensor]:
        """The results in memory of their own. Those of `empty` are met too, since they may get aliases."""
        made = []
        for tensor in tensors_in([result]):
            if (storage := storage_of(tensor)) is None:
                continue
            if storage.is_cuda:
                self.memories.note_move(storage)
                if self._memory(storage, just_made).is_alias:
                    continue
            if id(storage) not in given:
                made.append(tensor)
        return made

    def _accesses(self, call: Call, reads: list[Tensor], made: list[Tensor], site: Site | None) -> list[Access]:
        read = set(map(id, reads))
        # Other operators take a CPU scalar by value.
        reaches_host = call.kind == "launch" or call.name.startswith(_COPIES) or not call.name.startswith("aten.")
        uses = [(tensor, True, False) for tensor in reads]
        uses += [(tensor, id(tensor) in read, True) for tensor in call.writes + made]
        found = []
        for tensor, is_read, is_written in uses:
            storage = storage_of(tensor)
            if storage is not None and tensor.numel() and (storage.is_cuda or (reaches_host and _is_pinned(tensor))):
                found.append(Access.of(self._memory(storage), tensor, is_read, is_written, call.name, site))
                if tensor.requires_grad and (weight := references.cast_leaf(tensor)) is not None:
                    found[-1].memory.cast_of = serial(weight.untyped_storage())
        return found + self._addressed(call, site) if call.kind == "launch" else found

    def _addressed(self, call: Call, site: Site | None) -> list[Access]:
        """The storages that a kernel was given as plain integers. What it does with them is not known."""
        found = []
        for value in (*call.args, *(value for name, value in call.kwargs.items() if name != "stream")):
            if type(value) is int and value >= _LOWEST_ADDRESS:
                for storage in covering(self.atlas.storages(), value)[:1]:
                    base, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
                    memory, layout = self._memory(storage), (torch.uint8, (end - value,))
                    found.append(Access(memory, base, value, end, False, False, call.name, site, *layout))
        return found


def _is_pinned(tensor: Tensor) -> bool:
    with dispatcher.without_modes():
        return tensor.is_pinned()
