"""Each message shows the user's line and the cause's, and a program that follows its advice is graphed."""

import functools
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch

import graphtrack
from graphtrack.replay.runtime import locking

from .advice_cases import CASES, pasted

PAGE = Path(__file__).parents[2] / "docs" / "warnings.md"
# Their advice is about the machine or the process, and no program can follow it.
OF_THE_SETUP = ("runs on gloo", "cudaMallocAsync", "the Triton copy kernel")
# test_backend.py, tests/gpu/test_cudnn.py and test_threads.py have the first three. The next two give no advice, and no
# known program gets the last.
OTHERS = (
    "`dynamic=False`",
    "was seeded",
    "another thread has been",
    "ran on padded arguments",
    "a check failed in",
    "multiplies matrices",
)


def first_message(program):
    """A warning, an error, or else the explanation."""
    wrappers = []

    def wrap(function, **options):
        wrappers.append(graphtrack.capture(function, **{"split": False} | options))
        return wrappers[-1]

    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            program(wrap)
        except graphtrack.GraphtrackError as error:
            return f"{error} (`{getattr(error, 'kind', '')}`)"
    messages = [str(each.message) for each in caught if each.category is graphtrack.GraphtrackWarning]
    return messages[0] if messages else wrappers[0].explain()


@pytest.mark.parametrize("name", CASES)
def test_a_program_that_follows_the_advice_is_graphed_and_equals_eager(bench, name, monkeypatch):
    says, program, only, keeps_results = CASES[name]
    if only not in (None, bench.device.type):
        pytest.skip(f"happens only on {only}")
    monkeypatch.setattr(locking, "PATIENCE_SECONDS", 0.2)
    message = first_message(lambda wrap: program(bench, wrap, None))
    assert re.search(".*".join(map(re.escape, says.split("..."))), message), message
    if "# cause" in inspect.getsource(program):
        assert re.search(r"at advice_cases\.py:\d+ .*# cause|# cause` at advice_cases\.py", message), message

    def wrap(function, **options):
        wrappers.append(graphtrack.capture(function, **options | {"strict": True}))
        return wrappers[-1]

    wrappers = []
    torch.manual_seed(0)
    expected = program(bench, lambda function, **options: function, None if keeps_results else message)
    torch.manual_seed(0)
    torch.testing.assert_close(program(bench, wrap, message), expected, rtol=1e-4, atol=1e-4)
    assert all(each.stats.replays > each.stats.captures for each in wrappers)


def test_each_row_of_the_page_has_a_program():
    rows = re.findall(r"^\| (?!The message says|Error \|)(.+?) \|", PAGE.read_text(encoding="utf-8"), re.M)
    phrases = [*(case.says for case in CASES.values()), *OF_THE_SETUP, *OTHERS]
    assert [row for row in rows if not any(phrase in row for phrase in phrases)] == []
    assert [phrase for phrase in phrases if not any(phrase in row for row in rows)] == []


def training(bench, kind, options, wrap, *, scaled=False, scheduled=None):
    """`scheduled` says where the scheduler steps."""
    net, scaler = bench.net(), torch.amp.GradScaler(bench.device.type, enabled=scaled)
    optimizer = kind(net.parameters(), **{"lr": 0.01} | options)
    scheduler = scheduled and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @wrap
    def step(x):
        optimizer.zero_grad()
        scaler.scale(net(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        if scheduled == "inside":
            scheduler.step()

    for i in range(8):
        step(bench.rows(i))
        if scheduled == "outside":
            scheduler.step()
    return [*net.parameters()]


@pytest.mark.parametrize(
    ("name", "given", "loop"),
    [
        ("Adam", {}, {}),
        ("Adam", {}, {"scaled": True, "scheduled": "outside"}),
        ("SGD", {}, {"scaled": True}),
        ("SGD", {}, {"scheduled": "outside"}),
        ("SGD", {}, {"scheduled": "inside"}),
        ("AdamW", {"fused": True, "capturable": True}, {"scheduled": "outside"}),
    ],
    ids=str,
)
def test_the_options_that_are_printed_for_an_optimizer_are_all_that_it_needs(bench, name, given, loop):
    program = functools.partial(training, bench, getattr(torch.optim, name))
    message = first_message(functools.partial(program, given, **loop))
    assert re.search(r"^  at test_advice\.py:\d+ +(scaler|scheduler)\.step.*\n  in \w+\.py:", message, re.M), message
    assert given.keys().isdisjoint(pasted(message))
    if loop.get("scheduled") == "inside":
        assert "outside the captured function" in message
        loop = {"scheduled": "outside"}
    bench.same(lambda wrap: program(given | pasted(message), wrap, **loop), strict=True, tolerance=1e-4)


@pytest.mark.versioned
def test_adagrad_is_told_to_fuse_only_where_torch_can(bench):
    program = functools.partial(training, bench, torch.optim.Adagrad)
    if options := pasted(first_message(functools.partial(program, {}))):
        bench.same(functools.partial(program, options), strict=True, tolerance=1e-4)
    else:
        with pytest.raises(RuntimeError, match="fused=True"):
            program({"fused": True}, lambda function: function)


def test_a_rate_on_the_cpu_is_to_be_moved_and_is_no_cache(cuda):
    def program(wrap, **options):
        options = {"capturable": True, "fused": True, "lr": torch.tensor(0.01)} | options
        return training(cuda, torch.optim.Adam, options, wrap, scheduled="outside")

    message = first_message(program)
    assert message.endswith('with `lr=torch.tensor(0.01, device="cuda")`.')
    cuda.same(lambda wrap: program(wrap, **pasted(message)), strict=True, tolerance=1e-4)


@pytest.mark.parametrize(("name", "scaled"), [("Adafactor", False), ("RMSprop", True)])
def test_an_optimizer_is_not_told_to_take_an_option_that_it_lacks(bench, name, scaled):
    message = first_message(functools.partial(training, bench, getattr(torch.optim, name), {}, scaled=scaled))
    assert f"`{name}` has no option for that" in message
    assert pasted(message) == {}


def test_a_cause_inside_generate_is_shown_with_the_users_line():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.MistralConfig(num_hidden_layers=1, vocab_size=8, sliding_window=4, eos_token_id=None, **sizes)
    net, ids = graphtrack.capture(transformers.MistralForCausalLM(config).eval(), split=False), torch.ones(1, 2).long()
    with pytest.warns(graphtrack.GraphtrackWarning) as caught:
        net.generate(ids, max_new_tokens=12, cache_implementation="static")
    assert caught[0].filename == __file__
    assert re.search(r"at test_advice\.py:\d+ +net\.generate.*\n  in cache_utils\.py:", str(caught[0].message))
    assert "in a tensor" not in str(caught[0].message)


def test_a_capture_for_a_cpu_scalar_that_has_changed_names_it(cuda):
    scale = torch.zeros(())
    step = graphtrack.capture(lambda x: x * scale)
    for _ in range(6):
        scale.add_(1), step(cuda.vector())
    assert re.search(r"capture 2, .*`scale` has another value", step.explain())


def test_the_first_capture_of_a_shape_is_put_down_to_that_shape(bench):
    step = graphtrack.capture(lambda x: x + 1)
    for x in [bench.rows(i, n, 1 << 15) for n in (2, 3) for i in range(4)]:
        step(x)
    assert re.findall(r"capture \d.*: (a new signature|.*another tensor)", step.explain()) == ["a new signature"] * 2
