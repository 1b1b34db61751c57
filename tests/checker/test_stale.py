"""`stale=True`. Each program runs eagerly too, which says whether its graph really goes wrong."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import random
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import graphtrack

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:The AccumulateGrad node")]

GAIN = 2.0
CURRENT = contextvars.ContextVar("CURRENT")
WRONG, RIGHT = {}, []


def filled(value, size=4):
    return torch.full((size,), float(value), device="cuda")


def graphed(step):
    """A function that replays `step`. The capture counts as the call of which the first replay does the work."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    return lambda: (graph.replay(), None if output is None else output.clone())[1]


def eager(step):
    return lambda: None if (output := step()) is None else output.clone()


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 4).cuda()


def wrong(*said):
    return lambda program: WRONG.setdefault(program, said) and program


def right(program):
    RIGHT.append(program)
    return program


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    window: int | None = None


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Scaler(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.config, self.calls = Config(), 0

    def get_config(self):
        return self.config

    def forward(self, x):
        return (x[: self.config.window] * self.config.scale).sum() ** self.power + getattr(self, "shift", 0)


class Adapters:
    def __init__(self):
        self._active, self.scales = ["a"], {"a": 2, "b": 3}

    @property
    def active(self):
        return self._active

    def scale(self):
        return sum(self.scales[name] for name in self.active)


def changing(name, make, read, change, *said):
    def program(wrap):
        state, x = make(), filled(1)
        step = wrap(lambda: x * read(state))
        before = step()
        change(state)
        return before, step()

    program.__name__ = name
    wrong(*said)(program)


def setting(name, value):
    return lambda state: setattr(state, name, value)


def putting(key, value):
    return lambda state: state.__setitem__(key, value)


Betas = collections.namedtuple("Betas", "first second")
namespace = types.SimpleNamespace

changing(
    "attribute", lambda: namespace(scale=2.0), lambda s: s.scale, setting("scale", 3.0), "`state.scale` = 2.0", "3.0"
)
changing("slot", Slotted, lambda s: s.scale, setting("scale", 3.0), "`state.scale`")
changing("entry", lambda: {"scale": 2}, lambda s: s["scale"], putting("scale", 3), "`state['scale']`")
changing("absent_entry", dict, lambda s: s.get("scale", 1), putting("scale", 3), "`state['scale']` = nothing")
changing("item", lambda: [1, 2], lambda s: s[-1], putting(1, 3), "`state[1]`")
changing("item_of_many", lambda: [1] * 200_000, lambda s: s[7], putting(7, 3), "`state[7]`")
changing("computed_index", lambda: [0, 2, 3], lambda s: s[s[0] + 1], putting(1, 5), "`state[1]`")
changing("computed_key", lambda: {"k": 0, "w0": 2}, lambda s: s[f"w{s['k']}"], putting("w0", 5), "`state['w0']`")
changing("array_slice", lambda: np.ones(3), lambda s: float(s[:2].sum()), putting(1, 5), "`state[1]`")
changing("listed_by_a_property", Adapters, Adapters.scale, setting("_active", ["b"]), "`state._active[0]` = 'a'")
changing("summed_list", lambda: [1, 2], lambda s: sum(s), putting(0, 3), "`state[0]`")
changing("longer_list", lambda: [1, 2], lambda s: sum(s), lambda s: s.append(3), "`len(state)` = 2")
changing(
    "field", lambda: namespace(betas=Betas(1, 2)), lambda s: s.betas.second, setting("betas", Betas(1, 3)), "second"
)
changing("text", lambda: namespace(mode="a"), lambda s: 2 if s.mode == "a" else 3, setting("mode", "b"), "'a'", "'b'")
changing("threshold", lambda: namespace(at=0), lambda s: 2 if s.at < 5 else 3, setting("at", 5), "`state.at`")
changing("array", lambda: np.ones(3), lambda s: float(s.sum()), putting(1, 3), "[1.0, 3.0, 1.0]")
changing("array_item", lambda: np.ones(3), lambda s: float(s[1]), putting(1, 3), "`state[1]`")
changing(
    "host_scalar", lambda: namespace(t=torch.tensor(2.0)), lambda s: s.t, lambda s: s.t.fill_(3), "`state.t` = 2.0"
)
changing(
    "new_host_scalar", lambda: namespace(t=torch.tensor(2.0)), lambda s: s.t, setting("t", torch.tensor(3.0)), "state.t"
)
changing("host_item", lambda: torch.tensor([1, 2]), lambda s: s[1].item(), putting(1, 3), "`state` = 2")
changing("host_list", lambda: torch.tensor([1, 2]), lambda s: sum(s.tolist()), putting(1, 3), "[1, 3]")
changing("host_slice", lambda: torch.tensor([1, 2]), lambda s: sum(s[1:].tolist()), putting(1, 3), "`state`")
changing(
    "getter", Scaler, lambda s: s.get_config().scale, lambda s: setattr(s.config, "scale", 3), "state.config.scale"
)

changing("member", lambda: namespace(on=[1]), lambda s: 5 in s.on, setting("on", [5]), "`(5 in state.on)` = False")
changing(
    "keyword_of_a_partial",
    lambda: namespace(op=functools.partial(pow, exp=2)),
    lambda s: s.op(3),
    setting("op", functools.partial(pow, exp=3)),
    "`state.op.keywords['exp']` = 2",
)
changing(
    "argument_of_a_partial",
    lambda: namespace(op=functools.partial(pow, 2)),
    lambda s: s.op(3),
    setting("op", functools.partial(pow, 3)),
    "`state.op.args`",
)
changing("appended_layer", nn.Sequential, lambda s: s(filled(1)), lambda s: s.append(nn.Tanh()), "`len(state)` = 0")


def installed_layer():
    source = "class Layer:\n _muted = False\n @property\n def muted(self): return self._muted"
    exec(compile(source, "/site-packages/adapters.py", "exec"), scope := {"__name__": "adapters"})
    layer = scope["Layer"]()
    layer._muted = False
    return layer


changing("public_flag", installed_layer, lambda s: 2 if s.muted else 3, setting("_muted", True), "`state._muted`")


def of_a_module(name, change, *said):
    def program(wrap):
        model, x = nn.Sequential(nn.Identity(), Scaler()), filled(1)
        step = wrap(functools.partial(model, x))
        change(model[1])
        return step()

    program.__name__ = name
    wrong(*said)(program)


of_a_module("replaced_config", setting("config", Config(3.0)), "`model[1].config.scale` = 2.0")
of_a_module("optional", lambda layer: setattr(layer.config, "window", 2), "window` = None")
of_a_module("class_default", setting("power", 2), "power` = 1")
of_a_module("getattr_default", setting("shift", 2), "shift")
of_a_module("hook", lambda layer: layer.register_forward_hook(lambda *args: args[2] + 1), "_forward_hooks", "  hook ")
of_a_module(
    "pre_hook", lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0] + 1), "_forward_pre_hooks"
)


@wrong("hook that is no longer")
def removed_hook(wrap):
    model, x = Scaler(), filled(1)
    handle = model.register_forward_hook(lambda module, args, output: output + 1)
    step = wrap(lambda: model(x))
    handle.remove()
    return step()


@wrong("_global_forward_hooks")
def global_hook(wrap):
    model, x = Scaler(), filled(1)
    step = wrap(lambda: model(x))
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        return step()


@wrong("`model.weight._backward_hooks`")
def gradient_hook(wrap):
    model, x = linear(), filled(1)
    step = wrap(lambda: model(x).sum().backward())
    model.weight.register_hook(lambda grad: grad * 2)
    step()
    return model.weight.grad


@wrong("Reversal.strength` = 2.0")
def number_in_a_custom_backward(wrap):
    class Reversal(torch.autograd.Function):
        strength = 2.0
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, grad: grad * -Reversal.strength)

    x = filled(1).requires_grad_()
    step = wrap(lambda: torch.autograd.grad((Reversal.apply(x) * 2).sum(), x)[0])
    Reversal.strength = 3.0
    return step()


@wrong("`model.training` = True")
def mode(wrap):
    model, x = nn.Dropout(1.0), filled(1)
    step = wrap(lambda: model(x) + 1)
    model.eval()
    return step()


@wrong("`model.bias.requires_grad` = False")
def unfrozen_parameter(wrap):
    model, x = linear(), filled(1)
    model.bias.requires_grad_(False)
    step = wrap(lambda: model(x).sum().backward())
    model.bias.requires_grad_(True)
    step()
    return torch.tensor(model.bias.grad is None)


@wrong("GAIN` = 2.0")
def global_number(wrap):
    global GAIN
    GAIN, x = 2.0, filled(1)
    step = wrap(lambda: x * GAIN)
    GAIN = 3.0
    return step()


@wrong("`scale` = 2.0")
def closure_variable(wrap):
    scale, x = 2.0, filled(1)
    step = wrap(lambda: x * scale)
    scale = 3.0
    return step()


@wrong("scale` = 2.0")
def context_variable(wrap):
    x = filled(1)
    CURRENT.set(Config())
    step = wrap(lambda: x * CURRENT.get().scale)
    CURRENT.set(Config(3.0))
    return step()


@wrong("`state.scale` = 2.0")
def namespace_that_outlives_its_function(wrap):
    def build():
        state = namespace(scale=2.0, x=filled(1))
        return {"step": wrap(lambda: state.x * state.scale), "state": state}

    built = build()
    built["state"].scale = 3.0
    return built["step"]()


def trained(model, optimizer):
    model(filled(1)).sum().backward()
    optimizer.step()


@wrong("`optimizer.param_groups[0]['lr']` = 0.1", "  read      sgd.py", "  captured  test_stale.py", "'lr'")
def learning_rate(wrap):
    optimizer = torch.optim.SGD((model := linear()).parameters(), lr=0.1)
    trained(model, optimizer)
    step = wrap(optimizer.step)
    optimizer.param_groups[0]["lr"] = 0.5
    step()
    return model.weight.detach()


@wrong("`model.bias`", "had no `grad`")
def first_gradient(wrap):
    optimizer = torch.optim.SGD((model := linear()).parameters(), lr=0.1)
    model.weight.grad = torch.ones_like(model.weight)
    step = wrap(lambda: (optimizer.step(), optimizer.zero_grad(set_to_none=False))[0])
    model(filled(1)).sum().backward()
    step()
    return model.bias.detach()


@wrong("would reset `optimizer.state`")
def optimizer_with_no_warm_up(wrap):
    optimizer = torch.optim.SGD((model := linear()).parameters(), lr=0.1, momentum=0.9)
    model(filled(1)).sum().backward()
    step = wrap(optimizer.step)
    step(), step()
    return model.weight.detach()


def advancing(name, make, advance, *said):
    def program(wrap):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        state, x = make(), filled(1)
        step = wrap(lambda: x * advance(state))
        return step(), step()

    program.__name__ = name
    wrong(*said)(program)


def counted(state):
    state.position += 1
    return state.position


def counted_in_a_dict(state):
    state["step"] += 1
    return state["step"]


def appended(state):
    state.seen.append(1)
    return len(state.seen)


def rebound(state):
    state.hidden = state.hidden + 1
    return state.hidden


def rebound_item(state):
    state.keys[0] = state.keys[0] + 1
    return state.keys[0]


def swapped(state):
    state.back.copy_(state.front + 1)
    state.front, state.back = state.back, state.front
    return state.front


def given_new_data(state):
    state.weight.data = state.weight.data + 1
    return state.weight


def windowed(state):
    state.frames.append(filled(1))
    return sum(state.frames)


def sliced_on(state):
    batch, state.rest = state.rest[:4], state.rest[4:]
    return batch


def frames():
    return namespace(first=(first := [filled(0), filled(0)]), frames=collections.deque(first, 2))


advancing("window", frames, windowed, "rebound `state.frames`")
advancing("cursor", lambda: namespace(rest=torch.arange(8.0).cuda()), sliced_on, "`state.rest.storage", "from 0 to 4")
advancing("double_buffer", lambda: namespace(front=filled(0), back=filled(0)), swapped, "rebound `state.front`")
advancing("data", lambda: namespace(weight=(first := filled(0)).detach(), first=first), given_new_data, "state.weight")
advancing("counter", lambda: namespace(position=0), counted, "`state.position`", "from 0 to 1")
advancing("counter_entry", lambda: {"step": 0}, counted_in_a_dict, "`state['step']`")
advancing("host_counter", lambda: namespace(position=torch.tensor(0.0)), counted, "advance `state.position`")
advancing("growing_list", lambda: namespace(seen=[1]), appended, "`len(state.seen)`")
advancing("shrinking_list", lambda: [1, 2, 3], lambda state: state.pop(), "`len(state)`", "from 3 to 2")
advancing("iterator", lambda: namespace(steps=itertools.count(1)), lambda state: next(state.steps), "`state.steps`")
advancing("python_random", list, lambda _: random.random(), "`random.random()`")
advancing("numpy_random", list, lambda _: np.random.rand(), "`np.random.rand()`")
advancing("generator", lambda: np.random.default_rng(0), lambda state: state.normal(), "drew from `state`")
advancing("torch_random", list, lambda _: torch.rand(()).item(), "`torch.rand()`")
advancing("state", lambda: namespace(hidden=(first := filled(0)), first=first), rebound, "rebound `state.hidden`")
advancing("state_item", lambda: namespace(keys=[first := filled(0)], first=first), rebound_item, "`state.keys[0]`")


@right
def values_that_the_code_did_not_read_change(wrap):
    state, x = (
        namespace(scale=2.0, other=1, table=[1, 2], options={"a": 1, "b": 2}, flag=False, lens=torch.ones(2)),
        filled(1),
    )
    bystander = namespace(scale=5.0)

    def step():
        assert state.other > 0
        return x * (state.other if state.flag else state.scale) * state.table[0] * state.options["a"] * state.lens[0]

    step = wrap(step)
    state.other = state.table[1] = state.options["b"] = state.options["c"] = state.lens[1] = bystander.scale = 7
    return step()


@right
def values_change_but_not_what_they_decide(wrap):
    state, x = namespace(at=0, limit=10, count=3, scale=1, mask=5), filled(1)
    step = wrap(
        lambda: x * state.scale + (state.at < state.limit) + (1 if state.count and state.mask is not None else 0)
    )
    state.at, state.limit, state.count, state.scale, state.mask = 4, 11, 2, np.float64(1), 6
    return step()


@right
def values_are_only_checked_and_reported(wrap):
    state, x, logger = namespace(at=1), filled(1), logging.getLogger(__name__)

    def step():
        if state.at + 1 > 100:
            raise ValueError("full")
        if state.at % 100 == 0:
            print("working")
        logger.debug(
            "step %d",
            state.at,
        )
        with torch.profiler.record_function(f"step {state.at}"):
            return x + 1

    step = wrap(step)
    state.at = 2
    return step()


@right
def a_list_grows_that_was_only_searched(wrap):
    state, x = namespace(layers=[1], index=2), filled(1)
    step = wrap(lambda: x + (state.index in state.layers) + (1 in state.layers))
    state.layers.insert(0, 7)
    return step()


@right
def a_table_is_converted_once(wrap):
    state = namespace(table=(table := filled(2)))

    def step():
        state.table = state.table.to(torch.float64)
        return state.table * table

    step = wrap(step)
    return step(), step()


@right
def namesakes_of_what_was_read_change(wrap):
    def scaler(gain):
        return lambda x: x * gain

    def report():
        return gain

    model, x, scaled, gain = Scaler(), filled(1), scaler(2), 5
    model.scale = 1
    step = wrap(lambda: scaled(x) * model.get_config().scale)
    model.scale = gain = 6
    return step()


@right
def a_value_changes_and_is_put_back(wrap):
    model, x = Scaler(), filled(1)
    step = wrap(lambda: model(x))
    model.config = Config(3.0)
    model.register_forward_hook(print).remove()
    model.config = Config(2.0)
    return step(), step()


@right
def one_attribute_serves_each_size_in_turn(wrap):
    runner, x = namespace(size=None), filled(1)

    def run(size, steps={}):  # noqa: B006
        runner.size = size
        steps[size] = steps.get(size) or wrap(lambda: x[: runner.size].sum())
        runner.size = size if wrap is eager else 3  # the number of tokens before padding
        return steps[size]

    for size in (4, 2):
        run(size)
    return [run(size)() for size in (2, 4, 2)]


@right
def there_is_a_graph_for_each_mode(wrap):
    model, x = nn.Dropout(1.0), filled(1)
    train = wrap(lambda: model(x) + 1)
    first = train()
    model.eval()
    evaluate = wrap(lambda: model(x) + 1)
    return first, evaluate(), first if wrap is eager else train()


@right
def a_loops_variable_goes_on(wrap):
    def step():
        return x[:size].sum()

    x, steps = filled(1), []
    for size in (2, 3):
        if size == 2:
            steps.append(step().clone if wrap is eager else wrap(step))
    return steps[0]()


@right
def a_switch_is_on_only_for_the_capture(wrap):
    state, x = namespace(is_capturing=True, metadata=4), filled(1)
    step = wrap(lambda: x + (1 if state.is_capturing else 1.0) + 0 * (state.metadata or 0))
    state.is_capturing, state.metadata = False, None
    return step()


@right
def the_code_fills_caches_and_sets_what_it_then_reads(wrap):
    state, x, results = namespace(cache={}, width=None, rows=0), filled(1), []

    def step():
        if state.width is None:
            state.width = len(x)
        state.rows = len(x)
        if "scale" not in state.cache:
            state.cache["scale"] = 2
        results.append(x * state.cache["scale"] * state.width * state.rows)
        return results[-1]

    step = wrap(step)
    state.rows = 9
    return step(), step(), step()


@right
def the_program_counts_beside_each_replay(wrap):
    state, x = namespace(calls=0), filled(1)

    def step():
        state.calls += 1
        return x + 1

    step = wrap(step)
    for _ in range(3):
        step()
        state.calls += wrap is not eager
    return step()


@right
def the_program_resets_what_the_code_advances(wrap):
    state, x = namespace(position=0), filled(1)
    step, outputs = wrap(lambda: x * counted(state)), []
    for _ in range(3):
        state.position = 0
        outputs.append(step())
    return outputs


@right
def the_program_copies_the_new_state_into_the_old(wrap):
    state = namespace(hidden=(first := filled(0)))
    step = wrap(lambda: rebound(state))
    for _ in range(3):
        first.copy_(step())
    return first


@right
def two_graphs_take_turns_with_a_double_buffer(wrap):
    state = namespace(front=filled(0), back=filled(0))
    steps = [wrap(lambda: swapped(state)) for _ in range(2)]
    return [step() for step in steps * 3]


@right
def items_beside_a_slice_change(wrap):
    sizes, lengths, x = [1, 2, 3], np.ones(3), filled(1)
    step = wrap(lambda: x * sum(sizes[:2]) * float(lengths[1:].max()))
    sizes[2] = lengths[0] = 7
    return step()


@right
def a_pinned_buffer_is_read_at_each_replay(wrap):
    staging, x = torch.ones(4).pin_memory(), filled(0)
    step = wrap(lambda: x.copy_(staging, non_blocking=True))
    staging.fill_(3)
    return step().cpu()


@right
def a_whole_training_step_has_its_rate_in_a_tensor(wrap):
    model, x = linear(), filled(1)
    model.unused = nn.Parameter(filled(1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.1, device="cuda"), capturable=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    step()
    optimizer.zero_grad()
    step = wrap(step)
    for _ in range(3):
        step()
        schedule.step()
    return model.weight.detach()


@right
def a_hook_that_ran_no_op_is_removed(wrap):
    model, x = Scaler(), filled(1)
    with model.register_forward_hook(lambda *args: None):
        step = wrap(lambda: model(x))
    return step()


@right
def a_graphed_callable_gets_a_hook(wrap):
    model, x = linear(), filled(1).requires_grad_()
    model = model if wrap is eager else torch.cuda.make_graphed_callables(model, (filled(0).requires_grad_(),))
    model.register_forward_hook(lambda module, args, output: output * 2)
    return [torch.autograd.grad(model(x).sum(), x)[0].clone() for _ in range(3)]


@right
def tensordict_graphs_a_module_and_an_update(wrap):
    tensordict = pytest.importorskip("tensordict")
    policy = tensordict.nn.TensorDictModule(model := linear(), in_keys=["x"], out_keys=["y"])
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def update(batch):
        optimizer.zero_grad()
        (loss := policy(batch.copy())["y"].sum()).backward()
        optimizer.step()
        return loss.detach()

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        act = torch.no_grad()(policy)
        act, update = (each if wrap is eager else tensordict.nn.CudaGraphModule(each) for each in (act, update))
        batches = (tensordict.TensorDict(x=filled(at)) for at in range(6))
        return [(act(batch.copy())["y"].clone(), update(batch).clone()) for batch in batches]


def agree(actual, expected):
    pairs = zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True)
    return all(torch.allclose(one, other, atol=1e-5) for one, other in pairs)


def named(program):
    return program.__name__


@pytest.mark.parametrize("program", WRONG, ids=named)
def test_a_graph_that_departs_from_eager_is_stopped_and_the_value_named(program):
    expected = program(eager)
    with graphtrack.track(on_hazard="record", stale=True) as tracker:
        actual = program(graphed)
    assert not agree(actual, expected)
    assert [hazard.kind for hazard in tracker.hazards] == ["stale"]
    assert [text for text in WRONG[program] if text not in tracker.hazards[0].message] == [], tracker.hazards[0].message


@pytest.mark.parametrize("program", RIGHT, ids=named)
def test_a_graph_that_gives_eagers_results_is_left_alone(program):
    expected = program(eager)
    with graphtrack.track(stale=True):
        assert agree(program(graphed), expected)


def test_it_is_off_by_default_and_an_outer_tracker_switches_it_on():
    with graphtrack.track():
        closure_variable(graphed)
    with graphtrack.track("record", stale=True), graphtrack.track(), pytest.raises(graphtrack.HazardError) as raised:
        closure_variable(graphed)
    assert raised.value.kind == "stale"


def test_a_new_capture_takes_the_new_value_and_watches_it():
    config, x = Config(), filled(1)
    with graphtrack.track(stale=True):
        for config.scale in (2.0, 3.0):
            step = graphed(lambda: x * config.scale)
            assert step()[0] == config.scale
        config.scale = 2.0
        with pytest.raises(graphtrack.HazardError, match=r"= 3\.0, and that is now 2\.0"):
            step()


def scaled_and_shifted(state):
    scaled = state.x * state.groups[0]["scale"]
    return scaled + state.shift


LINE = scaled_and_shifted.__code__.co_firstlineno + 1


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        (["scale"], ["shift"]),
        ("shift", ["scale"]),
        (["state.groups"], ["shift"]),
        (["state.groups[0]['scale']", "state.shift"], []),
        ([f"test_stale.py:{LINE}"], ["shift"]),
        ([f"checker/test_stale.py:{LINE + 1}"], ["scale"]),
        (["scal", "hift", f"stale.py:{LINE}", "(", "groups[1]"], ["scale", "shift"]),
    ],
)
def test_a_finding_is_silenced_by_name_or_line_and_the_others_are_not(ignore, left):
    state = namespace(x=filled(1), groups=[{"scale": 2}], shift=1)
    with graphtrack.track(on_hazard="record", stale=True, ignore=ignore) as tracker:
        step = graphed(lambda: scaled_and_shifted(state))
        state.groups[0]["scale"] = state.shift = 5
        step(), step()
    said = "".join(hazard.message for hazard in tracker.hazards)
    assert [name for name, path in (("scale", "['scale']`"), ("shift", ".shift`")) if path in said] == left


@pytest.mark.parametrize("options", [{"ignore": ["lr"]}, {"ignore": [3], "stale": True}, {"ignore": "", "stale": True}])
def test_a_bad_ignore_is_refused(options):
    with pytest.raises(graphtrack.GraphtrackError, match="`ignore`"):
        graphtrack.track(**options)


def test_no_lifetime_changes():
    def step():
        temporary = model(state.x) * state.scale
        reference = weakref.ref(temporary.untyped_storage())
        del temporary
        assert reference() is None

    gc.disable()
    try:
        with graphtrack.track(stale=True):
            model, state = Scaler(), namespace(x=filled(1), scale=torch.tensor(2.0), n=1)
            replay = graphed(step)
            replay()
            references = [weakref.ref(each) for each in (model, model.config, state.x, state.scale.untyped_storage())]
            model = state = None
            assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("fails", [False, True])
def test_a_debugger_gets_its_thread_and_its_frames_back(fails):
    x, lines, before = filled(1), [], sys.gettrace()

    def debugger(frame, event, argument):
        lines.append(frame.f_lineno if event == "line" else None)
        return debugger if frame.f_code is debugged.__code__ else None

    def debugged():
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                (x + 1)[9 if fails else 0]
        except IndexError:
            pass
        return sys._getframe().f_lineno, sys.gettrace()

    with graphtrack.track(stale=True):
        sys.settrace(debugger)
        try:
            last, hook = debugged()
        finally:
            sys.settrace(before)
    assert hook is debugger
    assert last in lines
