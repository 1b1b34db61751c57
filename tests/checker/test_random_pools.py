"""Random graphs in one pool, replayed in random order: the tracker objects exactly when a value has gone wrong."""

import random

import pytest
import torch

import graphtrack


def capture_graphs(rng, x):
    """Each stores numbers that no other op stores, into temporaries and into one output."""
    pool, graphs, numbers = torch.cuda.graph_pool_handle(), [], iter(range(1, 1000))
    for _ in range(5):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
            alive = []
            for _ in range(rng.randint(1, 4)):
                alive = [entry for entry in alive if rng.random() < 0.6]
                number = next(numbers)
                alive.append((x[: rng.choice([64, 128, 200, 512])] + number, number))
        graphs.append((graph, *rng.choice(alive)))
        del alive
    return graphs


@pytest.mark.cuda
def test_a_read_is_stopped_if_and_only_if_it_would_be_wrong():
    x, verdicts = torch.zeros(512, device="cuda"), []
    for seed in range(8):
        rng = random.Random(seed)
        with graphtrack.track():
            graphs = capture_graphs(rng, x)
            for graph, _, _ in graphs:
                graph.replay()
            for _ in range(30):
                rng.choice(graphs)[0].replay()
                _, output, number = rng.choice(graphs)
                start = rng.randrange(len(output))
                part = output[start : rng.randint(start + 1, len(output))]
                if rng.random() < 0.2:
                    output[start:].fill_(number)
                with torch._C._DisableTorchDispatch():
                    wrong = bool((part.cpu() != number).any())
                try:
                    part.cpu()
                    stopped = False
                except graphtrack.HazardError:
                    stopped = True
                assert stopped == wrong, seed
                verdicts.append(stopped)
    assert 20 < sum(verdicts) < len(verdicts) - 20
