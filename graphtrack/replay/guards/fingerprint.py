"""A digest of each slot, to tell whether a call meets a state that has been warmed up, and if not, what differs."""

import functools
import reprlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from graphtrack.compat.dynamo import significant_strides
from graphtrack.memory.collector import uncollected
from graphtrack.memory.layout import is_released
from graphtrack.observe.oplog import dtype_name
from graphtrack.observe.recorder import serial
from graphtrack.replay.buckets import Padding
from graphtrack.replay.state.hints import MAX_VALUE_NBYTES, Hints, contents
from graphtrack.replay.state.slots import SEQUENCES, Kind, are_atoms, is_value
from graphtrack.replay.state.snapshot import Snapshot


class Digest(NamedTuple):
    kind: Kind
    content: Hashable
    place: Hashable = None  # where a tensor is, or which object it is

    @property
    def counts(self) -> bool:
        """Whether it is a number, or a length."""
        return self.kind is Kind.SEQUENCE or (self.kind is Kind.VALUE and str(self.content).lstrip("-")[:1].isdigit())


Fingerprint = dict[str, Digest]
_LONG = 4096  # items of a value, from which its digest is a hash
_dict_digest = functools.lru_cache(functools.partial(Digest, Kind.DICT))  # most slots are a module's empty dicts


@uncollected()
def fingerprint_of(snapshot: Snapshot, hints: Hints, padding: Padding | None) -> Fingerprint:
    digests, padded = {}, snapshot.padded(padding)
    for slot in snapshot.slots:
        value, kind = slot.value, slot.kind
        if slot.write_only or slot.append_only or slot.parent is None or kind is Kind.LAZY:
            continue
        if kind is Kind.DICT:
            if slot.keys is None:
                digests[slot.path] = _dict_digest(len(value))
        elif kind is Kind.TENSOR or kind is Kind.ARRAY:
            planned = slot in padded or hints.is_planned(slot)
            valued = slot.path in hints.valued
            if kind is Kind.ARRAY:
                place = None if planned or valued else content_of(value, valued=True)
            else:
                place = None if planned or is_released(value) else (serial(value.untyped_storage()), value.data_ptr())
            digests[slot.path] = Digest(kind, content_of(value, valued=valued), place)
        elif kind is Kind.IDENTITY:
            digests[slot.path] = Digest(kind, type(value).__name__, id(value))
        elif kind is Kind.SAME:
            digests[slot.path] = Digest(kind, slot.first and slot.first.path)
        else:
            digests[slot.path] = Digest(kind, content_of(value))
    return digests


def content_of(value: Any, *, valued: bool = False) -> Hashable:
    is_array = issubclass(type(value), np.ndarray)
    if is_array or issubclass(type(value), torch.Tensor):
        layout = value.strides if is_array else (significant_strides(value), value.requires_grad, value.device)
        is_small = valued and value.nbytes <= MAX_VALUE_NBYTES
        can_read = is_small and (is_array or (value.is_cpu and not is_released(value)))
        return tuple(value.shape), value.dtype, layout, hash(contents(value)) if can_read else None
    if is_value(value):
        is_long = type(value) in (str, bytes, tuple, frozenset) and len(value) > _LONG
        is_long = is_long and (isinstance(value, str | bytes) or are_atoms(value))
        return f"<{type(value).__name__} of {len(value):,} {hash(value):x}>" if is_long else repr(value)
    return len(value) if isinstance(value, (dict, set, *SEQUENCES)) else type(value).__name__


def changed_paths(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Those that both have, outermost first. What comes and goes shows in its container's digest."""
    return [path for path, digest in new.items() if old.get(path, digest) != digest]


def describe_change(path: str, old: Digest, new: Digest) -> str:
    if old.kind is new.kind and old.content == new.content:
        what = {Kind.TENSOR: "is another tensor, or has moved", Kind.ARRAY: "has other values"}
        return f"`{path}` {what.get(new.kind, 'is another object')}"
    before, after = in_words(old), in_words(new)
    return f"`{path}` has other values or strides" if before == after else f"`{path}` changed from {before} to {after}"


def in_words(digest: Digest) -> str:
    content: Any = digest.content
    if digest.kind in (Kind.TENSOR, Kind.ARRAY):
        return f"{dtype_name(content[1])}{list(content[0])}"
    if digest.kind is Kind.SAME:
        return f"the same as `{content}`"
    return f"{content} items" if isinstance(content, int) else reprlib.repr(content)[1:-1]
