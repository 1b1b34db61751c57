"""Random programs with obstacles anywhere, called in two worlds: one eager and one captured.

`python tests/replay/test_split_differential.py DEVICE FIRST_SEED COUNT` runs many, and prints each that fails.
"""

import collections
import contextlib
import gc
import linecache
import re
import sys
import time
import traceback
import types
import warnings
from random import Random

import pytest
import torch
from torch.utils._pytree import tree_flatten

import graphtrack

PRELUDE = """\
import contextlib, functools, random
import torch
from torch import nn
import graphtrack

SCALE, ERRORS = 0.5, (ValueError, NameError, LookupError)

@graphtrack.eager
def marked(x, by=1.0):
    log.append(("marked", len(log)))
    return x * by + len(log) % 3

def passed_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

def counted(function):
    def wrapper(*args, **kwargs):
        s.count += 1
        result = function(*args, **kwargs)
        return (result * 0.5).sin().cos() + 0.25
    return wrapper

@contextlib.contextmanager
def noted(name):
    log.append(("enter", name))
    try:
        yield 0.75
    finally:
        log.append(("exit", name))

class Base:
    def bias(self):
        return 0.25

def scaling_hook(module, args, result):
    return (result * 0.5).sin() + args[0].cos()

def reading_hook(module, args, result):
    log.append(result.sum().item())

def pre_hook(module, args):
    return (args[0].cos(), *args[1:])

def other_forward(self, x, y=None):
    x = (x * self.weight).cos().sin() * 0.5
    log.append(x.max().item())
    return (x + self.weight).tanh().sin() - 0.25
"""
# `r` is assigned, `u` and `v` are read, `k` is a number and `id` tells one statement from another.
WORK = [
    "{r} = ({u} * {k} + {v}).sin() - 0.25", "{r} = ({u} * s.weight).tanh() + {v}.cos()",
    "{r} = ({u} - {v}.flip(1)).cos() * {k}", "{r} = ({u} @ s.matrix).sin() + {v} * s.gain",
    "{r} = ({u} + s.buffer).cos() * SCALE - {v}", "a, b = (b * {k}).sin(), (a + {u}).cos()",
    "{r} = sum((z * {k}).sin() for z in ({u}, {v}))", "{r} = torch.stack([z.cos() for z in (a, b)]).mean(0) * {k}",
    "{r} = (late := ({u} * {k}).sin()) + {v}.cos()", "{r} = ({u} + torch.rand_like({u})).sin() * {k}",
]  # fmt: skip
PLAIN = [
    "{r} = {u}", "s.last = {u}.detach()", "log.append({id})", "s.buffer.mul_(0.5).add_({u}.detach()[0])",
    "s.buffer = s.buffer * 0.5 + {u}.detach()[0]", "late = {u}.cos()", "n = {id}", "n += 1", "{r} = {u} + n % 3",
    "kept.append({u}.sin())", "{r} = kept[-1] + len(kept)", "kept = [{u}, *kept[:1]]", "kept[0] = {u} * {k}",
    "box['v'] = {u}.cos()", "{r} = box.get('v', {v}) * {k}", "box['kept'] = kept; box['kept'].append({u})",
    "{r} = {u}[:]", "{r} = {u} if a is b else {v} * 0.5", "box = dict(box, v={u})", "{r} = {u}.detach()",
    "s.kept = kept", "{r} = {u} + s.kept[-1].detach().mean()", "late = {u} * 2; {r} = late + {v}; del late",
]  # fmt: skip
RISKY = ["{r} = {u} + late", "del late", "assert {test}, {id}", "{r} = {u} + {v}[n % 4]", "{r} = {u} + box['v']"]
IN_PLACE = ["{r} += {u}.sin()", "{r}.mul_(0.5)", "{r}[0] = {u}[-1].cos()", "kept[-1].mul_(0.5)", "row.add_(0.25)"]
OBSTACLES = [
    "log.append({u}.sum().item())", "log.append({u}.sum().item())", "n = int({u}.sum().item() > 0)",
    "{r} = {u} * {v}.mean().item()", "{r} = {u} + {v}[{v} > 0.2].sum().sin()", "{r} = {u} * random.random()",
    "s.count += 1", "{r} = {u} + s.count % 2; s.count += 1", "s.history.append({u}.detach()[0].sum())",
    "s.cache = torch.cat([s.cache, {u}.detach()[:1]]); {r} = {v} + s.cache.mean(0)", "{r} = marked({u})",
    "{r} = marked({u}.sin(), by={k}).cos()", "{r} = {u} * s.rate", "log.append({u}[0].tolist())",
    "picked = {u}[{u} > 0]; {r} = {v} + (picked * 2).sin().cos().sum().sin()",
]  # fmt: skip
TESTS = [
    "{u}.sum() > 0", "{u}[0, 0] > {v}[-1, 1]", "{u}.mean().item() < 0.4", "random.random() < 0.5", "s.count % 2",
    "n % 2", "s.flag", "not s.flag", "len({u}) > 2", "(n := int({u}.argmax())) > 3",
]  # fmt: skip
MANAGERS = ["torch.no_grad()", "noted({id})", "noted({id}) as gain", "contextlib.suppress(*ERRORS)"]
CALLS = ["{f}({u}, {v})", "{f}({u}, y={v})", "{f}({u}, {v}, 0.25)", "{f}({u}, {v}, gain={k})", "{f}(*(a, b), **{{}})"]
OVER_LAYERS = [
    ("for layer in s.layers:", "{r} = layer({r})"), ("for layer in s.layers[1:]:", "{r} = layer({r}, {u})"),
    ("for at, layer in enumerate(s.layers):", "{r} = layer({r}, y={u}) + at"),
    ("for layer, by in zip(s.layers, (0.5, 1.5, 1.0)):", "{r} = layer({r}) * by"),
    ("for at in range(len(s.layers)):", "{r} = s.layers[at]({r})"),
    ("for _ in range(1):", "{r} = nn.Sequential(*s.layers)({r})"), ("for _ in s.layers[:1]:", "{r} = s.sequence({r})"),
    ("for layer in reversed(s.layers):", "{r} = {r} + layer({r}).sin()"),
]  # fmt: skip
CALLEES = {
    "function": ("{name}", ["def {name}(x, y, gain=0.5):"], []),
    "decorated": ("{name}", ["@{decorator}", "def {name}(x, y, gain=0.5):"], []),
    "method": ("{name}.run", ["class Of_{name}:", "    __bias = 0.25", "    def run(self, x, y, gain=0.5):"],
               ["{name} = Of_{name}()"]),
    "subclass": ("{name}", ["class Of_{name}(Base):", "    def __call__(self, x, y, gain=0.5):"],
                 ["{name} = Of_{name}()"]),
    "lambda": ("{name}", ["def of_{name}(x, y, gain=0.5):"],
               ["{name} = lambda x, y, gain=0.5: of_{name}(x.sin(), y, gain).cos() * y.max().item()"]),
    "generator": ("{name}", ["def of_{name}(x, y, gain=0.5):"],
                  ["def each_{name}(x, y, gain):", "    for by in (gain, 0.25):", "        yield of_{name}(x, y, by)",
                   "def {name}(x, y, gain=0.5):", "    return sum(each_{name}(x, y, gain))"]),
    "closure": ("{name}", ["def make_{name}(cell):", "    def inner(x, y, gain=0.5):"],
                ["    return inner", "{name} = make_{name}(0.75)", "cells.append({name})"]),
}  # fmt: skip
VARIABLES = {"kept": "kept = [a]", "box": "box = {}", "row": "row = b[0]", "bias": "bias = super().bias()"}
OWN_NUMBER = {"method": "self.__bias", "closure": "cell", "subclass": "bias"}


def indented(lines, levels=1):
    return ["    " * levels + line for line in lines]


class Writer:
    """Of one program. `room` is the number of compound statements and callees that it may still have."""

    def __init__(self, random):
        self.random, self.definitions, self.ids, self.room = random, [], 0, random.randint(1, 4)
        self.gradients, self.may_use_layers = random.random() < 0.4, True
        self.numbers = ["0.5", "gain"]

    def fill(self, *templates, **more):
        pick, self.ids = self.random.choice, self.ids + 1
        names = {"r": pick("ab"), "u": pick("abx"), "v": pick("aby"), "k": pick(self.numbers), "id": self.ids} | more
        names["test"] = pick(TESTS).format(**names)
        return [template.format(**names) for template in templates]

    def one_of(self, templates):
        (line,) = self.fill(self.random.choice(templates))
        return line.split("; ") if self.random.random() < 0.8 else [line]

    def work(self):
        return self.one_of(WORK) + self.fill("t = t + {r}")[: self.random.random() < 0.5]

    def block(self, in_loop=False, *, length=2, needs_obstacle=False):
        pieces = [self.piece(in_loop) for _ in range(self.random.randint(1, length))]
        pieces += [self.one_of(OBSTACLES)] * needs_obstacle
        self.random.shuffle(pieces)
        return [line for piece in pieces for line in piece]

    def piece(self, in_loop):
        if self.room and self.random.random() < 0.6:
            self.room -= 1
            kinds = [self.branch, self.loop, self.attempt, self.managed, self.call, self.call, self.nested]
            return self.random.choice(kinds + [self.layers] * 2 * self.may_use_layers)(in_loop)
        kind = self.random.choices(["work", "plain", "obstacle", "jump", "risky"], [10, 4, 4, 2 + 3 * in_loop, 0.5])[0]
        if kind == "jump":
            jumps = ["return t + {u}", "raise ValueError({id})", *["break", "continue"] * 2 * in_loop]
            return self.fill("if {test}:", "    " + self.random.choice(jumps))
        choices = {"plain": PLAIN + IN_PLACE * (not self.gradients), "obstacle": OBSTACLES, "risky": RISKY}
        return self.work() if kind == "work" else self.one_of(choices[kind])

    def clause(self, head, in_loop, chance=1.0):
        return self.fill(head) + indented(self.block(in_loop)) if self.random.random() < chance else []

    def branch(self, in_loop):
        if self.random.random() < 0.15:
            cases = self.clause("case True, late:", in_loop) + self.clause("case _, late if n % 2:", in_loop)
            return self.fill("match bool({test}), {u}.cos():") + indented(cases)
        clauses = ("if {test}:", 1), ("elif {test}:", 0.2), ("else:", 0.5)
        return [line for head, chance in clauses for line in self.clause(head, in_loop, chance)]

    def loop(self, in_loop):
        head = self.fill(*self.random.choice([
            ("for i in range(2):",), ("for i in range(3):", "    {r} = {r} + i"), ("for gain in (0.5, 1.5):",),
            ("for row in {u}[:2]:", "    {r} = {r} + row"), ("for i in range(1 + s.count % 2):",),
            ("i{id} = 0", "while i{id} < 2:", "    i{id} += 1"),
            ("i{id} = 0", "while i{id} < 3 and {test}:", "    i{id} += 1"),
            ("i{id} = 0", "while True:", "    if (i{id} := i{id} + 1) > 2:", "        break"),
        ]))  # fmt: skip
        return head + indented(self.work() + self.block(True)) + self.clause("else:", in_loop, 0.25)

    def attempt(self, in_loop):
        raising = self.fill("if {test}:", "    raise ValueError({id})") if self.random.random() < 0.6 else []
        lines = ["try:", *indented(self.work() + raising + self.block(in_loop))]
        if catches := self.random.random() < 0.7:
            lines += ["except ERRORS as error:", "    log.append(type(error).__name__)"]
            lines += indented(self.block(in_loop)) + self.clause("else:", in_loop, 0.3)
        return lines + self.clause("finally:", in_loop, 0.4 if catches else 1)

    def managed(self, in_loop):
        return self.clause(f"with {self.random.choice(MANAGERS)}:", in_loop) + indented(self.work())

    def body(self, *numbers, result="t + a * b", is_program=False):
        outer, self.numbers = self.numbers, ["0.5", "gain", *numbers]
        lines = self.block(length=3, needs_obstacle=self.random.random() < 0.7)
        while self.room and is_program:
            lines += self.piece(False)
        lines += [*self.work(), f"return {result}"]
        uses = (text for name, text in VARIABLES.items() if re.search(rf"(?<![.'_])\b{name}\b", "\n".join(lines)))
        lines = ["a, b, t, n = x.sin(), y * gain, x - y.cos(), 0", *uses, *lines]
        self.numbers = outer
        return lines

    def call(self, in_loop):
        kind, self.ids = self.random.choice(list(CALLEES)), self.ids + 1
        names = {
            "name": f"callee{self.ids}",
            "decorator": self.random.choice(["passed_on", "counted", "torch.no_grad()"]),
        }
        callee, head, tail = CALLEES[kind]
        body = indented(self.body(*[OWN_NUMBER[kind]] * 2 if kind in OWN_NUMBER else ()), 1 + (kind in OWN_NUMBER))
        self.definitions += [*self.fill(*head, **names), *body, *self.fill(*tail, **names), ""]
        call = self.random.choice(CALLS)
        form = self.random.choice(["{r} = %s", "{r} = %s", "{r} = (%s * 0.5).sin() + {v}", "t = t + %s"])
        return self.fill(form % call, f=callee.format(**names))

    def nested(self, in_loop):
        return self.fill(*self.random.choice([
            ("def local(z):", "    return (z * {k} + {u}).sin() + {v}.max().item()", "a = a.cos()", "{r} = local({v})"),
            ("def local(z):", "    nonlocal t", "    t = (t * {k} + z).sin() + {u}", "local({v})", "local({u})"),
            ("local = lambda z: (z * {k} + {u}).sin().cos()", "b = b.cos()", "{r} = local({v})"),
            ("later = (z * {k} + {u} for z in (x, y))", "a = a.cos()", "{r} = sum(later).sin()"),
        ]))  # fmt: skip

    def layers(self, in_loop):
        if not any(line.startswith("class Layer") for line in self.definitions):
            self.may_use_layers = False
            body = ["y, gain = x * self.weight if y is None else y, self.gain", "x = x * self.weight"]
            body += self.body("self.gain", "self.weight", result="(t * self.weight + a).sin() + b")
            self.definitions += ["class Layer(nn.Module):", "    def forward(self, x, y=None):", *indented(body, 2), ""]
            self.may_use_layers = True
        head, first = self.fill(*self.random.choice(OVER_LAYERS))
        return [head, *indented([first, *(self.block(True) if self.random.random() < 0.3 else [])])]

    def program(self):
        result = self.random.choice(["t + a * b", "t, a, b", "{'t': t + a, 'n': n, 'b': [b[1:]]}"])
        lines = self.body(result=result, is_program=True)
        if self.gradients and self.random.random() < 0.4:
            lines[-1:] = ["loss = (t * s.weight + a).square().mean()", *self.one_of(OBSTACLES)]
            lines += ["if loss.requires_grad:", "    loss.backward()", "return loss.detach(), b.detach()"]
        return "\n".join([PRELUDE, *self.definitions, "def program(x, y, gain=0.5):", *indented(lines), ""])


# What can be done between calls, and the text of a program that would notice.
CHANGES = {
    "attribute": "s.gain", "flag": "s.flag", "global": "SCALE -", "cell": "cells", "weight": "s.weight", "step": "",
    "buffer": "s.buffer", "default": "def callee", "swap": "s.layers", "longer": "s.layers", "forward": "s.layers",
    "class forward": "s.layers", "hook": "s.layers", "unhook": "s.layers", "layer attribute": "s.layers",
    "rows": "", "grad mode": "", "gain": "",
}  # fmt: skip


class World:
    def __init__(self, device, code, gradients, wrap):
        self.device, self.gradients, self.rows, self.grad_mode, self.gain = device, gradients, 3, True, 0.5
        s = self.s = types.SimpleNamespace(gain=0.5, flag=True, count=0, rate=1.0, last=None, history=[])
        s.weight, s.buffer = self.new(1, 4).requires_grad_(gradients), self.new(2, 4)
        s.matrix, s.cache, s.kept = self.new(3, 4, 4), self.new(4, 1, 4), [self.new(5, 4)]
        self.log, self.cells, self.hooks = [], [], []
        self.namespace = {"s": s, "log": self.log, "cells": self.cells, "__name__": "program"}
        exec(code, self.namespace)
        s.layers = torch.nn.ModuleList(self.layer(at) for at in range(2 * ("Layer" in self.namespace)))
        s.sequence = torch.nn.Sequential(*s.layers, torch.nn.Tanh())
        self.function = wrap(self.namespace["program"])

    def new(self, value, *shape):
        return (torch.arange(torch.Size(shape).numel()) * 0.7 + value).cos().reshape(shape).to(self.device)

    def layer(self, value):
        layer = self.namespace["Layer"]()
        layer.weight, layer.gain = torch.nn.Parameter(self.new(value, 4), self.gradients), 0.5
        return layer

    def change(self, what, value):
        s, names, number = self.s, self.namespace, 0.25 + value / 8
        layer = s.layers[value % len(s.layers)] if s.layers else None
        hook = ["scaling_hook", "reading_hook", "pre_hook"][value % 3]
        functions = [f for name, f in names.items() if name.startswith("callee") and getattr(f, "__defaults__", None)]
        cells = [cell for function in self.cells for cell in function.__closure__ or ()]
        {
            "attribute": lambda: setattr(s, "gain", number),
            "flag": lambda: setattr(s, "flag", not s.flag),
            "global": lambda: names.update(SCALE=number),
            "cell": lambda: [setattr(cell, "cell_contents", number) for cell in cells],
            "weight": lambda: setattr(s, "weight", self.new(value, 4).requires_grad_(self.gradients)),
            "step": lambda: [weight.detach().mul_(0.9) for weight in self.weights()],
            "buffer": lambda: setattr(s, "buffer", self.new(value, 4)),
            "default": lambda: [setattr(function, "__defaults__", (number,)) for function in functions],
            "swap": lambda: s.layers.__setitem__(value % len(s.layers), self.layer(value)),
            "longer": lambda: s.layers.append(self.layer(value)),
            "forward": lambda: setattr(layer, "forward", types.MethodType(names["other_forward"], layer)),
            "class forward": lambda: setattr(names["Layer"], "forward", names["other_forward"]),
            "hook": lambda: self.hooks.append(
                (layer.register_forward_pre_hook if hook == "pre_hook" else layer.register_forward_hook)(names[hook])
            ),
            "unhook": lambda: self.hooks and self.hooks.pop().remove(),
            "layer attribute": lambda: setattr(layer, "gain", number),
            "rows": lambda: setattr(self, "rows", 5 - self.rows),
            "grad mode": lambda: setattr(self, "grad_mode", not self.grad_mode),
            "gain": lambda: setattr(self, "gain", number),
        }[what]()

    def weights(self):
        return [self.s.weight, *self.s.layers.parameters()]

    def call(self, value, clears):
        """Everything that can be seen of one call."""
        s, random = self.s, self.namespace["random"]
        random.seed(value)
        (torch.default_generator if self.device.type == "cpu" else torch.cuda).manual_seed(value)
        x, y, s.rate = self.new(value, self.rows, 4), self.new(value * 1.3, self.rows, 4), s.rate * 0.97
        x.requires_grad_(self.gradients and self.rows == 2)
        with torch.set_grad_enabled(self.grad_mode):
            try:
                raised, result = None, self.function(x, y, self.gain)
            except (ValueError, NameError, LookupError, AssertionError) as error:
                frames = traceback.walk_tb(error.__traceback__)
                own = [line for frame, line in frames if frame.f_code.co_filename.startswith("random_program")]
                raised, result = type(error).__name__, (str(error), own[-1:])
            mode = torch.is_grad_enabled()
        if tracked := [leaf for leaf in tree_flatten(result)[0] if getattr(leaf, "requires_grad", False)]:
            sum(tensor.sum() for tensor in tracked).backward()
        seen = {
            "raised": raised, "log": list(self.log), "result": result, "arguments": [x, y], "grad mode": mode,
            "drawn": random.random(),
            "state": [s.count, s.last, s.buffer, s.cache, s.history[-2:], len(s.history), s.kept],
            "gradients": [tensor.grad for tensor in (x, *self.weights())],
        }  # fmt: skip
        if clears:
            self.log.clear()
            for weight in self.weights():
                weight.grad = None
        return seen


def flattened(seen):
    """What has to be equal, and the numbers that have to be close."""
    leaves, structure = tree_flatten(seen)
    tensors = [leaf.detach().flatten() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    floats = torch.tensor([leaf for leaf in leaves if isinstance(leaf, float)])
    exact = [
        (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, torch.Tensor)
        else float if isinstance(leaf, float) else leaf for leaf in leaves
    ]  # fmt: skip
    return (structure, exact), torch.cat([torch.cat(tensors).cpu(), floats] if tensors else [floats])


def agree(eager, captured):
    (expected, wanted), (found, numbers) = flattened(eager), flattened(captured)
    return expected == found and torch.allclose(numbers, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


def write_program(seed):
    writer = Writer(Random(seed))
    return writer.program(), writer.gradients


def steps_of(seed, source):
    """Calls until it has settled, and then changes, each with a few calls after it. None is a call."""
    random, own = Random(f"steps {seed}"), source.removeprefix(PRELUDE)
    changes = [what for what, text in CHANGES.items() if text in own]
    steps = [("hook", random.randrange(6))] * ("s.layers" in own and random.random() < 0.4) + [None] * 14
    steps.insert(random.randrange(40), (random.choice(changes), random.randrange(1, 7)))
    for _ in range(2):
        steps += [(random.choice(changes), random.randrange(1, 7)), *[None] * random.choice([1, 1, 2, 3])]
    return [*steps, None], random.random() < 0.7


def run_program(device, seed, wrap=graphtrack.capture):
    """Returns the wrapper's statistics."""
    (source, gradients), file = write_program(seed), f"random_program_{seed}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True) * (seed % 12 < 11), file  # or none
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # a jump out of `finally`
        code = compile(source, file, "exec")
    eager, captured = worlds = [World(device, code, gradients, each) for each in (lambda function: function, wrap)]
    steps, clears = steps_of(seed, source)
    try:
        for at, step in enumerate(steps):
            if step is not None:
                for world in worlds:
                    world.change(*step)
                continue
            before = captured.function.stats
            with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
                expected, found = eager.call(at, clears), captured.call(at, clears)
            stats = captured.function.stats
            is_one_graph = stats.replays - stats.split_calls > before.replays - before.split_calls
            if is_one_graph and device.type == "cuda" and expected["raised"] in ("ValueError", "AssertionError"):
                return stats  # a whole graph reports a failed `if tensor: raise` at a later call
            if not agree(expected, found):
                name = next(name for name in expected if not agree(expected[name], found[name]))
                raise AssertionError(f"{name} differs after {steps[: at + 1]}:\n{expected[name]}\n{found[name]}")
        assert stats.calls == steps.count(None)
        return stats
    except Exception as error:
        numbered = [f"{at:3} {line}" for at, line in enumerate(source.splitlines(), 1)][PRELUDE.count("\n") :]
        error.add_note("\n".join([f"seed {seed} on {device}:", *numbered]))
        raise
    finally:
        captured.function.reset()
        del linecache.cache[file]


def tally(stats):
    is_split = stats.split_calls > stats.captures
    return collections.Counter(programs=1, split=is_split, calls=stats.calls, split_calls=stats.split_calls)


def test_random_programs_with_obstacles_equal_eager(device):
    first = 0 if device.type == "cpu" else 100
    totals = sum((tally(run_program(device, seed)) for seed in range(first, first + 12)), collections.Counter())
    assert totals["split"] >= totals["programs"] * 0.5, totals
    assert totals["split_calls"] >= totals["calls"] * 0.4, totals


def test_the_comparison_notices_effects_that_are_repeated():
    def twice(function):
        wrapper = graphtrack.capture(function)

        def call(*args):
            with contextlib.suppress(ValueError):
                function(*args)
            return wrapper(*args)

        call.reset, call.stats = wrapper.reset, wrapper.stats
        return call

    with pytest.raises(AssertionError, match="differs"):
        for seed in range(12):
            run_program(torch.device("cpu"), seed, twice)


def main(device, first, count):
    totals, failed = collections.Counter(), []
    gc.freeze()
    for seed in range(first, first + count):
        try:
            totals += tally(run_program(device, seed))
        except Exception:
            failed.append(seed)
            traceback.print_exc(file=sys.stdout)
        if (done := seed + 1 - first) % 50 == 0 or done == count:
            print(f"{done} run in {time.process_time():.0f} CPU seconds: {dict(totals)}, failed: {failed}", flush=True)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
