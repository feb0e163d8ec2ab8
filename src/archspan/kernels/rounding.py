"""Rounding to the few values of a narrow number format, held in a wider one."""

from typing import NamedTuple

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel

BLOCK = 16  # columns that share a scale in NVFP4


class Grid(NamedTuple):
    mantissa: int  # bits
    normal: float  # the smallest normal value; below it the spacing stays the same
    low: float
    high: float


FP4, FP8, INT4 = Grid(1, 1.0, -6.0, 6.0), Grid(3, 2.0**-6, -448.0, 448.0), Grid(3, 8.0, -8.0, 7.0)
SMALLEST_FP8 = 2.0**-9


def snapped(x: Tensor, grid: Grid) -> Tensor:
    """The nearest values of the grid, for `x` in fp32. Ties go to the even one."""
    x = x.clamp(grid.low, grid.high)
    spacing = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=grid.normal).mul_(2.0**-grid.mantissa)
    return x.div_(spacing).round_().mul_(spacing)


@kernel
def rounded(x: Tensor, scales: Tensor, grid: Grid, by_block: bool) -> Tensor:
    """`x` [T, K] as multiples of its scales [T or 1, G], each for K / G columns.

    With `by_block`, each 16 columns have a further scale in FP8, taken from their largest value.
    """
    values, steps = x.float().unflatten(1, (scales.shape[1], -1)), scales[:, :, None]
    if by_block:
        values = values.view(len(x), -1, BLOCK)
        largest = values.abs().amax(2, keepdim=True)
        steps = snapped(largest / (grid.high * steps), FP8).clamp_(min=SMALLEST_FP8).mul_(steps)
    return snapped(values / steps, grid).mul_(steps).view(x.shape).to(x.dtype)


def rounded_backward(grad: Tensor, x: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    """Of `rounded` by block, with each value's error held at its share of its block's largest value."""
    values, grads, errors = (own.unflatten(1, (-1, BLOCK)) for own in (x, grad, rounded(x, scales, grid, True) - x))
    place = values.abs().argmax(2, keepdim=True)
    largest, pull = values.gather(2, place), (grads * errors).sum(2, keepdim=True)
    return grads.scatter_add(2, place, pull / largest.where(largest != 0, 1)).flatten(1)


@kernel
def sweep(columns: Tensor, steps: Tensor, factor: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """GPTQ on up to 16 columns [M, B, N] of M matrices: each is rounded in turn, and those after it take its error.

    `steps` are like `columns`, and `factor` [M, B, B] is upper triangular. Gives the codes, and the errors over the
    factor's diagonal.
    """
    errors, codes = columns.clone(), torch.empty_like(columns)
    for i in range(columns.shape[1]):
        codes[:, i] = snapped(errors[:, i] / steps[:, i], grid)
        own = errors[:, i].addcmul_(codes[:, i], steps[:, i], value=-1).div_(factor[:, i, i, None])
        errors[:, i + 1 :].addcmul_(factor[:, i, i + 1 :, None], own[:, None], value=-1)
    return codes, errors
