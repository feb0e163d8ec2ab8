"""The Triton twins of `norm.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8_triton import empty_rows, row_numbers, row_tile, store_rows

PROGRAMS = 1024  # of a backward pass: each sums the weight's gradient over its own rows
FORWARD = {"elements": 4096, "per_thread": 16}
BACKWARD = {"elements": 2048, "per_thread": 8}


@triton.jit
def _norm_forward(
    x: tl.tensor, branch: tl.tensor, weight: tl.tensor, total: tl.tensor, out: tl.tensor, scales: tl.tensor,
    rows: int, eps: float, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + at, inside, 0.0)
    if branch is not None:
        values = (values.to(tl.float32) + tl.load(branch + at, inside, 0.0).to(tl.float32)).to(values.dtype)
        tl.store(total + at, values, inside)
    values = values.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    store_rows(out, scales, values * inverse * gain, row, rows, WIDTH)


def rms_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, fp8: bool) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    x, branch = x.contiguous(), None if branch is None else branch.contiguous()
    total = x if branch is None else torch.empty_like(x)
    result, values, scales = empty_rows(x, width, fp8)
    tile = row_tile(width, **FORWARD)
    _norm_forward[(triton.cdiv(rows, tile["ROWS"]),)](
        x, branch, weight, total, values, scales, rows, eps, width, **tile
    )
    return result, total


@triton.jit
def _norm_backward(
    grad: tl.tensor, grad_total: tl.tensor, total: tl.tensor, weight: tl.tensor,
    grad_x: tl.tensor, bits: tl.tensor, scales: tl.tensor, partials: tl.tensor,
    rows: int, eps: float, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    partial = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = row_numbers(tile, ROWS)
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x = tl.load(total + at, inside, 0.0).to(tl.float32)
        upstream = tl.load(grad + at, inside, 0.0).to(tl.float32)
        through = tl.load(grad_total + at, inside, 0.0).to(tl.float32) if grad_total is not None else 0.0
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
        unit, pulled = x * inverse, upstream * gain
        partial += upstream * unit
        result = (pulled - unit * (tl.sum(pulled * unit, 1, keep_dims=True) / WIDTH)) * inverse + through
        store_rows(grad_x, None, result, row, rows, WIDTH)
        if scales is not None:
            store_rows(bits, scales, result, row, rows, WIDTH)
    tl.store(partials + tl.program_id(0) * WIDTH + column, tl.sum(partial, 0, keep_dims=True), column < WIDTH)


def rms_norm_backward(
    grad: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor, eps: float, fp8: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = total.shape
    grad_x = total.new_empty(rows, width)
    grad_branch, bits, scales = empty_rows(total, width, fp8=True) if fp8 else (grad_x, None, None)
    tile = row_tile(width, **BACKWARD)
    programs = min(PROGRAMS, triton.cdiv(rows, tile["ROWS"]))
    partials = total.new_empty(programs, width, dtype=torch.float32)
    through = None if grad_total is None else grad_total.contiguous()
    _norm_backward[(programs,)](
        grad.contiguous(), through, total.contiguous(), weight, grad_x, bits, scales, partials, rows, eps, width, **tile
    )
    return grad_x, grad_branch, partials.sum(0)
