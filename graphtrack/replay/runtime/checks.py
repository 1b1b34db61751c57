"""Checks whose only use is to raise: how a replay makes them, and what it does when one fails."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphtrack.compat import modes
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime.window import Window

MAX_CHECKS = 512
MAX_BACKUP_NBYTES = 256 << 20
SKIP_CHECK = "Make that check outside the function, or pass `validate_args=False`."
_PADDED = "With `buckets`, give a `fill` that passes the check."


@dataclass(slots=True)
class Check:
    raises_on: bool
    error: type[Exception]
    text: str
    is_users: bool
    is_watched: bool  # by a context manager that may swallow the error, or act on it
    knows_error: bool  # `error` is of the class that the check raises, which needs only a message
    follows_draws: bool = False  # on the device
    is_repeatable: bool = False  # a replay that fails it has had no effect, so the call can be made again for real

    def on_host(self, value: Tensor) -> None:
        if bool(value) == self.raises_on:
            raise FailedCheck(self)


class FailedCheck(Exception):
    """From a replay to `answering_failures`."""

    def __init__(self, check: Check) -> None:
        self.check = check


class DeviceChecks:
    """A CUDA graph cannot stop. It sets a flag, runs on harmlessly, and takes back what it wrote after the check."""

    def __init__(self, device: torch.device, generators: list[torch.Generator]) -> None:
        self._checks: list[Check] = []
        own = (generator for generator in generators if generator.device.type == "cuda")  # its device may have no index
        self._generators = [torch.cuda.default_generators[device.index], *own]
        self._offsets: list[int] = []
        self._backups: dict[Window, tuple[Tensor, Tensor]] = {}
        with torch.inference_mode(False):
            self._flags = torch.zeros(MAX_CHECKS + 1, dtype=torch.bool, device=device)
            self._seen = torch.zeros(MAX_CHECKS + 1, dtype=torch.bool, device="cpu", pin_memory=True)
            self._failed = self._flags[MAX_CHECKS]  # any check so far
        self._bytes = self._seen.numpy().data.cast("B")

    def __bool__(self) -> bool:
        return bool(self._checks)

    # In the capture.

    def add(self, value: Tensor, check: Check) -> None:
        if len(self._checks) == MAX_CHECKS:
            raise Obstacle(f"it makes more than {MAX_CHECKS} checks on the host", SKIP_CHECK)
        self._roll_back()  # what came before this check stands, unless an earlier one failed
        flag, value = self._flags[len(self._checks)], value.reshape(())
        flag.copy_(value if check.raises_on else value.logical_not())
        if self._checks:
            self._failed.logical_or_(flag)
        else:
            self._failed.copy_(flag)
        self._checks.append(check)

    def unless_failed(self, tensor: Tensor, harmless: int) -> Tensor:
        return tensor.masked_fill(self._failed, harmless)

    def back_up(self, target: Tensor) -> bool:
        """Call it before a write to state. Returns False if the copies would be too large."""
        if (window := Window.of(target)) not in self._backups:
            if target.nbytes + sum(backup.nbytes for _, backup in self._backups.values()) > MAX_BACKUP_NBYTES:
                return False
            with modes.raw():
                self._backups[window] = target.detach(), target.clone()
        return True

    def _roll_back(self) -> None:
        with modes.raw():
            while self._backups:  # the last first, since they may overlap
                _, (target, backup) = self._backups.popitem()
                torch.where(self._failed, backup, target, out=target)

    def publish(self) -> None:
        """The capture's last ops."""
        self._roll_back()
        self._seen.copy_(self._flags, non_blocking=True)

    # Around a replay.

    def begin(self) -> None:
        self._offsets = [generator.get_offset() for generator in self._generators]

    def wait(self) -> None:
        torch.cuda.current_stream(self._flags.device).synchronize()
        if self._bytes[MAX_CHECKS]:
            check = self._checks[bytes(self._bytes).find(1)]
            rewinds = check.is_repeatable or not check.follows_draws
            for generator, offset in zip(self._generators, self._offsets, strict=True) if rewinds else ():
                generator.set_offset(offset)
            raise FailedCheck(check)


def answering_failures(
    replay: Callable[[tuple[Any, ...], dict[str, Any]], Any], function: Callable[..., Any], name: str
) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """`replay`, but a call that fails a check is made again by `function`, or where it is too late for that, raises."""

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return replay(args, kwargs)
        except FailedCheck as failed:
            check = failed.check
        error = check.error(f"In a replay of `{name}`, {check.text}")
        if not check.is_repeatable:
            error.add_note("The call's writes to tensors before the check stand, and it assigned nothing in Python.")
            error.add_note("Run with GRAPHTRACK_DISABLE=1 for the check's own message.")
            raise error
        try:
            result = function(*args, **kwargs)
        except Exception as own:
            if not isinstance(error, type(own)) or isinstance(own, OSError):  # that has fields beside its `args`
                raise
            (note,), error.args = error.args, own.args
            vars(error).update(vars(own))
            error.add_note(note)
            raise error.with_traceback(own.__traceback__) from own.__cause__
        if not check.is_watched:
            Obstacle("", "").warn(f"`{name}` ran again eagerly, and passed: in its replay {check.text}\n{_PADDED}")
        return result

    return run
