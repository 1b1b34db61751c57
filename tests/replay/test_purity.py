"""What a call runs is pure, or guarded, or runs for real: so each effect happens once for each call."""

import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import datetime
import functools
import gc
import itertools
import json
import logging
import math
import os
import pathlib
import queue
import random
import re
import signal
import sys
import threading
import time
import types
import uuid
import warnings

import numpy as np
import pytest
import torch
from numpy.random import rand

import graphtrack

CALLS = range(6)
VARIABLE = contextvars.ContextVar("scale", default=1)
pytestmark = pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")


def work(x):
    return (x * 2 + 1).sin().cos().exp()


@pytest.fixture
def logger():
    """With the messages that it has handled in `seen`."""
    made, handler = logging.Logger("purity"), logging.Handler()
    made.manager, made.seen = logging.Manager(logging.root), []
    made.manager.loggerDict["purity"] = made
    handler.emit = lambda record: made.seen.append(record.getMessage())
    made.addHandler(handler)
    return made


@dataclasses.dataclass
class Stamped:
    at: int = dataclasses.field(default_factory=time.time_ns)


COIN = functools.partial(random.getrandbits, 40)
NEW_EACH_TIME = {
    "a partial": lambda: COIN(),
    "a partial made inside": lambda: functools.partial(random.getrandbits, 40)(),
    "map": lambda: sum(map(random.getrandbits, [40])),
    "a default factory": lambda: Stamped().at,
    "datetime": lambda: datetime.datetime.now().microsecond,
    "uuid": lambda: uuid.uuid4().int,
    "urandom": lambda: int.from_bytes(os.urandom(6)),
    "an unseeded RandomState": lambda: np.random.RandomState().randint(1 << 30),
    "a draw imported by name": lambda: int(rand() * 2**40),
}


@pytest.mark.parametrize("name", NEW_EACH_TIME)
def test_a_value_that_is_new_each_time_is_not_baked_in(bench, name):
    source = NEW_EACH_TIME[name]
    function = graphtrack.capture(lambda x: x.double() * (source() % 2**40))
    assert len({function(bench.vector(1))[0].item() for _ in CALLS}) == len(CALLS)


def test_pure_functions_of_the_standard_library_stay_in_one_graph(bench):
    def step(x):
        counts = collections.Counter(re.findall("a", json.dumps({"a": pathlib.Path("a/b.txt").suffix})))
        with contextlib.ExitStack(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            scale = math.prod(itertools.chain(counts.values(), [datetime.date(2020, 1, 2).day]))
        return x * scale * np.random.RandomState(0).rand() * len(os.path.join("a", "b"))

    bench.same(lambda wrap: [*map(wrap(step), map(bench.vector, CALLS))], strict=True)


@pytest.mark.parametrize(
    "read",
    [lambda: os.getenv("SCALE", "1"), lambda: os.environ.get("SCALE") or 1, lambda: 2 + ("SCALE" in os.environ)],
    ids=["getenv", "get", "in"],
)
def test_an_environment_variable_is_guarded(bench, monkeypatch, read):
    def program(wrap):
        function, results = wrap(lambda x: x * int(read())), []
        for value in (None, "2", "3", None):
            monkeypatch.setenv("SCALE", value) if value else monkeypatch.delenv("SCALE", raising=False)
            results += [function(bench.vector(i)) for i in range(3)]
        return results

    assert "os.environ['SCALE']" in bench.same(program, strict=True).explain()


def test_a_file_is_read_on_each_call(bench, tmp_path):
    def program(wrap):
        path = tmp_path / "scale"
        function = wrap(lambda x: work(x) * float(path.read_text()))
        return [path.write_text(str(i)) and function(bench.vector()) for i in CALLS]

    bench.same_eagerly(program, "read_text|open")


def test_a_disabled_log_call_stays_in_one_graph_until_its_level_is_on(bench, logger):
    def step(x):
        logger.debug("step")
        return work(x)

    logger.setLevel(logging.INFO)
    function = bench.same(lambda wrap: [*map(wrap(step), map(bench.vector, CALLS))], split=False)
    logger.setLevel(logging.DEBUG)
    for i in CALLS:
        function(bench.vector(i))
    assert logger.seen == ["step"] * len(CALLS)
    logger.setLevel(logging.INFO)
    replays = function.stats.replays
    function(bench.vector())
    assert function.stats.replays == replays + 1


@pytest.mark.parametrize("split", [False, True])
def test_effects_around_an_obstacle_happen_once_for_each_call(bench, logger, split):
    items, lock = queue.SimpleQueue(), threading.Lock()
    put = functools.partial(logger.warning, "put")

    def step(x):
        try:
            y = work(x) * x.sum().item()
            put()
        finally:
            logger.warning("done")
        with lock:
            return work(y)

    function = graphtrack.capture(step, split=split)
    for i in CALLS:
        items.put(function(bench.vector(i)))
    assert (logger.seen, lock.locked()) == (["put", "done"] * len(CALLS), False)
    torch.testing.assert_close(items.get(), step(bench.vector(0)))


def test_a_lock_is_held_on_each_call(bench):
    lock = threading.Lock()

    def step(x):
        with lock:
            return work(x)

    bench.same_eagerly(lambda wrap: [*map(wrap(step), map(bench.vector, CALLS))], "lock")
    assert not lock.locked()


@pytest.mark.parametrize(("action", "shown"), [("always", 6), ("default", 1), ("ignore", 0)])
def test_a_warning_is_shown_as_often_as_in_eager(bench, action, shown):
    def step(x):
        warnings.warn("careful", FutureWarning, stacklevel=1)
        return work(x)

    function = graphtrack.capture(step, split=False)
    for each, expected in ((action, shown), ("always", 6)):
        with warnings.catch_warnings(record=True, action=each) as caught:
            for i in CALLS:
                function(bench.vector(i))
        assert sum(one.category is FutureWarning for one in caught) == expected
    assert bool(function.stats.replays) == (action != "always")


SWITCHES = {
    "benchmark": (
        lambda: torch.backends.cudnn.benchmark,
        lambda on: setattr(torch.backends.cudnn, "benchmark", on),
    ),
    "grad mode": (lambda: not torch.is_grad_enabled(), lambda on: torch.set_grad_enabled(not on)),
    "anomaly mode": (torch.is_anomaly_enabled, lambda on: torch.autograd.set_detect_anomaly(on)),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "a context variable": (lambda: VARIABLE.get() == 2, lambda on: VARIABLE.set(1 + on)),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_that_a_call_leaves_on_is_on_after_each_call(bench, name):
    is_on, turn = SWITCHES[name]

    def step(x):
        turn(True)
        return work(x)

    function = graphtrack.capture(step)
    try:
        for starts_on in [True] * 3 + [False] * 6:
            turn(starts_on)
            function(bench.vector())
            assert is_on()
    finally:
        turn(False)


@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.parametrize("has_obstacle", [False, True])
def test_a_switch_that_a_call_puts_back_is_on_only_in_between(bench, name, has_obstacle):
    is_on, turn = SWITCHES[name]

    def step(x):
        y, before = work(x), is_on()
        turn(True)
        y = work(y) + is_on()
        y = y + (y.sum().item() if has_obstacle else 0) + is_on()
        y = work(y) + is_on()
        turn(before)
        return work(y) + is_on()

    def program(wrap):
        turn(False)
        function = wrap(step)
        return [(function(bench.vector(i)), is_on()) for i in range(8)]

    bench.same(program, strict=not has_obstacle, graphed=not has_obstacle, tolerance=1e-4)


def test_a_token_crosses_the_parts_of_a_split_call(bench):
    def step(x):
        token = VARIABLE.set(3)
        y = work(x) * VARIABLE.get()
        y = y + y.sum().item()
        y = work(y) * VARIABLE.get()
        VARIABLE.reset(token)
        return work(y) * VARIABLE.get()

    bench.same(lambda wrap: [(*map(wrap(step), map(bench.vector, range(10))), VARIABLE.get())], tolerance=1e-4)


def test_a_setting_that_the_function_asks_for_is_guarded(bench, monkeypatch):
    def program(wrap):
        function, results = wrap(lambda x: x * (2 + torch.backends.cudnn.benchmark)), []
        for value in (False, True):
            monkeypatch.setattr(torch.backends.cudnn, "benchmark", value)
            results += [function(bench.vector(i)) for i in range(3)]
        return results

    bench.same(program, strict=True)


@pytest.mark.parametrize("signs", [(-1, 4), (4, -1)])
def test_a_fallback_is_taken_only_when_its_op_fails(bench, signs):
    def factor(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + 10 * torch.eye(2, device=a.device))

    def program(wrap):
        function = wrap(factor)
        return [function(sign * torch.eye(2, device=bench.device)) for sign in signs for _ in range(4)]

    bench.same(program, graphed=False)


def test_a_fallback_for_low_memory_ends_with_the_shortage(cuda, room_for):
    @graphtrack.capture
    def step(x):
        try:
            return x.repeat(2 << 20).sum() * 0 + 1
        except torch.OutOfMemoryError:
            return x.sum() * 0 + 2

    x = cuda.vector()
    with room_for(30 << 20):
        assert [step(x).item() for _ in range(3)] == [2] * 3
    assert [step(x).item() for _ in range(3)] == [1] * 3


def test_a_view_that_cannot_be_taken_is_no_obstacle(bench):
    def flat(x):
        try:
            return x.t().view(-1)
        except RuntimeError:
            return x.t().reshape(-1)

    bench.same(lambda wrap: [*map(wrap(flat), map(bench.rows, CALLS))], strict=True)


HOST_READS = {
    "FloatTensor": lambda x: torch.FloatTensor([x.sum(), x.max()]),
    "LongTensor": lambda x: torch.LongTensor([x.sum().long()]),
    "an index list": lambda x: x[None][:, [x.min().long(), 1]] + 0,
    "a new generator": lambda x: x + torch.rand(8, device=x.device, generator=torch.Generator(x.device)),
}


@pytest.mark.parametrize("name", HOST_READS)
def test_what_no_op_shows_is_not_baked_in(bench, name):
    bench.same(lambda wrap: [*map(wrap(HOST_READS[name]), map(bench.vector, CALLS))], graphed=False)


def test_record_stream_protects_an_argument_on_each_call(cuda):
    def step(x):
        x.record_stream(torch.cuda.current_stream())
        return work(x)

    cuda.same_eagerly(lambda wrap: [*map(wrap(step), map(cuda.vector, CALLS))], "record_stream")


def test_another_threads_draws_are_neither_undone_nor_blamed(bench):
    drawn, stop = [], threading.Event()

    def load():
        while not stop.wait(0.0002):
            drawn.append(np.random.rand())

    def step(x):
        for _ in range(200):
            x = x + 1
        return x

    thread = threading.Thread(target=load)
    thread.start()
    try:
        bench.same(lambda wrap: [*map(wrap(step), map(bench.vector, CALLS))], strict=True)
    finally:
        stop.set()
        thread.join()
    assert len(set(drawn)) == len(drawn)


def test_another_threads_draws_from_the_generator_of_a_cpu_call_are_not_undone():
    drawn, stop = [], threading.Event()

    def load():
        while not stop.wait(0.0002):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    def step(x):
        for _ in range(50):
            x = torch.nn.functional.dropout(x) + torch.randn(8)
        return x

    function, thread = graphtrack.capture(step, strict=True), threading.Thread(target=load)
    thread.start()
    try:
        for _ in range(8):
            function(torch.ones(8))
    finally:
        stop.set()
        thread.join()
    assert len(set(drawn)) == len(drawn)


def test_a_handlers_exception_comes_out_of_the_call_that_captures(bench):
    def time_out(number, frame):
        raise TimeoutError

    def send(frame, event, argument):
        if frame.f_code is work.__code__ and not sent:
            sent.append(signal.raise_signal(signal.SIGUSR1))

    function, sent = graphtrack.capture(work, strict=True), []
    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        function(bench.vector())
        sys.settrace(send)
        with pytest.raises(TimeoutError):
            function(bench.vector())
    finally:
        sys.settrace(None)
        assert signal.signal(signal.SIGUSR1, previous) is time_out
    torch.testing.assert_close(function(bench.vector(1)), work(bench.vector(1)))
    assert function.stats.replays


@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
def test_torchs_profiler_goes_on_after_a_capture(bench):
    def afterwards():
        return torch.ones(1)

    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(with_stack=True, activities=activities):
        tracer = sys.getprofile()
        bench.same(lambda wrap: [*map(wrap(work), map(bench.vector, CALLS))], strict=True)
        assert sys.getprofile() is tracer
        afterwards()


def test_a_profiler_inside_the_function_runs_on_each_call(bench):
    def step(x):
        with cProfile.Profile() as profile:
            y = work(x)
        return y, len(profile.getstats()) > 0

    bench.same(lambda wrap: [*map(wrap(step), map(bench.vector, CALLS))], graphed=False)
    assert sys.getprofile() is None


def test_nothing_is_captured_at_a_debuggers_prompt(bench):
    config, x = types.SimpleNamespace(scale=2), bench.vector()
    function = graphtrack.capture(lambda x: x * config.scale)

    def prompt(frame, event, argument):
        sys.settrace(None)
        for _ in range(3):
            function(x)

    sys.settrace(prompt)
    work(x)
    config.scale = 5
    assert (function.stats.calls, function.stats.captures) == (3, 0)
    torch.testing.assert_close([function(x) for _ in range(3)], [x * 5] * 3)
    assert function.stats.replays


def test_a_collection_as_the_watch_begins_hides_nothing(bench, monkeypatch):
    class Collecting(list):
        """Any allocation can start a collection: here, one does as soon as there is a callback."""

        def append(self, callback):
            self.insert(len(self), callback)

        def insert(self, at, callback):
            super().insert(at, callback)
            for phase, each in itertools.product(("start", "stop"), self * (len(self) == 1)):
                each(phase, {})

    monkeypatch.setattr(gc, "callbacks", Collecting())
    function = graphtrack.capture(lambda x: x.double() * random.getrandbits(40))
    assert len({function(bench.vector(1))[0].item() for _ in CALLS}) == len(CALLS)


def test_equal_code_in_a_library_is_not_taken_for_the_programs(bench):
    source = "def scaled(x):\n    return x * globals()['SCALE']"
    spaces = [{"SCALE": 1}, {"SCALE": 1}]
    for space, file in zip(spaces, (torch.__file__, __file__), strict=True):
        exec(compile(source, file, "exec"), space)
    graphtrack.capture(spaces[0]["scaled"])(bench.vector())

    def program(wrap):
        function, results = wrap(spaces[1]["scaled"]), []
        for spaces[1]["SCALE"] in (1, 1, 1, 1, 2):
            results.append(function(bench.vector()))
        return results

    bench.same(program)


def test_a_warning_that_is_shown_once_is_shown_again_under_new_filters(bench):
    def program(wrap):
        step, counts = wrap(lambda x: warnings.warn("old", FutureWarning, stacklevel=1) or x + 1), []
        for _ in range(3):
            with warnings.catch_warnings(record=True, action="default", category=FutureWarning) as caught:
                for _ in range(6):
                    step(bench.vector())
            counts.append(len(caught))
        return counts

    bench.same(program)
