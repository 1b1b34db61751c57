"""Which uploads can be made straight from the caller's tensors, as eager's non-blocking ones are."""

from collections.abc import Container

from torch import Tensor

from graphtrack.observe.recorder import serial
from graphtrack.observe.source import Expr, Variable
from graphtrack.replay.record.stand_ins import Buffer
from graphtrack.replay.record.trace import Trace
from graphtrack.replay.runtime.transfers import Upload
from graphtrack.replay.runtime.window import Window
from graphtrack.replay.state.slots import Kind, Slot

Queued = dict[int, tuple[Upload, Variable]]  # by the step of the host op that each replaces


def queued_uploads(trace: Trace, buffers: dict[Slot, Buffer], written: Container[int]) -> Queued | None:
    """None if a replay has to wait for the device before it reads a pinned tensor."""
    if trace.cuda is None or trace.cuda.uploads.waits:
        return None
    slots = {storage: slot for slot, storage in _on_host(trace, buffers).items()}
    queued: Queued = {}
    for each in trace.host_ops:
        if not isinstance(upload := each.function, Upload):
            continue
        if (slot := slots.get((window := each.args[0]).storage)) is None or not window.sizes:
            continue
        real, buffer = slot.value, buffers.get(slot)
        is_alike = buffer is None or (buffer.keeps_layout and not buffer.members[1:] and slot not in trace.job.padded)
        has_bits = window.conj or window.neg or real.is_conj() or real.is_neg()
        if window.storage in written or window.dtype != real.dtype or has_bits or not is_alike:
            return None
        window = window._replace(offset=window.offset - (0 if buffer else real.storage_offset()))
        is_whole = (window.sizes, window.strides, window.offset) == (real.shape, real.stride(), 0)
        queued[each.op.step] = upload, trace.find[slot] if is_whole else Expr(_view, (trace.find[slot], *window[3:6]))
    return queued


def awaited(
    trace: Trace, buffers: dict[Slot, Buffer], in_place: Container[int], queued: Queued | None
) -> tuple[Variable, ...]:
    """What the host reads for the device. If that is pinned, a download into it may still be queued."""
    uploads = (each for each in trace.host_ops if isinstance(each.function, Upload))
    sources = {each.args[0].storage for each in uploads if each.op.step not in (queued or ())}
    tensors = tuple(
        trace.find[slot]
        for slot, storage in _on_host(trace, buffers).items()
        if storage in sources or (queued is None and slot.value.dim() and (slot.argument or storage in in_place))
    )
    return *tensors, *(trace.find[slot] for slot in buffers if slot.kind is Kind.ARRAY)


def _on_host(trace: Trace, buffers: dict[Slot, Buffer]) -> dict[Slot, int]:
    """With the storage on which the capture saw each."""
    slots = (slot for slot in trace.job.snapshot.of_kind(Kind.TENSOR) if slot.value.is_cpu and slot.value.numel())
    return {s: buffers[s].storage if s in buffers else serial(s.value.untyped_storage()) for s in slots}


def _view(tensor: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], shift: int) -> Tensor:
    return tensor.detach().as_strided(sizes, strides, tensor.storage_offset() + shift)


def still_staged(trace: Trace, staged: list[Buffer], queued: Queued) -> list[Buffer]:
    """Without the tensors that only those uploads read."""
    if not trace.sees_all or trace.job.warmup.differentiable:
        return staged
    uploaded = {each.args[0].storage for each in trace.host_ops if each.op.step in queued}
    others = (each for each in trace.host_ops if each.op.step not in queued)
    read = {window.storage for each in others for window in _windows([*each.args, *each.kwargs.values()])}
    return [buffer for buffer in staged if buffer.storage not in uploaded - read]


def _windows(values: list[object]) -> list[Window]:
    inner = (window for value in values if isinstance(value, list) for window in _windows(value))
    return [*(value for value in values if isinstance(value, Window)), *inner]
