"""Whoever holds a parameter's `AccumulateGrad` node relies on its hooks, during a capture and after it."""

import pytest
import torch
from torch import nn

STEPS = range(5)
HOOKS = ["before the node", "after the node", "on the leaf", "after accumulating"]


def halve_gradients(weight, where):
    """Returns the leaf's node, which keeps its hooks for as long as it is held."""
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
    return node


@pytest.mark.parametrize("where", HOOKS)
def test_a_whole_step_runs_the_hooks_of_a_held_accumulator_and_leaves_them_in_place(bench, where):
    def program(wrap):
        node = halve_gradients(weight := bench.vector().requires_grad_(), where)

        def step(x):
            weight.grad = None
            (weight * x).sin().sum().backward()
            return weight.grad + 0

        wrapped = wrap(step)
        seen = [wrapped(bench.vector(i)) for i in STEPS]
        assert torch.autograd.graph.get_gradient_edge(weight).node is node
        return seen, step(bench.vector(9))

    bench.same(program)


@pytest.mark.filterwarnings("ignore:.*is split, but:graphtrack.GraphtrackWarning")
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("where", HOOKS)
def test_a_backward_inside_runs_the_hooks_of_a_leaf_that_is_passed_in(bench, where, split):
    def step(weight, x):
        weight.grad = None
        if split:
            print(end="")
        (weight * x).sin().sum().backward()
        return weight.grad + 0

    def program(wrap):
        node, wrapped = halve_gradients(weight := bench.vector().requires_grad_(), where), wrap(step)
        seen = [wrapped(weight, bench.vector(i)) for i in range(10)]
        assert torch.autograd.graph.get_gradient_edge(weight).node is node
        return seen

    bench.same(program)


@pytest.mark.parametrize("passed", [False, True], ids=["state", "argument"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("since", [0, 5])
def test_a_gradient_taken_inside_goes_through_its_leafs_hook(bench, since, create_graph, passed):
    def program(wrap):
        weight, seen = bench.vector().requires_grad_(), []

        @wrap
        def slope(x, given):
            leaf = weight if given is None else given
            return torch.autograd.grad((leaf * x).sin().sum(), leaf, create_graph=create_graph)[0]

        for i in range(10):
            if i == since:
                weight.register_hook(lambda grad: grad / 2)
            seen.append(slope(bench.vector(i), weight if passed else None))
        return seen

    bench.same_eagerly(program, "which has a hook") if create_graph else bench.same(program)


def test_a_hook_on_another_leaf_does_not_hinder_a_gradient_taken_inside(bench):
    def program(wrap):
        weight = bench.vector().requires_grad_()
        weight.register_hook(lambda grad: grad / 2)
        force = wrap(lambda x: torch.autograd.grad((weight * x).sin().sum(), x, create_graph=True)[0])
        return [(force(bench.vector(i).requires_grad_()).sum().backward(), weight.grad + 0) for i in STEPS]

    bench.same(program, tolerance=1e-5)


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
