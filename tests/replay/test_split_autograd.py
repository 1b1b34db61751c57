"""Gradients, modes and checks that reach from one part of a split call into another."""

import warnings

import pytest
import torch
from torch import nn

import graphtrack

CALLS = range(16)


def work(x):
    """Enough ops for a graph."""
    return ((x * 0.5).sin() + 1).cos() - 0.25


def called(bench, function, calls=CALLS):
    def program(wrap):
        wrapped = wrap(function)
        return [wrapped(bench.vector(i)) for i in calls]

    return program


class Layer(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.first, self.second, self.log = nn.Linear(8, 8), nn.Linear(8, 8), log

    def forward(self, x):
        x = work(self.first(x))
        self.log.append(x.sum().item())
        return work(self.second(x))


def test_a_forward_in_one_part_has_its_backward_in_another(bench):
    def program(wrap):
        net, log = bench.net(), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = work(net(x)).square().mean()
            log.append(loss.item())
            loss.backward()
            if x[0, 0] % 3 > 0:
                optimizer.step()
            return loss.detach()

        return [step(bench.rows(i)) for i in range(20)], log, net.state_dict(), [p.grad for p in net.parameters()]

    assert bench.same(program, tolerance=1e-5).stats.split_calls >= 10


def test_a_backward_outside_goes_through_every_part(bench):
    def program(wrap):
        net = nn.Sequential(Layer([]), Layer([])).to(bench.device)
        wrapped, seen = wrap(net), []
        for i in CALLS:
            x = bench.rows(i).requires_grad_()
            (wrapped(x) * wrapped(x * 2)).sum().backward()
            seen.append([x.grad, *(p.grad.clone() for p in net.parameters())])
        return seen

    assert bench.same(program, tolerance=1e-5).stats.split_calls >= 16


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("backward_first", [False, True])
def test_a_leaf_made_in_one_part_has_its_gradient_in_another(bench, is_view, backward_first):
    def function(x):
        leaf = (x.clone().view(2, 4) if is_view else x.clone()).requires_grad_()
        y = work(leaf).sum()
        if backward_first:
            y.backward()
        x.sum().item()
        if not backward_first:
            y.backward()
        x.sum().item()
        return work(leaf.grad)

    with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
        assert bench.same(called(bench, function)).stats.split_calls >= 8


@pytest.mark.parametrize("every", [1, 5])
def test_a_gradient_penalty_differentiates_an_earlier_part_twice(bench, every):
    def program(wrap):
        net = bench.net()

        @wrap
        def step(x):
            net.zero_grad()
            loss = work(net(x)).sum()
            if int(x[0, 0].item()) % every == 0:
                (slope,) = torch.autograd.grad(loss, x, create_graph=True)
                loss = loss + work(slope).sum()
            loss.backward()
            return work(net[0].weight.grad)

        return [step(bench.rows(i).requires_grad_()) for i in range(22)]

    with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
        bench.same(program, graphed=False, tolerance=1e-4)


@pytest.mark.parametrize("every", [1, 5])
def test_a_gradient_with_respect_to_an_intermediate_counts_every_path(bench, every):
    def program(wrap):
        weight = bench.vector(1).requires_grad_()

        def function(x):
            hidden = work(x * weight)
            y = work(hidden).sum()
            if int(x[0].item()) % every == every - 1:
                return torch.autograd.grad(y + hidden.sum(), hidden)[0]
            return work(y)

        return called(bench, function, range(22))(wrap)

    with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
        assert bench.same(program, tolerance=1e-5).stats.split_calls >= 8


@pytest.mark.parametrize("manager", [torch.no_grad, lambda: torch.autocast("cpu")], ids=["grad mode", "autocast"])
def test_a_mode_entered_in_one_part_is_left_in_another(bench, manager):
    def modes():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    def function(x):
        y = work(x)
        (entered := manager()).__enter__()
        inside = modes(), x.sum().item()
        y = work(y)
        entered.__exit__(None, None, None)
        return y, inside, modes(), x.sum().item()

    with torch.enable_grad(), warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
        assert bench.same(called(bench, function)).stats.split_calls >= 4


def test_an_attribute_set_on_a_tensor_is_there_in_a_later_part(bench):
    def function(x):
        y = work(x)
        y.sum().item()
        y.gain = 2.0
        z = work(y)
        z.sum().item()
        return z * y.gain

    assert bench.same(called(bench, function)).stats.split_calls >= 8


def test_a_librarys_check_in_a_part_raises_inside_the_try_around_it(bench):
    def function(x):
        try:
            x.sum().item()
            y = torch.distributions.Normal(work(x), 11.5 - x[0]).log_prob(x)
        except ValueError:
            y = x * 0
        return work(y)

    with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
        bench.same(called(bench, function), tolerance=1e-4)
