"""Storages that get other memory, or share theirs, with no op that says so."""

import copy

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
            y = torch.ones_like(weight)
            resize(weight, NBYTES)
            y += weight.copy_(x * 3) + x.sin()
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


@pytest.mark.parametrize("sizes", [(4096, NBYTES), (0, NBYTES)], ids=str)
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


def test_making_sure_of_a_size_is_graphed(bench, resize):
    def program(wrap):
        state = bench.vector()

        def step(x):
            resize(state, NBYTES)
            return state.add_(x) * 2

        return with_bystanders(bench, wrap(step)), state

    bench.same(program, strict=True)


def test_a_release_that_had_nothing_to_do_in_the_capture(bench, resize):
    def program(wrap):
        weight = released(bench.vector())
        function = wrap(lambda x: (resize(weight, 0) is None, x * 2)[1])
        seen = with_bystanders(bench, function)
        resize(weight, NBYTES)
        return seen, function(bench.vector()), weight.untyped_storage().nbytes()

    bench.same(program)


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
        function = wrap(lambda x, other: x * len(other))
        return [function(bench.vector(i), released(bench.vector(n=n))) for n in (3, 4, 5) for i in CALLS]

    bench.same(program, strict=True)


def test_an_argument_that_was_copied_and_now_has_no_memory(bench):
    def program(wrap):
        function, offloaded = wrap(lambda x, other: x + torch.ones_like(other)), released(bench.vector())
        others = [*map(bench.vector, CALLS), *[offloaded] * 4]
        return [function(bench.vector(i), other) for i, other in enumerate(others)]

    bench.same(program)


def test_a_result_with_no_memory(bench):
    def program(wrap):
        function = wrap(lambda x: (x + 1, released(x * 2)))
        return [(y, z.untyped_storage().nbytes()) for y, z in map(function, map(bench.vector, CALLS))]

    bench.same_eagerly(program, r"the storage of `result\[1\]` has been released")


def test_a_result_whose_storage_no_op_has_seen(bench):
    def program(wrap):
        function = wrap(lambda x: torch.from_dlpack(x * 2))
        return [function(bench.vector(i)) for i in CALLS]

    bench.same_eagerly(program, "DLPack|changes by itself")


def test_a_deep_copy_with_no_bytes_is_graphed(bench):
    config = {"scale": 2, "nothing": bench.vector(n=0)}
    bench.same(lambda wrap: with_bystanders(bench, wrap(lambda x: x * copy.deepcopy(config)["scale"])), strict=True)


def gradients(bench, forward, leaf):
    return with_bystanders(bench, lambda x: torch.autograd.grad(forward(x).sum(), leaf))


def squaring(nbytes, *, on_ctx):
    """Its backward resizes the activation once it has read it."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            h = x * 2
            setattr(ctx, "h", h) if on_ctx else ctx.save_for_backward(h)
            return h * h

        @staticmethod
        def backward(ctx, grad):
            h = ctx.h if on_ctx else ctx.saved_tensors[0]
            grad = grad * h * 4
            h.untyped_storage().resize_(nbytes)
            return grad

    return Square.apply


@pytest.mark.parametrize("on_ctx", [False, True])
def test_a_custom_backward_may_free_its_activation(bench, on_ctx):
    def program(wrap):
        square, leaf = squaring(0, on_ctx=on_ctx), bench.vector().requires_grad_()
        return gradients(bench, wrap(lambda x: square(x * leaf)), leaf)

    bench.same(program)


def test_a_custom_backward_that_grows_its_activation_is_an_error(bench):
    square, leaf = squaring(4096, on_ctx=True), bench.vector().requires_grad_()
    with pytest.raises(graphtrack.GraphtrackError, match="grows a saved tensor's storage"):
        gradients(bench, graphtrack.capture(lambda x: square(x * leaf)), leaf)


def test_a_forward_that_releases_a_weight_which_it_has_saved(bench):
    def program(wrap):
        weight, leaf = released(bench.vector()), bench.vector().requires_grad_()

        def gather():
            weight.untyped_storage().resize_(NBYTES)
            weight.data.fill_(3)

        @wrap
        def forward(x):
            gather()
            y = (x + leaf) * weight
            released(weight)
            return y

        def step(x):
            y = forward(x)
            gather()
            return torch.autograd.grad(y.sum(), leaf), released(weight) is None

        return with_bystanders(bench, step)

    bench.same_eagerly(program, "releases the storage of `weight`, which it has saved")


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
