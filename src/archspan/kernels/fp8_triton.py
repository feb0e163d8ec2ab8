"""The Triton twins of `fp8.py`, and the pieces with which other kernels write FP8 rows."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8 import E4M3, E5M2, SMALLEST_SCALE, Fp8
from archspan.kernels.tiles import blocks, row_tile

_SMALLEST = tl.constexpr(SMALLEST_SCALE)
_EMPTY = tl.constexpr(127 + round(math.log2(SMALLEST_SCALE)))  # the exponent of a product with a row of zeros, at most
TILE = {"ROWS": 128, "COLUMNS": 128, "num_warps": 4}
CAST = {"elements": 4096, "per_thread": 32}


def empty_rows(like: Tensor, width: int, fp8: bool, bits: torch.dtype = E4M3) -> tuple[Tensor, Tensor, Tensor | None]:
    """A kernel's result, and the values and scales that the kernel has to fill."""
    if not fp8:
        values = like.new_empty(len(like), width)
        return values, values, None
    values, scale = like.new_empty(len(like), width, dtype=bits), like.new_empty(len(like), 1, dtype=torch.float32)
    return Fp8(values, scale), values, scale


@triton.jit
def scale_for(largest: tl.tensor, LIMIT: tl.constexpr = 448.0) -> tl.tensor:
    ratio = tl.maximum(largest * (1 / LIMIT), _SMALLEST)
    return ((ratio.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def reciprocal(power_of_two: tl.tensor) -> tl.tensor:
    return (0x7F000000 - power_of_two.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def store_rows(
    out: tl.tensor, scales: tl.tensor, values: tl.tensor, row: tl.tensor, rows: int, WIDTH: tl.constexpr
) -> None:
    """Stores whole rows [ROWS, BLOCK], which are zero beyond WIDTH; in FP8 if there are `scales`."""
    column = tl.arange(0, values.shape[1])[None, :]
    if scales is not None:
        scale = scale_for(tl.max(tl.abs(values), 1, keep_dims=True))
        tl.store(scales + row, scale, row < rows)
        values *= reciprocal(scale)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), (row < rows) & (column < WIDTH))


@triton.jit
def last_first() -> tl.tensor:
    """A program's number from the end. What the kernel before wrote last is still in the L2 cache."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def row_numbers(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _cast_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(last_first(), ROWS), tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0).to(tl.float32)
    store_rows(out, scales, values, row, rows, WIDTH)


def cast_rows(x: Tensor) -> Tensor:
    rows, width = x.shape
    result, bits, scales = empty_rows(x, width, fp8=True)
    tile = row_tile(width, **CAST)
    _cast_rows[(blocks(rows, tile["ROWS"]),)](x.contiguous(), bits, scales, rows, width, **tile)
    return result


@triton.jit
def _weight_scale(weight: tl.tensor, scale: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    at = last_first().to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    largest = tl.max(tl.abs(tl.load(weight + at, at < size, 0.0).to(tl.float32)))
    tl.atomic_max(scale, scale_for(largest).to(tl.int32, bitcast=True), sem="relaxed")


def weight_scale(weight: Tensor) -> Tensor:
    scale = weight.new_zeros((), dtype=torch.int32)  # positive floats are ordered like their bits
    _weight_scale[(blocks(weight.numel(), 16384),)](weight, scale, weight.numel(), 16384, num_warps=8)
    return scale.view(torch.float32)


@triton.jit
def _divide(
    x: tl.tensor, divisor: tl.tensor, upright: tl.tensor, transposed: tl.tensor, row: tl.tensor, across: tl.tensor,
    rows: int, columns: int, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = across.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(x + row * columns + column, inside).to(tl.float32) * reciprocal(divisor)
    if upright is not None:
        tl.store(upright + row * columns + column, values.to(upright.dtype.element_ty), inside)
    if transposed is not None:
        tl.store(transposed + column * rows + row, values.to(transposed.dtype.element_ty), inside)


@triton.jit
def _cast_weight(
    weight: tl.tensor, scale: tl.tensor, upright: tl.tensor, transposed: tl.tensor, rows: int, columns: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = row_numbers(tl.program_id(1), ROWS)
    _divide(weight, tl.load(scale), upright, transposed, row, tl.program_id(0), rows, columns, COLUMNS)


def cast_weight(weight: Tensor, scale: Tensor, upright: bool, transposed: bool) -> tuple[Tensor | None, Tensor | None]:
    rows, columns = weight.shape
    first = weight.new_empty(rows, columns, dtype=E4M3) if upright else None
    second = weight.new_empty(columns, rows, dtype=E4M3) if transposed else None
    grid = (blocks(columns, TILE["COLUMNS"]), blocks(rows, TILE["ROWS"]))
    _cast_weight[grid](weight, scale, first, second, rows, columns, **TILE)
    return first, second


@triton.jit
def _exponents(a: tl.tensor, b: tl.tensor, row: tl.tensor, rows: int) -> tl.tensor:
    product = tl.load(a + row, row < rows, 0.0) * tl.load(b + row, row < rows, 0.0)
    return product.to(tl.int32, bitcast=True) >> 23


@triton.jit
def _share_shifts(
    a: tl.tensor, b: tl.tensor, divisors: tl.tensor, summary: tl.tensor, rows: int,
    ALL_TO_A: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tops, sums, counts = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        exponents = _exponents(a, b, start + tl.arange(0, BLOCK), rows)
        counted = (exponents > _EMPTY).to(tl.int32)
        tops, sums, counts = tl.maximum(tops, exponents), sums + counted * exponents, counts + counted
    top = tl.max(tops)
    tl.store(summary, (top << 23).to(tl.float32, bitcast=True))
    tl.store(summary + 1, top - tl.sum(sums) / tl.maximum(tl.sum(counts), 1))
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shift = tl.minimum(top - _exponents(a, b, row, rows), 120)
    of_b = shift * 0 if ALL_TO_A else shift // 2
    tl.store(divisors + row, ((127 + shift - of_b) << 23).to(tl.float32, bitcast=True), row < rows)
    tl.store(divisors + rows + row, ((127 + of_b) << 23).to(tl.float32, bitcast=True), row < rows)


@triton.jit
def _transpose_pair(
    a: tl.tensor, b: tl.tensor, divisors: tl.tensor, at: tl.tensor, bt: tl.tensor,
    rows: int, a_columns: int, b_columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, past_a = row_numbers(tl.program_id(1), ROWS), tl.program_id(0) - tl.cdiv(a_columns, COLUMNS)
    if past_a < 0:
        _divide(a, tl.load(divisors + row, row < rows, 1.0), None, at, row, tl.program_id(0), rows, a_columns, COLUMNS)
    else:
        _divide(b, tl.load(divisors + rows + row, row < rows, 1.0), None, bt, row, past_a, rows, b_columns, COLUMNS)


def row_divisors(a: Fp8, b: Fp8) -> tuple[Tensor, Tensor]:
    """What `transpose_pair` divides each operand's rows by [2, T]; and its scale, with the rows' mean shift."""
    divisors, summary, all_to_a = a.scale.new_empty(2, len(a)), a.scale.new_empty(2), a.bits.dtype == E5M2
    _share_shifts[(blocks(len(a), 8192),)](a.scale, b.scale, divisors, summary, len(a), all_to_a, 8192, num_warps=16)
    return divisors, summary


def transpose_pair(a: Fp8, b: Fp8) -> tuple[Tensor, Tensor, Tensor]:
    (rows, a_columns), b_columns, (divisors, summary) = a.shape, b.shape[1], row_divisors(a, b)
    at, bt = a.bits.new_empty(a_columns, rows), b.bits.new_empty(b_columns, rows)
    grid = (blocks(a_columns, TILE["COLUMNS"]) + blocks(b_columns, TILE["COLUMNS"]), blocks(rows, TILE["ROWS"]))
    _transpose_pair[grid](a.bits, b.bits, divisors, at, bt, rows, a_columns, b_columns, **TILE)
    return at, bt, summary[0]
