"""What users of torch expect of any tool: a logger, ranges in the profiler, and ways to turn it off."""

import contextlib
import logging
import re
import threading
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import graphtrack

OFF = {"disabled": graphtrack.disabled, "stance": lambda: torch.compiler.set_stance("force_eager")}


def work(x):
    return x.sin().cos().exp().tanh() + 1


def read_between(x):
    y = work(x)
    scale = y.sum().item() > 0
    return work(y) * scale


def test_captures_and_drops_are_logged_with_their_causes(bench, caplog):
    held = types.SimpleNamespace(weight=bench.vector())
    step = graphtrack.capture(lambda x: x * held.weight[0], max_graphs=1)
    with caplog.at_level(logging.INFO, logger="graphtrack"):
        for n in (3, 3, 2, 2):
            step(bench.vector(n=n))
        held.weight = bench.vector(1)
        step(bench.vector(n=2)), step(bench.vector(n=2))
        step.reset()
    assert [message.split(" at ")[0] for message in caplog.messages] == [
        "captured `<lambda>(x: float32[3])`: a new signature",
        "dropped `<lambda>(x: float32[3])`: it was the least recently used of 1 graphs",
        "captured `<lambda>(x: float32[2])`: a new signature",
        "dropped `<lambda>(x: float32[2])`: `held.weight` was freed",
        "captured `<lambda>(x: float32[2])`: `held.weight` is another tensor, or has moved",
        "dropped `<lambda>(x: float32[2])`: it was reset",
    ]


def test_logging_at_every_level_changes_nothing_and_has_the_parts_and_eager_calls(bench, caplog):
    def program(wrap):
        inner = graphtrack.capture(work)
        outer, split = wrap(lambda x: inner(x) * 2), wrap(read_between)
        return [split(outer(bench.vector(i))) for i in range(8)]

    with caplog.at_level(logging.DEBUG, logger="graphtrack"):
        assert bench.same(program).stats.replays == 7
    assert "`read_between` ran eagerly: to warm up" in caplog.messages
    assert any(message.startswith("captured `read_between, line") for message in caplog.messages)


def test_a_graph_has_one_name_in_the_log_in_explain_and_in_a_dump(bench, caplog):
    step = graphtrack.capture(lambda x, keys, scale: x @ keys.t() * scale, max_graphs=3)
    with caplog.at_level(logging.INFO, logger="graphtrack"):
        for length, scale in [(3, 1), (5, 1), (5, 2), (7, 1), (5, 1), (3, 1)]:
            for _ in range(3):
                step(bench.rows(), bench.rows(0, length), scale)
        explained = re.findall(r"^  (.*), at call", step.explain(full=True), re.M)
    first, five, seven = (
        f"<lambda>(x: float32[4, 8]{more})" for more in ("", *map(", keys: float32[{}, 8]".format, "57"))
    )
    logged = [message.split("`")[:2] for message in caplog.messages]
    assert (
        explained == [name for verb, name in logged if verb == "captured "] == [first, five, f"{five} #2", seven, first]
    )
    assert [name for verb, name in logged if verb == "dropped "] == [first, f"{five} #2"]
    assert {graph.name for graph in step.liveness().recording.captures if not graph.warmup} == {first, five, seven}


def test_each_call_is_a_named_range_in_the_profiler(bench):
    step = graphtrack.capture(work)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        results = [step(bench.vector(i)) for i in range(40)]
    counts = {event.key: event.count for event in profile.key_averages() if "graphtrack" in event.key}
    assert counts == {"graphtrack: work": 40, "graphtrack warm-up: work": 1, "graphtrack capture: work": 1}
    assert step.stats.replays == 39
    torch.testing.assert_close(results, [work(bench.vector(i)) for i in range(40)])


@pytest.mark.parametrize("function", [work, read_between])
@pytest.mark.parametrize("how", OFF)
def test_with_graphs_off_a_call_is_eager_and_the_graphs_are_kept(bench, how, function):
    step = bench.same(lambda wrap: [*map(wrap(function), map(bench.vector, range(8)))])
    before = step.stats
    with OFF[how]():
        for n in (8, 8, 3, 3):
            torch.testing.assert_close(step(bench.vector(n=n)), function(bench.vector(n=n)))
    step(bench.vector())
    after = step.stats
    assert (after.eager_calls, after.replays, after.captures) == (
        before.eager_calls + 4,
        before.replays + 1,
        before.captures,
    )


def test_disabled_nests_ends_with_an_error_and_leaves_other_threads_alone():
    step, x = graphtrack.capture(work), torch.ones(2)
    step(x), step(x)
    with contextlib.suppress(KeyError), graphtrack.disabled():
        with graphtrack.disabled():
            (thread := threading.Thread(target=step, args=(x,))).start()
            thread.join()
        step(x)
        raise KeyError
    step(x)
    assert (step.stats.replays, step.stats.eager_calls) == (3, 2)


def test_a_disabled_call_is_no_error_with_strict_or_under_saved_tensor_hooks():
    step, x = graphtrack.capture(read_between, strict=True), torch.ones(2, requires_grad=True)
    with graphtrack.disabled(), torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close([step(x) for _ in range(3)], [read_between(x)] * 3)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("off", ["forward", "backward"])
def test_graphs_may_be_turned_off_or_on_between_a_forward_and_its_backward(bench, off, checkpointed):
    def program(wrap):
        net = bench.net()
        call = wrap(net)
        for i in range(8):
            with graphtrack.disabled() if i == 5 and off == "forward" else contextlib.nullcontext():
                y = checkpoint(call, bench.rows(i), use_reentrant=False) if checkpointed else call(bench.rows(i))
            with graphtrack.disabled() if i == 5 and off == "backward" else contextlib.nullcontext():
                y.square().sum().backward()
        return [parameter.grad for parameter in net.parameters()]

    bench.same(program)
