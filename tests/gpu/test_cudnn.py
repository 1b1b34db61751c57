"""cuDNN keeps handles and plans for each thread, and searches for a plan with waits that no capture allows."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.backends.cudnn.enabled, reason="needs cuDNN")]


@pytest.fixture(autouse=True, params=[False, True], ids=["heuristics", "benchmark"])
def _flags(request):
    with torch.backends.cudnn.flags(enabled=True, benchmark=request.param, allow_tf32=False):
        yield


def _network():
    width = 16 if torch.backends.cudnn.benchmark else 8  # a cached plan is used whichever way it was found
    return nn.Sequential(nn.Conv2d(4, width, 3), nn.BatchNorm2d(width), nn.Tanh(), nn.Conv2d(width, 4, 3)).cuda()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions_and_batch_norm_train(like_eager, layout):
    def program(wrap):
        model = _network().to(memory_format=layout)
        forward = wrap(model)
        for _ in range(5):
            forward(torch.randn(2, 4, 12, 12, device="cuda").to(memory_format=layout)).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    like_eager(program, tolerance=1e-3)


@torch.no_grad()
def test_a_misaligned_input_needs_no_search_during_the_capture(like_eager):
    def program(wrap):
        forward = wrap(_network().eval())
        return [forward(torch.randn(1 + 4 * 13 * 13, device="cuda")[1:].view(1, 4, 13, 13)) for _ in range(4)]

    like_eager(program, tolerance=1e-3)


def test_the_thread_that_captures_need_not_be_the_one_that_warmed_up(like_eager):
    def program(wrap):
        forward = torch.no_grad()(wrap(_network().eval()))
        batches = [torch.randn(1, 4, 14, 14, device="cuda") for _ in range(5)]
        first = forward(batches[0])
        with ThreadPoolExecutor(1) as worker:
            return [first, *worker.map(forward, batches[1:])]

    like_eager(program, tolerance=1e-3)


@torch.no_grad()
def test_an_lstm_runs_from_its_flat_weights(like_eager):
    def program(wrap):
        forward = wrap(nn.LSTM(8, 8, num_layers=2).cuda().eval())
        return [forward(torch.randn(5, 2, 8, device="cuda")) for _ in range(4)]

    like_eager(program, tolerance=1e-3)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("calls", [[5, 5, 5], [1, 6, 5]], ids=["after a capture", "before one"])
def test_an_rnns_dropout_follows_the_seed(like_eager, gradients, calls):
    def program(wrap):
        lstm, x, seen = nn.LSTM(8, 8, num_layers=2, dropout=0.5).cuda(), torch.ones(5, 2, 8, device="cuda"), []
        forward = wrap(lambda x: lstm(nn.functional.dropout(x))[0])
        for seed, count in zip((0, 0, 1), calls, strict=True):
            torch.manual_seed(seed)
            for _ in range(count):
                with torch.set_grad_enabled(gradients):
                    seen.append(forward(x))
                if gradients:
                    seen.append(torch.autograd.grad(seen[-1].sum(), lstm.weight_ih_l0))
        torch.manual_seed(2)
        lstm.eval()  # now nothing takes up the seed
        with torch.no_grad():
            return seen, [forward(x) for _ in range(4)]

    like_eager(program, tolerance=1e-3)
