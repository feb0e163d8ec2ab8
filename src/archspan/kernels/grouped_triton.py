"""The Triton twins of `grouped.py`. On Hopper, FP8 goes to the kernels in Gluon instead."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.dispatch import is_hopper
from archspan.kernels.fp8 import Fp8, values_and_scales
from archspan.kernels.grouped import Segments
from archspan.kernels.matmul_hopper import multiply
from archspan.kernels.outer_hopper import multiply_transposed
from archspan.kernels.tiles import blocks, power_of_two

PRODUCT = {"widest": 128, "num_warps": 4, "num_stages": 3}
OUTER = {"widest": 128, "num_warps": 4, "num_stages": 3}
DEPTH_BYTES = 128


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    return tl.dot(a, b, sums)


@triton.jit
def _grouped_matmul(
    x: tl.tensor, x_scales: tl.tensor, weights: tl.tensor, scale: tl.tensor, owners: tl.tensor, out: tl.tensor,
    experts: int, by_expert: int, BY_COLUMN: tl.constexpr, BY_DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, EXACT: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    tile, left = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS), tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS
    row, column = tile.to(tl.int64) * 128 + tl.arange(0, 128)[:, None], left + tl.arange(0, COLUMNS)[None, :]
    expert, sums = tl.load(owners + tile), tl.zeros([128, COLUMNS], tl.float32)
    own = weights + expert.to(tl.int64) * by_expert + column.to(tl.int64) * BY_COLUMN
    for start in range(0, tl.where(expert < experts, DEPTH, 0), STEP):
        inner = start + tl.arange(0, STEP)
        a = tl.load(x + row * DEPTH + inner[None, :], inner[None, :] < DEPTH, 0.0)
        b = tl.load(own + inner[:, None].to(tl.int64) * BY_DEPTH, (inner[:, None] < DEPTH) & (column < WIDTH), 0.0)
        sums = dot(a if a.dtype == b.dtype else a.to(tl.float32).to(b.dtype), b, sums, EXACT)
    if x_scales is not None:
        sums *= tl.load(x_scales + row)
    if scale is not None:
        sums *= tl.load(scale)
    tl.store(out + row * WIDTH + column, sums, column < WIDTH)


def grouped_matmul(x: Tensor, weights: Tensor, scale: Tensor | None, segments: Segments) -> Tensor:
    if isinstance(x, Fp8) and scale is not None and is_hopper(x.device):
        return multiply(x.bits, weights, x.scale, scale, None, segments.owners)
    (values, scales), (experts, width, depth) = values_and_scales(x), weights.shape
    out, (columns,), options = values.new_empty(len(x), width, dtype=x.dtype), *_tiles(x, PRODUCT, width)
    _grouped_matmul[(len(segments.owners) * blocks(width, columns),)](
        values, scales, weights, scale, segments.owners, out, experts, *weights.stride(), width, depth,
        is_exact(x), columns, DEPTH_BYTES // weights.element_size(), **options,
    )  # fmt: skip
    return out


@triton.jit
def _rows_of(x: tl.tensor, scales: tl.tensor, row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    values = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0)
    if scales is not None:  # the sum runs over rows, so their scales cannot wait until its end
        values = (values.to(tl.float32) * tl.load(scales + row)).to(tl.bfloat16)
    return values


@triton.jit
def _grouped_outer(
    total: tl.tensor, a: tl.tensor, a_scales: tl.tensor, b: tl.tensor, b_scales: tl.tensor, bounds: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ADD: tl.constexpr, EXACT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    expert, sums = tl.program_id(2), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.load(bounds + expert), tl.load(bounds + expert + 1), STEP):
        inner = (start + tl.arange(0, STEP)).to(tl.int64)
        left = _rows_of(a, a_scales, inner[None, :], row[:, None], HEIGHT)
        sums = dot(left, _rows_of(b, b_scales, inner[:, None], column[None, :], WIDTH), sums, EXACT)
    at = total + (expert.to(tl.int64) * HEIGHT + row[:, None]) * WIDTH + column[None, :]
    inside = (row[:, None] < HEIGHT) & (column[None, :] < WIDTH)
    tl.store(at, sums + tl.load(at, inside).to(tl.float32) if ADD else sums, inside)


def grouped_outer(total: Tensor, a: Tensor, b: Tensor, segments: Segments, add: bool) -> None:
    if isinstance(a, Fp8) and isinstance(b, Fp8) and is_hopper(a.device):
        return multiply_transposed(total, a, b, add, segments.bounds)
    experts, height, width = total.shape
    (rows, columns), options = _tiles(a, OUTER, height, width)
    _grouped_outer[blocks(width, columns), blocks(height, rows), experts](
        total, *values_and_scales(a), *values_and_scales(b), segments.bounds, height, width, add, is_exact(a),
        rows, columns, DEPTH_BYTES // a.element_size(), **options,
    )  # fmt: skip


def is_exact(x: Tensor) -> bool:
    return x.dtype == torch.float32 or triton.knobs.runtime.interpret  # which has no product of bf16


def _tiles(x: Tensor, launch: dict[str, int], *widths: int) -> tuple[list[int], dict[str, int]]:
    widest = 32 if x.dtype == torch.float32 else launch["widest"]
    options = {key: value for key, value in launch.items() if key != "widest"}
    return [min(widest, max(16, power_of_two(width))) for width in widths], options
