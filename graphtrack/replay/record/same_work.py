"""A capture has to do what its warm-up did, though code can tell the two apart."""

import collections
import pathlib
import sys
from collections.abc import Callable, Iterable
from types import FrameType

from graphtrack.compat import modes
from graphtrack.liveness import dataflow
from graphtrack.liveness.records import Recording, Site
from graphtrack.observe.sites import PACKAGE, is_installed, is_library
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record import rules

# How often each op ran, by its line, its name, and whether it wrote what was there before the call.
Work = collections.Counter[tuple[Site | None, str, bool]]

_TRUSTED = frozenset({"torch", "transformers"})  # in a capture they compute the same values by other ops
_CAPTURES_OWN = ("aten._to_copy.default", "graphtrack.upload")  # a capture has no autocast cache
_REMEDY = "Have it do the same whether or not the stream is capturing."


class OtherPath(Obstacle):
    """The program's code left out some work in a capture, or wrote more state. Padding may be why."""


def is_trusted(file: str) -> bool:
    return is_installed(file) and not _TRUSTED.isdisjoint(pathlib.PurePath(file).parts)


def work_of(recording: Recording, without: Iterable[range] = ()) -> Work:
    skipped = {step for steps in without for step in steps}
    inputs, caller = dataflow.inputs(recording), recording.captures[0].site  # a library's ops have the caller's line
    outside = {view.id for view in recording.views if view.storage in inputs}
    ops = (op for op in recording.ops if (op.reads or op.writes) and op.step not in skipped)
    return Work((None if op.site == caller else op.site, op.name, not outside.isdisjoint(op.writes)) for op in ops)


def asker() -> tuple[FrameType, str]:
    """The frame that is calling `torch.cuda.is_current_stream_capturing`, and its package."""
    frame = sys._getframe()
    while frame.f_back is not None and (
        (frame.f_code.co_filename.startswith(PACKAGE) and is_library(frame.f_code.co_filename))
        or frame.f_globals.get("__name__") == "torch.cuda.graphs"
    ):
        frame = frame.f_back
    return frame, str(frame.f_globals.get("__name__")).partition(".")[0]


class Askers:
    """Answers those who ask during a capture whether the stream is capturing."""

    def __init__(self, *, on_host: bool) -> None:
        self._on_host = on_host
        self._packages: set[str] = set()  # that were told yes

    def answer(self, real: Callable[[], bool]) -> bool:
        """The program's own code is told no, and so does what it does in an eager call. A library may need to know."""
        if modes.bypasses_dispatch_modes():  # an op's kernel, which has to launch its work and not perform it
            return real()
        frame, package = asker()
        if not (package in _TRUSTED or is_library(file := frame.f_code.co_filename) or is_installed(file)):
            return False
        # Optimizers ask only to refuse; on the host it is for their ops to decide.
        is_capturing = (self._on_host and not rules.in_optimizer(frame)) or real()
        if is_capturing:
            self._packages.add(package)
        return is_capturing

    def check(self, warmed: Work, captured: Work, *, ran_compiled: bool) -> None:
        """Raises `Obstacle`, with a retry: the warm-up may have done what is done only once."""
        if self._packages - _TRUSTED:
            missing = [*(_own(warmed, self._packages) - _own(captured, self._packages))]
            extra = [key for key in _own(captured, self._packages) - warmed if key[2] or key[1] not in _CAPTURES_OWN]
        elif ran_compiled:  # compiling runs ops, and so does an input's alignment
            return
        else:
            before, now = (_lines(work, only_state=bool(self._packages)) for work in (warmed, captured))
            missing = [key for line, key in before.items() if line not in now]
            extra = [key for line, key in now.items() if line not in before]
        for site, name, _ in missing[:1]:
            kind = Obstacle if site and is_trusted(site.file) else OtherPath
            raise kind(f"its capture left out `{name}`, which its warm-up ran", _REMEDY, site=site, retry=True)
        for site, name, writes_state in sorted(extra, key=lambda key: not key[2])[:1]:
            kind = OtherPath if writes_state else Obstacle
            raise kind(f"its capture ran `{name}`, which its warm-up did not", _REMEDY, site=site, retry=True)


def _own(work: Work, packages: set[str]) -> Work:
    """Without what the trusted packages among `packages` compute."""
    files = (getattr(sys.modules.get(package), "__path__", ()) for package in packages & _TRUSTED)
    folders = tuple(folder for found in files for folder in found)
    return Work({key: n for key, n in work.items() if key[2] or not (key[0] and key[0].file.startswith(folders))})


def _lines(work: Work, *, only_state: bool) -> dict[tuple[Site | None, bool], tuple[Site | None, str, bool]]:
    """An op for each line that computes, and each that writes state. A clone may be for an address that is odd."""
    kept = (key for key in work if key[2] or not (only_state or key[1] == "aten.clone.default"))
    return {(key[0], key[2]): key for key in kept}
