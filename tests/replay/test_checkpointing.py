"""Activation checkpointing inside a captured call, where the recomputation has to draw the forward's random numbers."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = range(5)


def blocks(device, count):
    make = lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 8))  # noqa: E731
    return nn.ModuleList(make() for _ in range(count)).to(device)


@pytest.mark.parametrize(("count", "reentrant"), [(2, True), (10, False)])
def test_a_whole_step_with_dropout_has_eagers_gradients_and_random_numbers(bench, count, reentrant):
    def program(wrap):
        layers = blocks(bench.device, count)
        optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            x = nn.functional.dropout(layers[0](x), 0.1)
            for layer in layers:
                x = x + checkpoint(layer, x, use_reentrant=reentrant)
            (loss := (x * torch.rand_like(x)).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        step, seen = wrap(step), []
        for i in STEPS:
            if i == 3:
                torch.manual_seed(7)
            seen.append((step(bench.rows(i)), torch.rand(2, device=bench.device)))
        return seen, layers.state_dict()

    assert bench.same(program, strict=True, tolerance=1e-5).stats.replays >= 3


def test_nested_checkpoints_repeat_the_same_numbers(bench):
    def program(wrap):
        first, second = layers = blocks(bench.device, 2)

        def step(x):
            inner = lambda x: second(checkpoint(first, x, use_reentrant=False))  # noqa: E731
            checkpoint(inner, x, use_reentrant=False).square().sum().backward()

        step = wrap(step)
        [step(bench.rows(i)) for i in STEPS]
        return [p.grad for p in layers.parameters()]

    bench.same(program, strict=True, tolerance=1e-5)


def test_a_draw_of_another_size_than_the_warm_ups_is_warmed_up_again(cuda):
    """A larger draw takes more of a real generator's sequence, and no guard has the size before the first capture."""

    def program(wrap):
        sizes, x = [8] * 2000, cuda.vector().requires_grad_()

        def step():
            noise = torch.rand(sizes[3], device=cuda.device)
            y = checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False)
            return noise[:8], y.detach(), torch.autograd.grad(y.sum(), x)

        step = wrap(step)
        seen, sizes[3] = [step()], 1 << 20
        return seen + [step() for _ in STEPS]

    assert cuda.same(program, strict=True).stats.eager_calls == 2
