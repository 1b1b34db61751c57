"""Once a split has settled, what lies between two eager steps is one graph, across functions and loop iterations."""

import math
import traceback

import pytest
import torch
from torch import nn

import graphtrack

CALLS = range(12)
pytestmark = pytest.mark.filterwarnings("ignore:.* is split, but:graphtrack.GraphtrackWarning")


@graphtrack.eager
def attend(q, seen):
    seen.append(q.detach())
    return torch.stack(seen).mean(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.out, self.seen, self.gain = nn.Linear(8, 8), nn.Linear(8, 8), [], 0.5

    def mix(self, q):
        return attend(q, self.seen)

    def forward(self, x, *, gain=1.0):
        q = (self.q(x) * gain).tanh().sin()
        return (self.out(self.mix(q)) * self.gain).sin().cos()


class GrowingAttention(Attention):
    def mix(self, q):
        self.keys = torch.cat([self.keys, q[None]]) if hasattr(self, "keys") else q[None]
        return self.keys.mean(0)


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(8), attention()

    def forward(self, x, **options):
        h = self.norm(x).sin().cos() * 2
        h = self.attention(h, **options)
        return (x + h).tanh().cos() * 2


class Model(nn.Module):
    def __init__(self, depth, attention=Attention):
        super().__init__()
        self.layers = nn.ModuleList(Layer(attention) for _ in range(depth))

    def forward(self, x):
        x = x.sin() + 1
        for at, layer in enumerate(self.layers):
            x = layer(x, gain=1 + at)
        return x.cos() - 1


def model_on(bench, *args):
    return Model(*args).to(bench.device).requires_grad_(False)


def launches(monkeypatch, call):
    made, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: made.append(replay(graph)))
    call()
    return len(made)


@pytest.mark.parametrize("attention", [Attention, GrowingAttention])
def test_a_call_in_each_layer_equals_eager(bench, attention):
    def program(wrap):
        model = wrap(model_on(bench, 3, attention))
        return [model(bench.rows(i)) for i in range(16)]

    assert bench.same(program).stats.split_calls >= 8


@pytest.mark.parametrize("attention", [Attention, GrowingAttention])
@pytest.mark.parametrize("depth", [2, 5])
def test_an_obstacle_in_each_layer_costs_one_graph_a_layer(cuda, monkeypatch, depth, attention):
    model = graphtrack.capture(model_on(cuda, depth, attention))
    for i in range(16):
        model(cuda.rows(i))
    assert launches(monkeypatch, lambda: model(cuda.rows())) == depth + 1


def test_plain_layers_of_a_sequential_join_their_neighbours(cuda, monkeypatch):
    layers = [each for _ in range(2) for each in (nn.Linear(8, 8), nn.Tanh(), Attention())]
    model = graphtrack.capture(nn.Sequential(*layers, nn.Tanh()).to(cuda.device).requires_grad_(False))
    for i in CALLS:
        model(cuda.rows(i))
    assert launches(monkeypatch, lambda: model(cuda.rows())) == 3


def test_gradients_pass_through_the_joined_graphs(bench):
    def program(wrap):
        model = wrap(Model(2, GrowingAttention).to(bench.device))
        for i in CALLS:
            for layer in model.layers:
                vars(layer.attention).update(keys=torch.ones(i + 1, 4, 8, device=bench.device))
            model(bench.rows(i)).sum().backward()
        return [weight.grad for weight in model.parameters()]

    bench.same(program, tolerance=1e-4)


def other_forward(self, x, *, gain=1.0):
    return x * 3 * gain


CHANGES = {
    "an attribute": lambda model, patch: setattr(model.layers[1].attention, "gain", 3.0),
    "a layer": lambda model, patch: model.layers.__setitem__(1, model.layers[0]),
    "the depth": lambda model, patch: model.layers.append(model.layers[0]),
    "an instance's forward": lambda model, patch: setattr(model.layers[1].attention, "forward", lambda x, gain: -x),
    "a class's forward": lambda model, patch: patch.setattr(Attention, "forward", other_forward),
    "a class's call": lambda model, patch: patch.setattr(Attention, "__call__", other_forward, raising=False),
    "a function's code": lambda model, patch: patch.setattr(Attention.forward, "__code__", other_forward.__code__),
    "a hook": lambda model, patch: model.layers[1].attention.register_forward_hook(lambda module, args, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_decides_an_inlined_call_is_guarded(bench, change):
    def program(wrap):
        model = model_on(bench, 3)
        wrapper, results = wrap(model), []
        with pytest.MonkeyPatch.context() as patch:
            for i in range(15):
                if i == 11:
                    CHANGES[change](model, patch)
                results.append(wrapper(bench.rows(i)))
        return results

    bench.same(program)


@pytest.mark.parametrize("other", [lambda y: y[:1], torch.Tensor.double, lambda y: y.t().contiguous().t(), lambda y: 2])
def test_a_result_of_another_layout_ends_in_eagers_result(bench, other):
    def program(wrap):
        calls = []

        @graphtrack.eager
        def odd(y):
            calls.append(len(calls))
            return other(y) if len(calls) % 11 == 10 else y + 1

        def inner(x):
            y = (x * 2).sin().cos() + 1
            return ((x + odd(y)) * 3).sin().cos()

        @wrap
        def outer(x):
            y = inner((x * 2).sin().cos() + 1)
            return (inner(y * 2) * 3).sin().cos() + 1

        return [outer(bench.rows(i)) for i in range(18)], calls

    bench.same(program)


def test_a_list_that_grows_under_its_loop_is_followed(bench):
    def program(wrap):
        layers = model_on(bench, 3).layers

        @wrap
        def function(x):
            pending = [layers[0]]
            for layer in pending:
                x = layer(x)
                pending += layers[len(pending) : len(pending) + 1]
            return x.sin().cos() * 2 + 1

        return [function(bench.rows(i)) for i in CALLS]

    bench.same(program)


def test_a_traceback_has_the_frames_of_the_inlined_callers(bench):
    def frames(wrap):
        model = wrap(model_on(bench, 2))
        for i in CALLS:
            model(bench.rows(i))
        with pytest.raises(RuntimeError, match="equal size") as caught:
            model(bench.rows(n=3))
        return [(each.name, each.lineno) for each in traceback.extract_tb(caught.tb) if each.filename == __file__]

    assert frames(graphtrack.capture) == frames(lambda module: module)


def test_a_cache_that_is_fed_back_is_split_within_a_few_calls(bench):
    def program(wrap):
        @wrap
        def decode(x, past):
            keys = torch.cat([past[0], (x * 2).sin().cos()[None] + 1])
            y = keys.mean(0) / math.sqrt(len(keys))
            y = (y * 2).sin().cos() + 1
            return y, [keys]

        past, results = [bench.rows()[None]], []
        for i in range(16):
            y, past = decode(bench.rows(i), past)
            results.append(y)
        return results

    assert bench.same(program).stats.split_calls >= 3


def test_a_function_that_calls_a_modules_eval_is_split(bench):
    def program(wrap):
        net = bench.net().requires_grad_(False)

        @wrap
        def score(x):
            net.eval()
            y = net(x).sin().cos()
            return y.max().item()

        return [score(bench.rows(i)) for i in CALLS]

    assert bench.same(program).stats.split_calls >= 8


def test_captures_stop_for_parts_whose_backwards_wait_together(bench):
    def program(wrap):
        net = bench.net()

        @wrap
        def loss_of(x):
            h = (net[0](x) * 2).sin().cos()
            for _ in range(3):
                h = (net[0](h) * 2).sin().cos()
                h.sum().item()
            return h.sum()

        captures = []
        for i in range(16):
            loss_of(bench.rows(i)).backward()
            captures.append(getattr(getattr(loss_of, "stats", None), "captures", 0))
        return net[0].weight.grad, captures[-1] - captures[-9]

    bench.same(program, tolerance=1e-4)


def test_an_index_array_is_uploaded_again_after_a_host_op_has_changed_it(bench):
    def program(wrap):
        @wrap
        def function(x, rows):
            first = x[rows] + x[rows].sin()
            rows.add_(1)
            return first - x[rows]

        return [function(bench.rows(i), torch.tensor([i % 3, 0])) for i in range(5)]

    bench.same(program)


def test_an_inlined_function_may_end_with_no_return(bench):
    def program(wrap):
        results = []

        def inner(x):
            y = (x * 2).sin().cos() + 1
            results.append(y.sum().item())
            x.copy_((y * 2).sin().cos())

        @wrap
        def outer(x):
            y = (x * 2).sin().cos() + 1
            return inner(y), (y * 2).sin().cos() + 1

        return [outer(bench.rows(i)) for i in CALLS], results

    bench.same(program)


def over_layers(bench, function, **options):
    def program(wrap):
        layers, wrapped = model_on(bench, 3).layers, wrap(function)
        return [wrapped(layers, bench.rows(i)) for i in CALLS]

    return bench.same(program, **options)


def test_a_list_gets_what_an_inlined_callee_returns(bench):
    def function(layers, x):
        outputs = []
        for layer in layers:
            outputs.append(layer(x))
        return [*outputs]

    over_layers(bench, function)


def test_a_returned_method_belongs_to_its_own_calls_list(bench):
    def program(wrap):
        function = wrap(lambda x: (items := [x + 1], items.append))
        results = [function(bench.vector(i)) for i in range(4)]
        return [(append(7), items)[1] for items, append in results]

    bench.same(program)


def test_a_loop_over_layers_can_be_left_early(bench):
    def function(layers, x):
        for at, layer in enumerate(layers, 1):
            x = layer(x)
            if at == 2:
                x.sum().item()
                break
        return x.sin().cos() * 2 + 1

    over_layers(bench, function)


def test_an_exception_closes_the_generator_of_a_loop(bench):
    def program(wrap):
        layers, log = model_on(bench, 2).layers, []

        def each():
            try:
                yield from layers
            finally:
                log.append("closed")

        @wrap
        def function(x):
            for layer in each():
                x = layer(x)
            return x.sin().cos() * 2 + 1

        for i in CALLS:
            function(bench.rows(i))
        with pytest.raises(RuntimeError) as caught:
            function(bench.rows(n=3))
        return len(log), caught.tb is not None

    bench.same(program)


def test_a_hook_that_an_eager_statement_registers_gets_the_whole_gradient(bench):
    def program(wrap):
        weight, log = bench.vector().requires_grad_(), []

        @wrap
        def function(x):
            h = (x * weight).sin().cos() + 1
            z = (h * 3).sin().cos() + 1
            log.append(h.sum().item() + bool(h.register_hook(lambda grad: grad * 2)))
            return ((z + h).sin().cos() * 2).sum()

        for i in CALLS:
            function(bench.vector(i)).backward()
        return weight.grad

    bench.same(program, graphed=False, tolerance=1e-4)


def test_a_host_read_splits_a_function_whose_shapes_never_come_twice(cuda):
    def program(wrap):
        @wrap
        def function(prompt):
            x = prompt.mean(0)
            for _ in range(4):
                x = (x * 2).sin().cos() + 1
                x.sum().item()
            return x

        return [function(cuda.rows(i, n=2 + i)) for i in CALLS]

    assert cuda.same(program).stats.split_calls >= 4


def test_a_fused_transformer_layer_is_no_obstacle(cuda):
    def program(wrap):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(cuda.device).eval()
        wrapper = wrap(layer)
        with torch.no_grad():
            return [wrapper(cuda.rows(i, n=2 + i // 3)[None]) for i in range(9)]

    stats = cuda.same(program, tolerance=1e-5).stats
    assert (stats.captures, stats.eager_calls) == (3, 3)
