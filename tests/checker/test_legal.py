"""Programs that are right, however they look. Each must run in silence and compute what eager does."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphtrack

from .programs import N, full, graphed

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def tracker():
    torch.cuda.current_blas_handle()  # these programs do not warm up, and cuBLAS cannot start inside a capture
    with graphtrack.track() as tracker:
        yield tracker
    assert not tracker.hazards
    assert tracker.liveness().recording.captures


def alias_of(tensor):
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).cuda()


@pytest.mark.parametrize("leftover", ["deleted", None, "empty"])
def test_a_name_may_go_while_something_else_keeps_the_memory(leftover):
    state = types.SimpleNamespace(w=full(2))
    graph, y = graphed(lambda: state.w + 1)
    keeper = state.w[:0]
    del state.w
    if leftover != "deleted":
        state.w = leftover and torch.empty(0)
    graph.replay()
    assert_close((y, keeper), (full(3), full(0, 0)))


def test_a_variable_may_be_reused():
    x = full(1)
    static = x

    def step():
        return x + 1

    graph, y = graphed(step)
    x = full(5)
    graph.replay()
    assert_close(y, static + 1)


def test_a_second_name_that_the_captured_code_never_used_may_be_rebound():
    runner = types.SimpleNamespace(static=full(1))
    runner.latest, history = runner.static, [runner.static]
    graph, y = graphed(lambda: runner.static + 1)
    runner.latest = history[0] = full(5)
    graph.replay()
    assert_close(y, full(2))


def test_a_slot_may_hold_each_new_batch_while_it_is_copied_into_the_captured_one():
    runner = types.SimpleNamespace(batch=full(0))
    static = runner.batch
    graph, y = graphed(lambda: runner.batch + 1)
    for value in range(3):
        runner.batch = full(value)
        static.copy_(runner.batch.clone())
        graph.replay()
        assert_close(y, full(value + 1))


def test_a_request_may_take_the_id_of_the_dict_that_was_captured():
    static = full(0)

    def capture():
        inputs = {"x": static}
        return graphed(lambda: inputs["x"] + 1)

    graph, y = capture()
    requests = [{"x": full(4)} for _ in range(100)]
    static.fill_(requests[0]["x"][0].item())
    graph.replay()
    assert_close(y, full(5))


def test_an_entry_elsewhere_that_shares_the_captured_name_may_be_rebound():
    state = types.SimpleNamespace(x=full(1))
    state.log = {"x": state.x}
    graph, y = graphed(lambda: state.x + 1)
    for value in (full(5), 1.5):
        state.log["x"] = value
        graph.replay()
    assert_close(y, full(2))


def test_a_name_that_only_an_uncalled_method_uses_may_be_rebound():
    class Runner:
        def sum(self):
            return self.latest.sum()

    runner = Runner()
    runner.latest = runner.static = full(1)
    graph, y = graphed(lambda: runner.static.sum())
    runner.latest = full(2)
    graph.replay()
    assert y.item() == N


def test_a_new_key_may_take_the_id_of_a_dead_one():
    class Request:
        pass

    static, request = full(1), Request()
    state = types.SimpleNamespace(inputs={request: static})
    graph, y = graphed(lambda: next(iter(state.inputs.values())) + 1)
    state.inputs.clear()
    del request
    state.inputs.update({Request(): full(5) for _ in range(100)})
    graph.replay()
    assert_close(y, static + 1)


def test_a_slot_may_hold_a_number_that_the_program_fills_the_captured_tensor_with():
    state = types.SimpleNamespace(length=full(1))
    static = state.length
    graph, y = graphed(lambda: state.length + 1)
    state.length = 7
    static.fill_(state.length)
    graph.replay()
    assert_close(y, full(8))


def test_the_captured_code_may_rebind_a_slot_itself():
    static = full(1)
    pipeline = types.SimpleNamespace(hidden=static)

    def step():
        pipeline.hidden = pipeline.hidden * 2

    graph, _ = graphed(step)
    for _ in range(2):
        graph.replay()
    assert_close(pipeline.hidden, static * 2)


def test_a_slot_for_an_output_may_be_rebound():
    state, x = types.SimpleNamespace(), full(1)
    graph, _ = graphed(lambda: setattr(state, "out", (x + 1).relu_()))
    static = state.out
    state.out = full(9)
    graph.replay()
    assert_close(static, full(2))


def test_a_tensor_whose_shape_alone_is_used_may_die():
    state = types.SimpleNamespace(template=full(1), empty=full(1, 0), scalar=torch.tensor(2.0).pin_memory())
    graph, y = graphed(lambda: torch.cat([torch.ones_like(state.template[:]) * state.scalar, state.empty]))
    del state.template, state.empty, state.scalar
    graph.replay()
    assert_close(y, full(2))


def test_work_on_the_host_and_pinned_temporaries_are_not_hazards():
    x = full(1)
    graph, y = graphed(lambda: x * torch.ones(2).sum() + torch.ones(N, pin_memory=True).to("cuda", non_blocking=True))
    graph.replay()
    assert_close(y, full(3))


@pytest.mark.parametrize("shared", [True, False])
def test_a_block_between_two_graphs_needs_no_tensor(shared):
    x = full(1)
    first, hidden = graphed(lambda: x + 1)
    second, y = graphed(lambda: hidden * 2, pool=first.pool() if shared else None)
    hidden = None
    for _ in range(2):
        first.replay()
        second.replay()
    assert_close(y, full(4))


def test_an_overwritten_output_may_be_ignored_looked_at_or_refilled():
    x = full(1)
    first, _ = graphed(lambda: (x * 5).sum())
    second, y = graphed(lambda: x + 1, pool=first.pool())
    second.replay()
    kept = y.clone()
    first.replay()
    assert torch.zeros_like(y[1:].view(-1, 1).detach()).shape == (N - 1, 1)
    for refill in (lambda: y.copy_(kept), lambda: torch.add(x, 1, out=y), lambda: graphtrack.copy_many([y], [kept])):
        first.replay()
        refill()
        assert_close(y, full(2))


def test_a_buffer_that_an_unseen_kernel_fills_may_lie_over_a_temporary():
    x = full(1)

    def step():
        total, out = (x * 5).sum(), torch.empty(N, device="cuda")
        with torch._C._DisableTorchDispatch():
            out.copy_(x)
            made = x + 2
        return (out + total).sum(), out, made

    graph, (_, out, made) = graphed(step)
    for _ in range(2):
        graph.replay()
        assert_close((out.mul_(2), made.mul_(2)), (full(2), full(6)))


def test_padding_that_nobody_wrote_may_be_read():
    x = full(1)

    def step():
        total, padded = (x * 5).sum(), torch.empty(N, device="cuda")
        padded[:8] = total
        return padded.clone()[:8]

    graph, y = graphed(step)
    graph.replay()
    assert_close(y, full(5 * N, 8))


def test_a_graph_may_be_reset_and_captured_again():
    graph, state = torch.cuda.CUDAGraph(), types.SimpleNamespace()
    for value in range(2):
        state.w = full(value)
        with torch.cuda.graph(graph):
            y = state.w + 1
        graph.replay()
        assert_close(y, full(value + 1))
        graph.reset()


@pytest.mark.parametrize("keeps", ["outputs", "aliases"])
@torch.inference_mode()
def test_a_runner_with_eight_batch_sizes_in_one_pool(keeps):
    model, pool, graphs = mlp(), torch.cuda.graph_pool_handle(), {}
    inputs, context = torch.zeros(128, 16, device="cuda"), types.SimpleNamespace()
    for size in (128, 64, 32, 16, 8, 4, 2, 1):
        context.x, context.bias = inputs[:size], torch.ones(size, 1, device="cuda")
        graph, y = graphed(lambda: model(context.x) + context.bias, pool=pool)
        graphs[size] = graph, y if keeps == "outputs" else alias_of(y), context.bias
        del y
    for size in (4, 128, 1, 64, 4, 2, 32, 8, 16, 128):
        x = torch.randn(size, 16, device="cuda")
        inputs[:size] = x
        graphs[size][0].replay()
        assert_close(graphs[size][1], model(x) + 1)


@torch.no_grad()
def test_pieces_of_a_model_with_eager_ops_between_them():
    model, pool, plans = mlp(), torch.cuda.graph_pool_handle(), {}
    inputs = torch.zeros(16, 16, device="cuda")

    def capture(size):
        first, (query, mixed) = graphed(lambda: (h := model(inputs[:size]), torch.empty_like(h)), pool=pool)
        torch.cumsum(query, 0, out=mixed)  # engines run on through the capture, with values that mean nothing
        second, y = graphed(lambda: model(mixed), pool=pool)
        y.sum()
        return first, second, alias_of(query), alias_of(mixed), alias_of(y)

    for size in (16, 8, 4):
        plans[size] = capture(size)
    for size in (4, 16, 8, 4):
        first, second, query, mixed, y = plans[size]
        inputs.normal_()
        first.replay()
        torch.cumsum(query, 0, out=mixed)
        second.replay()
        assert_close(y, model(model(inputs[:size]).cumsum(0)))


def train(model, parameters, steps=4):
    optimizer, losses = torch.optim.SGD(parameters, lr=0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(torch.full((4, 16), step / 4, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_make_graphed_callables():
    model = mlp()
    expected = copy.deepcopy(model)
    samples = (torch.ones(4, 16, device="cuda"),), (torch.ones(4, 32, device="cuda", requires_grad=True),)
    first, second = torch.cuda.make_graphed_callables((model[:2], model[2]), samples)
    assert_close(train(lambda x: second(first(x)), model.parameters()), train(expected, expected.parameters()))


def test_a_whole_training_step():
    model, x = mlp(), torch.ones(4, 16, device="cuda")
    models = model, copy.deepcopy(model)
    optimizers = [torch.optim.Adam(each.parameters(), capturable=True) for each in models]

    def step(index):
        optimizers[index].zero_grad()
        models[index](x).square().mean().backward()
        optimizers[index].step()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(0), step(1)
    torch.cuda.synchronize()
    graph, _ = graphed(lambda: step(0))
    for _ in range(2):
        graph.replay()
        step(1)
    assert_close(*([(p, p.grad) for p in each.parameters()] for each in models))


def test_reduce_overhead_in_inference_and_in_training(tracker):
    model = mlp()
    expected, compiled = copy.deepcopy(model), torch.compile(model, mode="reduce-overhead")
    try:
        with torch.no_grad():
            stale = []  # which the graph trees invalidate
            for _ in range(4):
                x = torch.randn(4, 16, device="cuda")
                stale.append(compiled(x))
                assert_close(stale[-1], expected(x))
        assert_close(train(compiled, model.parameters()), train(expected, expected.parameters()))
        recording = tracker.liveness().recording
        assert sum(capture.replays > 0 for capture in recording.captures) == 3
        assert any(op.name.startswith("triton.") for op in recording.ops)
    finally:
        torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:Tensordict is registered")
def test_tensordicts_cuda_graph_module():
    modules = pytest.importorskip("tensordict.nn")
    model = mlp().requires_grad_(False)
    wrapped = modules.CudaGraphModule(lambda x: model(x))
    for _ in range(5):
        x = torch.randn(4, 16, device="cuda")
        assert_close(wrapped(x), model(x))


def test_graphtracks_own_capture(tracker):
    model = mlp()
    expected, wrapped = copy.deepcopy(model), graphtrack.capture(model)
    with torch.no_grad():
        for size in (4, 4, 8, 8, 4, 8, 4):
            x = torch.randn(size, 16, device="cuda")
            assert_close(wrapped(x), expected(x))
    assert_close(train(wrapped, model.parameters()), train(expected, expected.parameters()))
    assert wrapped.stats.replays >= 6
    assert tracker.peak_pool_nbytes > 0
