"""A user's program. Run under a released commit, it saves the files beside it, which are never made again:

python -c "import program; program.save('35304d9')"
"""

import pickle

import torch

import graphtrack


@graphtrack.capture(warmup=2)
def halve(x):
    return x / 2


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 3

    @graphtrack.capture
    def step(self, x):
        return x * self.gain

    def forward(self, x, cache):
        return x + cache.add_(1)


def save(commit):
    model, x = Model(), torch.ones(256)
    for _ in range(3):
        nothing = model.step(x)[:0]
    buckets = {"sizes": [4, 8], "fill": {"x": 1}}
    module = graphtrack.capture(Model(), strict=True, shared=["cache"], buckets=buckets, max_graphs=5)
    saved = {"decorated": halve, "function": graphtrack.capture(abs, warmup=3), "module": module, "model": model}
    with open(f"{commit}.pickle", "wb") as file:
        pickle.dump(saved | {"stats": model.step.stats}, file)
    liveness = model.step.liveness()
    liveness.save(f"{commit}.json")
    return nothing
