"""The Triton twins of `swiglu.py`."""

import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8_triton import empty_rows, reciprocal, row_numbers, scale_for, store_rows
from archspan.kernels.tiles import blocks, row_tile

FORWARD = {"elements": 4096, "per_thread": 64}
BACKWARD = {"elements": 4096, "per_thread": 64}


@triton.jit
def _swiglu_forward(
    gate_up: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    at, inside = row * 2 * WIDTH + column, (row < rows) & (column < WIDTH)
    gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
    store_rows(out, scales, gate * tl.sigmoid(gate) * up, row, rows, WIDTH)


def swiglu(gate_up: Tensor, fp8: bool) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    result, values, scales = empty_rows(gate_up, width, fp8)
    tile = row_tile(width, **FORWARD)
    _swiglu_forward[(blocks(rows, tile["ROWS"]),)](gate_up.contiguous(), values, scales, rows, width, **tile)
    return result


@triton.jit
def _swiglu_backward(
    grad: tl.tensor, gate_up: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    at, inside = row * 2 * WIDTH + column, (row < rows) & (column < WIDTH)
    gate = tl.load(gate_up + at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + at + WIDTH, inside, 0.0).to(tl.float32)
    upstream = tl.load(grad + row * WIDTH + column, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    grad_gate, grad_up = upstream * sigmoid * up * (1 + gate * (1 - sigmoid)), upstream * sigmoid * gate
    if scales is not None:
        scale = scale_for(tl.max(tl.maximum(tl.abs(grad_gate), tl.abs(grad_up)), 1, keep_dims=True))
        tl.store(scales + row, scale, row < rows)
        grad_gate, grad_up = grad_gate * reciprocal(scale), grad_up * reciprocal(scale)
    tl.store(out + at, grad_gate.to(out.dtype.element_ty), inside)
    tl.store(out + at + WIDTH, grad_up.to(out.dtype.element_ty), inside)


def swiglu_backward(grad: Tensor, gate_up: Tensor, fp8: bool) -> Tensor:
    rows, width = grad.shape
    result, values, scales = empty_rows(gate_up, 2 * width, fp8)
    tile = row_tile(width, **BACKWARD)
    grid = (blocks(rows, tile["ROWS"]),)
    _swiglu_backward[grid](grad.contiguous(), gate_up.contiguous(), values, scales, rows, width, **tile)
    return result
