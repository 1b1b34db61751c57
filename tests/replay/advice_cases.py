"""A program for each message of docs/warnings.md, as it was written and with the message's advice.

`fix` is None at first, and then the message. It has to quote the line that ends in `# cause`.
"""

import contextlib
import copy
import ctypes
import itertools
import logging
import random
import re
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from graphtrack.compat import profile_hook

CALLS = range(6)
ROWS = (5, 6, 7, 5, 6, 5, 7, 5)


class Case(NamedTuple):
    says: str  # in the message, and in the page
    program: Callable
    only: str | None  # the device
    keeps_results: bool


CASES = {}


def case(says, *, only=None, keeps_results=True):
    def add(program):
        CASES[program.__name__] = Case(says, program, only, keeps_results)

    return add


def pasted(message):
    """The keyword arguments that a message's last line prints."""
    found = re.search(r"`(\w+=[^`]+)`", message.splitlines()[-1]) if message else None
    return eval(f"dict({found[1]})", {"torch": torch}) if found else {}


def installed(package, source):
    """The namespace of that source, as if it were a package's."""
    exec(
        compile(source, f"/site-packages/{package}/example.py", "exec"), scope := {"__name__": package, "torch": torch}
    )
    return scope


def vectors(bench):
    return [*map(bench.vector, CALLS)]


def batches(bench):
    return [bench.rows(n, n) for n in ROWS]


def gradients(bench, forward, leaf):
    return [torch.autograd.grad(forward(x).sum(), leaf) for x in vectors(bench)]


def work(x):
    return x.sin().cos().exp().tanh()


# The host and the device.


@case("reads a tensor's value on the host")
def branch(bench, wrap, fix):
    @wrap
    def step(x):
        if fix:
            return torch.where(x.sum() > 40, x + 1, x - 1)
        return x + 1 if x.sum() > 40 else x - 1  # cause

    return [*map(step, vectors(bench))]


@case("waits for the device", only="cuda")
def wait(bench, wrap, fix):
    @wrap
    def step(x):
        fix or torch.cuda.synchronize()  # cause
        return x + 1

    return [(step(x), torch.cuda.synchronize()) for x in vectors(bench)]


@case("a check on the host", only="cuda")
def check(bench, wrap, fix):
    total = bench.vector()

    @wrap
    def step(x):
        if not fix and x.isnan().any():  # cause
            raise ValueError
        total.add_(torch.where(bad := x.isnan().any(), 0, x))
        return bad

    return [*map(step, vectors(bench))], total


@case("a shape that depends on the data")
def mask(bench, wrap, fix):
    step = wrap(lambda x: torch.where(x > 5, x, 0).sum() if fix else x[x > 5].sum())  # cause
    return [*map(step, vectors(bench))]


@case("not a dense tensor")
def sparse(bench, wrap, fix):
    step = wrap(lambda x: x.to_dense() * 2)  # cause
    return [step(x.to_dense() if fix else x) for x in (x.cpu().to_sparse() for x in vectors(bench))]


# Values that change.


@case("the optimizer is not capturable", only="cuda")
def optimizer(bench, wrap, fix):
    adam = torch.optim.Adam((net := bench.net()).parameters(), **pasted(fix))

    @wrap
    def step(x):
        adam.zero_grad()
        net(x).square().mean().backward()
        adam.step()  # cause

    return [*map(step, vectors(bench))], [*net.parameters()]


@case("keeps changing")
def number(bench, wrap, fix):
    @wrap
    def step(x, t):
        return x * t  # cause

    return [step(bench.vector(), torch.tensor(t / 8, device=bench.device) if fix else t / 8) for t in range(12)]


@case("keeps changing", only="cuda")
def number_in_a_cpu_tensor(bench, wrap, fix):
    scale = torch.zeros((), **pasted(fix))
    step = wrap(lambda x: x * (scale if fix else scale.item()))  # cause
    return [(scale.add_(1), step(bench.vector()))[1] for _ in range(12)]


@case("keeps changing its shape")
def growing_cache(bench, wrap, fix):
    def step(x, cache, at):
        cache = cache.index_copy(0, at, x[None]) if fix else torch.cat([cache, x[None]])
        return work(cache.sum(0)) if fix else work(cache.sum(0)) * cache.new_ones(len(cache)).mean(), cache  # cause

    step, cache, seen = wrap(step, split=True), bench.rows(0, 20 if fix else 0) * 0, []
    for at in range(20):
        y, cache = step(bench.vector(at), cache, torch.tensor([at], device=bench.device))
        seen.append(y)
    return seen, cache


@case("it counts in Python")
def counter(bench, wrap, fix):
    held = types.SimpleNamespace(position=torch.zeros((), device=bench.device) if fix else 0)

    @wrap
    def step(x):
        held.position += 1  # cause
        return x * held.position

    return [*map(step, vectors(bench) * 2)]


@case("it counts in Python")
def counter_of_a_library(bench, wrap, fix):
    meter = installed("meters", "class Meter:\n ticks = 0\n def tick(self): self.ticks += 1")["Meter"]()
    assert not fix or "in a tensor" not in fix

    @wrap
    def step(x):
        fix or meter.tick()  # cause
        return x + 1

    return [(step(x), fix and meter.tick())[0] for x in vectors(bench) * 2], meter.ticks


@case("its shapes or modes seldom come back")
def new_shapes(bench, wrap, fix):
    step = wrap(lambda ids, scale: ids * scale, **pasted(fix))
    assert not fix or "dimension 1 of `ids` goes from 2 to" in fix
    return [step(bench.rows(0, 2, n), bench.rows(1, 2, 1)) for n in range(2, 33)]


@case("its shapes or modes seldom come back", only="cpu")
def new_shapes_of_an_optional_argument(bench, wrap, fix):
    step = wrap(lambda ids, mask: ids + 1 if mask is None else ids * mask, **pasted(fix))
    assert "mask" in pasted(fix).get("buckets", {}).get("fill", ["mask"])  # with no `fill`, every tensor is padded
    return [step(bench.rows(0, 2, n), bench.rows(1, 2, n) if n % 2 else None) for n in range(2, 33)]


@case("its shapes or modes seldom come back", only="cpu")
def two_sizes_with_one_range(bench, wrap, fix):
    step = wrap(lambda source, target: (source + 1, target.sum()), **pasted(fix))
    assert not fix or "keep the others fixed" in fix
    sizes = [(9, 16), (16, 9), *itertools.permutations(range(10, 16), 2)]
    return [step(bench.vector(0, m), F.pad(bench.vector(1, n), (0, (16 - n) * bool(fix)))) for m, n in sizes]


def new_lengths(make):
    def program(bench, wrap, fix):
        step = wrap(lambda rows, weights: torch.as_tensor(rows) * torch.as_tensor(weights).sum(), **pasted(fix))
        assert not fix or re.search("dimension 0 of `rows` goes from 2 to .*Make a tensor of `rows` ", fix, re.S)
        return [step((torch.as_tensor if fix else make)(np.arange(n)), np.ones(3)) for n in range(2, 33)]

    return program


CASES["new_arrays"] = Case("its shapes or modes seldom come back", new_lengths(np.array), "cpu", True)
CASES["new_lists"] = Case("its shapes or modes seldom come back", new_lengths(np.ndarray.tolist), "cpu", True)


@case("its replays have not paid for its captures", only="cpu")
def short_lived_shapes(bench, wrap, fix):
    step = wrap(lambda x: x + 1, **pasted(fix))
    assert not fix or "max_graphs" not in fix
    return [step(bench.vector(i, n)) for n in range(40, 1, -1) for i in range(4)]


@case("more shapes or states take turns than it keeps graphs", only="cpu")
def too_few_graphs(bench, wrap, fix):
    step = wrap(lambda x: x + 1, max_graphs=4 if fix else 2)
    return [step(bench.vector(i, n)) for i in range(24) for n in range(1, 5)]


@case("its captures are seldom used again", only="cpu")
def short_lived_states(bench, wrap, fix):
    step = wrap(lambda x, a, b, c: x * a + b - c)
    assert not fix or "max_graphs" not in fix
    states = [[(at + lag) // 3 for lag in range(3)] for at in range(8)]
    return [step(x, *(torch.tensor(state) if fix else state)) for state in states for x in vectors(bench)[:2]]


@case("it can reach more than", only="cpu")
def large_state(bench, wrap, fix):
    table = torch.ones(100_001) if fix else [[1.0] for _ in range(100_001)]
    step = wrap(lambda x: x * (table.sum() if fix else sum(row[0] for row in table)))
    return [*map(step, vectors(bench)[:3])]


@case("numpy computes with")
def numpy_arithmetic(bench, wrap, fix):
    @wrap
    def step(x, array):
        return x * (torch.as_tensor(array, device=x.device).max() if fix else float(np.max(array)))  # cause

    return [step(bench.vector(), np.full(1 << 16, n, np.float32)) for n in range(12)]


def drawing(source):
    def program(bench, wrap, fix):
        random.seed(0), np.random.seed(0)
        draw = source()
        step = wrap(lambda x, drawn: x + drawn) if fix else wrap(lambda x, drawn: x + draw())  # cause
        return [step(x, fix and torch.tensor(float(draw()), device=x.device)) for x in vectors(bench)]

    return program


CASES["random"] = Case("`random`", drawing(lambda: random.random), None, True)
CASES["np_random"] = Case("`np.random`", drawing(lambda: lambda: np.random.rand()), None, True)  # cause
CASES["iterator"] = Case("uses up", drawing(lambda: itertools.count().__next__), None, True)


@case("whose state cannot be seen")
def state_in_c(bench, wrap, fix):
    tree = ElementTree.Element("tree")
    step = wrap(lambda x, n: x + n) if fix else wrap(lambda x, n: x + len(tree))  # cause
    return [step(x, len(tree)) for x in vectors(bench)]


# Effects.


@case("changes the order of")
def reordering(bench, wrap, fix):
    turns = {"a": 1, "b": 2}

    def rotate():
        turns[key] = turns.pop(key := next(iter(turns)))  # cause

    step = wrap(lambda x: (fix or rotate(), x + 1)[1])
    return [(fix and rotate(), step(x), [*turns.values()])[1:] for x in vectors(bench)]


@case("which a replay would not")
def log(bench, wrap, fix):
    logger = logging.Logger("advice")
    logger.addHandler(logging.NullHandler())

    @wrap
    def step(x):
        fix or logger.warning("a step")  # cause
        return x + 1

    return [(step(x), logger.warning("a step")) for x in vectors(bench)]


@case("and leaves that so")
def setting(bench, wrap, fix):
    @wrap
    def step(x):
        if fix:
            with torch.no_grad():
                return x + 1
        torch.set_grad_enabled(False)  # cause
        return x + 1

    return [*map(torch.enable_grad()(lambda x: step(x)), vectors(bench))]


@case("may fail on other values, inside a `try`", only="cpu")
def fallback(bench, wrap, fix):
    def guarded(function):
        def call(x):
            try:
                return function(x)
            except torch.linalg.LinAlgError:
                return x.diag()

        return call

    def factor(x):
        return torch.linalg.cholesky(x.diag())  # cause

    return [*map(guarded(wrap(factor)) if fix else wrap(guarded(factor)), vectors(bench)[::-1])]


@case("makes a `torch.Generator`")
def generator(bench, wrap, fix):
    outside = torch.Generator(bench.device)

    @wrap
    def step(x):
        return x + torch.rand(8, device=x.device, generator=outside if fix else torch.Generator(x.device)) // 1  # cause

    return [*map(step, vectors(bench))]


@case("keeps a tensor where graphtrack cannot store the next one")
def kept_out_of_sight(bench, wrap, fix):
    holder = types.SimpleNamespace() if fix else torch.fx.Graph()  # no walk enters torch's machinery
    holder.kept = []
    step = wrap(lambda x: holder.kept.append(x * 2) or x + 1)  # cause
    return [*map(step, vectors(bench) * 2)], holder.kept


@case("changes the layout")
def layout(bench, wrap, fix):
    step = wrap(lambda x: (x.view_as(x) if fix else x).unsqueeze_(0) + 1)  # cause
    return [*map(step, vectors(bench))]


@case("assigns `....data`")
def data(bench, wrap, fix):
    weight = bench.vector()

    @wrap
    def step(x):
        if fix:
            return weight.copy_(x) * 2
        weight.data = x  # cause
        return weight * 2

    return [*map(step, vectors(bench))]


@case("the storage of")
def resizing(bench, wrap, fix):
    state = bench.vector()

    @wrap
    def step(x):
        fix or state.untyped_storage().resize_(64).resize_(32)  # cause
        return state + x

    return [*map(step, vectors(bench))]


@case("`copy.deepcopy`")
def deep_copy(bench, wrap, fix):
    step = wrap(lambda x: x.detach().clone() if fix else copy.deepcopy(x))  # cause
    return [*map(step, vectors(bench))]


@case("shared memory", only="cpu")
def shared_memory(bench, wrap, fix):
    step = wrap(lambda x: x * 2 if fix else (x * 2).share_memory_())  # cause
    return [step(x).share_memory_() for x in vectors(bench)]


@torch.library.custom_op("advice::root", mutates_args=())
def root_as_an_op(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sqrt(np.from_dlpack(x)))


@case("through DLPack", only="cpu")
def exported(bench, wrap, fix):
    step = wrap(lambda x: root_as_an_op(x) if fix else torch.from_numpy(np.sqrt(np.from_dlpack(x))))  # cause
    return [*map(step, vectors(bench))]


@case("wraps memory that torch did not allocate", only="cuda")
def imported(bench, wrap, fix):
    step = wrap(lambda x: x * 2 if fix else torch.from_dlpack(x * 2))  # cause
    return [torch.from_dlpack(step(x)) for x in vectors(bench)]


@case("waits for a thread that calls a captured function")
def thread(bench, wrap, fix):
    inner, x = wrap(lambda x: x + 1), bench.vector()
    inner(x), inner(x), inner(x)

    def run_a_thread():
        restore = profile_hook.restorer()
        profile_hook.install(None)  # as an extension would wait, unseen
        (other := threading.Thread(target=inner, args=(x,))).start()
        other.join()  # cause
        restore()

    step = wrap(lambda x: (fix or run_a_thread(), x * 2)[1])
    return [(step(x), fix and run_a_thread())[0] for _ in range(4)]


@case("thread has been in a capture", only="cpu")
def backward_on_another_thread(bench, wrap, fix):
    leaf, hidden = bench.vector().requires_grad_(), torch.fx.Graph()  # no walk enters torch's machinery

    def run_a_thread():
        restore = profile_hook.restorer()
        profile_hook.install(None)
        with ThreadPoolExecutor(1) as others:
            hidden.done = others.submit(hidden.loss.backward)
        restore()

    forward, step = wrap(lambda x: (x * leaf).sin()), wrap(lambda x: (fix or run_a_thread(), x * 2)[1])
    for x in vectors(bench):
        hidden.loss = forward(x).sum()
        step(x), fix and run_a_thread(), hidden.done.result()
    return leaf.grad


# Gradients.


@case("in place with gradients on")
def written_argument(bench, wrap, fix):
    leaf = bench.vector(-3).requires_grad_()
    forward = wrap(lambda x: (x.clone() if fix else x).relu_() * 2)  # cause
    return gradients(bench, lambda x: forward(x * leaf), leaf)


@case("saves or restores a random generator's state")
def forked_generator(bench, wrap, fix):
    @wrap
    def step(x):
        with contextlib.nullcontext() if fix else torch.random.fork_rng():
            return F.dropout(x)

    def call(x):
        with torch.random.fork_rng() if fix else contextlib.nullcontext():
            return step(x)

    return [*map(call, vectors(bench))]


@case("checkpoints random ops")
def checkpointed_dropout(bench, wrap, fix):
    leaf = bench.vector().requires_grad_()

    def forward(x):
        return checkpoint(lambda x: F.dropout(x * leaf).square(), x, use_reentrant=False).sum()  # cause

    step = wrap((lambda x: forward(x).backward()) if fix else forward)
    return [step(x) if fix else step(x).backward() for x in vectors(bench)], leaf.grad


@case("need a gradient")
def new_leaf(bench, wrap, fix):
    @wrap
    def forward(x):
        x = x if fix else x.clone().requires_grad_()  # cause
        return x.sin(), x

    results = (forward(x.requires_grad_(bool(fix))) for x in vectors(bench))
    return [torch.autograd.grad(y.sum(), x) for y, x in results]


@case("which has a hook")
def hooked_input(bench, wrap, fix):
    weight = bench.vector().requires_grad_()
    fix or weight.register_hook(lambda grad: grad / 2)

    @wrap
    def slope(x):
        (grad,) = torch.autograd.grad((weight * x).sin().sum(), weight, create_graph=True)  # cause
        return grad / 2 if fix else grad

    return [*map(slope, vectors(bench))]


@case("a backward hook")
def backward_hook(bench, wrap, fix):
    leaf = bench.vector().requires_grad_()

    def hooked(y):
        y.register_hook(lambda grad: grad / 2)  # cause
        return y

    forward = wrap(lambda x: x * leaf if fix else hooked(x * leaf))
    return gradients(bench, lambda x: hooked(forward(x)) if fix else forward(x), leaf)


@case("saved-tensor hooks")
def saved_tensor_hooks(bench, wrap, fix):
    leaf = bench.vector().requires_grad_()
    forward = wrap(lambda x: (x * leaf).sin())
    with contextlib.nullcontext() if fix else torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return gradients(bench, forward, leaf)


def second_derivative(bench, wrap, fix, since):
    leaf = bench.vector().requires_grad_()
    forward = (lambda x: (x * leaf).sin()) if fix else wrap(lambda x: (x * leaf).sin())

    def step(x, twice):
        leaf.grad = None
        (grad,) = torch.autograd.grad(forward(x).sum(), leaf, create_graph=twice)
        twice and grad.sum().backward()
        return leaf.grad if twice else grad

    return wrap(step) if fix else step, [(x, at >= since) for at, x in enumerate(vectors(bench) * 2)]


@case("differentiated again")
def differentiated_again(bench, wrap, fix):
    return [*itertools.starmap(*second_derivative(bench, wrap, fix, 0))]


@case("differentiated twice")
def differentiated_twice_later(bench, wrap, fix):
    return [*itertools.starmap(*second_derivative(bench, wrap, fix, 4))]


@case("`moved`")
def moved_before_the_backward(bench, wrap, fix):
    net, seen = bench.net(), []
    forward = wrap(net)
    for at, x in enumerate(vectors(bench)):
        loss, storage = forward(x).sum(), net[2].weight.untyped_storage()
        at == 4 and not fix and storage.resize_(1 << 16)
        seen.append(torch.autograd.grad(loss, net[0].weight))
        at == 4 and fix and storage.resize_(1 << 16)
    return seen


def with_a_backward(habit):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, other):
            ctx.save_for_backward(x, other)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            habit(*ctx.saved_tensors)
            return grad * 2, None

    return Scale.apply


@case("backward of `...` writes")
def backward_writes_an_argument(bench, wrap, fix):
    leaf, count = bench.vector().requires_grad_(), bench.vector()
    scale = with_a_backward(lambda saved, other: other.add_(1))
    forward = wrap(lambda x, count: scale(x * leaf, count), **pasted(fix))
    return gradients(bench, lambda x: forward(x, count), leaf), count


@case("backward of `...` writes")
def backward_writes_an_attribute_of_its_context(bench, wrap, fix):
    class Count(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, count):
            ctx.count = count
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.count.add_(1)
            return grad * 2, None

    leaf, count = bench.vector().requires_grad_(), bench.vector()
    forward = wrap(lambda x, count: Count.apply(x * leaf, count), **pasted(fix))
    return gradients(bench, lambda x: forward(x, count), leaf), count


@case("keeps a saved tensor")
def backward_keeps_a_tensor(bench, wrap, fix):
    leaf, kept = bench.vector().requires_grad_(), []
    scale = with_a_backward(lambda saved, other: kept.append(saved.detach().clone() if fix else saved.detach()))
    return gradients(bench, wrap(lambda x: scale(x * leaf, None)), leaf), kept


@case("replayed in a checkpointed forward")
def reset_before_a_recomputation(bench, wrap, fix):
    leaf, seen = bench.vector().requires_grad_(), []
    forward = wrap(lambda x: (x * leaf).sin())
    reset = getattr(forward, "reset", list)
    for at, x in enumerate(vectors(bench)):
        loss = checkpoint(forward, x, use_reentrant=False).sum()
        at == 4 and not fix and reset()
        seen.append(torch.autograd.grad(loss, leaf))
        at == 4 and fix and reset()
    return seen


# Streams and kernels.


@case("a stream that is not part of the capture", only="cuda")
def side_stream(bench, wrap, fix):
    side = torch.cuda.Stream()

    @wrap
    def step(x):
        main = torch.cuda.current_stream()
        fix and side.wait_stream(main)
        with torch.cuda.stream(side):
            y = torch.ones(8, device="cuda").cumsum(0)  # cause
        main.wait_stream(side)
        return x + y

    return [*map(step, vectors(bench))]


@case("a kernel that is not in the graph", only="cuda")
def launch_on_stream_zero(bench, wrap, fix):
    launch = ctypes.CDLL(None).cudaMemcpyAsync
    launch.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p

    @wrap
    def step(x):
        out, stream = torch.empty_like(x), torch.cuda.current_stream().cuda_stream if fix else 0
        launch(out.data_ptr(), x.data_ptr(), 32, 3, stream)  # cause
        return out + 1

    return [*map(step, vectors(bench))]


@case("its capture left out", only="cuda")
def other_work_while_capturing(bench, wrap, fix):
    test = "False" if fix else "torch.cuda.is_current_stream_capturing()"
    probe = installed("probes", f"def probe(x): return x + 1 if {test} else x * 2 + 1")["probe"]
    return [*map(wrap(lambda x: probe(x)), vectors(bench))]


@case("failed verification", only="cuda", keeps_results=False)
def unguarded_value(bench, wrap, fix):
    hidden, seen, library = torch.fx.Graph(), [], torch.library.Library("advice", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * hidden.scale, "CompositeExplicitAutograd")  # cause
    step = wrap(lambda x, scale: x * scale if fix else torch.ops.advice.scale(x), verify=2)
    for hidden.scale in [2] * 6 + [3] * 6:
        seen.append(step(bench.vector(), fix and hidden.scale))
    library._destroy()
    return seen


# Padding.


def filled(**fill):
    return {"sizes": [8], "fill": fill}


@case("would reach a write to its state")
def padded_write(bench, wrap, fix):
    cache = bench.rows(0, 9)

    def store(x, at):
        cache[at if fix else slice(len(x))] = x  # cause
        return cache[:8] + 0

    store = wrap(store, buckets=filled(x=0, at=8))
    return [store(x, torch.arange(len(x), device=x.device)) for x in batches(bench)]


@case("padding cannot be cut off")
def padded_reshape(bench, wrap, fix):
    step = wrap(lambda x: x + 1 if fix else (x + 1).flatten(), buckets=[8])
    return [step(x).flatten() for x in batches(bench)]


@case("would depend on the padded rows' count")
def padded_count(bench, wrap, fix):
    step = wrap(lambda x: x + 1 if fix else (x + 1, len(x)), buckets=[8])
    return [(step(x), len(x)) if fix else step(x) for x in batches(bench)]


@case("finds no tensor to pad")
def padded_dict(bench, wrap, fix):
    step = wrap(lambda batch: batch["x"] + 1, **{"buckets": [8]} | pasted(fix))
    return [step({"x": x}) for x in batches(bench)]


@case("a compiled callee needs a real padded call")
def padded_compiled_callee(bench, wrap, fix):
    held, inner = types.SimpleNamespace(last=None), torch.compile(torch.sin, backend="eager", dynamic=True)

    def step(x):
        y = inner(x)
        if not fix:
            held.last = y
        return y

    return [*map(wrap(step, buckets=[8]), batches(bench))]


@case("it is split")
def padded_split(bench, wrap, fix):
    def step(x):
        y = work(x)
        fix or y.max().item()
        return work(y)

    return [*map(wrap(step, buckets=[8], split=True), batches(bench))]


@case("rows of zeros would reach a reduction")
def padded_loss(bench, wrap, fix):
    step = wrap(lambda x, labels: F.cross_entropy(x, labels), **{"buckets": [8]} | pasted(fix))  # cause
    return [step(x, x.argmax(1)) for x in batches(bench)]


@case("padded rows would count in an average")
def padded_mean(bench, wrap, fix):
    def step(x, mask):
        return (x * mask[:, None]).sum(0) / mask.sum() if fix else x.mean(0)  # cause

    step = wrap(step, buckets=filled(x=0, mask=0))
    return [step(x, x.new_ones(len(x))) for x in batches(bench)]


@case("an index from the end")
def padded_last_row(bench, wrap, fix):
    step = wrap(lambda x, length: x[length - 1][0] * 2 if fix else x[-1] * 2, buckets=filled(x=0))  # cause
    return [step(x, torch.tensor([len(x)], device=x.device)) for x in batches(bench)]


@case("would mix")
def padded_flip(bench, wrap, fix):
    step = wrap(lambda x: x + 1 if fix else (x + 1).flip(0), buckets=[8])  # cause
    return [step(x).flip(0) if fix else step(x) for x in batches(bench)]


@case("draws random numbers for the padded rows too")
def padded_noise(bench, wrap, fix):
    step = wrap(lambda x, noise: x + (noise if fix else torch.rand_like(x)), buckets=[8])  # cause
    return [step(x, fix and torch.rand_like(x)) for x in batches(bench)]


@case("is not finite")
def padded_logarithm(bench, wrap, fix):
    leaf = bench.vector(1).requires_grad_()
    forward = wrap(lambda x: x.log() * leaf, buckets=filled(x=1 if fix else 0))
    return [torch.autograd.grad(forward(x).sum(), leaf) for x in batches(bench)]


def padded_check(bench, wrap, fix):
    def step(x):
        if not (x > 0).all():  # cause
            raise ValueError  # cause
        return x.log()

    return [*map(wrap(step, buckets=filled(x=1 if fix else 0)), batches(bench))]


CASES["padded_check"] = Case("ran again eagerly, and passed", padded_check, "cuda", True)
CASES["padded_check_on_the_host"] = Case("with padded rows, its capture raised", padded_check, "cpu", True)
