"""Watching and capturing are paid for by replays."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import random
import warnings

import pytest
import torch

import graphtrack
from graphtrack.replay import dispatch


def work(x):
    return x.sin().cos().exp().tanh() + 1


def read_between(x):
    y = work(x)
    scale = y.sum().item() > 0
    return work(y) * scale


@pytest.fixture
def watched(monkeypatch):
    """One entry for each warm-up and each capture, those of parts and backwards too."""
    entries = []

    def noted(real, *args, **kwargs):
        entries.append(real)
        return real(*args, **kwargs)

    for name in ("warm_up", "capture_graph"):
        monkeypatch.setattr(dispatch, name, functools.partial(noted, getattr(dispatch, name)))
    return entries


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(graphtrack.GraphtrackWarning, match=match) as caught:
        yield
    assert [each.category for each in caught].count(graphtrack.GraphtrackWarning) == 1


def run(step, lengths, function=work, device="cpu"):
    """Returns how many of the calls were replays."""
    before = step.stats.replays
    for length in lengths:
        x = torch.linspace(0, 1, length, device=device)
        assert torch.equal(step(x), function(x))
    return step.stats.replays - before


def test_lengths_that_never_repeat_are_not_watched_until_one_does(device, watched):
    step = graphtrack.capture(work)
    with one_warning(r"dimension 0 of `x` goes from 2 to \d+(.|\n)*buckets=\[4, 8, 16, 32\]"):
        run(step, range(2, 500), device=device)
    assert len(watched) == 4
    assert "498 calls ran eagerly: its shapes or modes seldom come back" in step.explain()
    assert run(step, [7] * 40, device=device) >= 18


@pytest.mark.parametrize("varying", ["a length", "a number"])
def test_most_small_calls_are_not_even_looked_at_once_nothing_has_repeated_for_long(monkeypatch, varying):
    step, looks = graphtrack.capture(lambda x, shift: work(x.roll(shift)), split=False), []
    real = dispatch.signature.signature
    monkeypatch.setattr(dispatch.signature, "signature", lambda *args: looks.append(None) or real(*args))
    with one_warning("runs eagerly"):
        for n in range(2, 402):
            x, shift = (torch.arange(float(n)), 1) if varying == "a length" else (torch.arange(8.0), n)
            assert torch.equal(step(x, shift), work(x.roll(shift)))
    assert len(looks) < 130
    assert step.stats.eager_calls == 400
    for _ in range(30):
        assert torch.equal(step(x, shift), work(x.roll(shift)))
    assert step.stats.replays >= 5


def test_several_lengths_that_begin_to_take_turns_are_all_graphed():
    step = graphtrack.capture(work)
    with one_warning("seldom come back"):
        run(step, range(10, 100))
    run(step, [2, 3, 4, 5, 6] * 20)
    assert run(step, [2, 3, 4, 5, 6]) == 5


def test_training_on_random_lengths_is_hardly_watched(bench, watched):
    def program(wrap):
        model, lengths = wrap(net := bench.net()), random.Random(0)
        for _ in range(200):
            model(bench.rows(n=lengths.randint(16, 200))).mean().backward()
        return [parameter.grad for parameter in net.parameters()]

    with one_warning("buckets="):
        bench.same(program, graphed=False)
    assert len(watched) <= 4


@pytest.mark.parametrize("order", ["each size a few times", "in turn"])
def test_a_dozen_sizes_are_graphed_with_no_warning(order):
    step, sizes = graphtrack.capture(work), range(12, 0, -1)
    run(step, [*sizes] * 7 if order == "in turn" else [size for size in sizes for _ in range(2)])
    assert run(step, sizes) == 12
    assert "Problems" not in step.explain()


def test_shapes_that_last_a_few_calls_each_stop_costing_captures(watched):
    step = graphtrack.capture(work)
    with one_warning("have not paid for its captures"):
        run(step, [size for size in range(2, 32) for _ in range(4)])
    watched.clear()
    run(step, [size for size in range(32, 232) for _ in range(4)])
    assert len(watched) <= 6
    assert run(step, [1] * 40) >= 20


def test_shapes_that_last_long_enough_are_all_graphed():
    step = graphtrack.capture(work, max_graphs=2)
    assert run(step, [size for size in range(2, 18) for _ in range(500)]) >= 16 * 480


def test_many_shapes_in_turn_are_captured_no_faster_than_replays_pay(watched):
    step = graphtrack.capture(work)
    with one_warning("buckets="):
        run(step, [*range(40, 0, -1)] * 100)
    assert 1 <= step.stats.captures <= 4
    assert len(watched) <= 10


def test_states_that_last_a_few_calls_each_stop_costing_captures(watched):
    step, x = graphtrack.capture(lambda x, shift: work(x.roll(shift)), split=False), torch.arange(8.0)
    with one_warning("`shift` changed"):
        for shift in (shift for shift in range(150) for _ in range(6)):
            assert torch.equal(step(x, shift), work(x.roll(shift)))
    assert len(watched) <= 36


def test_graphs_that_end_unused_use_up_the_credit_sooner():
    step = graphtrack.capture(lambda x, table: work(x) + table, shared="table", split=False)
    with one_warning("have not paid for its captures"):
        for request in range(20):
            x, table = torch.arange(8.0), torch.full((8,), request)
            for _ in range(6):
                assert torch.equal(step(x, table), work(x) + table)
    assert 4 <= step.stats.captures < 12


@pytest.mark.parametrize("shuffled", [False, True])
def test_more_shapes_than_graphs_leave_the_graphs_alone(watched, shuffled):
    step = graphtrack.capture(work, max_graphs=6)
    lengths = random.Random(0).choices(range(1, 11), k=600) if shuffled else [*range(1, 11)] * 60
    with one_warning("raise `max_graphs`, which is 6"):
        run(step, lengths[:300])
    watched.clear()
    assert run(step, lengths[300:]) >= 150
    assert not watched
    assert run(step, [40] * 30) >= 10


def test_more_states_than_graphs_leave_the_graphs_alone(watched):
    step, x = graphtrack.capture(lambda x, shift: work(x.roll(shift)), max_graphs=6, split=False), torch.arange(8.0)
    with one_warning("`shift`"):
        for call, shift in enumerate([*range(10)] * 80):
            assert torch.equal(step(x, shift), work(x.roll(shift)))
            if call == 400:
                watched.clear()
                before = step.stats.replays
    assert not watched
    assert step.stats.replays - before >= 200


@pytest.mark.parametrize("steady_calls", [0, 10])
def test_a_split_call_whose_shapes_never_repeat_is_a_plain_call_until_one_does(device, watched, steady_calls):
    step = graphtrack.capture(read_between)
    run(step, [1] * steady_calls, read_between, device)
    watched.clear()
    before = step.stats.eager_calls
    with one_warning("seldom come back(.|\n)*before the call"):
        run(step, range(2, 200), read_between, device)
    assert len(watched) <= 10
    assert step.stats.eager_calls - before == 198
    assert step._history.eager["in parts, none of which had a graph"] < 30
    assert run(step, [7] * 40, read_between, device) >= 12


def test_the_backend_has_a_budget_too(watched):
    torch.compiler.reset()
    step = torch.compile(work, backend="graphtrack", dynamic=True)
    with one_warning("seldom come back"):
        for length in range(2, 60):
            x = torch.linspace(0, 1, length)
            assert torch.equal(step(x), work(x))
    assert len(watched) == 4
    for _ in range(10):
        step(x)
    assert graphtrack.compiled()[0].stats.replays >= 7


def test_strict_captures_whatever_it_costs_but_refuses_shapes_that_are_always_new():
    step = graphtrack.capture(work, strict=True)
    assert run(step, [size for size in range(20, 0, -1) for _ in range(2)]) == 20
    with pytest.raises(graphtrack.UncapturableError, match="buckets="):
        run(step, range(21, 60))


def test_reset_gives_a_new_budget():
    step = graphtrack.capture(work)
    run(step, range(2, 10))
    step.reset()
    assert run(step, [11, 11]) == 1


def test_no_clock_has_a_say(monkeypatch):
    def decisions(seconds):
        for module in ("history", "timing"):
            monkeypatch.setattr(f"graphtrack.replay.{module}.perf_counter", itertools.count(0, seconds).__next__)
        step, lengths = graphtrack.capture(work, max_graphs=4), random.Random(0).choices(range(1, 9), k=150)
        with warnings.catch_warnings(action="ignore"):
            return [run(step, [length]) for length in lengths]

    assert 0 < sum(fast := decisions(1e-9)) < 150
    assert decisions(10.0) == fast


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


Pair = collections.namedtuple("Pair", ["x"])
HELD = Batch(torch.ones(1))


def hold(x):
    HELD.x = x


def of_a_batch(batch):
    return work(batch.x)


def of_a_dict(batch):
    y = work(batch["x"])
    scale = y.sum().item() > 0
    return work(y) * scale


def of_state(_):
    return work(HELD.x)


@pytest.mark.parametrize(
    ("function", "pack"),
    [(of_a_batch, Batch), (of_a_batch, Pair), (of_a_dict, lambda x: {"x": x}), (of_state, hold)],
    ids=["an object", "a named tuple", "a dict, split", "state"],
)
def test_lengths_that_vary_inside_something_have_a_budget_too(watched, function, pack):
    def run(lengths):
        before = step.stats.replays
        for length in lengths:
            batch = pack(torch.linspace(0, 1, length))
            assert torch.equal(step(batch), function(batch))
        return step.stats.replays - before

    step = graphtrack.capture(function)
    with one_warning("runs eagerly"):
        run(random.Random(1).choices(range(2, 200), k=400))
    assert len(watched) <= 12
    assert run([1] * 45) >= 15
