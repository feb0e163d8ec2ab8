"""The twins of `matmul.py` for Hopper, for what cuBLAS needs more passes to do. Without that, cuBLAS is the faster."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from archspan.kernels import matmul
from archspan.kernels.fp8 import Fp8
from archspan.kernels.hopper import (
    Ring,
    Shared,
    Tiled,
    aligned,
    barriers,
    claim,
    free,
    product_layout,
    slots_for,
    take,
    tiled,
)
from archspan.kernels.matmul import LowRank
from archspan.kernels.outer_hopper import multiply_transposed
from archspan.kernels.tiles_hopper import STAGES, holding, place, results, staging, tiling, write


@gluon.jit
def _task(tile: gl.tensor, work: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    """A tile's row, column and expert, and its steps in FP8. Rows past the last expert's take none."""
    down, across, steps, _, owners, experts = work
    row, column = place(tile, down, across, COLUMNS)
    expert = 0 if owners is None else gl.load(owners + row // 128)
    return row, column, expert, gl.where(expert < experts, steps, 0)


@gluon.jit
def _put(ring: Ring, count: gl.tensor, a: Tiled, b: Tiled, a_at: gl.tuple, b_at: gl.tuple) -> None:
    slot, full = claim(ring, count, a.block_type.nbytes + b.block_type.nbytes)
    tma.async_copy_global_to_shared(a, a_at, full, holding(ring[0][0].index(slot), a.dtype))
    tma.async_copy_global_to_shared(b, b_at, full, holding(ring[0][1].index(slot), a.dtype))


@gluon.jit
def _fetch(ring: Ring, sources: gl.tuple, apart: gl.tuple, work: gl.tuple) -> None:
    a, b, low, up = sources
    count = 0
    for tile in range(gl.program_id(0), work[0] * work[1], gl.num_programs(0)):
        row, column, expert, steps = _task(tile, work, b.block_type.shape[0])
        for step in range(steps):
            _put(ring, count, a, b, (row, step * 128), (expert * apart[0] + column, expert * apart[1] + step * 128))
            count += 1
        if low is not None:
            for step in range(work[3]):
                _put(ring, count, low, up, (row, step * 64), (column, step * 64))
                count += 1


@gluon.jit
def _sum(
    ring: Ring, count: gl.tensor, steps: gl.tensor, sums: gl.tensor, DTYPE: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = product_layout(sums.shape[1], DTYPE.primitive_bitwidth)
    sums = gl.convert_layout(sums, LAYOUT, assert_trivial=True)
    for step in range(steps):
        slot = take(ring, count + step)
        a, b = holding(ring[0][0].index(slot), DTYPE).slice(64 * HALF, 64), holding(ring[0][1].index(slot), DTYPE)
        sums = warpgroup_mma_wait(1, [warpgroup_mma(a, b.permute((1, 0)), sums, is_async=True)])  # for the one before
        if step > 0:
            free(ring, count + step - 1)
    sums = warpgroup_mma_wait(0, [sums])
    if steps > 0:
        free(ring, count + steps - 1)
    return sums


@gluon.jit
def _multiply(
    ring: Ring, out: Tiled, staged: Shared, scales: gl.tuple, work: gl.tuple, ADAPTED: gl.constexpr, HALF: gl.constexpr
) -> None:
    COLUMNS: gl.constexpr = ring[0][1].shape[1]
    SUMS: gl.constexpr = product_layout(COLUMNS, 8)
    by_row, rows, scale = scales
    count = 0
    for tile in range(gl.program_id(0), work[0] * work[1], gl.num_programs(0)):
        row, column, _, steps = _task(tile, work, COLUMNS)
        own = row + 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, SUMS))
        factor = gl.load(by_row + own, own < rows) * gl.load(scale)
        sums = _sum(ring, count, steps, gl.zeros([64, COLUMNS], gl.float32, SUMS), gl.float8e4nv, HALF)
        sums, count = sums * factor[:, None], count + steps
        if ADAPTED:
            sums, count = _sum(ring, count, work[3], sums, gl.bfloat16, HALF), count + work[3]
        write(out, staged, sums.to(out.dtype), 0, row + 64 * HALF, column, False, False)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "depth", "rank", "down", "across", "experts", "rows_apart", "columns_apart"])
def _fp8_matmul(
    out: Tiled, a: Tiled, b: Tiled, low: Tiled, up: Tiled, by_row: gl.tensor, scale: gl.tensor, owners: gl.tensor,
    rows: int, depth: int, rank: int, down: int, across: int, experts: int, rows_apart: int, columns_apart: int,
    STAGES: gl.constexpr,
) -> None:  # fmt: skip
    ring = (slots_for(a, STAGES), slots_for(b, STAGES)), barriers(STAGES, 1), barriers(STAGES, 2)
    staged, scales = staging(out), (by_row, rows, scale)
    work = down, across, gl.cdiv(depth, 128), gl.cdiv(rank, 64), owners, experts
    ADAPTED: gl.constexpr = low is not None
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (ring, out, staged.index(0), scales, work, ADAPTED, gl.constexpr(0))),
            (_multiply, (ring, out, staged.index(1), scales, work, ADAPTED, gl.constexpr(1))),
            (_fetch, (ring, (a, b, low, up), (rows_apart, columns_apart), work)),
        ],
        [4, 1],
        [232, 40],
    )


def multiply(
    a: Tensor, stack: Tensor, a_scale: Tensor, scale: Tensor, low_rank: LowRank | None, owners: Tensor | None
) -> Tensor:
    """Each tile of rows times its owner's matrix of `stack` [E, N, K]. Those lie one below another, or side by side."""
    experts, columns, depth = stack.shape
    below = stack.is_contiguous()
    b = stack.view(-1, depth) if below else stack.transpose(0, 1).view(columns, -1)
    out = a.new_empty(1, len(a), columns, dtype=torch.bfloat16)
    width, down, across, programs = tiling(1, len(a), columns, a.device)
    low, up, rank, apart = None, None, 0, (columns, 0) if below else (0, depth)
    if low_rank is not None:
        low, up, rank = (
            tiled(aligned(low_rank[0]), 128, 64),
            tiled(aligned(low_rank[1]), width, 64),
            low_rank[0].shape[1],
        )
    _fp8_matmul[(programs,)](
        results(out, width), tiled(a, 128, 128), tiled(b, width, 128), low, up, a_scale, scale, owners,
        len(a), depth, rank, down, across, experts, *apart, STAGES[width], num_warps=4,
    )  # fmt: skip
    return out.view(len(a), columns)


def fast_matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, low_rank: LowRank | None) -> Tensor:
    if low_rank is None:
        return matmul.scaled_matmul(a, b, a_scale, b_scale, fast=True)
    return multiply(a, b[None], a_scale, b_scale, low_rank, None)


def outer_matmul(total: Tensor, a: Fp8, b: Fp8, add: bool) -> None:
    if not matmul.sums_fast(a):
        return matmul.outer_matmul.__wrapped__(total, a, b, add)  # type: ignore[attr-defined]
    multiply_transposed(total[None], a, b, add, None)
