"""A hand-written runner: four graphs, outputs that are slices, and a workspace that is freed under them."""

import torch
from torch import nn

import graphtrack


class Runner:
    def __init__(self):
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2)).cuda()
        self.head = nn.Linear(64, 1024, bias=False).cuda()
        self.tokens = torch.zeros(8, 16, 64, device="cuda")
        self.workspace = torch.zeros(64, 1024, device="cuda")
        self.graphs, self.outputs = {}, {}

    def forward(self, size):
        x = self.tokens[:size]
        for layer in self.layers:
            x = layer(x).relu()
        logits = self.head(x) + self.workspace.sum(0)
        return logits[:, -1]


@torch.no_grad()
def serve(pool):
    """Return the run while the runner lives, and after."""
    with graphtrack.track("record") as tracker:
        runner = Runner()
        for size in 8, 4, 2, 1:
            runner.graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(runner.graphs[size], pool=pool):
                runner.outputs[size] = runner.forward(size)
        runner.workspace = torch.zeros(128, 1024, device="cuda")
        runner.graphs[4].replay()
        alive = tracker.liveness()
        del runner
        return alive, tracker.liveness()
