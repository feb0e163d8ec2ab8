"""The Triton twins of `gated_norm.py`. A program holds one row at a time, as [groups, a group's columns]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8_triton import empty_rows, reciprocal, scale_for
from archspan.kernels.tiles import power_of_two, row_tile

FORWARD = {"per_thread": 32}
BACKWARD = {"per_thread": 16}
# A program of the backward pass sums the weight's gradient over many rows, and loads ahead of the row that it is at.
LOOP = {"warps": 1056, "stages": 4}


def _tile(width: int, groups: int, per_thread: int) -> dict[str, int]:
    down, across = power_of_two(groups), power_of_two(width // groups)
    warps = row_tile(down * across, 1, per_thread)["num_warps"]
    return {"WIDTH": width, "GROUPS": groups, "DOWN": down, "ACROSS": across, "num_warps": warps}


@triton.jit
def _columns(
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    group, place = tl.arange(0, DOWN)[:, None], tl.arange(0, ACROSS)[None, :]
    return group * (WIDTH // GROUPS) + place, (group < GROUPS) & (place < WIDTH // GROUPS)


@triton.jit
def _gated_norm_forward(
    y: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, scales: tl.tensor, eps: float,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column, inside = _columns(WIDTH, GROUPS, DOWN, ACROSS)
    opening = tl.load(gate + row * STRIDE + column, inside, 0.0).to(tl.float32)
    gated = tl.load(y + row * WIDTH + column, inside, 0.0).to(tl.float32) * opening * tl.sigmoid(opening)
    inverse = tl.rsqrt(tl.sum(gated * gated, 1, keep_dims=True) / (WIDTH // GROUPS) + eps)
    values = gated * inverse * tl.load(weight + column, inside, 0.0).to(tl.float32)
    if scales is not None:
        scale = scale_for(tl.max(tl.max(tl.abs(values), 1), 0))
        tl.store(scales + row, scale)
        values *= reciprocal(scale)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), inside)


def gated_norm(y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float, fp8: bool) -> Tensor:
    rows, width = y.shape
    result, values, scales = empty_rows(y, width, fp8)
    tile = _tile(width, groups, **FORWARD)
    _gated_norm_forward[(rows,)](y.contiguous(), gate, weight, values, scales, eps, gate.stride(0), **tile)
    return result


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_backward(
    grad: tl.tensor, y: tl.tensor, gate: tl.tensor, weight: tl.tensor,
    grad_y: tl.tensor, grad_gate: tl.tensor, partials: tl.tensor, rows: int, eps: float, STAGES: tl.constexpr,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
) -> None:  # fmt: skip
    column, inside = _columns(WIDTH, GROUPS, DOWN, ACROSS)
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    partial = tl.zeros([DOWN, ACROSS], tl.float32)
    for number in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(number, tl.int64)
        at = row * WIDTH + column
        opening = tl.load(gate + row * STRIDE + column, inside, 0.0).to(tl.float32)
        values = tl.load(y + at, inside, 0.0).to(tl.float32)
        upstream = tl.load(grad + at, inside, 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(opening)
        silu = opening * sigmoid
        gated, pulled = values * silu, upstream * gain
        inverse = tl.rsqrt(tl.sum(gated * gated, 1, keep_dims=True) / (WIDTH // GROUPS) + eps)
        along = tl.sum(pulled * gated, 1, keep_dims=True) / (WIDTH // GROUPS)
        partial += upstream * gated * inverse
        grad_gated = (pulled - gated * (along * inverse * inverse)) * inverse
        tl.store(grad_y + at, grad_gated * silu, inside)
        tl.store(grad_gate + at, grad_gated * values * (sigmoid + silu * (1 - sigmoid)), inside)
    tl.store(partials + tl.program_id(0) * WIDTH + column, partial, inside)


def gated_norm_backward(
    grad: Tensor, y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = y.shape
    grad_y, grad_gate = y.new_empty(rows, width), gate.new_empty(rows, width)
    tile = _tile(width, groups, **BACKWARD)
    partials = y.new_empty(min(rows, LOOP["warps"] // tile["num_warps"]), width, dtype=torch.float32)
    stages = LOOP["stages"] if tile["DOWN"] * tile["ACROSS"] * y.element_size() <= 16384 else 1  # in shared memory
    _gated_norm_backward[(len(partials),)](
        grad.contiguous(), y.contiguous(), gate, weight, grad_y, grad_gate, partials,
        rows, eps, stages, gate.stride(0), **tile,
    )  # fmt: skip
    return grad_y, grad_gate, partials.sum(0)
