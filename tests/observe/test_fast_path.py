"""The short way through the observer, against the long one."""

import contextlib
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from graphtrack.liveness import dataflow
from graphtrack.observe import oplog
from graphtrack.observe.fast_path import FastObserver
from graphtrack.observe.observer import Observer
from graphtrack.observe.recorder import Recorder, serial


class Short(FastObserver):
    def __init__(self, device, stream=None):
        super().__init__(Recorder())
        self.allow_fast_path(torch.empty(0, device=device).device, stream)
        self.long_way = []

    def _record(self, call, *rest):  # not `run`, whose line would be taken for the user's
        self.long_way.append(call.name)
        super()._record(call, *rest)


def told(observer):
    """A recording, without what differs from run to run: its ids, its addresses, and the gaps between its steps."""
    recording = observer.recorder.recording
    steps = [op.step for op in recording.ops]
    place = {record.id: at for at, record in enumerate(recording.storages)}
    views = {v.id: (place[v.storage], v.dtype, v.sizes, v.strides, v.offset, v.made_at) for v in recording.views}
    ops = [
        (o.name, o.site, [[views[v] for v in part] for part in (o.reads, o.writes, o.aliases)]) for o in recording.ops
    ]
    storages = [
        (
            s.device,
            s.nbytes,
            s.origin,
            s.born_at,
            s.died_at,
            [t and sum(o < t for o in steps) for t in (s.born, s.died)],
        )
        for s in recording.storages
    ]
    return ops, storages, {place[number] for number in dataflow.read(observer.recorder.recording)}


def training(device):
    net = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(6, 2)).to(device)
    x = torch.randn(2, 4, 8, device=device)
    return lambda: torch.autograd.grad(net(x).square().mean(), [*net.parameters()])


def attention(device):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0).to(device), torch.randn(3, 2, 8, device=device)
    return torch.inference_mode()(lambda: layer(x))


def layouts(device):
    x, index = torch.randn(4, 6, device=device), torch.tensor([2, 0], device=device)

    def run():
        left, right = x.chunk(2, dim=1)
        parts = [
            left * left,
            right[:0],
            x[index, :3],
            x.t()[1::2, 1:],
            x[0, 0].expand(2, 3),
            x.view(torch.int32)[:, :3],
        ]
        return torch.cat(parts).sort(dim=0), torch.zeros_like(x), 2 - x, x[0, 0].view(()), torch.empty(3)[:0]

    return run


def updates(device):
    state, index = torch.ones(4, 2, device=device), torch.tensor([2, 0], device=device)

    def run():
        x = state.fill_(2).clone()
        x.mul_(x).add_(1)[1].copy_(state[0])
        x.index_copy_(0, index, state[:2]).index_put_((index,), state[2:], accumulate=True)
        return x.addmm_(state, state[:2]), state.t().zero_()

    return run


def resized(device):
    x = torch.ones(4, device=device)

    def run():
        y = x + 1
        y.untyped_storage().resize_(64)  # no op says so
        return y[:2]

    return run


def two_devices(device):
    x, scale = torch.randn(3, device=device), torch.tensor(2.0)
    return lambda: ((-x * scale).cpu() + torch.arange(3), torch.tensor([1.0, 2], device=device), x.to("meta").shape)


def not_dense(device):
    dense = torch.eye(2, device=device)

    def run():
        nested = torch.nested.as_nested_tensor([dense[0], dense[1, :1]])
        return (dense.to_sparse() * 2).to_dense(), (nested * 2).unbind(), (dense.as_subclass(nn.Parameter) + 1)

    return run


def compare_ways(build, device):
    run, observers, stories = build(device), (Observer(Recorder()), Short(device)), []
    expected = run()
    for observer in observers:
        with torch.autograd.set_multithreading_enabled(False), observer:
            result = run()
        assert_close(result, expected, rtol=0, atol=0)
        del result
        stories.append(told(observer))
    assert stories[1] == stories[0]
    assert len(observers[1].long_way) < len(stories[1][0])


@pytest.mark.parametrize("build", [training, attention, layouts, updates, resized, two_devices])
def test_both_ways_give_eagers_result_and_one_recording(build, device):
    compare_ways(build, device)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_both_ways_pass_over_tensors_that_are_not_dense():
    compare_ways(not_dense, torch.device("cpu"))


def test_what_is_not_routine_takes_the_long_way(device):
    x = torch.ones(2, device=device)
    with Short(device) as observer:
        y = x + 1
        y.add_(1), torch.neg(x, out=y), y.unsqueeze_(0), torch.ones_like(y), y.to("meta"), y.t()
    expected = ["aten.neg.out", "aten.unsqueeze_.default", "aten.ones_like.default", "aten._to_copy.default"]
    assert observer.long_way == expected


def test_the_short_way_notes_what_is_written(device):
    x, y = torch.ones(2, device=device), torch.ones(2, device=device)
    with Short(device) as observer:
        x[1:].copy_(y[:1])
    assert (dataflow.written(recording := observer.recorder.recording), dataflow.read(recording)) == (
        {serial(x.untyped_storage())},
        {serial(y.untyped_storage())},
    )


def test_another_device_or_stream_takes_the_long_way(device):
    if device.type != "cuda":
        pytest.skip("needs a second device")
    x, host, side = torch.ones(2, device=device), torch.ones(()), torch.cuda.Stream()
    with Short(device, torch.cuda.current_stream().cuda_stream) as observer:
        x.sin(), x * host, host.cos(), torch.ops.aten.arange.default(2)
        with torch.cuda.stream(side):
            x.tanh()
    assert observer.long_way == ["aten.mul.Tensor", "aten.cos.default", "aten.arange.default", "aten.tanh.default"]


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(repr((op, args, kwargs)))
        return op(*args, **(kwargs or {}))


def test_a_mode_below_sees_the_calls_that_it_sees_in_eager(device):
    x, calls = torch.full((2, 2), 3.0, device=device), []
    for observer in (contextlib.nullcontext(), Short(device)):
        with Listing() as mode, observer:
            torch.add(x, 2, alpha=3), torch.sub(1, x), x * True, x / x[0, 0], x.div(2, rounding_mode="floor")
            x @ x, torch.addmm(x, x, x, beta=0.5), x[None].bmm(x[None]), torch.cat([x, x], 1), functional.silu(-x)
            x.tanh(), x.sigmoid(), x.exp(), x.rsqrt(), x.sin(), x.cos(), x[0, 0].permute(()).view(())
            x.view(-1), x.t(), x.transpose(0, -1), x.permute(1, 0), x.unsqueeze(-1).expand(-1, -1, 3)
        calls.append(mode.calls)
    assert calls[1] == calls[0]
    assert not observer.long_way


class SubtractsInstead(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.sub if function is torch.add else function)(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_function_mode_is_not_shown_a_binding_that_the_program_did_not_call(device):
    scripted = torch.jit.CompilationUnit("def add(x):\n  return x + x\n").add
    x, results = torch.ones(2, device=device), []
    for observer in (contextlib.nullcontext(), Short(device)):
        with SubtractsInstead(), observer:
            results.append(scripted(x))
    assert_close(*results)


def test_a_profile_hook_sees_a_custom_kernel_and_nothing_of_the_observer(device):
    def halve(x):
        return x / 2

    called, x = set(), torch.ones(2, device=device)
    with torch.library._scoped_library("routine_tests", "FRAGMENT") as library, Short(device):
        library.define("halve(Tensor x) -> Tensor")
        library.impl("halve", halve, "CompositeExplicitAutograd")
        sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_name))
        try:
            kept = [x + 1, x.add_(1)]
            before = set(called)
            kept.append(torch.ops.routine_tests.halve(x))
        finally:
            sys.setprofile(None)
    assert "halve" in called
    assert "__torch_dispatch__" in before
    assert not before & {"site_above", "perform"}


def test_a_recording_is_whole_after_an_interrupt_while_it_was_put_together(device, monkeypatch):
    run, observers = layouts(device), (Short(device), Short(device))
    for observer in observers:
        with observer:
            run()
    expected, next_view_id, calls = told(observers[0]), oplog.next_view_id, itertools.count()

    def interrupted():
        if next(calls) == 5:
            raise KeyboardInterrupt
        return next_view_id()

    monkeypatch.setattr(oplog, "next_view_id", interrupted)
    with pytest.raises(KeyboardInterrupt):
        told(observers[1])
    assert told(observers[1]) == expected
