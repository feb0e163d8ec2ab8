"""The Triton twins of `norm.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8_triton import empty_rows, last_first, row_numbers, store_rows
from archspan.kernels.tiles import blocks, row_tile

FORWARD = {"elements": 4096, "per_thread": 64}
BACKWARD = {"elements": 4096, "per_thread": 16}
# A program of the backward pass sums the weight's gradient over many rows, and loads ahead of the row that it is at.
LOOP = {"programs": 264, "stages": 3}


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def _norm_forward(
    x: tl.tensor, branch: tl.tensor, weight: tl.tensor, total: tl.tensor, out: tl.tensor, scales: tl.tensor,
    rows: int, eps: float, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(last_first(), ROWS), tl.arange(0, BLOCK)[None, :]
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
    _norm_forward[(blocks(rows, tile["ROWS"]),)](x, branch, weight, total, values, scales, rows, eps, width, **tile)
    return result, total


@triton.jit
def _norm_backward(
    grad: tl.tensor, grad_total: tl.tensor, total: tl.tensor, weight: tl.tensor,
    grad_x: tl.tensor, bits: tl.tensor, scales: tl.tensor, partials: tl.tensor,
    rows: int, eps: float, WIDTH: tl.constexpr, STAGES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    partial = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = row_numbers(tl.cdiv(rows, ROWS) - 1 - tile, ROWS)
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x = tl.load(total + at, inside, 0.0).to(tl.float32)
        upstream = tl.load(grad + at, inside, 0.0).to(tl.float32)
        through = tl.load(grad_total + at, inside, 0.0).to(tl.float32) if grad_total is not None else 0.0
        pulled = upstream * gain
        squares, along = tl.reduce((x * x, pulled * x), 1, _add_pairs, keep_dims=True)
        inverse = tl.rsqrt(squares / WIDTH + eps)
        partial += upstream * x * inverse
        result = (pulled - x * (along * inverse * inverse / WIDTH)) * inverse + through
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
    programs = min(LOOP["programs"], blocks(rows, tile["ROWS"]))
    partials = total.new_empty(programs, width, dtype=torch.float32)
    through = None if grad_total is None else grad_total.contiguous()
    stages = LOOP["stages"] if tile["BLOCK"] * total.element_size() <= 8192 else 1  # shared memory holds them
    _norm_backward[(programs,)](
        grad.contiguous(), through, total.contiguous(), weight, grad_x, bits, scales, partials,
        rows, eps, width, stages, **tile,
    )  # fmt: skip
    return grad_x, grad_branch, partials.sum(0)
