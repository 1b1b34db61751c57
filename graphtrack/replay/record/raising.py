"""Recognises a host read that only decides whether to raise, and who could catch that error."""

import contextlib
import dis
import inspect
from types import FrameType
from typing import Any

from graphtrack.errors import GraphtrackError
from graphtrack.liveness.text import format_site
from graphtrack.observe.bytecode import decode
from graphtrack.observe.sites import is_library, site_of, user_site
from graphtrack.replay.obstacle import call_split, call_whole
from graphtrack.replay.record.rules import dispatching_frame
from graphtrack.replay.runtime.checks import Check
from graphtrack.replay.state.mentions import catches, raising_branch

_ENTRIES = (call_whole.__code__, call_split.__code__)
_ENTERING = {"BEFORE_WITH", "LOAD_SPECIAL"}
_VARIABLES = {"LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}


def check_under_way() -> Check | None:
    """None if the value that is being read has any other use, or a `try` of the user's waits for the error."""
    reader = dispatching_frame()
    if reader is None or (branch := raising_branch(reader)) is None:
        return None
    frame, raises_on, error = branch
    caller: FrameType | None = frame
    is_watched = False
    while caller is not None and caller.f_code not in _ENTRIES:  # a `try` further out is none of a check's business
        if not is_library(caller.f_code.co_filename):
            if catches(caller.f_code, caller.f_lasti):
                return None
            is_watched = is_watched or not all(map(_ignores_errors, _context_managers(caller)))
        is_watched = is_watched or caller.f_globals is vars(contextlib)  # a context manager, used as a decorator
        caller = caller.f_back
    site, user = site_of(frame), user_site()
    text = f"the check `{site.text}` at {format_site(site)} failed"
    if user is not None and user != site:
        text += f"\n  reached from {format_site(user)}   {user.text}"
    is_known = error is not RuntimeError or "RuntimeError" in frame.f_code.co_names  # it stands for any other, too
    is_known = is_known and not inspect.isfunction(error.__init__)  # it may set fields that a handler reads
    return Check(raises_on, _check_error(error), text, not is_library(site.file), is_watched, is_known)


def _context_managers(frame: FrameType) -> list[Any]:
    """For each `with` that the frame is in: what it names or calls, or None if that is no chain of names."""
    entries = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    instructions, offset, seen, found = decode(frame.f_code), frame.f_lasti, set(), []
    while (entry := next((e for e in entries if e.start <= offset < e.end), None)) and entry.target not in seen:
        seen.add(offset := entry.target)
        if [i.op for i in instructions if i.offset >= offset][:2] != ["PUSH_EXC_INFO", "WITH_EXCEPT_START"]:
            continue
        body = min(e.start for e in entries if e.target == offset)
        at = max(at for at, i in enumerate(instructions) if i.offset < body and i.op in _ENTERING)
        while instructions[at].op in (*_ENTERING, "SWAP", "COPY"):
            at -= 1
        start = instructions[at].start
        heads = (i for i in instructions[: at + 1] if start and i.start == start and i.op.startswith("LOAD_"))
        value = None
        for op, name, _, _ in heads:
            if op in _VARIABLES:
                value = frame.f_locals.get(name, frame.f_globals.get(name))
            elif op in ("LOAD_ATTR", "LOAD_METHOD"):
                value = inspect.getattr_static(value, name, None)
        found.append(value)
    return found


def _ignores_errors(manager: Any) -> bool:
    """Torch's own switch a mode back, whatever happens."""
    named = manager if inspect.isclass(manager) or inspect.isfunction(manager) else type(manager)
    return named is contextlib.nullcontext or str(named.__module__).partition(".")[0] == "torch"


def _check_error(original: type[Exception]) -> Any:
    """A GraphtrackError that an `except` for the check's own error still catches."""
    plain = next(base for base in original.__mro__ if base.__module__ == "builtins")
    try:
        return type(
            original.__name__,
            (GraphtrackError, original),
            {"__init__": vars(plain).get("__init__", Exception.__init__)},
        )
    except TypeError:
        return GraphtrackError
