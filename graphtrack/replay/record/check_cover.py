"""Keeps what a check protects from doing harm in a graph that goes on after the check has failed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphtrack.compat import schemas
from graphtrack.observe.observer import Call
from graphtrack.observe.operators import tensors_in
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.rules import RAISED, base_name
from graphtrack.replay.runtime.checks import SKIP_CHECK, Check, DeviceChecks

_INDEX_TYPES = (torch.int32, torch.int64)
# Their kernels assert something of the values that they are given, and 1 satisfies each.
_ASSERT = {"multinomial", "bernoulli", "bernoulli_", "poisson", "binary_cross_entropy", "_assert_async"}
_ON_DEVICE = "Return the condition, or use `torch.where`."


class CheckCover:
    """A capture's checks. One on the host stops the replay where it fails; one on the device is read after it."""

    def __init__(self, device: DeviceChecks | None, *, can_repeat: bool) -> None:
        self.device = device
        self.checks: list[tuple[Check, Obstacle]] = []  # each with an obstacle that says where it is
        self._on_device: list[tuple[Check, Obstacle]] = []
        self.has_effects = not can_repeat
        self._device_writes = self._device_draws = False

    def add(self, check: Check, value: Tensor, *, on_side_stream: bool) -> None:
        check.is_repeatable, check.follows_draws = not self.has_effects, self._device_draws
        self.checks.append(entry := (check, Obstacle("", "")))
        if value.is_cpu and bool(value) == check.raises_on:  # if the error is caught, that path would be recorded
            raise Obstacle(f"{RAISED} the error of a check", _ON_DEVICE, retry=True)
        if value.is_cpu and self._device_writes:  # the host's ops run ahead of the graph
            raise _refusal(entry, "of a CPU tensor comes after a write to state on the device")
        if value.is_cuda and self.device is not None:
            self._on_device.append(entry)
            if on_side_stream:
                raise _refusal(entry, "is made on a side stream")
            self.device.add(value, check)

    def note(self, call: Call, state: list[Tensor], *, on_host: bool) -> None:
        """Of any op that is about to be recorded. `state` is what it writes, of the tensors from outside the call."""
        is_unseen = on_host and call.kind == "aten" and not schemas.is_aten(call.function)
        self._device_writes |= not on_host and bool(state or call.is_collective)
        self._device_draws |= not on_host and schemas.is_random(call.function)
        if state or call.is_collective or is_unseen or (on_host and schemas.is_random(call.function)):
            self.has_effects = True
            for check, _ in self._on_device if on_host else ():  # the host's ops run ahead of the graph
                check.is_repeatable = False
        if not self._on_device:
            return
        users = next((entry for entry in self._on_device if entry[0].is_users), None)
        if state and (users or on_host):
            raise _refusal(users or self._on_device[-1], "decides whether it goes on to write its state")
        takes_indices = not on_host and any(tensor.dtype in _INDEX_TYPES for tensor in call.reads)
        is_opaque = not schemas.is_aten(call.function) or base_name(call) == "repeat_interleave"
        if call.is_collective or (takes_indices and is_opaque):
            raise _refusal(self._on_device[-1], f"decides whether it goes on to call `{call.name}`")

    def protected(self, call: Call, op: Any, state: list[Tensor], *, on_side_stream: bool) -> Callable[..., Any]:
        """What performs a call of `op` on the device, so that it is harmless once a check has failed."""
        if not self._on_device or (device := self.device) is None:
            return call.function
        function, asserts = call.function, base_name(call) in _ASSERT
        given = tensors_in((call.args[int(not asserts) :], call.kwargs))  # what is indexed is no index
        if asserts:
            risky = {id(tensor) for tensor in given if tensor.is_cuda}
        elif schemas.is_aten(op) and not schemas.is_pointwise(op) and base_name(call) not in ("copy_", "cat"):
            risky = {id(tensor) for tensor in given if tensor.is_cuda and tensor.dtype in _INDEX_TYPES}
        else:
            risky = set()
        risky -= set(map(id, call.writes))
        if on_side_stream and (risky or state):
            raise _refusal(self._on_device[-1], "protects work on a side stream")
        if not all(device.back_up(tensor) for tensor in state if tensor.is_cuda):
            raise _refusal(self._on_device[-1], "decides whether it goes on to write more state than is worth a copy")

        def safe(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [*map(safe, value)] if any(id(item) in risky for item in value) else value
            return device.unless_failed(value, int(asserts)) if id(value) in risky else value

        def run(*args: Any, **kwargs: Any) -> Any:
            return function(*map(safe, args), **{name: safe(value) for name, value in kwargs.items()})

        return run if risky else function

    def judge(self, *, stores: bool, takes_pointers: bool) -> None:
        """Once the whole call has been seen."""
        if takes_pointers and self._on_device:
            raise _refusal(self._on_device[0], "may protect a kernel that torch does not see")
        for entry in (entry for entry in self.checks if not entry[0].is_repeatable):
            if entry[0].is_watched:
                raise _refusal(entry, "comes after a write to state, in a `with` that may catch its error")
            if not entry[0].knows_error:
                raise _refusal(entry, "comes after a write to state, and a replay could not make its error")
            if entry[0].is_users and stores:
                raise _refusal(entry, "decides whether it goes on to store its results")


def _refusal(entry: tuple[Check, Obstacle], what: str) -> Obstacle:
    check, place = entry
    remedy = _ON_DEVICE if check.is_users else SKIP_CHECK
    return Obstacle(f"a check on the host {what}", remedy, site=place.site, stack=place.stack)
