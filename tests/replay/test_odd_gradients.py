"""Gradients and ops that take an unusual way through torch."""

import warnings

import pytest
import torch

import graphtrack


@pytest.mark.parametrize("written", [0, 1], ids=["input", "output"])
def test_a_write_to_a_saved_tensor_fails_the_backward(bench, written):
    def program(wrap):
        weight, failed = bench.vector().requires_grad_(), []
        function = wrap(lambda x: (x * weight).tanh())
        for i in range(5):
            y = function(x := bench.vector(i))
            (x, y)[written].add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
                y.sum().backward()
            failed.append(caught.type is RuntimeError)
        return failed

    bench.same(program)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
def test_gradients_can_come_in_a_batch(bench):
    def program(wrap):
        function = wrap(lambda x: (x * x).sin())
        return [torch.autograd.functional.jacobian(function, bench.vector(i), vectorize=True) for i in range(4)]

    bench.same(program)


@pytest.mark.parametrize("inside", [True, False])
def test_a_gradient_can_be_a_zero_tensor(bench, inside):
    def program(wrap):
        function, inputs = wrap(lambda x: x.sgn() if inside else x.sin()), [bench.vector(i) for i in range(6)]
        for x in inputs:
            y = function(x.requires_grad_())
            (y if inside else y.sgn()).sum().backward()
        return [x.grad for x in inputs]

    bench.same(program)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
def test_matrix_rank_writes_its_out(bench):
    def function(a):
        torch.linalg.matrix_rank(a, out=(out := torch.full((), -1, device=a.device)))
        return out

    bench.same(lambda wrap: [*map(wrap(function), [torch.eye(3, device=bench.device)] * 4)], graphed=False)


def test_weights_that_are_untied_at_one_address_get_a_gradient_each(bench):
    def program(wrap):
        first, second = (torch.nn.Linear(8, 8, bias=False).to(bench.device) for _ in range(2))
        second.weight, net, seen = first.weight, wrap(torch.nn.Sequential(first, second)), []
        for call in range(8):
            if call == 4:
                second.weight = torch.nn.Parameter(first.weight.detach())
            net.zero_grad()
            net(bench.rows()).sum().backward()
            seen.append((first.weight.grad.clone(), second.weight.grad.clone()))
        return seen

    bench.same(program, strict=True)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning", "ignore:The .grad attribute")
def test_a_backward_goes_on_through_an_argument_that_is_no_longer_a_leaf(bench):
    def program(wrap):
        step, leaves = wrap(lambda x: x.tanh().sum().backward()), [bench.rows().requires_grad_() for _ in range(8)]
        for call, leaf in enumerate(leaves):
            step(leaf if call < 5 else leaf * 2)
        return [leaf.grad for leaf in leaves]

    bench.same(program)


@pytest.mark.parametrize("inside", [True, False])
def test_a_result_is_an_inference_tensor_where_eagers_is(bench, inside):
    def program(wrap):
        @wrap
        def step(x):
            with torch.inference_mode(inside):
                return (y := x + 1), y[:2], x * 2

        with torch.inference_mode(not inside):
            return [[(y, y.is_inference()) for y in step(bench.vector())] for _ in range(4)]

    bench.same(program, strict=True)


def test_a_foreach_write_to_a_saved_weight_fails_the_backward_as_in_eager(bench):
    net, x = bench.net(), bench.rows()
    decay = graphtrack.capture(torch.no_grad()(lambda: torch._foreach_mul_([*net.parameters()], 0.9) and None))
    for _ in range(4):
        loss = net(x).sum()
        decay()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert decay.stats.replays


def test_an_embedding_that_renormalizes_is_not_given_padded_ids(bench):
    def program(wrap):
        table, seen = torch.nn.Embedding(6, 3, max_norm=1.0).to(bench.device).requires_grad_(False), []
        look_up = wrap(lambda ids: table(ids) + 1)
        for rows in (5, 5, 5, 4, 3):
            table.weight.fill_(3)
            seen += [look_up(torch.arange(rows, device=bench.device) + 1), table.weight.clone()]
        return seen

    with pytest.warns(graphtrack.GraphtrackWarning, match="not padded"):
        bench.same(program, buckets=[8], graphed=False)


def test_a_custom_backward_finds_the_attributes_of_a_saved_weight(bench):
    class Accumulating(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            weight.main_grad.add_(grad * x)
            return None, None

    def program(wrap):
        weight = torch.nn.Parameter(bench.vector())
        weight.main_grad = bench.vector()
        step = wrap(lambda x: Accumulating.apply(x, weight))
        for call in range(5):
            step(bench.vector(call)).sum().backward()
        return weight.main_grad

    bench.same_eagerly(program, "uses `weight.main_grad`")


def test_sparse_gradients_that_add_up_keep_their_own_indices(bench):
    def program(wrap):
        table = torch.nn.Embedding(10, 4, sparse=True).to(bench.device)
        step, seen = wrap(lambda ids: table(ids).tanh().sum()), []
        for call in range(9):
            table.zero_grad() if call % 3 == 0 else None
            step(torch.tensor([call, 9], device=bench.device)).backward()
            seen.append(table.weight.grad.to_dense())
        return seen

    with warnings.catch_warnings(action="ignore"):
        bench.same(program)
