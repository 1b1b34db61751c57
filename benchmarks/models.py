"""The workloads. Each builder gives a function and a maker of fresh arguments. Nothing is downloaded."""

import inspect

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.float16)


class Stack(nn.Module):
    def __init__(self, parameters):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(parameters // 2)))

    def forward(self, *inputs):
        return self.layers(sum(x.float() for x in inputs))


def stack(device, parameters, inputs):
    return Stack(parameters).to(device), lambda: [
        torch.ones(8, 64, dtype=DTYPES[i % 4], device=device) for i in range(inputs)
    ]


def llama_decode(device, layers, *, full_width=False, length=256):
    """One token. `full_width` gives SmolLM2-135M's sizes."""
    sizes = (49152, 576, 1536, 9, 3) if full_width else (256, 64, 128, 4, 2)
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = LlamaConfig(num_hidden_layers=layers, **dict(zip(names, sizes, strict=True)))
    model, cache = LlamaForCausalLM(config).to(device).eval(), StaticCache(config=config, max_cache_len=length)
    # An older transformers has another name for it, and would ignore this one.
    given = {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}
    with torch.no_grad():
        model(input_ids=torch.ones(1, 4, dtype=torch.long, device=device), **given)

    def decode(token):
        for layer in cache.layers:  # so that any number of calls fits
            layer.cumulative_length.fill_(4)
        return model(input_ids=token, **given).logits

    return decode, lambda: [torch.ones(1, 1, dtype=torch.long, device=device)]


def encoder(device, layers, width):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).to(device)


def mlp_training(device, wrap, *, layers, width=64, batch=8, whole):
    """A step of fused AdamW. With `whole` all of it is wrapped, and otherwise just the module."""
    net = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(width, width), nn.Tanh()))).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True, capturable=device.type == "cuda")
    forward = net if whole else wrap(net)

    def step(x):
        optimizer.zero_grad()
        loss = forward(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return wrap(step) if whole else step, lambda: [torch.ones(batch, width, device=device)]
