"""The fastest peers: transformers' model, with each block and the head with its loss compiled, as torchtitan does it.

    python benchmarks/peer.py [CONFIG] [key=value ...]

It takes archspan's settings and samples, and writes `out/metrics.jsonl`. Weights and optimizer state are in bf16.
`train.precision=fp8` adds torchao's FP8, and `lora.rank` adds PEFT.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from archspan.config.load import load_settings, parse_overrides
from archspan.jobs.inputs import open_inputs, resolved_course


def build(settings, config):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    if settings.lora:
        from peft import LoraConfig, get_peft_model

        adapter = LoraConfig(r=settings.lora.rank, lora_alpha=2 * settings.lora.rank, target_modules="all-linear")
        get_peft_model(model, adapter, autocast_adapter_dtype=False)
    if settings.train.precision == "fp8":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model.layers)
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    return model.train()


def train(settings):
    inputs = open_inputs(settings)
    course, stream = resolved_course(inputs), inputs.data.stream()
    options, micro_batch = course.settings.optimizer, course.settings.train.micro_batch
    torch.manual_seed(settings.seed)
    model = build(settings, inputs.model.decoder.config)
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in learning if (w.ndim > 1) == decays], "weight_decay": options.weight_decay * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=True)

    @torch.compile(dynamic=False)
    def head_loss(hidden, targets):
        return cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten(), reduction="sum")

    Path(settings.out).mkdir(parents=True, exist_ok=True)
    clock = time.perf_counter()
    with (Path(settings.out) / "metrics.jsonl").open("w") as metrics:
        for step, numbers in enumerate(course.batches(0, 0), 1):
            samples = [stream[number] for number in numbers]
            tokens, targets = (
                torch.from_numpy(np.stack([getattr(s, key) for s in samples])).cuda() for key in ("tokens", "targets")
            )
            loss = 0
            for own, wanted in zip(tokens.split(micro_batch), targets.split(micro_batch), strict=True):
                part = head_loss(model.model(own, use_cache=False).last_hidden_state, wanted) / targets.numel()
                part.backward()
                loss += part.detach()
            torch.nn.utils.clip_grad_norm_(learning, options.clip)
            for group in optimizer.param_groups:
                group["lr"] = course.lr(step, numbers.stop)
            optimizer.step()
            optimizer.zero_grad()
            line = {"step": step, "loss": loss.item(), "peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30}
            start, clock = clock, time.perf_counter()
            line |= {"step_time": clock - start, "tokens_per_s": tokens.numel() / (clock - start)}
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        train(load_settings(sys.argv[1], parse_overrides(sys.argv[2:])))
