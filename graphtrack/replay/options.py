"""The options of `capture`, checked."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphtrack.errors import GraphtrackError
from graphtrack.replay.buckets import Buckets
from graphtrack.replay.pickling import GainsFields


@dataclass(frozen=True)
class Options(GainsFields):
    warmup: int = 1
    strict: bool = False
    shared: frozenset[str] = frozenset()
    buckets: Buckets | None = None
    max_graphs: int = 64
    dump: Path | None = None
    split: bool = True
    verify: int | None = None

    def verify_every(self) -> int:
        """0 for never. The variable is read in each process, and is not pickled."""
        if self.verify is not None:
            return self.verify
        text = os.environ.get("GRAPHTRACK_VERIFY", "").strip() or "0"
        if not (text.isascii() and text.isdecimal() and len(text) < 19):
            raise GraphtrackError(f"GRAPHTRACK_VERIFY must be a number of calls, or 0 for never, not {text!r}.")
        return int(text)


NAMES = tuple(field.name for field in dataclasses.fields(Options))


def parse_options(given: Mapping[str, Any], *, also: tuple[str, ...] = ()) -> Options:
    """`also` names the options that the caller has taken out already."""
    if unknown := [name for name in given if name not in NAMES]:
        raise GraphtrackError(f"Unknown option {unknown[0]!r}. The options are: {', '.join((*NAMES, *also))}.")
    values = dict(given)
    for name, least in (("warmup", 0), ("max_graphs", 1)):
        if type(value := values.get(name, least)) is not int or value < least:
            raise GraphtrackError(f"`{name}` must be an integer of at least {least}, not {value!r}.")
    if (verify := values.get("verify")) is not None and (type(verify) is not int or verify < 0):
        raise GraphtrackError(f"`verify` must be a number of calls, or 0 for never, not {verify!r}.")
    for name in ("strict", "split"):
        if not isinstance(values.get(name, False), bool):
            raise GraphtrackError(f"`{name}` must be True or False, not {values[name]!r}.")
    shared = [values["shared"]] if isinstance(values.get("shared"), str) else values.get("shared", ())
    if not isinstance(shared, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in shared):
        raise GraphtrackError(f"`shared` must list the names of arguments, not {shared!r}.")
    values["shared"] = frozenset(shared)
    if values.get("buckets") is not None:
        values["buckets"] = Buckets.parse(values["buckets"])
    if (dump := values.get("dump")) is not None:
        if not isinstance(dump, str | os.PathLike) or os.path.isfile(dump):
            raise GraphtrackError(f"`dump` must be the path of a folder, not {dump!r}.")
        values["dump"] = Path(dump).absolute()
    return Options(**values)
