"""How close `plan()` comes to the bytes alive at the peak, which no arena can beat."""

import time
from collections.abc import Callable

import torch
from rich.table import Table

from graphtrack.liveness import Liveness
from graphtrack.liveness.text import format_nbytes
from graphtrack.observe import merge
from graphtrack.observe.observer import Observer
from graphtrack.observe.recorder import Recorder

Step = Callable[[], object]

# The shape of HuggingFaceTB/SmolLM2-135M. A plan depends on sizes and lifetimes, not on the weights' values.
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def resnet18(device: torch.device, quick: bool) -> Step:
    from torchvision import models

    model = models.resnet18().to(device).eval()
    images = torch.randn(1 if quick else 8, 3, 224, 224, device=device)
    return torch.no_grad()(lambda: model(images))


def gpt2_training(device: torch.device, quick: bool) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=192) if quick else GPT2Config()).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(50257, (2, 32 if quick else 128), device=device)

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def smollm2_decode(device: torch.device, quick: bool) -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(**SMOLLM2 | ({"num_hidden_layers": 2} if quick else {}))
    model = LlamaForCausalLM(config).to(device).eval()
    cache = StaticCache(config, max_cache_len=256)
    token = torch.randint(config.vocab_size, (1, 1), device=device)
    return torch.no_grad()(lambda: model(token, cache=cache).logits)


WORKLOADS = {"resnet18": resnet18, "GPT-2 training step": gpt2_training, "SmolLM2 decode step": smollm2_decode}


def record(step: Step) -> Liveness:
    step()  # lazy state, such as the optimizer's and the cache's, is no intermediate
    recorder = Recorder()
    with Observer(recorder):
        step()
    return merge.liveness([recorder])


def run(device: torch.device | str, quick: bool) -> list[Table]:
    columns = "workload", "storages", "no reuse", "lower bound", "arena", "over the bound", "planning"
    table = Table(*columns, title="plan(): one arena for a step's intermediates" + (" (cut down)" if quick else ""))
    for name, build in WORKLOADS.items():
        try:
            step = build(torch.device(device), quick)
        except ModuleNotFoundError as error:
            table.add_row(name, f"needs {error.name}")
            continue
        liveness = record(step)
        start = time.perf_counter()
        plan = liveness.plan()
        elapsed_ms = (time.perf_counter() - start) * 1e3
        no_reuse = sum(liveness.storage(key).nbytes for key in plan.offsets)
        sizes = map(format_nbytes, (no_reuse, plan.lower_bound, plan.nbytes))
        excess = f"{plan.nbytes / plan.lower_bound - 1:.2%}"
        table.add_row(name, f"{len(plan.offsets):,}", *sizes, excess, f"{elapsed_ms:.0f} ms")
    return [table]
