"""The Triton twins of `fp8.py`, and the pieces with which other kernels write FP8 rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8 import E4M3, E5M2, SMALLEST_SCALE, Fp8

_SMALLEST = tl.constexpr(SMALLEST_SCALE)
TILE = {"ROWS": 128, "COLUMNS": 128, "num_warps": 8}


def row_tile(width: int, elements: int = 4096, per_thread: int = 16) -> dict[str, Any]:
    """A launch in which a program holds whole rows: several narrow ones, or one wide one."""
    block = triton.next_power_of_2(width)
    rows = max(1, elements // block)
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(32, max(1, rows * block // (32 * per_thread)))}


def empty_rows(like: Tensor, width: int, fp8: bool, bits: torch.dtype = E4M3) -> tuple[Tensor, Tensor, Tensor | None]:
    """A kernel's result, and the values and scales that the kernel has to fill."""
    if not fp8:
        values = like.new_empty(len(like), width)
        return values, values, None
    values, scale = like.new_empty(len(like), width, dtype=bits), like.new_empty(len(like), dtype=torch.float32)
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
def row_numbers(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _cast_rows(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0).to(tl.float32)
    store_rows(out, scales, values, row, rows, WIDTH)


def cast_rows(x: Tensor) -> Tensor:
    rows, width = x.shape
    result, bits, scales = empty_rows(x, width, fp8=True)
    tile = row_tile(width, per_thread=32)
    _cast_rows[(triton.cdiv(rows, tile["ROWS"]),)](x.contiguous(), bits, scales, rows, width, **tile)
    return result


@triton.jit
def _divide(
    x: tl.tensor, divisors: tl.tensor, upright: tl.tensor, transposed: tl.tensor, rows: int, columns: int,
    BY_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = row_numbers(tl.program_id(1), ROWS)
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < columns)
    divisor = tl.load(divisors + row, row < rows, 1.0) if BY_ROW else tl.load(divisors)
    values = tl.load(x + row * columns + column, inside).to(tl.float32) * reciprocal(divisor)
    if upright is not None:
        tl.store(upright + row * columns + column, values.to(upright.dtype.element_ty), inside)
    if transposed is not None:
        tl.store(transposed + column * rows + row, values.to(transposed.dtype.element_ty), inside)


def _launch_divide(x: Tensor, divisors: Tensor, upright: Tensor | None, transposed: Tensor | None) -> None:
    rows, columns = x.shape
    grid = (triton.cdiv(columns, TILE["COLUMNS"]), triton.cdiv(rows, TILE["ROWS"]))
    _divide[grid](x, divisors, upright, transposed, rows, columns, divisors.ndim == 1, **TILE)


def cast_weight(weight: Tensor, scale: Tensor, upright: bool, transposed: bool) -> tuple[Tensor | None, Tensor | None]:
    first = weight.new_empty(weight.shape, dtype=E4M3) if upright else None
    second = weight.new_empty(weight.shape[::-1], dtype=E4M3) if transposed else None
    _launch_divide(weight, scale, first, second)
    return first, second


@triton.jit
def _exponents(a: tl.tensor, b: tl.tensor, row: tl.tensor, rows: int) -> tl.tensor:
    product = tl.load(a + row, row < rows, 0.0) * tl.load(b + row, row < rows, 0.0)
    return product.to(tl.int32, bitcast=True) >> 23


@triton.jit
def _share_shifts(
    a: tl.tensor, b: tl.tensor, a_divisors: tl.tensor, b_divisors: tl.tensor, scale: tl.tensor, rows: int,
    ALL_TO_A: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tops = tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        tops = tl.maximum(tops, _exponents(a, b, start + tl.arange(0, BLOCK), rows))
    top = tl.max(tops)
    tl.store(scale, (top << 23).to(tl.float32, bitcast=True))
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    shift = tl.minimum(top - _exponents(a, b, row, rows), 120)
    of_b = shift * 0 if ALL_TO_A else shift // 2
    tl.store(a_divisors + row, ((127 + shift - of_b) << 23).to(tl.float32, bitcast=True), row < rows)
    tl.store(b_divisors + row, ((127 + of_b) << 23).to(tl.float32, bitcast=True), row < rows)


def transpose_pair(a: Fp8, b: Fp8) -> tuple[Tensor, Tensor, Tensor]:
    rows = len(a.scale)
    a_divisors, b_divisors, scale = torch.empty_like(a.scale), torch.empty_like(b.scale), a.scale.new_empty(())
    _share_shifts[(triton.cdiv(rows, 8192),)](
        a.scale, b.scale, a_divisors, b_divisors, scale, rows, a.bits.dtype == E5M2, 8192, num_warps=16
    )
    at, bt = a.bits.new_empty(a.bits.shape[::-1]), b.bits.new_empty(b.bits.shape[::-1])
    _launch_divide(a.bits, a_divisors, None, at)
    _launch_divide(b.bits, b_divisors, None, bt)
    return at, bt, scale
