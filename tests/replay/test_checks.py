"""A check that only raises fails in the call that broke it, and what it protects does no harm."""

import contextlib
import types

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical

import graphtrack


def outcomes(function, inputs):
    seen = []
    for x in inputs:
        try:
            seen.append(function(x))
        except (ValueError, IndexError, AssertionError, RuntimeError) as error:
            seen.append(sum(map(ord, type(error).__name__)))
    return seen


def plain(source):
    """A function whose `assert` pytest has not rewritten."""
    exec(compile(source, __file__, "exec"), names := {})
    return names["function"]


def one_bad(bench, bad=torch.nan):
    return [bench.vector(i) for i in (1, 2, 3, bad, 4, 5)]


def test_an_assert_raises_its_own_error_in_the_call_that_fails_it(bench):
    function = plain("def function(x):\n assert (x > 0).all(), 'negative'\n return x.log()")
    wrapper = bench.same(lambda wrap: outcomes(wrap(function), one_bad(bench, -9)), strict=True)
    with pytest.raises(AssertionError) as caught:
        wrapper(bench.vector(-9))
    assert caught.value.args == ("negative",)


@pytest.mark.parametrize(
    "look_up", [lambda t, i: t[i], lambda t, i: t.gather(0, i), lambda t, i: t.clone().index_add_(0, i, t[:1])]
)
def test_a_check_protects_an_index(bench, look_up):
    table = bench.vector()

    def function(i):
        if (i >= 8).any():
            raise IndexError
        return look_up(table, i)

    ids = [torch.tensor([i], device=bench.device) for i in (0, 1, 2, 99, 3)]
    bench.same(lambda wrap: outcomes(wrap(function), ids), strict=True)


def test_what_a_failing_call_did_before_its_check_is_done(bench):
    def program(wrap):
        held = types.SimpleNamespace(before=None, after=None)

        def function(x):
            held.before = x + torch.rand_like(x) if x.is_cuda else x + 1
            if x.isnan().any():
                raise ValueError
            held.after = x + torch.rand_like(x)
            return x * 2

        wrapped = wrap(function)
        return [(outcomes(wrapped, [x]), held.before, held.after) for x in one_bad(bench)]

    bench.same(program, strict=True)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
@pytest.mark.parametrize("writes", [False, True])
def test_a_context_manager_can_swallow_a_failed_check(bench, writes):
    def program(wrap):
        count = bench.vector()

        def function(x):
            count.add_(1) if writes else None
            with contextlib.suppress(ValueError), torch.no_grad():
                if (x < 0).any():
                    raise ValueError
                return x.sqrt()
            return x * 0

        return outcomes(wrap(function), one_bad(bench, -9)), count

    bench.same(program, graphed=not writes)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
def test_a_check_that_fails_and_is_swallowed_in_the_capture_does_not_fix_the_path(bench):
    def function(x):
        with contextlib.suppress(ValueError):
            if (x < 0).any():
                raise ValueError
            return x.sqrt()
        return x * 0

    bench.same(lambda wrap: [*map(wrap(function), map(bench.vector, (-9, -9, -9, 1, -9)))], graphed=False)


def test_a_write_on_the_device_stands_when_a_later_check_of_a_cpu_tensor_fails(cuda):
    def program(wrap):
        count = cuda.vector()

        def function(sizes):
            count.add_(1)
            if (sizes < 0).any():
                raise ValueError
            return count * 2

        return outcomes(wrap(function), [x.cpu() for x in one_bad(cuda, -9)]), count

    cuda.same_eagerly(program, "after a write to state on the device")


def test_a_check_after_a_write_raises_a_class_that_it_finds_in_an_attribute(bench):
    def program(wrap):
        count, errors = bench.vector(), types.SimpleNamespace(Bad=IndexError)

        def function(x):
            count.add_(1)
            if (x < 0).any():
                raise errors.Bad
            return x * 2

        return outcomes(wrap(function), one_bad(bench, -9)), count

    bench.same_eagerly(program, "could not make its error")


def test_a_call_that_fails_a_check_after_a_write_draws_no_later_numbers(bench):
    def program(wrap):
        count = bench.vector()

        def function(x):
            count.add_(1)
            if (x < 0).any():
                raise ValueError
            return x + torch.rand_like(x)

        return outcomes(wrap(function), one_bad(bench, -9)), count

    bench.same(program, strict=True)


def test_a_step_that_fails_a_librarys_check_leaves_the_weights_alone(bench):
    def program(wrap):
        net = bench.net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)

        def step(x):
            optimizer.zero_grad(set_to_none=False)
            net(x).square().mean().backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
            return net[0].weight.sum().detach()

        inputs = [bench.vector(i) for i in (1, 2, 3, 4, 5, torch.nan, 6, 7)]
        return outcomes(wrap(step), inputs), [*net.parameters()]

    bench.same(program, strict=True)


def test_writes_between_two_checks_stand_only_if_the_first_passed(bench):
    def program(wrap):
        counts = [bench.vector() for _ in range(3)]

        def function(x):
            with torch.no_grad():
                counts[0].add_(1)
                policy = Categorical(logits=x, validate_args=True)
                counts[1].add_(1)
                log_prob = policy.log_prob(x[:1].long())
                counts[2].add_(1)
                return log_prob

        return outcomes(wrap(function), [bench.vector(i) for i in (1, 2, 3, torch.nan, 99, 4)]), counts

    bench.same(program, strict=True)


@pytest.mark.parametrize("kind", [Categorical, Bernoulli])
def test_no_sample_is_drawn_from_parameters_that_failed_their_check(bench, kind):
    def function(x):
        return kind(logits=x, validate_args=True).sample()

    wrapper = bench.same(lambda wrap: outcomes(wrap(function), one_bad(bench)), graphed=False)
    with pytest.raises(ValueError, match=r"test_checks\.py") as caught:
        wrapper(bench.vector(torch.nan))
    assert isinstance(caught.value, graphtrack.GraphtrackError)


def test_a_check_before_a_custom_op_that_takes_indices_is_made_for_real(cuda):
    @torch.library.custom_op("test_checks::take", mutates_args=())
    def take(table: torch.Tensor, i: torch.Tensor) -> torch.Tensor:
        return table[i]

    def function(i):
        if (i >= 8).any():
            raise IndexError
        return take(table, i)

    table, ids = cuda.vector(), [torch.tensor([i], device="cuda") for i in (0, 1, 2, 99, 3)]
    cuda.same_eagerly(lambda wrap: outcomes(wrap(function), ids), "goes on to call `test_checks.take")


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
def test_an_error_with_fields_of_its_own_has_them_after_a_write(bench):
    def program(wrap):
        total = bench.vector()

        @wrap
        def step(x):
            total.add_(1)
            if (x < 0).any():
                raise Rejected(422)
            return x + total

        results = [step(bench.vector()) for _ in range(5)]
        with pytest.raises(Rejected) as caught:
            step(bench.vector(-3))
        return results, caught.value.status, total

    bench.same(program, graphed=False)


class Rejected(Exception):
    def __init__(self, status):
        self.status = status


def test_a_write_to_an_argument_before_a_failed_check_stands(bench):
    def program(wrap):
        @wrap
        def spend(budget, cost):
            if (budget.sub_(cost) < 0).any():
                raise OverflowError
            return budget * 2

        results = [spend(bench.vector(3), 1 + bench.vector() * 0) for _ in range(4)]
        with pytest.raises(OverflowError):
            spend(budget := bench.vector(), 1 + bench.vector() * 0)
        return results, budget

    bench.same(program, strict=True)


def test_a_failed_check_leaves_an_explicit_generator_where_eager_does(bench):
    def program(wrap):
        generator = torch.Generator(bench.device.type).manual_seed(0)

        def function(x):
            if (x < 0).any():
                raise ValueError
            return x + torch.rand(8, device=x.device, generator=generator)

        return outcomes(wrap(function), one_bad(bench, -9))

    bench.same(program, strict=True)
