"""The queries that decide a plan, on hand-built records, against brute force and against running the ops."""

import itertools
import random

import pytest

from graphtrack.liveness import dataflow, ranges, sizing
from graphtrack.liveness.graph import sources, targets
from graphtrack.liveness.planner import Lifetime, assign_offsets
from graphtrack.liveness.records import Holder, Op, Recording, Storage, View

MIB = 1 << 20


def recording(storages, ops=(), held=()):
    """Each storage has one view, with its own id. An op is its step, its reads and its writes."""
    return Recording(
        storages=storages,
        views=[View(s.id, s.id, "uint8", 1, (s.nbytes,), (1,)) for s in storages],
        ops=[Op(step, "aten.add", tuple(reads), tuple(writes)) for step, reads, writes in ops],
        holders=[Holder("result", number) for number in held],
    )


def test_a_decode_step():
    token, array, weight, cache, hidden, logits, leak = storages = [
        Storage(1, "cuda:0", 1000, 64, "input", 0),
        Storage(2, "cuda:0", 1016, 8, "external", 1, 9),  # a storage of its own over the argument's bytes
        Storage(3, "cuda:0", 2000, 64, "external", 1),
        Storage(4, "cuda:0", 3000, 64, "external", 3),
        Storage(5, "cuda:0", 1 << 30, 3 * MIB, "intermediate", 2, 6),
        Storage(6, "cuda:0", 2 << 30, 3 * MIB, "intermediate", 5, 9),
        Storage(7, "cpu", 4000, 8 * MIB, "intermediate", 7),
    ]
    step = recording(storages, [(2, [2, 3], [5]), (4, [5], [4]), (5, [4, 5], [6]), (7, [], [7])], held=[6, 4])
    assert dataflow.inputs(step) == {token.id, array.id, weight.id, cache.id}
    assert dataflow.keepalive(step) == {weight.id, cache.id}
    assert dataflow.read(step) == {token.id, array.id, weight.id, cache.id, hidden.id}
    assert dataflow.written(step) == {cache.id}
    assert dataflow.escaping(step) == {logits.id}
    assert dataflow.survivors(step) == {leak.id}
    assert sizing.pool_nbytes(step, "cuda:0") == 6 * MIB


def test_each_query_agrees_with_a_walk_of_the_networkx_graph(random_runs):
    sizes = []
    for run in random_runs:
        born = {s.id for s in run.storages if s.origin in ("intermediate", "output")}
        given = [s for s in run.storages if s.origin == "input"]
        if any(a.device == b.device and bytes_of(a) & bytes_of(b) for a, b in itertools.combinations(given, 2)):
            continue  # no two static buffers overlap
        inside = {
            s.id: owner.id
            for s, owner in itertools.product(run.storages, given)
            if s is owner
            or (s.origin in ("external", "blob") and s.device == owner.device and s.address in bytes_of(owner))
        }
        read = {s.id for s in run.storages if run.uses(s).readers}
        written = {
            s.id for s in run.storages if any(s.id not in born or op.step != s.born for op in run.uses(s).writers)
        }
        views = (view for node in run.graph if node.startswith("holder") for view in targets(run.graph, node, "holds"))
        held = {
            s.id for view in views for s in run.storages if view in sources(run.graph, f"storage:{s.id}", "looks_into")
        }
        expected = {
            dataflow.inputs: {s.id for s in run.storages} - born,
            dataflow.arguments: inside,
            dataflow.keepalive: {s.id for s in run.storages} - born - inside.keys(),
            dataflow.read: read | {inside[number] for number in read & inside.keys()},
            dataflow.written: written | {inside[number] for number in written & inside.keys()},
            dataflow.escaping: held & born,
            dataflow.survivors: {s.id for s in run.storages if s.died is None} & born,
        }
        assert {query: query(run.recording) for query in expected} == expected
        sizes.append([*map(len, expected.values()), sum(alias != owner for alias, owner in inside.items())])
    assert min(map(sum, zip(*sizes, strict=True))) > 20


def bytes_of(storage):
    return set(range(storage.address, storage.address + storage.nbytes))


def random_program(rng):
    storages = [Storage(number, "cpu", 0, rng.choice([1, 64, 100]), "intermediate", 0) for number in range(8)]
    first, ops = set(rng.sample(range(8), 2)), []
    filled = set(first)
    for step in range(12):
        ops.append(
            (step, rng.sample(sorted(filled), rng.randrange(3)), writes := rng.sample(range(8), rng.randrange(3)))
        )
        filled.update(writes)
    return recording(storages, ops), first, set(rng.sample(sorted(filled), 2)), set(rng.sample(range(12), 2))


def execute(ops, first, results, effects, cells):
    """Each op writes a value that depends on all that it reads. `cells` gives the places of a storage's bytes."""
    memory, seen = {cell: number for number in first for cell in cells(number)}, []
    for op in ops:
        value = hash((op.step, *(memory[cell] for number in op.reads for cell in cells(number))))
        memory |= {cell: value for number in op.writes for cell in cells(number)}
        seen += [value] * (op.step in effects)
    return seen, {number: [memory[cell] for cell in cells(number)] for number in results}


def test_the_needed_ops_in_one_arena_compute_what_all_ops_do_in_storages_of_their_own():
    dropped = saved = 0
    for seed in range(300):
        program, first, results, effects = random_program(random.Random(seed))
        nbytes = {storage.id: storage.nbytes for storage in program.storages}
        ops = dataflow.needed_ops(program, program.ops, effects, results)
        lives = dataflow.live_ranges(program, ops, first, results)
        offsets, total = assign_offsets([*lives.values()], 1)
        packed = {number: range(start, start + nbytes[number]) for number, start in zip(lives, offsets, strict=True)}
        own = {number: [(number, at) for at in range(size)] for number, size in nbytes.items()}
        assert execute(ops, first, results, effects, packed.get) == execute(
            program.ops, first, results, effects, own.get
        )
        dropped += len(program.ops) - len(ops)
        saved += sum(map(len, packed.values())) - total
    assert dropped > 300 < saved


def test_a_storage_gets_room_for_its_widest_view_though_it_has_shrunk_since():
    program = recording([Storage(1, "cpu", 0, 0, "external", 0)], [(1, [], [1])])
    program.views[0] = View(1, 1, "float32", 4, (2, 3), (10, 1), offset=5)
    assert dataflow.live_ranges(program, program.ops, set(), set()) == {1: Lifetime(1, 2, 72)}


@pytest.mark.parametrize("seed", range(3))
def test_ranges_overlap_where_their_bytes_do(seed):
    rng, verdicts = random.Random(seed), set()

    def some(count):
        return [(start := rng.randrange(80), start + rng.randrange(1, 9)) for _ in range(count)]

    for _ in range(300):
        given, outside = some(rng.randrange(5)), some(rng.randrange(4))
        covered, edges = {byte for pair in outside for byte in range(*pair)}, ranges.union_edges(outside)
        assert {byte for pair in zip(edges[::2], edges[1::2], strict=True) for byte in range(*pair)} == covered
        inputs = [(set(range(*pair)), rng.random() < 0.5) for pair in given]
        clash = any(a & b and (x or y) for (a, x), (b, y) in itertools.combinations(inputs, 2))
        clash = clash or any(own & covered for own, _ in inputs)
        verdicts.add(clash)
        assert (
            ranges.apart([(len(own), is_written, edges) for own, is_written in inputs], *(s for s, _ in given)) != clash
        )
        groups = [
            {byte for pair in group for byte in range(*pair)} for group in ranges.chains(given, lambda pair: pair)
        ]
        assert sum(map(len, groups)) == len(set().union(*(own for own, _ in inputs)))
    assert verdicts == {False, True}
