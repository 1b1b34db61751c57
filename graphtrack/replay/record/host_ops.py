"""The host engine's recording: CPU ops, to be replayed at fixed addresses with none of the function's Python.

It is the whole engine for a CPU call. For a CUDA call it replays the CPU ops that prepare uploads, ahead of the graph.
"""

import functools
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, UntypedStorage

from graphtrack.compat import schemas
from graphtrack.liveness.records import Op
from graphtrack.observe.observer import Call, Observer
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import Recorder, serial
from graphtrack.replay.runtime.window import Window

Sources = frozenset[int] | None  # the outside storages that a value depends on; None if no guard can cover it


class HostOp(Struct, frozen=True):
    """How to perform a recorded op again."""

    op: Op
    function: Callable[..., Any]
    args: list[Any]  # with a Window for each tensor
    kwargs: dict[str, Any] = {}
    results: list[Window | None] = []  # for each tensor that it returns: where it goes, or None if it is not new
    has_effects: bool = True  # other than its writes


class HostRecorder:
    """Shapes are only known by running the ops, so recording does run them, and `undo` takes their effects back."""

    def __init__(self, recorder: Recorder, borrowed: Container[int]) -> None:
        self.ops: list[HostOp] = []
        self.literals: dict[int, UntypedStorage] = {}  # what each held at first
        self._is_born, self._borrowed = recorder.is_born, borrowed
        self._sources: dict[int, Sources] = {}
        self._undo: dict[object, Callable[[], object]] = {}
        self._scratch = torch.Generator()

    def literal(self, storage: UntypedStorage) -> None:
        """Note a storage that was filled behind the dispatcher's back, as by `torch.tensor([1, 2])`."""
        self.literals[serial(storage)] = UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
        self._sources[serial(storage)] = frozenset()

    def sources(self, tensors: Iterable[Tensor]) -> Sources:
        found: frozenset[int] = frozenset()
        for storage in (tensor.untyped_storage() for tensor in tensors):
            number = serial(storage)
            own = self._sources.get(number, frozenset() if self._is_born(storage) else frozenset([number]))
            if own is None or len(found := found | own) > 16:
                return None
        return found

    def perform(self, call: Call, observer: Observer, around: Callable[..., Any] | None = None) -> Any:
        """A replay gives the op and its arguments to `around`, if there is one."""
        function, is_random = call.function, schemas.is_random(call.function)
        if is_random and schemas.is_aten(function) and (taker := schemas.with_generator(function)) is not None:
            # Rewinding the real generator would also take back what another thread has drawn since.
            call.function = lambda *args, **kwargs: taker(*args, **kwargs | {"generator": self._scratch})
        elif is_random:  # the dispatcher hands over a new Python object each time; undoing leaves the earliest state
            generator = call.kwargs.get("generator") or torch.default_generator
            self._undo[object()] = functools.partial(generator.set_state, generator.get_state())
        if "rnn_layer" in call.name and torch.is_grad_enabled():  # only then does it return its workspace
            function = torch.enable_grad()(function)
        inputs, is_pure = tensors_in((call.args, call.kwargs)), not is_random and schemas.is_aten(function)
        sources, known = self.sources(inputs) if is_pure else None, {serial(t.untyped_storage()) for t in inputs}
        for tensor in call.writes:
            self.back_up(tensor.untyped_storage())
        result = observer.perform(call, observer.site())
        outputs = [t if serial(t.untyped_storage()) not in known else None for t in tensors_in([result])]
        written = [tensor.untyped_storage() for tensor in (*call.writes, *outputs) if tensor is not None]
        self._sources.update({serial(storage): sources if self._is_born(storage) else None for storage in written})
        frozen = _frozen(call.args), {name: _frozen(value) for name, value in call.kwargs.items()}, _frozen(outputs)
        function = function if around is None else functools.partial(around, function)
        self.ops.append(HostOp(observer.last_op, function, *frozen, has_effects=not (is_pure and written)))
        return result

    def add(self, op: Op, function: Callable[..., None], tensors: list[Tensor]) -> None:
        """Have each replay call `function` in the place of `op`, which only reads the tensors."""
        self.ops.append(HostOp(op, function, _frozen(tensors)))

    def back_up(self, storage: UntypedStorage) -> None:
        number = serial(storage)
        is_own = number in self._borrowed or number in self.literals or self._is_born(storage)
        if not is_own and storage.nbytes() and number not in self._undo:
            self._sources[number] = None
            self._undo[number] = functools.partial(storage.copy_, storage.clone())

    def undo(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Window.of(value)
    return [_frozen(item) for item in value] if isinstance(value, list | tuple) else value
