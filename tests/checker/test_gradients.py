"""`.grad` under graphs that hold a backward pass."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphtrack

from .programs import full, graphed, hazard

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")]


def network():
    torch.manual_seed(0)
    torch.cuda.current_blas_handle()
    net = nn.Linear(4, 2).cuda()
    return net, torch.optim.SGD(net.parameters(), lr=0.1)


def backward_of(net, x):
    return graphed(lambda: net(x).square().sum().backward())[0]


def give_zeros(net):
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)


@hazard("rebound", "`net.weight.grad`", "`net.bias.grad`", "net.zero_grad(set_to_none=bug)", "nothing can read")
def test_a_graphs_gradients_are_dropped(bug):
    (net, _), x = network(), full(1, 4)
    graph = backward_of(net, x)
    for _ in range(2):
        graph.replay()
        for parameter in (parameter for parameter in net.parameters() if parameter.grad is not None):
            parameter.data -= 0.1 * parameter.grad
        net.zero_grad(set_to_none=bug)
    return net.weight


def _kept_aside(bug, prepare):
    (net, optimizer), x = network(), full(1, 4)
    prepare(net)
    graph = backward_of(net, x)
    static = [parameter.grad for parameter in net.parameters()]
    for _ in range(2):
        optimizer.zero_grad()
        graph.replay()
        for parameter, gradient in zip(net.parameters(), static, strict=True):
            parameter.grad = None if bug else gradient.clone()
        optimizer.step()
    return net.weight


@hazard("rebound", "optimizer would miss", "`net.weight.grad`", "optimizer.step()", "`static[0]`")
def test_gradients_that_the_graph_assigns_are_kept_but_not_put_back(bug):
    return _kept_aside(bug, lambda net: None)


@hazard("rebound", "optimizer would miss", "`net.weight.grad`")
def test_gradients_that_the_graph_adds_to_are_kept_but_not_put_back(bug):
    return _kept_aside(bug, give_zeros)


@hazard("rebound", "optimizer would miss", "`graphs[2]`")
def test_each_batch_size_has_gradients_of_its_own(bug):
    (net, optimizer), graphs, static = network(), {}, {}
    inputs = {size: full(1, 4 * size).view(size, 4) for size in (2, 1)}
    for size, x in inputs.items():
        optimizer.zero_grad()
        graphs[size] = backward_of(net, x)
        static[size] = [parameter.grad for parameter in net.parameters()]
    for size in (1, 2):
        graphs[size].replay()
        for parameter, gradient in zip(net.parameters(), static[size], strict=True):
            parameter.grad = parameter.grad if bug else parameter.grad.copy_(gradient)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return net.weight


@hazard("overwritten", "`net.", ".grad` is a graph's own buffer", "added to itself", "sum().backward()")
def test_a_graphed_callables_buffer_becomes_the_gradient(bug):
    net, _ = network()
    torch.cuda.make_graphed_callables(net, (full(1, 4),))
    if not bug:
        give_zeros(net)
    for value in (1, 2):
        net(full(value, 4)).sum().backward()
    return net.weight.grad


@pytest.mark.parametrize("add", [torch.add, lambda total, term: torch._foreach_add_([total], [term])])
def test_the_program_takes_a_buffer_for_the_gradient_and_adds_to_it(add):
    (net, _), x = network(), full(1, 4)
    with graphtrack.track():
        graph, (static,) = graphed(lambda: torch.autograd.grad(net(x).sum(), net.weight))
        graph.replay()
        net.weight.grad = static.clone()
        graph.replay()
        add(net.weight.grad, static)
        net.weight.grad = static
        graph.replay()
        with pytest.raises(graphtrack.HazardError, match=r"`net\.weight\.grad` is a graph's own buffer"):
            add(net.weight.grad, static)


@hazard("overwritten", "`net.weight.grad` is the buffer of", "wrote over the gradient before it")
def test_replays_are_meant_to_add_up(bug):
    (net, optimizer), x = network(), full(1, 4)
    if not bug:
        give_zeros(net)
    graph = backward_of(net, x)
    optimizer.zero_grad(set_to_none=False)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
    nn.utils.clip_grad_norm_(net.parameters(), 100)
    optimizer.step()
    return net.weight


@hazard("overwritten", "`net.weight.grad` is the buffer of")
def test_a_replay_is_meant_to_add_to_an_eager_pass(bug):
    (net, optimizer), x = network(), full(1, 4)
    if not bug:
        give_zeros(net)
    graph = backward_of(net, x)
    optimizer.zero_grad(set_to_none=False)
    net(full(2, 4)).sum().backward()
    graph.replay()
    optimizer.step()
    return net.weight


@hazard("overwritten", "`net.weight.grad` is the buffer of", "step.replay()")
def test_replays_are_meant_to_add_up_for_a_captured_step(bug):
    (net, optimizer), x = network(), full(1, 4)
    graph = backward_of(net, x)
    step, _ = graphed(lambda: (optimizer.step(), optimizer.zero_grad(set_to_none=False)))
    for _ in range(2):
        for _ in range(2 if bug else 1):
            graph.replay()
        step.replay()
    return net.weight


@hazard("rebound", ".grad` no longer holds", "`first[")
def test_a_captured_step_reads_gradients_that_eager_passes_have_replaced(bug):
    (net, optimizer), x = network(), full(1, 4)
    net(x).sum().backward()
    first = [parameter.grad for parameter in net.parameters()]
    step, _ = graphed(optimizer.step)
    optimizer.zero_grad(set_to_none=bug)
    net(2 * x).sum().backward()
    step.replay()
    return net.weight, first


def test_an_eager_step_may_come_between_those_of_two_graphs():
    (net, optimizer), (expected, eager), x = network(), network(), full(1, 4)
    with graphtrack.track():
        graphs = backward_of(net, x), graphed(optimizer.step)[0]
        for model, stepper in ((net, optimizer), (expected, eager), (expected, eager)):
            stepper.zero_grad()
            model(x).square().sum().backward()
            stepper.step()
        for graph in graphs:
            graph.replay()
    assert_close(net.weight, expected.weight)


def test_replays_may_warm_up_or_be_added_up_by_the_program():
    (net, optimizer), x = network(), full(1, 4)
    with graphtrack.track():
        graph, totals = backward_of(net, x), [torch.zeros_like(parameter) for parameter in net.parameters()]
        for _ in range(3):
            graph.replay()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            graph.replay()
            torch._foreach_add_(totals, [parameter.grad for parameter in net.parameters()])
        optimizer.step()
    assert_close(totals[0], 2 * net.weight.grad)


def test_gradients_that_a_graph_computes_in_passing_may_be_dropped():
    (critic, critic_optimizer), x = network(), full(1, 4).requires_grad_()
    expected = copy.deepcopy(critic)
    with graphtrack.track():
        graph = backward_of(critic, x)
        for _ in range(2):
            graph.replay()
            for net, optimizer in ((critic, critic_optimizer), (expected, torch.optim.SGD(expected.parameters(), 0.1))):
                optimizer.zero_grad()
                net(full(2, 4)).sum().backward()
                optimizer.step()
    assert_close(critic.weight, expected.weight)


@pytest.mark.parametrize("graphs", [1, 2])
def test_gradients_may_be_dropped_if_a_graph_steps(graphs):
    (net, optimizer), (expected, eager), x = network(), network(), full(1, 4)
    with graphtrack.track():
        if graphs == 1:
            steps = [graphed(lambda: (net(x).square().sum().backward(), optimizer.step()))[0]]
        else:
            steps = [first := backward_of(net, x), graphed(optimizer.step, pool=first.pool())[0]]
        for _ in range(2):
            optimizer.zero_grad()
            for graph in steps:
                graph.replay()
            eager.zero_grad()
            expected(x).square().sum().backward()
            eager.step()
    assert_close(net.weight, expected.weight)


def test_an_output_may_be_added_to_itself():
    x = full(1)
    with graphtrack.track():
        graph, y = graphed(lambda: x + 1)
        graph.replay()
        y += y
    assert_close(y, full(4))


def test_watching_the_steps_is_no_stale_hook_and_no_obstacle():
    (net, optimizer), (expected, eager), x = network(), network(), full(1, 4)
    give_zeros(net)
    with graphtrack.track(stale=True):
        step, _ = graphed(optimizer.step)
        backward, wrapped = backward_of(net, x), graphtrack.capture(optimizer.step, strict=True)
        for take_step in (step.replay, *[wrapped] * 4):
            optimizer.zero_grad(set_to_none=False)
            backward.replay()
            take_step()
            eager.zero_grad()
            expected(x).square().sum().backward()
            eager.step()
    assert wrapped.stats.replays > 0
    assert_close(net.weight, expected.weight)
