"""What the optimizers' kernels share: their tiles, and the Triton form of `noise.py`."""

import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8_triton import row_numbers
from archspan.kernels.noise import FIRST, SECOND
from archspan.kernels.tiles import blocks

_FIRST, _SECOND = tl.constexpr(FIRST), tl.constexpr(SECOND)
TILE = {"ROWS": 4, "COLUMNS": 512, "num_warps": 8}
CHANGING = ["rows", "row_key", "column_key"]  # Triton would compile again for a multiple of 16


def grid_over(matrix: Tensor) -> tuple[int]:
    return (blocks(len(matrix), TILE["ROWS"]) * blocks(matrix.shape[1], TILE["COLUMNS"]),)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def own_tile(
    row_key: int, column_key: int, rows: int, columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's offsets, which of them are inside the matrix, and their random bits."""
    across = tl.cdiv(columns, COLUMNS)
    row = row_numbers(tl.program_id(0) // across, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    bits = _mix(_mix(row.to(tl.int32) + row_key) ^ _mix(column + column_key))
    return row * columns + column, (row < rows) & (column < columns), bits


@triton.jit
def rounded_for(target: tl.tensor, values: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Stochastically, if `target` points to bf16."""
    if target.dtype.element_ty == tl.bfloat16:
        values = ((values.to(tl.int32, bitcast=True) + (bits & 0xFFFF)) & -0x10000).to(tl.float32, bitcast=True)
    return values
