"""State whose tensors are replaced, between calls or by the call itself."""

import copy
import types

import pytest
import torch
from torch import nn


@pytest.mark.parametrize("place", ["a cell", "an attribute", "a new object", "written"])
def test_state_that_is_rebound_once_an_iteration_stops_costing_captures(bench, place):
    def program(wrap):
        held, advantages, seen = types.SimpleNamespace(), None, []
        steps = {
            "a cell": lambda rows: advantages[rows] * 2,
            "an attribute": lambda rows: held.advantages[rows] * 2,
            "a new object": lambda rows: held.batch.advantages[rows] * 2,
            "written": lambda rows: held.advantages.add_(1)[rows],
        }
        step = wrap(steps[place])
        for iteration in range(8):
            held.advantages = advantages = bench.vector(iteration)
            held.batch = types.SimpleNamespace(advantages=advantages)
            seen += [step(torch.tensor([row, 7 - row], device=bench.device)) for row in range(6)] + [advantages]
        return seen

    stats = bench.same(program).stats
    assert (stats.captures <= 3, stats.eager_calls <= 4) == (True, True), stats


def test_a_rebound_tensor_that_costs_more_to_copy_than_a_capture_is_used_in_place(bench, monkeypatch):
    monkeypatch.setattr("graphtrack.replay.recapture_policy._STAGED_NBYTES", 256)

    def program(wrap):
        table, seen = None, []
        step = wrap(lambda x: x + table)
        for iteration in range(5):
            table = bench.vector(iteration)
            seen += [step(bench.vector(i)) for i in range(8)]
        return seen

    assert [meta.path for meta in bench.same(program).meta().inputs] == ["x"]


def average(into, net):
    for old, new in zip(into.parameters(), net.parameters(), strict=True):
        old.data = 0.9 * old.data + 0.1 * new.data


@pytest.mark.parametrize("every", [1, 6])
def test_an_average_of_weights_that_is_kept_outside_is_graphed(bench, every):
    def program(wrap):
        net, seen = bench.net(), []
        teacher = wrap(copy.deepcopy(net).requires_grad_(False))
        for i in range(10 * every):
            if not i % every:
                net[0].bias.data += 1
                average(teacher, net)
            seen.append(teacher(bench.rows(i)))
        return seen

    stats = bench.same(program).stats
    assert (stats.captures <= 5, stats.eager_calls <= 5) == (True, True), stats


@pytest.mark.parametrize("trained_by", ["an optimizer", "new data"])
def test_a_step_that_assigns_data_is_one_graph_and_leaves_the_old_data_alone(bench, trained_by):
    def program(wrap):
        net, seen = bench.net(), []
        teacher, optimizer = copy.deepcopy(net), torch.optim.SGD(net.parameters(), lr=0.1)

        def step(x):
            net.zero_grad()
            net(x).square().mean().backward()
            if trained_by == "an optimizer":
                optimizer.step()
            for parameter in net.parameters() if trained_by == "new data" else ():
                parameter.data = parameter.data - 0.1 * parameter.grad
            before = teacher[0].bias.data
            average(teacher, net)
            with torch.no_grad():
                return before, teacher[0].bias.data, teacher(x)

        step = wrap(step)
        for i in range(10):
            seen += [teacher[0].weight.data, *(result := step(bench.rows(i)))]
            assert result[1].data_ptr() == teacher[0].bias.data_ptr() != result[0].data_ptr()
        return seen, [*net.parameters(), *teacher.parameters()], [p.grad for p in net.parameters()]

    assert bench.same(program, strict=True).stats.replays >= 6


def test_a_forward_that_assigns_data_is_split_there(bench):
    class Centered(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.mean = bench.net(), bench.vector(n=2)

        def forward(self, x):
            y = self.net(x).sin().cos()
            self.mean.data = 0.5 * self.mean.data + y.detach().mean(0)
            return y

    def program(wrap):
        model = wrap(plain := Centered())
        for i in range(14):
            (model(bench.rows(i)) * plain.mean).sum().backward()
        return plain.mean, [parameter.grad for parameter in plain.parameters()]

    assert bench.same(program).stats.split_calls
