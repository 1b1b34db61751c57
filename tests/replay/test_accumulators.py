"""Whoever holds a parameter's `AccumulateGrad` node relies on its hooks, during a capture and after it."""

import pytest
import torch
from torch import nn

STEPS = range(5)


@pytest.mark.parametrize("where", ["before the node", "after the node", "on the leaf", "after accumulating"])
def test_a_whole_step_runs_the_hooks_of_a_held_accumulator_and_leaves_them_in_place(bench, where):
    def program(wrap):
        weight = bench.vector().requires_grad_()
        node = torch.autograd.graph.get_gradient_edge(weight).node

        def halve(*args):
            weight.grad.div_(2)

        register, hook = {
            "before the node": (node.register_prehook, lambda grads: (grads[0] / 2,)),
            "after the node": (node.register_hook, halve),
            "on the leaf": (weight.register_hook, lambda grad: grad / 2),
            "after accumulating": (weight.register_post_accumulate_grad_hook, halve),
        }[where]
        register(hook)

        def step(x):
            weight.grad = None
            (weight * x).sin().sum().backward()
            return weight.grad + 0

        wrapped = wrap(step)
        seen = [wrapped(bench.vector(i)) for i in STEPS]
        assert torch.autograd.graph.get_gradient_edge(weight).node is node
        return seen, step(bench.vector(9))

    bench.same(program)


def test_a_step_that_freezes_a_leaf_with_a_held_accumulator_is_refused(bench):
    def program(wrap):
        weight, seen = bench.vector(), []

        @wrap
        def step(x):
            weight.grad = None
            (loss := (weight * x).sum()).backward()
            weight.requires_grad_(False)
            return loss

        for i in STEPS:
            weight.requires_grad_()
            seen += step(bench.vector(i)), weight.requires_grad
        return seen

    bench.same_eagerly(program, "requires_grad")


def _data_parallel(bench):
    def halve(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    model = nn.parallel.DistributedDataParallel(bench.net())
    model.register_comm_hook(None, halve)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def _train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()
    return [parameter + 0 for parameter in model.parameters()]


@pytest.mark.usefixtures("fake_group")
def test_a_step_that_calls_distributed_data_parallel_still_reduces_its_gradients(bench):
    def program(wrap):
        (model, optimizer), step = _data_parallel(bench), wrap(_train)
        return [step(model, optimizer, bench.rows(i)) for i in STEPS]

    bench.same_eagerly(program, "DistributedDataParallel")


@pytest.mark.usefixtures("fake_group")
def test_distributed_data_parallel_still_reduces_after_its_module_was_trained_in_a_graph(bench):
    def program(wrap):
        model, optimizer = _data_parallel(bench)
        local = wrap(lambda x, module=model.module: _train(module, optimizer, x)[0].detach())
        return [local(bench.rows(i)) for i in STEPS], [_train(model, optimizer, bench.rows(i)) for i in STEPS]

    bench.same(program)
