"""The queries behind `track()`, against programs that are played out byte by byte."""

import itertools
import random

import pytest

from graphtrack.liveness import dataflow
from graphtrack.liveness.accesses import Access, GraphOp, StoredBytes, Writer, in_order, pool_effects, with_origins
from graphtrack.liveness.records import Op, Recording, Storage, View

SIZE = 24


def access(storage, start, end, op="op", **use):
    return Access(storage, 0, start, end, op, None, "uint8", (end - start,), **use)


def random_accesses(rng, count):
    for at in range(count):
        use = {"reads": rng.random() < 0.6, "writes": rng.random() < 0.5}
        yield access(rng.randrange(5), *sorted(rng.sample(range(SIZE + 1), 2)), f"op{at}", **use)


def vectors(*origins):
    """A storage of 8 bytes for each origin, with one view of the same id."""
    storages = [Storage(key, "cuda:0", 100 * key, 8, origin, key) for key, origin in enumerate(origins)]
    return Recording(storages, [View(key, key, "uint8", 1, (8,), (1,)) for key in range(len(origins))])


def uses(recording, op, **facts):
    recording.ops[:] = [op]
    graph = {op.step: GraphOp({storage.id: storage.address for storage in recording.storages}, **facts)}
    return [(each.storage, each.reads, each.writes) for each in in_order(recording, graph)]


@pytest.mark.parametrize("seed", range(20))
def test_an_access_covers_its_views_bytes_at_the_address_that_was_captured(seed):
    rng, recording, graph, expected = random.Random(seed), vectors("external", "external", "external"), {}, []
    for step in range(10, 30):
        sizes = tuple(rng.choices(range(4), [1, 3, 3, 3], k=rng.randrange(4)))
        strides, itemsize = tuple(rng.randrange(6) for _ in sizes), rng.choice([1, 4])
        view, writes = View(step, rng.randrange(3), "any", itemsize, sizes, strides, rng.randrange(5)), step % 2 == 0
        recording.views.append(view)
        recording.ops.append(Op(step, f"op{step}", *(((), (step,)) if writes else ((step,), ()))))
        if rng.random() < 0.2:
            continue
        graph[step] = GraphOp({key: rng.randrange(1000) for key in rng.sample(range(3), 2)})
        indices = itertools.product(*map(range, sizes))
        elements = [view.offset + sum(i * stride for i, stride in zip(at, strides, strict=True)) for at in indices]
        if elements and (base := graph[step].addresses.get(view.storage)) is not None:
            cells = [base + element * itemsize + byte for element in elements for byte in range(itemsize)]
            expected.append((f"op{step}", view.storage, base, min(cells), max(cells) + 1, not writes, writes))
    found = [(a.op, a.storage, a.base, a.start, a.end, a.reads, a.writes) for a in in_order(recording, graph)]
    assert found == expected


def test_a_custom_operator_is_not_taken_to_read_what_it_writes():
    recording, op = vectors("external", "external"), Op(9, "op", reads=(0, 1), writes=(1,))
    assert uses(recording, op) == [(0, True, False), (1, True, False), (1, True, True)]
    assert uses(recording, op, custom=True) == [(0, True, False), (1, False, True)]


def test_a_result_is_written_unless_it_lies_in_an_argument():
    recording = vectors("external", "intermediate")
    assert uses(recording, Op(9, "op", reads=(0,), aliases=(0, 1))) == [(0, True, False), (1, False, True)]


def test_two_results_in_one_new_storage_are_both_written():
    recording = vectors("external", "intermediate")
    recording.views.append(View(2, 1, "uint8", 1, (4,), (1,), 4))
    assert uses(recording, Op(recording.storages[1].born, "op", writes=(1,), aliases=(2,))) == [(1, False, True)] * 2


def test_an_address_that_is_given_as_an_integer_is_used_but_neither_read_nor_written():
    assert uses(vectors("external"), Op(9, "op"), pointers=(access(0, 2, 8),)) == [(0, False, False)]


def test_the_allocators_word_decides_what_is_an_input_and_leaves_the_recording_as_it_was():
    recording = vectors("external", "intermediate", "external", "intermediate")
    corrected = with_origins(recording, {0: True, 1: False})
    assert (dataflow.keepalive(corrected), dataflow.survivors(corrected)) == ({1, 2}, {0, 3})
    assert dataflow.keepalive(recording) == {0, 2}


@pytest.mark.parametrize("seed", range(30))
def test_pool_effects_are_those_of_playing_each_byte(seed):
    accesses, owners = list(random_accesses(random.Random(seed), 12)), {0: 0, 1: 1, 2: 2, 3: 0, 4: None}
    cells, unsupplied = [None] * SIZE, set()
    for each in accesses:
        owner = owners[each.storage]
        for at in range(each.start, each.end):
            if each.writes:
                cells[at] = Writer(owner, each.op, None, "graph")
            elif each.reads and owner is not None and (cells[at] is None or cells[at].storage not in (None, owner)):
                unsupplied.add((owner, at, cells[at]))
            elif not each.reads and cells[at] is None:
                cells[at] = Writer(None)
    left, reads = pool_effects(accesses, owners, "graph")
    assert list(map(left.at, range(SIZE))) == cells
    assert {(owners[r.access.storage], at, r.writer) for r in reads for at in range(r.start, r.end)} == unsupplied


@pytest.mark.parametrize("seed", range(30))
def test_a_read_is_spoiled_if_another_storage_wrote_last_over_a_byte_that_the_reader_expects(seed):
    rng, stored, storers = random.Random(seed), StoredBytes(0), [set() for _ in range(SIZE)]
    for each in random_accesses(rng, 8):
        stored.add(each, by_maker=(by_maker := rng.random() < 0.5))
        for at in range(each.start, each.end) if each.writes and not each.reads else ():
            storers[at].add("maker" if by_maker else "other")
    edges = sorted(rng.sample(range(SIZE + 1), 6))
    last = [(*span, Writer(rng.choice([None, 0, 1, 2]), f"op{span}")) for span in itertools.pairwise(edges)]
    for for_maker, counted in ((True, {"other"}), (False, {"maker", "other"})):
        lost = [
            w for start, end, w in last for at in range(start, end) if w.storage in (1, 2) and storers[at] & counted
        ]
        assert stored.spoiler(last, for_maker=for_maker) == next(iter(lost), None)
