"""The Triton twin of `matmul.py`'s thin product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.tiles import blocks, power_of_two

THIN = {"ROWS": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 3}
THIN_PROGRAMS = 512


@triton.jit
def _thin_matmul(
    bits: tl.tensor, other: tl.tensor, partials: tl.tensor, rows: int, depth: int, span: int,
    TRANSPOSED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    product = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, span, DEPTH):
        inner = tl.program_id(1).to(tl.int64) * span + start + tl.arange(0, DEPTH)
        at = row + inner[None, :] * rows if TRANSPOSED else row * depth + inner[None, :]
        inside = (row < rows) & (inner[None, :] < depth)
        right = tl.load(other + inner[:, None] * WIDTH + column, (inner[:, None] < depth) & (column < WIDTH), 0.0)
        left = tl.load(bits + at, inside, 0.0).to(tl.float32)  # the direct cast to bf16 is a slow instruction
        product = tl.dot(left.to(right.dtype), right, product)
    own = partials + tl.program_id(1).to(tl.int64) * rows * WIDTH
    tl.store(own + row * WIDTH + column, product, (row < rows) & (column < WIDTH))


def thin_matmul(bits: Tensor, other: Tensor) -> Tensor:
    (rows, depth), width = bits.shape, other.shape[1]
    down, block = blocks(rows, THIN["ROWS"]), min(64, max(16, power_of_two(width)))
    span = blocks(depth, THIN["DEPTH"] * blocks(THIN_PROGRAMS, down)) * THIN["DEPTH"]  # the sum is cut to fill the GPU
    partials = other.new_empty(blocks(depth, span), rows, width, dtype=torch.float32)
    grid = (down, len(partials), blocks(width, block))
    transposed = not bits.is_contiguous()
    _thin_matmul[grid](bits, other.contiguous(), partials, rows, depth, span, transposed, width, block, **THIN)
    return partials.sum(0)
