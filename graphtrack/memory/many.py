"""`copy_many`: the one-launch copy, with the checks that raw addresses need."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphtrack.compat.storage import is_observed, layout_guard, negated_view, raw_stream, stream_is_capturing
from graphtrack.errors import GraphtrackError
from graphtrack.liveness.ranges import any_crossing, crossing_ranges
from graphtrack.memory.copies import copier
from graphtrack.memory.layout import extent
from graphtrack.memory.overlap import Span, overlaps, overlaps_itself
from graphtrack.triton_kernels import Copy
from graphtrack.triton_kernels.codegen import Launch

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]

_MAX_PLANS = 256
# An address below this may be a bare offset into a released storage. Real memory there only costs the slower check.
_LOWEST_ADDRESS = 1 << 38


class _CopyBatch(NamedTuple):
    launch: Launch
    cuda_index: int | None
    layouts: tuple[_Layout, ...]
    lengths: list[int]  # in bytes, from each tensor's first element to its last


# A graph that recorded a launch reads its table at every replay, and nothing says when that graph is gone.
_captured_plans: dict[int, _CopyBatch] = {}
# Describing the layouts costs several times more than checking them, so the first target suggests a plan.
_recent: dict[tuple[int, int], tuple[Callable[..., bool], _CopyBatch]] = {}


def copy_many(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    """Copy each source into its target: on CUDA, with one launch for every 64 pairs.

    The tensors are on one device, and a pair has one shape and one dtype; strides are free. The result is as if
    every source were read before any target is written, so sources may overlap targets.

    Raises `GraphtrackError`, having written nothing, if a pair does not match, if targets overlap, or if autograd
    would have to record the copy.

    >>> a, b = torch.zeros(2), torch.ones(2)
    >>> copy_many([a, b], [b, a])
    >>> a.tolist(), b.tolist()
    ([1.0, 1.0], [0.0, 0.0])
    """
    targets, sources = _checked_tensors("targets", targets), _checked_tensors("sources", sources)
    if len(targets) != len(sources):
        raise GraphtrackError(f"`targets` has {len(targets)} tensors, but `sources` has {len(sources)}.")
    if not targets:
        return
    if torch.compiler.is_compiling() or is_observed():
        # A recorder that missed the launch would replay the program without it.
        _copy_many_op(targets, sources)
    else:
        _copy(targets, sources)
        torch.autograd.graph.increment_version(targets)


def _checked_tensors(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if type(tensors) is not list and (isinstance(tensors, Tensor) or not isinstance(tensors, Iterable)):
        raise GraphtrackError(f"`{name}` must be a list of tensors, not {type(tensors).__name__}.")
    tensors, recording = list(tensors), torch.is_grad_enabled()
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise GraphtrackError(f"`{name}[{index}]` must be a tensor, not {type(tensor).__name__}.")
        if recording and tensor.requires_grad:
            raise GraphtrackError(
                f"`{name}[{index}]` requires grad, and `copy_many` has no backward. Detach it, or use torch.no_grad()."
            )
    return tensors


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    tensors = [*targets, *sources]
    tensors[::2], tensors[1::2] = targets, sources  # The order in which a launch takes addresses.
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
    except RuntimeError:
        _refuse_memoryless(tensors)
        raise
    key = (len(tensors), addresses[0])
    fits, plan = _recent.get(key, (None, None))
    if plan is None or fits is None or not fits(*tensors) or _any_released(addresses, plan):
        _refuse_memoryless(tensors)
        layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors)
        plan = _plan(layouts)
        if any(tensor.is_conj() or tensor.is_neg() for tensor in tensors):
            return _copy(*zip(*map(_without_lazy_signs, targets, sources), strict=True))
        if len(_recent) >= _MAX_PLANS:
            _recent.clear()
        _recent[key] = layout_guard(tensors), plan
    if any_crossing(addresses, plan.lengths) and (endangered := _endangered_sources(addresses, plan)):
        return _copy(targets, [tensor.clone() if at in endangered else tensor for at, tensor in enumerate(sources)])
    if plan.cuda_index is None:
        return plan.launch(0, 0, *addresses)
    if stream_is_capturing():
        _captured_plans[id(plan)] = plan
    return plan.launch(raw_stream(plan.cuda_index), 0, *addresses)


_copy_many_op = torch.library.custom_op(
    "graphtrack::copy_many", _copy, mutates_args=("targets",), schema="(Tensor(a!)[] targets, Tensor[] sources) -> ()"
)


def _any_released(addresses: list[int], plan: _CopyBatch) -> bool:
    """Whether a tensor may lie in a storage that was resized to nothing: its address is then only its offset."""
    return min(itertools.compress(addresses, plan.lengths), default=_LOWEST_ADDRESS) < _LOWEST_ADDRESS


@functools.lru_cache(_MAX_PLANS)
def _plan(layouts: tuple[_Layout, ...]) -> _CopyBatch:
    device = layouts[0][3]
    for index, (_, _, _, other) in enumerate(layouts):
        if other != device or other.type not in ("cpu", "cuda"):
            raise GraphtrackError(f"{_name(index)} is on {other}. All must be on the CPU, or on one CUDA device.")
    copies = []
    for index, (target, source) in enumerate(zip(layouts[::2], layouts[1::2], strict=True)):
        (sizes, target_strides, dtype, _), (source_sizes, source_strides, source_dtype, _) = target, source
        pair = f"`targets[{index}]` and `sources[{index}]`"
        if sizes != source_sizes:
            raise GraphtrackError(f"{pair} differ in shape: {tuple(sizes)} and {tuple(source_sizes)}.")
        if dtype != source_dtype:
            raise GraphtrackError(f"{pair} differ in dtype: {dtype} and {source_dtype}. `copy_many` does not cast.")
        if overlaps_itself(sizes, target_strides):
            raise GraphtrackError(
                f"`targets[{index}]` overlaps itself: shape {tuple(sizes)}, strides {target_strides}."
            )
        copies.append(Copy(tuple(sizes), dtype.itemsize, target_strides, source_strides))
    lengths = [extent(sizes, strides) * dtype.itemsize for sizes, strides, dtype, _ in layouts]
    return _CopyBatch(copier(copies, device), device.index if device.type == "cuda" else None, layouts, lengths)


def _endangered_sources(addresses: list[int], plan: _CopyBatch) -> set[int]:
    """The sources that a target would overwrite. Refuses targets that overlap each other."""

    def span(index: int) -> Span:
        sizes, strides, dtype, _ = plan.layouts[index]
        return Span(addresses[index], sizes, strides, dtype.itemsize)

    endangered = set()
    for first, second in crossing_ranges(addresses, plan.lengths):
        if (first % 2 and second % 2) or not overlaps(span(first), span(second)):
            continue
        if not (first % 2 or second % 2):
            raise GraphtrackError(f"{_name(first)} and {_name(second)} overlap, so the result would be a race.")
        endangered.add((first if first % 2 else second) // 2)
    return endangered


def _without_lazy_signs(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The same copy between tensors whose bytes are their values."""
    if target.is_conj():
        target, source = target.conj(), source.conj()
    if target.is_neg():
        target, source = negated_view(target), negated_view(source)
    return target, source.resolve_conj().resolve_neg()


def _refuse_memoryless(tensors: list[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise GraphtrackError(f"{_name(index)} is sparse, nested or quantized. Use `copy_` for it.")
        try:
            missing = tensor.numel() > 0 and not tensor.untyped_storage().data_ptr()
        except RuntimeError:
            missing = True
        if missing:
            raise GraphtrackError(f"{_name(index)} ({type(tensor).__name__}) has no memory of its own to copy.")


def _name(index: int) -> str:
    return f"`{'sources' if index % 2 else 'targets'}[{index // 2}]`"
