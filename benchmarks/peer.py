"""The fastest peers: transformers' model, with each block and the head with its loss compiled, as torchtitan does it.

    python benchmarks/peer.py [CONFIG] [key=value ...]

It takes archspan's settings and samples, and writes `out/metrics.jsonl`. Weights and optimizer state are in bf16.
`train.precision=fp8` adds torchao's FP8, and `lora.rank` adds PEFT. Nemotron-H needs mamba_ssm's Triton kernels.

A LLaVA, with one image a conversation, gets the same conversations unpacked, grouped by length and padded. A pass has
about the tokens of `train.micro_batch` samples. It skips the encoder's unused layers and all logits but the answers',
and every shape is run once before the clock starts.
"""

import inspect
import json
import math
import sys
import time
from collections.abc import Callable
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from speed import WARM_UP
from torch._dynamo import maybe_mark_dynamic
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from archspan.config.load import load_settings, parse_overrides
from archspan.jobs.inputs import open_inputs, resolved_course

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORKERS = 8 if DEVICE == "cuda" else 1
MULTIPLE = 16  # of a padded length, as FP8 needs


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


def module_of(name):
    return "vision" if "vision_tower" in name else "projector" if "multi_modal_projector" in name else "language"


def build(settings, config, attention):
    if config.model_type == "nemotron_h":
        use_mamba_ssm()
    llava = config.model_type == "llava"
    with torch.device(DEVICE):
        kind = AutoModelForImageTextToText if llava else AutoModelForCausalLM
        model = kind.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    layers, encoder = model.model.language_model.layers if llava else model.model.layers, []
    if llava:
        encoder = model.model.vision_tower.encoder.layers
        del encoder[config.vision_feature_layer % (len(encoder) + 1) :]
    for name, weight in model.named_parameters():
        if module_of(name) in settings.frozen:
            weight.requires_grad = False
    if settings.lora:
        from peft import LoraConfig, get_peft_model

        adapter = LoraConfig(r=settings.lora.rank, lora_alpha=2 * settings.lora.rank, target_modules="all-linear")
        get_peft_model(model, adapter, autocast_adapter_dtype=False)
    if settings.train.precision == "fp8":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(layers)
    for layer in (*layers, *encoder):
        layer.compile(dynamic=False)
    return model.train()


def tensors(samples, packed):
    """Tokens, targets, and what else the model takes. Packed documents get flex attention, as in torchtitan."""
    tokens, targets = torch.from_numpy(np.stack([(s.tokens, s.targets) for s in samples], 1)).long().to(DEVICE)
    if not packed:
        return tokens, targets, {}
    positions = np.stack([np.concatenate([np.arange(n) for n in s.lengths]) for s in samples])
    positions = torch.from_numpy(positions).to(DEVICE)
    return tokens, targets, {"position_ids": positions, "attention_mask": within_documents((positions == 0).cumsum(1))}


@torch.compile(dynamic=False)
def within_documents(document):
    def visible(sample, head, query, key):
        return (key <= query) & (document[sample, query] == document[sample, key])

    return create_block_mask(visible, len(document), None, document.shape[1], document.shape[1], document.device)


class Row(NamedTuple):
    """A conversation."""

    tokens: np.ndarray
    targets: np.ndarray
    places: np.ndarray  # of its image's tokens
    pixels: Callable[[], np.ndarray]  # decodes the image, and puts it through transformers' processor


def unpacked(sample):
    for (start, end), image in zip(pairwise(accumulate(sample.lengths, initial=0)), sample.images, strict=True):
        yield Row(sample.tokens[start:end], sample.targets[start:end], np.array(image.spans[0]) - start, image.pixels)


def grouped_by_length(steps, passes):
    """Regroups the conversations of some steps into `passes` for each, of equal tokens, from short ones to long."""
    rows = sorted(chain(*map(unpacked, chain(*steps))), key=lambda row: len(row.tokens))
    ends, count = np.cumsum([len(row.tokens) for row in rows]), len(steps) * passes
    bounds = np.searchsorted(ends, np.linspace(0, ends[-1], count + 1), "right")
    return [[rows[bounds[n] : bounds[n + 1]] for n in range(step, count, len(steps))] for step in range(len(steps))]


def shape_of(rows):
    return len(rows), math.ceil(max(len(row.tokens) for row in rows) / MULTIPLE) * MULTIPLE


class Padded:
    """A pass. It leaves a worker as arrays, since tensors would need more of /dev/shm than a container may have."""

    def __init__(self, rows, decode=True):
        tokens, targets = np.zeros(shape_of(rows), np.int64), np.full(shape_of(rows), -1)
        for number, row in enumerate(rows):
            tokens[number, : len(row.tokens)], targets[number, : len(row.tokens)] = row.tokens, row.targets
        places = [number * tokens.shape[1] + row.places for number, row in enumerate(rows)]
        pixels = [row.pixels() for row in rows] if decode else [rows[0].pixels()] * len(rows)
        answers = np.flatnonzero(targets >= 0)
        self.parts = tokens, np.concatenate(pixels), np.concatenate(places), answers, targets.ravel()[answers]

    def pin_memory(self):
        self.parts = [torch.from_numpy(part).pin_memory() for part in self.parts]
        return self


def varying(tensor, *dimensions):
    """One compiled graph serves all sizes of these. The tensor is no view, or its base's sizes would count too."""
    maybe_mark_dynamic(tensor, dimensions)
    return tensor


def answer_rows(llava, padded, depth=None):
    """The hidden states that have a target, and those. It is the model's forward pass without its waits for the GPU.

    The padding is on the right, where causal attention needs no mask for it.
    """
    tokens, pixels, places, answers, targets = (torch.as_tensor(p).to(DEVICE, non_blocking=True) for p in padded.parts)
    vision, language = llava.vision_tower, llava.language_model
    patches = vision.pre_layrnorm(vision.embeddings(pixels))
    for layer in vision.encoder.layers[:depth]:
        patches = layer(varying(patches, 0), None)
    features, hidden = llava.multi_modal_projector(patches[:, 1:]), language.embed_tokens(tokens)
    hidden = hidden.flatten(0, 1).index_copy(0, places, features.flatten(0, 1)).view_as(hidden).clone()
    turns = language.rotary_emb(hidden, torch.arange(tokens.shape[1], device=DEVICE)[None])
    for layer in language.layers[:depth]:
        hidden = layer(varying(hidden, 0, 1), position_embeddings=tuple(varying(turn, 1) for turn in turns))
    hidden = language.norm(hidden.flatten(0, 1).index_select(0, answers))
    return varying(hidden[None].clone(), 1), varying(targets, 0)


def llava_steps(model, head_loss, steps, micro_batch):
    """Warms up, and returns an iterator that computes a step's gradient. The timed steps keep their own images."""
    passes = math.ceil(len(steps[0]) / micro_batch)
    steps = [step for own in (steps[:WARM_UP], steps[WARM_UP:]) if own for step in grouped_by_length(own, passes)]
    Padded(steps[0][0][:1])  # imports the processor before the workers fork
    options = {"num_workers": WORKERS, "pin_memory": DEVICE == "cuda"}
    loader = iter(DataLoader([*chain(*steps)], batch_size=None, collate_fn=Padded, **options))
    for rows in {shape_of(rows): rows for rows in chain(*steps)}.values():  # cuDNN makes a plan for each
        head_loss(*answer_rows(model.model, Padded(rows, decode=False), depth=2)).backward()
    model.zero_grad()

    def gradient(step):
        rows, start = [*chain(*step)], time.perf_counter()
        batches, wait = [*islice(loader, passes)], time.perf_counter() - start
        loss, count = 0, sum(int((row.targets >= 0).sum()) for row in rows)
        for padded in batches:
            part = head_loss(*answer_rows(model.model, padded)) / count
            part.backward()
            loss += part.detach()
        tokens, room = sum(len(row.tokens) for row in rows), sum(math.prod(shape_of(own)) for own in step)
        return loss, tokens, {"images": len(rows), "data_wait": wait, "padding": 1 - tokens / room}

    return map(gradient, steps)


def train(settings):
    inputs, packed = open_inputs(settings), bool(settings.data.isolate_documents)
    course, stream, validation = resolved_course(inputs), inputs.data.stream(), inputs.data.validation
    options, run = course.settings.optimizer, course.settings.train
    vision = inputs.model.decoder.vision
    torch.manual_seed(settings.seed)
    model = build(settings, (vision or inputs.model.decoder).config, "flex_attention" if packed else "sdpa")
    learning, kinds = [weight for weight in model.parameters() if weight.requires_grad], {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            kinds.setdefault((module_of(name), weight.ndim > 1), []).append(weight)
    groups = [
        {"params": weights, "weight_decay": options.weight_decay * decays, "share": options.relative_lr(module)}
        for (module, decays), weights in kinds.items()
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

    def text_gradient(numbers):
        samples = [stream[number] for number in numbers]
        return mean_loss(samples, learns=True), sum(len(sample.tokens) for sample in samples), {}

    batches = [*course.batches(0, 0)]
    if vision:
        steps = [[stream[number] for number in numbers] for numbers in batches]
        gradients = llava_steps(model, head_loss, steps, run.micro_batch)
    else:
        gradients = map(text_gradient, batches)

    Path(settings.out).mkdir(parents=True, exist_ok=True)
    clock, seen = time.perf_counter(), 0
    with (Path(settings.out) / "metrics.jsonl").open("w") as metrics:
        for step, numbers in enumerate(batches, 1):
            loss, tokens, figures = next(gradients)
            torch.nn.utils.clip_grad_norm_(learning, options.clip)
            for group in optimizer.param_groups:
                group["lr"] = course.lr(step, numbers.stop) * group["share"]
            optimizer.step()
            optimizer.zero_grad()
            line = {"step": step, "loss": loss.item(), "peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30}
            start, clock, seen = clock, time.perf_counter(), seen + tokens
            line |= {"tokens": seen, "step_time": clock - start, "tokens_per_s": tokens / (clock - start)} | figures
            if validation and (step % run.validate_every == 0 or step == course.last_step(0, 0)):
                count = min(len(validation), run.validation_samples)
                held_out = [validation[index * len(validation) // count] for index in range(count)]
                line["val_loss"], clock = mean_loss(held_out, learns=False).item(), time.perf_counter()
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        train(load_settings(sys.argv[1], parse_overrides(sys.argv[2:])))
