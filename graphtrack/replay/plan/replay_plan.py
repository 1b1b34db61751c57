"""What a replay does, as frozen records. Code is generated from these, and `explain()` and dumps print them."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from graphtrack.memory import TensorMeta
from graphtrack.observe.source import Expr, Variable
from graphtrack.replay.guards.conditions import Guard
from graphtrack.replay.record.host_ops import HostOp
from graphtrack.replay.record.results import NewTensor, Output, Store
from graphtrack.replay.runtime.address_swap import CapturedAddress
from graphtrack.replay.runtime.checks import DeviceChecks
from graphtrack.replay.runtime.generators import Trailing
from graphtrack.replay.runtime.pool import Need, ReplayPool
from graphtrack.replay.runtime.transfers import Upload
from graphtrack.replay.state.snapshot import Subject
from graphtrack.triton_kernels import Copy


class Input(Struct, frozen=True):
    """A tensor or an array that is passed in or staged. It is used in place unless `meta.is_memory_planned`."""

    meta: TensorMeta
    value: Variable
    device: torch.device
    is_written: bool
    copy_in: Copy | np.ndarray[Any, Any] | None = None  # None if no op needs its bytes, or they come with another's
    copy_back: Copy | None = None


class PaddedInputs(Struct, frozen=True):
    dim: int
    rows: Collection[int]  # the counts that it serves. Later real calls may add to them.
    values: tuple[Variable, ...]
    layouts: tuple[Any, ...]


class HostOps(Struct, frozen=True):
    """A step: CPU ops at fixed addresses. `literals` are put back first, since the ops write over them."""

    ops: tuple[HostOp, ...]
    addresses: dict[int, int]  # by storage
    literals: dict[int, torch.UntypedStorage]


class QueueUploads(Struct, frozen=True):
    """A step: CPU tensors go to the device from where the caller has them, with no wait."""

    uploads: tuple[tuple[Upload, Variable], ...]


class LaunchGraph(Struct, frozen=True):
    """A step: a CUDA graph."""

    graph: torch.cuda.CUDAGraph
    op_count: int
    uploaded: tuple[Variable, ...]  # the CPU tensors and arrays that the host reads for it
    checks: DeviceChecks | None
    trailing: Trailing | None  # the generators of its recomputed random ops
    side_streams: tuple[Variable, ...]  # the program's own, on which it may have other work before and after


Step = HostOps | QueueUploads | LaunchGraph


class CopyOut(Struct, frozen=True):
    """A storage that is born in the call and escapes. Each replay copies it, whole, to a new one."""

    storage: int
    device: torch.device
    address: int
    nbytes: int
    tensors: tuple[NewTensor, ...]
    # If the tensors are small views of it: its copies that are alive. `liveness()` sees nothing else of a replay.
    copies: weakref.WeakSet[torch.UntypedStorage] | None


class AttachHistory(Struct, frozen=True):
    """`call` gives `outputs` again, each with a `grad_fn`."""

    outputs: tuple[Variable, ...]
    call: Expr


@dataclass(frozen=True, slots=True)
class ReplayPlan:
    """The fields are in the order in which a replay uses them."""

    guards: tuple[Guard, ...]  # what must be as it was
    inputs: tuple[Input, ...]
    padded: PaddedInputs | None
    steps: tuple[Step, ...]
    copies_out: tuple[CopyOut, ...]
    bumped: tuple[Variable, ...]  # tensors whose version the call raises
    history: AttachHistory | None
    outputs: tuple[Output, ...]
    result: Any  # a constant, or a `Variable`
    stores: tuple[Store, ...]  # what the call's Python assigned
    checked: Subject | None  # if the steps make checks: what to call for real when one fails

    keepalive: tuple[int, ...]  # the storages that are used where they are, by serial number
    watched: tuple[tuple[weakref.ref[Any], str], ...]  # the graph ends when one of these dies; with their names
    swap: tuple[Guard, Expr] | None  # moves a new cache to where the steps expect it; see `address_swap`
    addresses: frozenset[CapturedAddress]  # those of the caches
    memory: tuple[object, ...]  # what its own addresses lie in
    pool: ReplayPool
    need: Need
    owner: object  # stands for the wrapper
    groups: set[str]  # of its collectives; its backward adds its own
    switches_device: bool  # the caller's current device is not the pool's
