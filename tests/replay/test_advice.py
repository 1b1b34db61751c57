"""Each message shows the user's line and the cause's, and a program that follows its advice is graphed."""

import functools
import inspect
import re
import warnings
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import graphtrack
from graphtrack.compat import cublas
from graphtrack.memory import copies
from graphtrack.replay.runtime import locking

from .advice_cases import CASES, installed, pasted

PAGE = Path(__file__).parents[2] / "docs" / "warnings.md"
# Rows whose advice is about the process, a compiler or the machine, with the test that follows it.
ELSEWHERE = {
    "runs on gloo": "test_a_collective_on_gloo_is_to_be_called_outside",
    "dynamic=False": "test_the_backend_pads_once_dynamic_is_left_out",
    "Triton copy kernel cannot run": "test_copies_are_the_same_without_triton_and_with_it",
    "ran on padded arguments": "test_a_padded_warm_up_that_mixed_rows_is_made_again_or_raises",
    "In a replay of": "test_a_check_that_failed_in_a_replay_has_its_own_message_with_graphs_off",
    "cudaMallocAsync": "test_expandable_segments_are_graphed",
    "does not recognise": "test_guards_work_without_witness_words",
    "multiplies matrices": "test_a_matmul_is_to_stay_on_its_stream_while_capturing",
    "was seeded": "test_the_call_after_a_seeding_is_eager_and_the_old_state_is_never_replayed",
}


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
    monkeypatch.setattr("graphtrack.replay.autograd.backward.LONG_PATIENCE_SECONDS", 0.2)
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
    phrases = [*(case.says for case in CASES.values()), *ELSEWHERE]
    assert [row for row in rows if not any(phrase in row for phrase in phrases)] == []
    assert [phrase for phrase in phrases if not any(phrase in row for row in rows)] == []
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].glob("*/test_*.py"))
    assert [name for name in ELSEWHERE.values() if f"def {name}(" not in tests] == []


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_collective_on_gloo_is_to_be_called_outside(cuda, fake_group, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    reduce = functools.partial(torch.distributed.all_reduce, group=torch.distributed.new_group([0], backend="gloo"))

    def program(wrap, outside=False):
        step = wrap(lambda x: (y := x * 2, outside or reduce(y))[0])
        return [(y := step(cuda.vector(i)), outside and reduce(y))[0] for i in range(4)]

    assert re.search("runs on gloo(?s:.*)call it outside", first_message(program))
    cuda.same(functools.partial(program, outside=True), strict=True)


@pytest.mark.versioned
@pytest.mark.skipif(not cublas.CACHES_WORKSPACES, reason="this torch keeps no workspace for a stream")
def test_a_matmul_is_to_stay_on_its_stream_while_capturing(cuda):
    def program(wrap, test="torch.cuda.is_current_stream_capturing()"):
        choose, side = installed("lanes", f"def choose(a, b): return b if {test} else a")["choose"], torch.cuda.Stream()

        @wrap
        def step(x):
            (stream := choose(main := torch.cuda.current_stream(), side)).wait_stream(main)
            with torch.cuda.stream(stream):
                y = x @ x.T
            main.wait_stream(stream)
            return y

        return [step(cuda.rows(i)) for i in range(6)]

    assert "to warm up again, since its capture multiplies matrices" in cuda.same(program, tolerance=1e-4).explain()
    assert cuda.same(functools.partial(program, test="False"), strict=True, tolerance=1e-4).stats.eager_calls == 1


def test_the_backend_pads_once_dynamic_is_left_out():
    def graphs(**settings):
        torch.compiler.reset()
        options = {"buckets": [8], "compiler": "aten"}
        step = torch.compile(lambda x: x + 1, backend="graphtrack", options=options, **settings)
        for x in map(torch.rand, [3, 5] if settings else [3, 5, 6, 7, 5, 6]):
            assert step(x).equal(x + 1)
        return graphtrack.compiled()[-1].stats

    with pytest.warns(graphtrack.GraphtrackWarning, match="dynamic=False(?s:.*)Leave `dynamic` out"):
        graphs(dynamic=False)
    stats = graphs()
    torch.compiler.reset()
    assert stats.replays > stats.captures == 1


def test_copies_are_the_same_without_triton_and_with_it(cuda, monkeypatch):
    def program(wrap):
        step = wrap(lambda x, y: (x + y, x * y))
        return [step(cuda.vector(i), cuda.vector(-i)) for i in range(4)]

    with monkeypatch.context() as patch, pytest.warns(graphtrack.GraphtrackWarning, match="Triton copy kernel cannot"):
        patch.setattr(copies, "CopyPlan", Mock(side_effect=copies.TritonUnavailable("it is not installed")))
        patch.setattr(copies, "_reported", set())
        cuda.same(program, strict=True)
    cuda.same(program, strict=True)


def test_a_check_that_failed_in_a_replay_has_its_own_message_with_graphs_off(bench, monkeypatch):
    def program(total):
        @graphtrack.capture(strict=True)
        def step(x):
            if total.add_(x).isnan().any():
                raise ValueError(f"a total of {len(x)} is lost")
            return total * 2

        return [step(bench.vector(seed)) for seed in (0, 1, 2, torch.nan)]

    with pytest.raises(ValueError, match=r"In a replay of(?s:.*)Run with GRAPHTRACK_DISABLE=1"):
        program(bench.vector())
    monkeypatch.setenv("GRAPHTRACK_DISABLE", "1")
    with pytest.raises(ValueError, match=r"^a total of 8 is lost$"):
        program(bench.vector())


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
    assert re.search(r"\) #2, at call \d: `scale` has another value", step.explain())


def test_the_first_capture_of_a_shape_is_put_down_to_that_shape(bench):
    step = graphtrack.capture(lambda x: x + 1)
    for x in [bench.rows(i, n, 1 << 15) for n in (2, 3) for i in range(4)]:
        step(x)
    assert re.findall(r"at call \d+: (a new signature|.*another tensor)", step.explain()) == ["a new signature"] * 2
