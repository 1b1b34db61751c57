"""Padded rows never change real ones: a function in which they would is not padded, and says why."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphtrack

FILLED = {"sizes": [8], "fill": {"x": 0}}
ROWS = (5, 6, 7, 5, 3, 4, 2, 1, 4, 8, 5, 5)


def told(match):
    return pytest.warns(graphtrack.GraphtrackWarning, match=match)


def over(bench, function, rows=ROWS, **options):
    return bench.same(lambda wrap: [*map(wrap(function), [bench.rows(n, n) for n in rows])], tolerance=1e-4, **options)


NEED_A_FILL = {
    "loss": lambda x: F.cross_entropy(x, x.argmax(1)),
    "counted ids": lambda x: F.embedding(x[:, 0].long() * 0, x.new_ones(2, 3), scale_grad_by_freq=True),
    "softmax": lambda x: x.softmax(0),
    "product": lambda x: ((x + 1) @ (x + 1).t()) @ (x + 1),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
    "convolution": lambda x: F.conv1d(x.t()[None] + 1, x.new_ones(8, 8, 3), padding=1)[0].t(),
    "all but the last": lambda x: x[:-1].sum(0),
    "padded end": lambda x: F.pad(x + 1, (0, 0, 0, 1))[1:],
    "rows put in place": lambda x: torch.zeros_like(x).index_put_((x[:, 0].long() * 0,), x + 1, accumulate=True),
    "matrix": lambda x: torch.linalg.qr(x[:, :2] + 1)[0].abs(),
    "scan of two copies": lambda x: (x + 1).repeat(2, 1).cumsum(0).view(2, -1, 8)[1],
}
NO_FILL_WOULD_DO = {
    "mean": (lambda x: x - x.mean(0), "average"),
    "squared error": (lambda x: F.mse_loss(x, x * 2), "average"),
    "batch norm": (lambda x: F.batch_norm(torch.cat([x.new_ones(1, 8), x]), None, None, training=True)[1:], "average"),
    "flip": (lambda x: x.flip(0), "mix"),
    "roll": (lambda x: x.roll(1, 0), "mix"),
    "replicating pad": (lambda x: F.pad(x.t()[None], (0, 1), mode="replicate")[0, :, 1:].t(), "mix"),
    "appended row": (lambda x: torch.cat([x[1:], x[:1]]), "mix"),
    "reshape": (lambda x: (x * 2).view(8, -1), "spread"),
    "last row": (lambda x: x[-1] * 2, "from the end"),
    "count": (lambda x: x / len(x), "would count"),
    "count in a tensor": (lambda x: x * torch.tensor(float(len(x))).to(x.device), "would count"),
    "halves": (lambda x: x.chunk(2)[0].sum(0), "would count"),
    "ramp": (lambda x: x * torch.linspace(0, 1, len(x), device=x.device)[:, None], "would count"),
    "threshold": (lambda x: x.sin() if len(x) > 3 else x.cos(), "another path"),
    "one size": (lambda x: [x.sin(), x.cos()][len(x) == 4], "another path"),
    "parity": (lambda x: x * 2 if len(x) % 2 else x * 3, "would count"),
    "text": (lambda x: (x * 2, len(x) > 4), "count"),
    "loop": (lambda x: sum(row + 1 for row in x), "is not padded"),
    "first four": (lambda x: (x + 1)[:4], "cannot be cut off"),
    "write to all but the last": (lambda x: ((y := x.clone())[:-1, 2].add_(1), y)[1], "end would move"),
    "write to a longer buffer": (lambda x: ((y := x.new_zeros(9, 8))[: len(x)].add_(x + 1), y)[1], "end would move"),
    "reversed positions": (lambda x: x * torch.arange(len(x), device=x.device).flip(0)[:, None], "mix"),
    "sum of ones": (lambda x: x / torch.ones_like(x).sum(0), "no fill reaches"),
    "nothing for each row": (lambda x: (x * 2, [None] * len(x)), "count"),
    "array": (lambda x: (x * 2, np.arange(len(x))), "count"),
    "extra entry": (lambda x: {"y": x * 2} | ({"is_short": True} if len(x) < 8 else {}), "another path"),
    "dtype": (lambda x: x.to(torch.float64 if len(x) < 8 else torch.float32) * 2, "another path"),
}


@pytest.mark.parametrize("case", NEED_A_FILL)
def test_with_no_fill_rows_that_meet_are_not_padded(bench, case):
    with told(r"is not padded: rows of zeros would reach a reduction.*\n.*test_row_mixing\.py"):
        over(bench, NEED_A_FILL[case], (5, 6, 5, 5, 5, 5), buckets=[8])


@pytest.mark.parametrize("case", NO_FILL_WOULD_DO)
def test_what_no_fill_would_put_right_is_not_padded(bench, case):
    function, cause = NO_FILL_WOULD_DO[case]
    with told(cause):
        over(bench, function, buckets=FILLED, graphed=False)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("part", "bidirectional"), [(0, True), (1, False)])
def test_an_rnn_that_looks_at_padded_steps_is_not_padded(bench, layer, part, bidirectional):
    net = layer(8, 2, bidirectional=bidirectional).to(bench.device).requires_grad_(False)
    with told("is not padded"):
        over(bench, lambda x: net(x)[part], (5, 6, 5), buckets=FILLED, graphed=False)


ROW_BY_ROW = {
    "along the width": lambda x: F.layer_norm(x.flip(1).softmax(1) - x.mean(1, keepdim=True), (8,)),
    "prefix": lambda x: torch.cat([x[:1] * 0, x.cumsum(0)[:-1]]),
    "positions": lambda x: x.view(len(x), 2, 4).sum(1) + torch.arange(len(x), device=x.device)[:, None],
    "images": lambda x: F.avg_pool2d(F.conv2d(x.view(-1, 1, 2, 4), x.new_ones(2, 1, 1, 1)), 2),
    "shifted down": lambda x: ((y := x * 0)[1:].add_(x[:-1]), y[:, :2].add_(1), F.pad(y, (0, 0, 1, 0))[:-1])[2],
    "unused mean": lambda x: (x.mean(0), x * 2)[1],
}


@pytest.mark.parametrize("case", ROW_BY_ROW)
def test_rows_that_never_meet_share_one_graph(bench, case):
    assert over(bench, ROW_BY_ROW[case], (5, 6, 7, 3, 2, 4, 8) * 2, buckets=[8]).stats.captures == 1


@pytest.mark.parametrize("counts", [range(8), range(8, 9), range(4)])
@pytest.mark.parametrize("writes", [False, True])
def test_an_effect_that_only_some_row_counts_have_is_eagers(bench, counts, writes):
    def program(wrap):
        held, total, seen = types.SimpleNamespace(flag=False), bench.vector(), []

        def function(x):
            if len(x) in counts and writes:
                total.add_(1)
            elif len(x) in counts:
                held.flag = True
            return x * 2

        wrapped = wrap(function)
        for n in (5, 5, 5, 5, 3, 3, 3, 8):
            held.flag = False
            seen.append((wrapped(bench.rows(n, n)), held.flag, total.clone()))
        return seen

    with told("is not padded"):
        bench.same(program, buckets=[8], graphed=False)


def test_an_installed_packages_branch_on_the_rows_is_found(bench):
    exec(compile("f = lambda x: x.sin() if len(x) > 3 else x.cos()", "/site-packages/nets/f.py", "exec"), names := {})
    with told("another path"):
        over(bench, names["f"], (5, 5, 3, 3), buckets=[8], graphed=False)


def test_a_padded_warm_up_that_mixed_rows_is_made_again_or_raises(bench):
    inner, log = torch.compile(lambda x: x.flip(0), backend="eager"), []
    with told("would mix"):
        over(bench, lambda x: inner(x), (5, 5, 5), buckets=[8], graphed=False)
    wrapper = graphtrack.capture(lambda x: (log.append(1), inner(x))[1], buckets=[8])
    with told("would mix"), pytest.raises(graphtrack.GraphtrackError, match="ran on padded arguments"):
        [wrapper(bench.rows(5, 5)) for _ in range(4)]
    assert all(torch.equal(wrapper(x := bench.rows(call, 5)), x.flip(0)) for call in range(4))
    assert wrapper.stats.replays


def test_fused_causal_attention_never_sees_later_rows(bench):
    if bench.device.type != "cpu":
        pytest.skip("the op is the CPU's")
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    wrapper = over(bench, lambda x: attend(*[x[None, None]] * 3, is_causal=True)[0][0, 0], buckets=[8])
    assert wrapper.stats.captures == 1


@pytest.mark.parametrize("rows", [(5, 5, 1, 1, 1, 5, 1), (1, 1, 1, 1, 5, 5, 5, 1)])
@pytest.mark.parametrize("function", [lambda x: (x * 2).squeeze(), lambda x: x[0] * 2 if len(x) == 1 else x * 2])
def test_one_row_that_is_treated_otherwise_gets_a_graph_of_its_own(bench, function, rows):
    assert over(bench, function, rows, buckets=[8]).stats.captures == 2


def test_a_large_bucket_runs_few_of_its_row_counts_for_real(bench):
    stats = over(bench, lambda x: x.view(len(x), 2, 4) * 2, range(2, 64), buckets=[64]).stats
    assert (stats.captures, stats.eager_calls) == (1, 8)


def test_random_numbers_for_padded_rows_get_a_warning(bench):
    wrapper = graphtrack.capture(lambda x: x + torch.rand_like(x), buckets=[8])
    with told(r"draws random numbers for the padded rows too.*\n.*test_row_mixing\.py"):
        assert [len(wrapper(bench.rows(n, n))) for n in (5, 6, 7)] == [5, 6, 7]


def test_a_gradient_that_padded_rows_spoil_gets_a_warning_and_a_fill_cures_it(bench):
    def program(wrap):
        weight = bench.vector(1).requires_grad_()
        normalize = wrap(lambda x: (y := x * weight) / y.norm(dim=1, keepdim=True))
        return [torch.autograd.grad(normalize(bench.rows(n, n)).sum(), weight) for n in (5, 8, 8, 8, 6, 7)]

    with told("a gradient is not finite"):
        program(graphtrack.capture(buckets=[8]))
    bench.same(program, buckets={"sizes": [8], "fill": {"x": 1}}, tolerance=1e-5)


@pytest.mark.parametrize("verify", [0, 3])
def test_a_returned_view_of_an_argument_is_not_one_of_its_padded_copy(bench, verify):
    def program(wrap):
        step, batches = wrap(lambda x: (x + 1, x[:, 0])), [bench.rows(call, 5) for call in range(8)]
        for batch in batches:
            step(batch)[1].fill_(-1)
        return batches

    with told("view of a padded argument"):
        bench.same(program, buckets=[8], verify=verify)


def test_a_result_that_is_cut_along_a_later_dimension_can_be_viewed(bench):
    def program(wrap):
        step = wrap(lambda x: x[..., None] * x.new_ones(3))
        return [step(bench.rows(n, 2, n)).view(-1, 3) for n in (5, 6, 7, 5, 8, 3)]

    bench.same(program, buckets={"sizes": [8], "dim": 1})
