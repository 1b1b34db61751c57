"""The host engine: records CPU ops, and replays them at fixed addresses with none of the function's Python.

It is the whole engine for a CPU call. For a CUDA call it replays the CPU ops that prepare uploads, ahead of the graph.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import modes, schemas
from graphtrack.liveness.planner import Lifetime, assign_offsets
from graphtrack.observe.observer import Call
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import serial
from graphtrack.observe.source import Source, commas
from graphtrack.replay.runtime.window import Window

Sources = frozenset[int] | None  # the outside storages that a value depends on; None if no guard can cover it


@dataclass(slots=True)
class _Step:
    function: Callable[..., Any]
    args: list[Any]  # with a Window for each tensor
    kwargs: dict[str, Any]
    results: list[Window | None]  # for each tensor that it returns: where it goes, or None if it is not new
    uses: list[int]
    writes: list[int]
    essential: bool  # it has an effect other than its writes


class HostProgram:
    """Shapes are only known by running the ops, so recording does run them, and `undo` takes their effects back."""

    def __init__(self, is_born: Callable[[UntypedStorage], bool]) -> None:
        self._is_born = is_born
        self._steps: list[_Step] = []
        self._sizes: dict[int, int] = {}  # of the storages that are born in the call
        self._addresses: dict[int, int] = {}
        self._literals: dict[int, UntypedStorage] = {}
        self._sources: dict[int, Sources] = {}
        self._undo: list[Callable[[], object]] = []
        self._results: set[int] = set()
        self.kept: list[object] = []  # memory that replays use

    # Recording.

    def literal(self, storage: UntypedStorage) -> None:
        """Note a storage that was filled behind the dispatcher's back, as by `torch.tensor([1, 2])`."""
        self._literals[serial(storage)] = copy = UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
        self._sources[serial(storage)] = frozenset()
        self._sizes[serial(storage)] = copy.nbytes()

    def borrow(self, storage: UntypedStorage) -> None:
        """Give an outside storage a place among those born in the call: it has memory only while the call runs."""
        self._sizes.setdefault(serial(storage), 0)
        self._addresses.pop(serial(storage), None)  # an op may have been given it for its shape

    def sources(self, tensors: Iterable[Tensor]) -> Sources:
        found: frozenset[int] = frozenset()
        for storage in (tensor.untyped_storage() for tensor in tensors):
            number = serial(storage)
            own = self._sources.get(number, frozenset() if self._is_born(storage) else frozenset([number]))
            if own is None or len(found := found | own) > 16:
                return None
        return found

    def perform(self, call: Call, run: Callable[[Call], Any]) -> Any:
        function, is_random = call.function, schemas.is_random(call.function)
        if is_random:
            self._save_generator(call.kwargs.get("generator") or torch.default_generator)
        if "rnn_layer" in call.name and torch.is_grad_enabled():  # only then does it return its workspace
            function = torch.enable_grad()(function)
        inputs = tensors_in((call.args, call.kwargs))
        sources = None if is_random or not schemas.is_aten(function) else self.sources(inputs)
        known = {serial(tensor.untyped_storage()) for tensor in inputs}
        for tensor in call.writes:
            self.back_up(tensor.untyped_storage())
        result = run(call)
        outputs = [t if serial(t.untyped_storage()) not in known else None for t in tensors_in([result])]
        written = [*call.writes, *(tensor for tensor in outputs if tensor is not None)]
        for storage in (tensor.untyped_storage() for tensor in written):
            self._sources[serial(storage)] = sources if self._is_born(storage) else None
        self.add(function, call.args, call.kwargs, outputs, written, is_random or not schemas.is_aten(function))
        return result

    def add(
        self, function: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any] | None = None,
        outputs: Iterable[Tensor | None] = (), written: Iterable[Tensor] = (), essential: bool = True,
    ) -> None:  # fmt: skip
        args, kwargs, outputs = list(args), kwargs or {}, list(outputs)
        uses = [self._meet(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs, outputs))]
        writes = [serial(tensor.untyped_storage()) for tensor in written]
        frozen = _frozen(args), {name: _frozen(value) for name, value in kwargs.items()}, _frozen(outputs)
        self._steps.append(_Step(function, *frozen, uses, writes, essential or not writes))

    def keep(self, storage: UntypedStorage) -> None:
        """The storage's bytes are needed after the last op."""
        self._results.add(self._meet(storage))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _meet(self, storage: UntypedStorage) -> int:
        number = serial(storage)
        if number in self._sizes or self._is_born(storage):
            self._sizes[number] = max(self._sizes.get(number, 0), storage.nbytes())
        else:
            self._addresses[number] = storage.data_ptr()
        return number

    def back_up(self, storage: UntypedStorage) -> None:
        number = serial(storage)
        is_outside = number not in self._sizes and not self._is_born(storage)
        if is_outside and storage.nbytes() and self._sources.get(number, ()) is not None:
            self._sources[number] = None
            self._undo.append(functools.partial(storage.copy_, storage.clone()))

    def _save_generator(self, generator: torch.Generator) -> None:
        # The dispatcher hands over a new Python object each time. Undoing in reverse leaves the earliest state.
        self._undo.append(functools.partial(generator.set_state, generator.get_state()))

    # Building.

    def finish(
        self, survivors: Iterable[UntypedStorage], scratch: Callable[[int], Tensor]
    ) -> Callable[[], None] | None:
        """Place every storage, and return the replay, if there is anything to do. Survivors stay where they are."""
        steps = self._needed_steps(survivors := list(survivors))
        written = {number for step in steps for number in step.writes}
        for storage in survivors:
            self._place(serial(storage), storage)
        for number in self._literals.keys() - written:
            self._place(number, self._literals.pop(number))
        self._plan(steps, scratch)
        if not steps:
            return None
        source = Source("check")
        with modes.raw():
            thaw = functools.cache(lambda window: source.constant(window.at(self._addresses[window.storage])))
            lines = [self._restore_literal(source, number, copy) for number, copy in self._literals.items()]
            lines += [line for step in steps for line in _write_step(source, step, thaw)]
        source.body += [f"with {source.constant(modes.raw)}():", *(f" {line}" for line in lines)]
        return source.build()

    def address(self, storage: int) -> int:
        return self._addresses[storage]

    def _needed_steps(self, survivors: list[UntypedStorage]) -> list[_Step]:
        needed, steps = {*self._results, *self._addresses, *map(serial, survivors)}, []
        for step in reversed(self._steps):
            if step.essential or not needed.isdisjoint(step.writes):
                needed.update(step.uses)
                steps.append(step)
        return steps[::-1]

    def _place(self, number: int, storage: UntypedStorage) -> None:
        if number not in self._addresses:
            self._addresses[number] = storage.data_ptr()
            self.kept.append(storage)

    def _plan(self, steps: list[_Step], scratch: Callable[[int], Tensor]) -> None:
        first, last = dict.fromkeys(self._literals, 0), dict.fromkeys(self._literals, 0)
        for at, numbers in enumerate([*(step.uses for step in steps), self._results]):
            for number in numbers:
                first.setdefault(number, at)
                last[number] = at
        planned = [number for number in first if number not in self._addresses]
        offsets, nbytes = assign_offsets([Lifetime(first[n], last[n] + 1, self._sizes[n]) for n in planned])
        self.kept.append(arena := scratch(nbytes))
        self._addresses.update({n: arena.data_ptr() + offset for n, offset in zip(planned, offsets, strict=True)})

    def _restore_literal(self, source: Source, number: int, copy: UntypedStorage) -> str:
        window = Window(number, copy.device, torch.uint8, (copy.nbytes(),), (1,), 0, False, False)
        return f"{source.constant(window.at(self._addresses[number]))}.copy_({source.constant(window.over(copy))})"


def _frozen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Window.of(value)
    return [_frozen(item) for item in value] if isinstance(value, list | tuple) else value


def _text(source: Source, thaw: Callable[[Window], str], value: Any) -> str:
    if isinstance(value, Window):
        return thaw(value)
    if isinstance(value, list) and any(isinstance(item, Window | list) for item in value):
        return f"[{commas(_text(source, thaw, item) for item in value)}]"
    return source.constant(value)


def _write_step(source: Source, step: _Step, thaw: Callable[[Window], str]) -> list[str]:
    text = functools.partial(_text, source, thaw)
    arguments = commas([*map(text, step.args), *(f"{name}={text(value)}" for name, value in step.kwargs.items())])
    targets = [window for window in step.results if window is not None]
    if targets and len(step.results) == len(targets):
        if schemas.is_plain_copy(step.function) and 0 not in targets[0].strides:
            return [f"{thaw(targets[0])}.copy_({text(step.args[0])})"]
        if (variant := schemas.out_variant(step.function, step.args)) is not None:
            outs = commas(f"{name}={thaw(target)}" for name, target in zip(variant[1], targets, strict=True))
            return [f"{source.constant(variant[0])}({arguments}{outs})"]
    call = f"{source.constant(schemas.unwrapped(step.function))}({arguments})"
    if not targets:
        return [call]
    store = source.constant(_store)
    return [f"{store}({call}, [{commas('None' if window is None else thaw(window) for window in step.results)}])"]


def _store(result: Any, targets: list[Tensor | None]) -> None:
    for target, value in zip(targets, [result] if type(result) is Tensor else tensors_in([result]), strict=True):
        if target is not None:
            if 0 in target.stride():  # broadcast: write each element once
                once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
                target, value = target[once], value[once]
            target.copy_(value)
