"""A wrapped module's methods other than `forward`."""

import pytest
import torch
from torch import nn

import graphtrack

CALLS = range(8)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.scale = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), 1.0
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        return self.actor(x)

    def act(self, x):
        self.steps += 1
        return self.actor(x) * self.scale

    def sample(self, rows):
        return self.actor(torch.randn(rows, 8, device=self.steps.device))

    def roll_out(self, x):
        for _ in range(3):
            x = self(x) + 1
        return x

    def describe(self, x):
        return f"{x.sum().item():.0f}"

    def count(self, x):
        self.steps += x.sum()
        return self

    def policy(self, x):
        return self.actor


class Adapter(nn.Module):
    """Passes what it lacks on to the module inside, as peft's classes do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)


class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter = Adapter(Agent())

    def answer(self, x):
        self.seen = [self.adapter]
        return self.adapter.roll_out(x)


def test_a_method_is_graphed_with_its_state_and_its_gradients(bench):
    def program(wrap):
        agent, seen = wrap(Agent().to(bench.device)), []
        for i in range(12):
            agent.scale = 1.0 + i // 6
            seen.append(agent.act(bench.rows(i)))
            seen[-1].sum().backward()
        return seen, agent.steps, [p.grad for p in agent.parameters()]

    agent = bench.same(program, tolerance=1e-5)
    assert "Agent.act" in agent.explain(full=True)
    replays = agent.stats.replays
    agent.reset(), agent.act(bench.rows())
    assert agent.stats.replays == replays


def test_a_method_that_returns_self_returns_the_wrapper(bench):
    agent = graphtrack.capture(Agent().to(bench.device))
    assert all(agent.count(bench.vector(i)) is agent for i in CALLS)
    assert agent.stats.replays


def test_a_method_that_takes_no_tensor_is_graphed_if_it_returns_one(bench):
    def program(wrap):
        agent = wrap(Agent().to(bench.device).requires_grad_(False))
        return [agent.sample(4) for _ in CALLS]

    bench.same(program)


def test_a_method_that_is_patched_later_takes_effect(bench, monkeypatch):
    agent = graphtrack.capture(Agent().to(bench.device))
    [agent.act(bench.rows()) for _ in CALLS]
    monkeypatch.setattr(Agent, "act", lambda self, x: x * 3)
    assert agent.act(bench.rows()).equal(bench.rows() * 3)


def test_a_method_that_leaves_the_modules_state_alone_is_not_watched(bench):
    agent = graphtrack.capture(Agent().to(bench.device), strict=True)
    assert [agent.describe(bench.vector(i)) for i in CALLS] == [str(28 + 8 * i) for i in CALLS]
    assert agent.stats.calls == 0
    assert agent.policy(bench.rows()) is agent.actor is agent._modules["actor"]


@pytest.mark.parametrize(
    ("make", "name"), [(Agent, "roll_out"), (lambda: Adapter(Agent()), "roll_out"), (Pipeline, "answer")]
)
def test_a_method_that_leads_to_a_forward_has_that_graphed(bench, make, name):
    def program(wrap):
        module = wrap(make().to(bench.device).requires_grad_(False))
        return [getattr(module, name)(bench.rows(i)) for i in CALLS]

    module = bench.same(program)
    assert module.stats.calls == 3 * len(CALLS)
    assert all(type(child) is Adapter for child in vars(module).get("seen", ()))
