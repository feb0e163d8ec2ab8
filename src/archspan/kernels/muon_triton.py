"""The Triton twins of `muon.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.noise import Noise
from archspan.kernels.noise_triton import CHANGING, launch, own_tile, rounded_for


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: float) -> tl.tensor:
    """Rounded as in PyTorch, since the iteration in bf16 amplifies a difference in the last bit."""
    return tl.where(weight < 0.5, tl.fma(end - start, weight, start), tl.fma(start - end, 1 - weight, end))


@triton.jit(do_not_specialize=CHANGING)
def _muon_direction(
    grad: tl.tensor, mean: tl.tensor, out: tl.tensor, clip: tl.tensor, beta: float, rate: float,
    keys: tl.tensor, step: int, rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, bits = own_tile(keys, step, rows, columns, ROWS, COLUMNS)
    factor = tl.load(clip)
    clipped = tl.load(grad + at, inside).to(tl.float32) * factor
    moved = _lerp(tl.load(mean + at, inside).to(tl.float32), clipped, rate)
    tl.store(out + at, _lerp(clipped, moved, beta), inside)
    if factor == factor:
        tl.store(mean + at, rounded_for(mean, moved, bits >> 16), inside)


def muon_direction(grad: Tensor, mean: Tensor, clip: Tensor, beta: float, noise: Noise, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(grad, dtype=dtype)
    launch(_muon_direction, grad, noise, grad, mean, out, clip, beta, 1 - beta)
    return out


@triton.jit(do_not_specialize=CHANGING)
def _muon_update(
    master: tl.tensor, change: tl.tensor, copy: tl.tensor, clip: tl.tensor, keep: float, size: float,
    keys: tl.tensor, step: int, rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, bits = own_tile(keys, step, rows, columns, ROWS, COLUMNS)
    factor, kept = tl.load(clip), tl.load(master + at, inside).to(tl.float32) * keep
    new_master = rounded_for(master, kept - tl.load(change + at, inside).to(tl.float32) * size, bits)
    if factor == factor:
        tl.store(master + at, new_master, inside)
        if copy is not None:
            tl.store(copy + at, new_master, inside)


def muon_update(
    master: Tensor, change: Tensor, copy: Tensor | None, clip: Tensor, keep: float, size: float, noise: Noise
) -> None:
    launch(_muon_update, master, noise, master, change.contiguous(), copy, clip, keep, size)
