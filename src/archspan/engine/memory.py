"""How much memory a rank takes, and the defaults that follow from it."""

import resource
import sys
from typing import NamedTuple

import torch

from archspan.config.rules import Placement
from archspan.config.schema import Settings

RESERVE = 7 * 2**30  # a chunk of logits, one layer's backward pass, CUDA's and NCCL's own, and fragments
ENOUGH_ROWS = {"cuda": 32768, "cpu": 4096}  # more in one pass gain nothing
MICROS_PER_STAGE = 4  # fewer leave a pipeline's bubble above a fifth
LONGEST_BF16_SUM = 128  # micro-batches; at 1,024 the later ones are rounded away, and a gradient is 10% short


class Needs(NamedTuple):
    """An estimate, in bytes, for the fullest rank."""

    state: float
    fp8_copy: float  # of the weights, in one orientation
    sequence: float  # the activations that each sequence of a micro-batch adds


def peak_bytes(device: torch.device) -> int:
    """Allocated on a GPU; resident on CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def capacity(device: torch.device) -> float:
    """The bytes to plan with. On CPU no choice is made by memory."""
    return torch.cuda.get_device_properties(device).total_memory - RESERVE if device.type == "cuda" else torch.inf


def gradient_dtype(settings: Settings, dp: int) -> torch.dtype:
    micros = settings.train.global_batch / (dp * (settings.train.micro_batch or 1))
    return torch.bfloat16 if settings.optimizer.state == "bf16" and micros <= LONGEST_BF16_SUM else torch.float32


def estimate(placement: Placement, settings: Settings) -> Needs:
    model, layout, train = placement.model, placement.layout, settings.train
    q, qkv = model.heads * model.head_dim, (model.heads + 2 * model.kv_heads) * model.head_dim
    matrices = model.layers * model.hidden * (qkv + q + 3 * model.intermediate) / (layout.tp * layout.pp)
    tables = (2 if layout.pp == 1 else 1) * model.vocabulary * model.hidden / layout.tp
    fp8, size = train.precision == "fp8", 4 if train.precision == "fp32" else 2
    released = layout.shard == "full" and placement.shards > 1

    if settings.lora:  # in FP8, a frozen matrix is stored as its first copy
        whole, sharded = size * tables + (0 if fp8 else size * matrices), 0.0
    else:
        state = 4 if settings.optimizer.state == "fp32" else 2
        whole = (size + gradient_dtype(settings, placement.dp).itemsize) * (matrices + tables)
        sharded = (2 + (state != size)) * state * (matrices + tables)
    if released:  # one table and its gradient, and two layers, are whole at a time
        whole, sharded = (size + 4) * (tables + 2 * matrices * layout.pp / model.layers), whole + sharded

    kept = size * (2 * model.hidden + qkv + q + 2 * model.intermediate) + fp8 * q
    cheap = (1 if fp8 else size) * (2 * model.hidden * layout.tp + model.intermediate) + size * qkv
    per_row = {"none": kept + cheap, "selective": kept, "full": size * model.hidden + (kept + cheap) / model.layers}
    in_flight = model.layers * (1 + (layout.vp > 1) / layout.vp)  # the first stage holds a model's worth of layers
    sequence = per_row[train.recompute] * in_flight * settings.data.seq_len / (layout.tp * layout.cp)
    return Needs(whole + sharded / placement.shards, matrices * (fp8 and not released), sequence)


def default_micro_batch(placement: Placement, settings: Settings, device: torch.device) -> int:
    """The largest that is of use and that fits, with a tenth to spare."""
    layout, needs = placement.layout, estimate(placement, settings)
    share = -(-settings.train.global_batch // placement.dp)
    limits = (
        share / (MICROS_PER_STAGE * layout.pp if layout.pp > 1 else 1),
        ENOUGH_ROWS[device.type] * layout.tp * layout.cp / settings.data.seq_len,
        (capacity(device) - needs.state - 2 * needs.fp8_copy) / (1.1 * needs.sequence),
    )
    return max(1, int(min(limits)))


def default_fp8_copies(placement: Placement, settings: Settings, device: torch.device) -> int:
    needs = estimate(placement, settings)
    spare = capacity(device) - needs.state - (settings.train.micro_batch or 1) * needs.sequence
    return next((copies for copies in (2, 1) if copies * needs.fp8_copy <= spare), 0)
