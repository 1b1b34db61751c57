"""A replay leaves behind what the eager call would have."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import graphtrack

CALLS = range(6)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    value: torch.Tensor
    label: str


def test_outputs_stay_valid_however_they_are_kept(bench):
    def program(wrap):
        first, second = wrap(lambda x: x * 2), wrap(lambda x: x.flip(0) + 1)
        whole = [second(first(bench.vector(i))) for i in CALLS]
        empty = [first(bench.vector(i))[:0] for i in CALLS]
        return whole, [view.as_strided((8,), (1,)) for view in empty]

    bench.same(program)


def test_results_keep_their_structure_and_types(bench):
    def function(x):
        output = BaseModelOutput(last_hidden_state=x + 1, hidden_states=(x * 2, x * 3))
        plain = types.SimpleNamespace(items=[x - 1, None, 3], queue=collections.deque([x.cos()], maxlen=2))
        return {
            "hf": output,
            "pair": Pair(x.min(), x.max()),
            "top": x.topk(2),
            "data": Result(x.sin(), "a"),
            "ns": plain,
        }

    wrapper = graphtrack.capture(function)
    results = [wrapper(bench.vector(i)) for i in CALLS]
    assert wrapper.stats.replays == 5
    assert [repr(result) for result in results] == [repr(function(bench.vector(i))) for i in CALLS]
    assert results[-1]["hf"].last_hidden_state is results[-1]["hf"]["last_hidden_state"]
    assert results[-1]["ns"].items is not results[-2]["ns"].items


def test_a_distribution_can_be_returned(bench):
    def program(wrap):
        policy = wrap(lambda x: torch.distributions.Normal(x, x.abs() + 1))
        return [policy(bench.vector(i)).log_prob(bench.vector()) for i in CALLS]

    bench.same(program)


def test_outputs_alias_each_other_the_inputs_and_the_state(bench):
    def program(wrap):
        state = bench.vector(50)

        def function(x):
            y = x + 1
            return (
                y,
                y,
                y[2:6],
                y.view(torch.int32),
                y[:0],
                x,
                x[1::2],
                x.view(torch.int16)[2:],
                state[3:],
                y.expand(2, 8),
            )

        function, seen = wrap(function), []
        for i in CALLS:
            x = bench.vector(i, 20)[i : i + 8]
            out = function(x)
            out[2].mul_(2), out[6].zero_(), out[8].add_(1)
            seen.append(([t.clone() for t in out], x, out[0] is out[1], out[5] is x, [t.stride() for t in out]))
        return seen, state

    bench.same(program)


def test_a_view_of_an_input_with_wide_gaps_has_eagers_strides(bench):
    def program(wrap):
        function = wrap(lambda x: (x[1:, 2:], x + 1))
        views = [function(bench.rows(i, 4, 30_000)[:, 5:13])[0] for i in CALLS]
        return views, [view.stride() for view in views]

    bench.same(program)


def test_narrowed_gaps_do_not_make_an_input_contiguous(bench):
    def program(wrap):
        function = wrap(lambda x: x.contiguous().add_(1) + x.reshape(-1).mul_(2).view_as(x))
        wide = [bench.rows(i, 4, 30_000) for i in CALLS]
        return [function(w[:, 8:16]) for w in wide], [w[:, :20] for w in wide]

    bench.same(program)


@pytest.mark.parametrize("cut", [slice(0, 8), slice(4, 12), slice(1, 17, 2), slice(12, 20)])
def test_written_inputs_may_overlap(bench, cut):
    def program(wrap):
        function, seen = wrap(lambda x, y: x.mul_(2) + y), []
        for i in range(18):
            base, other = bench.vector(i, 24)[i % 3 :], bench.vector(i)
            seen.append((function(base[:8], base[cut] if 6 <= i < 12 else other), base))
        return seen

    bench.same(program)


def test_an_input_may_overlap_state_that_the_call_writes(bench):
    def program(wrap):
        state = bench.vector(0, 16)
        function = wrap(lambda x: state.add_(1).sum() + x)
        return [function(state[4:12] if 4 <= i < 10 else bench.vector(i)) for i in range(14)], state

    bench.same(program)


def test_the_same_object_twice_is_not_two_objects(bench):
    def program(wrap):
        function, x = wrap(lambda a, b: a + b if a is b else a - b), bench.vector(1)
        return [function(x, x if i % 2 else x.detach()) for i in range(10)]

    assert bench.same(program).stats.captures == 2


def test_stores_are_made_again(bench):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", bench.vector())
            self.log, self.pair, self.flag = [], [bench.vector(1), bench.vector(2)], False

        def forward(self, x, state, box):
            self.mean = 0.5 * self.mean + x
            self.last, self.flag = x, True
            self.log.append(x.sum())
            self.pair[0], self.pair[1] = self.pair[1], self.pair[0] + x
            state["h"] = state.pop("next") + self.mean
            box.value = (state["h"], x[:2])
            return x

    def program(wrap):
        module, seen = Recurrent(), []
        function = wrap(module)
        for i in range(12):
            x, state, box = bench.vector(i), {"next": bench.vector(2 * i)}, types.SimpleNamespace()
            module.flag = False
            function(x, state, box)
            seen.append(
                (module.mean, module.last is x, module.flag, list(module.pair), state, box.value[0] is state["h"])
            )
        return seen, module.log

    bench.same(program)


def test_nonlocal_state_and_a_hooks_features_are_stored(bench):
    def program(wrap):
        net, features, hidden = bench.net().requires_grad_(False), {}, bench.rows()
        net[1].register_forward_hook(lambda module, args, output: features.update(tanh=output))

        def step(x):
            nonlocal hidden
            hidden = hidden * 0.5 + x
            return net(hidden)

        step = wrap(step)
        return [(step(bench.rows(i)), hidden, features["tanh"]) for i in range(10)]

    bench.same(program)


def test_each_call_has_its_effects_once(bench):
    def program(wrap):
        total, norm = bench.vector(), nn.BatchNorm1d(8).to(bench.device).requires_grad_(False)
        function = wrap(lambda x: norm(x) + total.add_(1))
        return [(function(bench.rows(i)), total.clone(), norm.running_var.clone()) for i in CALLS], norm.state_dict()

    bench.same(program)


@pytest.mark.parametrize("where", ["argument", "state"])
def test_a_replay_raises_the_version_of_what_it_writes(bench, where):
    x = bench.vector()
    function = graphtrack.capture(lambda y: (y if where == "argument" else x).add_(1))
    for _ in range(3):
        function(x if where == "argument" else None)
    loss = (bench.vector().requires_grad_() * x).sum()
    function(x if where == "argument" else None)
    assert function.stats.replays == 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_random_numbers_are_eagers(bench):
    def program(wrap):
        generator = torch.Generator(bench.device).manual_seed(3)

        def function(x):
            own = torch.rand(8, generator=generator, device=x.device)
            return nn.functional.dropout(x, 0.5), own, torch.randn(8).to(x.device), torch.multinomial(x + 1, 2)

        function = wrap(function)
        seen = [function(bench.vector()) for _ in CALLS]
        generator.manual_seed(3)
        return seen, function(bench.vector())

    bench.same(program)


def test_literals_start_afresh_on_every_call(bench):
    def function(x):
        y = torch.tensor([1.0, 2.0]).add_(1).to(x.device)
        x = x.clone()
        x[0], x[[1, 3]], x[x > 5] = 9.0, y, 0.0
        return x, y.add_(torch.tensor([5, 6], device=x.device)), torch.tensor(4)

    bench.same(lambda wrap: [*map(wrap(function), [bench.vector(i) for i in CALLS])])


def test_tensors_may_have_no_elements(bench):
    def program(wrap):
        function = wrap(lambda x, none: (torch.cat([x, none]), none + 1, x.new_empty(0, 3), none[:0], x[:0]))
        return [function(bench.vector(i), bench.vector(0, 0)) for i in CALLS]

    bench.same(program)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters, cuda: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        lambda parameters, cuda: torch.optim.AdamW(parameters, lr=0.1, capturable=cuda, fused=not cuda),
    ],
    ids=["sgd", "adamw"],
)
@pytest.mark.parametrize("zeroing", ["first", "last", "outside", "in place", "every third"])
def test_a_whole_training_step_equals_eager(bench, optimizer, zeroing):
    def program(wrap):
        net, seen = bench.net(), []
        stepper = optimizer(net.parameters(), bench.device.type == "cuda")

        def train(x):
            if zeroing in ("first", "in place"):
                stepper.zero_grad(set_to_none=zeroing == "first")
            loss = net(x).square().mean()
            loss.backward()
            stepper.step()
            if zeroing == "last":
                stepper.zero_grad()
            return loss

        train = wrap(train)
        for i in range(21):
            if zeroing == "outside" or (zeroing == "every third" and i % 3 == 0):
                stepper.zero_grad()
            seen.append((loss := train(bench.rows(i / 9)), loss.requires_grad))  # its history is kept alive
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return seen, list(net.parameters()), [p.grad for p in net.parameters()]

    bench.same(program, tolerance=1e-5)


def test_an_input_gets_its_gradient_from_a_backward_inside(bench):
    def program(wrap):
        net = bench.net().requires_grad_(False)
        attack = wrap(lambda x: net(x).sum().backward())
        inputs = [bench.rows(i).requires_grad_() for i in CALLS]
        return [(attack(x), x.grad) for x in inputs]

    bench.same(program)


def test_checkpointing_inside_a_training_step_is_graphed(bench):
    def program(wrap):
        net = bench.net()

        def step(x):
            net.zero_grad()
            torch.utils.checkpoint.checkpoint(net, x, use_reentrant=False).sum().backward()

        step = wrap(step)
        return [(step(bench.rows(i)), net[0].weight.grad) for i in CALLS]

    bench.same(program)


def test_a_view_made_under_no_grad_says_what_eagers_does(bench):
    def program(wrap):
        function = wrap(torch.no_grad()(lambda x: (x[1:], x.detach()[1:])))
        return [(y, y.requires_grad, y.grad_fn) for i in CALLS for y in function(bench.vector(i).requires_grad_())]

    bench.same(program)


def test_a_store_of_the_object_that_was_there_already_is_made_for_the_next_one(bench):
    def program(wrap):
        state, seen = types.SimpleNamespace(), []

        @wrap
        def remember(items):
            state.last = items
            return items[0] + 1

        for i in range(3):
            items = [bench.vector(i)]
            for _ in range(3):
                remember(items)
                seen.append(state.last[0])
        return seen

    bench.same(program)
