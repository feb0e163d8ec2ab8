"""A rank's memory, and the sizes of the passes that need no backward pass."""

import resource
import sys

import torch

from archspan.config.schema import OptimizerSettings
from archspan.models import Decoder

RESERVE = 7 * 2**30  # while generating: reading prompts, CUDA's own, and fragments
FORWARD_ROWS = {"cuda": 16384, "cpu": 2048}  # more in one pass gain nothing
SLOTS = {"cuda": 256, "cpu": 32}  # sequences that are generated at a time
MICROS_PER_STAGE = 4  # fewer leave a pipeline's bubble above a fifth
LONGEST_BF16_SUM = 128  # micro-batches; at 1,024 the later ones are rounded away, and a gradient is 10% short


def peak_bytes(device: torch.device) -> int:
    """Allocated on a GPU; resident on CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gradient_dtype(optimizer: OptimizerSettings, micros: float) -> torch.dtype:
    return torch.bfloat16 if optimizer.state == "bf16" and micros <= LONGEST_BF16_SUM else torch.float32


def default_slots(decoder: Decoder, positions: int, drafted: int, dtype: torch.dtype, device: torch.device) -> int:
    """The sequences to generate at a time, once the weights are loaded. Every layer is taken to be of both kinds."""
    if device.type != "cuda":
        return SLOTS["cpu"]
    sizes, mamba = decoder.sizes, decoder.sizes.mamba
    state = 4 * mamba.heads * mamba.head_dim * mamba.state * (drafted + 2) if mamba else 0
    slot = (sizes.layers + 1) * (2 * dtype.itemsize * positions * sizes.kv_heads * sizes.head_dim + state)
    slot += 16 * sizes.vocabulary * (drafted + 1)
    free = torch.cuda.get_device_properties(device).total_memory - RESERVE - torch.cuda.memory_allocated(device)
    return max(1, min(SLOTS["cuda"], free // slot))
