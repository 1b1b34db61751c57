import contextlib
import subprocess
import sys
import weakref

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import graphtrack
from graphtrack.observe import merge, sites
from graphtrack.observe.observer import Observer
from graphtrack.observe.recorder import Recorder, serial


class Listing(Observer):
    def __init__(self):
        super().__init__(Recorder())
        self.recorder.begin("test")
        self.calls = []

    def _record(self, call, *rest):  # not `run`, whose line would be taken for the user's
        self.calls.append(call)
        super()._record(call, *rest)

    @property
    def names(self):
        return [op.name for op in self.recorder.recording.ops]


def observed(function, *args):
    recorder = Recorder()
    with Observer(recorder):
        return recorder, function(*args)


def test_births_and_deaths_have_their_steps_and_the_users_lines(device):
    def function(x):
        doubled = x * 2
        total = doubled.sum()
        del doubled
        return total + 1

    x = torch.ones(4, device=device)
    recorder, _result = observed(function, x)
    given, doubled, total, result = recorder.recording.storages
    multiply, _, add = recorder.recording.ops
    assert (given.origin, given.address, given.nbytes, given.died) == ("external", x.data_ptr(), 16, None)
    assert (doubled.origin, doubled.born, doubled.born_at.text) == ("intermediate", multiply.step, "doubled = x * 2")
    assert doubled.died_at.text == "del doubled"
    assert total.born < doubled.died < add.step == result.born < total.died


def test_an_empty_view_keeps_its_storage_and_a_reused_address_is_a_new_storage(device):
    def function():
        for _ in range(200):
            torch.ones(64, device=device)
        return torch.ones(256, device=device)[:0], torch.ones(0, device=device)

    recorder, _results = observed(function)
    storages = recorder.recording.storages
    assert len({storage.id for storage in storages}) == 202 > len({storage.address for storage in storages})
    assert [record.nbytes for record, _ in recorder.live()] == [1024, 0]
    assert [storage.nbytes for storage in merge.liveness([recorder]).pinned_by_empty_views()] == [1024]


def test_observing_prolongs_no_lifetime(device):
    with Observer(Recorder()):
        x = torch.ones(4, device=device)
        reference = weakref.ref(x.add_(1).untyped_storage())
        del x
        assert reference() is None


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: a + b,
        lambda a, b, c: a.add_(b),
        lambda a, b, c: a.copy_(b),
        lambda a, b, c: torch.mul(a, b, out=c),
        lambda a, b, c: torch.zeros_like(a.view(2, 2).t().detach()),
        lambda a, b, c: torch._foreach_add_([a, b], [c, c]),
        lambda a, b, c: a.index_put_((torch.arange(4, device=a.device),), b, accumulate=True),
        lambda a, b, c: functional.batch_norm(torch.stack([a, -a * a]), b, c, training=True),
        lambda a, b, c: functional.batch_norm(torch.stack([a, -a]), b, c, training=False),
    ],
)
def test_reads_and_writes_are_the_tensors_that_matter_and_that_change(function, device):
    def run(spoiled=None, context=None):
        tensors = [torch.arange(1.0, 5, device=device) * (index + 2) + 9 * (index == spoiled) for index in range(3)]
        before = [tensor.clone() for tensor in tensors]
        with context or contextlib.nullcontext():
            result = function(*tensors)
        changed = {index for index in range(3) if not torch.equal(tensors[index], before[index])}
        return tensors, changed, str((result, [tensors[index] for index in changed]))

    tensors, changed, outcome = run(context=(observer := Listing()))
    positions = {serial(tensor.untyped_storage()): index for index, tensor in enumerate(tensors)}

    def among(role):
        used = (tensor for call in observer.calls for tensor in getattr(call, role))
        return {positions.get(serial(tensor.untyped_storage())) for tensor in used} - {None}

    assert among("writes") == changed
    assert among("reads") == {index for index in range(3) if run(spoiled=index)[2] != outcome}


def test_inference_mode_shows_the_same_kernels_and_gives_the_same_bits(device):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 2, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(2, 3)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(2, 2, 6, 6, device=device)
    kernels = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            expected = model(x)
            with Listing() as observer:
                result = model(x)
        assert torch.equal(result, expected)
        kernels.append([call.name for call in observer.calls if call.touches_bytes])
    assert kernels[0] == kernels[1] == ["aten.convolution.default", "aten.mean.dim", "aten.addmm.default"]


def test_a_backward_pass_belongs_to_the_line_that_started_it(device):
    loss = torch.ones(4, device=device, requires_grad=True).exp().sum()
    with Listing() as observer:
        loss.backward()
    assert "aten.mul.Tensor" in observer.names
    assert {op.site.text for op in observer.recorder.recording.ops} == {"loss.backward()"}


def test_literals_are_born_in_the_call_and_numpy_arrays_and_blobs_are_not():
    array, blob = torch.ones(2).numpy(), graphtrack.from_blob(bytearray(8), (2,), dtype=torch.float32)
    recorder, _ = observed(lambda: torch.cat([torch.tensor([1.0]), torch.from_numpy(array), blob]))
    assert [s.origin for s in recorder.recording.storages] == ["intermediate", "external", "blob", "intermediate"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_storage_still_work():
    from torch.testing._internal.two_tensor import TwoTensor

    dense = torch.eye(2)
    nested, two = torch.nested.nested_tensor([dense[0], dense[1, :1]]), TwoTensor(dense, dense * 2)
    with Listing() as observer:
        results = dense.to_sparse() * 2, nested * 2, dense.to("meta") * 2, two * 2
    assert_close((results[0].to_dense(), results[1][0], results[3].b), (dense * 2, dense[0] * 2, dense * 4))
    assert observer.names.count("aten.mul.Tensor") == 5


def test_a_higher_order_operator_is_one_call():
    x = torch.ones(2)
    with Listing() as observer:
        result = torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    assert_close(result, x.sin())
    assert observer.names[-1] == "higher_order.cond"


def test_a_custom_operator_is_one_call_unless_the_observer_looks_inside(device):
    class Curious(Listing):
        def run(self, call):
            self.look_inside(call)
            return super().run(call)

    with torch.library._scoped_library("observer_tests", "FRAGMENT") as library:
        library.define("halve(Tensor x) -> Tensor")
        library.impl("halve", lambda x: x / 2, "CompositeExplicitAutograd")
        x = torch.ones(2, device=device)
        for observer, inner in ((Listing(), []), (Curious(), ["aten.div.Tensor"])):
            with observer:
                result = torch.ops.observer_tests.halve(x)
            assert_close(result, x / 2)
            assert observer.names == [*inner, "observer_tests.halve.default"]


def scale_and_count(x, weight, count):
    count.add_(1)
    hidden = (x * 2) @ weight
    return hidden.relu() + 1


def test_a_compiled_callee_stays_compiled_and_its_work_is_recorded(device):
    compiled = torch.compile(scale_and_count, fullgraph=True)
    x, weight, count = (torch.ones(4, 4, device=device) for _ in range(3))
    with Listing() as observer:
        result = compiled(x, weight, count)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x, weight, count.clone()), result)
    assert_close(result, torch.full_like(x, 9))
    recording = observer.recorder.recording
    external = {storage.address for storage in recording.storages if storage.origin == "external"}
    written = {serial(tensor.untyped_storage()) for call in observer.calls for tensor in call.writes}
    assert observer.ran_compiled
    assert external == {tensor.data_ptr() for tensor in (x, weight, count)}
    assert [serial(tensor.untyped_storage()) in written for tensor in (x, weight, count)] == [False, False, True]
    if device.type == "cpu":
        (call,) = observer.calls
        assert call.kind == "compiled"
        assert_close(call.function(*map(torch.zeros_like, call.args))[0], torch.ones(4, 4))
    else:
        lines = {op.site.text for op in recording.ops if op.name.startswith("triton.")}
        assert {name.partition(".")[0] for name in observer.names} == {"triton", "aten"}
        assert {"hidden = (x * 2) @ weight", "return hidden.relu() + 1"} <= lines


def test_importing_and_observing_load_neither_inductor_nor_triton():
    program = """
import sys, torch, graphtrack
from graphtrack.observe import observer
from graphtrack.observe import recorder
with graphtrack.track(), observer.Observer(recorder.Recorder()):
    torch.ones(1) + 1
assert not {"triton", "torch._inductor", "torch._dynamo"} & set(sys.modules)
assert graphtrack.install() is graphtrack.install("warn")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("filename", "expected"),
    [
        *((module.__file__, True) for module in (torch, graphtrack, sites, weakref)),
        *((name, True) for name in ("<frozen runpy>", "<eval_with_key>.7", f"/cache/ab/c{'ab3' * 17}.py")),
        *((name, False) for name in (__file__, pytest.__file__, "<stdin>", "<string>", "<ipython-input-1-ab>")),
    ],
)
def test_library_files_are_told_from_the_users(filename, expected):
    assert sites.is_library(filename) is expected
