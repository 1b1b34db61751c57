"""`torch.compile(backend="graphtrack")`, and `capture` around `torch.compile`."""

import functools
import subprocess
import sys
import types

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphtrack

CALLS = range(6)
backend = functools.partial(torch.compile, backend="graphtrack")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_inference_with_graph_breaks_and_written_inputs(bench):
    def function(x, total):
        total.add_(x.sin())
        torch._dynamo.graph_break()
        return total * 2, x[2:]

    def program(wrap):
        wrapped, total = wrap(function), bench.vector()
        return [wrapped(bench.vector(i), total) for i in CALLS], total

    bench.same(program, wrap=backend, tolerance=1e-5)
    assert len(graphtrack.compiled()) == 2


def test_training_with_two_forwards_and_a_retained_graph(bench):
    def program(wrap):
        net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).to(bench.device)
        forward, seen = wrap(net), []
        for i in CALLS:
            loss = (forward(bench.rows(i)) * forward(bench.rows(i).sin())).sum()
            loss.backward(retain_graph=True), loss.backward()
            seen.append([p.grad.clone() for p in net.parameters()])
        return seen, net.state_dict()

    bench.same(program, wrap=backend, tolerance=1e-3)


def test_dynamic_shapes_get_a_graph_each(bench):
    def program(wrap):
        function = wrap(lambda x: x.sum(0) + x.shape[0])
        return [function(bench.rows(i, n)) for i, n in enumerate([4, 2, 3] * 4)]

    wrapper = bench.same(program, wrap=functools.partial(backend, dynamic=True), tolerance=1e-5)
    assert wrapper.stats.captures == 3


@pytest.mark.parametrize("first", [False, True], ids=["apart first", "overlapping first"])
def test_inputs_that_start_or_cease_to_overlap_give_eagers_result(bench, first):
    def program(wrap):
        function, seen = wrap(lambda x, y: x.mul_(2) + y), []
        for i in range(12):
            base = bench.vector(i, 12)
            seen.append((function(base[:8], base[4:] if (i < 6) == first else bench.vector(1)), base))
        return seen

    bench.same(program, wrap=backend)


def test_state_made_from_zeros_does_not_alias_the_input(bench):
    def program(wrap):
        function, inputs = wrap(lambda x: torch.zeros_like(x).add_(x)), [bench.vector(i) for i in CALLS]
        return [function(x).add_(1) for x in inputs], inputs

    bench.same(program, wrap=backend)


# A cached graph keeps the lines of whichever file it was first compiled from.
@torch._functorch.config.patch(enable_autograd_cache=False)
@torch._inductor.config.patch(fx_graph_cache=False)
def test_options_reach_the_wrapper_and_inductors_work_is_in_the_dump(bench, tmp_path):
    def function(x):
        return (x.sin() @ x.t()).cos()

    options = {"compiler": "inductor", "warmup": 2, "dump": tmp_path, "strict": True}
    program = lambda wrap: [*map(wrap(function), [bench.rows(i) for i in CALLS])]  # noqa: E731
    wrapper = bench.same(program, wrap=functools.partial(backend, options=options), tolerance=1e-4)
    assert wrapper.stats.eager_calls == 2
    (path,) = tmp_path.iterdir()
    recording = graphtrack.load(path).recording
    fused = [op for op in recording.ops if op.name.startswith(("triton.", "inductor."))]
    assert fused
    assert all(op.site.file == __file__ for op in fused)
    if bench.device.type == "cuda":
        assert {op.site.line for op in fused} == {function.__code__.co_firstlineno + 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"warm_up": 1}}, "warmup, .*, compiler, and Inductor's"),
        ({"options": {"compiler": "xla"}}, "'xla'"),
        ({"options": {"epilogue_fusion": "yes"}}, "epilogue_fusion"),
        ({"options": {"compiler": "aten", "epilogue_fusion": True}}, "no use for"),
        ({"mode": "fastest"}, "fastest.*max-autotune"),
    ],
)
def test_an_unknown_option_is_refused_with_the_valid_ones(settings, message):
    with pytest.raises(Exception, match=f"GraphtrackError: .*{message}"):
        backend(lambda x: x + 1, **settings)(torch.ones(2))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"mode": "max-autotune"}, "max_autotune"),
        ({"options": {"triton.cudagraphs": True, "debug_fusion": True}}, "debug_fusion"),
    ],
)
def test_inductors_modes_and_options_reach_it_without_its_own_graphs(bench, monkeypatch, settings, name):
    given = {}
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, _, config_patches: given.update(config_patches) or graph
    )
    program = lambda wrap: [*map(wrap(lambda x: x.sin() + 1), [bench.rows(i) for i in CALLS])]  # noqa: E731
    bench.same(program, wrap=functools.partial(backend, **settings))
    assert (given[name], given["triton.cudagraphs"]) == (True, False)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_changing_scalar_costs_no_capture_forward_or_backward(bench, kind):
    def program(wrap):
        net, seen = nn.Linear(8, 2).to(bench.device), []
        function = wrap(lambda x, heat, shift: net(x) / heat + (1 - shift) * x[:, :2] + shift * x[:, 2:4])
        for i in range(12):
            seen.append(function(bench.rows(i), kind(0.5 + i / 10), kind(i / 4 + 2)))
            seen[-1].square().sum().backward()
        return seen, net.weight.grad

    bench.same(program, wrap=backend, tolerance=1e-4, graphed=False)
    stats = graphtrack.compiled()[-1].stats
    assert (stats.captures, stats.eager_calls) == (1, 1)
    assert stats.replays >= 10


def test_an_unfused_checkpoint_has_the_gradient_of_the_dropout_that_ran(bench):
    def program(wrap):
        inner = lambda x: checkpoint(nn.functional.dropout, x.sin(), use_reentrant=False)  # noqa: E731
        function, x = wrap(lambda x: checkpoint(lambda y: inner(y).square(), x, use_reentrant=False)), bench.rows()
        return [torch.autograd.grad(function(x.requires_grad_()).sum(), x) for _ in CALLS]

    bench.same(program, wrap=functools.partial(backend, options={"compiler": "aten"}))


@pytest.mark.parametrize(
    "options", [{"buckets": [8]}, {"buckets": {"sizes": [8], "fill": {"x": 1}}, "compiler": "inductor"}]
)
def test_buckets_pad_the_batch_and_not_the_weights(bench, options):
    if "compiler" in options and bench.device.type == "cpu":
        pytest.skip("the same code, and seconds of C++")

    def program(wrap):
        net = nn.Linear(6, 2).to(bench.device).requires_grad_(False)
        function = wrap(lambda x, bias: (net(x) + bias).view(x.shape[0], 1, -1))
        return [function(bench.rows(i, n, 6), bench.vector(i, 2)) for i, n in enumerate([3, 5, 7, 4, 8, 2] * 3)]

    bench.same(program, wrap=functools.partial(backend, options=options), tolerance=1e-5, graphed=False)
    stats = graphtrack.compiled()[-1].stats
    assert stats.captures == 1
    assert stats.replays >= 10


@pytest.mark.parametrize(
    ("function", "settings", "match"),
    [
        (lambda x: x - x.mean(0), {}, "average"),
        (lambda x: x / x.shape[0], {}, "count padded rows"),
        (lambda x: x + 1, {"dynamic": False}, "dynamic=False"),
    ],
)
def test_the_backend_says_why_it_does_not_pad(bench, function, settings, match):
    settings = settings | {"options": {"buckets": [8]} | ({"compiler": "aten"} if settings else {})}
    program = lambda wrap: [*map(wrap(function), [bench.rows(0, n, 6) for n in [3, 5] * 4])]  # noqa: E731
    with pytest.warns(graphtrack.GraphtrackWarning, match=f"not padded.*{match}"):
        bench.same(program, wrap=functools.partial(backend, **{"dynamic": True} | settings))


def test_reset_frees_the_wrappers_every_time(bench):
    function = backend(lambda x: x + 1, options={"compiler": "aten"})
    for _ in range(2):
        function(bench.vector()), function(bench.vector())
        (wrapper,) = graphtrack.compiled()
        assert "Graphs:" in wrapper.explain()
        torch.compiler.reset()
        assert not graphtrack.compiled()
        assert "Graphs:" not in wrapper.explain()


def test_a_second_process_finds_the_backend_by_name_and_graphs_with_warm_caches(device):
    script = f"""
import sys, torch
net = torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).to("{device}"), backend="graphtrack")
for _ in range(4):
    net(torch.ones(2, 4, device="{device}")).sum().backward()
print([wrapper.stats.replays for wrapper in sys.modules["graphtrack"].compiled()])
"""
    for _ in range(2 if device.type == "cuda" else 1):
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3]\n"


def test_capture_around_torch_compile_keeps_it_compiled_and_guards_its_state(bench):
    class Sampler(nn.Linear):
        temperature = 1.0

        def forward(self, x):
            return (super().forward(x) / self.temperature).softmax(-1)

    def program(wrap):
        sampler, seen = Sampler(8, 8).to(bench.device).requires_grad_(False), []
        function = wrap(sampler)
        for change in (None, "temperature", "weight"):
            old = sampler.weight
            if change == "temperature":
                sampler.temperature = 4.0
            elif change == "weight":
                sampler.weight = nn.Parameter(old * 2, requires_grad=False)
            seen += [old, *(function(bench.rows(i)) for i in CALLS)]
        return seen

    wrappers = []

    def wrap(module):
        wrappers.append(graphtrack.capture(torch.compile(module)))
        return wrappers[0]

    torch.manual_seed(0)
    expected = program(lambda module: module)
    torch.manual_seed(0)
    torch.testing.assert_close(program(wrap), expected)
    assert wrappers[0].stats.replays >= 12
    names = {op.name for op in wrappers[0].liveness().recording.ops}
    assert any(name.startswith(("triton.", "inductor.")) for name in names)
    assert "aten._softmax.default" not in names


def test_a_callee_that_compiles_in_a_capture_that_fails_still_runs(bench):
    compiled = torch.compile(lambda x: x.sin() + 1, backend="eager")
    function = graphtrack.capture(lambda x: (y := compiled(x)) * y[0].item(), split=False)
    function(bench.vector())
    torch.compiler.reset()
    with pytest.warns(graphtrack.GraphtrackWarning, match="on the host"):
        results = [function(bench.vector(i)) for i in CALLS]
    torch.testing.assert_close(results, [(y := bench.vector(i).sin() + 1) * y[0] for i in CALLS])


PACKAGE = """
SHIFT = 1.0
def shifted(x): return x + SHIFT
def scaled(by):
    def apply(x): return x * by[0]
    return apply
class Layer(torch.nn.Module):
    power = 2
    def forward(self, x): return shifted(self.apply_scale(x)) ** self.power / self.config["divisor"] + self.bias
"""


def test_the_state_of_an_installed_package_is_guarded_behind_torch_compile(monkeypatch):
    package, by = types.ModuleType("layers"), [2.0]
    monkeypatch.setitem(sys.modules, "layers", package)
    exec(compile("import torch" + PACKAGE, "/site-packages/layers.py", "exec"), vars(package))
    layer = package.Layer()
    layer.apply_scale, layer.config, layer.bias = package.scaled(by), {"divisor": 2}, 0
    net = nn.Sequential(layer)
    function = graphtrack.capture(torch.compile(net, backend="eager", dynamic=False))
    for change in (
        lambda: None,
        lambda: setattr(package, "SHIFT", 3.0),
        lambda: by.insert(0, 5.0),
        lambda: setattr(package.Layer, "power", 3),
        lambda: layer.config.update(divisor=7),
        lambda: setattr(layer, "bias", 9),
    ):
        change()
        before = function.stats.replays
        assert all(function(x).equal(net(x)) for x in torch.arange(24.0).view(6, 4))
        assert function.stats.replays > before


def test_a_compiled_tensordict_module_is_graphed(bench):
    tensordict = pytest.importorskip("tensordict")

    def program(wrap):
        net = bench.net().requires_grad_(False)
        module = tensordict.nn.TensorDictModule(net, in_keys=["x"], out_keys=["y"])
        function, seen = wrap(torch.compile(module, backend="eager")), []
        for i in range(10):
            if i == 5:
                net[2].bias = nn.Parameter(net[2].bias + 1, requires_grad=False)
            seen.append(function(tensordict.TensorDict(x=bench.rows(i)))["y"])
        return seen

    assert bench.same(program).stats.replays >= 6


def test_torch_compile_around_a_wrapper_traces_through_it(bench):
    function = torch.compile(graphtrack.capture(lambda x: x * 2), backend="eager", fullgraph=True)
    assert [function(bench.vector(i))[0].item() for i in range(3)] == [0, 2, 4]


def test_a_compiled_step_may_run_the_backward_on_its_own_thread(bench):
    def program(wrap):
        net = bench.net()

        def step(x):
            (loss := net(x).square().sum()).backward()
            return loss.detach()

        step = wrap(step)
        with torch.autograd.set_multithreading_enabled(False):
            return [step(bench.rows(i)) for i in CALLS], [p.grad for p in net.parameters()]

    bench.same(program, wrap=functools.partial(backend, options={"compiler": "aten"}), tolerance=1e-5)
    assert len(graphtrack.compiled()) == 1  # none for the backward's Python, nor for the lone `detach`
