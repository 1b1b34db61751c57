"""Each example compares itself with eager PyTorch. These tests add that it did so from graphs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import graphtrack
from graphtrack.triton_kernels.loading import loaded_kernel

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """A folder with a Llama and a chat tokenizer, as the hub would give them."""
    transformers, tokenizers = pytest.importorskip("transformers", "5.27"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(128)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w1 {{ messages[0].content }} w2"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,  # large enough for the tokens to depend on the cache
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def replay_counts(output):
    return [(int(replays), int(calls)) for replays, calls in re.findall(r"(\d+) of (\d+) calls were replays", output)]


def test_decode_gives_the_tokens_of_generate_with_at_least_28_replays(run, tiny_model):
    from transformers import LlamaForCausalLM

    before = loaded_kernel.cache_info()
    output = run("decode.py", "--model", str(tiny_model), "--prompt", "w7 w8 w9")
    assert (loaded_kernel.cache_info() != before) == torch.cuda.is_available()  # the copy kernel stages its inputs
    assert "All 32 tokens equal eager's" in output
    ((replays, calls),) = replay_counts(output)
    assert replays >= 28 and calls == 32

    model, prompt = LlamaForCausalLM.from_pretrained(tiny_model), torch.tensor([[1, 7, 8, 9, 2]])
    generated = model.generate(prompt, max_new_tokens=32, do_sample=False, eos_token_id=None)[0, 5:].tolist()
    assert len(set(generated)) > 8
    assert " ".join(f"w{token}" for token in generated) in output


@pytest.mark.parametrize(("name", "wrappers"), [("serve.py", 1), ("train.py", 1), ("rl.py", 2)])
def test_an_example_equals_eager_and_most_of_its_calls_are_replays(run, name, wrappers):
    output = run(name)
    assert "equal eager's" in output
    counts = replay_counts(output)
    assert len(counts) == wrappers
    assert all(replays >= 0.75 * calls for replays, calls in counts)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("through", ["decorator", "backend"])
@torch.no_grad()
def test_resnet18_gives_eagers_logits(device, through):
    torch.manual_seed(0)
    net = pytest.importorskip("torchvision").models.resnet18().to(device).eval()
    model = graphtrack.capture(net) if through == "decorator" else torch.compile(net, backend="graphtrack")
    batches = torch.randn(4, 1, 3, 32, 32).to(device)
    logits = [model(images) for images in batches]
    # Inductor rounds differently, and so do cuDNN's TF32 convolutions in the layouts that it picks.
    tolerance = {"atol": 1e-2, "rtol": 1e-2} if through == "backend" and device.type == "cuda" else {}
    torch.testing.assert_close(logits, [net(images) for images in batches], **tolerance)
    (wrapper,) = [model] if through == "decorator" else graphtrack.compiled()
    assert (wrapper.stats.captures, wrapper.stats.replays) == (1, 3)
