"""No lock is held over an eager call, no call waits for ever, and a forked child finds every lock free."""

import contextlib
import gc
import os
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import graphtrack
from graphtrack.compat import profile_hook
from graphtrack.memory import deferred
from graphtrack.replay.runtime import locking

TIMEOUT = 30  # only a failing test waits this long


@pytest.fixture
def others():
    with ThreadPoolExecutor(4) as executor:
        yield executor


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(locking, "PATIENCE_SECONDS", 0.2)


@contextlib.contextmanager
def unseen():
    """Waiting is an obstacle, so a capture waits only in code that its profile hook does not see."""
    restore = profile_hook.restorer()
    profile_hook.install(None)
    try:
        yield
    finally:
        restore()


class Gate:
    """Stops the thread that is in the `turn`th call of a function, until the gate is opened."""

    __module__ = "threading"  # whose objects are no part of a function's state

    def __init__(self, turn):
        self.reached, self._opened, self._turns = threading.Event(), threading.Event(), turn
        self.open = self._opened.set

    def __call__(self):
        with unseen():
            self._turns -= 1
            if not self._turns:
                self.reached.set()
                assert self._opened.wait(TIMEOUT)


def test_warm_ups_and_eager_calls_of_one_wrapper_run_side_by_side(bench, others):
    together, x = threading.Barrier(4, timeout=TIMEOUT), bench.vector()

    @graphtrack.capture
    def step(x):
        total = x.sum().item()  # a capture gets no further
        together.wait()
        return x * total

    with pytest.warns(graphtrack.GraphtrackWarning, match="item"):
        for _ in range(4):
            assert all(torch.equal(result, x * 28) for result in others.map(step, [x] * 4))
    assert (step.stats.calls, step.stats.replays) == (16, 0)


def test_a_capture_that_joins_a_thread_which_calls_a_wrapper_is_refused_by_name(bench, impatient):
    inner, x, seen = graphtrack.capture(lambda x: x + 1), bench.vector(), []
    [inner(x) for _ in range(3)]

    def call_inner():
        seen.append(inner(x))

    @graphtrack.capture(split=False)
    def outer(x):
        with unseen():
            (thread := threading.Thread(target=call_inner)).start()
            thread.join()
        return x * 2

    with pytest.warns(graphtrack.GraphtrackWarning, match=r"waits for a thread(?s:.*)thread.join\(\)"):
        assert all(torch.equal(outer(x), x * 2) for _ in range(6))
    assert outer.stats.replays == 0
    assert len(seen) >= 6 and all(torch.equal(each, x + 1) for each in seen)
    assert "rather than wait any longer for another thread" in inner.explain()


@pytest.mark.parametrize("through", ["the same wrapper", "another wrapper"])
def test_a_call_that_gets_no_turn_finds_the_programs_own_state_and_its_effects_stay(bench, others, impatient, through):
    def program(wrap):
        net, gate, held = bench.net(), Gate(4), types.SimpleNamespace(last=None)

        def forward(x):
            gate()
            held.last = x.detach() + 1
            return net(x)

        def train(function, seed, rows=4):
            function(bench.rows(seed, rows)).sum().backward()
            return held.last

        step = wrap(forward)
        other = step if through == "the same wrapper" else wrap(forward)
        [train(other, seed, rows=2) for seed in range(2)]
        worker = others.submit(lambda: [train(step, seed) for seed in range(2)])
        assert gate.reached.wait(TIMEOUT)
        train(other, 2, rows=2)  # while the worker's capture has leaves of its own in `net`
        meanwhile = held.last, [p.grad.clone() for p in net.parameters()]
        gate.open()
        return meanwhile, worker.result(TIMEOUT), [train(step, s) for s in range(4)], [p.grad for p in net.parameters()]

    step = bench.same(program, tolerance=1e-4, graphed=False)
    assert ("since it waits for a thread" in step.explain(), step.stats.replays >= 3) == (True, True)


def test_a_capture_waits_for_its_wrappers_eager_calls_or_is_put_off(bench, others, impatient):
    gate, total, x = Gate(2), bench.vector(), bench.vector()

    @graphtrack.capture(strict=True)
    def step(x):
        gate()
        return total.add_(x.sum())

    step(x)
    warming_up = others.submit(step, x[:2])
    assert gate.reached.wait(TIMEOUT)
    step(x)
    assert (step.stats.captures, "another thread's eager call" in step.explain()) == (0, True)
    gate.open()
    warming_up.result(TIMEOUT)
    step(x)
    assert (step.stats.captures, total.tolist()) == (1, bench.vector(3 * 28 + 1).tolist())


def test_a_slow_capture_that_keeps_working_is_waited_for(bench, others, impatient):
    gate, x, small = Gate(2), bench.vector(), graphtrack.capture(lambda x: x + 1)
    gate.open()

    @graphtrack.capture(strict=True)
    def slow(x):
        gate()
        return x * sum(range(40_000_000))

    [small(x) for _ in range(2)]
    capturing = others.submit(lambda: [slow(x) for _ in range(2)])
    assert gate.reached.wait(TIMEOUT)
    assert torch.equal(small(x), x + 1)
    capturing.result(TIMEOUT)
    assert (small.stats.replays, slow.stats.replays) == (2, 1)


def test_a_capture_on_one_device_does_not_hold_up_replays_on_another(cuda, others):
    gate, x, on_host = Gate(2), cuda.vector(), graphtrack.capture(lambda x: x + 1)
    step = graphtrack.capture(lambda x: gate() or x * 2, strict=True)
    [on_host(torch.ones(2)) for _ in range(2)]
    capturing = others.submit(lambda: [step(x) for _ in range(2)])
    assert gate.reached.wait(TIMEOUT)
    assert on_host(torch.ones(2)).tolist() == [2, 2]
    gate.open()
    capturing.result(TIMEOUT)
    assert (on_host.stats.replays, step.stats.replays) == (2, 1)


def test_a_backward_that_gets_no_turn_says_so(bench, others, monkeypatch):
    monkeypatch.setattr("graphtrack.replay.autograd.backward.LONG_PATIENCE_SECONDS", 0.2)
    gate, net, x = Gate(2), graphtrack.capture(bench.net()), bench.rows()
    loss, stuck = [net(x) for _ in range(2)][1].sum(), graphtrack.capture(lambda x: gate() or x * 2)
    capturing = others.submit(lambda: [stuck(x) for _ in range(2)])
    assert gate.reached.wait(TIMEOUT)
    with pytest.raises(graphtrack.GraphtrackError, match="wait outside the captured function"):
        loss.backward(retain_graph=True)
    gate.open()
    capturing.result(TIMEOUT)
    loss.backward()
    plain = bench.net()
    plain(x).sum().backward()
    torch.testing.assert_close([p.grad for p in net.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("turn", [1, 2], ids=["warm-up", "capture"])
def test_a_child_that_is_forked_during_another_threads_call_has_its_own_state_and_captures(others, turn):
    gate, x, total = Gate(turn), torch.ones(2), torch.zeros(2)

    @graphtrack.capture
    def step(x):
        total.add_(x)
        gate()
        return total * 2

    calls = others.submit(lambda: [step(x) for _ in range(2)])
    assert gate.reached.wait(TIMEOUT)
    if (child := os.fork()) == 0:
        signal.alarm(TIMEOUT)
        try:
            results = [step(x)[0].item() for _ in range(4)]
            os._exit(0 if (results, step.stats.replays >= 2, gc.isenabled()) == ([4, 6, 8, 10], True, True) else 1)
        finally:
            os._exit(2)
    status = os.waitpid(child, 0)[1]
    gate.open()
    assert (os.waitstatus_to_exitcode(status), calls.result(TIMEOUT)[1].tolist()) == (0, [4, 4])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_while_finalizers_are_held_off_has_them_back(others):
    gate = Gate(1)

    def hold():
        with deferred.undisturbed():
            gate()

    holding = others.submit(hold)
    assert gate.reached.wait(TIMEOUT)
    if (child := os.fork()) == 0:
        os._exit(0 if gc.isenabled() and not deferred._captures else 1)
    status = os.waitpid(child, 0)[1]
    gate.open()
    holding.result(TIMEOUT)
    assert os.waitstatus_to_exitcode(status) == 0
