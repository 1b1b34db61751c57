"""The words of containers, against a plain description of the same containers. Nothing here needs torch."""

import collections
import random
import sys
import types

import pytest

from graphtrack.compat import container_layout
from graphtrack.compat.address_space import is_unchanged, witness
from graphtrack.compat.container_layout import LAYOUT, Held
from graphtrack.compat.dict_tables import WHOLE, DictUse
from graphtrack.errors import GraphtrackWarning

NAMES = [sys.intern(f"name{n}") for n in range(400)]
VALUES = [object() for _ in range(3)]
has_no_versions = pytest.mark.skipif(sys.version_info < (3, 13), reason="a dict's version covers all of it")


def watch(value, use=WHOLE):
    """A function that tells whether its words are as they are now."""
    held = Held()
    stages = LAYOUT.words(value, held, use)
    before = witness([held.words(), *stages])
    return lambda held=held: is_unchanged(before)


class Subclass(dict):
    pass


def instance_dict(cls):
    def make():
        instance = type("Instance", (cls,), {})()
        return instance, vars(instance)

    return make


DICTS = {
    "dict": lambda: (None, {}),
    "subclass": lambda: (None, Subclass()),
    "ordered": lambda: (None, collections.OrderedDict()),
    "default": lambda: (None, collections.defaultdict(list)),
    "instance": instance_dict(object),
    "namespace": instance_dict(types.SimpleNamespace),
    "list's attributes": instance_dict(list),
}


def change_at_random(rng, owner, entries, keys):
    key, value, pick = rng.choice(keys), rng.choice(VALUES), rng.random()
    by_attribute = owner is not None and type(key) is str and rng.random() < 0.7
    if pick < 0.55:
        setattr(owner, key, value) if by_attribute else entries.__setitem__(key, value)
    elif pick < 0.75 and key in entries:
        delattr(owner, key) if by_attribute else entries.pop(key)
    elif pick < 0.82 and entries:
        entries.popitem()
    elif pick < 0.94 and key in entries:
        entries.move_to_end(key, pick < 0.88) if hasattr(entries, "move_to_end") else entries.update(
            {key: entries.pop(key)}
        )
    elif pick > 0.96:  # the new table is likely to get the old one's address
        items = rng.sample([*entries.items()], max(0, len(entries) - rng.randrange(2)))
        entries.clear()
        entries.update(items)


def seen_by(use, entries):
    if use is WHOLE:
        return [*entries.items()]
    return use.keys & entries.keys(), {key: entries.get(key) for key in use.values}


@pytest.mark.parametrize("keys", [NAMES[:3], NAMES[:40], [*NAMES[:4], 1, 2.5, (3,)], NAMES], ids=len)
@pytest.mark.parametrize("kind", DICTS)
def test_no_change_to_a_dict_leaves_its_words_as_they_were(kind, keys):
    rng, changes = random.Random(len(keys)), 0
    for _ in range(12):
        owner, entries = DICTS[kind]()
        entries.update(dict.fromkeys(rng.sample(keys, len(keys) // 2), VALUES[0]))
        for _ in range(25):
            some = frozenset(rng.sample(keys, rng.randint(1, 3)))
            use = rng.choice([WHOLE, DictUse(some, frozenset(k for k in some if k in entries and rng.random() < 0.8))])
            holds, before = watch(entries, use), seen_by(use, entries)
            assert holds()
            for _ in range(4):
                change_at_random(rng, owner, entries, rng.choice([keys, [key for key in keys if key in some]]))
                changes += (differs := seen_by(use, entries) != before)
                assert not (differs and holds())
    assert changes > 300


def test_a_store_that_the_interpreter_has_specialized_is_seen():
    class Counter:
        def set(self, value):
            self.value = value

    counter, namespace = Counter(), {}
    exec("def store(value):\n    global stored\n    stored = value", namespace)
    for step in range(300):
        attributes, names = watch(vars(counter)), watch(namespace)
        counter.set(VALUES[step % 2])
        namespace["store"](VALUES[step % 2])
        assert not attributes() and not names()


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_a_dict_does_not_pass_for_one_that_had_its_address(cls):
    reused = 0
    for _ in range(20):
        holder = [cls(a=1, b=2, c=3)]
        holds, address = watch(holder[0]), id(holder[0])
        holder.clear()
        holder += [cls() for _ in range(50)]
        for entries in (each for each in holder if id(each) == address):
            entries.update(a=1, c=3, b=2)
            reused += 1
            assert not holds()
    assert reused


class Slotted:
    __slots__ = ("__dict__", "field")


class Other(Slotted):
    __slots__ = ()


class Row(tuple):
    pass


class Rows(list):
    pass


class Ordered(collections.OrderedDict):
    pass


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Slotted, lambda value: setattr(value, "field", 1)),
        (Slotted, lambda value: setattr(value, "__class__", Other)),
        (lambda: [1, 2], list.reverse),
        (lambda: [1, 2], lambda items: items.append(3)),
        (set, lambda items: items.add(1)),
        (types.CellType, lambda cell: setattr(cell, "cell_contents", 1)),
        (lambda: lambda x=1: x, lambda function: setattr(function, "__defaults__", (2,))),
        *(
            (make, lambda value: setattr(value, "__dict__", {}))
            for make in (Slotted, Subclass, Ordered, Rows, lambda: Row((1, 2)))
        ),
    ],
)
def test_a_change_to_an_object_is_seen(make, change):
    getattr(value := make(), "__dict__", None)
    holds = watch(value)
    assert holds()
    change(value)
    assert not holds()


@has_no_versions
def test_a_value_that_is_not_used_may_change():
    entries = {"used": 1, "counter": 2}
    holds = watch(entries, DictUse(frozenset({"used", "absent"}), frozenset({"used"})))
    entries["counter"] += 1
    assert holds()


def test_a_layout_that_hides_a_change_is_refused_with_a_warning(monkeypatch):
    assert container_layout.find_layout() == LAYOUT
    monkeypatch.setattr(container_layout, "_dict_pointer", lambda value: [])
    with pytest.warns(GraphtrackWarning, match="keeps dicts, lists and objects in memory"):
        assert container_layout.find_layout() is None
