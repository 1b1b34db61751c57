"""Lasting buffers that are made during a capture, or get their names after it."""

import types

import pytest
from torch.testing import assert_close

import graphtrack

from .programs import N, full, graphed, hazard

pytestmark = pytest.mark.cuda


def _two_sizes(op, shares_a_pool=True):
    def step(size):
        if op.bias is None:
            op.bias = full(2)
        return op.x[:size] + op.bias[:size]

    op.x = full(1)
    large, op.first = graphed(step, N)
    small, y = graphed(step, 8, pool=large.pool() if shares_a_pool else None)
    return large, small, y


@hazard("not_captured", "`op.bias`", "only `large(float32[128])` fills", "return torch.full(", "small.replay()")
def test_a_constant_is_filled_only_by_another_graph(bug):
    large, small, y = _two_sizes(op := types.SimpleNamespace(bias=None))
    if not bug:
        large.replay()
    small.replay()
    return y, op.x


@hazard("not_captured", "`op.bias`")
def test_the_program_has_to_fill_what_a_dropped_graph_would_have(bug):
    small, y = _two_sizes(op := types.SimpleNamespace(bias=None), shares_a_pool=False)[1:]
    if not bug:
        op.bias.fill_(2)
    small.replay()
    return y


def test_a_buffer_from_another_capture_may_be_written_before_it_is_read():
    x = full(1)
    with graphtrack.track():
        _first, scratch = graphed(full, 0)
        second, y = graphed(lambda: scratch.copy_(x) + 1)
        third, z = graphed(lambda: scratch * 3)
        second.replay()
        third.replay()
    assert_close((y, z), (full(2), full(3)))


class Runner:
    def __init__(self, warms_up=False):
        tokens = full(1)
        self.graph, self.out = graphed(lambda: tokens * 2)
        if warms_up:
            self.graph.replay()
        self.buffers, self.head = {"ids": tokens}, lambda head=tokens[-1:]: head

    def step(self, value):
        self.buffers["ids"].fill_(value)
        self.graph.replay()
        return self.out.clone()


@hazard("rebound", "`runner.buffers['ids']`")
def test_a_buffer_is_rebound_under_the_name_that_it_got_later(bug):
    runner = Runner()
    runner.step(2)
    runner.buffers["ids"] = full(0) if bug else runner.buffers["ids"]
    return runner.step(3)


@hazard("rebound", "`runner.buffers['ids']`")
def test_the_name_comes_only_after_a_first_replay(bug):
    runner = Runner(warms_up=True)
    runner.step(2)
    runner.buffers = {"ids": full(0)} if bug else dict(runner.buffers)
    return runner.step(3)


@hazard("rebound", "`runner.buffers['ids']`")
def test_a_later_name_for_a_part_of_the_buffer_hides_nothing(bug):
    runner = Runner()
    runner.first = runner.buffers["ids"][:1]
    runner.step(2)
    runner.buffers["ids"] = full(0) if bug else runner.buffers["ids"]
    return runner.step(3)


@hazard("rebound", "`backend.metadata.starts`")
def test_metadata_may_be_an_eager_calls_but_not_be_copied_in_part(bug):
    lengths, starts, batch = full(1), full(2), full(3)
    backend = types.SimpleNamespace(metadata=types.SimpleNamespace(lengths=lengths[:8], starts=starts[:8]))
    graph, y = graphed(lambda: backend.metadata.starts + backend.metadata.lengths)
    backend.metadata = types.SimpleNamespace(lengths=batch if bug else full(4), starts=full(5))
    lengths.copy_(batch)
    graph.replay()
    return y


@hazard("rebound", "`layer.workspace`")
def test_a_workspace_may_grow_if_it_is_kept_but_an_output_may_not(bug):
    layer, x = types.SimpleNamespace(workspace=full(0), retired=[]), full(1)
    graph, y = graphed(lambda: (layer.workspace[:N].copy_(x), x + 1 if bug else layer.workspace[:N] + 1)[1])
    layer.retired.append(layer.workspace)
    layer.workspace = full(0, 2 * N)
    graph.replay()
    return y


@pytest.mark.parametrize("by_index", [False, True])
def test_a_cache_that_the_graph_writes_a_part_of_is_no_workspace(by_index):
    with graphtrack.track(), pytest.raises(graphtrack.HazardError, match=r"rebound.*layer\.keys"):
        layer, x, at = types.SimpleNamespace(keys=(old := full(0))), full(1, 1), full(0, 1).long()
        write = (lambda: layer.keys.index_copy_(0, at, x)) if by_index else (lambda: layer.keys[:1].copy_(x))
        graph, _ = graphed(lambda: (write(), layer.keys.sum()))
        layer.keys = old.repeat(2)
        graph.replay()


@hazard("freed", "`tokens`", "`runner.buffers['ids']`")
def test_a_freed_buffer_is_called_by_both_names(bug):
    runner = Runner()
    runner.step(2)
    if bug:
        del runner.buffers, runner.head
    runner.graph.replay()
    return runner.out


@pytest.mark.parametrize("copies_first", [True, False])
def test_a_later_name_may_hold_each_batch_that_is_copied_into_the_buffer(copies_first):
    with graphtrack.track():
        runner = Runner()
        runner.step(2)
        static = runner.buffers["ids"]
        for batch in (full(3), full(4)):
            if copies_first:
                static.copy_(batch)
            runner.buffers["ids"] = batch
            if not copies_first:
                static.copy_(batch)
            runner.graph.replay()
            runner.graph.replay()
            assert_close(runner.out, 2 * batch)


def test_a_later_name_may_be_rebound_while_the_captured_variable_lasts():
    with graphtrack.track():
        x, log = full(1), types.SimpleNamespace()
        graph, y = graphed(lambda: x + 1)
        log.x = x
        graph.replay()
        log.x = full(5)
        graph.replay()
    assert_close(y, x + 1)
