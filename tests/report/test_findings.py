"""What the commands say of a hand-written runner: its names, its slices and its pools."""

import json
import re
from pathlib import Path

import pytest

import graphtrack
from graphtrack.liveness import Liveness
from graphtrack.liveness.records import Capture, Hazard, Holder, Op, Pool, Recording, Segment, Storage, View
from graphtrack.liveness.waste import pool_waste
from graphtrack.report.shapes import describe_shapes

MIB = 2**20
STALE = Hazard("stale", "`decode` has baked in `settings.scale`, which was 1.0 and is 2.0.\nCapture again.", None, 2)


def as_json(cli, *arguments):
    return json.loads(cli(*arguments, "--json").stdout)


@pytest.fixture
def served(cli, runner_runs):
    for name, run in runner_runs.items():
        run.save(f"{name}.json")
    return cli


def test_a_graph_has_the_hazards_name_for_it_in_every_command(served):
    name = re.match("`(.*?)`", graphtrack.load("shared.json").hazards[0].message)[1]
    assert name == "runner.graphs[4]"
    for command in ["summary"], ["check"], ["diff", "separate.json"]:
        output = served(*command, "shared.json").stdout
        assert name in output
        assert not re.search(r"(graph|capture) \d", output)
    assert served("why", "shared.json", name).stdout.startswith(f"graph `{name}`: ")
    for kind in "dot", "graphml", "perfetto":
        served("export", kind, "shared.json", "-o", kind)
        assert set(re.findall(r"runner.graphs\[(\d)\]", Path(kind).read_text())) == set("1248")


def test_graphs_that_an_older_dump_gives_one_name_are_told_apart(cli, run):
    run.recording.captures.append(Capture(9, "decode", replays=77))
    run.save("run.json")
    assert re.search(r"decode #2 +0 +77", cli("summary", "run.json").stdout)
    assert [graph["capture"]["id"] for graph in as_json(cli, "why", "run.json", "decode #2")["graphs"]] == [9]


def test_a_plan_takes_a_graphs_name_or_its_number(run):
    assert run.plan("decode") == run.plan(2) != run.plan(1)
    with pytest.raises(graphtrack.GraphtrackError, match=r"no graph 'encode'; it has \['decode'\]"):
        run.plan("encode")


@pytest.mark.parametrize("dump", ["shared.json", "gone.json"])
def test_why_takes_each_name_and_line_that_a_hazard_printed(served, dump):
    (hazard,) = graphtrack.load(dump).hazards
    lines = re.findall(r"\S+\.py:\d+", hazard.message)
    assert len(lines) == 3
    for wanted in "runner.workspace", "`runner.workspace`", "self.workspace", *lines:
        assert hazard.storage in [story["storage"]["id"] for story in as_json(served, "why", dump, wanted)["storages"]]
    assert "whose memory has been freed" in served("why", dump, "runner.workspace").stdout


def test_why_finds_a_freed_tensor_in_an_older_dump_by_the_hazards_message(cli, run):
    run.hazards[0].message = "graph 1 would read `model.bias`, whose memory has been freed.\n  its other names: `b`"
    run.save("run.json")
    for wanted in "model.bias", "bias", "b":
        assert [story["storage"]["id"] for story in as_json(cli, "why", "run.json", wanted)["storages"]] == [5]


def test_why_takes_the_names_that_summary_prints_for_layers_and_for_a_warm_up(served):
    stories = as_json(served, "why", "shared.json", "runner.layers[*].weight")["storages"]
    assert sorted(story["names"][0] for story in stories) == ["runner.layers[0].weight", "runner.layers[1].weight"]
    assert "warm-up of decode" in served("summary", "run.json").stdout
    for wanted in "warm-up of decode", "warm-up of `decode`":
        assert [graph["capture"]["id"] for graph in as_json(served, "why", "run.json", wanted)["graphs"]] == [1]


def test_why_takes_a_split_function_to_mean_the_graphs_of_its_parts(cli):
    names = "step(x: int64[8])", "step, line 3(x: int64[8])", "step, lines 5-9", "step_twice(x: int64[8])"
    Liveness(Recording(captures=[Capture(key, name, warmup=not key) for key, name in enumerate(names)])).save("s.json")
    assert [graph["capture"]["id"] for graph in as_json(cli, "why", "s.json", "step")["graphs"]] == [1, 2]


def test_why_lists_what_a_graph_needs_and_leaves(served):
    (graph,) = as_json(served, "why", "shared.json", "runner.graphs[8]")["graphs"]
    assert [entry["name"] for entry in graph["leaves"]] == ["runner.outputs[8]"]
    assert {"runner.workspace", "runner.tokens", "runner.head.weight"} < {entry["name"] for entry in graph["needs"]}


def test_a_hazard_with_no_storage_is_shown_by_each_command(cli, run):
    run.hazards[:] = [STALE]
    run.save("run.json")
    for command in ["summary"], ["check"], ["why", "settings.scale"], ["why", "scale"], ["why", "decode"]:
        assert "(stale) `decode` has baked in" in cli(command[0], "run.json", *command[1:]).stdout
    for kind in "dot", "graphml", "perfetto", "snapshot":
        assert cli("export", kind, "run.json").exit_code == 0
    assert "has no storage to export" in cli("export", "dot", "run.json", "-f", "--storage", "scale").stderr


@pytest.mark.parametrize("dump", ["shared.json", "gone.json"])
def test_weights_go_by_their_names_even_once_the_model_is_gone(served, dump):
    shares = {share["name"]: share["nbytes"] for share in as_json(served, "summary", dump)["devices"][0]["at_peak"]}
    assert shares["runner.layers[*].weight"] == 2 * 64 * 64 * 4
    assert shares["runner.head.weight"] == 1024 * 64 * 4
    assert "runner.layers[*].weight" in served("summary", dump).stdout
    served("export", "dot", dump, "-o", "dot")
    assert "runner.layers[1].weight" in Path("dot").read_text()


@pytest.mark.parametrize("name", ["shared", "gone"])
def test_a_weight_that_ops_see_transposed_has_its_own_shape(runner_runs, name):
    recording = runner_runs[name].recording
    shapes = describe_shapes(recording)
    by_name = {storage.names[0]: shapes[storage.id] for storage in recording.storages if storage.names}
    assert by_name["runner.head.weight"] == "float32[1024, 64]"
    assert by_name["runner.workspace"] == "float32[64, 1024]"
    # Once it is gone, only slices of it are on record.
    assert by_name["runner.tokens"] == ("viewed as " if name == "gone" else "") + "float32[8, 16, 64]"


def test_diff_names_the_weight_that_grew(cli, run):
    run.storage(2).nbytes *= 2
    run.save("wider.json")
    assert "`model.weight`  model.py:41" in cli("diff", "run.json", "wider.json").stdout


def test_summary_flags_a_slice_that_holds_many_times_its_size_and_check_does_not_count_it(served):
    output = served("summary", "shared.json").stdout
    assert "only by `runner.outputs[8]`, a float32[8, 1024] view of 32.0 KiB: 16 times its size" in output
    assert "logits[:, -1]" in output
    assert as_json(served, "check", "shared.json")["dumps"][0]["pinned_nbytes"] == 0


@pytest.mark.parametrize(("elements", "pins", "slices"), [(600, 1, 0), (700, 0, 1), (2**14, 0, 1), (2**14 + 1, 0, 0)])
def test_a_slice_reaches_between_a_hundredth_and_a_quarter_of_its_storage(elements, pins, slices):
    storage, view = Storage(1, "cpu", 64, 2**16, "output", 0), View(1, 1, "uint8", 1, (elements,), (1,))
    run = Liveness(Recording([storage], [view], holders=[Holder("last", 1)]))
    assert (len(run.pins()), len(run.slices())) == (pins, slices)


def pooled(segments, *blocks):
    """A pool with these segments, and a storage for each (graph, address, size, birth, death). Sizes are in MiB."""
    run = Recording(pools=[Pool(1, "cuda:0", tuple(Segment(at * MIB, size * MIB) for at, size in segments))])
    run.captures = [Capture(key, f"graph {key}", pool=1) for key in sorted({block[0] for block in blocks})]
    for key, (graph, at, size, born, died) in enumerate(blocks):
        run.storages.append(Storage(key, "cuda:0", at * MIB, size * MIB, "intermediate", born, died, pool=1))
        run.views.append(View(key, key, "uint8", 1, (size * MIB,), (1,)))
        run.ops.append(Op(born, "aten.ones", writes=(key,), capture=graph))
    return Liveness(run)


@pytest.mark.parametrize(
    ("run", "cause", "size", "words"),
    [
        (pooled([(10, 20)], (1, 10, 3, 0, 1)), "rounding", 17, "whole segments (1 of 20.0 MiB)"),
        (pooled([(10, 12), (30, 14)], (1, 10, 12, 0, 1)), "unseen", 14, "other graphs"),
        (pooled([(2, 2), (10, 12)], (1, 2, 2, 0, 1), (1, 10, 12, 2, 3)), "small_blocks", 2, "up to 1 MiB"),
        (pooled([(10, 12), (30, 24)], (1, 10, 12, 0, 1), (2, 30, 24, 2, 3)), "capture_order", 12, "largest first"),
        (pooled([(10, 12), (30, 24)], (1, 10, 12, 0, 1), (1, 30, 24, 2, 3)), "gaps", 12, "too small"),
        (pooled([(2, 2)], (1, 2, 1, 0, 1), (1, 3, 1, 2, 3)), "gaps", 1, "too far apart"),
    ],
)
def test_summary_says_why_a_pool_reserves_more_than_it_needs(cli, run, cause, size, words):
    (waste,) = as_json(cli, "summary", "run.json")["pools"][0]["waste"]
    assert (waste["cause"], waste["nbytes"]) == (cause, size * MIB)
    assert re.search(rf"{size}.0 MiB .*{re.escape(words)}", cli("summary", "run.json").stdout)


def test_the_causes_add_up_to_all_that_a_real_pool_does_not_need(runner_runs):
    for run in runner_runs.values():
        causes = pool_waste(run.recording, run.pools())
        for use in run.pools():
            assert sum(waste.nbytes for waste in causes[use.pool.id]) == use.reserved_nbytes - use.needed_nbytes > 0


def test_diff_says_that_one_pool_became_four(served):
    output = served("diff", "shared.json", "separate.json").stdout
    assert "1 pool became 4" in output
    assert re.search(r"runner.graphs\[8\] .*shares a pool with 3 more .*shares no pool", output)
    assert "4 pools became 1" in served("diff", "separate.json", "shared.json").stdout
    assert "became" not in served("diff", "shared.json", "shared.json").stdout


@pytest.mark.parametrize("command", ["check", "summary"])
def test_a_run_with_no_graphs_is_pointed_out(cli, command):
    Liveness(Recording()).save("empty.json")
    Liveness(Recording(captures=[Capture(1, "step", warmup=True)])).save("warm.json")
    assert "no graphs, so nothing was checked" in cli(command, "empty.json").stdout
    assert "no graphs, only 1 warm-up" in cli(command, "warm.json").stdout
    assert "no graphs" not in cli(command, "run.json").stdout
