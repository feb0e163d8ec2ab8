"""What a CloudAI test trains, as one of our recipes and its settings."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from archspan.cluster.cloudai_files import Choices, Keys


class Workload(NamedTuple):
    """With the defaults of Megatron-Bridge's performance scripts, which scale the batch with the GPUs."""

    recipe: str
    batch_per_gpu: int
    seq_len: int
    ep: int


WORKLOADS = {
    ("qwen", "qwen3_30b_a3b"): Workload("qwen3-30b-a3b", 64, 4096, 8),
    ("llama", "llama3_8b"): Workload("llama3-8b", 16, 8192, 1),
    ("nemotronh", "nemotron_3_nano"): Workload("nemotron-3-nano", 64, 8192, 8),
}
SIZES = ("tp", "pp", "cp", "vp", "ep")
PRECISIONS = {"bf16": "bf16", "fp8_cs": "fp8"}
# Each of cmd_args: its setting, its type, and what becomes of a value.
MAPPED: dict[str, tuple[str, type, Callable[[Any], Any]]] = {size: (f"layout.{size}", int, int) for size in SIZES} | {
    "use_megatron_fsdp": ("layout.shard", bool, lambda full: "full" if full else "optimizer"),
    "mb": ("train.micro_batch", int, int),
    "gb": ("train.global_batch", int, int),
    "max_steps": ("train.steps", int, int),
    "recompute_num_layers": ("train.recompute", int, lambda layers: "full" if layers else "none"),
    "recompute_modules": ("train.recompute", str, lambda modules: "selective" if modules else "none"),
    "seq_length": ("data.seq_len", int, int),
    "lr": ("optimizer.lr", float, float),
    "min_lr": ("optimizer.min_lr", float, float),
    "warmup_iters": ("optimizer.warmup_steps", int, int),
    "hidden_size": ("model.config.hidden_size", int, int),
    "num_layers": ("model.config.num_hidden_layers", int, int),
    "tokenizer_model": ("model.tokenizer", str, str),
    "save_interval": ("checkpoint.every", int, int),
    "most_recent_k": ("checkpoint.keep", int, int),
    "max_retries": ("cluster.max_restarts", int, int),
}


def training_of(test: Keys, gpus: int, steps: int) -> tuple[str, Choices]:
    """The default of `steps` is CloudAI's for a test in a file, and Megatron-Bridge's for one inside its scenario."""
    model = tuple(test.take(f"cmd_args.model_{part}_name", str).strip() for part in ("family", "recipe"))
    if model not in WORKLOADS:
        known = ", ".join(map("/".join, WORKLOADS))
        test.fail("cmd_args.model_recipe_name", f"{'/'.join(model)} has no recipe here; these have: {known}")
    workload = WORKLOADS[model]
    if workload.recipe == "nemotron-3-nano" and test.take("cmd_args.num_layers", int, None):
        test.refuse("cmd_args.num_layers", "a pattern gives its layers", "model.config.hybrid_override_pattern=ME*E")
    if "cmd_args.max_steps" not in test.left and steps == 10 and "train.steps" not in test.overridden:
        test.notes.append(
            f"{test.place('cmd_args.max_steps')} is 10 by default, so the report's 10 steps include the first, "
            "which compiles kernels. train.steps=20 leaves it out."
        )
    if workload.ep > 1:
        test.notes.append("Megatron-Bridge's benchmarks force an even load on the experts. Here the router decides.")
    choices: Choices = {
        "train.steps": [steps],
        "train.global_batch": [workload.batch_per_gpu * gpus],
        "data.seq_len": [workload.seq_len],
        "optimizer.warmup_steps": [10],
        "checkpoint.save": [bool({"cmd_args.save_interval", "cmd_args.save_dir"} & test.left.keys())],
    }
    if (dtype := test.take("cmd_args.compute_dtype", str, "bf16")) in PRECISIONS:
        choices["train.precision"] = [PRECISIONS[dtype]]
    else:
        why = f"archspan trains in {' and '.join(PRECISIONS)}, and {dtype} rounds differently"
        test.refuse("cmd_args.compute_dtype", why, "train.precision=fp8")
    for name, (setting, kind, convert) in MAPPED.items():
        if values := test.values(f"cmd_args.{name}", kind):
            choices[setting] = test.checked(f"cmd_args.{name}", setting, [convert(value) for value in values])
    if not any(key.startswith("layout.") for key in choices):
        return workload.recipe, choices | {"layout.auto": [True]}
    # Every size is stated, because the recipe's own layout is for one number of GPUs.
    ep = math.gcd(workload.ep, *(gpus // pp for pp in choices.get("layout.pp", [1])))
    return workload.recipe, {f"layout.{size}": [1] for size in SIZES} | {"layout.ep": [ep]} | choices
