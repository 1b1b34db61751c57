"""A capture ends as data: the liveness queries decide it, code is generated from it, and reports print it."""

import dataclasses
import json
import linecache
import operator
import traceback
import types

import pytest
import torch

import graphtrack
from graphtrack.liveness import dataflow, sizing
from graphtrack.observe.recorder import serial
from graphtrack.observe.source import Expr, Lookup
from graphtrack.replay.guards.conditions import CONDITIONS, MISS, Guard, guarded
from graphtrack.replay.plan.generate import generate
from graphtrack.replay.plan.replay_plan import HostOps, LaunchGraph
from graphtrack.replay.record.results import Store
from graphtrack.replay.state.lookups import ARGS


def captured(device="cpu"):
    """A step with one of each thing that a plan has. Returns its wrapper, its state and its plan."""
    state = types.SimpleNamespace(weight=torch.full((4,), 2.0, device=device), last=None)

    @graphtrack.capture(strict=True)
    def step(x, total, shape):
        x.sin()
        total.add_(x * state.weight)
        state.last = x + torch.ones_like(shape)
        return total * 2, x[1:]

    for _ in range(2):
        step(*arguments(device))
    return step, state, step._dispatcher.last.plan


def arguments(device="cpu"):
    return torch.arange(4.0, device=device), torch.ones(4, device=device), torch.empty(4, device=device)


def fates(plan):
    return {given.meta.path: (given.copy_in is not None, given.copy_back is not None) for given in plan.inputs}


def test_a_plan_says_what_is_copied_run_stored_and_kept_alive(device):
    _, state, plan = captured(device)
    assert fates(plan) == {"x": (True, False), "total": (True, True), "shape": (False, False)}
    assert [type(step) for step in plan.steps] == [HostOps if device.type == "cpu" else LaunchGraph]
    outputs = {output.meta.path: output.meta.is_memory_planned for output in plan.outputs}
    assert outputs == {"result[0]": True, "result[1]": False, "state.last": True}
    assert [out.nbytes for out in plan.copies_out] == [16, 16]
    assert [store.path for store in plan.stores] == ["state.last"]
    assert plan.keepalive == (serial(state.weight.untyped_storage()),)
    for record in plan, plan.guards[0], plan.inputs[0], plan.steps[0], plan.outputs[0], plan.stores[0]:
        with pytest.raises(AttributeError):
            setattr(record, record.__match_args__[0], None)


def test_the_host_engine_leaves_out_an_op_that_nothing_needs():
    (step,) = captured()[2].steps
    assert [each.op.name.split(".")[1] for each in step.ops] == ["mul", "add_", "ones_like", "add", "mul"]


ANSWERS = {
    "written": (lambda recording: set(), lambda plan: fates(plan)["total"]),
    "read": (dataflow.inputs, lambda plan: fates(plan)["shape"]),
    "keepalive": (lambda recording: set(), lambda plan: len(plan.keepalive)),
    "needed_ops": (lambda recording, ops, *_: ops, lambda plan: len(plan.steps[0].ops)),
}


@pytest.mark.parametrize("query", ANSWERS)
def test_another_answer_from_a_liveness_query_gives_another_plan(query, monkeypatch):
    answer, part = ANSWERS[query]
    before = part(captured()[2])
    monkeypatch.setattr(dataflow, query, answer)
    assert part(captured()[2]) != before


def test_only_what_escapes_is_copied_out(monkeypatch):
    monkeypatch.setattr(dataflow, "escaping", lambda recording: set())
    monkeypatch.setattr("graphtrack.replay.pipeline.generate", lambda plan: plans.append(plan) or 1 / 0)
    plans = []
    with pytest.raises(ZeroDivisionError):
        captured()
    assert [plan.copies_out for plan in plans] == [()]


def test_the_pool_is_as_large_as_the_query_says(cuda, monkeypatch):
    monkeypatch.setattr(sizing, "pool_nbytes", lambda recording, device: 6 << 20)
    plan = captured(cuda.device)[2]
    assert plan.need.seed_nbytes == 6 << 20 <= plan.pool.size.seed_nbytes


def test_the_backend_is_planned_by_the_same_queries(monkeypatch):
    monkeypatch.setattr(dataflow, "written", lambda recording: set())
    torch.compiler.reset()
    step, total = torch.compile(lambda total: total.add_(1) * 2, backend="graphtrack"), torch.zeros(2)
    for _ in range(3):
        step(total)
    assert total.tolist() == [1, 1]  # only the warm-up's write arrived
    torch.compiler.reset()


def test_generated_code_does_what_an_edited_plan_says():
    _step, state, plan = captured()
    x, total, _ = given = arguments()
    seen, state.last = [], None
    edited = dataclasses.replace(
        plan,
        guards=(*plan.guards, Guard("empty", (Lookup(len, (seen,)),))),
        inputs=tuple(type(each)(each.meta, each.value, each.device, False, each.copy_in) for each in plan.inputs),
        stores=(Store("seen", Expr(seen.append, (plan.outputs[-1].value,)), False),),
        result=plan.outputs[0].value,
    )
    replay = generate(edited)
    assert torch.equal(replay(given, {}), (1 + 2 * x) * 2)
    assert (total.tolist(), state.last, seen[0].tolist()) == ([1] * 4, None, (x + 1).tolist())
    assert replay(given, {}) is MISS


FIRST, SECOND = (Lookup(operator.getitem, (ARGS, at)) for at in range(2))
GUARDS = [
    (Guard("arity", (ARGS, 1)), [0], [0, 0]),
    (Guard("same", (FIRST, SECOND)), [int, int], [int, str]),
    (Guard("length", (FIRST, list, 2)), [[1, 2]], [(1, 2)]),
    (Guard("keys", (FIRST, dict, ["a", "b"])), [{"a": 1, "b": 2}], [{"b": 2, "a": 1}]),
    (Guard("absent keys", (FIRST, dict, {"a"})), [{"b": 1}], [{"a": 1}]),
    (Guard("distance", (FIRST, SECOND, 16)), [48, 32], [48, 16]),
    (Guard("distinct", (2, FIRST, SECOND)), [[], []], [[]] * 2),
    (Guard("true", (Lookup(getattr, (FIRST, "real")),)), [1], ["has no such attribute"]),
]


@pytest.mark.parametrize(("guard", "fits", "differs"), GUARDS, ids=[guard.kind for guard, *_ in GUARDS])
def test_a_guard_that_is_built_by_hand_tells_calls_apart(guard, fits, differs):
    check = guarded("check", [guard], "holds")
    assert (check(tuple(fits), {}), check(tuple(differs), {})) == ("holds", MISS)
    assert guard.kind in {"arity", *CONDITIONS}


def test_a_traceback_shows_the_generated_line_and_the_text_goes_with_its_function():
    check = guarded("check", [], Expr(operator.truediv, (FIRST, SECOND)))
    with pytest.raises(ZeroDivisionError) as raised:
        check((1, 0), {})
    frame = traceback.extract_tb(raised.tb)[-1]
    assert (frame.name, frame.line) == ("check", "v3 = c1(v1, v2, )")
    file = frame.filename
    del check, raised, frame  # from Python 3.13 a frame's summary holds its code
    for count in range(3, 300):  # pushes it out of the cache of compiled texts
        guarded("check", [Guard("arity", (ARGS, count))], None)
    assert file not in linecache.cache


def test_explain_meta_and_dumps_print_the_plan(device, tmp_path):
    step, _, plan = captured(device)
    step.liveness().save(path := tmp_path / "run.json")
    lines = json.loads(path.read_bytes())["captures"][-1]["plan"]
    assert lines[1:] == [
        "inputs: x staged; total staged and copied back; shape not read",
        f"steps: {'5 ops on the host' if device.type == 'cpu' else 'a CUDA graph of 7 ops'}",
        "outputs: result[0] copied out; result[1] as an alias; state.last copied out",
        "stores: state.last",
        "keepalive: 1 storage",
    ]
    assert "\n  ".join(lines) in step.explain()
    assert (step.meta().inputs, step.meta().outputs) == ([i.meta for i in plan.inputs], [o.meta for o in plan.outputs])
