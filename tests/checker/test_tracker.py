import contextlib
import gc
import sys
import threading
import tracemalloc
import types
import warnings
import weakref

import pytest
import torch

import graphtrack
from graphtrack.checker import tracker as tracker_module
from graphtrack.checker.storage_table import UNACCOUNTED
from graphtrack.compat import dispatcher

cuda = pytest.mark.cuda


def graphed(function, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = function()
    return graph, result


def rebound_graph():
    layer = types.SimpleNamespace(weight=torch.ones(4, device="cuda"))
    graph, y = graphed(lambda: layer.weight + 1)
    graph.replay()
    layer.old, layer.weight = layer.weight, torch.ones(4, device="cuda")
    return graph, y, layer


def process_state():
    classes = torch.cuda.CUDAGraph, torch.UntypedStorage, threading.Thread
    return [dict(vars(each)) for each in classes], dispatcher.modes(), list(sys.meta_path), gc.isenabled()


def test_a_bad_policy_and_a_second_entry_are_refused():
    with pytest.raises(graphtrack.GraphtrackError, match=r"`on_hazard` must be .* not 'ignore'"):
        graphtrack.track("ignore")
    with graphtrack.track() as tracker, pytest.raises(graphtrack.GraphtrackError, match="running already"):
        tracker.__enter__()


def test_trackers_leave_nothing_behind_in_whatever_order_they_end():
    before = process_state()
    first, second = graphtrack.track().__enter__(), graphtrack.track().__enter__()
    first.__exit__()
    assert process_state() != before
    second.__exit__()
    assert process_state() == before


def test_a_program_computes_the_same_under_a_tracker(device):
    def program():
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device)
        x = torch.randn(2, 3, 8, device=device)
        layer(x).sum().backward()
        with torch.inference_mode():
            return layer(x), [parameter.grad for parameter in layer.parameters()]

    expected = program()
    with graphtrack.track():
        torch.testing.assert_close(program(), expected, rtol=0, atol=0)


@cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("failure", ["in the body", "at the start", "never ended"])
def test_a_failed_capture_leaves_nothing_behind(failure):
    x, graph, stream = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    before, deleted = process_state(), []
    with torch.cuda.stream(stream):
        with pytest.raises((ZeroDivisionError, RuntimeError)), graphtrack.track():
            if failure == "in the body":
                with torch.cuda.graph(graph):
                    x.add_(1 / 0)
            graph.capture_begin(capture_error_mode="global" if failure == "never ended" else "no such mode")
            x.add_(1 / 0)
        after = process_state()
        if failure == "never ended":
            graph.capture_end()
    graphtrack.from_blob(bytearray(4), (1,), dtype=torch.float32, deleter=deleted.append)
    assert after == before
    assert len(deleted) == 1


@cuda
def test_deleters_wait_for_the_end_of_a_tracked_capture_on_any_thread():
    x, deleted = torch.ones(4, device="cuda"), []
    blobs = [graphtrack.from_blob(bytearray(4), (1,), dtype=torch.float32, deleter=deleted.append)]
    with graphtrack.track():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.add_(1)
            thread = threading.Thread(target=blobs.clear)
            thread.start()
            thread.join()
            assert not deleted
        assert len(deleted) == 1


@cuda
def test_a_hazard_is_raised_at_each_replay_and_stops_it():
    with graphtrack.track() as tracker:
        graph, y, _layer = rebound_graph()
        y.zero_()
        for _ in range(2):
            with pytest.raises(graphtrack.HazardError):
                graph.replay()
    assert not y.any()
    assert len(tracker.hazards) == 1


@cuda
def test_a_hazard_warns_once_at_the_users_line_and_the_replay_goes_on():
    with pytest.warns(graphtrack.GraphtrackWarning, match="rebound") as caught, graphtrack.track("warn"):
        graph, y, _layer = rebound_graph()
        y.zero_()
        for _ in range(3):
            graph.replay()
    assert [warning.filename for warning in caught if "rebound" in str(warning.message)] == [__file__]
    assert y.all()


@cuda
def test_nested_trackers_all_record_and_the_innermost_decides():
    with graphtrack.track() as outer:
        graph, _, _layer = rebound_graph()
        with graphtrack.track("record") as inner:
            graph.replay()
        assert (len(inner.own_hazards), len(outer.hazards), len(outer.own_hazards)) == (1, 1, 0)
        assert inner.liveness().hazards[0].capture == outer.liveness().recording.captures[0].id
        with pytest.raises(graphtrack.HazardError):
            graph.replay()
    graph.replay()


@cuda
def test_a_graph_from_before_the_tracker_is_said_to_be_unchecked():
    graph, _, _layer = rebound_graph()
    with graphtrack.track(), pytest.warns(graphtrack.GraphtrackWarning, match="before tracking began"):
        graph.replay()


@cuda
def test_tracking_prolongs_no_lifetime():
    class Owner:
        pass

    with graphtrack.track("record") as tracker:
        owner, plain, local = Owner(), {"w": [torch.ones(4, device="cuda")]}, torch.ones(4, device="cuda")
        owner.w = torch.ones(4, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = owner.w + plain["w"][0] + local
        graph.replay()
        assert len(tracker.liveness().recording.holders) == 4
        torch.utils.swap_tensors(owner.w, local)
        graph.replay()
        assert tracker.hazards
        watched = [weakref.ref(t.untyped_storage()) for t in (owner.w, plain["w"][0], local, y)] + [weakref.ref(graph)]
        gc.disable()
        try:
            del owner, plain, local, y, graph
            assert [reference() for reference in watched] == [None] * 5
        finally:
            gc.enable()


@cuda
def test_the_dump_has_the_graph_its_pool_and_the_hazard(tmp_path):
    with graphtrack.track("record") as tracker:
        graph, y, layer = rebound_graph()
        graph.replay()
    tracker.liveness().save(tmp_path / "run.json")
    liveness = graphtrack.load(tmp_path / "run.json")
    (capture,), (hazard,), (pool,) = liveness.recording.captures, liveness.hazards, liveness.recording.pools
    # Not `memory_snapshot(pool)`: it drops a reference to the pool's id, which corrupts the heap from pool 257 on.
    reserved = sum(s["total_size"] for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == graph.pool())
    assert (capture.replays, capture.pool, hazard.capture) == (2, pool.id, capture.id)
    assert sum(segment.nbytes for segment in pool.segments) == reserved == tracker.peak_pool_nbytes
    assert liveness.storage(hazard.storage).address == layer.old.data_ptr()
    assert "layer.old" in str(liveness.why_alive(hazard.storage)[0])
    assert [storage.address for storage in liveness.storages if storage.pool == pool.id] == [y.data_ptr()]


@cuda
def test_a_live_block_that_no_op_accounts_for_is_shown_for_as_long_as_it_lives():
    x = torch.ones(4, device="cuda")
    with graphtrack.track() as tracker:
        _graph, (_y, address) = graphed(lambda: (x + 1, torch.cuda.caching_allocator_alloc(3000)))

        def unaccounted():
            return [(s.address, s.nbytes) for s in tracker.liveness().storages if s.owner == UNACCOUNTED]

        assert unaccounted() == [(address, 3000)]
        torch.cuda.caching_allocator_delete(address)
        assert unaccounted() == []


@cuda
def test_memory_for_tracking_does_not_grow_with_replays():
    x = torch.ones(512, device="cuda")
    with graphtrack.track("record") as tracker:
        first, hidden = graphed(lambda: x + 1)
        second, _ = graphed(lambda: hidden * 2, pool=first.pool())
        broken, _, _layer = rebound_graph()

        def serve(steps):
            for step in range(steps):
                first.replay()
                hidden[step % 100 :].zero_()
                second.replay()
                broken.replay()
            gc.collect()
            traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/graphtrack/*")])
            return sum(statistic.size for statistic in traces.statistics("filename"))

        tracemalloc.start()
        try:
            early, late = serve(100), serve(600)
        finally:
            tracemalloc.stop()
    # Keeping as much as one pointer pair for each call would pass this. The write history swings by less.
    assert late - early < 600 * 4 * 16
    assert len(tracker.hazards) == 1


@cuda
def test_only_the_latest_of_the_dead_graphs_are_remembered(monkeypatch):
    monkeypatch.setattr(tracker_module, "_MOST_DEAD_GRAPHS", 3)
    x = torch.ones(4, device="cuda")
    with graphtrack.track() as tracker:
        _kept = graphed(lambda: x + 1)
        for _ in range(8):
            graphed(lambda: x + 1)
        gc.collect()
        names = [capture.name for capture in tracker.liveness().recording.captures]
    assert names == ["_kept[0](float32[4])", "graph 7", "graph 8", "graph 9"]


@cuda
def test_a_capture_may_start_inside_one_of_the_programs_modes_and_end_outside_it():
    from torch.utils.flop_counter import FlopCounterMode

    state, graph = types.SimpleNamespace(w=torch.ones(4, 4, device="cuda")), torch.cuda.CUDAGraph()
    state.w @ state.w
    with graphtrack.track(), torch.cuda.stream(torch.cuda.Stream()), contextlib.ExitStack() as stack:
        counter = stack.enter_context(FlopCounterMode(display=False))
        graph.capture_begin()
        state.w @ state.w
        stack.close()
        graph.capture_end()
        del state.w
        with pytest.raises(graphtrack.HazardError, match=r"state\.w"):
            graph.replay()
    assert counter.get_total_flops() == 2 * 4**3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_on_another_device_is_not_captured():
    here, there = torch.ones(4, device="cuda:0"), torch.ones(4, device="cuda:1")
    with graphtrack.track(), pytest.raises(graphtrack.HazardError, match=r"not_captured.*`there`"):
        graphed(lambda: (here + 1, there.add_(1)), capture_error_mode="relaxed")


@cuda
def test_other_threads_go_on_while_a_warning_is_shown():
    finished = []

    def show(*_):
        thread = threading.Thread(target=lambda: finished.append(y + 1))
        thread.start()
        thread.join(timeout=5)
        finished.append("shown")

    with graphtrack.track("warn"):
        graph, y, _layer = rebound_graph()
        with warnings.catch_warnings(action="always"):
            warnings.showwarning = show
            graph.replay()
    assert [type(each) for each in finished] == [torch.Tensor, str]


@cuda
def test_work_outside_a_capture_is_one_hazard_whether_it_shows_before_the_op_or_after():
    x, out, side = torch.ones(4, device="cuda"), torch.empty(0, device="cuda"), torch.cuda.Stream()

    def step():
        with torch.cuda.stream(side):
            x.neg()
            torch.ones(4, out=out)
        return x + 1

    with graphtrack.track("record") as tracker:
        graphed(step, capture_error_mode="relaxed")
    assert [hazard.kind for hazard in tracker.hazards] == ["not_captured"] * 2
