"""Each export, read back by the program that it is for, or held to that program's rules."""

import io
import json
import pickle
import pickletools
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import networkx as nx
import pytest
from torch.cuda import _memory_viz

from graphtrack.report.memory_viz import to_snapshot
from graphtrack.report.nodes import to_dot, to_graphml
from graphtrack.report.perfetto import to_perfetto

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def draw(run):
    done = subprocess.run(["dot", "-Tsvg"], input=to_dot(run), capture_output=True, check=True)
    assert done.stderr == b""
    return ElementTree.fromstring(done.stdout)


@needs_graphviz
def test_graphviz_draws_every_node_and_edge(run):
    drawing = draw(run)
    drawn = Counter(group.get("class") for group in drawing.iterfind(".//{*}g"))
    assert (drawn["node"], drawn["edge"]) == (len(run.graph), run.graph.number_of_edges())
    assert {"model.tail", "float32[0, 4096]", "64.0 MiB, intermediate"} <= set(drawing.itertext())


@needs_graphviz
def test_graphviz_shows_markup_as_text_and_takes_a_very_long_name(marked_up, markup):
    marked_up.recording.ops[0].name = "x" * 100_000
    assert markup[1] + "model.tail" in draw(marked_up).itertext()


def test_networkx_reads_the_graphml_back_as_the_same_graph(run, random_runs):
    for each in run, *random_runs[:10]:
        read = nx.read_graphml(io.BytesIO(to_graphml(each)), force_multigraph=True)
        assert dict(read.nodes(data="kind")) == dict(each.graph.nodes(data="kind"))
        assert sorted(read.edges(data="relation")) == sorted(each.graph.edges(keys=True))
        assert len({key for *_, key in read.edges(keys=True)}) == read.number_of_edges()
        assert [read.nodes[f"storage:{s.id}"]["address"] for s in each.storages] == [s.address for s in each.storages]


def test_graphml_keeps_markup_as_text(marked_up, markup):
    assert nx.read_graphml(io.BytesIO(to_graphml(marked_up))).nodes["holder:0"]["path"] == markup[1] + "model.tail"


def test_an_export_can_be_narrowed_to_one_storage(cli):
    assert cli("export", "graphml", "run.json", "--storage", "model.tail").exit_code == 0
    nodes = set(nx.read_graphml("run.graphml"))
    assert {node for node in nodes if node.startswith(("storage", "op"))} == {"storage:3", "op:102", "op:105", "op:110"}


def test_the_trace_pairs_each_lifetime_nests_its_slices_and_counts_up_to_the_peak(run, random_runs):
    for each in run, *random_runs:
        events = json.loads(to_perfetto(each))["traceEvents"]
        begins, ends = ({e["id"]: e["ts"] for e in events if e["ph"] == phase} for phase in "be")
        assert begins.keys() == ends.keys() == {str(storage.id) for storage in each.storages}
        ops = [event for event in events if event["ph"] == "X"]
        assert [(op["ts"], op["dur"]) for op in ops] == [
            (1000 * n, 1000) for n in range(1, len(each.recording.ops) + 1)
        ]
        for storage in each.storages:
            during = [op["args"]["step"] for op in ops if begins[str(storage.id)] <= op["ts"] < ends[str(storage.id)]]
            died = 10**9 if storage.died is None else storage.died
            assert during == [op.step for op in each.recording.ops if storage.born <= op.step < died]
        for process in (event for event in events if event["name"] == "process_name" and event["pid"] > 1):
            counts = [e["args"]["bytes"] for e in events if e["ph"] == "C" and e["pid"] == process["pid"]]
            assert max(counts, default=0) == each.peak(process["args"]["name"]).nbytes


def test_torch_reads_the_snapshot(run):
    snapshot = pickle.loads(to_snapshot(run))
    assert "total_allocated: 92.0MiB" in _memory_viz.segsum(snapshot)
    trace = _memory_viz.trace(snapshot)
    assert ("Device 1" in trace, trace.count("free completed"), "MEM[" in trace) == (True, 2, False)
    assert "model.py:41:forward 67108864" in _memory_viz.memory(snapshot, format_flamegraph=str)


def test_the_snapshot_keeps_the_web_viewers_rules(random_runs):
    for each in random_runs:
        data = to_snapshot(each)
        assert not {"GLOBAL", "STACK_GLOBAL", "REDUCE"} & {code.name for code, _, _ in pickletools.genops(data)}
        snapshot = pickle.loads(data)
        for device, trace in enumerate(snapshot["device_traces"]):
            segments = [segment for segment in snapshot["segments"] if segment["device"] == device]
            reserved = [byte for s in segments for byte in range(s["address"], s["address"] + s["total_size"])]
            blocks = [
                (range(b["address"], b["address"] + b["size"]), b["state"]) for s in segments for b in s["blocks"]
            ]
            assert [byte for span, _ in blocks for byte in span] == reserved == sorted(set(reserved))
            taken = set()
            for entry in trace:
                span = set(range(entry["addr"], entry["addr"] + entry["size"]))
                if entry["action"] == "alloc":
                    assert span <= set(reserved) - taken
                    taken |= span
                elif entry["action"] == "free_completed":
                    assert span <= taken
                    taken -= span
            assert taken == {byte for span, state in blocks if state == "active_allocated" for byte in span}
