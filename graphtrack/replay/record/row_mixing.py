"""Whether an op lets padded rows change real ones, judged from its arguments in a real call and in a padded one.

An op is harmless if it is known to compute each row on its own. Any other needs a `fill` for which the user vouches,
and for some no fill would do.
"""

import re
from collections.abc import Iterator
from typing import Any

from graphtrack.compat import schemas
from graphtrack.replay.record.row_sample import Shape, Use

Problem = tuple[str, str]  # a cause and a remedy

GIVE_A_FILL = 'Give each padded argument a "fill" that leaves the result alone, such as -100 for labels.'
_BY_LENGTH = "Pass the real length in a tensor, and index with that."
_BY_MASK = "Pass a mask, padded with 0, and divide a masked sum by the mask's sum."
_OUTSIDE = "Do that outside the function."

# The arguments that only say how large a result is, where its first rows are the same at any size.
_SIZES = {"size", "stride", "storage_offset", "input_sizes", "input_size", "self_sizes", "shape", "repeats", "N"}
_OWN_SIZES = {"slice": {"end"}, "slice_backward": {"end"}, "arange": {"end"}, "eye": {"n", "m"}}
_ROWWISE = re.compile(
    r"_?(clone|to_copy|copy|fill|zero|.*_like|new_.*|embedding|index|unsafe_index|tri[lu]|masked_fill|stack|repeat"
    r"|native_dropout|bernoulli|normal|uniform|native_layer_norm|fused_rms_norm)_?"
)
_SCANS = re.compile(r"_?(cum[a-z]*|cumm.._helper|logcumsumexp)_?")
_WHOLE = re.compile(r"isin|renorm_?|put_?|masked_scatter_?")  # their first dimension is no batch
_MATRICES = re.compile(r"_?linalg_.*|.*cholesky.*|triangular_solve|geqrf|ormqr|lu_unpack")
_AVERAGES = re.compile(r"mean|var.*|std.*|(nan)?median|mode|.*batch_norm.*|.*_loss")
_MOVES = re.compile(r"flip|roll|_fft_.*|.*(reflection|replication)_pad.*|.*(upsample|adaptive|avg_pool).*")
_FIXED_PLACES = re.compile(r"slice|select|squeeze_?|topk|kthvalue|(unsafe_)?split.*|unbind|unfold")
_PRODUCTS = {"mm": "self", "bmm": "self", "mv": "self", "addmm": "mat1", "baddbmm": "batch1", "addmv": "mat"}
_MEAN = 1  # a loss's `reduction`


def base_name(name: str) -> str:
    return name.split(".")[1] if name.startswith("aten.") else name


def takes_fixed_rows(name: str, use: Use, rows: int) -> bool:
    """Whether the op could do otherwise with fewer rows than this real call has, as `x[:4]` and `squeeze` do."""
    given = use.arguments
    if not _FIXED_PLACES.fullmatch(base_name(name)) or (shape := given.get("self")) is None:
        return False
    is_whole = "start" in given and not given["start"] and (given["end"] is None or given["end"] >= 1 << 62)
    return not is_whole and any(shape[dim] == rows for dim in _along(given, len(shape)))


def problem(name: str, real: Use, padded: Use, *, added: int, has_fill: bool, is_trusted: bool) -> Problem | None:
    """`added` rows are padding. A library that `is_trusted` builds its masks and positions row by row."""
    if padded.results and not any(padded.needed):
        return None
    if real.view and padded.view and real.base and padded.base:
        is_moved = real.view.offset - real.base.offset != padded.view.offset - padded.base.offset
        if real.view.sizes == padded.view.sizes and is_moved:
            return "an index from the end would pick a padded row", _BY_LENGTH
    if _scrambles(real, padded):
        return f"`{name}` would spread padded rows among the real ones", _OUTSIDE
    sizes = _SIZES | _OWN_SIZES.get(base := base_name(name), set())
    for key, value in padded.arguments.items():
        if key not in sizes and not _same_numbers(real.arguments[key], value, is_literal=key == "value"):
            return f"`{name}` is given a number that would count padded rows", "Pass the real count in a tensor."
    if is_trusted and not padded.reads_rows:
        return None
    if real.short_writes != padded.short_writes:
        return f"`{name}` writes a slice whose end would move with the padded rows", _OUTSIDE
    if not padded.results or real.reads == padded.reads:
        return None
    is_combined = _combines(name, real, padded, added)
    if is_combined and (_MOVES.fullmatch(base) or base == "cat" or _is_recurrent(base)):
        return f"`{name}` would mix padded rows into the real ones", _OUTSIDE
    if is_combined and _AVERAGES.fullmatch(base) and padded.arguments.get("reduction", _MEAN) == _MEAN:
        return f"padded rows would count in an average (`{name}`)", _BY_MASK
    if real.results[:1] == padded.results[:1] and schemas.is_pointwise(schemas.named(name)):
        return f"`{name}` broadcasts one row, which padding would change", _OUTSIDE
    if not (is_combined or real.results[:1] == padded.results[:1]):
        return None
    if not padded.reads_rows:
        return f"`{name}` would count padded rows, in a tensor that no fill reaches", _OUTSIDE
    sums_zeros = base == "sum" and padded.reads_only_arguments and real.short_reads == padded.short_reads
    if not has_fill and not sums_zeros:
        return f"rows of zeros would reach a reduction (`{name}`)", GIVE_A_FILL
    return None


def _same_numbers(real: Any, padded: Any, *, is_literal: bool) -> bool:
    """A literal may be longer, as `list(range(rows))` is."""
    if isinstance(real, Shape) or isinstance(padded, Shape):
        return True
    if isinstance(real, list) and isinstance(padded, list):
        pairs = zip(real, padded, strict=False)
        return (is_literal or len(real) == len(padded)) and all(_same_numbers(*p, is_literal=is_literal) for p in pairs)
    return bool(real == padded or (real != real and padded != padded))


def _scrambles(real: Use, padded: Use) -> bool:
    """Whether a view has a dimension that grows with the rows, but does not step through them."""
    if real.view is None or padded.view is None or real.base is None or padded.base is None:
        return False
    rows = {(real.base.sizes[dim], padded.base.sizes[dim]): dim for dim in _grown(real.base.sizes, padded.base.sizes)}
    steps = {0, *(padded.base.strides[dim] for dim in _grown(real.base.sizes, padded.base.sizes))}
    return "size" in padded.arguments and any(
        (real.view.sizes[dim], padded.view.sizes[dim]) in rows and padded.view.strides[dim] not in steps
        for dim in _grown(real.view.sizes, padded.view.sizes)
    )


def _combines(name: str, real: Use, padded: Use, added: int) -> bool:
    """Whether a row of the op's result may depend on later rows."""
    base, given = base_name(name), padded.arguments
    grown = {key: dims for key in given if (dims := _grown(real.arguments[key], given[key]))}
    if given.get("scale_grad_by_freq"):  # an embedding's backward counts each id
        return True
    if not given or schemas.is_pointwise(schemas.named(name)) or _ROWWISE.fullmatch(base):
        return False
    if _SCANS.fullmatch(base):  # earlier rows come first, unless a reshape has put several runs of them in a line
        return any(given["self"][d] - real.arguments["self"][d] > added for d in _along(given, len(given["self"])))
    if base == "constant_pad_nd":
        ends = {len(given["self"]) - 1 - at for at, width in enumerate(given["pad"][1::2]) if width}
        return not ends.isdisjoint(grown.get("self", ()))
    if "index_put" in base and padded.has_only_given_indices:
        return True
    if _WHOLE.fullmatch(base) or (_MATRICES.fullmatch(base) and "dim" not in given):
        return any(_WHOLE.fullmatch(base) or max(dims) >= len(given[key]) - 2 for key, dims in grown.items())
    if base == "cat":
        pairs = [*zip(real.arguments["tensors"], given["tensors"], strict=False)][:-1]
        return any(given["dim"] % len(long) in _grown(short, long) for short, long in pairs if long)
    if base in _PRODUCTS:
        return len(given[_PRODUCTS[base]]) - 1 in grown.get(_PRODUCTS[base], ())
    if base.startswith("_scaled_dot_product"):
        return not given.get("is_causal") and len(given["key"]) - 2 in grown.get("key", ())
    if "batch_norm" in base:
        return bool(given.get("training", given.get("train", "update" in base and "no_update" not in base)))
    if _is_recurrent(base):
        steps = int(bool(given.get("batch_first")) and base == "_cudnn_rnn")
        looks_ahead = given.get("reverse") or given.get("bidirectional") or any(padded.needed[1:3])  # the last state
        return bool(looks_ahead) and steps in grown.get("input", ())
    if base.endswith("_loss") or base.startswith("nll_loss"):
        return bool(given.get("reduction"))
    if {"dim", "dims"} & given.keys():
        return any(not dims.isdisjoint(_along(given, len(given[key]))) for key, dims in grown.items())
    return any(dims != {0} or len(given[key]) < 2 for key, dims in grown.items())  # else they are a batch


def _is_recurrent(base: str) -> bool:
    return base in ("_cudnn_rnn", "mkldnn_rnn_layer")


def _grown(real: Any, padded: Any) -> set[int]:
    """The dimensions in which two shapes differ."""
    if not (isinstance(real, tuple) and isinstance(padded, tuple) and len(real) == len(padded)):
        return set()
    return {dim for dim in range(len(real)) if real[dim] != padded[dim]}


def _along(given: dict[str, Any], ndim: int) -> Iterator[int]:
    dims = given.get("dim", given.get("dims", given.get("dimension")))
    return (dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim)) if ndim)
