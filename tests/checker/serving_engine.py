"""A small decoder and its runner, built the way that serving engines build theirs. It has no bug.

One graph for each batch size, largest first, in one pool. Attention finds its inputs in a global context that is
replaced at every step. The static buffers are variables during the capture, and are stored on the runner after it.
"""

import dataclasses

import torch
import triton
import triton.language as tl
from torch import nn

WIDTH, VOCABULARY, LAYERS, MOST_TOKENS = 16, 32, 2, 8
BATCH_SIZES = 1, 2, 4


@dataclasses.dataclass
class Context:
    slots: torch.Tensor | None = None  # where each new key goes; -1 for padding
    lengths: torch.Tensor | None = None
    pages: torch.Tensor | None = None  # one for each sequence


CONTEXT = Context()


def set_context(*tensors):
    global CONTEXT
    CONTEXT = Context(*tensors)


@triton.jit
def store_keys(cache, keys, slots, WIDTH: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    slot = tl.load(slots + row)
    tl.store(cache + slot * WIDTH + at, tl.load(keys + row * WIDTH + at), mask=slot >= 0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.scale = nn.Linear(WIDTH, WIDTH), WIDTH**-0.5
        self.cache = torch.empty(0)

    def forward(self, hidden):
        keys = self.project(hidden)
        store_keys[(len(keys),)](self.cache, keys, CONTEXT.slots, WIDTH)
        past = self.cache[CONTEXT.pages]
        scores = (past * hidden[:, None]).sum(-1) * self.scale
        unused = torch.arange(MOST_TOKENS, device=hidden.device) >= CONTEXT.lengths[:, None]
        return hidden + (scores.masked_fill(unused, -1e9).softmax(-1)[..., None] * past).sum(1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(MOST_TOKENS, WIDTH)
        self.layers = nn.ModuleList(Attention() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, positions):
        hidden = self.embed(tokens) + self.place(positions)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


def _uploaded(numbers):
    return torch.tensor(numbers, pin_memory=True).cuda(non_blocking=True)


class Runner:
    """`generate` gives the same tokens with graphs and without."""

    def __init__(self, use_graphs=True):
        torch.manual_seed(0)
        self.model, self.graphs, self.steps = Decoder().cuda(), {}, 0
        self.caches = torch.zeros(LAYERS, max(BATCH_SIZES), MOST_TOKENS, WIDTH, device="cuda")
        for index, layer in enumerate(self.model.layers):
            layer.cache = self.caches[index]
        if use_graphs:
            self.capture()

    @torch.inference_mode()
    def capture(self):
        tokens, positions, lengths, pages = (_uploaded([0] * max(BATCH_SIZES)) for _ in range(4))
        slots, pool = torch.full_like(tokens, -1), None
        outputs = torch.zeros(max(BATCH_SIZES), WIDTH, device="cuda")
        for size in reversed(BATCH_SIZES):
            set_context(slots[:size], lengths[:size], pages[:size])
            outputs[:size] = self.model(tokens[:size], positions[:size])
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
                outputs[:size] = self.model(tokens[:size], positions[:size])
            self.graphs[size], pool = graph, graph.pool()
            set_context()
        self.buffers = {"tokens": tokens, "positions": positions, "outputs": outputs}
        self.buffers |= {"slots": slots, "lengths": lengths, "pages": pages}

    def _replay(self, tokens, positions):
        count, buffers = len(tokens), self.buffers
        buffers["tokens"][:count], buffers["positions"][:count] = tokens, positions
        buffers["slots"].fill_(-1)
        for name in ("slots", "lengths", "pages"):
            buffers[name][:count] = getattr(CONTEXT, name)
        self.graphs[next(size for size in BATCH_SIZES if size >= count)].replay()
        return buffers["outputs"][:count]

    @torch.inference_mode()
    def step(self, sequences):
        """The next token of each sequence. They are given by their pages."""
        self.steps += 1
        lengths = [len(tokens) for tokens in sequences.values()]
        slots = [page * MOST_TOKENS + len(tokens) - 1 for page, tokens in sequences.items()]
        set_context(_uploaded(slots), _uploaded(lengths), _uploaded(list(sequences)))
        inputs = _uploaded([tokens[-1] for tokens in sequences.values()]), _uploaded(lengths) - 1
        hidden = self._replay(*inputs) if self.graphs else self.model(*inputs)
        set_context()
        return self.model.head(hidden).argmax(-1).tolist()

    def generate(self, lengths=(2, 5, 3, 4)):
        """Sequences end at different steps, so each graph is replayed."""
        sequences = {page: [page + 1] for page in range(len(lengths))}
        while running := {page: tokens for page, tokens in sequences.items() if len(tokens) < lengths[page]}:
            for tokens, token in zip(running.values(), self.step(running), strict=True):
                tokens.append(token)
        return list(sequences.values())
