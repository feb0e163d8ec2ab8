"""The Triton twin of `cached.py`. It reads only the keys that a slot has, and shares long ones out among programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.grouped_triton import dot, is_exact
from archspan.kernels.tiles import blocks, power_of_two

PROGRAMS = 264  # that fill a GPU
SHORTEST_PART = 512  # keys; joining the parts takes as long as reading so many
KEYS = 64


@triton.jit(do_not_specialize=["room", "window"])
def _cached_attention(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, starts: tl.tensor, out: tl.tensor, normalizers: tl.tensor,
    room: int, window: int, scale: float, COUNT: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, EXACT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pair, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, column = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    query = ((pair // KV_HEADS * COUNT + row // GROUP) * KV_HEADS + pair % KV_HEADS) * GROUP + row % GROUP
    inside = (row < COUNT * GROUP) & (column < SIZE)
    queries = tl.load(q + query * SIZE + column, inside, 0.0)

    start = tl.load(starts + pair // KV_HEADS).to(tl.int32)
    place, first = start + row // GROUP, tl.maximum(0, start - window + 1)
    share = tl.cdiv(start + COUNT - first, tl.num_programs(1) * KEYS) * KEYS
    stop = tl.minimum(start + COUNT, first + (part + 1) * share)
    best, total = tl.full([ROWS, 1], -1e30, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for base in range(first + part * share, stop, KEYS):
        key = base + tl.arange(0, KEYS)
        at, there = (pair * room + key[:, None]) * SIZE + column, (key[:, None] < stop) & (column < SIZE)
        scores = dot(queries, tl.trans(tl.load(keys + at, there, 0.0)), None, EXACT) * scale
        scores = tl.where((key[None, :] <= place) & (key[None, :] > place - window), scores, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        weights, kept = tl.exp(scores - higher), tl.exp(best - higher)
        sums = dot(weights.to(queries.dtype), tl.load(values + at, there, 0.0), sums * kept, EXACT)
        best, total = higher, total * kept + tl.sum(weights, 1, keep_dims=True)

    query += part * tl.num_programs(0) * COUNT * GROUP
    total = tl.maximum(total, 1e-30)  # of a part without keys
    tl.store(out + query * SIZE + column, (sums / total).to(out.dtype.element_ty), inside)
    if normalizers is not None:
        tl.store(normalizers + query, best + tl.log(total), row < COUNT * GROUP)


def cached_attention(q: Tensor, keys: Tensor, values: Tensor, starts: Tensor, window: int) -> Tensor:
    (slots, count, heads, size), (kv_heads, room) = q.shape, keys.shape[1:3]
    parts = max(1, min(PROGRAMS // (slots * kv_heads), min(room, window) // SHORTEST_PART))
    out = q.new_empty(parts, *q.shape, dtype=q.dtype if parts == 1 else torch.float32)
    normalizers = None if parts == 1 else out.new_empty(*out.shape[:-1], 1)
    group, block = heads // kv_heads, max(16, power_of_two(size))
    rows = min(64, max(16, power_of_two(count * group)))
    _cached_attention[slots * kv_heads, parts, blocks(count * group, rows)](
        q.contiguous(), keys, values, starts, out, normalizers, room, window, size**-0.5,
        count, kv_heads, group, size, is_exact(q), rows, KEYS if block * q.element_size() <= 256 else KEYS // 2, block,
    )  # fmt: skip
    return out[0] if normalizers is None else (out * normalizers.softmax(0)).sum(0).to(q.dtype)
