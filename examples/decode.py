"""Decode with a Hugging Face model and a `StaticCache`, eagerly and from a graph, and compare the tokens."""

import argparse

import torch
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import graphtrack


@torch.no_grad()
def decode(model, prompt: torch.Tensor, count: int, label: str) -> list[int]:
    cache = StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
    tokens, positions, decoded = prompt, torch.arange(prompt.shape[1], device=prompt.device)[None], []
    for _ in track(range(count), description=label):
        # On CUDA, one launch of graphtrack's copy kernel takes both tensors into the graph.
        logits = model(input_ids=tokens, position_ids=positions, cache=cache).logits
        tokens, positions = logits[:, -1:].argmax(-1), positions[:, -1:] + 1
        decoded.append(tokens)
    return torch.cat(decoded, 1)[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--prompt", default="Explain in a few sentences why the sky is blue.")
    parser.add_argument("--tokens", type=int, default=32, help="how many to decode")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    text = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt").input_ids.to(device)

    expected = decode(model, prompt, args.tokens, "eager  ")
    graphed = graphtrack.capture(model)
    actual = decode(graphed, prompt, args.tokens, "graphed")

    print(tokenizer.decode(actual))
    if actual != expected:
        raise SystemExit(f"The tokens differ from eager's, which read: {tokenizer.decode(expected)}")
    print(f"All {len(actual)} tokens equal eager's, on {device}.")
    print(f"{graphed.stats.replays} of {graphed.stats.calls} calls were replays.")


if __name__ == "__main__":
    main()
