"""Small models to quantize, and ways to evaluate and to read them."""

import csv
import json
import random
from pathlib import Path

import torch

import archspan
from archspan.checkpoint.tensors import weight_files, whole_tensors
from tests.reference import save_reference
from tests.small import GRANITE_MOE, NEMOTRON_H, QWEN3, QWEN3_MOE, sentence, whole

SHALLOW = {"num_hidden_layers": 2, "initializer_range": 0.1, "max_position_embeddings": 512}
CONFIGS = {
    "dense": QWEN3 | SHALLOW,
    "deep": QWEN3,
    "llama": QWEN3 | SHALLOW | {"model_type": "llama", "hidden_size": 128, "tie_word_embeddings": False},
    "experts": QWEN3_MOE | SHALLOW | {"num_hidden_layers": 4, "mlp_only_layers": [1, 2]},
    "stacked": GRANITE_MOE | SHALLOW,
    "hybrid": NEMOTRON_H | SHALLOW | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
}
SCHEMES = {
    "nvfp4": {"format": "nvfp4"},
    "nvfp4-weights": {"format": "nvfp4", "activations": False},
    "fp8": {"format": "fp8"},
    "int4": {"format": "int4"},
}


def save_models(folder):
    for name, config in CONFIGS.items():
        save_reference(folder / name, config).bfloat16().save_pretrained(folder / name)
    return folder


def on_text(model, documents, **more):
    settings = {"model.path": model, "data.path": documents, "data.seq_len": 40, "ranks": 1, "train.precision": "fp32"}
    return settings | {key.replace("__", "."): value for key, value in more.items()}


def quantizing(model, documents, out, scheme="nvfp4", **more):
    return on_text(model, documents, out=out, quantize=SCHEMES[scheme] | {"samples": 21}, **more)


def quantize(*arguments, **more):
    return archspan.quantize(None, quantizing(*arguments, **more))


def perplexity(model, documents, **more):
    return archspan.eval(None, on_text(model, documents, eval__task="perplexity", **{"eval__limit": 24} | more))


def files_of(folder):
    return whole(whole_tensors(weight_files(Path(folder))))


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def same_bits(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.flatten().view(torch.uint8).equal(
        b.flatten().view(torch.uint8)
    )


def write_mmlu(folder, counts=(("anatomy", 7), ("world_religions", 1), ("college_physics", 5))):
    """13 questions of uneven length, which no number of ranks divides."""
    draw = random.Random(0)
    for subject, count in counts:
        for split, rows in (("dev", 2), ("test", count)):
            (folder / split).mkdir(parents=True, exist_ok=True)
            with (folder / split / f"{subject}_{split}.csv").open("w", newline="") as file:
                for _ in range(rows):
                    question = f' {sentence(draw, 9)},\n"{sentence(draw, 2)}"? '
                    choices = [sentence(draw, 2), "None", "1.0", "é"]
                    csv.writer(file, lineterminator="\n").writerow([question, *choices, draw.choice("ABCD")])
    return folder
