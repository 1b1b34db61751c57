"""What is inferred from a Triton kernel's text."""

import pytest
import torch

from graphtrack.compat.launches import Launch
from graphtrack.observe import kernels
from graphtrack.observe.observer import Observer
from graphtrack.observe.recorder import Recorder, serial

triton = pytest.importorskip("triton")
tl = triton.language
HAS_BLOCKS = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)


@triton.jit
def fetch(pointer, at):
    return tl.load(pointer + at)


@triton.jit
def gather(a, b, c):
    at = tl.arange(0, 4)
    targets = c + fetch(b, at).to(tl.int32)
    tl.store(targets, fetch(at=at, pointer=a).to(c.dtype.element_ty), mask=at < 4)


@triton.jit
def accumulate(a, b, c):
    tl.atomic_add(a, tl.load(b))
    tl.store(c, tl.load(c) + 1)


@triton.jit
def through_scratch(a, b, c):
    tl.store(b, tl.load(a))
    tl.store(pointer=c, value=tl.load(b))


@triton.jit
def take_turns(a, b, c):
    target = b
    for _ in range(2):
        tl.store(target, tl.load(a))
        target = c


@triton.jit
def by_block(a, b, c):
    block = tl.make_block_ptr(a, (4,), (1,), (0,), (4,), (0,))
    tl.make_tensor_descriptor(b, [4], [1], [4]).store([0], tl.load(tl.advance(block, (0,))))


@triton.jit
def by_descriptor(a, b, c):
    tl.make_tensor_descriptor(b, [4], [1], [4]).store([0], tl.make_tensor_descriptor(a, [4], [1], [4]).load([0]))


@triton.jit
def by_assembly(a, b, c):
    tl.inline_asm_elementwise("st.global.f32 [$1], $2;", "=r,l,r", [a, tl.load(b)], tl.int32, False, 1)
    tl.store(c, tl.load(a))


@pytest.mark.parametrize(
    ("kernel", "read", "written"),
    [
        (gather, "ab", "c"),
        (accumulate, "abc", "ac"),
        (through_scratch, "a", "bc"),
        (take_turns, "a", "bc"),
        (by_descriptor, "a", "bc"),  # nothing is known of `c`
        pytest.param(by_block, "a", "bc", marks=pytest.mark.skipif(not HAS_BLOCKS, reason="gone in Triton 3.9")),
        (by_assembly, "b", "ac"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_loads_are_reads_and_anything_else_may_be_a_write(kernel, read, written):
    tensors = {name: torch.ones(4) for name in "abc"}
    names = {id(tensor): name for name, tensor in tensors.items()}
    found = kernels.accesses(Launch(kernel, list(tensors.items()), False, print, (), {}))
    assert ["".join(names[id(tensor)] for tensor in part) for part in found] == [read, written]


@pytest.mark.cuda
def test_autotuning_is_not_recorded_and_the_launch_is():
    def bench(launch, quantiles):
        launch()
        return [torch.ones(1, device="cuda").item()] * 3

    configs = [triton.Config({}, num_warps=count) for count in (1, 2)]
    tuned = triton.autotune(configs, key=[], do_bench=bench)(through_scratch)
    a, b, c = (torch.full((1,), value, device="cuda") for value in (1.0, 2.0, 3.0))
    recorder = Recorder()
    with Observer(recorder):
        tuned[(1,)](a, b, c=c)
    (op,) = recorder.recording.ops
    assert (op.name, op.site.text) == ("triton.through_scratch", "tuned[(1,)](a, b, c=c)")
    view_of = {view.storage: view.id for view in recorder.recording.views}
    read, *written = (view_of[serial(tensor.untyped_storage())] for tensor in (a, b, c))
    assert (op.reads, op.writes) == ((read,), tuple(written))
    assert c.item() == 1
