"""The Triton twins of `conv.py`.

A program walks down a span of rows with the last few in registers, so that it reads and converts each value once.
Tuples are ordered by how many rows they lie back.
"""

# A kernel has no lists, so its tuples grow.
# mypy: disable-error-code="assignment, misc"

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.tiles import blocks

FORWARD = {"SPAN": 32, "COLUMNS": 256, "STAGES": 5, "UNROLL": 2, "num_warps": 1}
BACKWARD = {"SPAN": 128, "COLUMNS": 256, "STAGES": 6, "UNROLL": 2, "num_warps": 1}


@triton.jit
def _place(WIDTH: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A program's first row and its columns. Programs that start together lie side by side."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // across * SPAN, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _begin(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, first: tl.tensor, column: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tuple]:  # fmt: skip
    """The taps, the bias and the window of the row before `first`, at which `x` points."""
    inside = column < WIDTH
    taps, window = (), ()
    for back in tl.static_range(TAPS):
        taps += (tl.load(weight + column * TAPS + (TAPS - 1 - back), inside, 0.0).to(tl.float32),)
        window += (tl.load(x - (back + 1) * STRIDE, inside & (back < first), 0.0).to(tl.float32),)
    offset = tl.load(bias + column, inside, 0.0).to(tl.float32) if bias is not None else tl.zeros_like(taps[0])
    return taps, offset, window


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.sigmoid`, which guards against subnormal numbers twice."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _advance(
    window: tl.tuple, values: tl.tensor, position: tl.tensor, taps: tl.tuple, offset: tl.tensor, TAPS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The next row's window, and its weighted sum."""
    moved = (values.to(tl.float32),)
    total = offset + moved[0] * taps[0]
    for back in tl.static_range(1, TAPS):
        moved += (tl.where(position >= back, window[back - 1], 0.0),)
        total += moved[back] * taps[back]
    return moved, total


@triton.jit(do_not_specialize=["positions", "rows"])
def _conv_forward(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, positions: tl.tensor, out: tl.tensor, rows: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    SPAN: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    first, column = _place(WIDTH, SPAN, COLUMNS)
    start = first.to(tl.int64)
    x, out, positions = x + start * STRIDE + column, out + start * WIDTH + column, positions + first
    taps, offset, window = _begin(x, weight, bias, first, column, STRIDE, WIDTH, TAPS)
    for step in tl.range(SPAN, num_stages=STAGES, loop_unroll_factor=UNROLL):
        real = step < rows - first
        inside, position = real & (column < WIDTH), tl.load(positions + step, real, 0).to(tl.int32)
        window, total = _advance(window, tl.load(x + step * STRIDE, inside, 0.0), position, taps, offset, TAPS)
        tl.store(out + step * WIDTH, total * _sigmoid(total), inside)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    out, rows, (width, taps) = x.new_empty(x.shape), len(x), weight.shape
    grid = (blocks(rows, FORWARD["SPAN"]) * blocks(width, FORWARD["COLUMNS"]),)
    _conv_forward[grid](
        x, weight.contiguous(), bias, positions.contiguous(), out, rows, x.stride(0), width, taps, **FORWARD
    )
    return out


@triton.jit(do_not_specialize=["positions", "rows"])
def _conv_backward(
    grad: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    grad_x: tl.tensor, partials: tl.tensor, rows: int, STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
    SPAN: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    first, column = _place(WIDTH, SPAN, COLUMNS)
    x, at = x + first.to(tl.int64) * STRIDE + column, first.to(tl.int64) * WIDTH + column
    grad, grad_x, positions = grad + at, grad_x + at, positions + first
    taps, offset, window = _begin(x, weight, bias, first, column, STRIDE, WIDTH, TAPS)
    grad_bias = tl.zeros([COLUMNS], tl.float32)
    grad_taps, pending = (grad_bias,) * TAPS, (grad_bias,) * TAPS
    # A row's gradient is pending until the last row that sees it, so the walk goes on past the span.
    for step in tl.range(SPAN + TAPS - 1, num_stages=STAGES, loop_unroll_factor=UNROLL):
        real = step < rows - first
        inside, position = real & (column < WIDTH), tl.load(positions + step, real, 0).to(tl.int32)
        window, total = _advance(window, tl.load(x + step * STRIDE, inside, 0.0), position, taps, offset, TAPS)
        sigmoid = _sigmoid(total)
        pulled = tl.load(grad + step * WIDTH, inside, 0.0) * sigmoid * (1 + total * (1 - sigmoid))
        own = tl.where(step < SPAN, pulled, 0.0)
        grad_bias += own
        sums, moved = (grad_taps[0] + own * window[0],), (pulled * taps[0],)
        for back in tl.static_range(1, TAPS):
            sums += (grad_taps[back] + own * window[back],)
            moved += (tl.where(position >= back, pending[back - 1] + pulled * taps[back], pending[back - 1]),)
        grad_taps, pending = sums, moved
        done = step - (TAPS - 1)
        tl.store(grad_x + done * WIDTH, pending[TAPS - 1], (done >= 0) & (done < rows - first) & (column < WIDTH))
    partials += (first // SPAN).to(tl.int64) * (TAPS + 1) * WIDTH + column
    for back in tl.static_range(TAPS):
        tl.store(partials + (TAPS - 1 - back) * WIDTH, grad_taps[back], column < WIDTH)
    tl.store(partials + TAPS * WIDTH, grad_bias, column < WIDTH)


def causal_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_x, rows, (width, taps) = x.new_empty(x.shape), len(x), weight.shape
    partials = x.new_empty(blocks(rows, BACKWARD["SPAN"]), taps + 1, width, dtype=torch.float32)
    _conv_backward[(len(partials) * blocks(width, BACKWARD["COLUMNS"]),)](
        grad.contiguous(), x, weight.contiguous(), bias, positions.contiguous(), grad_x, partials,
        rows, x.stride(0), width, taps, **BACKWARD,
    )  # fmt: skip
    sums = partials.sum(0)
    return grad_x, sums[:taps].t().contiguous(), None if bias is None else sums[taps]
