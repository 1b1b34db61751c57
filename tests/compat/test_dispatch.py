import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from graphtrack.compat import dispatcher

aten = torch.ops.aten


class Logging(dispatcher.Mode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    @dispatcher.never_compiled
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.log.append((self, op))
        return op(*args, **kwargs or {})


def test_modes_can_be_put_in_and_taken_out_at_any_depth():
    log, x = [], torch.ones(1)
    low, high = Logging(log), Logging(log)
    with high:
        dispatcher.insert(low, 0)
        with dispatcher.suspended(low):
            assert dispatcher.modes() == [high]
        x.neg()
        with dispatcher.without_modes():
            x.neg()
        assert (dispatcher.remove(low), dispatcher.remove(low)) == (0, None)
    assert log == [(high, aten.neg.default), (low, aten.neg.default)]
    assert dispatcher.modes() == []


def test_fake_tensors_count_as_tracing_and_as_dispatching():
    with Logging([]):
        assert not dispatcher.is_tracing()
        with FakeTensorMode():
            assert dispatcher.is_tracing()
    assert list(map(dispatcher.dispatches, (FakeTensor, torch.Tensor, torch.nn.Parameter))) == [True, False, False]


def test_dynamo_compiles_under_a_mode_but_never_the_mode_itself():
    graphs, log = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    x = torch.ones(1)
    with Logging(log):
        torch.compile(function, backend=backend)(x)
    assert len(graphs) == 2
    assert [op for _, op in log] == [aten.sin.default, aten.cos.default]


def test_only_operators_without_a_kernel_of_their_own_are_composite():
    assert dispatcher.composite_devices(aten.linear.default) == {"cpu", "cuda"}
    assert "cpu" not in dispatcher.composite_devices(aten.silu_backward.default)
    assert not dispatcher.composite_devices(aten.mm.default)
    assert (dispatcher.has_kernel(aten.mm.default, "cpu"), dispatcher.has_kernel(aten.ones.default, "cpu")) == (
        True,
        False,
    )
    assert dispatcher.schema(aten.mm.default).name == "aten::mm"
    assert dispatcher.schema(torch.ops.higher_order.cond) is None


def test_a_mode_sees_the_insides_of_an_operator_and_not_the_operator():
    log, x = [], torch.ones(2, 2)
    with torch.inference_mode(), Logging(log):
        dispatcher.decompose(aten.square.default, (x,), {})
        dispatcher.call_kernel(aten.clone.default, "cpu", (x,), {})
    assert [op for _, op in log] == [aten.pow.Tensor_Scalar, aten.empty_strided.default, aten.copy_.default]
