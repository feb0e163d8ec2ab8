"""Small models and data, and ways to read what a run wrote."""

import json
import random
import subprocess
import sys
from pathlib import Path

import torch

from archspan.checkpoint.model import find_checkpoint
from archspan.parallel.boxes import Box

GPU = torch.cuda.is_available()

QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 263,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": True,
    "initializer_range": 0.05,
}
# Sizes that 3 and 6 divide, with biases and a head of its own.
LLAMA = QWEN3 | {
    "model_type": "llama",
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "tie_word_embeddings": False,
    "attention_bias": True,
    "mlp_bias": True,
}
QWEN3_MOE = QWEN3 | {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "mlp_only_layers": [1],
    "router_aux_loss_coef": 0.1,
}
GRANITE_MOE = {key: value for key, value in QWEN3.items() if key != "head_dim"} | {
    "model_type": "granitemoe",
    "intermediate_size": 32,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.25,
}
NEMOTRON_H = QWEN3 | {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*-ME",
    "num_hidden_layers": 6,
    "tie_word_embeddings": False,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
}
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 16,
    "patch_size": 4,
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
WORDS = "the quick brown fox jumps over a lazy dog and then runs far away to sleep under green trees".split()  # noqa: SIM905


def sentence(draw, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def write_documents(path, count=120, seed=0):
    draw = random.Random(seed)
    path.write_text("".join(json.dumps({"text": sentence(draw, 14)}) + "\n" for _ in range(count)))
    return path


def run_settings(out, data, config=QWEN3, **more):
    """Keyword arguments are settings, with `__` for the dot."""
    return {
        "out": str(out),
        "ranks": 1,
        "model.config": config,
        "model.tokenizer": "bytes",
        "data.path": str(data),
        "data.seq_len": 40,
        "train.steps": 4,
        "train.global_batch": 7,
        "train.micro_batch": 2,
        "train.precision": "fp32",
        "optimizer.lr": 1e-3,
        "optimizer.warmup_steps": 2,
    } | {key.replace("__", "."): value for key, value in more.items()}


def command(verb, settings):
    def as_toml(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{json.dumps(key)}={as_toml(inner)}" for key, inner in value.items()) + "}"
        return "" if value is None else json.dumps(value)

    return [sys.executable, "-m", "archspan", verb, *(f"{key}={as_toml(value)}" for key, value in settings.items())]


def run_command(verb, settings, **options):
    return subprocess.run(command(verb, settings), capture_output=True, text=True, timeout=300, **options)


def metrics(out):
    return [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]


def column(out, key):
    return [line[key] for line in metrics(out) if key in line]


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(out).glob("checkpoints/*"))


def whole(tensors):
    return {name: tensors.read(Box.all_of(name, shape)).view(shape) for name, shape in tensors.shapes.items()}


def stored(path, kind="weights"):
    return whole(find_checkpoint(str(path), "path").tensors(kind))


def distance(actual, expected):
    """The norm of the difference, as a fraction of the expected norm."""
    actual, expected = (torch.as_tensor(x).detach().double().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def worst(actual, expected):
    """The largest distance of a named tensor. A key's bias is left out: softmax all but cancels its gradient."""
    assert actual.keys() == expected.keys()
    distances = [distance(actual[name], expected[name]) for name in expected if not name.endswith("k_proj.bias")]
    return torch.tensor(distances).max().item()
