"""What the FP8 products on Hopper share: each program takes tiles of 128 rows in turn, half for each group of warps."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from archspan.kernels.hopper import Shared, Tiled, add_to_global, barrier, multiprocessors, swizzled
from archspan.kernels.tiles import blocks

BAND = gl.constexpr(16)  # rows of tiles that programs running together take, so that their operands stay in the cache
STAGES = {256: 3, 128: 5}  # by a tile's width; what shared memory has room for
STAGED_BYTES = 32768  # of a result, that a group hands over at a time


class Tiling(NamedTuple):
    width: int
    down: int
    across: int
    programs: int


def tiling(count: int, rows: int, columns: int, device: torch.device) -> Tiling:
    """For `count` results. Wide tiles read less, and narrow ones may leave fewer programs idle."""
    programs, down = multiprocessors(device), blocks(rows, 128)
    width = min((256, 128), key=lambda width: blocks(count * down * blocks(columns, width), programs) * (width + 24))
    return Tiling(width, down, blocks(columns, width), min(programs, count * down * blocks(columns, width)))


def results(out: Tensor, width: int, flip: bool = False) -> TensorDescriptor:
    """A stack of matrices for `write`."""
    part = min(width, STAGED_BYTES // 64 // out.element_size())
    tile = [1, part, 64] if flip else [1, 64, part]
    return TensorDescriptor(out, out.shape, out.stride(), tile, swizzled(128, 8 * out.element_size(), 3))


@gluon.jit
def place(tile: gl.tensor, down: gl.tensor, across: gl.tensor, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    first, within = tile // (BAND * across) * BAND, tile % (BAND * across)
    height = gl.minimum(down - first, BAND)
    return (first + within % height) * 128, within // height * COLUMNS


@gluon.jit
def holding(slot: Shared, DTYPE: gl.constexpr) -> Shared:
    """A slot's rows are 128 bytes, whatever is in them."""
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, BITS)
    return slot._reinterpret(DTYPE, [slot.shape[0], 1024 // BITS], LAYOUT)


@gluon.jit
def staging(out: Tiled) -> Shared:
    """Room for each group's part of a result."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, out.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(out.dtype, [2, out.block_type.shape[1], out.block_type.shape[2]], LAYOUT)


@gluon.jit
def write(
    out: Tiled, staged: Shared, values: gl.tensor, matrix: gl.tensor, row: gl.tensor, column: gl.tensor,
    ADD: gl.constexpr, FLIP: gl.constexpr,
) -> None:  # fmt: skip
    """A group's 64 rows, in as many parts as `staged` needs. With `FLIP` they become columns."""
    WIDTH: gl.constexpr = values.shape[1] // 2
    if values.shape[1] > staged.shape[0 if FLIP else 1]:
        left, right = gl.split(values.reshape([64, 2, WIDTH]).permute((0, 2, 1)))
        write(out, staged, left, matrix, row, column, ADD, FLIP)
        write(out, staged, right, matrix, row, column + WIDTH, ADD, FLIP)
    else:
        tma.store_wait(0)
        barrier()
        staged.store(values.permute((1, 0)) if FLIP else values)
        fence_async_shared()
        barrier()
        tile = staged._reinterpret(out.dtype, out.block_type.shape, out.layout)
        if ADD:
            add_to_global(out, [matrix, column, row] if FLIP else [matrix, row, column], tile)
        else:
            tma.async_copy_shared_to_global(out, [matrix, column, row] if FLIP else [matrix, row, column], tile)
