"""`verify=N`: every Nth call of a graph runs for real, and is compared with the recording."""

import collections
import logging
import pickle
import textwrap
import types

import pytest
import torch

import graphtrack

CALLS = range(9)
VERIFIED = "to verify a graph"


@pytest.fixture
def hidden():
    """An operator whose kernel reads a list that no guard can reach."""
    holder, library = torch.fx.Graph(), torch.library.Library("verified", "FRAGMENT")
    library.define("scale(Tensor x) -> Tensor")

    holder.state = [2.0, None]  # on torch's own machinery

    def scale(x):
        state = holder.state
        return x * state[0] if state[1] is None else state[1](x)

    library.impl("scale", scale, "CompositeExplicitAutograd")
    yield holder.state
    library._destroy()


def test_a_verified_call_has_its_effects_once(bench):
    def program(wrap):
        net = bench.net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            (loss := (net(x) * torch.tensor([1.0, 2.0], device=x.device)).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        function = wrap(step)
        return [function(bench.rows(i)) for i in range(12)], [*net.parameters()]

    assert VERIFIED in bench.same(program, verify=3, strict=True).explain()


def test_every_nth_call_of_each_graph_is_verified(bench):
    def program(wrap):
        function = wrap(lambda x: x.sin() * 2)
        return [function(bench.rows(0, 20)[i : i + 1 + i % 2]) for i in range(16)]

    assert f"6 {VERIFIED}" in bench.same(program, verify=2, strict=True).explain()


def test_padded_calls_and_forwards_with_gradients_pass(bench):
    def program(wrap):
        net = bench.net()
        function, outputs = wrap(net), []
        for i in range(12):
            outputs.append(function(bench.rows(i, 2 + i % 3)))
            outputs[-1].sum().backward()
        return outputs, [parameter.grad for parameter in net.parameters()]

    assert VERIFIED in bench.same(program, verify=3, buckets=[4], tolerance=1e-5).explain()


@pytest.mark.parametrize("sizes", [(4, 4, 4, 4, 3, 3, 3, 3, 2, 2), (3, 2, 3, 2, 3, 2, 3, 2)])
@pytest.mark.parametrize("stores", [False, True])
def test_a_verified_call_leaves_no_padded_rows(bench, sizes, stores):
    def program(wrap):
        held = types.SimpleNamespace(last=None)

        def function(x):
            if stores:
                held.last = x + 1
            return x * 2

        wrapped = wrap(function)
        return [(wrapped(bench.rows(n, n)), held.last) for n in sizes]

    assert VERIFIED in bench.same(program, verify=1, buckets=[4], graphed=False).explain()


def test_no_call_is_padded_for_verifying_before_padding_is_known_to_be_right(bench):
    def program(wrap):
        total = bench.vector()
        function = wrap(lambda x: total.add_(x.mean(0)) * 1)
        return [function(bench.rows(i, 3)) for i in range(5)]

    with pytest.warns(graphtrack.GraphtrackWarning, match="average"):
        bench.same(program, verify=2, buckets={"sizes": [4], "fill": {"x": 0}}, graphed=False)


def test_a_split_function_that_is_right_passes(bench):
    def step(x):
        y = (x.sin() + 1).cos() * 2
        is_large = y.sum().item() > 1e9
        return (y.exp() + is_large).sin() * 2

    def program(wrap):
        function = wrap(step)
        return [function(bench.vector(i)) for i in range(24)]

    assert bench.same(program, verify=2).stats.split_calls


@pytest.mark.parametrize("change", ["scalar", "op", "storage"])
def test_a_difference_names_its_line_and_drops_the_graph(cuda, hidden, change):
    x, old, new = cuda.vector(), cuda.vector(1), cuda.vector(2)
    hidden[0] = old if change == "storage" else 2.0
    function = graphtrack.capture(lambda x: torch.ops.verified.scale(x) + 1, verify=1)
    for _ in range(4):
        function(x)
    hidden[:] = {"scalar": (3.0, None), "op": (2.0, torch.sin), "storage": (new, None)}[change]
    with pytest.warns(graphtrack.GraphtrackWarning, match=r"(?s)failed verification.*return x \* state") as caught:
        seen = [function(x) for _ in CALLS]
    assert len(caught) == 1
    torch.testing.assert_close(seen, [torch.ops.verified.scale(x) + 1] * len(CALLS))
    assert function.stats.captures == 2


def test_a_patch_to_torch_is_found(bench, monkeypatch):
    function, x = graphtrack.capture(torch.nn.Softsign(), verify=1), bench.vector(-3)
    for _ in range(4):
        function(x)
    monkeypatch.setattr(torch.Tensor, "abs", torch.Tensor.exp)
    with pytest.warns(graphtrack.GraphtrackWarning, match="a real call ran `aten.exp"):
        torch.testing.assert_close([function(x) for _ in CALLS], [x / (x.exp() + 1)] * len(CALLS))


@pytest.mark.parametrize("case", ["name", "factory", "logger", "library"])
def test_what_the_manual_leaves_to_it_is_found(bench, monkeypatch, case):
    def named():
        pass

    made, logger = collections.defaultdict(int), logging.Logger("tagged")
    function, change = {
        "name": (lambda x: x * len(named.__name__), (named, "__name__", "renamed")),
        "factory": (lambda x: x * (made.default_factory is int), (made, "default_factory", float)),
        "logger": (lambda x: x * getattr(logger, "scale", 1), (logger, "scale", 2)),
        "library": (lambda x: x * len(textwrap.fill("ab")), (textwrap.TextWrapper, "wrap", lambda *_: ["abc"])),
    }[case]
    step, x = graphtrack.capture(function, verify=1), bench.vector(1)
    for _ in range(4):
        step(x)
    monkeypatch.setattr(*change, raising=False)
    with pytest.warns(graphtrack.GraphtrackWarning, match="test_verif"):
        assert torch.equal(step(x), function(x))


def test_a_late_hook_on_an_accumulator_is_found(bench):
    weight = bench.vector(1).requires_grad_()
    step = graphtrack.capture(lambda x: (weight * x).sum().backward(), verify=1)
    for _ in range(6):
        step(bench.vector(1))
    node = weight.view_as(weight).grad_fn.next_functions[0][0]
    node.register_prehook(lambda gradients: (gradients[0] * 0.5,))
    with pytest.warns(graphtrack.GraphtrackWarning, match="test_verify.py"):
        step(bench.vector(1))


def test_what_differs_twice_is_not_captured_again(cuda, hidden):
    function, x = graphtrack.capture(lambda x: torch.ops.verified.scale(x), verify=2), cuda.vector()
    with pytest.warns(graphtrack.GraphtrackWarning):
        for i in range(20):
            hidden[0] = float(i)
            assert torch.equal(function(x), x * i)
    assert function.stats.captures == 2


def test_a_difference_in_a_part_is_reported(cuda, hidden):
    def step(x):
        y = (torch.ops.verified.scale(x).sin() + 1).cos() * 2
        is_large = y.sum().item() > 1e9
        return (y.exp() + is_large).sin() * 2

    function, x = graphtrack.capture(step, verify=2), cuda.vector()
    for _ in range(24):
        function(x)
    hidden[0] = 3.0
    with pytest.warns(graphtrack.GraphtrackWarning, match="3.0, and the graph has 2.0"):
        seen = [function(x) for _ in CALLS]
    torch.testing.assert_close(seen[2:], [step(x)] * (len(CALLS) - 2))


def test_under_the_backend_with_strict_a_difference_is_an_error(cuda, hidden):
    options, x = {"verify": 1, "strict": True, "compiler": "aten"}, cuda.vector()
    function = torch.compile(lambda x: torch.ops.verified.scale(x) + 1, backend="graphtrack", options=options)
    for _ in range(5):
        function(x)
    hidden[0] = 3.0
    with pytest.raises(graphtrack.GraphtrackError, match="failed verification"):
        function(x)
    assert torch.equal(function(x), x * 3 + 1)


def test_the_variable_is_the_default_and_is_not_pickled(bench, monkeypatch):
    def is_verified(function):
        for i in CALLS:
            function(bench.vector(i))
        return VERIFIED in function.explain()

    monkeypatch.setenv("GRAPHTRACK_VERIFY", "2")
    assert is_verified(function := graphtrack.capture(torch.sin))
    assert not is_verified(graphtrack.capture(torch.sin, verify=0))
    monkeypatch.delenv("GRAPHTRACK_VERIFY")
    assert not is_verified(pickle.loads(pickle.dumps(function)))


@pytest.mark.parametrize("value", [-1, True, 1.5, "often"])
def test_a_bad_value_is_an_error(monkeypatch, value):
    with pytest.raises(graphtrack.GraphtrackError, match="`verify` must be a number of calls"):
        graphtrack.capture(torch.sin, verify=value)
    monkeypatch.setenv("GRAPHTRACK_VERIFY", str(value))
    with pytest.raises(graphtrack.GraphtrackError, match="GRAPHTRACK_VERIFY must be a number of calls"):
        graphtrack.capture(torch.sin)
