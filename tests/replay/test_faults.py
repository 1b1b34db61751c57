"""Whatever strikes, and wherever, the wrapper stays usable and the process is left as it was."""

import functools
import gc
import itertools
import os
import signal
import subprocess
import sys
import time
import types
import warnings

import pytest
import torch

import graphtrack
from graphtrack.memory import collector, deferred
from graphtrack.replay.guards import exact, fingerprint
from graphtrack.replay.plan import generate
from graphtrack.replay.record import capture
from graphtrack.replay.runtime import pool
from graphtrack.replay.state import hints

PACKAGE = os.path.dirname(graphtrack.__file__)
STAGES = {"warm-up": 0, "capture": 1, "replay": 2, "backward's warm-up": 1, "backward's capture": 2}


def process_state():
    return (
        gc.isenabled(), len(gc.callbacks), sys.getprofile(), signal.getsignal(signal.SIGINT), len(deferred._captures),
        torch._C._len_torch_dispatch_stack(), torch.is_grad_enabled(), torch.is_autocast_cache_enabled(),
        torch.autograd.is_multithreading_enabled(), torch._C._is_torch_function_enabled(),
        torch.cuda.is_available() and (torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()),
    )  # fmt: skip


def reserved(device):
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() if device.type == "cuda" else 0


class Program:
    """A step with state, an attribute that it stores, and an input that is staged."""

    def __init__(self, bench, wrap, *, training):
        self.bench, self.training = bench, training
        net, held = self.net, self.held = bench.net(), types.SimpleNamespace(count=bench.vector(0, 1), last=None)

        def step(x):
            held.count.add_(1)
            held.last = x * 2
            return net(x)

        self.step = wrap(step)

    def forward(self, seed):
        self.net.zero_grad()
        with torch.set_grad_enabled(self.training):
            self.y = self.step(self.bench.rows(seed))

    def backward(self):
        if self.training:
            with torch.autograd.set_multithreading_enabled(False):  # only the main thread is interrupted
                self.y.square().sum().backward()

    def __call__(self, seed):
        before = self.held.count.clone()
        self.forward(seed)
        self.backward()
        return self.y.detach(), self.held.count - before, self.held.last, [p.grad for p in self.net.parameters()]

    def assert_recovers(self):
        assert all(type(p) is torch.nn.Parameter and p.untyped_storage().resizable() for p in self.net.parameters())
        eager, replays = Program(self.bench, lambda step: step, training=self.training), self.step.stats.replays
        for seed in range(4):
            torch.testing.assert_close(self(seed), eager(seed))
        assert self.step.stats.replays >= replays + 2


def interrupted(action, at, within):
    """Send SIGINT as graphtrack enters its function number `at`. Returns how many it entered, and if it was raised."""
    entered = 0

    def trace(frame, event, argument):
        nonlocal entered
        code = frame.f_code
        # Python drops what is raised in a finalizer, or in a generator that it is closing.
        if (
            code.co_filename.startswith(within)
            and code.co_name != "<genexpr>"
            and not any(map(is_finalizer, stack(frame)))
        ):
            entered += 1
            if entered == at:
                signal.raise_signal(signal.SIGINT)

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return entered, True
    finally:
        sys.settrace(None)
    return entered, False


def stack(frame):
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_finalizer(frame):
    names = "note_death", "__del__", "on_death", "<lambda>", "_start", "_stop"
    return frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name in names


@pytest.mark.parametrize("stage", STAGES)
def test_ctrl_c_at_any_point_is_raised_and_leaves_a_usable_wrapper(bench, stage):
    interrupt_throughout(bench, stage, PACKAGE, points=int(os.environ.get("GRAPHTRACK_INTERRUPTS", "12")))


def test_ctrl_c_as_a_backwards_warm_up_holds_or_releases_finalizers(cuda):
    interrupt_throughout(cuda, "backward's warm-up", (deferred.__file__, collector.__file__), points=sys.maxsize)


def interrupt_throughout(bench, stage, within, *, points):
    in_backward = stage.startswith("backward")

    def attempt(at):
        program = Program(bench, graphtrack.capture, training=in_backward)
        for seed in range(STAGES[stage]):
            program(seed)
        if in_backward:
            program.forward(7)
        entered, raised = interrupted(program.backward if in_backward else lambda: program.forward(7), at, within)
        assert raised == (0 < at <= entered), at
        assert process_state() == state, at
        assert program.held.count.item() - STAGES[stage] in (0, 1)
        program.assert_recovers()
        program.step.reset()
        return entered

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        state = process_state()
        attempt(0)
        entered, memory = attempt(0), reserved(bench.device)
        assert entered > 1
        for at in range(1, entered + 1, max(entered // points, 1)):
            attempt(at)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert reserved(bench.device) <= memory


FAILING = {
    "the walk": (hints, "take_snapshot"),
    "comparing states": (fingerprint, "fingerprint_of"),
    "making the pool": (pool, "byte_buffer"),
    "making stand-ins": (capture, "StandIns"),
    "describing results": (capture, "Results"),
    "deriving guards": (exact, "slot_guards"),
    "writing guards": (generate, "write_guards"),
    "planning copies": (generate, "copier"),
}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
@pytest.mark.parametrize("stage", FAILING)
def test_an_error_at_any_stage_leaves_a_usable_wrapper(bench, stage, error, training):
    def fail(*args, **kwargs):
        struck.append(stage)
        raise error("no memory")

    Program(bench, graphtrack.capture, training=training).assert_recovers()
    state, memory, struck = process_state(), reserved(bench.device), []
    for failing_call in range(3):
        program = Program(bench, graphtrack.capture, training=training)
        for seed in range(failing_call):
            program(seed)
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr(*FAILING[stage], fail)
            try:
                program(7)
            except error as raised:
                assert str(raised) == "no memory"
        assert process_state() == state
        program.assert_recovers()
        del program
    assert struck or stage == "making the pool"  # another test's graphs may have left one
    assert reserved(bench.device) <= memory


FULL_DEVICE = """
import torch, graphtrack
def wide(x, mib):
    return (x[:1].expand(mib << 18) + 1)[-8:] * x
if torch.cuda.mem_get_info()[1] > 1 << 30:
    raise SystemExit(77)
x, function = torch.arange(8.0, device="cuda"), graphtrack.capture(wide)
for mib in (32, 96):  # the second makes the pool grow
    for call in range(2):  # the warm-up, and the capture
        torch.cuda.empty_cache()
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - (16 << 20), dtype=torch.uint8, device="cuda")
        try:
            function(x, mib)
        except torch.OutOfMemoryError:
            print("full")
        del ballast
        assert torch.equal(function(x, mib), wide(x, mib))
    replays = function.stats.replays
    assert all(torch.equal(function(x, mib), wide(x, mib)) for _ in range(3))
    assert function.stats.replays >= replays + 2, function.explain()
function.reset()
torch.cuda.empty_cache()
print(torch.cuda.memory_reserved() >> 20)
"""


@pytest.mark.cuda
def test_on_a_device_that_is_really_full_it_raises_as_eager_does_and_recovers():
    small = os.environ | {"CUDASIM_MEMORY_MB": "512"}
    done = subprocess.run([sys.executable, "-c", FULL_DEVICE], capture_output=True, text=True, env=small)
    if done.returncode == 77:
        pytest.skip("needs a small device of its own; test_memory.py limits the allocator instead")
    assert done.returncode == 0, done.stderr
    *fulls, left = done.stdout.split()
    assert (fulls, int(left) <= 4) == (["full"] * 4, True)


def test_a_handler_of_the_users_gets_every_signal_that_came_during_a_capture():
    def step(x):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        return x + 1

    function, count = graphtrack.capture(step), itertools.count()
    previous = signal.signal(signal.SIGINT, functools.partial(lambda note, *_: note(), count.__next__))
    try:
        function(torch.ones(1)), function(torch.ones(1))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (next(count), function.stats.captures) == (4, 1)


def test_what_a_handler_does_during_a_warm_up_is_not_the_functions_doing():
    function, times = graphtrack.capture(lambda x: (signal.raise_signal(signal.SIGUSR1), x + 1)[1], strict=True), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: times.append(time.time()))
    try:
        results = [function(torch.ones(1)).item() for _ in range(4)]
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (results, function.stats.replays) == ([2] * 4, 3)
