"""The Triton twins of `rounding.py`. Divisions are exact, since a last bit can decide a tie."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.rounding import BLOCK, Grid
from archspan.kernels.tiles import blocks

ROUNDED = {"GROUPS": 128, "num_warps": 4}
SWEEP = {"ROWS": 128, "num_warps": 4}


@triton.jit
def _snapped(
    x: tl.tensor, MANTISSA: tl.constexpr, NORMAL: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr
) -> tl.tensor:
    size = tl.abs(tl.where(x < LOW, LOW, tl.where(x > HIGH, HIGH, x)))
    power = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large = tl.maximum(power, NORMAL) * 2.0 ** (23 - MANTISSA)  # a sum with it keeps only the grid's bits
    return (size + large - large) * tl.where(x < 0, -1.0, 1.0)


@triton.jit
def _rounded(
    x: tl.tensor, scales: tl.tensor, out: tl.tensor, width: int, scales_stride: int, sharing: int,
    MANTISSA: tl.constexpr, NORMAL: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr, BY_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tl.program_id(0).to(tl.int64), (tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]) * BLOCK
    column = first + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    steps = tl.load(scales + row * scales_stride + first // sharing, first < width, 1.0)
    if BY_BLOCK:
        largest = tl.max(tl.abs(values), 1, keep_dims=True)
        steps *= tl.maximum(_snapped(tl.div_rn(largest, HIGH * steps), 3, 2.0**-6, -448.0, 448.0), 2.0**-9)
    values = _snapped(tl.div_rn(values, steps), MANTISSA, NORMAL, LOW, HIGH) * steps
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), column < width)


def rounded(x: Tensor, scales: Tensor, grid: Grid, by_block: bool) -> Tensor:
    x, scales, (rows, width) = x.contiguous(), scales.contiguous().expand(len(x), -1), x.shape
    out = torch.empty_like(x)
    _rounded[rows, blocks(width, ROUNDED["GROUPS"] * BLOCK)](
        x, scales, out, width, scales.stride(0), width // scales.shape[1], *grid, by_block, BLOCK, **ROUNDED
    )
    return out


@triton.jit
def _sweep(
    columns: tl.tensor, steps: tl.tensor, factor: tl.tensor, codes: tl.tensor, errors: tl.tensor,
    count: int, rows: int,
    MANTISSA: tl.constexpr, NORMAL: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    matrix, row = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    column, inside = tl.arange(0, BLOCK)[:, None], row < rows
    values = tl.load(columns + (matrix * count + column) * rows + row, inside & (column < count), 0.0)
    for i in range(count):
        own, onto = tl.sum(tl.where(column == i, values, 0.0), 0, keep_dims=True), factor + (matrix * count + i) * count
        place = (matrix * count + i) * rows + row
        step = tl.load(steps + place, inside, 1.0)
        code = _snapped(tl.div_rn(own, step), MANTISSA, NORMAL, LOW, HIGH)
        error = (own - code * step) / tl.load(onto + i)
        values -= tl.load(onto + column, column < count, 0.0) * error
        tl.store(codes + place, code, inside)
        tl.store(errors + place, error, inside)


def sweep(columns: Tensor, steps: Tensor, factor: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    matrices, count, rows = columns.shape
    codes, errors = columns.new_empty(2, matrices, count, rows)
    _sweep[matrices, blocks(rows, SWEEP["ROWS"])](
        columns.contiguous(), steps.contiguous(), factor.contiguous(), codes, errors, count, rows,
        *grid, BLOCK, **SWEEP,
    )  # fmt: skip
    return codes, errors
