"""What the optimizers' kernels share: their tiles, and the Triton form of `noise.py`."""

import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.noise import FIRST, SECOND, Noise
from archspan.kernels.tiles import blocks

_FIRST, _SECOND = tl.constexpr(FIRST), tl.constexpr(SECOND)
TILE = {"ROWS": 4, "COLUMNS": 512, "num_warps": 8}
CHANGING = ["rows", "step"]  # Triton would compile again for a multiple of 16


def launch(function: triton.JITFunction, matrix: Tensor, noise: Noise, *arguments: object) -> None:
    """Over the tiles of `matrix`, for a kernel whose last parameters are those of `own_tile`."""
    rows, columns = len(matrix) // len(noise.keys), matrix.shape[1]
    grid = blocks(rows, TILE["ROWS"]) * blocks(columns, TILE["COLUMNS"]), len(noise.keys)
    function[grid](*arguments, *noise, rows, columns, **TILE)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def own_tile(
    keys: tl.tensor, step: int, rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets, which of them are inside its block of `rows`, and their random bits."""
    across, block = tl.cdiv(columns, COLUMNS), tl.program_id(1)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bits = _mix(_mix(row + tl.load(keys + 2 * block)) ^ (_mix(column + tl.load(keys + 2 * block + 1)) ^ step))
    return (block.to(tl.int64) * rows + row) * columns + column, (row < rows) & (column < columns), bits


@triton.jit
def rounded_for(target: tl.tensor, values: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Stochastically, if `target` points to bf16."""
    if target.dtype.element_ty == tl.bfloat16:
        values = ((values.to(tl.int32, bitcast=True) + (bits & 0xFFFF)) & -0x10000).to(tl.float32, bitcast=True)
    return values
