"""`explain()` opens with what a wrapper gained, then has its problems, and then its graphs."""

import gc
import itertools
import re
import types

import pytest
import torch

import graphtrack
from graphtrack.liveness.text import parse_nbytes
from graphtrack.replay import history, timing, wrapper

pytestmark = pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
SCREEN = 40  # lines


def section(text, title):
    return re.search(rf"^{title}.*\n((?:  .*\n?)*)", text, re.M)[1]


def work(x):
    return x.sin().cos().exp().tanh() + 1


def test_it_opens_with_the_shares_the_memory_and_the_times(bench):
    step = bench.same(lambda wrap: [*map(wrap(work), map(bench.vector, range(10)))])
    lines = step.explain().splitlines()
    assert lines[0] == "`work`: 10 calls, 9 replayed (90%, 1 capture), 1 eager."
    assert lines[1] == "  ops: about 90% ran in graphs; the last replay had 5, all in one graph"
    assert [line.split()[0] for line in lines[2:5]] == ["memory:", "start-up:", "host"]
    assert "a warm-up, which is far slower than an eager call" in lines[4]
    assert "Problems:" not in lines


def test_the_memory_is_what_the_allocator_gives_back_with_the_graphs(cuda):
    def held_nbytes():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        pools = [each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
        return sum(pools) + torch.cuda.memory_allocated()

    for other in wrapper._wrappers():
        other.reset()
    step, x = graphtrack.capture(lambda x: (x.repeat(1 << 17) + 1).sum()), cuda.vector()
    step(x), step(x)
    said, held = re.search(r"memory: (.*) for 1 graph\n", step.explain())[1], held_nbytes()
    step.reset()
    assert parse_nbytes(said) == pytest.approx(held - held_nbytes(), rel=0.005)
    assert parse_nbytes(said) > 8 << 20


def test_each_time_is_of_the_calls_that_its_label_names(bench, monkeypatch):
    """The clock moves a millisecond whenever it is read, and a second whenever the function's Python runs."""
    hidden = torch.fx.Graph()  # no walk enters torch's machinery
    hidden.runs, reads = [], itertools.count()
    for module in (history, timing, wrapper):
        monkeypatch.setattr(module, "perf_counter", lambda: len(hidden.runs) + next(reads) / 999)
    step = graphtrack.capture(lambda x: hidden.runs.append(0) or x + 1, warmup=3)
    for _ in range(8):
        step(bench.vector())
    assert "start-up: 3.0 s warming up, 1.0 s capturing" in step.explain()
    assert "1.0 ms a replay, 1.0 s a warm-up" in step.explain()
    with graphtrack.disabled():
        step(bench.vector())
    assert "1.0 ms a replay, 1.0 s an eager call with graphs disabled" in step.explain()
    assert "8 calls, 5 replayed (62%, 1 capture), 3 eager, and 1 more with graphs disabled" in step.explain()
    assert "5 replays would repay the start-up" in step.explain()  # just over 4 s, at just under 1 s each


def test_it_says_that_a_replay_waits_for_its_checks_and_the_advice_ends_that(cuda):
    for validates in (True, False):
        step = graphtrack.capture(lambda x, on=validates: torch.distributions.Normal(x, x + 1, on).log_prob(x))
        for _ in range(4):
            step(cuda.vector())
        assert step.stats.replays == 3
        assert ("A replay waits for the device" in step.explain()) is validates


def test_a_split_that_costs_few_ops_still_gives_its_cause(bench):
    @graphtrack.capture
    def step(x):
        for _ in range(8):
            x = work(x)
        return x, x[0].item()

    for _ in range(10):
        step(bench.vector())
    assert re.search(r"It is split.*on the host.*\n.*\n *Return the tensor", section(step.explain(), "Problems"))


def test_few_replays_are_timed(monkeypatch):
    reads, step, x = itertools.count(), graphtrack.capture(work), torch.ones(2)
    monkeypatch.setattr(history, "perf_counter", lambda: next(reads))
    for _ in range(3000):
        step(x)
    assert 20 < next(reads) / 2 < 150


def test_many_shapes_fit_a_screen_and_their_evictions_come_first():
    step = graphtrack.capture(lambda x: x + 1, max_graphs=12, strict=True)
    for rows in range(20, 0, -1):
        for _ in range(4):
            step(torch.ones(rows, 3))
    text = step.explain()
    assert len(text.splitlines()) <= SCREEN
    evicted = step.stats.captures - 12
    assert section(text, "Problems").startswith(f"  {evicted} graphs were dropped, each since it was the least recent")
    assert f"`max_graphs={step.stats.captures}`" in text
    assert "dimension 0 of `x` goes from" in text
    assert text.index("Problems:") < text.index("Graphs:\n  (x: float32[*, 3]): 12 graphs of 1 op")
    assert (text.count("x = float32"), step.explain(full=True).count("x = float32")) == (8, 12)


def test_graphs_of_one_shape_show_the_value_the_object_or_the_mode_in_which_they_differ(bench):
    held = types.SimpleNamespace(net=None, unchanged=3)
    step, nets = graphtrack.capture(lambda x, start: held.net(x[start : start + held.unchanged])), [bench.net()]

    def labels(cases):
        step.reset()
        for held.net, start, with_grad in cases * 4:
            with torch.set_grad_enabled(with_grad):
                step(bench.rows(), start)
        return sorted(row.split(":")[0].strip() for row in section(step.explain(), "Graphs").splitlines()[1:])

    assert labels([(nets[0], 0, False), (nets[0], 1, False)]) == ["start = 0", "start = 1"]
    assert labels([(nets[0], 0, False), (nets[0], 0, True)]) == ["grad mode = False", "grad mode = True"]
    assert labels([(nets[0], 0, False), (bench.net(), 0, False)]) == ["held.net #1", "held.net #2"]


def test_shapes_that_never_come_back_are_a_problem():
    step = graphtrack.capture(lambda ids, scale: ids * scale)
    for length in range(3, 11):
        step(torch.ones(2, length), torch.ones(()))
    text = step.explain()
    assert "dimension 1 of `ids` goes from 3 to 10" in section(text, "Problems")
    assert "4 to warm up" in text


def test_the_problem_that_cost_the_most_calls_comes_first(bench):
    step = graphtrack.capture(lambda x, read: x * x.sum().item() if read else x.nonzero(), split=False)
    for read in [True] * 3 + [False] * 6:
        step(bench.vector(), read)
    problems = section(step.explain(), "Problems")
    assert re.findall(r"^  (\d+) calls ran eagerly: (\S+)", problems, re.M) == [("5", "`nonzero`"), ("2", "it")]


def test_a_split_call_gives_its_share_of_ops_and_the_remedy_for_the_rest(bench):
    def function(x):
        y = work(work(x))
        return y[y > 0].sum() * 2

    text = bench.same(lambda wrap: [*map(wrap(function), map(bench.vector, range(12)))]).explain()
    assert "a split call has 10 of 14 ops in graphs (71%)" in text.splitlines()[1]
    assert re.match(r"  4 of a call's 14 ops run eagerly: .*\n.*y\[y > 0\].*\n.*fixed shape", section(text, "Problems"))


def test_a_plan_that_uploads_a_pinned_tensor_is_explained(cuda):
    step = graphtrack.capture(lambda x, y, z, idle: z + x.cuda(non_blocking=True) + y[1:].cuda(non_blocking=True))
    for _ in range(4):
        step(torch.ones(8).pin_memory(), torch.ones(9).pin_memory(), cuda.vector(), cuda.vector())
    assert "all in one graph" in step.explain()
    assert "inputs: x uploaded; y uploaded; z staged; idle not read" in step.explain()
    assert " 32 B copied in" in step.explain()


def test_a_backward_that_runs_eagerly_is_a_problem(bench):
    class Read(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * grad.sum().item())

    leaf = bench.vector().requires_grad_()
    step = graphtrack.capture(lambda x: Read.apply(x * leaf))
    for _ in range(6):
        step(bench.vector()).sum().backward()
    assert re.match(r"  \d backwards ran eagerly: it reads .*\n.*grad\.sum", section(step.explain(), "Problems"))


def test_parts_are_left_out_once_a_call_that_was_to_be_split_fits_one_graph(bench):
    def function(x, n):
        return work(x) * (x.sum().item() if n > 1 else 2)

    step, x = graphtrack.capture(function), bench.vector()
    step(x, 2), step(x, 2)
    assert "Parts, none of which has had a graph:" in step.explain()
    for _ in range(4):
        step(x, True)
    assert (step.stats.split_calls, "Parts" in step.explain(), "Parts" in step.explain(full=True)) == (0, False, True)


def test_a_language_model_fits_a_screen():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    net = graphtrack.capture(transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=2, **sizes)))
    with torch.no_grad():
        for length in [2, 3] * 4:
            net(torch.ones(1, length, dtype=torch.int64), use_cache=False)
    lines = net.explain().splitlines()
    assert net.stats.replays
    assert len(lines) <= SCREEN
    assert max(map(len, lines)) <= 160


def test_generate_with_a_growing_cache_fits_a_screen():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8, "eos_token_id": None}
    net = graphtrack.capture(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).eval()
    )
    net.generate(torch.ones(1, 2, dtype=torch.int64), max_new_tokens=16)
    lines = net.explain().splitlines()
    assert net.stats.split_calls
    assert len(lines) <= SCREEN
    assert max(map(len, lines)) <= 162 < max(map(len, net.explain(full=True).splitlines()))


def test_one_call_reports_on_every_wrapper_and_the_backends_too(bench):
    def compiled_by_the_backend(x):
        return x * 2 + 1

    def never_called(x):
        return x

    net, idle = graphtrack.capture(bench.net()), graphtrack.capture(never_called)
    compiled = torch.compile(compiled_by_the_backend, backend="graphtrack", options={"compiler": "aten"})
    for _ in range(4):
        net(compiled(bench.rows())).sum().backward()
    net(bench.rows())
    text = graphtrack.explain()
    assert text.index("`Sequential`: 5 calls, 4 replayed") < text.index("`compiled_by_the_backend`: 4 calls, 3 rep")
    assert "for 2 graphs" in net.explain()  # its backward's is counted, and is not listed as a wrapper
    assert ".backward`:" not in text
    assert f"`{idle.__name__}`" in text.splitlines()[-1]
    del net
    gc.collect()
    assert "`Sequential`: 5 calls, 4 replayed" not in graphtrack.explain()
    torch.compiler.reset()
