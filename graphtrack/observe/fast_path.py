"""A short way through the observer for most ops: those that give a result or a view, or update their first argument."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter

from graphtrack.compat import dispatcher
from graphtrack.compat.modes import dispatch_depth, has_function_mode
from graphtrack.compat.profile_hook import this_thread
from graphtrack.compat.schemas import changes_metadata, cheapest, is_aten
from graphtrack.compat.storage import raw_stream
from graphtrack.liveness.records import Op, Site
from graphtrack.observe import operators
from graphtrack.observe.observer import Observer
from graphtrack.observe.operators import tensors_in
from graphtrack.observe.oplog import ALIAS, END, READ, WRITE
from graphtrack.observe.recorder import SERIAL, Recorder, next_step
from graphtrack.observe.sites import site_above

_TENSORS = frozenset({Tensor, Parameter})
_NOT_TENSORS = operators.SCALARS | {list}
_classified: list[Any] = []  # operators, kept alive so that each `id` stays theirs


@dataclass(frozen=True, slots=True)
class _FastOp:
    function: Callable[..., Any]
    name: str
    touches_bytes: bool
    takes_lists: bool  # of tensors
    writes_first: bool
    first_read: int  # the position from which arguments are read
    is_conditional: bool


class FastObserver(Observer):
    """Records what `Observer` does. A simple op on plain tensors of one device does not go through `run`."""

    _fast_ops: ClassVar[dict[int, _FastOp | None]]  # by the `id` of an ATen operator: hashing one runs Python

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._fast_ops = {}

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._device: torch.device | None = None
        self._stream: int | None = None
        self._device_name = ""
        self.run_fast_op: Callable[[Any, Any, Any], Any] | None = None  # calls those that touch bytes, if it is set
        self._plain: set[int] = set()  # the serial numbers of the storages of dense tensors on that device

    def allow_fast_path(self, device: torch.device | None, stream: int | None = None) -> None:
        """From now on the ops of `device` may take it; given a CUDA stream, only while that one is current."""
        if (device, stream) != (self._device, self._stream):
            self._device, self._stream, self._plain, self._device_name = device, stream, set(), str(device)

    @staticmethod
    def wants(op: Any) -> bool:
        """Whether `run` has to see each call of this ATen operator."""
        return False

    @staticmethod
    def may_want(op: Any) -> bool:
        """Whether `admits` decides that for each call."""
        return False

    def admits(self, op: Any, args: tuple[Any, ...]) -> bool:
        return True

    def on_error(self, op: Any, error: Exception) -> None:
        """For a subclass that has to know when an op raises."""

    @dispatcher.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        # Written out in one piece: each call of a Python function adds a few percent to the cost of observing.
        try:
            with this_thread.unprofiled:  # a profile hook is for the program's own Python
                fast, device, plain = self._fast_ops.get(id(op)) or self._classify(op), self._device, self._plain
                if (
                    fast is not None
                    and device is not None
                    and (self._stream is None or self._stream == raw_stream(device.index))
                    and not (dispatch_depth() and dispatcher.is_tracing())
                    and not has_function_mode()  # it would see the bindings and getters that are called here
                    and (not fast.is_conditional or self.admits(op, args))
                ):
                    entries: list[Any] = []
                    touches_bytes, is_placed, inputs = fast.touches_bytes, False, args
                    try:
                        site = site_above(sys._getframe(1)) or self._waiting_site()
                        if fast.writes_first:
                            self._admit(args[0], fast.name, site, written=True)
                            is_placed, inputs = True, args[fast.first_read :]
                        for tensor in tensors_in(inputs) if fast.takes_lists else inputs:
                            if (cls := type(tensor)) is Tensor or cls is Parameter:
                                number = tensor.untyped_storage().__dict__.get(SERIAL)
                                if number not in plain or tensor.is_nested:  # that may be a view of a dense one
                                    number = self._admit(tensor, fast.name, site, written=False)
                                if touches_bytes:
                                    offset = tensor.storage_offset()
                                    entries += READ, number, tensor.dtype, offset, tensor.shape, tensor.stride()
                                is_placed = True
                            elif cls not in _NOT_TENSORS:
                                raise ValueError
                        if kwargs:
                            is_placed = (
                                "generator" not in kwargs and kwargs.get("device", is_placed and device) == device
                            )
                    except (RuntimeError, ValueError):  # also from a tensor with no storage, a thread with no caller
                        is_placed = False
                    if is_placed:
                        if touches_bytes and self.run_fast_op is not None:
                            result = self.run_fast_op(fast.function, args, kwargs or {})
                        else:
                            result = fast.function(*args, **kwargs) if kwargs else fast.function(*args)
                        self._record_fast(fast, result, entries, site)
                        return result
                if is_aten(op):
                    return self.on_operator(op, types, args, kwargs or {})
            return self.on_operator(op, types, args, kwargs or {})  # its kernel may be the program's Python
        except Exception as error:
            with this_thread.unprofiled:
                self.on_error(op, error)
            raise

    def _record_fast(self, fast: _FastOp, result: Any, entries: list[Any], site: Site | None) -> None:
        recorder, step = self.recorder, next_step()
        for tensor in (result,) if type(result) is Tensor else tensors_in([result]):
            try:
                storage, sizes, strides = tensor.untyped_storage(), tensor.shape, tensor.stride()
                if (watch := recorder.watches.get(number := storage.__dict__.get(SERIAL, 0))) is not None:
                    watch.record.address, watch.record.nbytes = storage.data_ptr(), storage.nbytes()
                    role = WRITE if fast.writes_first else ALIAS
                else:
                    record = recorder.add_result(storage, step, site)
                    role, number = WRITE if fast.touches_bytes else ALIAS, record.id
                    if record.device == self._device_name:
                        self._plain.add(number)
            except RuntimeError:  # sparse or nested
                continue
            entries += role, number, tensor.dtype, tensor.storage_offset(), sizes, strides
        entries += END, Op(step, fast.name, (), (), (), site, recorder.capture_id), None, None, None, None
        recorder.log.entries += entries

    def _admit(self, tensor: Tensor, name: str, site: Site | None, *, written: bool) -> int:
        """Returns the serial number of the tensor's storage. Raises `ValueError` if it is not for the fast path."""
        if type(tensor) not in _TENSORS or tensor.device != self._device or tensor.is_nested or tensor.is_quantized:
            raise ValueError
        record = self.recorder.record_of(tensor) or self._first_sight(tensor, name, site, written=written)
        if record is None:
            raise ValueError
        self._plain.add(record.id)
        return record.id

    def _classify(self, op: Any) -> _FastOp | None:
        if id(op) in self._fast_ops or not is_aten(op):
            return None
        operator, schema = operators.describe(op), dispatcher.schema(op)
        tensors = [argument for argument in schema.arguments if "Tensor" in str(argument.type)]
        # `add_` and its like: it returns the tensor that it writes, and nothing else.
        writes_first = operator.written == {"self"} and operator.parameters[0] == "self" and len(schema.returns) == 1
        special = (
            ((operator.written or operator.unread) and not (writes_first and operator.touches_bytes))
            or operator.composite_on
            or operator.may_accumulate
            or operator.written_in_training
            or operator.name == operators.LITERAL
            or "quant" in operator.name
            or changes_metadata(op)
            or any(argument.kwarg_only for argument in tensors)
            or self.wants(op)
        )
        takes_lists = any("List" in str(argument.type) for argument in tensors)
        facts = operator.name, operator.touches_bytes, takes_lists, writes_first, len(operator.unread)
        fast = None if special else _FastOp(cheapest(op), *facts, self.may_want(op))
        _classified.append(op)
        return self._fast_ops.setdefault(id(op), fast)


def watched_calls() -> list[Recorder]:
    """The recorder of the warm-up or capture that is under way on this thread, if any."""
    return [mode.recorder for mode in dispatcher.modes() if isinstance(mode, FastObserver)]
