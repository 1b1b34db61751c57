"""From a plan to the one function that a replay runs: guard, stage, take the steps, copy out, store."""

import contextlib
import weakref
from collections import defaultdict
from typing import Any, assert_never

import numpy as np
import torch
from torch import Tensor

from graphtrack.compat import autograd, dynamo, graphs, modes
from graphtrack.memory.copies import copier
from graphtrack.observe.source import Expr, Source, commas
from graphtrack.replay.guards.conditions import MISS, Run, write_guards
from graphtrack.replay.plan.host_engine import write_host_ops
from graphtrack.replay.plan.replay_plan import CopyOut, HostOps, LaunchGraph, QueueUploads, ReplayPlan, Step
from graphtrack.replay.record.results import ROWS
from graphtrack.replay.runtime.checks import FailedCheck, answering_failures
from graphtrack.replay.runtime.locking import wait_for
from graphtrack.replay.runtime.staging import PaddedStaging
from graphtrack.replay.state.lookups import ARGS, KWARGS, address_of
from graphtrack.triton_kernels import Copy

_Copies = defaultdict[torch.device, list[tuple[Copy, str]]]  # each with the source of the address that it is given


def generate(plan: ReplayPlan) -> Run:
    source, pool = Source("replay", MISS, args=ARGS, kwargs=KWARGS), plan.pool
    constant, write = source.constant, source.body.append
    launches = [step for step in plan.steps if isinstance(step, LaunchGraph)]
    checks = [constant(step.checks) for step in launches if step.checks]
    write_guards(source, plan.guards)
    source.body += [f"{each}.begin()" for each in checks]
    on_device = source.block(f"with {constant(torch.cuda.device)}({pool.device.index}):")
    with on_device if plan.switches_device else contextlib.nullcontext():
        write(f"stream = {constant(graphs.hot('raw_stream'))}({pool.device.index})" if pool.cuda else "stream = 0")
        targets = [_write_allocation(source, each) for each in plan.copies_out]
        for step in (step for step in launches if step.uploaded):
            source.value(Expr(_await_pinned, step.uploaded))
        with source.block("try:"):  # as `locking.holding` does
            write(f"{constant(pool.lock.acquire)}(False) or {constant(wait_for)}({constant(pool.lock)})")
            _write_locked(source, plan, targets)
        source.body += ["finally:", f" try: {constant(pool.lock.release)}()", " except RuntimeError: pass"]
    source.body += [f"{each}.wait()" for each in checks]
    result = source.value(plan.result)
    source.values(store.assign for store in plan.stores)
    write(f"return {result}")
    run, subject = source.build(holds=plan.memory), plan.checked
    return run if subject is None else answering_failures(run, subject.function, subject.name)


def _write_locked(source: Source, plan: ReplayPlan, targets: list[str]) -> None:
    """What has to happen while the pool is this call's."""
    pool = plan.pool
    if pool.cuda is not None:
        streams = source.constant(pool.cuda.streams)
        source.body.append(f"if stream != {streams}.last_raw: {streams}.follow()")
    if pool.owners:
        source.value(Expr(pool.vacate, (plan.owner,)))
    sides = [side for step in plan.steps if isinstance(step, LaunchGraph) for side in step.side_streams]
    if sides:
        source.body.append(f"current = {source.constant(torch.cuda.current_stream)}()")
        source.body += [f"current.wait_stream({source.value(side)})" for side in sides]
    _write_staging(source, plan)
    is_checked = plan.checked is not None and any(given.copy_back for given in plan.inputs)
    with source.block("try:") if is_checked else contextlib.nullcontext():
        for step in plan.steps:
            _write_step(source, step)
    if is_checked:  # a check on the host stops the steps, and what they wrote until then stands
        with source.block(f"except {source.constant(FailedCheck)}:"):
            _write_copies(source, _copies_back(source, plan))
            source.body.append("raise")
    copies = _copies_back(source, plan)
    for each, target in zip(plan.copies_out, targets, strict=True):
        if each.nbytes:
            copies[each.device].append(
                (Copy((each.nbytes,), 1, (1,), (1,), source=each.address), f"{target}.data_ptr()")
            )
    _write_copies(source, copies)
    source.body += [f"{source.value(side)}.wait_stream(current)" for side in sides]
    if pool.cuda is not None:
        source.body.append(f"if {streams}.is_external: {streams}.leave()")
    if plan.bumped:
        source.value(Expr(autograd.bump_versions, (Expr("tuple", plan.bumped),)))
    if plan.history is not None:
        attached = source.value(plan.history.call)
        source.body.append(f"{source.values(plan.history.outputs)} = {attached}")


def _copies_back(source: Source, plan: ReplayPlan) -> _Copies:
    copies: _Copies = defaultdict(list)
    for given in plan.inputs:
        if given.copy_back is not None:
            copies[given.device].append((given.copy_back, source.value(address_of(given.value))))
    return copies


def _write_step(source: Source, step: Step) -> None:
    match step:
        case HostOps():
            source.body.append(f"{source.constant(write_host_ops(step))}()")
        case QueueUploads():
            source.body += [f"{source.constant(each.queue)}({source.value(given)})" for each, given in step.uploads]
        case LaunchGraph():
            if step.trailing is not None:
                source.body.append(f"{source.constant(step.trailing.align)}()")
            source.body.append(f"{source.constant(step.graph)}.replay()")
        case _:
            assert_never(step)


def _write_staging(source: Source, plan: ReplayPlan) -> None:
    copies: _Copies = defaultdict(list)
    for given in plan.inputs:
        if isinstance(given.copy_in, np.ndarray):
            source.value(Expr(np.copyto, (given.copy_in, given.value)))
        elif given.copy_in is not None:
            copies[given.device].append((given.copy_in, source.value(address_of(given.value))))
    if (padded := plan.padded) is None:
        return _write_copies(source, copies)
    position = {source.value(address_of(value)): at for at, value in enumerate(padded.values)}
    numbered = {device: [(copy, position.get(address)) for copy, address in own] for device, own in copies.items()}
    staging = PaddedStaging(padded.dim, padded.rows, padded.layouts, numbered, plan.pool.lock)
    source.require(f"selected := {source.constant(staging.select)}({source.values(padded.values)})")
    source.checks.append(f"{source.define(ROWS, 'rows')}, stage = selected")
    for at, own in enumerate(copies.values()):
        source.body.append(f"stage[{at}](stream, rows, {commas(address for _, address in own)})")


def _write_copies(source: Source, copies: _Copies) -> None:
    for device, own in copies.items():
        launch = source.constant(copier([copy for copy, _ in own], device))
        source.body.append(f"{launch}(stream, 0, {commas(address for _, address in own)})")


def _write_allocation(source: Source, out: CopyOut) -> str:
    """Make the new tensors, in the mode that the call did. Returns the name of a tensor that starts their storage."""
    if (is_inference := out.tensors[0].is_inference) == torch.is_inference_mode_enabled():
        return _write_tensors(source, out)
    with source.block(f"with {source.constant(modes.inference)}({is_inference}):"):
        return _write_tensors(source, out)


def _write_tensors(source: Source, out: CopyOut) -> str:
    allocate, first = dynamo.allocator(out.device), out.tensors[0].window
    if not out.tensors[1:] and first.end == out.nbytes and not (first.offset or first.conj or first.neg):
        return source.define(out.tensors[0], source.value(Expr(allocate, (first.sizes, first.strides, first.dtype))))
    dtype = first.dtype if out.nbytes % first.dtype.itemsize == 0 else torch.uint8
    base = Expr(allocate, ((out.nbytes // dtype.itemsize,), (1,), dtype))
    for tensor, window in ((tensor, tensor.window) for tensor in out.tensors):
        if window.dtype != dtype or window.conj or window.neg:
            made = Expr(window.over, (Expr("method", (base, "untyped_storage")),))
        else:  # detached, or autograd would take it for a view, and forbid writing to it once it has a history
            view = Expr("method", (base, "as_strided", window.sizes, window.strides, window.offset))
            made = Expr("method", (view, "detach"))
        source.define(tensor, source.value(made))
    if out.copies is not None:
        source.value(Expr(_note_copy, (out.copies, base)))
    return source.value(base)


def _note_copy(copies: weakref.WeakSet[torch.UntypedStorage], base: Tensor) -> None:
    if len(copies) < 1024:
        copies.add(base.untyped_storage())


def _await_pinned(*inputs: Any) -> None:
    """The host is about to read them, and a copy from the device to a pinned one may still be queued."""
    for owner in inputs:
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, Tensor) and Tensor.is_pinned(owner):
            return torch.cuda.current_stream().synchronize()
