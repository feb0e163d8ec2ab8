"""The Triton twins of `matmul.py`."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from archspan.kernels import matmul
from archspan.kernels.fp8 import E4M3
from archspan.kernels.tiles import blocks, power_of_two

# Two programs fit on a multiprocessor, so one's addition hides behind the other's product.
ADD = {"TILE": 128, "GROUP": 16, "num_warps": 4, "num_stages": 3}
THIN = {"ROWS": 128, "DEPTH": 64, "num_warps": 4, "num_stages": 3}
THIN_PROGRAMS = 512


@triton.jit
def _add_matmul(
    total: tl.tensor_descriptor, a: tl.tensor_descriptor, b: tl.tensor_descriptor, scale: tl.tensor,
    down: int, across: int, depth: int, TILE: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    # Programs that run together take a few rows of tiles, so that their operands stay in the cache.
    first, place = tl.program_id(0) // (GROUP * across) * GROUP, tl.program_id(0) % (GROUP * across)
    height = tl.minimum(down - first, GROUP)
    row, column = (first + place % height) * TILE, place // height * TILE
    product = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, depth, TILE):
        product = tl.dot(a.load([row, start]), b.load([column, start]).T, product)
    total.store([row, column], (total.load([row, column]).to(tl.float32) + product * tl.load(scale)).to(total.dtype))


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9


def add_matmul(total: Tensor, a: Tensor, b: Tensor, scale: Tensor) -> None:
    if a.dtype != E4M3 or not _is_hopper(a.device):  # its sum is a fast one, and it has been timed only on Hopper
        return matmul.add_matmul.__wrapped__(total, a, b, scale)  # type: ignore[attr-defined]
    tile = ADD["TILE"]
    down, across = blocks(len(a), tile), blocks(len(b), tile)
    tiled = (TensorDescriptor.from_tensor(matrix, [tile, tile]) for matrix in (total, a, b))
    _add_matmul[(down * across,)](*tiled, scale, down, across, a.shape[1], **ADD)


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
