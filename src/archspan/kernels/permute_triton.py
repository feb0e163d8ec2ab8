"""The Triton twins of `permute.py`."""

import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8 import values_and_scales
from archspan.kernels.fp8_triton import empty_rows, row_numbers, store_rows
from archspan.kernels.tiles import blocks, power_of_two, row_tile

SPREAD = {"elements": 4096, "per_thread": 64}
COLLECT_COLUMNS = 1024


@triton.jit(do_not_specialize=["rows"])
def _spread(
    x: tl.tensor, x_scales: tl.tensor, sources: tl.tensor, out: tl.tensor, scales: tl.tensor, rows: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    source = tl.load(sources + row, row < rows, -1)
    values = tl.load(x + source * WIDTH + column, (source >= 0) & (column < WIDTH), 0.0).to(tl.float32)
    if x_scales is not None:
        values *= tl.load(x_scales + source, source >= 0, 0.0)
    store_rows(out, scales, values, row, rows, WIDTH)


def spread(x: Tensor, sources: Tensor, fp8: bool) -> Tensor:
    rows, width = len(sources), x.shape[1]
    bits, x_scales = values_and_scales(x)
    result, values, scales = empty_rows(bits.new_empty((), dtype=x.dtype).expand(rows), width, fp8)
    tile = row_tile(width, **SPREAD)
    _spread[(blocks(rows, tile["ROWS"]),)](bits, x_scales, sources, values, scales, rows, width, **tile)
    return result


@triton.jit
def _collect(
    x: tl.tensor, places: tl.tensor, addend: tl.tensor, out: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for index in tl.static_range(COUNT):
        place = tl.load(places + row * COUNT + index)
        total += tl.load(x + place * WIDTH + column, (place >= 0) & (column < WIDTH), 0.0).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + row * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def collect(x: Tensor, places: Tensor, addend: Tensor | None) -> Tensor:
    (rows, count), width = places.shape, x.shape[1]
    out, block = x.new_empty(rows, width), min(COLLECT_COLUMNS, power_of_two(width))
    addend = None if addend is None else addend.contiguous()
    _collect[rows, blocks(width, block)](x.contiguous(), places, addend, out, count, width, block, num_warps=4)
    return out
