"""A large container costs what the call uses of it, and each use has a guard."""

import collections
import copy
import json
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import graphtrack
from graphtrack.replay.record.journal import Journal
from graphtrack.replay.state import walk
from graphtrack.replay.state.lazy_uses import LARGE

N = LARGE + 100
HUGE = walk.MAX_SLOTS + 1


class Trainer:
    def __init__(self, weight, data):
        self.weight, self.data = weight, data

    def step(self, x):
        return x * self.weight.data  # which names `data`


@pytest.fixture
def slot_counts(monkeypatch):
    """Of each walk."""
    counts, run = [], walk.SlotWalk.run

    def counted(*args):
        counts.append(len((snapshot := run(*args)).slots))
        return snapshot

    monkeypatch.setattr(walk.SlotWalk, "run", counted)
    return counts


@pytest.mark.parametrize(
    "make",
    [
        lambda: list(range(HUGE)),
        lambda: dict.fromkeys(range(HUGE)),
        lambda: set(range(HUGE)),
        lambda: collections.deque([(torch.ones(2), 1.0)] * HUGE),
        lambda: [[0] * 500] * 500,
        lambda: [[], *[[0] * 500] * 500],
        lambda: [Trainer(None, [0] * 500) for _ in range(500)],
        lambda: ([0] * HUGE, {"labels": [1] * HUGE}),
        lambda: np.zeros(HUGE, dtype=object),
        lambda: np.zeros((HUGE, 4)),
        lambda: np.zeros(HUGE).view(np.memmap),
        lambda: bytearray(HUGE),
        lambda: collections.Counter(range(HUGE)),
    ],
    ids="list,dict,set,replay buffer,episodes,uneven,owners,pair,objects,array,memmap,bytes,subclass".split(","),  # noqa: SIM905
)
def test_a_large_container_that_is_only_near_gets_no_slots_and_no_copy(bench, make, slot_counts):
    def program(wrap):
        trainer = Trainer(bench.vector(), make())
        step = wrap(trainer.step)
        results = [step(bench.vector(i)) for i in range(3)]
        trainer.data = make()
        return [*results, step(bench.vector())]

    wrapper = bench.same(program, strict=True)
    assert (wrapper.stats.captures, wrapper.stats.replays) == (1, 3)
    assert max(slot_counts) < 100
    assert len(wrapper.meta().inputs) == 1


def put(key, value):
    return lambda table: table.__setitem__(key, value)


def numbers():
    return list(range(N))


def words():
    return {f"w{i}": i for i in range(N)}


def ninth_of_a_sequence(table):
    match table:
        case [*_]:
            return table[9]
    return 0


USES = {
    "item": (numbers, lambda t: t[N // 2], put(N // 2, -1)),
    "an equal item of another type": (numbers, lambda t: 3 if isinstance(t[1], bool) else 4, put(1, True)),
    "an equal item among all": (numbers, lambda t: sum(isinstance(n, bool) for n in t), put(1, True)),
    "last item": (numbers, lambda t: t[-1], lambda t: t.append(7)),
    "slice": (numbers, lambda t: sum(t[-3:]), put(-2, 0)),
    "length": (numbers, len, lambda t: t.pop()),
    "truth": (numbers, lambda t: 2 if t else 3, lambda t: t.clear()),
    "search": (numbers, lambda t: 2 if -1 in t else 3, put(9, -1)),
    "iteration": (numbers, max, put(9, 9999)),
    "loop over indices": (numbers, lambda t: sum(t[i] for i in range(N)), put(N - 1, 0)),
    "method": (numbers, lambda t: t.count(0), put(9, 0)),
    "comparison": (numbers, lambda t: 2 if numbers() == t else 3, put(9, 0)),
    "reflected operator": (numbers, lambda t: ([1] + t)[10], put(9, 0)),  # noqa: RUF005
    "conversion by torch": (numbers, lambda t: torch.tensor(t)[9], put(9, 0)),
    "conversion by numpy": (numbers, lambda t: int(np.array(t)[9]), put(9, 0)),
    "C code that takes only lists": (numbers, lambda t: list.__getitem__(t, 9), put(9, 0)),
    "copy": (numbers, lambda t: copy.copy(t)[9], put(9, 0)),
    "json": (numbers, lambda t: len(json.dumps(t)), put(9, 1234)),
    "isinstance": (numbers, lambda t: t[9] if isinstance(t, list) else 0, put(9, 1)),
    "type": (numbers, lambda t: t[9] if type(t) is list else 0, put(9, 1)),
    "type in a pattern": (numbers, ninth_of_a_sequence, put(9, 1)),
    "type in a library's table": (words, lambda t: len(tree_leaves(t)), put("new", 0)),
    "type in words": (numbers, lambda t: t[9] if "list" in f"{type(t)}" else 0, put(9, 1)),
    "subclass": (lambda: collections.Counter(words()), lambda t: t["new"] + len(t), put("new", 3)),
    "bytes": (lambda: bytearray(HUGE), lambda t: memoryview(t)[9], put(9, 1)),
    "key": (words, lambda t: t[f"w{5}"], put("w5", -1)),
    "absent key": (words, lambda t: t.get(f"w{-1}", 3), put("w-1", 4)),
    "membership": (words, lambda t: 2 if "new" in t else 3, put("new", 0)),
    "unpacking": (words, lambda t: {**t}["w5"], put("w5", -1)),
    "set": (lambda: set(numbers()), lambda t: 2 if 5 in t else 3, lambda t: t.remove(5)),
    "deque": (lambda: collections.deque(numbers(), N), lambda t: t[0], lambda t: t.append(0)),
    "inner item": (lambda: [{"a": i} for i in range(N)], lambda t: t[3]["a"], lambda t: t[3].update(a=0)),
    "inner container": (lambda: [numbers() for _ in range(20)], lambda t: t[3][4], lambda t: put(4, 0)(t[3])),
    "array's shape": (lambda: np.ones((N, 16)), lambda t: t.shape[1], lambda t: t.resize((2 * N, 8))),
    "array's bytes": (lambda: np.ones((N, 16), "f"), lambda t: torch.from_numpy(t)[3, 4], put(3, 2)),
}


@pytest.mark.parametrize("use", USES)
def test_a_change_to_what_the_call_uses_of_a_large_container_is_seen(bench, use):
    make, read, change = USES[use]

    def program(wrap):
        state = types.SimpleNamespace(table=make())
        f = wrap(lambda x: x * torch.as_tensor(read(state.table)).to(x.device))
        results = [f(bench.vector(i)) for i in range(3)]
        change(state.table)
        return results + [f(bench.vector(i)) for i in range(3)]

    bench.same(program, strict=True)


def test_a_short_list_that_has_grown_is_no_leaf_to_pytree(bench):
    def program(wrap):
        heads, results = [], []
        f = wrap(lambda x: sum(tree_leaves(tree_map(lambda _: x * 2, heads))))
        for i in range(4):
            heads.append(i)
            results += [f(bench.vector(i)) for i in range(3)]
        return results

    bench.same(program, strict=True)


def test_an_array_may_take_the_place_of_a_list_whose_truth_was_asked(bench):
    def program(wrap):
        state = types.SimpleNamespace(table=numbers(), is_list=True)
        f = wrap(lambda x: x * (2 if state.is_list and state.table else 3))
        results = [f(bench.vector(i)) for i in range(3)]
        state.table, state.is_list = np.ones(HUGE), False
        return results + [f(bench.vector(i)) for i in range(3)]

    bench.same(program, strict=True)


def test_a_change_to_the_rest_of_a_vocabulary_costs_no_capture(bench, slot_counts):
    def program(wrap):
        vocabulary, special, results = {f"w{i}": i for i in range(HUGE)}, ["w3"], []
        f = wrap(lambda x: x + vocabulary[special[0]])
        for i in range(5):
            vocabulary[f"new{i}"] = vocabulary["w4"] = i
            results.append(f(bench.vector(i)))
        return results

    assert bench.same(program, strict=True).stats.captures == 1
    assert max(slot_counts) < 100


def test_stores_into_a_large_container_and_into_its_items_happen_once(bench):
    def program(wrap):
        rows, log = [{"last": None, "sum": bench.vector()} for _ in range(20)] + [{}] * N, numbers()

        def f(x):
            rows[2]["last"] = rows[2]["sum"].add_(x) * 2
            log[3] = x + 1
            return rows

        f = wrap(f)
        assert all(f(bench.vector(i)) is rows for i in range(6))
        return rows[2], log[3]

    bench.same(program, strict=True)


@pytest.mark.parametrize("start", [0, HUGE])
def test_a_history_that_grows_between_calls_or_in_them_does_not_stop_replays(bench, start):
    def program(wrap):
        history, verbose = [0.0] * start, False

        def f(x):
            if start:
                history.append(x.sum())
            return x * (sum(history) if verbose else 2)

        f = wrap(f)
        for i in range(12):
            history.append(f(bench.vector(i)))
        return history[start:]

    stats = bench.same(program, strict=True).stats
    assert stats.captures == 1 and stats.replays >= 9


@pytest.mark.parametrize("passed", [False, True], ids=["state", "argument"])
def test_a_window_of_recent_values_that_is_only_near_does_not_stop_replays(bench, passed):
    def program(wrap):
        trainer, results = Trainer(bench.vector(), collections.deque([0.0] * 8, 8)), []
        step = wrap(Trainer.step if passed else trainer.step)
        for i in range(12):
            results.append(step(*[trainer] * passed, bench.vector(i)))
            trainer.data.append(i + 0.5)
        return results

    assert bench.same(program, strict=True).stats.captures == 1


def test_another_long_text_or_tuple_is_told_from_the_first(bench):
    def program(wrap):
        f = wrap(lambda x, values: x * len(set(values)))
        given = "a" * 5000, "a" * 4999 + "b", (1,) * 5000, (1,) * 4999 + (2,)
        return [f(bench.vector(i), values) for values in given for i in range(4)]

    bench.same(program, strict=True)


def test_a_function_with_thousands_of_guards_sees_a_change_to_the_last(bench):
    def program(wrap):
        rows = [{f"k{i}": i} for i in range(600)]
        f = wrap(lambda x: x * sum(sum(row.values()) for row in rows))
        results = [f(bench.vector(i)) for i in range(5)]
        rows[-1]["k599"] = 0
        return [*results, f(bench.vector())]

    bench.same(program, strict=True)


def test_a_use_through_a_name_that_cannot_be_rebound_is_seen(bench):
    def program(wrap):
        table = words()
        look_up, trainer = table.get, Trainer(bench.vector(), table)
        f = wrap(lambda x: trainer.step(x) + look_up("w5"))
        results = [f(bench.vector(i)) for i in range(3)]
        table["w5"] = -1
        return [*results, f(bench.vector())]

    bench.same(program, strict=True)


def test_a_backward_that_is_given_a_large_container_sees_it_change(bench):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, table):
            ctx.table = table
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.table[5], None

    def program(wrap):
        table, x = numbers(), bench.vector().requires_grad_()
        f, grads = wrap(lambda x: Scaled.apply(x, table)), []
        for i in range(8):
            table[5] = i // 5
            grads += torch.autograd.grad(f(x).sum(), x)
        return grads

    bench.same(program)


def test_another_thread_works_on_the_container_itself_during_a_capture(bench, monkeypatch):
    trainer, found, begin = Trainer(bench.vector(), numbers()), [], Journal.begin

    def act():
        found.append(type(trainer.data))
        trainer.data.append(sum(trainer.data))

    def interrupted(*args):
        arguments = begin(*args)
        (actor := threading.Thread(target=act)).start()
        actor.join()
        return arguments

    monkeypatch.setattr(Journal, "begin", interrupted)
    step = graphtrack.capture(trainer.step, strict=True)
    for i in range(4):
        torch.testing.assert_close(step(bench.vector(i)), trainer.step(bench.vector(i)))
    assert found != [list] and len(found) == 1
    assert type(trainer.data) is list and trainer.data == [*numbers(), sum(numbers())]


@pytest.mark.parametrize("make", [lambda: [1] * HUGE, lambda: dict.fromkeys(range(HUGE), 1)], ids=["list", "dict"])
def test_using_all_of_a_container_past_the_limit_is_refused_with_no_walk_of_it(bench, make, slot_counts):
    def program(wrap):
        table, results = make(), []
        f = wrap(lambda x: x * max(table))
        for i in range(8):
            slot_counts.clear() if i == 3 else None
            table.append(i) if type(table) is list else table.update({-i: 0})
            results.append(f(bench.vector(i)))
            assert max(slot_counts, default=0) < 100
        return results

    bench.same_eagerly(program, r"more than 100,000 values \(the 100,00\d items of `table`")
    with pytest.warns(graphtrack.GraphtrackWarning):
        bench.same(program, graphed=False, split=False)
    assert not slot_counts
