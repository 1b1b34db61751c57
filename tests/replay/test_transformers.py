"""transformers' models as people use them: `generate`, `Trainer`, adapters, and `torch.compile`."""

import pytest
import torch

import graphtrack

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
COMMON = {"vocab_size": 32, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
STATIC = {"cache_implementation": "static"}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **COMMON, num_hidden_layers=1))


def mistral():
    config = transformers.MistralConfig(**SIZES, **COMMON, num_hidden_layers=1, sliding_window=8)
    return transformers.MistralForCausalLM(config)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**COMMON, n_embd=16, n_layer=1, n_head=2))


def with_adapters():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


@pytest.mark.parametrize(
    ("make", "settings", "replays"),
    [
        pytest.param(llama, {}, 8, id="a growing cache"),
        pytest.param(llama, STATIC | {"num_beams": 2}, 10, id="beams"),
        pytest.param(gpt2, STATIC | {"do_sample": True}, 12, id="sampling"),
        pytest.param(mistral, STATIC, 8, id="a sliding window"),
        pytest.param(with_adapters, STATIC, 12, id="adapters"),
    ],
)
def test_generate_gives_eagers_tokens_for_a_padded_batch(cuda, make, settings, replays):
    def program(wrap):
        model, ids = (
            wrap(net := make().to(cuda.device).eval()),
            torch.tensor([[0, 2, 3], [4, 5, 6]], device=cuda.device),
        )
        more = {"disable_compile": True} if model is net else {}
        return model.generate(input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=16, **settings, **more)

    assert cuda.same(program).graphtrack.stats.replays >= replays


def test_trainer_ends_with_eagers_weights(cuda, tmp_path):
    pytest.importorskip("accelerate")

    def program(wrap):
        model, mask = wrap(llama()), torch.arange(8)
        rows = enumerate(torch.randint(1, 32, (16, 8)))
        data = [{"input_ids": ids, "labels": ids, "attention_mask": (mask < 8 - i % 3).long()} for i, ids in rows]
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=5, learning_rate=0.01
        )
        loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
        return loss, model.state_dict(), type(model).from_pretrained(tmp_path / "checkpoint-5").state_dict()

    assert cuda.same(program, tolerance=1e-5).stats.replays >= 5


def test_a_step_with_a_padding_mask_is_one_graph(cuda):
    """The model reads its mask on the host in each warm-up, and not in a capture."""

    def program(wrap):
        model, ids = llama().to(cuda.device), torch.tensor([[2, 3, 0], [4, 5, 6]], device=cuda.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @wrap
        def step(ids):
            optimizer.zero_grad()
            (loss := model(input_ids=ids, attention_mask=(ids > 0).long(), labels=ids).loss).backward()
            optimizer.step()
            return loss.detach()

        return [step(ids) for _ in range(5)]

    assert not cuda.same(program, tolerance=1e-5).stats.split_calls


def test_a_compiled_model_is_graphed(cuda):
    net, mask = llama().to(cuda.device).eval().requires_grad_(False), cuda.rows(n=4, width=4)[None, None]
    model = graphtrack.capture(torch.compile(net, backend="eager"))
    for ids in torch.arange(16, device=cuda.device).view(4, 1, 4):
        logits = [each(ids, attention_mask=mask, use_cache=False).logits for each in (model, net)]
        torch.testing.assert_close(*logits)
    assert model.graphtrack.stats.replays == 3
