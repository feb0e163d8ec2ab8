"""How much memory a rank takes, and the choices that follow from it."""

import resource
import sys

import torch

from archspan.config.rules import Placement
from archspan.config.schema import Settings

RESERVE = 7 * 2**30  # a chunk of logits, one layer's backward pass, CUDA's and NCCL's own, and fragments


def peak_bytes(device: torch.device) -> int:
    """Allocated on a GPU; resident on CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def affordable_fp8_copies(placement: Placement, settings: Settings, device: torch.device) -> int:
    """How many orientations of the FP8 weights fit beside an estimate of the state and the activations."""
    if device.type != "cuda" or (settings.layout.shard == "full" and placement.shards > 1):
        return 2  # released weights take their copies with them
    model, layout = placement.model, placement.layout
    q, qkv = model.heads * model.head_dim, (model.heads + 2 * model.kv_heads) * model.head_dim
    matrices = model.layers * model.hidden * (qkv + q + 3 * model.intermediate) / (layout.tp * layout.pp)
    tables = 2 * model.vocabulary * model.hidden / layout.tp
    if settings.lora:
        state = 2 * tables  # a frozen matrix is stored as its first copy
    else:
        whole, sharded = (6, 12) if settings.optimizer.state == "fp32" else (4, 4)
        state = (matrices + tables) * (whole + sharded / placement.shards)

    kept = 2 * (2 * model.hidden + qkv + q + 2 * model.intermediate) + q
    cheap = 2 * model.hidden * layout.tp + model.intermediate + 2 * qkv
    per_row = {"none": kept + cheap, "selective": kept, "full": 2 * model.hidden}[settings.train.recompute]
    rows = (settings.train.micro_batch or 1) * settings.data.seq_len / (layout.tp * layout.cp)
    spare = torch.cuda.get_device_properties(device).total_memory - RESERVE - state - per_row * rows * model.layers
    return max(0, min(2, int(spare / matrices)))
