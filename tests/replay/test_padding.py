"""Padding gives eager's shapes and state, or says why it does not pad."""

import dataclasses
import types

import pytest
import torch
from torch.nn.functional import cross_entropy

import graphtrack

SIZES = (3, 5, 8, 6, 2)


def told(match):
    return pytest.warns(graphtrack.GraphtrackWarning, match=match)


@pytest.mark.parametrize("sizes", [SIZES, (8, 8, 8, 3, 5, 6, 8), (1, 4, 1, 7)])
def test_only_sizes_that_come_from_the_rows_are_cut_wherever_they_are(bench, sizes):
    def program(wrap):
        held, seen = types.SimpleNamespace(last=None, all=[]), []

        def function(x):
            held.last = x.t() + 1
            held.all.append(x * 3)
            return (
                x.sum(0),
                x @ x.t(),
                x.new_ones(len(x), 8),
                types.SimpleNamespace(keys=x.view(-1, 2, 4).movedim(0, 2) + 1),
            )

        wrapped = wrap(function)
        for n in sizes * 2:
            *tensors, cache = wrapped(bench.rows(n, n))
            seen.append((tensors, cache.keys, held.last))
        return seen, held.all

    bench.same(program, buckets={"sizes": [8], "fill": {"x": 0}}, tolerance=1e-4)


@pytest.mark.parametrize("function", [lambda x: x.t().flatten() + 1, lambda x: (x + 1, len(x))])
def test_a_result_that_cannot_be_cut_back_is_not_padded(bench, function):
    with told("is not padded"):
        bench.same(lambda wrap: [*map(wrap(function), [bench.rows(n, n) for n in SIZES * 4])], buckets=[8])


@pytest.mark.parametrize(
    ("write", "fill"),
    [
        (lambda cache, slots, values: cache.index_put_((slots,), values), None),
        (lambda cache, slots, values: cache.index_put_((slots,), values), {"values": 0}),
        (lambda cache, slots, values: cache[: len(values)].copy_(values), {"values": 0}),
        (lambda cache, slots, values: cache.index_fill_(0, torch.ones_like(values).cumsum(0).long(), 7), {"values": 0}),
    ],
)
def test_padding_never_writes_real_state(bench, write, fill):
    def program(wrap):
        cache, slots = bench.vector(1), torch.arange(1, 4, device=bench.device)
        store = wrap(lambda slots, values: write(cache, slots, values).sum())
        return [(store(slots, bench.vector(i, 3)), cache.clone()) for i in range(6)]

    with told("would reach a write to its state"):
        bench.same(program, buckets={"sizes": [4], "fill": fill})


def test_an_index_with_a_fill_sends_padded_rows_to_a_spare_slot(bench):
    def program(wrap):
        cache = bench.vector(1, 10)
        store = wrap(lambda slots, values: cache.index_put_((slots,), values)[:9] * 1)
        return [store(torch.arange(n, device=bench.device), bench.vector(n, n)) for n in SIZES]

    assert bench.same(program, buckets={"sizes": [8], "fill": {"slots": 9, "values": 0}}).stats.captures == 1


@dataclasses.dataclass(frozen=True)
class Batch:
    features: dict
    labels: tuple


def test_fill_names_tensors_inside_containers(bench):
    def program(wrap):
        loss = wrap(lambda batch: (cross_entropy(batch.features["x"], batch.labels[0]), batch.features["x"] + 1))
        return [loss(Batch({"x": bench.rows(n, n)}, (bench.vector(0, n).long(),))) for n in SIZES]

    buckets = {"sizes": [8], "fill": {"batch.features['x']": 0, "batch.labels[0]": -100}}
    assert bench.same(program, buckets=buckets, tolerance=1e-5).stats.captures == 1


def test_a_call_with_nothing_to_pad_gets_a_warning(bench):
    with told("finds no tensor to pad"):
        bench.same(lambda wrap: [*map(wrap(lambda batch: batch["x"] + 1), [{"x": bench.rows()}] * 4)], buckets=[8])


def test_a_split_function_says_that_it_is_not_padded(bench):
    def function(x):
        y = x.sin().cos().exp().tanh()
        scale = y.max().item()
        return y.sin().cos().exp().tanh(), scale

    with told("is not padded: it is split"):
        bench.same(lambda wrap: [*map(wrap(function), [bench.rows()] * 8)], buckets=[8])


def test_a_compiled_callee_is_warmed_up_at_the_buckets_size(bench):
    def program(wrap):
        inner = torch.compile(lambda x: x.sin() + 1, backend="eager", dynamic=False)
        return [*map(wrap(lambda x: {"y": inner(x)}), [bench.rows(n, n) for n in (3, 3, 3, 5, 6, 7)])]

    bench.same(program, buckets=[8])
