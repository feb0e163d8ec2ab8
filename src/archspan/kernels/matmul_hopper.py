"""The twins of `matmul.py` for Hopper, for what cuBLAS needs more passes to do. Without that, cuBLAS is the faster."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from archspan.kernels import matmul
from archspan.kernels.fp8 import E4M3, Fp8
from archspan.kernels.fp8_triton import row_divisors, transpose_shuffled
from archspan.kernels.hopper import (
    Ring,
    Shared,
    Tiled,
    add_to_global,
    aligned,
    barrier,
    barriers,
    claim,
    flat,
    free,
    multiprocessors,
    product_layout,
    slots_for,
    take,
    tiled,
)
from archspan.kernels.matmul import LowRank
from archspan.kernels.tiles import blocks

BAND = gl.constexpr(16)  # rows of tiles that programs running together take, so that their operands stay in the cache
STAGES = {256: 3, 128: 5}  # by a tile's width; what shared memory has room for
STAGED_BYTES = 32768  # of a result, that a group hands over at a time

# Four rows of two adjacent columns, each row times its factor, to the four rows of each column.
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
def _place(tile: gl.tensor, grid: gl.tuple, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    down, across = grid
    first, place = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = gl.minimum(down - first, BAND)
    return (first + place % height) * 128, place // height * COLUMNS


@gluon.jit
def _as(slot: Shared, DTYPE: gl.constexpr) -> Shared:
    """A slot's rows are 128 bytes, whatever is in them."""
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, BITS)
    return slot._reinterpret(DTYPE, [slot.shape[0], 1024 // BITS], LAYOUT)


@gluon.jit
def _write(
    out: Tiled, staged: Shared, values: gl.tensor, row: gl.tensor, column: gl.tensor,
    ADD: gl.constexpr, FLIP: gl.constexpr,
) -> None:  # fmt: skip
    """A group's 64 rows, in as many parts as `staged` needs. With `FLIP` they become columns."""
    WIDTH: gl.constexpr = values.shape[1] // 2
    if values.shape[1] > staged.shape[0 if FLIP else 1]:
        left, right = gl.split(values.reshape([64, 2, WIDTH]).permute((0, 2, 1)))
        _write(out, staged, left, row, column, ADD, FLIP)
        _write(out, staged, right, row, column + WIDTH, ADD, FLIP)
    else:
        tma.store_wait(0)
        barrier()
        staged.store(values.permute((1, 0)) if FLIP else values)
        fence_async_shared()
        barrier()
        if ADD:
            add_to_global(out, [column, row] if FLIP else [row, column], staged)
        else:
            tma.async_copy_shared_to_global(out, [column, row] if FLIP else [row, column], staged)


@gluon.jit
def _fetch_pairs(ring: Ring, pairs: gl.tuple, steps: gl.tuple, grid: gl.tuple) -> None:
    count = 0
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = _place(tile, grid, ring[0][1].shape[1])
        for i in gl.static_range(2):
            for step in range(steps[i]):
                slot, full = claim(ring, count, pairs[i][0].block_type.nbytes + pairs[i][1].block_type.nbytes)
                start, count = step * pairs[i][0].block_type.shape[1], count + 1
                a, b = _as(ring[0][0].index(slot), pairs[i][0].dtype), _as(ring[0][1].index(slot), pairs[i][0].dtype)
                tma.async_copy_global_to_shared(pairs[i][0], [row, start], full, a)
                tma.async_copy_global_to_shared(pairs[i][1], [column, start], full, b)


@gluon.jit
def _sum(
    ring: Ring, count: gl.tensor, steps: gl.tensor, sums: gl.tensor, DTYPE: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = product_layout(sums.shape[1], DTYPE.primitive_bitwidth)
    sums = gl.convert_layout(sums, LAYOUT, assert_trivial=True)
    for step in range(steps):
        slot = take(ring, count + step)
        a, b = _as(ring[0][0].index(slot), DTYPE).slice(64 * HALF, 64), _as(ring[0][1].index(slot), DTYPE)
        sums = warpgroup_mma_wait(1, [warpgroup_mma(a, b.permute((1, 0)), sums, is_async=True)])  # for the one before
        if step > 0:
            free(ring, count + step - 1)
    sums = warpgroup_mma_wait(0, [sums])
    free(ring, count + steps - 1)
    return sums


@gluon.jit
def _multiply(
    ring: Ring, out: Tiled, staged: Shared, scales: gl.tuple, steps: gl.tuple, grid: gl.tuple, HALF: gl.constexpr
) -> None:
    COLUMNS: gl.constexpr = ring[0][1].shape[1]
    SUMS: gl.constexpr = product_layout(COLUMNS, 8)
    by_row, rows, scale = scales
    count = 0
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = _place(tile, grid, COLUMNS)
        own = row + 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, SUMS))
        factor = gl.load(by_row + own, own < rows) * gl.load(scale)
        sums = _sum(ring, count, steps[0], gl.zeros([64, COLUMNS], gl.float32, SUMS), gl.float8e4nv, HALF)
        adapted = _sum(ring, count + steps[0], steps[1], sums * factor[:, None], gl.bfloat16, HALF)
        _write(out, staged, adapted.to(out.dtype), row + 64 * HALF, column, False, False)
        count += steps[0] + steps[1]
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "depth", "rank", "down", "across"])
def _adapted_matmul(
    out: Tiled, a: Tiled, b: Tiled, low: Tiled, up: Tiled, by_row: gl.tensor, scale: gl.tensor,
    rows: int, depth: int, rank: int, down: int, across: int, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    ring = (slots_for(a, STAGES), slots_for(b, STAGES)), barriers(STAGES, 1), barriers(STAGES, 2)
    staged, scales, grid = slots_for(out, 2), (by_row, rows, scale), (down, across)
    steps = gl.cdiv(depth, 128), gl.cdiv(rank, 64)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (ring, out, staged.index(0), scales, steps, grid, gl.constexpr(0))),
            (_multiply, (ring, out, staged.index(1), scales, steps, grid, gl.constexpr(1))),
            (_fetch_pairs, (ring, ((a, b), (low, up)), steps, grid)),
        ],
        [4, 1],
        [232, 40],
    )


def _tiling(rows: int, columns: int, device: torch.device) -> tuple[int, int, int, int]:
    """A tile's width, the tiles down and across, and the programs. Wide tiles read less; narrow ones may waste less."""
    programs, down = multiprocessors(device), blocks(rows, 128)
    width = min((256, 128), key=lambda width: blocks(down * blocks(columns, width), programs) * (width + 24))
    return width, down, blocks(columns, width), min(programs, down * blocks(columns, width))


def fast_matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, low_rank: LowRank | None) -> Tensor:
    if low_rank is None:
        return matmul.scaled_matmul(a, b, a_scale, b_scale, fast=True)
    out, (low, up) = a.new_empty(len(a), len(b), dtype=torch.bfloat16), map(aligned, low_rank)
    width, down, across, programs = _tiling(len(a), len(b), a.device)
    _adapted_matmul[(programs,)](
        tiled(out, 64, width), tiled(a, 128, 128), tiled(b, width, 128), tiled(low, 128, 64), tiled(up, width, 64),
        a_scale, b_scale, *a.shape, low.shape[1], down, across, STAGES[width], num_warps=4,
    )  # fmt: skip
    return out


@gluon.jit
def _fetch_rows(ring: Ring, a: Tiled, b: Tiled, factors: Tiled, steps: gl.tensor, grid: gl.tuple) -> None:
    count = 0
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = _place(tile, grid, b.block_type.shape[0])
        for step in range(steps):
            slot, full = claim(ring, count, a.block_type.nbytes + b.block_type.nbytes + factors.block_type.nbytes)
            tma.async_copy_global_to_shared(a, [step * 128, row], full, ring[0][0].index(slot))
            tma.async_copy_global_to_shared(b, [column, step * 128], full, ring[0][1].index(slot))
            tma.async_copy_global_to_shared(factors, [step * 128], full, ring[0][2].index(slot))
            count += 1


@gluon.jit
def _transposed(slot: Shared, factors: Shared, SUMS: gl.constexpr) -> gl.tensor:
    """A tile [64, 64], stored as 32 pairs of columns, transposed into a left operand.

    Only 16-bit values are transposed as they are loaded, so two columns go as one. That shuffles every 16 rows as
    `transpose_shuffled` does, and puts the 8 even ones of every 16 columns before the odd ones.
    """
    LOADED: gl.constexpr = gl.DistributedLinearLayout(
        [[1, 0], [8, 0], [16, 0], [32, 0]], [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]], [[0, 8], [0, 16]], [],
        [64, 32],
    )  # fmt: skip
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4)
    pairs = slot.load(LOADED)
    pairs = pairs.reshape([4, 2, 4, 2, 32]).permute((4, 0, 2, 1, 3)).reshape([32, 64])
    factor = factors.load(gl.SliceLayout(0, pairs.type.layout))[None, :]
    even, odd = gl.inline_asm_elementwise(
        _SCALE_AND_PART, "=r,=r,r,r,r,r", [pairs, factor], (gl.int8, gl.int8), True, 4
    )
    bits = gl.join(even, odd).reshape([4, 8, 64, 2]).permute((0, 3, 1, 2)).reshape([64, 64])
    return gl.convert_layout(bits.to(gl.float8e4nv, bitcast=True), LEFT)


@gluon.jit
def _multiply_transposed(
    ring: Ring, out: Tiled, staged: Shared, scale: gl.tensor, steps: gl.tensor, grid: gl.tuple,
    ADD: gl.constexpr, FLIP: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: gl.constexpr = ring[0][1].shape[1]
    SUMS: gl.constexpr = product_layout(COLUMNS, 8)
    count, factor = 0, gl.load(scale)
    for tile in range(gl.program_id(0), grid[0] * grid[1], gl.num_programs(0)):
        row, column = _place(tile, grid, COLUMNS)
        sums = gl.zeros([64, COLUMNS], gl.float32, SUMS)
        for step in range(steps):
            slot, pending = take(ring, count + step), sums
            for part in gl.static_range(2):  # the second is made ready during the first's product
                pairs = _as(ring[0][0].index(slot), gl.int16).slice(64 * part, 64).slice(32 * HALF, 32, 1)
                left = _transposed(pairs, ring[0][2].index(slot).slice(64 * part, 64), SUMS)
                right = ring[0][1].index(slot).slice(64 * part, 64, 1).permute((1, 0))
                pending = warpgroup_mma(left, right, pending, is_async=True)
            sums = warpgroup_mma_wait(0, [pending])
            free(ring, count + step)
        values = (sums * factor).to(out.dtype).reshape([4, 2, 8, COLUMNS]).permute((0, 2, 1, 3)).reshape([64, COLUMNS])
        _write(out, staged, values, row + 64 * HALF, column, ADD, FLIP)
        count += steps
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["depth", "down", "across"])
def _outer_matmul(
    out: Tiled, a: Tiled, b: Tiled, factors: Tiled, scale: gl.tensor, depth: int, down: int, across: int,
    STAGES: gl.constexpr, ADD: gl.constexpr, FLIP: gl.constexpr,
) -> None:  # fmt: skip
    slots = slots_for(a, STAGES), slots_for(b, STAGES), slots_for(factors, STAGES)
    ring, staged = (slots, barriers(STAGES, 1), barriers(STAGES, 2)), slots_for(out, 2)
    steps, grid = gl.cdiv(depth, 128), (down, across)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply_transposed, (ring, out, staged.index(0), scale, steps, grid, ADD, FLIP, gl.constexpr(0))),
            (_multiply_transposed, (ring, out, staged.index(1), scale, steps, grid, ADD, FLIP, gl.constexpr(1))),
            (_fetch_rows, (ring, a, b, factors, steps, grid)),
        ],
        [4, 1],
        [232, 40],
    )


def outer_matmul(total: Tensor, a: Fp8, b: Fp8, add: bool) -> None:
    """Only the narrower operand is transposed in memory. The wider one is transposed in registers."""
    if a.bits.dtype != E4M3:
        return matmul.outer_matmul.__wrapped__(total, a, b, add)  # type: ignore[attr-defined]
    (divisors, scale), flip = row_divisors(a, b), a.shape[1] < b.shape[1]
    wide, narrow = (b, a) if flip else (a, b)
    right, factors = transpose_shuffled(narrow.bits, divisors[int(not flip)], divisors[int(flip)])
    width, down, across, programs = _tiling(wide.shape[1], len(right), total.device)
    staged = min(width, STAGED_BYTES // 64 // total.element_size())
    _outer_matmul[(programs,)](
        tiled(total, *((staged, 64) if flip else (64, staged))), tiled(wide.bits, 128, 128), tiled(right, width, 128),
        flat(factors, 128), scale, len(a), down, across, STAGES[width], add, flip, num_warps=4,
    )  # fmt: skip
