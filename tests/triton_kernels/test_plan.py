"""A plan's dealings with the driver: launches, streams, threads, captures and failures."""

import os
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch

from graphtrack import GraphtrackWarning
from graphtrack.memory import copies
from graphtrack.triton_kernels import Copy, CopyPlan, driver, loading

pytestmark = pytest.mark.cuda
counted = pytest.mark.skipif("cudasim" not in sys.modules, reason="needs a device that counts its calls")

CUDA = torch.device("cuda", 0)
ROW = Copy((8,), 4, (1,), (1,))


def rows(count, device=CUDA):
    """Zeroed targets, sources, and their addresses in the order of a launch."""
    targets, sources = torch.zeros(count, 8, device=device), torch.rand(count, 8).to(device) + 1
    return targets, sources, [row.data_ptr() for pair in zip(targets, sources, strict=True) for row in pair]


@counted
@pytest.mark.parametrize(
    ("count", "calls"), [(0, {}), (1, {"copies": 1}), (2, {"kernels": 1}), (64, {"kernels": 1}), (65, {"kernels": 2})]
)
def test_a_launch_is_one_device_call_for_64_copies(count, calls):
    counters, (_, _, addresses) = sys.modules["cudasim"].counters, rows(count)
    launch = CopyPlan([Copy((0,), 4, (1,), (1,)), *[ROW] * count], CUDA).launch
    before = counters()
    launch(0, 0, 0, 0, *addresses)
    assert {name: total - before[name] for name, total in counters().items() if total != before[name]} == calls


def test_new_addresses_layouts_and_counts_compile_nothing():
    CopyPlan([ROW] * 2, CUDA)
    compiled = loading._compiled.cache_info().misses
    memory = torch.arange(256, dtype=torch.uint8).to(CUDA)
    for count in (2, 3, 16):
        launch, target = CopyPlan([Copy((count,), 1, (1,), (2,))] * count, CUDA).launch, torch.zeros_like(memory)
        for shift in (0, 1, 4):
            starts = range(0, count * count, count)
            launch(0, 0, *(at for start in starts for at in (target.data_ptr() + start, memory.data_ptr() + shift)))
            assert target[:count].tolist() == list(range(shift, shift + 2 * count, 2))
    assert loading._compiled.cache_info().misses == compiled


def test_threads_that_share_a_plan_do_not_mix_their_addresses():
    launch, work = CopyPlan([ROW] * 2, CUDA).launch, [[rows(2) for _ in range(10)] for _ in range(4)]
    torch.cuda.synchronize()
    # The launch is each thread's first CUDA call, so it starts with no context.
    threads = [threading.Thread(target=lambda own=own: [launch(0, 0, *at) for _, _, at in own]) for own in work]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(targets, sources) for own in work for targets, sources, _ in own)


@pytest.mark.parametrize(("count", "call"), [(1, "cuMemcpyAsync"), (2, "cuLaunchKernelEx")])
def test_a_refused_launch_is_tried_in_the_devices_context_and_then_raises(monkeypatch, count, call):
    real, statuses = getattr(driver.library(), call), []
    monkeypatch.setattr(driver.library(), call, lambda *arguments: statuses.pop() if statuses else real(*arguments))
    launch, (targets, sources, addresses) = CopyPlan([ROW] * count, CUDA).launch, rows(count)
    statuses += [201]  # CUDA_ERROR_INVALID_CONTEXT
    launch(0, 0, *addresses)
    assert torch.equal(targets, sources)
    statuses += [1, 1]
    with pytest.raises(RuntimeError, match="CUDA error 1 while launching a copy"):
        launch(0, 0, *addresses)


@pytest.mark.parametrize("count", [1, 2])
def test_with_another_device_current_a_launch_switches_context_and_back(monkeypatch, count):
    (targets, sources, addresses), current, switches = rows(count), [0], []
    real = driver.library().cuCtxSetCurrent
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch.cuda, "current_device", lambda: current[0])
        launch = CopyPlan([ROW] * count, CUDA).launch
    monkeypatch.setattr(driver.library(), "cuCtxSetCurrent", lambda to: switches.append(to.value) or real(to))
    launch(0, 0, *addresses)
    assert (switches, torch.equal(targets, sources)) == ([], True)
    targets.zero_()
    current[0] = 1
    launch(0, 0, *addresses)
    assert (switches[0], len(switches), torch.equal(targets, sources)) == (driver.primary_context(0), 2, True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
@pytest.mark.parametrize("count", [1, 2])
def test_a_plan_on_the_second_gpu_waits_for_that_gpus_stream(count):
    second = torch.device("cuda", 1)
    launch, (targets, sources, addresses) = CopyPlan([ROW] * count, second).launch, rows(count, second)
    with torch.cuda.device(second):
        torch.cuda._sleep(100_000_000)
        sources.fill_(7)
    launch(0, 0, *addresses)
    assert (torch.cuda.current_device(), targets.unique().tolist()) == (0, [7])


@pytest.mark.parametrize("count", [1, 2])
def test_a_plan_made_during_a_capture_is_recorded_and_takes_nothing_from_the_pool(count):
    (targets, sources, addresses), graph = rows(count), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch = CopyPlan([ROW] * count, CUDA).launch
        launch(torch.cuda.current_stream().cuda_stream, 0, *addresses)
    assert not targets.any()
    graph.replay()
    assert torch.equal(targets, sources)
    pool = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == graph.pool()]
    assert sum(segment["allocated_size"] for segment in pool) == 0


def test_a_dropped_plan_gives_its_table_back_behind_each_stream_that_it_ran_on(monkeypatch):
    (targets, sources, addresses), side, recorded = rows(2), torch.cuda.Stream(), []
    real = torch.Tensor.record_stream
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda table, on: recorded.append(on.cuda_stream) or real(table, on)
    )
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    launch = CopyPlan([ROW] * 2, CUDA).launch
    alive = weakref.ref(launch)
    assert torch.cuda.memory_allocated() > before
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
    launch(side.cuda_stream, 0, *addresses)
    del launch
    assert (alive(), recorded, torch.cuda.memory_allocated()) == (None, [side.cuda_stream], before)
    # On a GPU the launch has not run yet, and this table would take its place.
    CopyPlan([Copy((1,), 1, (1,), (1,))] * 2, CUDA)
    torch.cuda.synchronize()
    assert torch.equal(targets, sources)


def test_without_triton_copies_are_right_and_it_is_said_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "graphtrack.triton_kernels.kernel", None)
    monkeypatch.setattr(loading, "_compiled", loading._compiled.__wrapped__)
    monkeypatch.setattr("graphtrack.triton_kernels.copy_plan.loaded_kernel", loading.loaded_kernel.__wrapped__)
    monkeypatch.setattr(copies, "_reported", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        copies.copier([ROW], CUDA)
        assert caught == []
        for count in (2, 40):
            (targets, sources, addresses), side = rows(count), torch.cuda.Stream()
            torch.cuda.synchronize()
            copies.copier([ROW] * count, CUDA)(side.cuda_stream, 0, *addresses)
            side.synchronize()
            assert torch.equal(targets, sources)
    assert [warning.category for warning in caught] == [GraphtrackWarning]
    assert "ModuleNotFoundError" in str(caught[0].message)


def test_the_kernel_runs_with_no_c_compiler_and_a_device_fault_does_not_abort_the_exit(tmp_path):
    program = """
import torch, warnings
from graphtrack import GraphtrackWarning
from graphtrack.memory.copies import copier
from graphtrack.triton_kernels import Copy
warnings.simplefilter("error", GraphtrackWarning)
target, source = torch.zeros(2, device="cuda"), torch.arange(4.0, device="cuda")
launch = copier([Copy((2,), 4, (1,), (2,))], target.device)
launch(0, 0, target.data_ptr(), source.data_ptr())
print(target.tolist())
try:
    launch(0, 0, 16, 16)
    torch.cuda.synchronize()
except RuntimeError:
    del launch
    print("fault")
"""
    environment = os.environ | {"PATH": "", "CC": str(tmp_path / "missing"), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[0.0, 2.0]\nfault\n"), done.stderr
