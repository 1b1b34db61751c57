"""Traffic that graphs cannot serve: what each tool costs beside eager, in time and in memory that it keeps."""

import functools
import inspect
import multiprocessing
import random
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
from rich.table import Table
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from benchmarks.eager_programs import Decorator, Rounds
from benchmarks.peers import table
from benchmarks.programs import DEFAULT_PEERS, PEERS, Trial, in_a_line, set_garbage_aside
from graphtrack import GraphtrackWarning

ROUNDS_IN_A_TURN = 20

# Each program yields once when it is set up, and then after each of its rounds.


def blocks(device: torch.device, count: int) -> nn.Module:
    return nn.Sequential(*(m for _ in range(count) for m in (nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()))).to(
        device
    )


def llama(device: torch.device, layers: int, width: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=32, hidden_size=width, intermediate_size=16, num_hidden_layers=layers, num_attention_heads=2
    )
    return LlamaForCausalLM(config).to(device).eval().requires_grad_(False)


def random_lengths(device: torch.device, decorate: Decorator) -> Rounds:
    model, lengths = decorate(net := blocks(device, 20)), random.Random(0)
    while True:
        yield
        model(torch.ones(2, lengths.randint(16, 200), 16, device=device)).sum().backward()
        net.zero_grad()


def new_prompts(device: torch.device, decorate: Decorator) -> Rounds:
    model, length = decorate(llama(device, 4, 16)), 1
    while True:
        yield
        model(torch.ones(1, length := length + 1, dtype=torch.long, device=device), use_cache=False)


def shapes_in_turn(device: torch.device, decorate: Decorator) -> Rounds:
    model = decorate(blocks(device, 10).requires_grad_(False))
    while True:
        for rows in range(2, 102):
            yield
            model(torch.ones(rows, 16, device=device))


def short_lived_shapes(device: torch.device, decorate: Decorator) -> Rounds:
    model, calls = decorate(blocks(device, 10).requires_grad_(False)), 0
    while True:
        yield
        model(torch.ones(2 + (calls := calls + 1) // 8, 16, device=device))


def large_list(device: torch.device, decorate: Decorator) -> Rounds:
    class Trainer:
        def __init__(self) -> None:
            self.data, self.weight = list(range(120_000)), torch.ones(4, device=device)

        def step(self, x: torch.Tensor) -> torch.Tensor:
            return functools.reduce(lambda y, _: y * self.weight.data, range(50), x)

    step, x = decorate(Trainer().step), torch.ones(4, device=device)
    while True:
        yield
        step(x)


def own_caches(device: torch.device, decorate: Decorator) -> Rounds:
    model, size = decorate(net := llama(device, 2, 256)), 4096
    keyword = "cache" if "cache" in inspect.signature(net.forward).parameters else "past_key_values"
    token = torch.ones(1, 1, dtype=torch.long, device=device)
    while True:
        yield
        given = {keyword: StaticCache(config=net.config, max_cache_len=(size := size + 1))}
        for _ in range(6):
            model(input_ids=token, **given)
        del given


ROWS = {
    "training on random lengths": (random_lengths, 1500),
    "prompts of ever new lengths": (new_prompts, 400),
    "100 shapes in turn": (shapes_in_turn, 8000),
    "a new shape every 8 calls": (short_lived_shapes, 8000),
    "a method beside a list of 120,000 numbers": (large_list, 1000),
    "requests with 16 MiB caches of their own sizes": (own_caches, 200),
}


def measure(label: str, peers: Sequence[str], device: torch.device, quick: bool) -> tuple[list[str], list[str]]:
    """A row's cells, and its failures."""
    import torch._dynamo  # or the first tool to need it would pay for the import

    program, rounds = ROWS[label][0], ROWS[label][1] // (50 if quick else 1)
    decorators = {"eager": lambda function: function, **{peer: PEERS[peer] for peer in peers}}
    trials = {tool: Trial(program(device, decorator)) for tool, decorator in decorators.items()}
    allocated = torch.cuda.memory_allocated if device.type == "cuda" else int
    for trial in (*trials.values(), first := Trial(program(device, decorators["eager"]))):
        trial.advance()
    first.advance()  # what torch sets up once in a process is nobody's
    set_garbage_aside()
    warnings.simplefilter("ignore", GraphtrackWarning)  # most rows earn one
    kept_nbytes = Counter[str]()
    for start in range(0, rounds, ROUNDS_IN_A_TURN):
        for tool, trial in trials.items():
            before = allocated()
            trial.figures.round_seconds += [trial.advance() for _ in range(min(ROUNDS_IN_A_TURN, rounds - start))]
            kept_nbytes[tool] += allocated() - before
    eager = trials["eager"].figures.round_seconds
    cells = [f"{rounds:,}", f"{sum(eager) / rounds * 1e3:.2f}"]
    for peer in peers:
        ours = trials[peer].figures
        whole, late = (sum(ours.round_seconds[at:]) / (sum(eager[at:]) or 1) for at in (0, rounds // 2))
        kept = str((kept_nbytes[peer] - kept_nbytes["eager"]) >> 20) if device.type == "cuda" else ""
        cells += ["fails", ""] if ours.failure else [f"{whole:.2f} ({late:.2f})", kept]
    return cells, [f"{label}, {tool}: {each.figures.failure}." for tool, each in trials.items() if each.figures.failure]


def run(device: torch.device, quick: bool, peers: Sequence[str] = ()) -> list[Table]:
    peers = peers or (DEFAULT_PEERS if device.type == "cuda" and not quick else ("capture",))
    columns = [column for peer in peers for column in (f"{peer}: time (second half)", "MiB kept")]
    result, notes = table("Time over eager's", device, "", "rounds", "eager, ms", *columns), []
    for label in ROWS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # as `programs` has
            try:
                cells, failures = process.submit(measure, label, peers, device, quick).result()
            except RuntimeError as error:
                cells, failures = ["crashes"], [f"{label}: {in_a_line(error)}."]
        result.add_row(label, *cells)
        notes += failures
    result.caption = " ".join(notes)
    return [result]
