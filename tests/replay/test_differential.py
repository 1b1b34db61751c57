"""Random programs, and random things done between their calls, in two worlds: one eager and one captured.

GRAPHTRACK_FUZZ_EXAMPLES sets the number of runs, each with three programs. GRAPHTRACK_FUZZ_SEED picks others.
"""

import abc
import array
import collections
import contextlib
import contextvars
import functools
import gc
import io
import itertools
import logging
import os
import subprocess
import sys
import threading
import warnings
import weakref
from random import Random

import pytest
import torch
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.utils._pytree import tree_leaves

import graphtrack
from graphtrack.compat import dynamo
from graphtrack.observe.recorder import serial
from graphtrack.replay.autograd import activation_spill
from graphtrack.replay.guards import exact, fast_check
from graphtrack.replay.guards.conditions import Guard
from graphtrack.replay.plan import derive
from graphtrack.replay.state.readings import Readings
from graphtrack.replay.state.slots import Kind

EXAMPLES = int(os.environ.get("GRAPHTRACK_FUZZ_EXAMPLES", "60"))
SEED = int(os.environ.get("GRAPHTRACK_FUZZ_SEED", "0"))
NUMBERS = itertools.count()

PURE = [
    "{r} = {u} + {v}", "{r} = {u} * s.k", "{r} = ({u} * 0.5).sin()", "{r} = {u}.flip(0)", "{r} = {u}[:]",
    "{r} = torch.cat([{u}, {v}])[1 : n + 1]", "{r} = {u}[:1].expand(n) + torch.cat([{v}, {u}[:0]])", "{r} = s.a[:n]",
    "{r} = s.items[-1][:n] * len(s.items)", "{r} = s.then({u})", "{r} = {u} - {v} if x is y else {u} * {v}.cos()",
    "{r} = {u} + getattr(s, 'extra', 0)", "{r} = {u} * box['k']",
    "{r} = ({u}[None] @ s.a[:n, None]).sum().float().tanh() + {v}",
    "{r} = {u} + torch.rand_like({u})", "{r} = box['h'][:n]", "{r} = {u} * box['weight'][:n]",
]  # fmt: skip
EFFECTS = [
    "{u}.add_(1)", "{u}.mul_(0.5)", "{u}.copy_({v}.cos())", "s.a[:n] += {u}.cos()", "s.last = {u}", "s.last = {u}[:0]",
    "s.a = s.a * 0.5 + {u}[0].cos()", "s.items[0], s.items[-1] = s.items[-1], s.items[0] + 1",
    "box['h'] = {u}.repeat(4)[:8]",
    "s.log.append({u})",
]  # fmt: skip
# State that the function is not given, and that no chain of attributes leads to.
HIDDEN = [
    "{r} = {u} * float(os.environ.get(s.name, 1))", "{r} = {u} * (2 if s.logger.isEnabledFor(20) else 0.5)",
    "{r} = {u} + s.logger.level / 40", "{r} = {u} * Settings().scale", "{r} = {u} * Settings.shift",
    "{r} = {u} + sum(box.scale for box in s.members)", "{r} = {u} * s.variable.get()", "{r} = {u} * s.local.scale",
    "{r} = {u} * s.numbers[1]", "{r} = {u} * s.proxy.scale", "{r} = {u} * s.cached(1).scale",
    "{r} = {u} * len(Settings.__subclasses__())", "{r} = {u} + isinstance(s, s.abstract)",
    "{r} = {u} + s.then.__call__({v})", "{r} = {u} * s.event.is_set()",
]  # fmt: skip
HIDDEN_EFFECTS = [
    "s.logger.info('step')", "s.stream.write('x')", "s.numbers[0] += 1", "{r} = {u} + s.random.random()",
    "{r} = {u} + next(s.counter) % 3", "Settings.calls += 1", "s.variable.set(s.variable.get() % 2 + 1)",
    "{r} = {u} + s.lookup()",
]  # fmt: skip
GRADIENTS = ["{r} = ({u} * s.w[:n]).tanh()", "{r} = {u}.detach() * {v}", "{r} = {u} * s.w[-n:].exp()"]
RESULTS = ["{u}", "{u}, {v}", "{u}[:0], {v} + 1", "{{'a': [{u}[1:], {v}]}}", "None"]


def program(random, templates):
    def line(choices):
        return random.choice(choices).format(r=random.choice("pq"), u=random.choice("xypq"), v=random.choice("xypq"))

    body, result = [line(templates) for _ in range(random.randint(2, 6))], line(RESULTS)
    if random.random() < 0.7:  # or most lines would be overwritten, and have no bearing on any result
        body, result = ["t = 0", *(f"{each}; t = t + (p + q)" for each in body)], f"t, ({result})"
    return "\n    ".join(["def program(x, y, box):", "n, p, q = len(x), x + y, y * 2", *body, f"return {result}"])


# What can be done between calls, and the text of a program that would notice.
CHANGES = {
    "rebind": "s.a", "data": "s.a", "resize": "s.a", "stride": "s.a", "item": "s.items", "length": "s.items",
    "scalar": "s.k", "function": "s.then", "appear": "extra", "weight": "s.w", "step": "s.w", "drop": "",
    "passed weight": "'weight'", "passed data": "'weight'", "environment": "environ", "level": "s.logger",
    "singleton": "Settings()", "class": "Settings.shift", "member": "s.members", "members": "s.members",
    "variable": "s.variable", "local": "s.local", "numbers": "s.numbers", "referent": "s.proxy", "cached": "s.cached",
    "subclass": "__subclasses__", "registry": "s.abstract", "event": "s.event", "table": "s.lookup",
}  # fmt: skip


class State:
    pass


class Box:
    def __init__(self, scale):
        self.scale = scale


class Hidden:
    """What `HIDDEN` reads and `HIDDEN_EFFECTS` changes."""

    def __init__(self, s):
        class Settings:
            only, shift, calls = None, 1.5, 0

            def __new__(cls):
                cls.only = cls.only or super().__new__(cls)
                return cls.only

        def lookup():
            try:
                return self.table["key"]
            except KeyError:
                return 0.5

        self.s, self.Settings, self.referent, self.table, self.subclasses = s, Settings, Box(1), {}, []
        Settings().scale, s.name, s.lookup = 1, f"GRAPHTRACK_FUZZ_{next(NUMBERS)}", lookup
        s.logger, s.stream, s.random, s.counter = logging.Logger("", 30), io.StringIO(), Random(0), itertools.count()
        s.logger.addHandler(logging.StreamHandler(s.stream))
        s.members, s.variable, s.local = {Box(1)}, contextvars.ContextVar("scale", default=1), threading.local()
        s.local.scale, s.numbers, s.proxy = 1, array.array("i", [0, 1]), weakref.proxy(self.referent)
        s.cached, s.abstract, s.event = functools.cache(Box), abc.ABCMeta("Abstract", (), {}), threading.Event()

    def changes(self, value):
        s, settings = self.s, self.Settings
        return {
            "environment": lambda: os.environ.pop(s.name, None) or os.environ.update({s.name: str(value)}),
            "level": lambda: (s.logger.setLevel(40 - s.logger.level), s.logger._cache.clear()),
            "singleton": lambda: setattr(settings(), "scale", value),
            "class": lambda: setattr(settings, "shift", value),
            "member": lambda: [setattr(box, "scale", value) for box in s.members],
            "members": lambda: s.members.add(Box(value)),
            "variable": lambda: s.variable.set(value),
            "local": lambda: setattr(s.local, "scale", value),
            "numbers": lambda: s.numbers.__setitem__(1, value),
            "referent": lambda: setattr(self.referent, "scale", value),
            "cached": lambda: setattr(s.cached(1), "scale", value) if value % 2 else s.cached.cache_clear(),
            "subclass": lambda: self.subclasses.append(type("More", (settings,), {})),
            "registry": lambda: s.abstract.register(State),
            "event": s.event.clear if s.event.is_set() else s.event.set,
            "table": lambda: self.table.pop("key", None) or self.table.update(key=value),
        }

    def values(self):
        s = self.s
        return s.stream.getvalue(), [*s.numbers], s.random.getstate(), self.Settings.calls, s.variable.get()


class World:
    def __init__(self, device, sources, wrap):
        self.device, self.kept, self.old = device, collections.deque(maxlen=6), collections.deque(maxlen=2)
        s = self.s = State()
        s.a, s.items, s.k, s.then, s.last, s.log = self.new(1), [self.new(2), self.new(3)], 0.5, torch.sin, None, []
        s.w = self.new(4).requires_grad_()
        self.weight, self.functions = torch.nn.Parameter(self.new(5), False), []
        self.hidden = Hidden(s)
        for source in sources:
            exec(source, namespace := {"torch": torch, "os": os, "s": s, "Settings": self.hidden.Settings})
            self.functions.append(wrap(namespace["program"]))

    def new(self, value, n=8):
        return (torch.arange(n) * 0.25 + value).cos().to(self.device)

    def arguments(self, kind, value, n):
        base, y = self.new(value, 16), self.new(value + 0.5, n)
        fitting = [t for t in tree_leaves(list(self.kept)) if isinstance(t, torch.Tensor) and t.shape == (n,)]
        x = base[:n]
        return {
            "apart": lambda: (x, y),
            "same": lambda: (x, x),
            "overlapping": lambda: (x, base[1 : n + 1]),
            "strided": lambda: (base[::2][:n], y),
            "state": lambda: (self.s.a[1 : n + 1], y),
            "kept": lambda: (fitting[-1].detach() if fitting else x, y),
            "leaf": lambda: (x.clone().requires_grad_(), y),
        }[kind]()

    def call(self, which, kind, value, n, mode, k):
        (torch.default_generator if self.device.type == "cpu" else torch.cuda).manual_seed(value)
        (x, y), box = self.arguments(kind, value, n), {"k": k, "h": self.new(value), "weight": self.weight}
        modes = {"no_grad": torch.no_grad, "autocast": lambda: torch.autocast(self.device.type, torch.bfloat16)}
        with modes.get(mode, contextlib.nullcontext)():
            self.kept.append((self.functions[which](x, y, box), x, y, box))

    def change(self, what, value, keep):
        s = self.s
        self.old.extend([self.weight.detach()] * keep * what.startswith("passed"))
        self.old.extend([s.a.detach(), s.items[-1], s.w.detach()][value % 3 :][:keep])
        {
            "rebind": lambda: setattr(s, "a", self.new(value)),
            "data": lambda: setattr(s.a, "data", self.new(value)),
            "resize": lambda: s.a.resize_(64 * (value + 1)).copy_(self.new(value, 64 * (value + 1))).resize_(8),
            "stride": lambda: setattr(s.a, "data", s.a.data[:1].expand(8) if s.a.stride(0) else self.new(value)),
            "item": lambda: s.items.__setitem__(-1, self.new(value)),
            "length": lambda: s.items.append(self.new(value)) if len(s.items) < 4 else s.items.pop(),
            "scalar": lambda: setattr(s, "k", value / 4),
            "function": lambda: setattr(s, "then", torch.cos if s.then is torch.sin else torch.sin),
            "appear": lambda: vars(s).pop("extra", None) or setattr(s, "extra", value),
            "weight": lambda: setattr(s, "w", self.new(value).requires_grad_(value % 4 > 0)),
            "step": lambda: s.w.detach().mul_(0.9),
            "passed weight": lambda: setattr(self, "weight", torch.nn.Parameter(self.new(value), False)),
            "passed data": lambda: setattr(self.weight, "data", self.new(value)),
            "drop": self.kept.clear,
            **self.hidden.changes(value),
        }[what]()

    def write_to_kept(self, at):
        tensors = [t for t in tree_leaves(list(self.kept)) if isinstance(t, torch.Tensor) and 0 not in t.stride()]
        for tensor in tensors[at % max(len(tensors), 1) :][:1]:
            if not tensor.requires_grad:
                tensor.add_(1)

    def differentiate(self, at):
        results = [t for t in tree_leaves([kept[0] for kept in self.kept]) if getattr(t, "grad_fn", None)]
        for tensor in results[at % max(len(results), 1) :][:1]:
            tensor.square().sum().backward(retain_graph=True)

    def train(self, which, value):
        """A call, and a backward that frees its graph."""
        self.call(which, "leaf", value, 4, "plain", 1.0)
        result, *arguments = self.kept.pop()
        results = [t for t in tree_leaves(result) if getattr(t, "grad_fn", None)]
        if results:
            sum(t.square().sum() for t in results).backward()
        self.kept.append((None, *arguments))

    def tensors(self):
        s = self.s
        del s.log[:-3]
        everything = tree_leaves([list(self.kept), list(self.old), s.a, s.items, s.w, s.last, s.log])
        found = [t for t in everything if isinstance(t, torch.Tensor)]
        return found + [t.grad for t in found if t.is_leaf and t.grad is not None]


class Machine(RuleBasedStateMachine):
    device = None
    totals = written = None

    @initialize(gradients=st.booleans())
    def write_programs(self, gradients):
        # Hypothesis picks the steps. It repeats its own earlier draws, so that four programs in five would be old ones.
        random = self.random = Random(f"{SEED} {self.totals['passed']}")
        common = PURE + (GRADIENTS * 4 if gradients else EFFECTS)
        sources = [program(random, common + more) for more in ([], HIDDEN, HIDDEN * 2 + HIDDEN_EFFECTS)]
        note("\n".join(sources))
        self.written.update(sources)
        self.worlds = [World(self.device, sources, wrap) for wrap in (lambda function: function, graphtrack.capture)]
        # A device may report an invalid program late, and then for good, so the CPU tries each step first.
        self.trials = [World(torch.device("cpu"), sources, lambda function: function)] * (self.device.type != "cpu")
        self.gradients, self.over, self.has_written = gradients, False, False
        self.changes = [what for what, text in CHANGES.items() if text in "".join(sources)]
        for which in range(3):
            self.both(lambda world, which=which: [world.call(which, "apart", v, 4, "plain", 1.0) for v in range(3)])

    def both(self, action):
        if self.over:
            return
        try:
            for world in (*self.trials, self.worlds[0]):
                action(world)
        except RuntimeError:  # not a valid program, so what follows says nothing
            self.over = True
        else:
            action(self.worlds[1])

    def pick(self, *choices):
        note(repr(choice := self.random.choice(choices)))
        return choice

    @rule(which=st.integers(0, 2))
    def call(self, which):
        kind = self.pick("apart", "apart", "same", "overlapping", "strided", "state", "kept", "leaf")
        kind = "apart" if kind == "leaf" and not self.gradients else kind
        times, n, k = self.pick(1, 2, 3, 4), self.pick(4, 4, 4, 3), self.pick(1.0, 1.0, 1.0, 2.0)
        mode = self.pick("plain", "plain", "plain", "no_grad", "autocast")
        for value in range(times):
            self.both(lambda world, value=value: world.call(which, kind, value, n, mode, k))

    @rule(value=st.integers(1, 8), keep=st.booleans())
    def change_and_call(self, value, keep):
        what = self.pick(*self.changes)
        self.has_written |= what in ("step", "resize")
        self.both(lambda world: world.change(what, value, keep))
        for which in range(3):
            self.both(lambda world, which=which: world.call(which, "apart", value, 4, "plain", 1.0))

    @precondition(lambda self: self.gradients)
    @rule(which=st.integers(0, 2), times=st.integers(1, 5))
    def train(self, which, times):
        for value in range(times):
            self.both(lambda world, value=value: world.train(which, value))

    @rule(at=st.integers(0, 30))
    def use_a_kept_result(self, at):
        try:
            self.both(lambda world: world.differentiate(at) if self.gradients else world.write_to_kept(at))
        except RuntimeError as error:  # outputs are siblings, so a weight that only another one saved counts too
            if not (self.has_written and "modified by an inplace operation" in str(error)):
                raise
            self.over = True

    @rule(what=st.sampled_from(["empty_cache", "collect", "reset"] * 3 + ["liveness"]), which=st.integers(0, 2))
    def housekeeping(self, what, which):
        wrapper = self.worlds[1].functions[which]
        if what == "liveness" and self.totals["passed"] > 100:  # its search would be a quarter of a long run
            what = "collect"
        if what == "liveness":
            tensors = [each for t in self.worlds[1].tensors() for each in (t, t._base) if each is not None]
            reachable = {serial(tensor.untyped_storage()) for tensor in tensors}
            for record in wrapper.liveness().storages:
                assert record.died is None or record.id not in reachable
                assert record.died is not None or record.id in reachable or self.gradients or self.over
        else:
            {"empty_cache": torch.cuda.empty_cache, "collect": lambda: gc.collect(1), "reset": wrapper.reset}[what]()

    @invariant()
    def worlds_agree(self):
        self.compare()

    def compare(self):
        if self.over:
            return
        assert self.worlds[1].hidden.values() == self.worlds[0].hidden.values()
        eager, captured = (world.tensors() for world in self.worlds)
        assert [(t.shape, t.dtype, t.requires_grad) for t in captured] == [
            (t.shape, t.dtype, t.requires_grad) for t in eager
        ]
        assert sharing(captured) == sharing(eager) or self.gradients
        values = [torch.cat([t.detach().cpu().float().flatten() for t in tensors]) for tensors in (captured, eager)]
        assert torch.allclose(*values, rtol=1e-4, atol=1e-4, equal_nan=True), values

    def teardown(self):
        # A run that failed gets the same programs again, for Hypothesis to report it.
        self.totals.update(passed=not isinstance(sys.exception(), Exception))
        self.totals.update(cut_short=getattr(self, "over", False))
        for wrapper in self.worlds[1].functions if hasattr(self, "worlds") else ():
            self.totals.update(programs=1, calls=wrapper.stats.calls, replays=wrapper.stats.replays)
            wrapper.reset()
        for name in [name for name in os.environ if name.removeprefix("GRAPHTRACK_FUZZ_").isdigit()]:
            del os.environ[name]


def sharing(tensors):
    first = {}
    return [first.setdefault(serial(tensor.untyped_storage()), at) for at, tensor in enumerate(tensors)]


def fuzz(device, examples):
    shared = {"device": device, "totals": collections.Counter(), "written": set()}
    machine = seed(SEED)(type("Machine", (Machine,), shared))
    chosen = settings(
        max_examples=examples, stateful_step_count=20, deadline=None, database=None, phases=[Phase.generate],
        suppress_health_check=list(HealthCheck), report_multiple_bugs=False,
    )  # fmt: skip
    with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
        run_state_machine_as_test(machine, settings=chosen)
    return machine.totals + collections.Counter(distinct=len(machine.written))


def in_own_process(*arguments):
    """Hypothesis draws on the constants of every module loaded, and a replay without guards may corrupt the heap."""
    return subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True)


def test_random_programs_equal_eager(device):
    done = in_own_process(str(device))
    assert done.returncode == 0, done.stderr
    print(done.stdout)


def passes(kind):
    return lambda patch: patch.setitem(exact._GUARDS, kind, lambda *_: Guard("true", (True,)))


def without_addresses(patch):
    change = World.change  # a resize would turn the stale address into a write to the heap, not into a wrong value
    patch.setattr(World, "change", lambda self, what, *rest: change(self, what.replace("resize", "data"), *rest))
    guards_of = exact._guards_of
    patch.setattr(
        exact,
        "_guards_of",
        lambda slots, find, uses, **how: guards_of(slots, find, exact.SlotUses(replaced=uses.replaced), **how),
    )


def without_overlap_guards(patch):
    guards = derive._staging_guards
    patch.setattr(derive, "_staging_guards", lambda *args: [each for each in guards(*args) if each.kind == "true"])


SABOTAGE = {
    "values": passes(Kind.VALUE),
    "identities": passes(Kind.IDENTITY),
    "same object": passes(Kind.SAME),
    "keys": passes(Kind.DICT),
    "lengths": passes(Kind.SEQUENCE),
    "addresses": without_addresses,
    "layouts": lambda patch: patch.setattr(dynamo, "tensor_check", lambda tensors: lambda *_: True),
    "modes": lambda patch: patch.setattr(dynamo, "global_state_check", lambda: lambda: True),
    "overlap": without_overlap_guards,
    "fast check": lambda patch: patch.setattr(fast_check.StateCheck, "_unwatch_changed", lambda self: True),
    "readings": lambda patch: patch.setattr(Readings, "add", lambda *_: None),
    "arguments' fast check": lambda patch: patch.setattr(exact.AddressCheck, "__call__", lambda *_: True),
    "leases": lambda patch: patch.setattr(activation_spill.Activations, "move", lambda *_, out: None),
}


@pytest.mark.parametrize("guard", SABOTAGE)
def test_with_a_guard_switched_off_it_finds_a_wrong_result(guard):
    done = in_own_process("cpu", guard)
    assert "found a wrong result" in done.stdout, done.stderr
    print(done.stdout)


def stop_at_a_wrong_result(machine):
    try:
        machine.compare()
    except AssertionError:
        print(f"found a wrong result after {machine.totals['programs']} programs", flush=True)
        os._exit(0)


if __name__ == "__main__":
    exact._WORTH_A_FAST_CHECK = 1  # these programs have few tensors
    if sys.argv[2:]:
        Machine.worlds_agree = invariant()(stop_at_a_wrong_result)
        SABOTAGE[sys.argv[2]](pytest.MonkeyPatch())
    counts = fuzz(torch.device(sys.argv[1]), 1500 if sys.argv[2:] else EXAMPLES)
    print(dict(counts))
    assert counts["replays"] > counts["calls"] / 3
