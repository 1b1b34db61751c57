import random
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

import graphtrack
from graphtrack import from_blob
from graphtrack.memory import deferred


class Owner:
    pass


@pytest.fixture
def blob(device):
    """Makes blobs of eight ones."""
    memory = torch.ones(8, device=device)
    return lambda sizes=(8,), **options: from_blob(
        memory.data_ptr(), sizes, dtype=torch.float32, device=device, **options
    )


def saved_for_backward(tensor):
    return (torch.ones((), dtype=tensor.dtype, device=tensor.device, requires_grad=True) * tensor).sum().grad_fn


def test_random_views_and_drops_end_in_exactly_one_call_after_the_last(blob):
    views = [
        lambda tensor: tensor[1:],
        lambda tensor: tensor[:0],
        lambda tensor: tensor[::2],
        lambda tensor: tensor.detach(),
        lambda tensor: tensor.data,
        lambda tensor: tensor.unsqueeze(1).expand(-1, 3),
        lambda tensor: tensor.new_empty(0).set_(tensor.untyped_storage()),
        lambda tensor: torch.from_dlpack(tensor),
    ]
    ends = [torch.Tensor.untyped_storage, saved_for_backward]
    for seed in range(200):
        rng, calls = random.Random(seed), []
        held = [blob(deleter=calls.append)]
        for step in range(10_000):
            assert calls == [], seed
            at = rng.randrange(len(held))
            if step < 20 and rng.random() < 0.7 and isinstance(held[at], torch.Tensor) and held[at].dim() == 1:
                held.append(rng.choice(views + ends)(held[at]))
            else:
                del held[at]
            if not held:
                break
        assert len(calls) == 1, seed


def test_the_deleter_gets_the_context_only_if_there_is_one(blob):
    calls = []
    address = blob(deleter=lambda *arguments: calls.append(arguments)).data_ptr()
    blob(deleter=lambda *arguments: calls.append(arguments), context=0)
    blob(deleter=lambda data, context: calls.append((data, context)))
    assert calls == [(address,), (address, 0), (address, None)]


def test_the_deleter_waits_for_the_backward(blob, device):
    calls, weight = [], torch.ones(8, device=device, requires_grad=True)
    loss = (weight * blob(deleter=calls.append)).sum()
    assert calls == []
    loss.backward()
    assert len(calls) == 1


def test_the_deleter_runs_on_the_thread_that_drops_the_last_view(blob):
    threads = []
    held = [blob(deleter=lambda data: threads.append(threading.current_thread()))]
    worker = threading.Thread(target=held.clear)
    worker.start()
    worker.join()
    assert threads == [worker]


def test_the_deleter_runs_while_an_exception_unwinds(blob):
    calls = []
    with pytest.raises(ZeroDivisionError):
        print(blob(deleter=calls.append), 1 / 0)
    assert len(calls) == 1


def test_the_deleter_of_an_empty_blob_runs(blob):
    calls = []
    empty = blob((0, 3), deleter=calls.append)
    assert calls == []
    del empty
    assert len(calls) == 1


def test_the_owner_lives_until_after_the_deleter(blob):
    owner, seen = Owner(), []
    alive = weakref.ref(owner)
    view = blob(owner=owner, deleter=lambda data: seen.append(alive() is not None))[:0]
    del owner
    assert alive() is not None
    del view
    assert (seen, alive()) == ([True], None)


def test_a_long_chain_of_owners_unwinds(blob, unraisable):
    calls, head = [], None
    for _ in range(3000):
        head = blob(owner=head, deleter=calls.append)
    del head
    assert (len(calls), unraisable) == (3000, [])


def test_a_deleter_that_raises_is_reported_and_stops_no_other(blob, unraisable):
    calls, owner = [], Owner()
    alive = weakref.ref(owner)
    deferred.begin_capture()
    blob(deleter=lambda data: 1 / 0, owner=owner)
    blob(deleter=calls.append)
    del owner
    deferred.end_capture()
    blob(deleter=lambda data: [][0])
    assert [type(error) for error in unraisable] == [ZeroDivisionError, IndexError]
    assert (len(calls), alive()) == (1, None)


def test_deleters_and_owners_wait_for_the_outermost_capture_on_any_thread(blob):
    calls, owner = [], Owner()
    alive, held = weakref.ref(owner), [blob(deleter=calls.append, owner=owner)]
    del owner
    deferred.begin_capture()
    deferred.begin_capture()
    worker = threading.Thread(target=held.clear)
    worker.start()
    worker.join()
    deferred.end_capture()
    during = (len(calls), alive() is not None)
    deferred.end_capture()
    assert (during, len(calls), alive()) == ((0, True), 1, None)


def test_a_capture_does_not_begin_while_a_deleter_is_running():
    started, events = threading.Event(), []

    def slow():
        started.set()
        time.sleep(0.05)
        events.append("freed")

    worker = threading.Thread(target=deferred.when_safe, args=(slow,))
    worker.start()
    started.wait()
    deferred.begin_capture()
    events.append("capturing")
    deferred.end_capture()
    worker.join()
    assert events == ["freed", "capturing"]


def test_threads_that_drop_blobs_around_captures_lose_none_and_free_none_inside():
    calls, capturing = [], threading.Event()

    def churn():
        for _ in range(500):
            from_blob(bytearray(4), (1,), dtype=torch.int32, deleter=lambda data: calls.append(capturing.is_set()))

    workers = [threading.Thread(target=churn) for _ in range(4)]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers):
        deferred.begin_capture()
        capturing.set()
        time.sleep(0.001)
        capturing.clear()
        deferred.end_capture()
        time.sleep(0.001)
    assert calls == [False] * 2000


def test_exit_with_live_blobs_is_clean_and_frees_nothing_under_an_exit_handler(device):
    program = f"""
import atexit
atexit.register(lambda: print(blob.tolist()))
import torch, graphtrack
from graphtrack.memory import deferred
memory = torch.ones(4, device="{device}")
blob = graphtrack.from_blob(memory, (4,), dtype=torch.float32, deleter=print)
pointer = graphtrack.DataPtr(memory.data_ptr(), 16, "{device}", deleter=print)
owned = graphtrack.empty_strided((2, 4), (4, 1), dtype=torch.float32, device="{device}")
graphtrack.copy_many(list(owned), [blob, blob])
deferred.begin_capture()
graphtrack.from_blob(memory, (4,), dtype=torch.float32, deleter=print)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[1.0, 1.0, 1.0, 1.0]\n", "")


@pytest.fixture
def cuda_blob():
    """Makes blobs straight from the driver, and notes what each `cuMemFree` returned."""
    cuda = pytest.importorskip("cuda.bindings.driver")
    torch.zeros(1, device="cuda")

    def make():
        status, address = cuda.cuMemAlloc(4096)
        assert not status
        return from_blob(
            address,
            (1024,),
            dtype=torch.float32,
            device="cuda",
            deleter=lambda at: make.frees.extend(cuda.cuMemFree(at)),
        )

    make.frees = []
    return make


@pytest.mark.cuda
def test_a_blob_dropped_in_an_untracked_capture_does_not_break_it(cuda_blob):
    held, total, graph = [cuda_blob()], torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        held.clear()
        total += 1
        assert cuda_blob.frees == []
    if not hasattr(torch.cuda.graphs, "register_graph_capture_end_hook"):
        graphtrack.empty_strided((1,), (1,), dtype=torch.uint8)
    graph.replay()
    assert (cuda_blob.frees, total.item()) == ([0], 1)


@pytest.mark.cuda
@pytest.mark.parametrize("last_stream", ["another", "the capturing one"])
def test_what_dies_on_another_thread_does_not_break_a_capture_in_global_mode(cuda_blob, unraisable, last_stream):
    total, graph, stream = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    held = [graphtrack.capture(lambda x: x.expand(1 << 20).sin().sum()), cuda_blob()]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.current_stream() if last_stream == "another" else stream):
        held[0](total), held[0](total)
    with torch.cuda.graph(graph, stream=stream):
        worker = threading.Thread(target=held.clear)
        worker.start()
        worker.join()
        total += 1
    deferred.flush()
    graph.replay()
    assert (cuda_blob.frees, total.item(), unraisable) == ([0], 1, [])


@pytest.mark.cuda
def test_ten_thousand_driver_blobs_leave_device_memory_where_it_began(cuda_blob):
    total = torch.zeros(1, device="cuda")

    def round_of(count):
        held, graph = [cuda_blob()[:0] for _ in range(count)], torch.cuda.CUDAGraph()
        del held[::2]
        with graphtrack.track(), torch.cuda.graph(graph):
            before = len(cuda_blob.frees)
            del held[::2]
            total.add_(1)
            assert len(cuda_blob.frees) == before
        graph.replay()

    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()  # the device's free memory would count other processes

    round_of(0)
    began = reserved()
    for _ in range(10):
        round_of(1000)
    assert (cuda_blob.frees, total.item(), reserved()) == ([0] * 10_000, 11, began)


@pytest.mark.cuda
def test_a_blob_whose_deleter_ran_is_freed_to_the_tracker(cuda_blob):
    held, graph = [cuda_blob().fill_(2)], torch.cuda.CUDAGraph()
    with graphtrack.track():
        with torch.cuda.graph(graph):
            doubled = held[0] * 2
        held[0] = held[0][:0]
        graph.replay()
        assert doubled[0] == 4
        held.clear()
        with pytest.raises(graphtrack.HazardError) as caught:
            graph.replay()
    assert (caught.value.kind, cuda_blob.frees) == ("freed", [0])


def test_a_captured_blob_whose_deleter_ran_causes_a_new_capture(device):
    def make(value):
        memory = torch.full((4,), value, device=device)
        return from_blob(memory.data_ptr(), (4,), dtype=torch.float32, device=device, deleter=spoil, context=memory)

    def spoil(data, memory):
        spoiled.append(memory.fill_(torch.nan))

    spoiled, weights, x = [], {}, torch.arange(4.0, device=device)
    step = graphtrack.capture(lambda x: x * weights["scale"])
    for captures, value in enumerate([2.0, 3.0], start=1):
        weights["scale"] = make(value)
        for _ in range(4):
            assert torch.equal(step(x), x * value)
        assert (step.stats.captures, len(spoiled)) == (captures, captures - 1)
