"""The Triton twins of `adamw.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.adamw import AdamStep
from archspan.kernels.noise import Noise
from archspan.kernels.noise_triton import CHANGING, launch, own_tile, rounded_for
from archspan.kernels.tiles import blocks


@triton.jit
def _sum_of_squares(flat: tl.tensor, sums: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(flat + at, at < size, 0.0).to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(values * values).to(tl.float64))


def sum_of_squares(flat: Tensor) -> Tensor:
    sums = flat.new_empty(blocks(len(flat), 16384), dtype=torch.float64)
    _sum_of_squares[(len(sums),)](flat, sums, len(flat), 16384, num_warps=8)
    return sums.sum()


@triton.jit(do_not_specialize=CHANGING)
def _adamw(
    master: tl.tensor, grad: tl.tensor, mean: tl.tensor, square: tl.tensor, copy: tl.tensor,
    clip: tl.tensor, keep: float, size: float, correction: float, rate1: float, rate2: float, eps: float,
    keys: tl.tensor, step: int, rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, bits = own_tile(keys, step, rows, columns, ROWS, COLUMNS)
    factor = tl.load(clip)
    clipped = tl.load(grad + at, inside).to(tl.float32) * factor
    new_mean = tl.load(mean + at, inside).to(tl.float32)
    new_square = tl.load(square + at, inside).to(tl.float32)
    new_master = tl.load(master + at, inside).to(tl.float32)
    new_mean += (clipped - new_mean) * rate1
    new_square += (clipped * clipped - new_square) * rate2
    new_master = new_master * keep - size * new_mean / (tl.sqrt(new_square * correction) + eps)
    new_master = rounded_for(master, new_master, bits)
    new_mean, new_square = rounded_for(mean, new_mean, bits >> 16), rounded_for(square, new_square, bits >> 16)
    if factor == factor:
        tl.store(master + at, new_master, inside)
        tl.store(mean + at, new_mean, inside)
        tl.store(square + at, new_square, inside)
        if copy is not None:
            tl.store(copy + at, new_master, inside)


def adamw(
    master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, copy: Tensor | None, step: AdamStep, noise: Noise
) -> None:
    launch(
        _adamw, master, noise, master, grad, mean, square, copy,
        step.clip, step.keep, step.size, step.correction, 1 - step.beta1, 1 - step.beta2, step.eps,
    )  # fmt: skip
