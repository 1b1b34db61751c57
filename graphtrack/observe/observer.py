"""Seeing every operator, Triton launch and Inductor graph of a run, as one stream of calls."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, UntypedStorage

from graphtrack.compat import autograd, dispatcher, distributed, launches
from graphtrack.liveness.records import Op, Origin, Site, Storage
from graphtrack.observe import kernels, operators, oplog, sites
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.recorder import Recorder, next_step, storage_of


@dataclass(slots=True)
class Call:
    """One unit of work. `function(*args, **kwargs)` performs it."""

    kind: Literal["aten", "launch", "compiled"]  # an operator of any namespace, a Triton launch, an Inductor CPU graph
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Tensor]
    writes: list[Tensor]  # what is only stored into (`copy_`, `out=`) is not also among `reads`
    touches_bytes: bool = True  # False for views, `empty` and changes of metadata

    @property
    def is_collective(self) -> bool:
        return self.name.startswith(("c10d.", "_c10d_functional."))


def _device_type(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The backend that the dispatcher would pick, if it is plain CPU or CUDA."""
    found = "cpu"
    for tensor in tensors_in((args, kwargs)):
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return None
        if tensor.is_cuda:
            found = "cuda"
        elif not tensor.is_cpu:
            return None
    return found


def is_composite(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether autograd would have taken the call apart, had it not been switched off."""
    devices = operators.describe(op).composite_on
    return bool(devices) and _device_type(args, kwargs) in devices


def _call_flat(function: Callable[[list[Any]], Any], *inputs: Any) -> Any:
    return function(list(inputs))


class Interceptor(launches.Listener):
    """While entered, hands each call to `run`, which has to perform it. It is off the stack meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self.ran_compiled = False
        self.ran_mixed_graph = False  # one with CUDA kernels and C++ kernels, of which only the former are seen

    def __enter__(self) -> Self:
        launches.HOOKS.acquire()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        while dispatcher.remove(self) is not None:  # an interrupt inside `_inside` may have left it there twice
            pass
        launches.HOOKS.release()

    def run(self, call: Call) -> Any:
        raise NotImplementedError

    @dispatcher.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return self.on_operator(op, types, args, kwargs or {})

    def on_operator(self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if dispatcher.is_tracing():
            return op(*args, **kwargs)
        if types and any(map(dispatcher.dispatches, types)):
            return NotImplemented  # the subclass goes first, and we see what it does with its plain tensors
        operator = operators.describe(op)
        if operator.silent:
            return op(*args, **kwargs)
        if operator.composite_on and is_composite(op, args, kwargs):
            return self._inside(dispatcher.decompose, op, args, kwargs)
        reads, writes = operators.accesses(operator, args, kwargs)
        result = self.run(Call("aten", operator.name, op, args, kwargs, reads, writes, operator.touches_bytes))
        if operator.loses_versions:
            autograd.bump_versions(writes)
        return result

    def look_inside(self, call: Call) -> None:
        """If `call` is of a custom operator, have `run` see the calls that its kernel makes, too."""
        if call.kind != "aten" or call.name.startswith("aten.") or not call.touches_bytes:
            return
        if not operators.describe(call.function).custom:
            return
        # Going straight to the kernel would cheat any mode below this one of the operator.
        others = [mode for mode in dispatcher.modes() if not getattr(mode, "passive", False)]
        op, device_type = call.function, _device_type(call.args, call.kwargs) if tensors_in(call.args) else None
        if len(others) == 1 and launches.checks_aliasing(others[0]):
            call.function = functools.partial(self._through, others[0], op)
            return
        if others or not device_type or not dispatcher.has_kernel(op, device_type):
            return
        if not distributed.works_on_threads(op, call.args, call.kwargs, torch.device(device_type)):
            call.function = lambda *args, **kwargs: self._inside(dispatcher.call_kernel, op, device_type, args, kwargs)

    def _through(self, mode: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Let `mode` have the operator first, and see it again when that passes it on."""
        with dispatcher.suspended(mode):
            return self._inside(mode.__torch_dispatch__, op, (), args, kwargs)

    def on_launch(self, launch: launches.Launch) -> Any:
        name = f"triton.{launches.kernel_name(launch.kernel)}"
        return self.run(Call("launch", name, launch.function, launch.args, launch.kwargs, *kernels.accesses(launch)))

    def on_compiled(self, graph: launches.CompiledGraph, inputs: list[Any]) -> Any:
        self.ran_compiled = True
        if "cuda" in graph.device_types:
            self.ran_mixed_graph |= graph.has_host_kernels
            return self._inside(graph.function, inputs)
        args = tuple(inputs)
        if isinstance(inputs, list):
            inputs.clear()
        reads, writes = tensors_in(args) + graph.constants, tensors_in([args[index] for index in sorted(graph.written)])
        function = functools.partial(_call_flat, graph.function)
        return self.run(Call("compiled", "inductor.graph", function, args, {}, reads, writes))

    def _inside(self, function: Callable[..., Any], *args: Any) -> Any:
        dispatcher.Mode.__enter__(self)
        try:
            return function(*args)
        finally:
            dispatcher.remove(self)


class Observer(Interceptor):
    """Performs each call, and records it with its storages and views."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.thread = threading.get_ident()
        self.last_op = Op(0, "")  # that `perform` recorded
        self._graph_inputs_known = False

    def run(self, call: Call) -> Any:
        return self.perform(call, self.site())

    def site(self) -> Site | None:
        return sites.user_site() or self._waiting_site()

    def perform(self, call: Call, site: Site | None) -> Any:
        record_of, entries = self.recorder.record_of, list[Any]()
        with dispatcher.without_torch_function():
            for tensor in call.writes if call.touches_bytes else tensors_in(call.args):
                if record_of(tensor) is None:
                    self._first_sight(tensor, call.name, site, written=call.touches_bytes)
            for tensor in call.reads:
                if record := record_of(tensor) or self._first_sight(tensor, call.name, site, written=False):
                    entries += oplog.use(oplog.READ, record, tensor)
        result = call.function(*call.args, **call.kwargs)
        with dispatcher.without_torch_function():
            self._record(call, result, entries, site)
        return result

    def on_recorded(self, call: Call, result: Any, op: Op) -> None:
        """For a subclass that has more to note of an op. `op` gets its views when the recording is read."""

    def on_compiled(self, graph: launches.CompiledGraph, inputs: list[Any]) -> Any:
        self._meet([inputs, graph.constants], "external")
        known, self._graph_inputs_known = self._graph_inputs_known, True
        try:
            outputs = super().on_compiled(graph, inputs)
        finally:
            self._graph_inputs_known = known
        self._meet([outputs], "intermediate")
        return outputs

    def _meet(self, values: list[Any], origin: Origin) -> None:
        for storage in map(storage_of, tensors_in(values)):
            if storage is not None:
                self.recorder.storage(storage, origin)

    def _waiting_site(self) -> Site | None:
        """On the autograd engine's thread: the line that waits for the backward pass."""
        return sites.thread_site(self.thread)

    def _first_sight(self, tensor: Tensor, name: str, site: Site | None, *, written: bool) -> Storage | None:
        if (storage := storage_of(tensor)) is None:
            return None
        if self._was_just_made(storage, name, written):
            return self.recorder.add_storage(storage, "intermediate", next_step(), site)
        return self.recorder.add_storage(storage, "external", next_step(), None)

    def _was_just_made(self, storage: UntypedStorage, name: str, written: bool) -> bool:
        """Literals and Inductor's buffers are allocated behind the dispatcher's back, and first show as arguments."""
        if name == operators.LITERAL:
            return storage.resizable()  # `from_numpy` comes this way too
        if not (written or self._graph_inputs_known) or (frame := sites.generated_caller()) is None:
            return False
        constants = (value for value in frame.f_globals.values() if issubclass(type(value), Tensor))
        return written or all(storage_of(constant) is not storage for constant in constants)

    def _record(self, call: Call, result: Any, entries: list[Any], site: Site | None) -> None:
        recorder, step = self.recorder, next_step()
        results = [result] if type(result) is Tensor else tensors_in([result])
        for index, tensor in enumerate(call.writes + results if call.writes else results):
            if (storage := storage_of(tensor)) is None:
                continue
            if (record := recorder.known(storage)) is None:
                # `set_` attaches a storage that was there before.
                made = not call.name.startswith("aten.set_.")
                record = recorder.add_storage(storage, "intermediate" if made else "external", step, site)
                written = call.touches_bytes
            else:
                record.address, record.nbytes = storage.data_ptr(), storage.nbytes()  # `out=` and `resize_` move it
                written = index < len(call.writes)
            entries += oplog.use(oplog.WRITE if written else oplog.ALIAS, record, tensor)
        self.last_op = Op(step, call.name, site=site, capture=recorder.capture_id)
        entries += oplog.end(op := self.last_op)
        recorder.log.entries += entries
        self.on_recorded(call, result, op)
