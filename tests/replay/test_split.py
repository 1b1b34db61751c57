"""What a split call graphs, what it says of that, and the options that govern it."""

import concurrent.futures
import gc
import inspect
import re
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import graphtrack

CALLS = range(16)


def work(x):
    """Enough ops for a graph."""
    return ((x * 0.5).sin() + 1).cos() - 0.25


def reading(x):
    y = work(x)
    peak = y.max().item()
    z = work(y)
    return z, peak


def called(bench, function, calls=CALLS):
    def program(wrap):
        wrapped = wrap(function)
        return [wrapped(bench.vector(i)) for i in calls]

    return program


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def has_settled(wrapper, call):
    """Whether further calls are all split, and capture nothing."""
    before = wrapper.stats
    for i in range(100, 108):
        call(i)
    return (wrapper.stats.split_calls, wrapper.stats.captures) == (before.split_calls + 8, before.captures)


def test_a_host_read_costs_neither_the_graphs_nor_a_warning(bench):
    wrapper = bench.same(called(bench, reading))
    assert has_settled(wrapper, lambda i: wrapper(bench.vector(i)))


def test_every_call_is_counted_once(bench):
    def function(x, index):
        return reading(x)[0][index]

    wrapper = graphtrack.capture(function)
    for i in range(20):
        if i in (1, 15):
            with pytest.raises(IndexError):
                wrapper(bench.vector(i), 8)
        else:
            wrapper(bench.vector(i), 0)
        stats = wrapper.stats
        assert stats.calls == stats.eager_calls + stats.replays == i + 1
    assert 0 < stats.captures < stats.split_calls == stats.replays


def test_a_function_that_fits_one_graph_is_not_split(bench):
    def function(x):
        for _ in range(2):
            x = work(x)
        return x

    wrapper = bench.same(called(bench, function))
    assert (wrapper.stats.split_calls, wrapper.stats.captures) == (0, 1)
    assert "Parts" not in wrapper.explain()


def test_a_call_that_avoids_the_obstacle_is_one_graph(bench):
    def function(x, *, reads):
        y = work(x)
        return work(y), y.max().item() if reads else 0.0

    def program(wrap):
        wrapped = wrap(function)
        return [wrapped(bench.vector(i), reads=reads) for i in CALLS for reads in (True, False)]

    stats = bench.same(program, graphed=False).stats
    assert stats.replays - stats.split_calls >= len(CALLS) - 2


# Modules.


class Layer(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.first, self.second, self.log = nn.Linear(8, 8), nn.Linear(8, 8), log

    def forward(self, x):
        x = work(self.first(x))
        self.log.append(x.sum().item())
        return work(self.second(x))


def test_each_layer_runs_on_its_own_weights(bench):
    def program(wrap):
        log, seen = [], []
        net = nn.Sequential(*(Layer(log) for _ in range(3))).to(bench.device).requires_grad_(False)
        wrapped = wrap(net)
        for i in range(22):
            if i == 15:
                net[1] = Layer(log).to(bench.device).requires_grad_(False)
            if i == 18:
                net.append(Layer(log).to(bench.device).requires_grad_(False))
            seen.append(wrapped(bench.rows(i)))
        return seen, log

    assert bench.same(program).stats.split_calls >= 12


def test_hooks_run_in_their_order_from_when_they_are_added_until_they_are_removed(bench):
    def program(wrap):
        log, seen = [], []
        net = nn.Sequential(Layer(log), Layer(log)).to(bench.device).requires_grad_(False)
        net[0].register_forward_pre_hook(lambda module, args: log.append(args[0].sum().item()))
        net[0].register_forward_hook(lambda module, args, result: work(result))
        wrapped = wrap(net)
        for i in range(24):
            if i == 15:
                handle = net[1].register_forward_hook(lambda module, args, result: result * result.max().item())
            if i == 20:
                handle.remove()
            seen.append(wrapped(bench.rows(i)))
        return seen, log

    assert bench.same(program).stats.split_calls >= 12


def test_a_captured_method_is_split_for_each_instance(bench):
    def program(wrap):
        class Scaler:
            def __init__(self, gain):
                self.gain = gain

            @wrap
            def scale(self, x):
                return work(reading(x)[0]) * self.gain

        scalers[:] = Scaler(2.0), Scaler(3.0)
        return [scaler.scale(bench.vector(i)) for i in CALLS for scaler in scalers]

    scalers = []
    bench.same(program, graphed=False)
    assert all(scaler.scale.stats.split_calls >= 8 for scaler in scalers)


# What has to pay.


@pytest.mark.parametrize(
    "value",
    [lambda i: 0.99**i, lambda i: i, lambda i: np.float32(0.99**i), lambda i: np.random.RandomState(i).permutation(8)],
    ids=["float", "int", "numpy scalar", "numpy indices"],
)
def test_a_value_that_keeps_changing_costs_no_capture_each(bench, value):
    def function(x, given):
        y = work(x)
        y = y[given] if isinstance(given, np.ndarray) else y * given
        return work(y)

    def program(wrap):
        wrapped = wrap(function)
        return [wrapped(bench.vector(i), value(i)) for i in range(24)]

    wrapper = bench.same(program)
    before = wrapper.stats
    for i in range(100, 108):
        torch.testing.assert_close(wrapper(bench.vector(i), value(i)), function(bench.vector(i), value(i)))
    assert (wrapper.stats.replays, wrapper.stats.captures) == (before.replays + 8, before.captures)


def test_parts_too_small_to_gain_stay_eager(bench):
    def function(x):
        for _ in range(3):
            x = x.sin() + 1
            x.sum().item()
        return x

    with pytest.warns(graphtrack.GraphtrackWarning, match="runs eagerly") as caught:
        wrapper = bench.same(called(bench, function), graphed=False)
    assert (len(caught), wrapper.stats.captures, wrapper.stats.eager_calls) == (1, 0, len(CALLS))


# Options.


def test_without_split_the_call_is_eager_with_a_warning(bench):
    wrapper, message = bench.same_eagerly(called(bench, reading), "`reading` runs eagerly|cannot be", split=False)
    assert wrapper.stats.replays == 0
    assert f"test_split.py:{line_of(reading, '.item()')}" in message


def test_strict_refuses_to_split_at_an_obstacle(bench):
    with pytest.raises(graphtrack.UncapturableError, match=f"test_split.py:{line_of(reading, '.item()')}"):
        called(bench, reading)(lambda function: graphtrack.capture(function, strict=True))


@graphtrack.eager
def peak_of(x, log):
    log.append(x.max().item())
    return x * len(log)


@pytest.mark.parametrize("strict", [False, True])
def test_a_marked_callee_runs_on_every_call_between_graphs(bench, strict):
    def program(wrap):
        log = []

        @wrap
        def function(x):
            y = work(x)
            y = peak_of(y, log)
            return work(y)

        return [function(bench.vector(i)) for i in CALLS], log

    assert bench.same(program, strict=strict).stats.split_calls >= 8


def test_a_marked_method_runs_on_every_call_though_a_graph_could_hold_it(bench):
    class Marked(nn.Module):
        @graphtrack.eager
        def forward(self, x):
            return x + next(numbers)

    def program(wrap):
        nonlocal numbers
        numbers, net = iter(CALLS), nn.Sequential(Marked())

        def function(x):
            y = work(x)
            y = net(y)
            return work(y)

        return called(bench, function)(wrap)

    numbers = None
    assert bench.same(program).stats.split_calls >= 8


def test_strict_refuses_an_obstacle_beside_a_mark(bench):
    def function(x):
        y = peak_of(work(x), [])
        return work(y) * y.min().item()

    with pytest.raises(graphtrack.UncapturableError, match=f"test_split.py:{line_of(function, '.item()')}"):
        called(bench, function)(lambda function: graphtrack.capture(function, strict=True))


def test_without_split_a_mark_makes_the_call_eager_with_a_warning(bench):
    def function(x):
        return work(peak_of(work(x), []))

    bench.same_eagerly(called(bench, function), "graphtrack.eager", split=False)


@pytest.mark.parametrize("given", [None, 3, nn.Linear, nn.Tanh(), staticmethod(len), classmethod(len), property(len)])
def test_eager_takes_only_a_function(given):
    with pytest.raises(graphtrack.GraphtrackError, match=f"`eager` takes a function.* {type(given).__name__}"):
        graphtrack.eager(given)


def test_outside_a_capture_a_marked_function_is_just_itself():
    def function(x, *, gain=2):
        """Its docstring."""
        return x * gain

    marked = graphtrack.eager(function)
    assert (marked(3), marked(3, gain=4)) == (6, 12)
    assert (marked.__name__, marked.__doc__) == ("function", "Its docstring.")
    assert inspect.signature(marked) == inspect.signature(function)


def test_a_mark_is_a_graph_break_for_the_compile_backend(bench):
    def program(wrap):
        log = []
        marked = graphtrack.eager(lambda x: peak_of.__wrapped__(x, log))
        wrapped = wrap(lambda x: work(marked(work(x))))
        return [wrapped(bench.vector(i)) for i in range(6)], log

    torch.compiler.reset()
    try:
        bench.same(program, wrap=lambda function: torch.compile(function, backend="graphtrack"), tolerance=1e-5)
    finally:
        torch.compiler.reset()


# Other callers.


def test_several_threads_share_a_split_function(bench):
    wrapper = graphtrack.capture(reading)

    def calls(first):
        return [wrapper(bench.vector(first + i)) for i in range(24)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(calls, (0, 100, 200)))
    torch.testing.assert_close(
        results, [[reading(bench.vector(first + i)) for i in range(24)] for first in (0, 100, 200)]
    )
    assert wrapper.stats.calls == 72
    assert wrapper.stats.split_calls > wrapper.stats.captures


def test_nothing_is_patched_for_other_callers(bench):
    layer, seen = Layer([]).to(bench.device).requires_grad_(False), []

    def observed():
        return Layer.forward, Layer.forward.__code__, nn.Module.__call__, work, work.__code__, set(vars(layer))

    class Observing(list):
        @graphtrack.eager
        def append(self, value):
            seen.append(observed())

    layer.log, before, wrapper = Observing(), observed(), graphtrack.capture(layer)
    for i in CALLS:
        wrapper(bench.rows(i))
    stats = wrapper.stats
    layer(bench.rows())
    assert seen == [before] * (len(CALLS) + 1)
    assert wrapper.stats == stats
    assert stats.split_calls >= 8


# What it says.


def test_explain_has_each_part_with_its_lines_and_the_share_of_ops_in_graphs(bench):
    text = bench.same(called(bench, reading, range(24))).explain()
    first, read, second = (line_of(reading, each) for each in ("work(x)", ".item()", "work(y)"))
    assert re.search(rf"test_split.py: reading, line {first}: 1 graph of 5 ops", text), text
    assert re.search(rf"test_split.py: reading, line {read}: eager, since .*item", text), text
    assert re.search(rf"test_split.py: reading, lines? {second}\S*: 1 graph of 5 ops", text), text
    assert "10 of 12 ops in graphs (83%)" in text


def test_a_mostly_eager_split_gets_one_warning_with_the_costliest_line(bench):
    def function(x):
        y = work(x)
        y.sum().item()
        return y.sin().cos().exp().sin().cos().exp().sin().cos() * y.max().item()

    with pytest.warns(graphtrack.GraphtrackWarning, match="is split, but 13 of its 18 ops run eagerly") as caught:
        bench.same(called(bench, function, range(40)))
    (warning,), line = caught, line_of(function, "return")
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert re.search(rf"Of those, 11 are at \S*test_split.py:{line}", str(warning.message))


def test_a_dump_has_the_ops_of_each_part_at_the_users_lines(bench, tmp_path):
    def function(x):
        y = x.sin().cos().exp().neg()
        y.sum().item()
        return y.tanh().abs().sqrt().log1p()

    bench.same(called(bench, function), dump=tmp_path)
    recording = graphtrack.load(max(tmp_path.iterdir(), key=lambda path: int(path.stem.rpartition("-")[2]))).recording
    names = {capture.id: capture.name for capture in recording.captures if not capture.warmup}
    for name, text in (("aten.sin.default", "x.sin()"), ("aten.log1p.default", "return")):
        op, line = next(op for op in recording.ops if op.name == name and op.capture in names), line_of(function, text)
        assert (op.site.file, op.site.line) == (__file__, line)
        assert re.search(rf"function, lines? .*{line}", names[op.capture]), names


# Memory.


@pytest.fixture
def uncollected():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("how", ["reset", "drop"])
def test_the_graphs_of_parts_are_freed_without_the_cycle_collector(cuda, uncollected, how):
    net, x = nn.Sequential(Layer([]), Layer([])).to(cuda.device).requires_grad_(False), cuda.rows(n=256)

    def held():
        graphs = sum(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())
        return graphs, torch.cuda.memory_allocated()

    def settled():
        wrapper = graphtrack.capture(net)
        for _ in CALLS:
            wrapper(x)
        return wrapper

    settled().reset()  # a library's workspace for the capture's stream is there for good
    gc.collect()
    before, wrapper = held(), settled()
    assert wrapper.stats.split_calls and held() > before
    if how == "reset":
        wrapper.reset()
    else:
        del wrapper
    assert held() == before


def test_a_split_function_keeps_no_argument_or_result_alive(bench, uncollected):
    wrapper = graphtrack.capture(reading)
    for i in CALLS:
        result, _ = wrapper(x := bench.vector(i))
        references = [weakref.ref(x), weakref.ref(result)]
        del x, result
        assert [reference() for reference in references] == [None, None]
    assert wrapper.stats.split_calls


def test_after_a_reset_it_is_split_again(bench):
    def program(wrap):
        wrapped = wrap(reading)
        before = [wrapped(bench.vector(i)) for i in CALLS]
        getattr(wrapped, "reset", list)()
        return before, [wrapped(bench.vector(i)) for i in CALLS]

    wrapper = bench.same(program)
    assert has_settled(wrapper, lambda i: wrapper(bench.vector(i)))
