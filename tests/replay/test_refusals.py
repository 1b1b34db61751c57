"""What cannot be graphed runs eagerly, with one warning that gives the line, the cause and the remedy."""

import copy
import ctypes
import gc
import io
import itertools
import random
import time
import types

import numpy as np
import pytest
import torch

import graphtrack

CALLS = range(8)


def assign_masked(x):
    y = x.clone()
    y[x > 3] += 1
    return y


def swap_bytes(x):
    y = x.cpu().int()  # torch swaps on the host, wherever the bytes are
    y.untyped_storage().byteswap(torch.int32)
    return y


OBSTACLES = {
    "item": (lambda x: x * x.sum().item(), "on the host"),
    "branch": (lambda x: x + 1 if x.sum() > 40 else x - 1, "on the host"),
    "tolist": (lambda x: x + x.tolist()[0], "on the host"),
    "numpy": (lambda x: x + float(x.cpu().numpy()[0]), "on the host"),
    "format": (lambda x: x + len(repr(x)), "on the host"),
    "equal": (lambda x: x + torch.equal(x, x.flip(0)), "on the host"),
    "mask": (lambda x: x[x > 5].sum(), "depends on the data"),
    "masked update": (assign_masked, "depends on the data"),
    "nonzero": (lambda x: x.nonzero().sum(), "depends on the data"),
    "unique": (lambda x: x.unique().sum(), "depends on the data"),
    "random": (lambda x: x + random.random(), "Python's `random`"),
    "np.random": (lambda x: x + np.random.rand(), "np.random"),
    "time": (lambda x: x + (time.time() < 0), "time.time"),
    "print": (lambda x: print(end="") or x + 1, "print"),
    "seed": (lambda x: torch.manual_seed(1) and torch.rand_like(x), "seeds"),
    "layout": (lambda x: x.unsqueeze_(0) + 1, "changes the layout of `x`"),
    "lazy clone": (lambda x: torch._lazy_clone(x * 2), "`_lazy_clone`"),
    "deepcopy": (lambda x: copy.deepcopy(x * 2), "`copy.deepcopy`"),
    "apply_": (lambda x: x.cpu().clone().apply_(abs), "on the host"),
    "map_": (lambda x: x.cpu().clone().map_(torch.ones(8), max), "on the host"),
    "DLPack": (lambda x: x + float(np.from_dlpack(x.cpu() * 2)[0]), "DLPack|on the host"),
    "torch.save": (lambda x: torch.save(x * 2, io.BytesIO()) or x, "`torch.save`"),
    "byteswap": (swap_bytes, "`_byteswap`|on the host"),
    "closure": (lambda x: (x + 1, lambda: x)[: 2 if x.dim() else 1], "cannot be built again"),
    "sparse": (lambda x: x.cpu().to_sparse().to_dense(), "dense|on the host"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_an_obstacle_gives_eagers_results_and_one_warning(bench, name):
    function, cause = OBSTACLES[name]

    def program(wrap):
        random.seed(0), np.random.seed(0)
        total = bench.vector()

        def step(x):
            total.add_(x)  # comes before the obstacle, and must happen once
            return function(x)

        step = wrap(step)
        results = [step(bench.vector(i)) for i in CALLS]
        return [result[0] if isinstance(result, tuple) else result for result in results], total

    wrapper, message = bench.same_eagerly(program, cause)
    assert wrapper.stats.replays == 0
    assert "test_refusals.py:" in message
    assert message.splitlines()[-1] in wrapper.explain()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_view_of_a_dense_tensor_is_not_dense(bench):
    def function(x):
        return torch.nested.as_nested_tensor((x + 1).view(2, 2, -1)).transpose(1, 2).unbind()[1] * 2

    bench.same_eagerly(lambda wrap: [*map(wrap(function), map(bench.vector, CALLS))], "not dense")


def test_the_warning_quotes_the_line(bench):
    def function(x):
        y = x + 1
        return y * y.max().item()

    _, message = bench.same_eagerly(lambda wrap: [*map(wrap(function), [bench.vector()] * 4)], "host")
    assert f"test_refusals.py:{function.__code__.co_firstlineno + 2}   return y * y.max().item()" in message


def test_an_obstacle_is_not_lost_to_a_bare_except(bench):
    def function(x):
        try:
            return x * x.sum().item()
        except:  # noqa: E722
            return x

    bench.same_eagerly(lambda wrap: [*map(wrap(function), [bench.vector(i) for i in CALLS])], "host")


def test_only_the_state_that_meets_an_obstacle_runs_eagerly(bench):
    def program(wrap):
        held = types.SimpleNamespace()
        function, seen = wrap(lambda x: x * (x.sum().item() if held.debug else 2)), []
        for i in range(16):
            held.debug = i % 2 == 0
            seen.append(function(bench.vector(i)))
        return seen

    wrapper, _ = bench.same_eagerly(program, "host")
    assert wrapper.stats.replays >= 6


def test_a_python_counter_runs_eagerly(bench):
    def program(wrap):
        held = types.SimpleNamespace(position=0)

        def step(x):
            held.position += 1
            return x * held.position

        return [*map(wrap(step), [bench.vector()] * 20)], held.position

    wrapper, _ = bench.same_eagerly(program, "counts in Python.*`held.position`")
    assert wrapper.stats.captures <= 1


@pytest.mark.parametrize("source", ["iterator", "generator"])
def test_a_source_of_values_is_drawn_from_once_a_call(bench, source):
    def program(wrap):
        values = itertools.count() if source == "iterator" else np.random.default_rng(0)
        function = wrap(lambda x: x + (next(values) if source == "iterator" else values.random()))
        return [function(bench.vector()) for _ in CALLS]

    bench.same_eagerly(program, "uses up `values`")


@pytest.mark.parametrize("period", [1, 2, 3])
def test_a_scheduled_float_lr_costs_few_captures_and_is_graphed_once_it_settles(bench, period):
    def program(wrap):
        net = bench.net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

        def train(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        train = wrap(train)
        for step in range(200):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + min(step, 100) // period)
            train(bench.rows())
            if step == 100 and hasattr(train, "stats"):
                assert train.stats.captures <= (8 if train.stats.split_calls else 5)  # its parts are captured too
        return list(net.parameters())

    wrapper, _ = bench.same_eagerly(program, r"optimizer\.param_groups\[0\]\['lr'\]")
    assert wrapper.stats.replays >= 60


def test_an_optimizer_that_is_not_capturable(bench):
    def program(wrap):
        net = bench.net()
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1)

        def train(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        train = wrap(train)
        return [train(bench.rows(i)) for i in CALLS], list(net.parameters())

    bench.same_eagerly(program, "capturable=True" if bench.device.type == "cuda" else "fused=True")


@pytest.mark.parametrize("new", [lambda old, x: x, lambda old, x: (old + x).double()], ids=["an input", "a dtype"])
def test_assigning_data_that_is_not_a_new_tensor_like_the_old_is_undone_and_refused(bench, new):
    def program(wrap):
        weight, start = bench.vector(), bench.vector()

        def step(x):
            weight.data = new(weight.data, x)
            return weight * 2

        step, seen = wrap(step), []
        for i in range(12):
            weight.data = start
            seen += [step(bench.vector(i)), weight.clone()]
        return seen

    bench.same_eagerly(program, "assigns `weight.data`")


def test_a_tensor_kept_out_of_sight_keeps_its_value(bench):
    def program(wrap):
        hidden = torch.fx.Graph()  # no walk enters torch's machinery
        hidden.kept = []
        function = wrap(lambda x: hidden.kept.append((x, x * 2)) or x + 1)
        other = graphtrack.capture(lambda x: x * 7 + 1)
        return [(function(bench.vector(i)), other(bench.vector(-i))) for i in range(12)], hidden.kept

    bench.same_eagerly(program, "keeps a tensor")


def test_ever_new_shapes_get_one_warning(bench):
    def program(wrap):
        function = wrap(lambda x: x.sum())
        return [function(bench.vector(0, n)) for n in range(1, 50)]

    bench.same_eagerly(program, "buckets=")


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", [0, 1], ids=["warm-up", "capture"])
def test_after_an_exception_the_state_is_eagers_and_the_next_capture_works(bench, error, stage):
    held, failing = types.SimpleNamespace(total=bench.vector()), set()
    hidden = torch.fx.Graph()  # unguarded, so that it can strike in a capture
    hidden.failing = failing

    def step(x):
        held.total.add_(1)
        held.last = x * 2
        if hidden.failing:
            raise error
        return held.total + x

    wrapper, calls = graphtrack.capture(step), 0
    for i in range(6):
        failing.update([1] if i == stage else [])
        try:
            y = wrapper(bench.vector(i))
        except error:
            failing.clear()
            if error is KeyboardInterrupt and stage:  # it stops the capture, and the call has not begun
                assert torch.equal(held.last, bench.vector(i - 1) * 2)
                continue
        calls += 1
        assert torch.equal(held.total, bench.vector(calls))
        assert torch.equal(held.last, bench.vector(i) * 2)
    assert torch.equal(y, bench.vector(calls) + bench.vector(5))
    assert wrapper.stats.replays >= 3


def test_a_check_that_only_raises_is_graphed_and_still_raises(bench):
    def score(logits):
        if not (logits < 100).all():
            raise OverflowError("too large")
        return torch.distributions.Categorical(logits=logits, validate_args=True).entropy()

    wrapper = graphtrack.capture(score)
    for i in CALLS:
        torch.testing.assert_close(wrapper(bench.vector(i)), score(bench.vector(i)))
    for bad, error in ((bench.vector(500), OverflowError), (bench.vector() - torch.inf, ValueError)):
        with pytest.raises(error, match=r"test_refusals\.py") as caught:
            wrapper(bad)
            torch.cuda.synchronize() if bad.is_cuda else None
            wrapper(bench.vector())
        assert isinstance(caught.value, graphtrack.GraphtrackError)
        torch.testing.assert_close(wrapper(bench.vector()), score(bench.vector()))
    assert wrapper.stats.eager_calls == 1


def is_small(x):
    return bool((x < 100).all())


def passes_on(x):
    return is_small(x)


def checked_by_bool(x):
    if not bool((x < 100).all()):
        raise OverflowError
    return x + 1


def checked_by_helpers(x):
    if passes_on(x):
        return x + 1
    raise OverflowError


@pytest.mark.parametrize("function", [checked_by_bool, checked_by_helpers])
def test_a_check_is_followed_through_bool_and_the_helpers_that_return_it(bench, function):
    wrapper = bench.same(lambda wrap: [*map(wrap(function), [bench.vector(i) for i in CALLS])])
    with pytest.raises(OverflowError):
        wrapper(bench.vector(500))
        torch.cuda.synchronize() if bench.device.type == "cuda" else None
        wrapper(bench.vector())


def checked_by_any(x):
    if not any(map(is_small, (x * 20, x))):
        raise OverflowError
    return x + 1


def scaled_by_a_helper(x):
    return x * is_small(x * 10)


@pytest.mark.parametrize("function", [checked_by_any, scaled_by_a_helper])
def test_a_helpers_truth_value_that_is_used_in_another_way_is_a_host_read(bench, function):
    bench.same_eagerly(lambda wrap: [*map(wrap(function), [bench.vector(i) for i in CALLS])], "host")


def test_a_check_whose_error_is_caught_is_a_host_read(bench):
    def check(x):
        if x.min() > 2:
            raise ValueError

    def function(x):
        try:
            check(x)
        except ValueError:
            return x * 0
        return x + 1

    bench.same_eagerly(lambda wrap: [*map(wrap(function), [bench.vector(i) for i in CALLS])], "host")


@pytest.mark.parametrize("joined", [True, False])
def test_work_on_another_stream_must_belong_to_the_capture(cuda, joined):
    side = torch.cuda.Stream()

    def function(x):
        main = torch.cuda.current_stream()
        side.wait_stream(main) if joined else None
        with torch.cuda.stream(side):
            y = torch.ones(8, device="cuda").cumsum(0)
        main.wait_stream(side)
        return x + y

    def program(wrap):
        return [*map(wrap(function), [cuda.vector(i) for i in CALLS])]

    cuda.same(program) if joined else cuda.same_eagerly(program, "not part of the capture")


@pytest.mark.parametrize(
    "wait", [lambda x: torch.cuda.synchronize(), lambda x: torch.cuda.current_stream().synchronize(), lambda x: x.cpu()]
)
def test_a_wait_never_reaches_cuda_during_a_capture(cuda, wait):
    cuda.same_eagerly(lambda wrap: [*map(wrap(lambda x: (wait(x), x + 1)[1]), [cuda.vector()] * 4)], "device|host")
    cuda.same(lambda wrap: [*map(wrap(torch.rand_like), [cuda.vector()] * 4)])


def test_a_capture_that_cuda_refuses_leaves_everything_usable(cuda):
    other = graphtrack.capture(lambda x: x * 2)
    wait = ctypes.CDLL(None).cudaDeviceSynchronize  # out of every observer's sight

    def program(wrap):
        function = wrap(lambda x: (x + 1, wait() and None)[0])
        return [(function(cuda.vector(i)), other(cuda.vector(i)), torch.rand(2, device="cuda")) for i in CALLS]

    cuda.same_eagerly(program, "CUDA|capture")
    torch.cuda.empty_cache()


def test_what_the_collector_runs_is_not_taken_for_the_calls(bench):
    def callback(phase, info):
        time.perf_counter()

    gc.callbacks.append(callback)
    try:
        bench.same(lambda wrap: [*map(wrap(lambda x: (gc.collect(0), x + 1)[1]), [bench.vector()] * 4)])
    finally:
        gc.callbacks.remove(callback)


def test_work_sent_to_the_callers_stream_is_outside_the_capture(cuda):
    def program(wrap):
        with torch.cuda.stream(caller := torch.cuda.Stream()):

            def step(x):
                with torch.cuda.stream(caller):
                    return x + 1

            step = wrap(step)
            results = [step(cuda.vector(i)) for i in CALLS]
        caller.synchronize()
        return results

    cuda.same_eagerly(program, "not part of the capture")
