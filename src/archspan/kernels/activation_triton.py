"""The Triton twins of `activation.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.activation import QUICK_SLOPE
from archspan.kernels.fp8_triton import empty_rows, last_first, reciprocal, row_numbers, scale_for, store_rows
from archspan.kernels.tiles import blocks, row_tile

FORWARD = {"elements": 4096, "per_thread": 64}
BACKWARD = {"elements": 4096, "per_thread": 64}


@triton.jit
def _activation_forward(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: int,
    GATED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(last_first(), ROWS), tl.arange(0, BLOCK)[None, :]
    at, inside = row * (1 + GATED) * WIDTH + column, (row < rows) & (column < WIDTH)
    first = tl.load(x + at, inside, 0.0).to(tl.float32)
    if GATED:
        values = first * tl.sigmoid(first) * tl.load(x + at + WIDTH, inside, 0.0).to(tl.float32)
    else:
        values = tl.where(first < 0, 0.0, first * first)
    if weights is not None:
        values *= tl.load(weights + row, row < rows, 0.0)
    store_rows(out, scales, values, row, rows, WIDTH)


def activate(x: Tensor, weights: Tensor | None, gated: bool, fp8: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (1 + gated)
    result, values, scales = empty_rows(x, width, fp8)
    tile = row_tile(width, **FORWARD)
    grid = (blocks(rows, tile["ROWS"]),)
    _activation_forward[grid](x.contiguous(), weights, values, scales, rows, int(gated), width, **tile)
    return result


@triton.jit
def _activation_backward(
    grad: tl.tensor, x: tl.tensor, weights: tl.tensor, out: tl.tensor, scales: tl.tensor, grad_weights: tl.tensor,
    rows: int, GATED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(last_first(), ROWS), tl.arange(0, BLOCK)[None, :]
    at, inside = row * (1 + GATED) * WIDTH + column, (row < rows) & (column < WIDTH)
    first = tl.load(x + at, inside, 0.0).to(tl.float32)
    upstream = tl.load(grad + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if GATED:
        second, sigmoid = tl.load(x + at + WIDTH, inside, 0.0).to(tl.float32), tl.sigmoid(first)
        grad_first, grad_second = upstream * sigmoid * second * (1 + first * (1 - sigmoid)), upstream * sigmoid * first
    else:
        second = tl.where(first < 0, 0.0, first)
        grad_first, grad_second = 2 * upstream * second, upstream * second
    if weights is not None:
        tl.store(grad_weights + row, tl.sum(grad_second * second, 1, keep_dims=True), row < rows)
        weight = tl.load(weights + row, row < rows, 0.0)
        grad_first, grad_second = grad_first * weight, grad_second * weight
    if scales is not None:  # without a gate, the second is the smaller
        scale = scale_for(tl.max(tl.maximum(tl.abs(grad_first), tl.abs(grad_second)), 1, keep_dims=True))
        tl.store(scales + row, scale, row < rows)
        grad_first, grad_second = grad_first * reciprocal(scale), grad_second * reciprocal(scale)
    tl.store(out + at, grad_first.to(out.dtype.element_ty), inside)
    if GATED:
        tl.store(out + at + WIDTH, grad_second.to(out.dtype.element_ty), inside)


def activate_backward(
    grad: Tensor, x: Tensor, weights: Tensor | None, gated: bool, fp8: bool
) -> tuple[Tensor, Tensor | None]:
    rows, width = grad.shape
    result, values, scales = empty_rows(x, x.shape[1], fp8)
    grad_weights, tile = None if weights is None else torch.empty_like(weights), row_tile(width, **BACKWARD)
    _activation_backward[(blocks(rows, tile["ROWS"]),)](
        grad.contiguous(), x.contiguous(), weights, values, scales, grad_weights, rows, int(gated), width, **tile
    )
    return result, grad_weights


@triton.jit
def _activation_quick(
    x: tl.tensor, grad: tl.tensor, out: tl.tensor, size: int, SLOPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < size, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(SLOPE * values)
    if grad is not None:
        values = tl.load(grad + at, at < size, 0.0).to(tl.float32) * (1 + SLOPE * values * (1 - sigmoid))
    tl.store(out + at, (values * sigmoid).to(out.dtype.element_ty), at < size)


def quick_gelu(x: Tensor, grad: Tensor | None = None) -> Tensor:
    out, grad, block = x.new_empty(x.shape), None if grad is None else grad.contiguous(), FORWARD["elements"]
    _activation_quick[(blocks(x.numel(), block),)](x.contiguous(), grad, out, x.numel(), QUICK_SLOPE, block)
    return out
