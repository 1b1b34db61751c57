"""Kernels, copies and memsets that get bare addresses, directly or through a table."""

import ctypes
import functools
import importlib.util
import os
import struct
import subprocess
import sys
import sysconfig
import types
import warnings
import weakref

import pytest
import torch
from torch.testing import assert_close

import graphtrack
from graphtrack.compat import graph_nodes

from .programs import N, full, graphed, hazard

pytestmark = pytest.mark.cuda

if torch.cuda.is_available():
    import triton
    import triton.language as tl
    from cuda.bindings import driver

    @triton.jit
    def as_floats(address):
        return address.to(tl.pointer_type(tl.float32))

    @triton.jit
    def gather(out, table, BLOCK: tl.constexpr):
        row, at = tl.program_id(0), tl.arange(0, BLOCK)
        tl.store(out + row * BLOCK + at, tl.load(as_floats(tl.load(table + row)) + at))

    @triton.jit
    def last_digit(out, numbers):
        tl.store(out, tl.load(numbers) % 10)


# target[i] = 2 * source[i]. It ignores `spare` and `options`.
PTX = b"""
.version 8.0
.target sm_80
.address_size 64
.visible .entry _Z5twicePfS_m7Options(
.param .u64 target, .param .u64 source, .param .u64 spare, .param .align 8 .b8 options[16])
{
.reg .b32 %r<2>;
.reg .f32 %f<3>;
.reg .b64 %rd<6>;
mov.u32 %r1, %tid.x;
mul.wide.u32 %rd1, %r1, 4;
ld.param.u64 %rd2, [source];
add.s64 %rd3, %rd2, %rd1;
ld.global.f32 %f1, [%rd3];
add.f32 %f2, %f1, %f1;
ld.param.u64 %rd4, [target];
add.s64 %rd5, %rd4, %rd1;
st.global.f32 [%rd5], %f2;
ret;
}
"""
DEVICE_TO_DEVICE, FROM_ANYWHERE = 3, 4
# `clone(tensor, stream)`. As with pybind11, Python sees neither the addresses nor the call of CUDA.
EXTENSION = r"""
#include <Python.h>
extern int cudaMemcpyAsync(void *, void *, size_t, int, size_t);
static void *address(PyObject *tensor) { return PyLong_AsVoidPtr(PyObject_CallMethod(tensor, "data_ptr", NULL)); }
static PyObject *clone_tensor(PyObject *module, PyObject *arguments) {
  PyObject *source = PyTuple_GetItem(arguments, 0), *target = PyObject_CallMethod(source, "new_empty", "i", 128);
  cudaMemcpyAsync(address(target), address(source), 512, 3, PyLong_AsSize_t(PyTuple_GetItem(arguments, 1)));
  return target;
}
static PyMethodDef functions[] = {{"clone", clone_tensor, METH_VARARGS}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "my_kernels", NULL, -1, functions};
PyMODINIT_FUNC PyInit_my_kernels(void) { return PyModule_Create(&definition); }
"""


@functools.cache
def kernel():
    full(0)
    return driver.cuModuleGetFunction(driver.cuModuleLoadData(PTX)[1], b"_Z5twicePfS_m7Options")[1]


@pytest.fixture(autouse=True)
def _loaded():
    kernel()


@pytest.fixture(scope="module")
def my_kernels(tmp_path_factory):
    path, headers = tmp_path_factory.mktemp("extension") / "my_kernels.so", sysconfig.get_path("include")
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", f"-I{headers}", "-xc", "-", "-o", path]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("my_kernels", path))


def launch(target, source, spare=0, options=(0, 0), stream=None):
    stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
    values = [ctypes.create_string_buffer(struct.pack("Q", word)) for word in (target, source, spare)]
    values.append(ctypes.create_string_buffer(struct.pack("2Q", *options)))
    arguments = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    status = driver.cuLaunchKernel(kernel(), 1, 1, 1, N, 1, 1, 0, stream, ctypes.addressof(arguments), 0)
    assert status == (driver.CUresult.CUDA_SUCCESS,)


def twice(source, target=None, **options):
    target = torch.empty_like(source) if target is None else target
    launch(target.data_ptr(), source.data_ptr(), **options)
    return target


def runtime_function(name, *argument_types):
    function = getattr(ctypes.CDLL(None), name)
    function.argtypes = argument_types
    return function


def memcpy():
    return runtime_function("cudaMemcpyAsync", *[ctypes.c_void_p] * 2, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


def current():
    return torch.cuda.current_stream().cuda_stream


def addresses_of(tensors, **options):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], **(options or {"device": "cuda"}))


def neighbours():
    """Two tensors, of which the second starts where the first ends."""
    tensors = [full(1) for _ in range(64)]
    by_address = {tensor.data_ptr(): tensor for tensor in tensors}
    return next((t, by_address[end]) for t in tensors if (end := t.data_ptr() + t.nbytes) in by_address)


@hazard("freed", "`op.table`", "driver.cuLaunchKernel(", "float32[128]")
def test_a_kernels_argument_is_freed(bug):
    op = types.SimpleNamespace(table=full(2))
    graph, y = graphed(lambda: twice(op.table))
    if bug:
        del op.table
    graph.replay()
    return y


@hazard("rebound", "`op.table`")
def test_a_kernels_argument_is_rebound(bug):
    op, y = types.SimpleNamespace(table=full(2)), full(0)
    graph, _ = graphed(lambda: twice(op.table, y))
    old = op.table
    op.table = full(3) if bug else old.fill_(3)
    graph.replay()
    return y


@hazard("moved", "`op.table`")
def test_an_address_that_was_taken_before_the_capture_moves(bug):
    op, y = types.SimpleNamespace(table=full(2, 4 * N)), full(0)
    addresses = y.data_ptr(), op.table.data_ptr()
    graph, _ = graphed(launch, *addresses)
    op.table.resize_(64 * N if bug else N)
    graph.replay()
    return y


@hazard("freed", "`op.table`")
def test_an_address_in_a_struct_counts_if_the_captured_code_names_its_tensor(bug):
    op, x, y = types.SimpleNamespace(table=full(2)), full(1), full(0)
    options = 0, op.table.data_ptr() + 16
    graph, _ = graphed(lambda: op.table is not None and twice(x, y, options=options))
    if bug:
        del op.table
    graph.replay()
    return y


@pytest.mark.parametrize("place", ["struct", "interior", "end"])
def test_a_word_that_only_looks_like_an_address_is_no_hazard(place):
    (x, stranger), y = neighbours(), full(0)
    address = stranger.data_ptr()
    words = {"struct": {"options": (address, address)}, "interior": {"spare": address + 20}, "end": {"spare": address}}
    with graphtrack.track() as tracker:
        graph, _ = graphed(lambda: twice(x, y, **words[place]))
        assert {storage.address for storage in tracker.liveness().storages} == {x.data_ptr(), y.data_ptr()}
        del stranger
        graph.replay()
    assert_close(y, 2 * x)


@hazard("freed", "`host.staging`", "copy(y.data_ptr()")
def test_the_host_end_of_a_copy_is_freed(bug):
    host, y, copy = types.SimpleNamespace(staging=torch.ones(N).pin_memory()), full(0), memcpy()
    source = host.staging.data_ptr()
    graph, _ = graphed(lambda: copy(y.data_ptr(), source, 4 * N, FROM_ANYWHERE, current()))
    if bug:
        del host.staging
    graph.replay()
    return y


@hazard("freed", "would write `op.counters`", "16 B")
def test_the_target_of_a_memset_is_freed(bug):
    op = types.SimpleNamespace(counters=full(1))
    clear = runtime_function("cudaMemsetAsync", ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)
    address = op.counters.data_ptr() + 32
    graph, _ = graphed(lambda: clear(address, 0, 16, current()))
    if bug:
        del op.counters
    graph.replay()
    return op.counters


@hazard("overwritten", "`engine.draft`", "kernel.twice")
def test_a_kernels_temporary_lies_under_another_graphs_output(bug):
    engine = types.SimpleNamespace(x=full(1))
    first, _total = graphed(lambda: twice(engine.x).sum())
    second, engine.draft = graphed(lambda: engine.x + 1, pool=first.pool())
    for graph in (second, first) if bug else (first, second):
        graph.replay()
    return engine.draft.clone()


@hazard("not_captured", "`op.bias`", "driver.cuLaunchKernel(")
def test_a_kernel_reads_a_constant_that_only_another_graph_fills(bug):
    op = types.SimpleNamespace()
    first, op.bias = graphed(full, 2)
    second, y = graphed(lambda: twice(op.bias))
    for graph in (second,) if bug else (first, second):
        graph.replay()
    return y


def test_a_kernel_may_refill_an_overwritten_output():
    x = full(1)
    with graphtrack.track():
        first, _total = graphed(lambda: (x * 5).sum())
        _second, y = graphed(lambda: x + 1, pool=first.pool())
        third, _ = graphed(twice, x, y)
        first.replay()
        third.replay()
        assert_close(y, 2 * x)


WORKSPACE = types.SimpleNamespace(address=0, stream=None)


@torch.library.custom_op("extension_tests::from_workspace", mutates_args=())
def from_workspace(like: torch.Tensor) -> torch.Tensor:
    launch((out := torch.empty_like(like)).data_ptr(), WORKSPACE.address, stream=WORKSPACE.stream)
    return out


@hazard("freed", "`op.workspace`", "driver.cuLaunchKernel(")
def test_a_custom_operators_kernel_has_an_address_of_its_own(bug):
    op, x = types.SimpleNamespace(workspace=full(2)), full(1)
    WORKSPACE.address, WORKSPACE.stream = op.workspace.data_ptr(), None
    graph, y = graphed(from_workspace, x)
    if bug:
        del op.workspace
    graph.replay()
    return y


@hazard("freed", "`ctx.saved`", "driver.cuLaunchKernel(")
def test_a_backward_pass_launches_the_kernel(bug):
    ctx, x = types.SimpleNamespace(saved=full(3)), full(1).requires_grad_()

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: twice(ctx.saved))

    graph, (grad,) = graphed(lambda: torch.autograd.grad(Scale.apply(x).sum(), x))
    if bug:
        del ctx.saved
    graph.replay()
    return grad


@hazard("freed", "`op.table`")
def test_the_kernel_is_on_a_stream_that_joined_the_capture(bug):
    op, x, y, side = types.SimpleNamespace(table=full(2)), full(1), full(0), torch.cuda.Stream()

    def step():
        x.add_(1)
        side.wait_stream(torch.cuda.current_stream())
        twice(op.table, y, stream=side.cuda_stream)
        torch.cuda.current_stream().wait_stream(side)

    graph, _ = graphed(step)
    if bug:
        del op.table
    graph.replay()
    return y


def test_the_dump_has_each_node_with_its_line_and_its_storages():
    x, y, z, copy = full(1), full(0), full(0), memcpy()
    with graphtrack.track() as tracker, torch.cuda.graph(_graph := torch.cuda.CUDAGraph()):
        twice(x, y)
        target, source, stream = z.data_ptr(), y.data_ptr(), current()
        copy(target, source, 4 * N, DEVICE_TO_DEVICE, stream)
        z.add_(1)
    liveness = tracker.liveness()
    address = {view.id: liveness.storage(view.storage).address for view in liveness.recording.views}
    ops = [
        (op.name, op.site.text.split("(")[0], [address[view] for view in op.reads + op.writes])
        for op in liveness.recording.ops
    ]
    assert ops[:2] == [
        ("kernel.twice", "status = driver.cuLaunchKernel", [source, x.data_ptr()]),
        ("memcpy", "copy", [source, target]),
    ]
    assert [name for name, _, _ in ops[2:]] == ["aten.add_.Tensor"]


def test_a_compiled_extensions_node_is_tied_to_the_line_that_calls_it(my_kernels):
    with graphtrack.track():
        op, stream = types.SimpleNamespace(table=full(2)), torch.cuda.Stream()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            y = my_kernels.clone(op.table, stream.cuda_stream)
            z = y + 1
        graph.replay()
        assert_close(z, full(3))
        del op.table
        with pytest.raises(graphtrack.HazardError, match=r"(?s)freed.*`op\.table`.*y = my_kernels\.clone"):
            graph.replay()


def test_packed_arguments_are_split_where_the_kernel_has_its_parameters():
    data = ctypes.create_string_buffer(bytes(range(48)), 48)
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(data), 2, ctypes.addressof(size := ctypes.c_size_t(48)), 0)
    arguments = graph_nodes._arguments(graph_nodes._KernelParams(function=int(kernel()), extra=extra))
    assert ([*map(len, arguments)], b"".join(arguments[:3])) == ([8, 8, 8, 16], data.raw[: size.value // 2])


def test_a_profiler_keeps_its_hook_and_the_kernel_is_still_checked():
    op, events = types.SimpleNamespace(table=full(2)), []
    sys.setprofile(profiler := lambda frame, event, argument: events.append(frame.f_code.co_name))
    try:
        with graphtrack.track(), pytest.raises(graphtrack.HazardError, match=r"freed.*op\.table"):
            graph, _ = graphed(lambda: twice(op.table))
            assert sys.getprofile() is profiler
            del op.table
            graph.replay()
    finally:
        sys.setprofile(None)
    assert "launch" in events


def test_following_the_calls_prolongs_no_lifetime():
    with graphtrack.track():
        x, early = full(1), full(2)
        with torch.cuda.graph(_graph := torch.cuda.CUDAGraph()):
            late = twice(x)
            watched = [weakref.ref(tensor.untyped_storage()) for tensor in (early, late)]
            del early, late
            assert [reference() for reference in watched] == [None, None]
        assert sys.getprofile() is None


def test_an_old_driver_is_mentioned_once_and_ops_are_still_checked(monkeypatch):
    monkeypatch.setattr(graph_nodes, "_driver", lambda: None)
    monkeypatch.setattr(graphtrack.checker.tracker._SESSION, "_has_warned_of_driver", False)
    op = types.SimpleNamespace(table=full(2))
    with warnings.catch_warnings(record=True, action="always") as caught, graphtrack.track():
        graphs = [graphed(lambda: twice(op.table + 1) + 1) for _ in range(2)]
        del op.table
        with pytest.raises(graphtrack.HazardError, match="freed"):
            graphs[0][0].replay()
    assert [("12.4" in str(warning.message), warning.filename.endswith("programs.py")) for warning in caught] == [
        (True, True)
    ]


# Launches that miss the capture.


@hazard("not_captured", "`cuLaunchKernel` on `out`", "driver.cuLaunchKernel(", "stream 0")
def test_a_kernel_is_launched_on_stream_0(bug):
    def step(source):
        return twice(twice(source, out, stream=0 if bug else None))

    out = full(0)
    graph, y = graphed(step, full(1) if bug else out)
    graph.replay()
    return y


@hazard("not_captured", "`cudaMemcpyAsync` added nothing")
def test_a_copy_is_queued_on_a_stream_that_was_looked_up_earlier(bug):
    x, y, earlier, runtime = full(1), full(0), torch.cuda.Stream().cuda_stream, types.SimpleNamespace()
    addresses, runtime.cudaMemcpyAsync = (y.data_ptr(), x.data_ptr()), memcpy()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        x.add_(1)
        runtime.cudaMemcpyAsync(*addresses, 4 * N, DEVICE_TO_DEVICE, earlier if bug else current())
        graph.capture_end()
    graph.replay()
    return y


@hazard("not_captured", "`cudaMemcpyAsync` added nothing")
def test_a_copy_under_a_condition_has_a_name_of_the_programs(bug):
    x, y, run_memcpy = full(1), full(0), memcpy()
    target, source = y.data_ptr(), x.data_ptr()

    def step(nbytes):
        stream = 0 if bug else current()
        if nbytes:
            run_memcpy(target, source, nbytes, DEVICE_TO_DEVICE, stream)
            y.add_(1)

    graph, _ = graphed(step, 4 * N)
    graph.replay()
    return y


def library_function():
    """A C function of the program's own, whose name says nothing."""
    function = memcpy()
    function.__name__ = "forward"
    return function


@hazard("not_captured", "`forward` on `y`")
def test_a_function_gets_addresses_and_adds_no_node(bug):
    x, y, forward = full(1), full(0), library_function()

    def step():
        forward(y.data_ptr(), x.data_ptr(), 4 * N, DEVICE_TO_DEVICE, 0 if bug else current())
        return twice(y + 1)

    graph, z = graphed(step)
    graph.replay()
    return z


@hazard("not_captured", "`extension_tests.opaque.default`")
def test_a_custom_operator_leaves_its_result_unwritten(bug):
    x, forward = full(1), library_function()

    @torch.library.custom_op("extension_tests::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        # As in C++, nothing shows of the addresses or of the call.
        functools.partial(forward, *map(torch.Tensor.data_ptr, (out, x)))(4 * N, 3, 0 if bug else current())
        return out

    graph, y = graphed(lambda: opaque(x) + 1)
    graph.replay()
    return y


def test_a_compiled_extension_leaves_its_result_unwritten(my_kernels):
    x = full(1)
    with graphtrack.track(), pytest.raises(graphtrack.HazardError, match=r"not_captured\) `clone`.* added nothing"):
        graphed(lambda: my_kernels.clone(x, 0) + 1)
    torch.cuda.synchronize()


@hazard("not_captured", "`triton.last_digit`")
def test_a_compiled_triton_kernel_is_told_to_use_stream_0(bug):
    numbers, out = torch.full((1,), 42, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    compiled = last_digit[(1,)](out, numbers)
    graph, _ = graphed(lambda: (numbers.add_(1), compiled[(1, 1, 1)](out, numbers, stream=0 if bug else current())))
    graph.replay()
    return out


def test_addresses_and_foreign_calls_that_are_no_launch_are_left_alone():
    x, y, w = full(1), full(0), full(2)
    note = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(ctypes._memmove_addr)

    def step(skipped):
        assert x.data_ptr() != w.data_ptr() and w.data_ptr() % 16 == 0
        note(None, None, 0)
        seen = {x.data_ptr(): w.data_ptr()}
        driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, w.data_ptr())
        addresses = x.data_ptr(), w.data_ptr()
        if skipped:
            driver.cuLaunchKernel(*addresses)
        square = torch.addmm(torch.empty(1, 1, device="cuda"), x[None], x[:, None], beta=0)
        note(y.data_ptr(), x.data_ptr(), 0)  # for the launch below
        x.add_(0)
        return twice(x, y) + square[0] * len(seen)

    torch.cuda.current_blas_handle()
    with graphtrack.track():
        graph, z = graphed(step, False)
        graph.replay()
    assert_close(z, full(2 + N))


def test_a_function_may_have_nothing_to_do_for_an_empty_tensor():
    x, y, w, forward = full(1), full(0), full(2), ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(lambda *_: None)
    with graphtrack.track():
        graph, z = graphed(lambda: (forward(y.data_ptr(), w.data_ptr(), x[:0].data_ptr()), y + 1)[1])
        graph.replay()
    assert_close(z, y + 1)


# Pointer tables.


def _gathering(state, table=lambda state: state.table):
    state.blocks, y = [full(1), full(2)], full(0, 2 * N)
    state.table = addresses_of(state.blocks)
    gather[(2,)](y, state.table, BLOCK=N)
    graph, _ = graphed(lambda: gather[(2,)](y, table(state), BLOCK=N))
    return graph, y


@hazard("freed", "`state.blocks[1]`", "from the table `state.table`", "gather[(2,)](y, table(state)")
def test_a_tables_target_is_freed(bug):
    graph, y = _gathering(state := types.SimpleNamespace())
    graph.replay()
    state.blocks[1] = full(3)
    if not bug:
        state.table[1] = state.blocks[1].data_ptr()
    graph.replay()
    return y


@hazard("freed", "`state.adapter`")
def test_a_target_that_the_table_got_later_is_freed(bug):
    graph, y = _gathering(state := types.SimpleNamespace())
    state.adapter = full(3)
    state.table.copy_(addresses_of([state.adapter, state.adapter]))
    del state.blocks
    if bug:
        del state.adapter
    graph.replay()
    return y


@hazard("rebound", "`state.blocks[0]`")
def test_a_target_is_replaced_but_kept(bug):
    graph, y = _gathering(state := types.SimpleNamespace())
    old = state.blocks[0]
    state.blocks[:] = (full(3), state.blocks[1]) if bug else state.blocks[::-1]
    graph.replay()
    return y, old


@hazard("freed", "`state.blocks[0]`")
def test_the_graph_picks_from_the_table_first(bug):
    graph, y = _gathering(state := types.SimpleNamespace(), lambda state: state.table.flip(0))
    state.blocks[0] = None if bug else state.blocks[0]
    graph.replay()
    return y


@hazard("freed", "`state.blocks[0]`")
def test_the_graph_uploads_the_table(bug):
    def upload(state):
        return addresses_of(state.blocks, pin_memory=True).to("cuda", non_blocking=True)

    graph, y = _gathering(state := types.SimpleNamespace(), upload)
    state.blocks[0] = None if bug else state.blocks[0]
    graph.replay()
    return y


@hazard("freed", "`state.blocks[0]`")
def test_an_extensions_kernel_gets_the_table(bug):
    state, x, y = types.SimpleNamespace(blocks=[full(1)]), full(1), full(0)
    table = addresses_of(state.blocks)
    graph, _ = graphed(lambda: twice(x, y, spare=table.data_ptr()))
    state.blocks[0] = None if bug else state.blocks[0]
    graph.replay()
    return y


@hazard("freed", "`blocks[0]`")
def test_a_table_is_empty_during_the_capture(bug):
    y, table = full(0), addresses_of(blocks := [full(1)])
    gather[(1,)](y, table, BLOCK=N)
    table.zero_()
    graph, _ = graphed(lambda: gather[(1,)](y, table, BLOCK=N))
    table[:1].copy_(addresses_of(blocks))
    graph.replay()
    blocks[0] = None if bug else blocks[0]
    graph.replay()
    return y


def test_another_graph_may_put_a_table_right():
    with graphtrack.track():
        graph, y = _gathering(state := types.SimpleNamespace())
        fresh = addresses_of(blocks := [full(3), full(4)])
        update, _ = graphed(state.table.copy_, fresh)
        del state.blocks
        update.replay()
        graph.replay()
    assert_close(y, torch.cat(blocks))


def test_addresses_that_are_only_computed_with_keep_nothing():
    blocks, out = [full(1)], torch.zeros(1, dtype=torch.int64, device="cuda")
    numbers = addresses_of(blocks)
    last_digit[(1,)](out, numbers)
    with graphtrack.track():
        graph, (_, total) = graphed(lambda: (last_digit[(1,)](out, numbers), numbers.sum()))
        blocks.clear()
        graph.replay()
    assert out.item() == total.item() % 10


def test_a_tables_targets_are_in_the_liveness_graph_and_replays_do_not_read_it(monkeypatch):
    with graphtrack.track() as tracker:
        graph, _y = _gathering(state := types.SimpleNamespace())
        downloads, cpu = [], torch.Tensor.cpu
        monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: (downloads.append(None), cpu(tensor))[1])
        for _ in range(3):
            graph.replay()
        assert not downloads
        for _ in range(40):
            state.table[:1].add_(0)
            graph.replay()
        assert 0 < len(downloads) <= 16
        liveness = tracker.liveness()
    (op,), views = liveness.recording.ops, {view.id: view.storage for view in liveness.recording.views}
    read = {liveness.storage(views[view]).address for view in op.reads}
    assert read == {tensor.data_ptr() for tensor in (state.table, *state.blocks)}


def test_a_launch_through_cuda_bindings_is_graphed_by_capture():
    step = graphtrack.capture(lambda x: twice(x) + 1, strict=True)
    assert [step(full(call)).tolist() for call in range(5)] == [[2 * call + 1] * N for call in range(5)]
    assert step.stats.replays >= 3
