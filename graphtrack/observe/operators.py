"""Which of an operator's arguments it reads, and which it writes."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphtrack.compat import dispatcher


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


LITERAL = "aten.lift_fresh.default"  # shows a tensor that was filled behind the dispatcher's back
SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout})
_METADATA_ONLY = _aten(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor"
    " _unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk record_stream is_pinned is_set_to is_same_size"
    " _has_same_storage_numel _has_compatible_shallow_copy_type _fused_sdp_choice _lazy_clone set_ set_data resize_"
    " resize_as_ _resize_output_ size stride numel dim storage_offset is_contiguous sym_size sym_stride sym_numel"
    " sym_storage_offset sym_is_contiguous is_strides_like_format is_non_overlapping_and_dense"
    " _assert_tensor_metadata _version _use_cudnn_ctc_loss"
)
_METADATA_ONLY |= {"inductor::_alloc_from_pool", "inductor::_reinterpret_tensor", "inductor::resize_storage_bytes_"}
# The values in their first argument do not matter: it gives a shape, or is stored into.
_IGNORE_FIRST = _aten(
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full"
    " _new_zeros_with_same_feature_meta copy_ fill_ zero_ normal_ uniform_ random_ bernoulli_ exponential_ cauchy_"
    " geometric_ log_normal_ _foreach_copy_ _foreach_zero_ index_copy_ index_fill_ masked_fill_ masked_scatter_"
)
_SCATTER = _aten("index_put_ _index_put_impl_ put_ scatter_")  # the same, unless they accumulate
_BATCH_NORMS = _aten(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _batch_norm_impl_index batch_norm_update_stats"
    " batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)


@dataclass(frozen=True, slots=True)
class Operator:
    """What an operator's schema says, and what schemas leave out."""

    name: str
    silent: bool = False  # not worth a record
    custom: bool = False  # not ATen's, so its kernel may use tensors that it was not given
    composite_on: frozenset[str] = frozenset()
    touches_bytes: bool = True
    parameters: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    written_in_training: frozenset[str] = frozenset()  # batch norm does not declare these
    may_accumulate: bool = False
    may_write_anything: bool = False
    loses_versions: bool = False  # it leaves raising them to the ops inside it, which do not under a dispatch mode


@functools.lru_cache(maxsize=16384)
def describe(op: Any) -> Operator:
    schema = dispatcher.schema(op)
    if schema is None:
        return Operator(f"higher_order.{op.name()}", may_write_anything="mutation" in op.name())
    namespace, parameters = op.namespace, tuple(argument.name for argument in schema.arguments)
    written = frozenset(a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write)
    unread = {argument.name for argument in schema.arguments if argument.is_out}
    if schema.name in _IGNORE_FIRST or schema.name in _SCATTER:
        unread.add(parameters[0])
    composite_on, custom = dispatcher.composite_devices(op), namespace not in ("aten", "prims")
    # `reshape` and `to` are declared as views, yet may copy.
    views = (op.is_view and not composite_on and namespace == "aten") or torch.Tag.inplace_view in op.tags
    touches_bytes = not views and schema.name not in _METADATA_ONLY
    return Operator(
        name=str(op),
        silent=namespace in ("prim", "profiler"),
        custom=custom,
        composite_on=composite_on,
        touches_bytes=touches_bytes,
        parameters=parameters,
        written=written,
        unread=frozenset(unread),
        written_in_training=frozenset(("running_mean", "running_var") if schema.name in _BATCH_NORMS else ()),
        may_accumulate=schema.name in _SCATTER,
        # The collectives of `c10d` say that they work in place by their names alone.
        may_write_anything=custom and schema.name.endswith("_") and not written,
        loses_versions=schema.name.startswith("aten::_foreach_") and "self" in written,
    )


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if (kind := type(value)) in SCALARS:  # `isinstance` is slow to say no, because of Tensor's metaclass
            continue
        if kind is Tensor or isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, dict):
            found += tensors_in(value.values())
    return found


def accesses(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors whose bytes a call reads, and those whose bytes it writes."""
    if not operator.touches_bytes:
        return [], []
    written, unread = operator.written, operator.unread
    if not (written or unread or operator.written_in_training):
        reads = tensors_in((*args, *kwargs.values()) if kwargs else args)
        return reads, list(reads) if operator.may_write_anything else []
    given = dict(zip(operator.parameters, args, strict=False), **kwargs)
    if operator.written_in_training and given.get("training", True):
        written |= operator.written_in_training
    if operator.may_accumulate and (given.get("accumulate") or given.get("reduce")):
        unread = frozenset()
    reads = tensors_in([value for name, value in given.items() if name not in unread])
    return reads, tensors_in([value for name, value in given.items() if name in written])
