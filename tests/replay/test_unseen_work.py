"""Kernels that no op shows, and code that behaves differently while a stream is capturing."""

import ctypes
import types
import warnings

import pytest
import torch

import graphtrack

CALLS = range(6)
DEVICE_TO_DEVICE = 3
CONTEXT = types.SimpleNamespace(current=None)


@pytest.fixture
def copy(cuda):
    """A copy between bare addresses, which torch does not see."""
    function = ctypes.CDLL(None).cudaMemcpyAsync
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p

    def launch(target, source, stream=None):
        stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
        function(ctypes.c_void_p(target), ctypes.c_void_p(source), 32, DEVICE_TO_DEVICE, stream)

    return launch


def installed(package, source):
    """The function `f` of that source, as if it were a package's."""
    namespace = {"__name__": package, "torch": torch}
    exec(compile(source, f"/site-packages/{package}/example.py", "exec"), namespace)
    return namespace["f"]


def test_a_kernel_may_take_addresses_from_the_array_interface(cuda, copy):
    def step(x, out):
        copy(out.__cuda_array_interface__["data"][0], x.__cuda_array_interface__["data"][0])
        return out * 2

    def program(wrap):
        function, outs = wrap(step), [cuda.vector() for _ in CALLS]
        return [function(cuda.vector(i), outs[i]) for i in CALLS], outs

    cuda.same(program, strict=True)


def test_a_kernel_that_remembers_an_arguments_address_writes_the_argument_itself(cuda, copy):
    def program(wrap):
        out, source = cuda.vector(), cuda.vector()
        addresses = out.data_ptr(), source.data_ptr()

        def step(out):
            source.add_(1)
            copy(*addresses)
            return out * 2

        function = wrap(step)
        return [function(out) for _ in CALLS], out

    cuda.same(program, strict=True)


def test_an_argument_that_a_pointer_table_leads_to_is_not_copied(cuda):
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def add_through(table, x):
        at = tl.arange(0, 8)
        target = tl.load(table).to(tl.pointer_type(tl.float32)) + at
        tl.store(target, tl.load(target) + tl.load(x + at))

    def program(wrap):
        total = cuda.vector()
        table = torch.tensor([total.data_ptr()], device=cuda.device)
        function = wrap(lambda total, x: (add_through[(1,)](table, x), total * 2)[1])
        return [function(total, cuda.vector(i)) for i in CALLS], total

    cuda.same(program, strict=True)


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like])
@pytest.mark.parametrize("is_remembered", [False, True])
def test_a_launch_on_a_stream_that_is_not_capturing_is_refused(cuda, copy, allocate, is_remembered):
    stream = torch.cuda.Stream() if is_remembered else torch.cuda.default_stream()
    handle = stream.cuda_stream

    def step(x):
        out = allocate(x)
        copy(out.data_ptr(), x.data_ptr(), handle)
        return out + 1

    def program(wrap):
        with torch.cuda.stream(stream):
            function = wrap(step)
            return [function(cuda.vector(i)).tolist() for i in CALLS]

    _, message = cuda.same_eagerly(program, "kernel that is not in the graph")
    assert "out.data_ptr()" in message


@pytest.mark.parametrize("streams", [(0, None), (None, 0), (None, None)])
def test_a_launch_on_the_default_stream_is_found_beside_one_in_the_graph(cuda, copy, streams):
    def step(x):
        middle, out = torch.zeros_like(x), torch.zeros_like(x)
        copy(middle.data_ptr(), (source := x + 1).data_ptr(), streams[0])
        copy(out.data_ptr(), middle.data_ptr(), streams[1])
        del source
        return out + 1

    def program(wrap):
        function = wrap(step)
        return [function(cuda.vector(i)).tolist() for i in CALLS]

    cuda.same_eagerly(program, "kernel that is not in the graph") if 0 in streams else cuda.same(program, strict=True)


def test_a_custom_op_that_launches_on_the_default_stream_is_refused(cuda, copy):
    @torch.library.custom_op("unseen_work::stray", mutates_args=())
    def stray(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        copy(out.data_ptr(), x.data_ptr(), 0)
        return out

    def program(wrap):
        function = wrap(lambda x: stray(x) + 1)
        return [function(cuda.vector(i)) for i in CALLS]

    cuda.same_eagerly(program, "kernel that is not in the graph")


def test_an_address_that_is_only_compared_is_no_launch(cuda):
    def program(wrap):
        weight = cuda.vector(3)
        function = wrap(lambda x: x if x.data_ptr() == weight.data_ptr() else x * weight)
        return [function(cuda.vector(i)) for i in CALLS]

    cuda.same(program, strict=True)


def test_the_last_calls_stream_may_be_destroyed(cuda):
    runtime = ctypes.CDLL(None)

    def program(wrap):
        function, handle, x = wrap(lambda x: x * 2), ctypes.c_void_p(), cuda.vector()
        runtime.cudaStreamCreateWithFlags(ctypes.byref(handle), 1)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            seen = [function(x).tolist() for _ in CALLS]
        runtime.cudaStreamDestroy(handle)
        return seen, [function(x) for _ in CALLS]

    cuda.same(program, strict=True)


def test_the_programs_own_code_does_in_a_capture_what_it_does_eagerly(bench):
    def is_capturing():
        try:
            return torch.cuda.is_current_stream_capturing()
        except RuntimeError:  # no CUDA device
            return False

    def program(wrap):
        total = bench.vector()

        def step(x):
            if not is_capturing():
                total.add_(x)
            return x * (3 if is_capturing() else 2)

        function = wrap(step)
        return [function(bench.vector(i)) for i in CALLS], total

    bench.same(program, strict=True)


def test_a_kernel_beneath_the_dispatcher_is_told_that_the_stream_is_capturing(cuda):
    answers = []

    def step(x):
        with torch._C._DisableTorchDispatch():
            answers.append(torch.cuda.is_current_stream_capturing())
        return x * 2

    function = graphtrack.capture(step)
    assert [function(cuda.vector(i))[0].item() for i in range(3)] == [0, 2, 4]
    assert answers[:2] == [False, True]


ASKS = """
def capturing():
    try:
        return torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        return False
def f(x, total):
"""


@pytest.mark.parametrize(
    ("package", "body", "match"),
    [
        ("probes", "return x + 1 if capturing() else x * 2 + 1", "left out `aten.mul"),
        ("probes", "return x * 2 + 1 if capturing() else x + 1", "ran `aten.mul"),
        ("probes", "capturing() or total.add_(x); return x + 1", "left out `aten.add_"),
        ("transformers", "capturing() or total.add_(x); return x + 1", "left out `aten.add_"),
    ],
)
def test_a_capture_in_which_a_library_did_other_work_is_not_replayed(bench, package, body, match):
    step = installed(package, f"{ASKS}    {body}")

    def program(wrap):
        function, total = wrap(step), bench.vector()
        return [function(bench.vector(i), total) for i in CALLS], total

    bench.same_eagerly(program, match)


def test_a_host_read_that_transformers_skips_while_capturing_is_no_obstacle(bench):
    step = installed("transformers", f"{ASKS}    return x + 1 if capturing() or x.min() >= 0 else None")

    def program(wrap):
        function = wrap(step)
        return [function(bench.vector(i), None) for i in CALLS]

    assert bench.same(program, strict=True).stats.eager_calls == 1


def test_work_that_is_skipped_after_asking_the_stream_itself_is_not_lost(cuda):
    def program(wrap):
        total = cuda.vector()

        def step(x):
            if not torch._C._cuda_isCurrentStreamCapturing():
                total.add_(x)
            return x + 1

        function = wrap(step)
        return [function(cuda.vector(i)) for i in CALLS], total

    with warnings.catch_warnings(action="ignore", category=graphtrack.GraphtrackWarning):
        cuda.same(program, graphed=False)


def test_the_backend_guards_the_globals_that_a_custom_op_reads(cuda):
    @torch.library.custom_op("unseen_work::attend", mutates_args=())
    def attend(x: torch.Tensor) -> torch.Tensor:
        return x * CONTEXT.current.lengths + CONTEXT.current.splits

    attend.register_fake(torch.empty_like)

    def program(wrap):
        function, seen, kept = wrap(lambda x: attend(x) + 1), [], []
        for splits in (1, 4):
            kept.append(types.SimpleNamespace(lengths=cuda.vector(splits), splits=splits))
            CONTEXT.current = kept[-1]
            seen += [function(cuda.vector(i)) for i in CALLS]
        return seen

    torch.compiler.reset()
    cuda.same(program, wrap=lambda f: torch.compile(f, backend="graphtrack", options={"compiler": "aten"}))


def test_a_compiled_graph_that_only_uploads_from_the_host_is_graphed(cuda):
    def program(wrap):
        weight, seen = torch.ones(8).pin_memory(), []
        function = wrap(lambda x: x * weight.to(x.device, non_blocking=True))
        for i in CALLS:
            weight.add_(1)
            seen.append(function(cuda.vector(i)).tolist())
        return seen

    torch.compiler.reset()
    cuda.same(program, wrap=lambda f: torch.compile(f, backend="graphtrack", options={"strict": True}))
