"""Storages that get other memory, or share theirs, with no op that says so."""

import pytest
import torch
import torch._inductor.inductor_prims

import graphtrack

CALLS = range(6)
NBYTES = 32  # of `bench.vector()`


@pytest.fixture(params=["method", "operator"])
def resize(request):
    if request.param == "method":
        return lambda tensor, nbytes: tensor.untyped_storage().resize_(nbytes)
    return torch.ops.inductor.resize_storage_bytes_


def released(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def with_bystanders(bench, call):
    """Tensors that get the memory which a call has given back, and show a stale write to it."""
    return [(call(bench.vector(i)), [bench.vector(100) for _ in range(8)]) for i in CALLS]


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_weight_that_has_memory_only_during_the_call_is_graphed(bench, resize, is_argument):
    def program(wrap):
        weight = released(bench.vector())

        def gather(x, weight=weight):
            resize(weight, NBYTES)
            y = weight.copy_(x * 3) + x.sin()
            resize(weight, 0)
            return y * y.cos()

        gather = wrap(gather)
        seen = with_bystanders(bench, lambda x: gather(x, weight) if is_argument else gather(x))
        return seen, weight.untyped_storage().nbytes()

    bench.same(program)


def test_the_calls_own_storages_may_be_resized(bench, resize):
    def function(x):
        y, grown = x * 2, x * 3
        z = y + 1
        resize(y, 0)
        w = z * 2
        resize(y, NBYTES), resize(grown, 4096)
        return y.copy_(w) + z + grown

    bench.same(lambda wrap: with_bystanders(bench, wrap(function)))


@pytest.mark.parametrize("sizes", [(NBYTES,), (4096, NBYTES), (0, NBYTES)], ids=str)
def test_resizing_state_loses_none_of_it(bench, resize, sizes):
    def program(wrap):
        state = bench.vector()

        def step(x):
            y = state + x
            for nbytes in sizes:
                resize(state, nbytes)
            return state.copy_(y) * 2

        return with_bystanders(bench, wrap(step)), state

    _, message = bench.same_eagerly(program, "resizes the storage of `state`")
    assert "test_storages.py:" in message


def test_a_weight_that_the_call_leaves_gathered(bench, resize):
    def program(wrap):
        weight = bench.vector()

        def gather(x):
            resize(weight, NBYTES)
            return weight.copy_(x * 3) + x

        gather = wrap(gather)
        return with_bystanders(bench, lambda x: (released(weight) is None, gather(x), weight.clone()))

    bench.same_eagerly(program, "resizes the storage of `weight`")


def test_a_capture_that_fails_empties_what_it_has_borrowed(bench, resize):
    weight = released(bench.vector())

    @graphtrack.capture(strict=True)
    def gather(x):
        resize(weight, NBYTES)
        total = weight.copy_(x).sum().item()
        resize(weight, 0)
        return x * total

    gather(bench.vector())
    with pytest.raises(graphtrack.UncapturableError, match="on the host"):
        gather(bench.vector())
    assert not weight.untyped_storage().nbytes()


def test_an_argument_with_no_memory_is_not_read(bench):
    def program(wrap):
        offloaded = released(bench.vector())
        function = wrap(lambda x, other: x * len(other))
        return [function(bench.vector(i), offloaded) for i in CALLS]

    bench.same(program)


def test_moving_a_result_to_shared_memory(bench):
    def program(wrap):
        function = wrap(lambda x: (x * 2).share_memory_())
        return [(y := function(bench.vector(i)), y.is_shared()) for i in CALLS]

    if bench.device.type == "cpu":
        bench.same_eagerly(program, "shared memory")
    else:
        bench.same(program)  # it does nothing there


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_lazy_clone_of_state_keeps_its_values(bench, count, is_argument):
    def program(wrap):
        state = [bench.vector(i) for i in range(count)]
        step = wrap(lambda x, tensors=state: sum(tensor.add_(x) for tensor in tensors))
        arguments = (bench.vector(), state) if is_argument else (bench.vector(),)
        before = [step(*arguments) for _ in CALLS]
        clone = torch._lazy_clone(state[-1])
        return before, [step(*arguments) for _ in CALLS], clone, state

    bench.same(program, shared=["tensors"])
