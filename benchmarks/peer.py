"""The fastest peers: transformers' model, with each block and the head with its loss compiled, as torchtitan does it.

    python benchmarks/peer.py [CONFIG] [key=value ...]

It takes archspan's settings and samples, and writes `out/metrics.jsonl`. Weights and optimizer state are in bf16.
`train.precision=fp8` adds torchao's FP8, and `lora.rank` adds PEFT. Nemotron-H needs mamba_ssm's Triton kernels.
"""

import inspect
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from archspan.config.load import load_settings, parse_overrides
from archspan.jobs.inputs import open_inputs, resolved_course


def use_mamba_ssm():
    """Its Triton scan. The convolution and the norm are compiled, as its own need an extension in CUDA C++."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
    from transformers.models.nemotron_h import modeling_nemotron_h

    taken = inspect.signature(mamba_chunk_scan_combined).parameters

    @torch.compiler.disable
    def scan(*arguments, **options):
        return mamba_chunk_scan_combined(*arguments, **{key: options[key] for key in options.keys() & taken.keys()})

    modeling_nemotron_h.mamba2_chunk_scan = scan
    modeling_nemotron_h.mamba2_split_conv1d_scan_combined = lambda *_, **__: None


def build(settings, config, attention):
    if config.model_type == "nemotron_h":
        use_mamba_ssm()
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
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


def tensors(samples, packed):
    """Tokens, targets, and what else the model takes. Packed documents get flex attention, as in torchtitan."""
    tokens, targets = torch.from_numpy(np.stack([(s.tokens, s.targets) for s in samples], 1)).long().cuda()
    if not packed:
        return tokens, targets, {}
    positions = torch.from_numpy(np.stack([np.concatenate([np.arange(n) for n in s.lengths]) for s in samples])).cuda()
    return tokens, targets, {"position_ids": positions, "attention_mask": within_documents((positions == 0).cumsum(1))}


@torch.compile(dynamic=False)
def within_documents(document):
    def visible(sample, head, query, key):
        return (key <= query) & (document[sample, query] == document[sample, key])

    return create_block_mask(visible, len(document), None, document.shape[1], document.shape[1], document.device)


def train(settings):
    inputs, packed = open_inputs(settings), bool(settings.data.isolate_documents)
    course, stream, validation = resolved_course(inputs), inputs.data.stream(), inputs.data.validation
    options, run = course.settings.optimizer, course.settings.train
    torch.manual_seed(settings.seed)
    model = build(settings, inputs.model.decoder.config, "flex_attention" if packed else "sdpa")
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in learning if (w.ndim > 1) == decays], "weight_decay": options.weight_decay * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=options.betas, eps=options.eps, fused=True)

    @torch.compile(dynamic=False)
    def head_loss(hidden, targets):
        return cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten(), reduction="sum")

    def mean_loss(samples, learns):
        loss, count = 0, sum(int((sample.targets >= 0).sum()) for sample in samples)
        passes = [tensors(samples[i : i + run.micro_batch], packed) for i in range(0, len(samples), run.micro_batch)]
        for tokens, targets, rest in passes:
            part = head_loss(model.model(tokens, use_cache=False, **rest).last_hidden_state, targets) / count
            if learns:
                part.backward()
            loss += part.detach()
        return loss

    Path(settings.out).mkdir(parents=True, exist_ok=True)
    clock, seen = time.perf_counter(), 0
    with (Path(settings.out) / "metrics.jsonl").open("w") as metrics:
        for step, numbers in enumerate(course.batches(0, 0), 1):
            samples = [stream[number] for number in numbers]
            loss, tokens = mean_loss(samples, learns=True), sum(len(sample.tokens) for sample in samples)
            torch.nn.utils.clip_grad_norm_(learning, options.clip)
            for group in optimizer.param_groups:
                group["lr"] = course.lr(step, numbers.stop)
            optimizer.step()
            optimizer.zero_grad()
            line = {"step": step, "loss": loss.item(), "peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30}
            start, clock, seen = clock, time.perf_counter(), seen + tokens
            line |= {"tokens": seen, "step_time": clock - start, "tokens_per_s": tokens / (clock - start)}
            if validation and (step % run.validate_every == 0 or step == course.last_step(0, 0)):
                count = min(len(validation), run.validation_samples)
                held_out = [validation[index * len(validation) // count] for index in range(count)]
                line["val_loss"], clock = mean_loss(held_out, learns=False).item(), time.perf_counter()
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        train(load_settings(sys.argv[1], parse_overrides(sys.argv[2:])))
