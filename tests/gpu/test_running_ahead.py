"""The device is kept busy, so whatever the host does next happens before the work that it has queued."""

import types

import numpy as np
import pytest
import torch
from torch import nn

import graphtrack

pytestmark = pytest.mark.cuda

CALLS = 8


def full(value, n=256):
    return torch.full((n,), float(value), device="cuda")


def test_each_queued_replay_gets_its_own_inputs(like_eager, stall):
    def program(wrap):
        step, results = wrap(lambda x, ids: (x * 2 + ids, ids.sum())), []
        for at in range(CALLS):
            stall()
            results.append(step(full(at), full(-3 * at, 512).long()[::2]))
        return results

    like_eager(program)


@pytest.mark.parametrize(
    "make",
    [lambda: np.zeros(256, np.float32), lambda: torch.zeros(256), lambda: torch.zeros(256, pin_memory=True)],
    ids=["numpy", "pageable", "pinned"],
)
def test_a_host_input_may_be_refilled_as_soon_as_the_call_returns(like_eager, stall, make):
    def program(wrap):
        step, batch, results = wrap(lambda batch: torch.as_tensor(batch).to("cuda") + 1), make(), []
        for at in range(CALLS):
            batch[:] = at
            stall()
            results.append(step(batch))
        return results

    like_eager(program)


def test_a_pinned_input_that_a_queued_copy_has_yet_to_fill_is_read_after_it(like_eager, stall):
    def program(wrap):
        step, offloaded, results = wrap(lambda host: host.to("cuda") + 1), torch.zeros(256, pin_memory=True), []
        for at in range(CALLS):
            stall()
            offloaded.copy_(full(at), non_blocking=True)
            results.append(step(offloaded))
        return results

    like_eager(program)


def test_two_streams_take_turns_in_the_shared_pool(like_eager, stall):
    def program(wrap):
        def slow(x):
            doubled = x * 2
            stall()
            return doubled + x

        steps, streams = [wrap(slow), wrap(lambda x: (x - 1) * 5)], [torch.cuda.Stream(), torch.cuda.Stream()]
        results = []
        for at in range(CALLS):
            with torch.cuda.stream(streams[at % 2]):
                results.append(steps[at % 2](full(at)))
        return results

    like_eager(program)


def test_a_reset_gives_no_memory_away_under_a_queued_replay(like_eager, stall):
    def program(wrap):
        step, side = wrap(lambda x: (x * 2).sin() + x), torch.cuda.Stream()
        results = [step(full(at)) for at in range(3)]
        with torch.cuda.stream(side):
            stall()
            results.append(step(full(9)))
        getattr(step, "reset", lambda: None)()
        return results, [full(7, 1 << size) for size in range(8, 19)]

    like_eager(program)


def test_two_forwards_keep_their_saved_tensors_until_their_backwards(like_eager, stall):
    def program(wrap):
        model = nn.Sequential(nn.Linear(256, 8), nn.Tanh(), nn.Linear(8, 1)).cuda()
        forward = wrap(model)
        for at in range(4):
            stall()
            first, second = forward(full(at / 8)), forward(full(-at / 4))
            first.sum().backward()
            second.sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    like_eager(program)


def test_copy_many_reads_its_addresses_when_it_is_called(stall):
    pairs = [([full(0), full(0).int()], [full(at), full(-at).int()]) for at in range(CALLS)]
    for targets, sources in pairs:
        stall()
        graphtrack.copy_many(targets, sources)
    for targets, sources in pairs:
        torch.testing.assert_close(targets, sources)


def test_a_replay_that_forks_is_ordered_with_the_side_streams_other_work(like_eager, stall):
    def program(wrap):
        side, adapter, results = torch.cuda.Stream(), full(0), []

        @wrap
        def step(x):
            side.wait_stream(main := torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = x * adapter
            main.wait_stream(side)
            return y + 1

        side.wait_stream(torch.cuda.current_stream())
        for at in range(CALLS):
            with torch.cuda.stream(side):
                stall() if at % 2 else None
                adapter.fill_(at)
            None if at % 2 else stall()
            results.append(step(full(2)))
        return results

    like_eager(program)


def test_a_cache_that_another_stream_still_reads_keeps_its_values_when_the_next_comes(like_eager, stall):
    def program(wrap):
        step, side = wrap(lambda x, cache: cache.keys.add_(x)[0] * 2), torch.cuda.Stream()
        caches, copies = [types.SimpleNamespace(keys=full(0)) for _ in range(5)], [full(0) for _ in range(5)]
        for at, cache in enumerate(caches):
            for _ in range(4):
                step(full(at), cache)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                stall()
                copies[at].copy_(cache.keys)
        torch.cuda.synchronize()
        return copies

    like_eager(program)
