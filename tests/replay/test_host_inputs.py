"""What reaches a CUDA graph from the host: scalars, pinned batches, index arrays, and the default device."""

import operator

import numpy as np
import pytest
import torch

import graphtrack

CALLS = range(12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_a_cpu_scalar_that_changes_is_uploaded(cuda, dtype):
    def step(x, scale):
        scaled = (x * scale).div_(scale + 1).sub_(scale, alpha=2)
        return scaled, x / scale, scale / (x + 100), scale - x, x.sum() * scale

    def program(wrap):
        function = wrap(step)
        return [function(cuda.vector(i).to(dtype), torch.tensor(1.5 + i / 8)) for i in CALLS]

    stats = cuda.same(program, strict=True, tolerance=4e-3 if dtype is torch.float16 else 1e-6).stats
    assert (stats.captures, stats.eager_calls) == (2, 2)


def test_a_changing_cpu_scalar_may_be_a_weight(cuda):
    def program(wrap):
        average = cuda.vector()
        function = wrap(lambda x, weight: average.lerp_(x, weight) * 2)
        return [function(cuda.vector(i), torch.tensor(1 / (i + 1))) for i in CALLS]

    assert cuda.same(program, strict=True).stats.captures == 2


def test_an_uploaded_scalar_keeps_the_range_that_a_half_precision_kernel_gives_it(cuda):
    def program(wrap):
        function = wrap(operator.mul)
        return [function(cuda.vector(1).half() / 1024, torch.tensor(2.0 ** (17 + i % 4))) for i in CALLS]

    assert cuda.same(program, strict=True).stats.captures == 2


def test_a_cpu_scalar_in_the_state_or_drawn_at_random_is_uploaded(cuda):
    def program(wrap):
        heat, seen = torch.tensor(1.0), []
        function = wrap(lambda x: torch.where(x > heat, x * torch.rand(()), x / heat.sqrt()))
        for i in CALLS:
            heat.add_(0.5)
            seen.append(function(cuda.vector(i)))
        return seen

    assert cuda.same(program, strict=True).stats.captures == 2


def test_the_backward_of_a_changing_cpu_scalar_is_graphed_too(cuda):
    def program(wrap):
        net = cuda.net()
        function = wrap(lambda x, scale: net(x) * scale)
        for i in CALLS:
            function(cuda.rows(i), torch.tensor(1.0 + i)).sum().backward()
        return [p.grad for p in net.parameters()]

    assert cuda.same(program, strict=True, tolerance=1e-4).stats.captures == 2


def test_a_cpu_scalar_that_stays_costs_no_upload(cuda):
    function = graphtrack.capture(operator.mul)
    assert [function(cuda.vector(1), torch.tensor(2.0))[0].item() for _ in range(4)] == [2] * 4
    assert "on the host" not in function.explain().partition("steps:")[2].splitlines()[0]


@pytest.mark.parametrize("rows", [4, 1 << 14], ids=["staged", "in place"])
def test_a_pinned_batch_is_uploaded_with_no_wait(cuda, monkeypatch, rows):
    def step(batch):
        return batch.to("cuda", non_blocking=True).sum() + batch[1:, 2:].cuda(non_blocking=True).sum() * batch[0].cuda(
            non_blocking=True
        )

    batches = [torch.full((rows + 1, 8), float(i)).triu().pin_memory()[1:] for i in CALLS]
    function, waits = graphtrack.capture(step, strict=True), []
    results = [function(batch) for batch in batches[:8]]
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda.Stream, "synchronize", waits.append)
        patch.setattr(torch.cuda.Event, "synchronize", waits.append)
        before = function.stats.replays
        results += [function(batch) for batch in batches[8:]]
    assert (waits, function.stats.replays - before) == ([], 4)
    assert "3 uploads with no wait" in function.explain()
    torch.testing.assert_close(results, [*map(step, batches)])


def test_an_array_over_pinned_memory_is_read_after_a_queued_download(cuda):
    def program(wrap):
        function, host, seen = wrap(lambda array: torch.from_numpy(array).cuda() + 1), torch.zeros(8).pin_memory(), []
        array = host.numpy()[:4]
        for call in range(6):
            host.copy_(cuda.vector(call), non_blocking=True)
            seen.append(function(array))
        return seen

    cuda.same(program, strict=True)


@pytest.mark.parametrize("index", [..., 0], ids=["batch", "scalar"])
def test_an_upload_with_no_wait_comes_after_a_queued_download(cuda, index):
    def program(wrap):
        function, host, seen = wrap(lambda x: x.cuda(non_blocking=True) + 1), torch.zeros(8).pin_memory()[index], []
        for i in CALLS:
            host.copy_(cuda.vector(i)[index] * 2, non_blocking=True)
            seen.append(function(host))
        return seen

    cuda.same(program, strict=True)


def test_an_upload_of_rebound_state_comes_after_its_download(cuda):
    def program(wrap):
        state, seen = {}, []
        function = wrap(lambda: state["offloaded"].cuda() + 1)
        for i in CALLS:
            state["offloaded"] = (cuda.vector(i) * 2).to("cpu", non_blocking=True)
            seen.append(function())
        return seen

    cuda.same(program, strict=True)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_batch_may_be_refilled_where_eager_is_done_with_it(cuda, pinned):
    def step(x, y):
        return x.cuda(non_blocking=True) * (y.cuda() if pinned else (x + 1).cuda(non_blocking=True))

    def program(wrap):
        function, x = wrap(step), torch.zeros(8, pin_memory=pinned)
        return [function(x.fill_(i), torch.ones(8)) for i in CALLS]

    cuda.same(program, strict=True)


def test_rows_that_a_numpy_array_picks_share_one_graph(bench):
    def program(wrap):
        data, order = bench.rows(n=16), np.random.default_rng(0)
        function = wrap(lambda rows: data[rows].sum(0))
        return [function(order.permutation(16)[:4]) for _ in CALLS]

    assert bench.same(program, strict=True).stats.captures == 1


def test_a_call_under_a_device_context_is_graphed_for_that_device(cuda):
    def program(wrap):
        net, seen = cuda.net(), []
        function = wrap(lambda x: (net(x) + torch.tensor([1.0, 2.0]).to(x.device), torch.ones(2) * 2))
        for i in CALLS:
            x = cuda.rows(i)
            with torch.device(["cuda", "cpu"][i % 2]):
                seen.append(function(x))
                seen[-1][0].sum().backward()
        return seen, function(x), [p.grad for p in net.parameters()]

    assert cuda.same(program, strict=True, tolerance=1e-5).stats.replays >= 9


def test_a_check_stays_in_the_graph_under_a_device_context(bench):
    def step(x):
        if not (x >= 0).all():
            raise ValueError
        return x + torch.ones(8)

    function = graphtrack.capture(step, strict=True)
    with torch.device(bench.device):
        assert [function(bench.vector(i))[0].item() for i in range(4)] == [1, 2, 3, 4]
        with pytest.raises(ValueError, match=r"^$|check"):
            function(bench.vector(-1))
    assert function.stats.replays >= 3
