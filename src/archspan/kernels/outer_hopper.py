"""`a.T @ b` of FP8 rows on Hopper, for a weight's gradient.

Its tensor cores want both operands transposed. Only the narrower is transposed in memory, and the wider in registers.
Lowering the wider's rows there takes a sixth more time, so as a rule the narrower takes the whole shift. They share it
only where a few rows tower over the rest, as an attention sink's do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from archspan.kernels.fp8 import Fp8
from archspan.kernels.fp8_triton import TILE, reciprocal, row_divisors, row_numbers
from archspan.kernels.hopper import (
    Ring,
    Shared,
    Tiled,
    arrive,
    barriers,
    claim,
    flat,
    free,
    product_layout,
    slots_for,
    take,
    tiled,
)
from archspan.kernels.tiles import blocks
from archspan.kernels.tiles_hopper import STAGES, holding, place, results, staging, tiling, write

LARGEST_LONE_SHIFT = gl.constexpr(7)  # on average over the rows; an element 1% of its row's largest then stays normal

# Four rows of two adjacent columns to the four rows of each column; and the same with each row times its factor.
_PART = gl.constexpr("prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;")
_SCALE_AND_PART = gl.constexpr("""{
    .reg .b16 x<4>, f<4>; .reg .b32 y<4>, g<4>, low, high;
    mov.b32 {x0, x1}, $2; mov.b32 {x2, x3}, $3; mov.b32 {f0, f1}, $4; mov.b32 {f2, f3}, $5;
""" + "".join(
    f"""    cvt.rn.f16x2.e4m3x2 y{i}, x{i}; mov.b32 g{i}, {{f{i}, f{i}}}; mul.f16x2 y{i}, y{i}, g{i};
    cvt.rn.satfinite.e4m3x2.f16x2 x{i}, y{i};
""" for i in range(4)
) + """    mov.b32 low, {x0, x1}; mov.b32 high, {x2, x3};
    prmt.b32 $0, low, high, 0x6420; prmt.b32 $1, low, high, 0x7531;
}""")  # fmt: skip


@gluon.jit
def _task(tile: gl.tensor, work: gl.tuple, COLUMNS: gl.constexpr) -> gl.tuple:
    """A tile's matrix, row and column; the first row of the operands that it sums over, and its steps from there."""
    _, down, across, depth, bounds = work
    matrix = tile // (down * across)
    row, column = place(tile % (down * across), down, across, COLUMNS)
    start, stop = (0, depth) if bounds is None else (gl.load(bounds + matrix), gl.load(bounds + matrix + 1))
    return matrix, row, column, start, gl.cdiv(stop - start, 128)


@gluon.jit
def _fetch(ring: Ring, a: Tiled, b: Tiled, factors: Tiled, work: gl.tuple) -> None:
    count = 0
    for tile in range(gl.program_id(0), work[0], gl.num_programs(0)):
        _, row, column, start, steps = _task(tile, work, b.block_type.shape[0])
        for step in range(steps):
            slot, full = claim(ring, count, a.block_type.nbytes + b.block_type.nbytes + factors.block_type.nbytes)
            tma.async_copy_global_to_shared(a, [start + step * 128, row], full, ring[0][0].index(slot))
            tma.async_copy_global_to_shared(b, [column, start + step * 128], full, ring[0][1].index(slot))
            tma.async_copy_global_to_shared(factors, [start + step * 128], full, ring[0][2].index(slot))
            count += 1


@gluon.jit
def _transposed(slot: Shared, factors: Shared, SUMS: gl.constexpr, LOWER: gl.constexpr) -> gl.tensor:
    """A tile [128, 64], stored as 32 pairs of columns, transposed into a left operand.

    Only 16-bit values are transposed as they are loaded, so two columns go as one. That shuffles every 16 rows as
    `_transpose_shuffled` does, and puts the 8 even ones of every 16 columns before the odd ones.
    """
    LOADED: gl.constexpr = gl.DistributedLinearLayout(
        [[1, 0], [8, 0], [16, 0], [32, 0], [64, 0]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], [[0, 8], [0, 16]], [],
        [128, 32],
    )  # fmt: skip
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4)
    pairs = slot.load(LOADED)
    pairs = pairs.reshape([8, 2, 4, 2, 32]).permute((4, 0, 2, 1, 3)).reshape([32, 128])
    if LOWER:
        factor = factors.load(gl.SliceLayout(0, pairs.type.layout))[None, :]
        even, odd = gl.inline_asm_elementwise(
            _SCALE_AND_PART, "=r,=r,r,r,r,r", [pairs, factor], (gl.int8, gl.int8), True, 4
        )
    else:
        even, odd = gl.inline_asm_elementwise(_PART, "=&r,=&r,r,r", [pairs], (gl.int8, gl.int8), True, 4)
    bits = gl.join(even, odd).reshape([4, 8, 128, 2]).permute((0, 3, 1, 2)).reshape([64, 128])
    return gl.convert_layout(bits.to(gl.float8e4nv, bitcast=True), LEFT)


@gluon.jit
def _sum(
    ring: Ring, turns: Shared, count: gl.tensor, steps: gl.tensor, LOWER: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    COLUMNS: gl.constexpr = ring[0][1].shape[1]
    SUMS: gl.constexpr = product_layout(COLUMNS, 8)
    sums = gl.zeros([64, COLUMNS], gl.float32, SUMS)
    for step in range(steps):
        slot = take(ring, count + step)
        pairs = holding(ring[0][0].index(slot), gl.int16).slice(32 * HALF, 32, 1)
        left = _transposed(pairs, ring[0][2].index(slot), SUMS, LOWER)
        # The groups take turns, so that one makes its operand during the other's product.
        mbarrier.wait(turns.index(HALF), (count + step & 1) ^ (1 - HALF))
        pending = warpgroup_mma(left, ring[0][1].index(slot).permute((1, 0)), sums, is_async=True)
        arrive(turns.index(1 - HALF))
        sums = warpgroup_mma_wait(0, [pending])
        free(ring, count + step)
    return sums


@gluon.jit
def _multiply(
    ring: Ring, turns: Shared, out: Tiled, staged: Shared, summary: gl.tensor, work: gl.tuple,
    ADD: gl.constexpr, FLIP: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: gl.constexpr = ring[0][1].shape[1]
    count, factor, shared = 0, gl.load(summary), gl.load(summary + 1) > LARGEST_LONE_SHIFT
    for tile in range(gl.program_id(0), work[0], gl.num_programs(0)):
        matrix, row, column, _, steps = _task(tile, work, COLUMNS)
        if shared:  # noqa: SIM108
            sums = _sum(ring, turns, count, steps, True, HALF)
        else:
            sums = _sum(ring, turns, count, steps, False, HALF)
        values = (sums * factor).to(out.dtype).reshape([4, 2, 8, COLUMNS]).permute((0, 2, 1, 3)).reshape([64, COLUMNS])
        write(out, staged, values, matrix, row + 64 * HALF, column, ADD, FLIP)
        count += steps
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "down", "across", "depth"])
def _outer_matmul(
    out: Tiled, a: Tiled, b: Tiled, factors: Tiled, summary: gl.tensor, bounds: gl.tensor,
    tiles: int, down: int, across: int, depth: int, STAGES: gl.constexpr, ADD: gl.constexpr, FLIP: gl.constexpr,
) -> None:  # fmt: skip
    slots = slots_for(a, STAGES), slots_for(b, STAGES), slots_for(factors, STAGES)
    ring, staged = (slots, barriers(STAGES, 1), barriers(STAGES, 2)), staging(out)
    work, turns = (tiles, down, across, depth, bounds), barriers(2, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (ring, turns, out, staged.index(0), summary, work, ADD, FLIP, gl.constexpr(0))),
            (_multiply, (ring, turns, out, staged.index(1), summary, work, ADD, FLIP, gl.constexpr(1))),
            (_fetch, (ring, a, b, factors, work)),
        ],
        [4, 1],
        [232, 40],
    )


@triton.jit
def _transpose_shuffled(
    x: tl.tensor, divisors: tl.tensor, others: tl.tensor, summary: tl.tensor, out: tl.tensor, factors: tl.tensor,
    rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The narrower operand, and the wider's factors. Every 16 rows come in the order 0 1 8 9 2 3 10 11 4 5 ..."""
    at = row_numbers(tl.program_id(1), ROWS)
    row = at & -15 | (at & 12) >> 1 | (at & 2) << 2
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, other = (at < rows) & (column < columns), tl.load(others + row, at < rows, 1.0)
    divisor = tl.load(divisors + row, at < rows, 1.0) * tl.where(tl.load(summary + 1) > LARGEST_LONE_SHIFT, 1.0, other)
    values = tl.load(x + row * columns + column, inside).to(tl.float16) * reciprocal(divisor).to(tl.float16)
    tl.store(out + column * rows + at, values.to(out.dtype.element_ty), inside)
    if tl.program_id(0) == 0:
        tl.store(factors + at, reciprocal(other), at < rows)


def multiply_transposed(totals: Tensor, a: Fp8, b: Fp8, add: bool, bounds: Tensor | None) -> None:
    """Each matrix of `totals` sums over the rows between two `bounds`; without those, the only one over all rows."""
    (divisors, summary), flip = row_divisors(a, b), a.shape[1] < b.shape[1]
    wide, narrow = (b, a) if flip else (a, b)
    rows, columns = narrow.shape
    right, factors = narrow.bits.new_empty(columns, rows), narrow.bits.new_empty(rows, dtype=torch.float16)
    _transpose_shuffled[blocks(columns, TILE["COLUMNS"]), blocks(rows, TILE["ROWS"])](
        narrow.bits, divisors[int(not flip)], divisors[int(flip)], summary, right, factors, rows, columns, **TILE
    )
    width, down, across, programs = tiling(len(totals), wide.shape[1], len(right), totals.device)
    _outer_matmul[(programs,)](
        results(totals, width, flip), tiled(wide.bits, 128, 128), tiled(right, width, 128), flat(factors, 128),
        summary, bounds, len(totals) * down * across, down, across, len(a), STAGES[width], add, flip, num_warps=4,
    )  # fmt: skip
