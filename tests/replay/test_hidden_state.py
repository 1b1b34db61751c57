"""State that no plain chain of attributes leads to, or that an object keeps in C: it is guarded, or it is refused."""

import abc
import array
import builtins
import collections
import contextlib
import contextvars
import copy
import ctypes
import dataclasses
import decimal
import enum
import functools
import gc
import hashlib
import importlib
import io
import itertools
import logging
import multiprocessing
import re
import sys
import threading
import types
import warnings
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

import graphtrack

SCALE_A = 1
CHANGES = {}


class Box:
    def __init__(self, scale=1):
        self.scale = scale


def change(case):
    """A case gives a function of a tensor, and something that changes its result."""
    return CHANGES.setdefault(case.__name__, case)


def setter(owner, name="scale", value=2):
    return lambda: setattr(owner, name, value)


def a_module(patch):
    patch.setitem(sys.modules, "made_by_hand", module := types.ModuleType("made_by_hand"))
    module.scale = 1
    return module


@change
def a_new_subclass(patch, device):
    base = type("Plugin", (), {})
    kept = [type("First", (base,), {"scale": 1})]
    return (
        lambda x: x * sum(cls.scale for cls in base.__subclasses__()),
        lambda: kept.append(type("Second", (base,), {"scale": 1})),
    )


@change
def an_attribute_of_a_subclass_that_is_looked_up(patch, device):
    base = type("Plugin", (), {})
    return lambda x: x * base.__subclasses__()[0].scale, setter(type("First", (base,), {"scale": 1}))


@change
def the_registry_of_an_abstract_class(patch, device):
    base, box = abc.ABCMeta("Doubles", (), {}), Box()
    return lambda x: x * (1 + isinstance(box, base)), lambda: base.register(Box)


@change
def the_precision_of_decimals(patch, device):
    one = decimal.Decimal(1)
    return lambda x: x * float(one / 3), lambda: patch.setattr(decimal.getcontext(), "prec", 1)


@change
def an_attribute_of_a_logger(patch, device):
    patch.setattr(logger := logging.getLogger("tagged"), "scale", 1, raising=False)
    return lambda x: x * logger.scale, setter(logger)


@change
def the_handlers_of_a_logger_that_is_looked_up(patch, device):
    patch.setattr(logger := logging.getLogger("handled"), "handlers", [])
    return lambda x: x * len(logging.getLogger("handled").handlers), lambda: logger.addHandler(logging.NullHandler())


@change
def the_instance_of_a_cached_class(patch, device):
    only = functools.cache(Box)
    return lambda x: x * only(1).scale, lambda: setattr(only(1), "scale", 2)


@change
def the_result_of_a_cached_partial(patch, device):
    only = functools.lru_cache(functools.partial(Box, 1))
    return lambda x: x * only().scale, lambda: setattr(only(), "scale", 2)


@change
def a_patch_to_the_standard_library(patch, device):
    return lambda x: x * len(re.escape("a")), lambda: patch.setattr(re, "escape", lambda text: text * 2)


@change
def the_modules_that_are_imported(patch, device):
    return lambda x: x * (1 + ("made_by_hand" in sys.modules)), lambda: a_module(patch)


@change
def where_output_goes(patch, device):
    return lambda x: x * (1 + isinstance(sys.stdout, io.StringIO)), lambda: patch.setattr(sys, "stdout", io.StringIO())


@change
def the_registry_of_a_generic_method(patch, device):
    class Scaler:
        @functools.singledispatchmethod
        def scale(self, kind):
            return 1

    scaler = Scaler()
    return lambda x: x * scaler.scale(3), lambda: Scaler.scale.register(int, lambda self, kind: 2)


@change
def a_descriptor_that_gives_a_method(patch, device):
    class Scaling(Box):
        def __get__(self, instance, owner):
            return lambda x: x * self.scale

    owner = type("Owner", (), {"apply": (descriptor := Scaling())})()
    return lambda x: owner.apply(x), setter(descriptor)


@change
def the_type_of_a_sets_members(patch, device):
    held = {1}
    return lambda x: x * len(str(max(held))), lambda: (held.clear(), held.add(1.0))


@change
def the_type_of_a_frozensets_members(patch, device):
    box = Box(frozenset([1]))
    return lambda x: x * len(str(max(box.scale))), setter(box, value=frozenset([1.0]))


@change
def an_abstract_class_that_a_generic_function_goes_by(patch, device):
    scale, box = functools.singledispatch(lambda kind: 1), Box()
    scale.register(base := abc.ABCMeta("Doubles", (), {}), lambda kind: 2)
    return lambda x: x * scale(box), lambda: base.register(Box)


@change
def the_command_line(patch, device):
    patch.setattr(sys, "argv", ["train.py"])
    return lambda x: x * len(sys.argv), lambda: sys.argv.append("--twice")


@change
def a_metaclass(patch, device):
    class Single(type):
        made = {}  # noqa: RUF012

        def __call__(cls):
            return cls.made.get("it") or cls.made.setdefault("it", super().__call__())

    class Settings(Box, metaclass=Single):
        pass

    return lambda x: x * Settings().scale, setter(Settings())


@change
def an_item_of_a_set(patch, device):
    boxes = {box := Box()}
    return lambda x: x * sum(each.scale for each in boxes), setter(box)


@change
def an_item_of_a_frozen_set(patch, device):
    boxes = frozenset([box := Box()])
    return lambda x: x * sum(each.scale for each in boxes), setter(box)


@change
def a_key_of_a_dict(patch, device):
    weights = {(key := torch.ones(8, device=device)): 3}
    kept = key.data
    return lambda x: sum(x * each * n for each, n in weights.items()), lambda: setattr(key, "data", kept + 1)


@change
def the_order_of_an_ordered_dict(patch, device):
    steps = collections.OrderedDict(a=1, b=2, c=3, d=4)
    return lambda x: x * [*steps.values()][1], lambda: [steps.move_to_end(key) for key in "bd"]


@change
def a_view_of_a_dict(patch, device):
    values = (table := {"a": 1}).values()
    return lambda x: x * sum(values), lambda: table.update(a=2)


@change
def a_weak_proxy(patch, device):
    proxy = weakref.proxy(box := Box())
    return lambda x: x * proxy.scale, setter(box)


@change
def a_bound_method_of_a_context_variable(patch, device):
    get = (variable := contextvars.ContextVar("scale", default=1)).get
    return lambda x: x * get(), lambda: variable.set(2)


@change
def an_attribute_of_the_thread(patch, device):
    patch.setattr(threading.current_thread(), "scale", 1, raising=False)
    return lambda x: x * threading.current_thread().scale, setter(threading.current_thread())


@change
def a_c_array(patch, device):
    numbers = array.array("f", [1])
    return lambda x: x * numbers[0], lambda: numbers.__setitem__(0, 2)


@change
def a_c_structure(patch, device):
    class Settings(ctypes.Structure):
        _fields_ = (("scale", ctypes.c_int),)

    settings = Settings(1)
    return lambda x: x * settings.scale, setter(settings)


@change
def a_field_of_a_c_object(patch, device):
    context = decimal.Context(prec=1)
    return lambda x: x * context.prec, setter(context, "prec")


@change
def an_attribute_of_an_enum(patch, device):
    class Mode(enum.IntEnum):
        FAST = 1

    modes, Mode.FAST.scale = (Mode.FAST,), 1
    return lambda x: x * modes[0].scale, setter(Mode.FAST)


@change
def an_attribute_of_a_function_that_is_not_called(patch, device):
    def holder():
        pass

    return lambda x: x * getattr(holder, "scale", 1), setter(holder)


@change
def an_attribute_first_set_on_a_tensor(patch, device):
    weight = torch.ones(8, device=device)
    return lambda x: x * weight * getattr(weight, "scale", 1), setter(weight)


@change
def a_global_by_its_name(patch, device):
    name = "SCALE_A"
    return lambda x: x * globals()[name], lambda: patch.setitem(globals(), name, 2)


@change
def a_global_by_a_computed_name(patch, device):
    namespace = {"scale_a": 1, "letter": "a"}
    return eval("lambda x: x * globals()[f'scale_{letter}']", namespace), lambda: namespace.update(scale_a=2)


@change
def a_new_built_in(patch, device):
    patch.setattr(builtins, "EVERYWHERE", 1, raising=False)
    return lambda x: x * EVERYWHERE, setter(builtins, "EVERYWHERE")  # noqa: F821


@change
def a_module_with_no_file(patch, device):
    module = a_module(patch)
    return lambda x: x * module.scale, setter(module)


@change
def a_computed_attribute_of_a_module(patch, device):
    module, end = a_module(patch), "ale"
    return lambda x: x * getattr(module, f"sc{end}"), setter(module)


@change
def a_module_found_by_its_name(patch, device):
    return lambda x: x * sys.modules["made_by_hand"].scale, setter(a_module(patch))


@change
def namespaces_that_are_compared(patch, device):
    one, other = types.SimpleNamespace(unnamed=1), types.SimpleNamespace(unnamed=1)
    return lambda x: x * (2 if one == other else 3), setter(other, "unnamed")


@change
def an_object_behind_an_lru_cache(patch, device):
    load = functools.lru_cache(lambda name: Box())
    return lambda x: x * load("a").scale, setter(load("a"))


@change
def a_dict_behind_an_unbounded_cache(patch, device):
    load = functools.cache(lambda name: {"scale": 1})
    return lambda x: x * load("a")["scale"], lambda: load("a").update(scale=2)


@change
def a_cache_that_is_cleared(patch, device):
    scales = iter([1, 2])
    load = functools.lru_cache(lambda name, source=[scales.__next__]: source[0]())
    load("a")
    return lambda x: x * load("a"), lambda: (load.cache_clear(), load("a"))


@change
def the_closure_of_an_op(patch, device):
    box, library = Box(), torch.library.Library("hidden_state", "FRAGMENT")
    library.define(f"{(name := f'scaled{next(_SERIALS)}')}(Tensor x) -> Tensor")
    library.impl(name, lambda x: x * box.scale, "CompositeImplicitAutograd")
    op = getattr(torch.ops.hidden_state, name)
    return lambda x: op(x), lambda: library and setattr(box, "scale", 2)


@change
def a_patched_function_of_torch(patch, device):
    layer = nn.ReLU()
    return lambda x: layer(x), lambda: patch.setattr(F, "relu", lambda x, inplace: x.neg())


@change
def a_patched_layer_of_torch(patch, device):
    layer = nn.ReLU()
    return lambda x: layer(x), lambda: patch.setattr(nn.ReLU, "forward", lambda self, x: x.neg())


@change
def an_operator_that_a_class_gains(patch, device):
    class Flag:
        pass

    flag = Flag()
    return lambda x: x * (2 if flag else 3), setter(Flag, "__bool__", lambda self: False)


@change
def an_attribute_that_a_template_names(patch, device):
    box = Box()
    return lambda x: x * int("{it.scale}".format(it=box)), setter(box)  # noqa: UP032


@change
def a_record_of_an_array(patch, device):
    record = (table := np.ones(2, [("scale", "f4")]))[0]
    return lambda x: x * float(record["scale"]), lambda: table["scale"].fill(2)


@change
def the_arguments_of_an_exception(patch, device):
    error = ValueError(1)
    return lambda x: x * error.args[0], setter(error, "args", (2,))


@change
def a_recompiled_fx_module(patch, device):
    traced = torch.fx.symbolic_trace(lambda x: torch.relu(x))

    def edit():
        next(node for node in traced.graph.nodes if node.target is torch.relu).target = torch.sigmoid
        traced.recompile()

    return lambda x: traced(x), edit


@change
def a_parameter_of_a_script_module(patch, device):
    module = traced_net(device)
    weight = dict(module.named_parameters())["0.weight"]
    kept = weight.data
    return lambda x: module(x), lambda: setattr(weight, "data", kept + 1)


@change
def the_first_attribute_of_a_dicts_subclass(patch, device):
    vocabulary = type("Vocabulary", (dict,), {"scale": 1, "__missing__": lambda self, word: self.scale})()
    return lambda x: x * vocabulary["unknown"], setter(vocabulary)


@change
def a_module_that_the_call_imports_being_replaced(patch, device):
    old = a_module(patch)

    def function(x):
        from made_by_hand import scale

        return x * scale

    return function, lambda: setattr(a_module(patch), "scale", old.scale + 1)


@change
def a_modules_new_fallback_for_attributes(patch, device):
    module = a_module(patch)
    return lambda x: x * getattr(module, "gain", 1), setter(module, "__getattr__", lambda name: {"gain": 2}.get(name))


_SERIALS = itertools.count()


def traced_net(device):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch cannot make a script module")
    with warnings.catch_warnings(action="ignore"):
        net = nn.Sequential(nn.Linear(8, 2)).to(device).requires_grad_(False)
        return torch.jit.trace(net, torch.ones(8, device=device))


@pytest.mark.parametrize("name", CHANGES)
def test_a_replay_follows_a_change_to(bench, name):
    def program(wrap):
        with pytest.MonkeyPatch.context() as patch:
            function, alter = CHANGES[name](patch, bench.device)
            step, x = wrap(function), bench.vector(1)
            before = [step(x) for _ in range(5)]
            alter()
            after = [step(x) for _ in range(3)]
        assert not torch.equal(before[-1], after[0])
        return before, after

    bench.same(program, strict=True)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
@pytest.mark.parametrize("kind", ["event", "import", "extension"])
def test_state_that_a_library_reads_for_the_call_is_not_baked_in(bench, monkeypatch, kind):
    def program(wrap):
        if kind == "event":
            event = multiprocessing.Event()
            function, alter = lambda x: x * (2 if event.is_set() else 1), event.set
        elif kind == "import":
            function, alter = lambda x: x * importlib.import_module("made_by_hand").scale, setter(a_module(monkeypatch))
        else:

            class Settings(pytest.importorskip("pydantic").BaseModel):
                alpha: float = 1

            settings = Settings()
            function, alter = lambda x: torch.add(x, x, **settings.model_dump()), setter(settings, "alpha")
        step = wrap(function)
        return [(at == 4 and alter(), step(bench.vector()))[1] for at in range(7)]

    bench.same(program, graphed=False)


def test_a_cached_parametrization_is_not_computed_again(bench):
    def program(wrap):
        net, x = bench.net().requires_grad_(False), bench.vector()
        parametrize.register_parametrization(net[0], "weight", nn.Tanh())
        step = wrap(net)
        results = [step(x) for _ in range(4)]
        with parametrize.cached():
            results += [step(x) for _ in range(3)]
            net[0].parametrizations.weight.original.add_(1)
            results.append(step(x))
        return results, step(x)

    bench.same(program, graphed=False, strict=True)


def test_a_parametrization_is_cached_by_a_replay_too(bench):
    def program(wrap):
        net, x, results = bench.net().requires_grad_(False), bench.vector(), []
        parametrize.register_parametrization(net[0], "weight", nn.Tanh())
        step = wrap(net)
        for _ in range(5):
            with parametrize.cached():
                results.append(step(x))
                net[0].parametrizations.weight.original.sub_(0.2)
                results += [step(x), net[0].weight]
        return results

    bench.same(program, graphed=False)


def test_a_script_module_can_be_wrapped(bench):
    def program(wrap):
        net = wrap(traced_net(bench.device))
        return [(net(bench.vector(at)), net.forward(bench.vector(at))) for at in range(4)]

    bench.same(program, strict=True)


def test_what_a_call_sets_on_its_wrapper_or_on_a_tensor_is_set_by_a_replay(bench):
    def program(wrap):
        @wrap
        def step(x):
            step.total = step.total + x
            x.was_seen = True

        step.total, inputs = bench.vector(), [bench.vector(at) for at in range(8)]
        for x in inputs:
            step(x)
        return step.total, [hasattr(x, "was_seen") for x in inputs]

    bench.same(program, strict=True)


def test_a_shallow_copy_has_the_fields_of_its_own_original(bench):
    Batch = dataclasses.make_dataclass("Batch", ["features", "targets"])

    def double(batch):
        doubled = copy.copy(batch)
        doubled.features = batch.features * 2
        return doubled

    def program(wrap):
        step, batches = wrap(double), [Batch(bench.vector(), bench.vector(at)) for at in range(6)]
        return [step(batch).targets for batch in batches]

    bench.same(program, strict=True)


def test_a_method_leaves_no_attribute_on_its_instance_and_does_not_keep_it_alive(bench):
    class Scaler(Box):
        @graphtrack.capture(strict=True)
        def apply(self, x):
            return x * sum(each.scale for each in self.peers)

    scaler = Scaler(2)
    scaler.peers = {scaler}
    for _ in range(4):
        torch.testing.assert_close(scaler.apply(bench.vector()), bench.vector() * 2)
    assert scaler.apply.stats.replays == 3
    assert vars(scaler).keys() == {"scale", "peers"}
    references = weakref.ref(scaler), weakref.ref(scaler.apply.__func__)
    del scaler
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_what_another_thread_stores_during_a_capture_is_neither_undone_nor_replayed(bench):
    def program(wrap):
        box, stop = Box(2), threading.Event()
        box.size = 0

        def load():
            while not stop.wait(0.0002):
                box.size += 1

        @wrap
        def step(x):
            for _ in range(100):
                x = x + 1
            return x * box.scale / x.size(0)

        (loader := threading.Thread(target=load)).start()
        results = [step(bench.vector()) for _ in range(2)]
        stop.set()
        loader.join()
        box.size = -1
        return results, step(bench.vector()), box.size

    bench.same(program, strict=True)


def test_an_iterator_is_refused_under_any_name(bench):
    def by_its_method(wrap):
        advance = itertools.count().__next__
        step = wrap(lambda x: x * advance())
        return [step(bench.vector()) for _ in range(6)]

    def by_a_name_that_tensors_have(wrap):
        box = Box()
        box.data = itertools.count()

        @wrap
        def step(x):
            for number in box.data:
                return x * number

        return [step(bench.vector()) for _ in range(6)]

    bench.same_eagerly(by_its_method, "uses up `advance.__self__`")
    bench.same_eagerly(by_a_name_that_tensors_have, "uses up `box.data`")


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_call_that_reorders_a_dict_is_refused(bench, kind):
    def program(wrap):
        turns = kind(a=1, b=2, c=3)

        @wrap
        def step(x):
            turns[key] = turns.pop(key := next(iter(turns)))
            return x * turns[key]

        return [step(bench.vector()) for _ in range(8)]

    with pytest.warns(graphtrack.GraphtrackWarning, match="the order of `turns`"):
        bench.same(program, graphed=False, split=False)


@pytest.mark.parametrize("others", [{}, {"name": "a"}])
def test_an_arguments_keys_end_in_eagers_order(bench, others):
    def program(wrap):
        @wrap
        def step(batch):
            batch["mask"] = batch.pop("labels") > 0
            batch["ids"] = batch.pop("ids") * 2

        batches = [{"labels": bench.vector(), "ids": bench.vector(call), **others} for call in range(5)]
        return [step(batch) or ([*map(len, batch)], batch["ids"]) for batch in batches]

    assert bench.same(program, strict=True).stats.captures == 1


def test_two_large_lists_may_become_one(bench):
    def program(wrap):
        state = types.SimpleNamespace(written=[2] * 2000, read=[2] * 2000)

        @wrap
        def step(x):
            state.written.append(3)
            return x * state.read[-1]

        results = [step(bench.vector()) for _ in range(5)]
        state.written = state.read
        return results, step(bench.vector())

    bench.same(program)


def test_a_replay_follows_what_surrounds_the_call(bench):
    def program(wrap):
        step, x = wrap(lambda x: x * (1 + bool(sys.exception())) * len(np.geterr()["divide"])), bench.vector(1)
        results = [step(x) for _ in range(4)]
        with np.errstate(divide="ignore"):
            results += [step(x) for _ in range(3)]
        try:
            raise ValueError
        except ValueError:
            return results + [step(x) for _ in range(3)]

    bench.same(program, strict=True)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
@pytest.mark.parametrize("asks", [lambda x: x.is_leaf, lambda x: x.grad_fn is None])
def test_code_that_asks_how_an_argument_came_about_gets_eagers_answer(bench, asks):
    def program(wrap):
        step, leaf = wrap(lambda x: x.detach() * (1 + asks(x))), bench.vector(1).requires_grad_()
        return [step(x) for x in (leaf, leaf[:], leaf * 1, leaf) for _ in range(4)]

    bench.same(program)


def test_a_hash_from_before_the_call_is_refused_and_a_new_one_is_not(bench):
    def program(wrap):
        running = hashlib.md5()
        step = wrap(lambda x: (running.update(b"a"), x * 2)[1])
        return [step(bench.vector()) for _ in range(5)], [*running.digest()]

    bench.same_eagerly(program, "HASH.update")
    bench.same(
        lambda wrap: [*map(wrap(lambda x: x * hashlib.md5(b"a").digest()[0]), [bench.vector()] * 4)], strict=True
    )


def test_numpy_raises_when_it_is_told_to(device):
    counts = np.zeros(2)
    step = graphtrack.capture(lambda x: x * len(1 / counts), strict=True)
    with np.errstate(divide="ignore"):
        for _ in range(4):
            step(torch.ones(2, device=device))
    assert step.stats.replays
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        step(torch.ones(2, device=device))


def test_numpys_clock_is_refused(bench):
    def program(wrap):
        step = wrap(lambda x: x * int(np.datetime64("now") > np.datetime64("2020")))
        return [step(bench.vector()) for _ in range(4)]

    bench.same_eagerly(program, "numpy.datetime64")


def test_c_state_that_cannot_be_read_is_refused(bench):
    def program(wrap):
        tree = ElementTree.Element("tree")
        step = wrap(lambda x: x * len(tree))
        return [(at == 4 and tree.append(ElementTree.Element("leaf")), step(bench.vector()))[1] for at in range(7)]

    bench.same_eagerly(program, "`tree`, a Element, whose state cannot be seen")


def test_a_write_to_a_c_array_happens_once_for_each_call(bench):
    def program(wrap):
        counts = array.array("i", [0])

        @wrap
        def step(x):
            counts[0] += 1
            return x * 2

        return [step(bench.vector()) for _ in range(6)], counts[0]

    with pytest.warns(graphtrack.GraphtrackWarning, match="counts"):
        bench.same(program, graphed=False, split=False)


def test_c_objects_that_cannot_change_or_are_not_used_leave_one_graph(bench):
    def program(wrap):
        box, pattern, half, lock = Box(), re.compile("a"), decimal.Decimal("0.5"), threading.Lock()
        box.data, write, settings = iter(range(9)), io.StringIO().write, types.SimpleNamespace(scale=2, count=0)

        @wrap
        def step(x, verbose=False):
            if verbose:
                with lock:
                    write(pattern.pattern)
            return x.data * float(half) * box.scale * (settings.scale == x.ndim + 1)

        results = []
        for settings.count in range(8):
            next(box.data)
            results.append(step(bench.vector()))
        return results

    assert bench.same(program, strict=True).stats.captures == 1


def test_an_attribute_that_only_a_template_names_is_guarded(bench):
    def program(wrap):
        config = Box()
        config.template, config.run = "{0.run.scale}", Box(2)
        step = wrap(lambda x: x * int(config.template.format(config)))
        before = [step(bench.vector()) for _ in range(4)]
        config.run.scale = 3
        return before, [step(bench.vector()) for _ in range(4)]

    bench.same(program, strict=True)


def test_a_deque_drops_items_by_its_own_bound(bench):
    def program(wrap):
        @wrap
        def step(x, window):
            window.extend([1, 2, 3])
            return x * len(window)

        return [step(bench.vector(), collections.deque(maxlen=bound)) for bound in (2, 2, 2, 2, 3, 3, 3, 3)]

    bench.same(program, strict=True)


class Tagged(str):
    def __new__(cls, text, scale):
        (made := super().__new__(cls, text)).scale = scale
        return made


class Unit(float):
    __slots__ = ("scale",)

    def __new__(cls, value, scale):
        (made := super().__new__(cls, value)).scale = scale
        return made


class Caseless(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return self.lower() == other.lower()


EQUAL_BUT_DIFFERENT = {
    "key": (lambda given: len(repr(next(iter(given)))), lambda: {1: 0}, lambda: {1.0: 0}),
    "pair in a set": (lambda given: len(repr(given)), lambda: {(1, 2)}, lambda: {(1, 2.0)}),
    "order of a set": (lambda given: next(iter(given)), lambda: set([8, 16]), lambda: set([16, 8])),  # noqa: C405
    "range": (lambda given: given.stop, lambda: range(0, 3, 2), lambda: range(0, 4, 2)),
    "text with attributes": (lambda given: given.scale, lambda: Tagged("a", 1), lambda: Tagged("a", 2)),
    "number with slots": (lambda given: given.scale, lambda: Unit(1, 1), lambda: Unit(1, 2)),
    "text with its own equality": (ord, lambda: Caseless("a"), lambda: Caseless("A")),
}


@pytest.mark.parametrize("name", EQUAL_BUT_DIFFERENT)
def test_arguments_that_are_equal_but_differ_get_a_graph_each(bench, name):
    read, first, second = EQUAL_BUT_DIFFERENT[name]
    assert first() == second()
    assert read(first()) != read(second())

    def program(wrap):
        step = wrap(lambda x, given: x * read(given))
        return [step(bench.vector(), make()) for make in [first] * 4 + [second] * 4]

    bench.same(program, strict=True)


def test_an_argument_that_the_call_stores_into_may_later_be_its_state(bench):
    def program(wrap):
        defaults = {"scale": 1}

        @wrap
        def step(x, options):
            before, options["scale"] = options["scale"], 5
            x = x * defaults["scale"]
            options["scale"] = before
            return x

        return [step(bench.vector(), options) for options in [{"scale": 1}] * 4 + [defaults] * 4]

    bench.same(program, strict=True)


def test_a_finalizer_that_the_call_registers_runs_for_each_call(bench):
    def program(wrap):
        ended = []

        @wrap
        def step(x):
            weakref.finalize(box := Box(x + 1), ended.append, 1)
            return box

        return [step(bench.vector()).scale for _ in range(5)], len(ended)

    bench.same_eagerly(program, "weakref.finalize")


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
def test_a_copy_between_arrays_that_changed_nothing_at_first_is_made_later(bench):
    def program(wrap):
        last = np.zeros(4, np.float32)

        @wrap
        def step(observed):
            last[:] = observed
            return torch.as_tensor(observed).to(bench.device) + 1

        return [(step(np.full(4, value, np.float32)), last.tolist()) for value in (0, 0, 0, 0, 1, 2)]

    bench.same(program, graphed=False)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
@pytest.mark.parametrize("is_given", [True, False])
def test_an_array_that_comes_to_share_memory_with_a_written_tensor_shows_the_write(bench, is_given):
    def program(wrap):
        state = torch.zeros(4)

        @wrap
        def step(array, given=None):
            (state if given is None else given).add_(1)
            return torch.as_tensor(array).to(bench.device) * 2

        arrays = [np.ones(4, np.float32)] * 4 + [state.numpy()] * 4
        return [step(array, *[state] * is_given) for array in arrays]

    bench.same(program, graphed=False)


def test_a_destructor_runs_once_for_each_object_that_a_call_returns(bench):
    def program(wrap, keeps=True):
        ended = []

        class Lease:
            def __init__(self, value):
                self.value = value

            def __del__(self):
                ended.append(1)

        step = wrap(lambda x: Lease(x + 1) if keeps else Box(Lease(x + 1).value))
        return [(list(vars(step(bench.vector())).values()), len(ended)) for _ in range(6)]

    bench.same_eagerly(program, "makes a `Lease` that outlives the call")
    bench.same(functools.partial(program, keeps=False), strict=True)


def test_renamed_fields_of_an_array_are_followed(bench):
    def program(wrap):
        records = np.array([(1, 2)] * 8, dtype=[("first", "f4"), ("second", "f4")])
        step = wrap(lambda batch: torch.as_tensor(batch["first"]).to(bench.device) + 1)
        before = [step(records) for _ in range(4)]
        records.dtype.names = ("second", "first")
        return before, [step(records) for _ in range(4)]

    bench.same(program, strict=True)


def test_a_numpy_scalar_raises_when_it_is_told_to(device):
    counts = Box(np.float64(0))
    step, x = graphtrack.capture(lambda x: x.clamp(max=float(1 / counts.scale))), torch.ones(2, device=device)
    with np.errstate(divide="ignore"):
        assert [step(x).tolist() for _ in range(4)] == [[1, 1]] * 4
    assert step.stats.replays
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        step(x)


@pytest.mark.parametrize("view", [lambda array: array[:2], torch.from_numpy], ids=["slice", "tensor"])
@pytest.mark.parametrize("is_new", [True, False], ids=["new", "state"])
def test_a_result_that_shares_an_arrays_memory_shows_later_writes(bench, view, is_new):
    def program(wrap):
        kept, seen = np.zeros(4), []

        @wrap
        def step(x):
            array = np.zeros(4) if is_new else kept
            return x + 1, array, view(array)

        for _ in range(4):
            _, array, shared = step(bench.vector())
            array[0] += 1
            seen.append(shared.tolist())
            array[0] -= 1
        return seen

    bench.same_eagerly(program, "shares a numpy array's memory")


def test_a_singletons_init_stores_on_each_call(bench):
    def program(wrap):
        class Context:
            only = None

            def __new__(cls):
                cls.only = cls.only or super().__new__(cls)
                return cls.only

            def __init__(self):
                self.phase = 0

        step, phases = wrap(lambda x: x + bool(Context())), []
        for call in range(8):
            step(bench.vector())
            phases.append(Context.only.phase)
            Context.only.phase = int(call > 4)
        return phases

    bench.same(program)


def test_a_store_goes_to_a_property_that_its_class_gains(bench):
    def program(wrap):
        meter, written = type("Meter", (), {})(), []

        @wrap
        def step(x):
            meter.last = x + 1

        for call in range(8):
            if call == 4:
                type(meter).last = property(fset=lambda self, value: written.append(value))
            step(bench.vector(call))
        return written

    bench.same(program)


def test_an_attribute_that_was_not_there_to_delete_is_deleted_later(bench):
    def program(wrap):
        box, seen = Box(), []

        @wrap
        def step(x):
            with contextlib.suppress(AttributeError):
                del box.stale
            return x + 1

        for call in range(8):
            vars(box).update({"stale": 1} if call > 4 else {})
            seen.append((step(bench.vector()), len(vars(box))))
        return seen

    bench.same(program)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
def test_a_split_call_runs_a_destructor_where_eager_does(bench):
    def program(wrap):
        free = [0, 1, 2]

        class Lease:
            def __init__(self):
                self.number = free.pop()

            def __del__(self):
                free.append(self.number)

        @wrap
        def step(x):
            lease = Lease()
            total = (x.sin().cos() + lease.number).sum().item()
            del lease
            other = Lease()
            return (x * other.number).sin().cos() + 1, total

        return [(step(bench.vector()), [*free]) for _ in range(10)]

    bench.same(program)


def test_a_stream_or_an_event_that_a_graph_knows_is_not_referred_to_weakly(cuda):
    """On torch 2.11 such a reference outlives its object, and dropping it corrupts memory."""
    side, event = torch.cuda.Stream(), torch.cuda.Event()
    step = graphtrack.capture(lambda x: x + bool(side) + bool(event))
    assert [step(cuda.vector())[0].item() for _ in range(4)] == [2] * 4
    assert (step.stats.replays, weakref.getweakrefcount(side), weakref.getweakrefcount(event)) == (3, 0, 0)


def test_a_call_that_changes_an_objects_class_does_so_each_time(bench):
    def program(wrap):
        first, second = type("First", (), {"scale": 1}), type("Second", (), {"scale": 3})
        agent, seen = first(), []

        @wrap
        def step(x):
            agent.__class__ = second
            return x * agent.scale

        for _ in range(6):
            agent.__class__ = first
            seen.append((step(bench.vector()), agent.scale))
        return seen

    bench.same_eagerly(program, "changes the class of `agent`")


def test_autocasts_dtype_counts_while_autocast_is_off(bench):
    def program(wrap):
        step, seen = wrap(lambda x: x.to(torch.get_autocast_dtype(x.device.type))), []
        for dtype in [torch.float16] * 4 + [torch.bfloat16] * 4:
            with torch.autocast(bench.device.type, dtype, enabled=False):
                seen.append(step(bench.vector()))
        return seen

    bench.same(program, strict=True)


def test_a_replay_draws_from_the_state_that_its_generator_has_been_given(cuda):
    def program(wrap):
        default, other = torch.cuda.default_generators[0], torch.Generator("cuda").manual_seed(7)
        step, own = wrap(lambda x: x + torch.rand_like(x)), default.graphsafe_get_state()
        seen = []
        try:
            for state in [own] * 4 + [other, own] * 5:
                default.graphsafe_set_state(state)
                seen.append(step(cuda.vector()))
        finally:
            default.graphsafe_set_state(own)
        return seen

    cuda.same(program, strict=True)


def test_reset_is_not_reported_as_a_problem(bench):
    step = graphtrack.capture(lambda x: x * len(Box.__subclasses__()))
    for _ in range(4):
        step(bench.vector())
    step.reset()
    assert step.stats.replays
    assert "Problems" not in step.explain()


@pytest.mark.parametrize("is_own", [True, False], ids=["itself", "shared"])
def test_a_result_whose_attributes_are_another_dicts_items_stays_so(bench, is_own):
    def program(wrap):
        shared, seen = {}, []

        class Batch(dict):
            def __init__(self, **items):
                super().__init__(items)
                self.__dict__ = self if is_own else shared

        step = wrap(lambda x: Batch(logits=x + 1))
        for call in range(5):
            (batch := step(bench.vector())).extra = call
            seen.append(dict(batch if is_own else shared))
            shared.clear()
        return seen

    bench.same(program, strict=True)


def test_a_returned_text_with_attributes_is_the_callers_own_or_a_new_one(bench):
    def program(wrap):
        step, seen = wrap(lambda x, tag: (x * tag.scale, tag, Tagged("made", x + 1))), []
        for call in range(5):
            _, same, made = step(bench.vector(call), given := Tagged("given", 2))
            seen.append((same is given, made == "made", made.scale))
        return seen

    bench.same(program, strict=True)
