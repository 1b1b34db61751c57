"""Programs as people write them for eager, with one decorator added. Each yields the result of one round after another.

Their random tensors are drawn outside the decorated function, since Inductor would draw other numbers than eager.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
Rounds = Iterator[Any]
WIDTH, HEADS, VOCABULARY = 64, 4, 128


def perceptron(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def batches(device: torch.device, *sizes: int) -> list[Tensor]:
    return [torch.randn(sizes).to(device) for _ in range(8)]


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(WIDTH), perceptron(WIDTH, 2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.inner(self.norm(x))


def training(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is one step in mixed precision, with a `GradScaler`, clipping and a new learning rate."""
    net = nn.Sequential(nn.Linear(32, WIDTH), *(Residual() for _ in range(8)), nn.Linear(WIDTH, 10)).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=1000)
    scaler = torch.amp.GradScaler(device.type, init_scale=256)

    @decorator
    def step(x: Tensor, labels: Tensor) -> float:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = F.cross_entropy(net(x), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        return loss.item()

    data = [(x, torch.randint(10, (16,)).to(device)) for x in batches(device, 16, 32)]
    for x, labels in itertools.cycle(data):
        yield step(x, labels)


def ppo(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is one epoch of four minibatches, which numpy shuffles."""
    actor, critic = perceptron(12, WIDTH, WIDTH, 4).to(device), perceptron(12, WIDTH, WIDTH, 1).to(device)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=3e-4)

    @decorator
    def update(states: Tensor, actions: Tensor, old_logp: Tensor, advantages: Tensor, returns: Tensor) -> float:
        order, divergences = np.random.permutation(len(states)), []
        for start in range(0, len(states), 32):
            rows = order[start : start + 32]
            logp = actor(states[rows]).log_softmax(-1)
            log_ratio = logp.gather(1, actions[rows]).squeeze(1) - old_logp[rows]
            ratio, advantage = log_ratio.exp(), advantages[rows]
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            entropy = -(logp.exp() * logp).sum(-1).mean()
            loss = 0.5 * F.mse_loss(critic(states[rows]).squeeze(1), returns[rows]) - gain - 0.01 * entropy
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()
            divergences.append((ratio - 1 - log_ratio).mean().item())
        return sum(divergences) / len(divergences)

    uniform = torch.full((128,), math.log(1 / 4)).to(device)
    rollouts = [
        (states, torch.randint(4, (128, 1)).to(device), uniform, *batches(device, 128)[:2])
        for states in batches(device, 128, 12)
    ]
    for rollout in itertools.cycle(rollouts):
        yield update(*rollout)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed_forward = Residual()

    def forward(self, x: Tensor, cache: dict[str, Tensor]) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).view(len(x), 1, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        cache["keys"] = torch.cat([cache["keys"], k], dim=2)
        cache["values"] = torch.cat([cache["values"], v], dim=2)
        mixed = F.scaled_dot_product_attention(q, cache["keys"], cache["values"])
        return self.feed_forward(x + self.out(mixed.transpose(1, 2).flatten(2)))


def decoding(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is two tokens. The cache grows by `torch.cat`, so no length comes twice."""
    embed, head = nn.Embedding(VOCABULARY, WIDTH).to(device), nn.Linear(WIDTH, VOCABULARY).to(device)
    layers = nn.ModuleList(Attention() for _ in range(6)).to(device)

    @decorator
    @torch.no_grad()
    def next_logits(token: Tensor, caches: list[dict[str, Tensor]]) -> Tensor:
        x = embed(token)
        for layer, cache in zip(layers, caches, strict=True):
            x = layer(x, cache)
        return head(x)

    prompt = (2, HEADS, 5, WIDTH // HEADS)
    caches = [{name: torch.randn(prompt).to(device) for name in ("keys", "values")} for _ in layers]
    token = torch.randint(VOCABULARY, (2, 1)).to(device)
    while True:
        for _ in range(2):
            logits = next_logits(token, caches)
            token = logits.argmax(-1)
        yield logits


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(perceptron(WIDTH, WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm(x)
        weights, chosen = self.router(hidden).softmax(-1).topk(2)
        weights, mixed = weights / weights.sum(-1, keepdim=True), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == number)
            if len(rows):
                mixed.index_add_(0, rows, expert(hidden[rows]) * weights[rows, rank, None])
        return x + mixed


def experts(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is one batch through twelve blocks, of which every fourth loops over its experts."""
    net = nn.Sequential(*(Mixture() if at % 4 == 3 else Residual() for at in range(12))).to(device)

    @decorator
    @torch.no_grad()
    def encode(tokens: Tensor) -> Tensor:
        return net(tokens).mean(0)

    while True:
        yield encode(torch.randn(48, WIDTH).to(device))


def diffusion(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is one sample in ten guided DDIM steps. Timesteps and their coefficients are Python numbers."""
    net, clock = nn.Sequential(*(Residual() for _ in range(4))).to(device), perceptron(WIDTH, WIDTH, WIDTH).to(device)
    frequencies = torch.logspace(0, -4, WIDTH // 2).to(device)
    signal = torch.linspace(1 - 1e-4, 0.98, 1000).cumprod(0).tolist()

    def predict_noise(x: Tensor, timestep: int, condition: Tensor) -> Tensor:
        angles = timestep * frequencies
        return net(x + clock(torch.cat([angles.sin(), angles.cos()])) + condition)

    @decorator
    @torch.no_grad()
    def sample(x: Tensor, prompt: Tensor, first: int, guidance: float) -> Tensor:
        condition = torch.cat([torch.zeros_like(prompt), prompt])
        for now, then in itertools.pairwise([*range(first, 0, -50), 0]):
            plain, prompted = predict_noise(torch.cat([x, x]), now, condition).chunk(2)
            noise = plain + guidance * (prompted - plain)
            clean = ((x - math.sqrt(1 - signal[now]) * noise) / math.sqrt(signal[now])).clamp(-1, 1)
            x = math.sqrt(signal[then]) * clean + math.sqrt(1 - signal[then]) * noise
        return x

    for x, prompt in itertools.cycle(zip(batches(device, 4, WIDTH), batches(device, 4, WIDTH), strict=True)):
        yield sample(x, prompt, random.randint(451, 500), random.uniform(2, 8))


def agent(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is sixteen epsilon-greedy actions of a dueling Q-network, on observations from numpy."""
    trunk = nn.Sequential(nn.Linear(8, WIDTH), Residual(), Residual()).to(device)
    value, advantage = perceptron(WIDTH, WIDTH, 1).to(device), perceptron(WIDTH, WIDTH, 4).to(device)

    @decorator
    def act(observation: np.ndarray, epsilon: float) -> int:
        if random.random() < epsilon:
            return random.randrange(4)
        with torch.no_grad():
            features = trunk(torch.as_tensor(observation, device=device).unsqueeze(0))
            advantages = advantage(features)
            q = value(features) + advantages - advantages.mean(1, keepdim=True)
        return int(q.argmax())

    epsilon = 0.3
    while True:
        actions = []
        for _ in range(16):
            actions.append(act(np.random.randn(8).astype(np.float32), epsilon))
            epsilon *= 0.999
        yield actions


def solver(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is one transport plan by Sinkhorn's iteration, which stops when it has converged."""

    @decorator
    def transport(sources: Tensor, targets: Tensor, blur: float = 1.0) -> tuple[Tensor, int]:
        log_kernel = -(sources[:, None] - targets).square().sum(-1) / blur
        f, g = torch.zeros_like(sources[:, 0]), torch.zeros_like(targets[:, 0])
        iterations = 0
        while iterations < 100:
            f = -(log_kernel + g).logsumexp(1)
            g = -(log_kernel + f[:, None]).logsumexp(0)
            plan = (log_kernel + f[:, None] + g).exp()
            iterations += 1
            if (plan.sum(1) - 1).abs().max() < 1e-3:
                break
        return plan, iterations

    for sources, targets in itertools.cycle(zip(batches(device, 32, 2), batches(device, 32, 2), strict=True)):
        yield transport(sources, targets)


def detector(device: torch.device, decorator: Decorator) -> Rounds:
    """A round is one image. A mask keeps the confident boxes, so their number depends on the data."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 16, 2), (16, 16, 1), (16, 32, 2), *[(32, 32, 1)] * 5]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(4, outputs), nn.SiLU()]
    net = nn.Sequential(*layers, nn.Conv2d(32, 4 + 3, 1)).to(device)
    cells = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0)).to(device)

    @decorator
    @torch.no_grad()
    def detect(image: Tensor) -> dict[str, Tensor]:
        offsets, sizes, logits = net(image)[0].flatten(1).t().split([2, 2, 3], dim=1)
        centres, halves = 4 * (cells + offsets.sigmoid()), 2 * sizes.exp()
        boxes = torch.cat([centres - halves, centres + halves], dim=1).clamp(0, 32)
        scores, labels = logits.sigmoid().max(1)
        keep = scores > 0.6
        order = scores[keep].argsort(descending=True)
        return {"boxes": boxes[keep][order], "scores": scores[keep][order], "labels": labels[keep][order]}

    while True:
        yield detect(torch.randn(1, 3, 32, 32).to(device))


PROGRAMS = {each.__name__: each for each in (training, ppo, decoding, experts, diffusion, agent, solver, detector)}
STEERED_BY_VALUES = {"experts", "solver", "detector"}  # what the device computes decides which ops they run
