"""The part of a plan that gives a replay's outputs their history."""

from collections.abc import Mapping

import torch
from torch import UntypedStorage

from graphtrack.liveness import dataflow
from graphtrack.observe.recorder import serial
from graphtrack.observe.source import Expr
from graphtrack.replay.autograd import backward
from graphtrack.replay.autograd.activation_spill import Activations
from graphtrack.replay.plan.replay_plan import AttachHistory
from graphtrack.replay.record.results import ROWS, NewTensor
from graphtrack.replay.record.trace import Trace, survivors
from graphtrack.replay.runtime import collectives
from graphtrack.replay.state.slots import Kind


def attach_history(
    trace: Trace, keepalive: Mapping[int, UntypedStorage], names: Mapping[int, str], addresses: Mapping[int, int],
    memory: object,
) -> AttachHistory | None:  # fmt: skip
    job, history, find, name = trace.job, trace.autograd, trace.find, trace.job.hints.subject.name
    if history is None:
        return AttachHistory(trace.spent, Expr(backward.mark_spent, (name, *trace.spent))) if trace.spent else None
    staged = {buffer.storage: buffer.lead.slot.path for buffer in trace.buffers}
    saved, inputs, storages = [], dict[int, str](), set()
    for one, window in ((one, one.window) for one in list(history.saved) if one.window is not None):
        if window.storage in addresses:
            one.point_at(addresses[window.storage])
            storages.add(window.storage)
        if one.tensor is not None:
            saved.append(one.tensor)
            inputs |= {serial(one.tensor.untyped_storage()): staged[window.storage]} if window.storage in staged else {}
    inside = (storages - dataflow.inputs(trace.recorder.recording)) | {
        *staged,
        *(s.id for s in survivors(trace.recorder)),
    }
    bucket = job.padding.size if job.padding and job.padded else None
    activations = Activations(
        name, job.owner, trace.pool, saved=saved, memory=memory, recycling=history.recycling,
        inputs=inputs | staged,  # a `ctx` may keep one as an attribute
        blocks=[(torch.device(s.device), addresses[s.id], s.nbytes) for s in trace.recorder.storages if s.id in inside],
        outside={keepalive[number]: names.get(number, "a tensor") for number in storages & keepalive.keys()},
        bucket=bucket, is_compiled=history.is_compiled,
    )  # fmt: skip
    joining = trace.cuda and collectives.joining_later(trace.cuda.graph, trace.pool, job.hints.backward_groups)
    backwards = [backward.Backward(part, activations, job.wrap_backward, joining or None) for part in history.parts]
    pointers = storages & keepalive.keys()
    tensors = [s for s in job.snapshot.of_kind(Kind.TENSOR) if serial(s.value.untyped_storage()) in pointers]
    copied = [
        m.slot for buffer in trace.buffers if buffer.storage in storages and not buffer.is_array for m in buffer.members
    ]
    triples = []
    for part in history.parts:
        leaves = dict.fromkeys(history.leaves[id(leaf)] for leaf in part.leaves)
        # Stepping one head's optimizer must not spoil the backward of another.
        needed = [s for s in tensors if not s.value.is_inference() and (s in leaves or not s.value.requires_grad)]
        # The graph has its own copy of these, but eager's backward would raise once they had been written.
        needed += [s for s in copied if not s.value.is_inference() and (s in leaves or not history.parts[1:])]
        checked = [find[slot] for slot in needed]
        checked += [out for out in part.outputs if isinstance(out, NewTensor) and out.window.storage in storages]
        groups = tuple(part.outputs), tuple(find[slot] for slot in leaves), tuple(checked)
        triples.append(Expr("tuple", tuple(Expr("tuple", group) for group in groups)))
    outputs = tuple(output for part in history.parts for output in part.outputs)
    return AttachHistory(
        outputs, Expr(backward.attacher(activations, backwards), (None if bucket is None else ROWS, *triples))
    )
