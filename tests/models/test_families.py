"""Each family computes what transformers computes."""

import pytest
import torch

import archspan
from archspan.config.load import load_settings
from archspan.data.tokenizer import load_tokenizer
from archspan.jobs.inputs import open_inputs
from tests.generating import our_logits
from tests.reference import (
    as_in_files,
    gradients_of,
    loss_and_gradients,
    open_engine,
    random_samples,
    reference_loss,
    save_reference,
)
from tests.small import NEMOTRON_H, column, distance, run_settings, stored, worst

SIZES = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 256,
}
LONGER = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
UNBALANCED = {"train.balance_loss": 0, "train.balance_rate": 0}  # as in transformers' loss
MODELS = {
    "qwen3-tied": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3-bias-window": {
        "model_type": "qwen3",
        "head_dim": 16,
        "attention_bias": True,
        "rms_norm_eps": 0.01,
        **WINDOWS,
    },
    "qwen2-yarn": {"model_type": "qwen2", "rope_parameters": {"rope_type": "yarn", **LONGER}},
    "qwen2-tied-window": {"model_type": "qwen2", "tie_word_embeddings": True, **WINDOWS},
    "llama3": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **LONGER},
    },
    "llama-yarn-tied": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "beta_fast": 8.0, **LONGER},
    },
    "llama-bias-padding": {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": 32,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "mistral-window": {"model_type": "mistral", "sliding_window": 11},
    "mistral-tied": {"model_type": "mistral", "sliding_window": None, "tie_word_embeddings": True},
    "qwen3-moe": {"model_type": "qwen3_moe", "head_dim": 16, "norm_topk_prob": True, **QWEN_EXPERTS},
    "qwen3-moe-sparse": {"model_type": "qwen3_moe", "head_dim": 16, "decoder_sparse_step": 2, **QWEN_EXPERTS},
    "mixtral-window": {"model_type": "mixtral", "sliding_window": 11, "num_local_experts": 4},
    "granite-moe": {
        "model_type": "granitemoe",
        "tie_word_embeddings": True,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.22,
        "logits_scaling": 1.5,
    },
    "nemotron-h": {key: NEMOTRON_H[key] for key in NEMOTRON_H.keys() - SIZES.keys()} | {"num_hidden_layers": 6},
    "nemotron-h-dense-bias": {
        **{key: NEMOTRON_H[key] for key in NEMOTRON_H.keys() - SIZES.keys()},
        **{
            "hybrid_override_pattern": "M-*",
            "num_hidden_layers": 3,
            "use_bias": True,
            "mlp_bias": True,
            "use_conv_bias": False,
        },
        "time_step_limit": [0.02, 0.1],
    },
}


@pytest.fixture(params=MODELS)
def reference(request, tmp_path):
    return save_reference(tmp_path / "model", SIZES | MODELS[request.param], max_shard_size="100kB")


def test_logits_agree_in_one_pass_and_through_the_cache(reference, tmp_path):
    tokens = list(range(0, 250, 5))
    for steps in ((), (1, 29), (1, 1, 47)):
        assert (
            distance(our_logits(tmp_path / "model", tokens, steps), reference(torch.tensor([tokens])).logits[0]) < 1e-4
        )


@pytest.mark.parametrize("lengths", [[(64,)] * 3, [(20, 1, 30), (64,), (7,)]], ids=["whole", "packed"])
def test_loss_and_gradients_agree(reference, lengths, tmp_path):
    samples, engine = (
        random_samples(lengths),
        open_engine({"model.path": tmp_path / "model", "train.micro_batch": 2} | UNBALANCED),
    )
    loss, gradients = loss_and_gradients(engine, samples)
    expected = reference_loss(reference, samples)
    expected.backward()
    assert distance(loss, expected) < 1e-5
    assert worst(gradients, gradients_of(reference)) < 1e-4


def test_ten_steps_agree_with_adamw(reference, documents, tmp_path):
    run = run_settings(
        tmp_path / "run", documents, {}, model__path=tmp_path / "model", train__steps=10, train__global_batch=3
    )
    archspan.train(
        None,
        run | UNBALANCED | {"optimizer.schedule": "linear", "optimizer.min_lr": 0.0, "optimizer.weight_decay": 0.5},
    )

    groups = [[weight for weight in reference.parameters() if (weight.ndim > 1) == decays] for decays in (False, True)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0}, {"params": groups[1]}], betas=(0.9, 0.95), weight_decay=0.5
    )
    stream, losses, norms = open_inputs(load_settings(None, run | {"out": None})).data.stream(), [], []
    for step in range(1, 11):
        losses.append(reference_loss(reference, [stream[number] for number in range(3 * step - 3, 3 * step)]))
        losses[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * min(step / 2, (10 - step) / 8)
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > 1, "clipping should be part of this test"
    assert column(tmp_path / "run", "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    assert column(tmp_path / "run", "grad_norm") == pytest.approx([norm.item() for norm in norms], rel=1e-4)
    tensors = {name: x for name, x in reference.named_buffers() if name.endswith("correction_bias")}
    assert worst(stored(tmp_path / "run"), as_in_files(reference, tensors | dict(reference.named_parameters()))) < 1e-4


def test_greedy_text_agrees(reference, tmp_path):
    tokenizer, prompt = load_tokenizer("bytes"), "Once upon a time"
    tokens = reference.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30, do_sample=False)[0]
    settings = {"model.path": tmp_path / "model", "model.tokenizer": "bytes", "train.precision": "fp32"}
    (text,) = archspan.generate(None, settings | {"generate.prompt": prompt, "generate.max_tokens": 30})
    assert prompt + text == tokenizer.decode(tokens, skip_special_tokens=True)

    prompts = ["O", "Once there was a very long prompt", "Two", prompt]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    batch = {"data.path": tmp_path / "prompts.txt", "ranks": 1, "generate": {"max_tokens": 8, "batch": 3}}
    for own, text in zip(prompts, archspan.generate(None, settings | batch), strict=True):
        tokens = reference.generate(**tokenizer(own, return_tensors="pt"), max_new_tokens=8, do_sample=False)[0]
        assert own + text == tokenizer.decode(tokens, skip_special_tokens=True)
