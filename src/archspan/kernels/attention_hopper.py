"""The twins of `attention.py` for Hopper: tiled attention with an online softmax, as in the FlashAttention papers.

Tiles lie on the packed rows, whatever the documents. Only a tile that a boundary or the diagonal crosses is masked.
"""

import math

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

from archspan.kernels.attention import Reach
from archspan.kernels.hopper import (
    Ring,
    Shared,
    Tiled,
    add_to_global,
    arrive,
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

LOG2_E = gl.constexpr(math.log2(math.e))
UNSEEN = gl.constexpr(-1e30)


@gluon.jit
def _between(scores: gl.tensor, low: gl.tensor, high: gl.tensor) -> gl.tensor:
    """Masks each row outside its columns from `low` to `high`. Bits 1 and 2 of a column are the thread's own."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    fixed, own = column & -7, column & 6
    return gl.where((fixed >= low[:, None] - own) & (fixed < high[:, None] - own), scores, UNSEEN)


@gluon.jit
def _turn(lap: gl.tensor) -> gl.tensor:
    """Programs take tiles in a zigzag, which evens out their work."""
    place = gl.where(lap % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    return lap * gl.num_programs(0) + place


@gluon.jit
def _laps(items: gl.tensor) -> gl.tensor:
    whole = items // gl.num_programs(0)
    return whole + (_turn(whole) < items).to(gl.int32)


@gluon.jit
def _queries(work: gl.tuple, lap: gl.tensor, HEADS: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The first row and the head of this lap's tile, and how many tiles of keys it sees."""
    first, by_query, _ = work
    row = gl.load(by_query + _turn(lap) // HEADS)
    return row, _turn(lap) % HEADS, (row - gl.load(first + row) + 127) // 128 + 1


@gluon.jit
def _put(ring: Ring, count: gl.tensor, source: Tiled, row: gl.tensor, head: gl.tensor) -> None:
    slot, full = claim(ring, count, source.block_type.nbytes)
    tma.async_copy_global_to_shared(source, [row, head * source.block_type.shape[1]], full, ring[0].index(slot))


@gluon.jit
def _fetch_keys(sources: gl.tuple, rings: gl.tuple, work: gl.tuple, HEADS: gl.constexpr, GROUP: gl.constexpr) -> None:
    count = 0
    for lap in range(_laps(work[2] * HEADS)):
        row, head, steps = _queries(work, lap, HEADS)
        _put(rings[0], 2 * lap, sources[0], row, head)
        _put(rings[0], 2 * lap + 1, sources[0], row + 64, head)
        for step in range(steps):
            _put(rings[1], count, sources[1], row - step * 128, head // GROUP)
            _put(rings[2], count, sources[2], row - step * 128, head // GROUP)
            count += 1


@gluon.jit
def _softmax(scores: gl.tensor, top: gl.tensor, total: gl.tensor, scale: gl.tensor) -> gl.tuple:
    higher = gl.maximum(top, gl.max(scores, 1) * scale)
    weights, fade = gl.exp2(scores * scale - higher[:, None]), gl.exp2(top - higher)
    return weights, higher, total * fade + gl.sum(weights, 1), fade


@gluon.jit
def _times_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def _attend(
    rings: gl.tuple, turns: Shared, work: gl.tuple, results: gl.tuple, HEADS: gl.constexpr, HALF: gl.constexpr
) -> None:
    """Half of each tile of queries, against tiles of keys from the diagonal backwards."""
    qs, ks, vs = rings
    first, _, tiles = work
    out, normalizers, rows, scale = results
    D: gl.constexpr = qs[0].shape[2]
    SCORES: gl.constexpr = product_layout(128)
    OUT: gl.constexpr = product_layout(D)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [256 // D, D // 8], [4, 1], [1, 0])
    count, played = 0, 0
    for lap in range(_laps(tiles * HEADS)):
        row, head, steps = _queries(work, lap, HEADS)
        query = row + 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
        earliest, latest = gl.load(first + query), gl.load(first + row + 64 * HALF + 63)
        q, blank = qs[0].index(take(qs, 2 * lap + HALF)), gl.zeros([64, 128], gl.float32, SCORES)
        pending = warpgroup_mma(q, ks[0].index(take(ks, count)).permute((1, 0)), blank, use_acc=False, is_async=True)
        scores = _between(warpgroup_mma_wait(0, [pending]), earliest - row, query + 1 - row)
        free(ks, count)
        top = gl.full([64], UNSEEN, gl.float32, gl.SliceLayout(1, SCORES))
        scores, top, total, fade = _softmax(scores, top, gl.zeros_like(top), scale)
        weights, sums = gl.convert_layout(scores.to(q.dtype), LEFT), gl.zeros([64, D], gl.float32, OUT)
        for step in range(1, steps):
            keys, key = ks[0].index(take(ks, count + 1)), row - step * 128
            mbarrier.wait(turns.index(HALF), (played & 1) ^ (1 - HALF))  # the halves take turns at the tensor cores
            next_scores = warpgroup_mma(q, keys.permute((1, 0)), blank, use_acc=False, is_async=True)
            next_sums = warpgroup_mma(weights, vs[0].index(take(vs, count)), _times_rows(sums, fade), is_async=True)
            arrive(turns.index(1 - HALF))
            scores = warpgroup_mma_wait(1, [next_scores])
            free(ks, count + 1)
            if key < latest:
                scores = _between(scores, earliest - key, gl.full_like(earliest, 128))
            scores, top, total, fade = _softmax(scores, top, total, scale)
            sums, weights = warpgroup_mma_wait(0, [next_sums, weights])
            free(vs, count)
            weights, count, played = gl.convert_layout(scores.to(q.dtype), LEFT), count + 1, played + 1
        free(qs, 2 * lap + HALF)
        last = warpgroup_mma(weights, vs[0].index(take(vs, count)), _times_rows(sums, fade), is_async=True)
        gl.store(normalizers + head * tiles * 128 + query, top + gl.log2(total))
        sums, weights = warpgroup_mma_wait(0, [last, weights])
        free(vs, count)
        count += 1
        own = row + 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, STORED))[:, None]
        at = (own.to(gl.int64) * HEADS + head) * D + gl.arange(0, D, gl.SliceLayout(0, STORED))[None, :]
        gl.store(out + at, gl.convert_layout(_times_rows(sums, 1 / total).to(q.dtype), STORED), own < rows)


@gluon.jit(do_not_specialize=["tiles", "rows"])
def _attention_forward(
    q: Tiled, k: Tiled, v: Tiled, out: gl.tensor, normalizers: gl.tensor, first: gl.tensor, by_query: gl.tensor,
    tiles: int, rows: int, scale: float, HEADS: gl.constexpr, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    qs = slots_for(q, 2), barriers(2, 1), barriers(2, 1)  # a slot for each half
    ks = slots_for(k, 2), barriers(2, 1), barriers(2, 2)
    vs = slots_for(v, 2), barriers(2, 1), barriers(2, 2)
    rings, turns = (qs, ks, vs), barriers(2, 1)
    work, results = (first, by_query, tiles), (out, normalizers, rows, scale * LOG2_E)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (rings, turns, work, results, HEADS, gl.constexpr(0))),
            (_attend, (rings, turns, work, results, HEADS, gl.constexpr(1))),
            (_fetch_keys, ((q, k, v), rings, work, HEADS, GROUP)),
        ],
        [4, 1],
        [232, 40],
    )


def attention(q: Tensor, k: Tensor, v: Tensor, seen: Reach) -> tuple[Tensor, Tensor]:
    (rows, heads, size), tiles = q.shape, len(seen.by_query)
    out, normalizers = q.new_empty(q.shape), q.new_empty(heads, len(seen.first), dtype=torch.float32)
    _attention_forward[(min(multiprocessors(q.device), tiles * heads),)](
        tiled(q, 64, size), tiled(k, 128, size), tiled(v, 128, size), out, normalizers, seen.first, seen.by_query,
        tiles, rows, size**-0.5, heads, heads // k.shape[1], num_warps=4,
    )  # fmt: skip
    return out, normalizers


@gluon.jit
def _step(place: gl.tuple, step: gl.tensor, GROUP: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first row and the head of the 64 queries that a tile of keys meets at this step."""
    _, kv_head, start, stride, _ = place
    return start + step // GROUP * stride, kv_head * GROUP + step % GROUP


@gluon.jit
def _fetch_queries(sources: gl.tuple, ring: Ring, place: gl.tuple, padded: gl.tensor, GROUP: gl.constexpr) -> None:
    D: gl.constexpr = sources[0].block_type.shape[1]
    for step in range(place[4]):
        row, head = _step(place, step, GROUP)
        slot, full = claim(ring, step, 2 * (sources[0].block_type.nbytes + sources[2].block_type.nbytes))
        for i in gl.static_range(2):
            tma.async_copy_global_to_shared(sources[i], [row, head * D], full, ring[0][i].index(slot))
            tma.async_copy_global_to_shared(sources[2 + i], [head * padded + row], full, ring[0][2 + i].index(slot))


@gluon.jit
def _start_grad_q(exchange: gl.tuple, keys: Shared, step: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """Half the columns of the queries' gradient of the step before, from both halves' gradients of the scores."""
    by_scores, written = exchange
    WIDTH: gl.constexpr = keys.shape[1] // 2
    LAYOUT: gl.constexpr = product_layout(WIDTH)
    mbarrier.wait(written.index((step + 1) % 2), ((step + 1) // 2 & 1) ^ 1)
    left, right = by_scores.index((step + 1) % 2).permute((1, 0)), keys.slice(WIDTH * HALF, WIDTH, 1)
    return warpgroup_mma(left, right, gl.zeros([64, WIDTH], gl.float32, LAYOUT), use_acc=False, is_async=True)


@gluon.jit
def _pull(
    held: gl.tuple, ring: Ring, exchange: gl.tuple, staged: Shared, results: gl.tuple, place: gl.tuple,
    stop: gl.tensor, scale: gl.tensor, GROUP: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    """Half a tile of keys against all its queries. Scores are transposed here: a row is a key."""
    all_keys, all_values, loaded = held
    all_queries, all_grads, normalizers, deltas = ring[0]
    grad_q, grad_k, grad_v = results
    D: gl.constexpr = all_keys.shape[2]
    SCORES: gl.constexpr = product_layout(64)
    SUMS: gl.constexpr = product_layout(D)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    first, kv_head, steps = place[0] + 64 * HALF, place[1], place[4]
    key = first + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
    stops, soonest = gl.load(stop + key), gl.load(stop + first)
    dk, dv = gl.zeros([64, D], gl.float32, SUMS), gl.zeros([64, D], gl.float32, SUMS)
    blank = gl.zeros([64, 64], gl.float32, SCORES)
    row, head = _step(place, 0, GROUP)
    mbarrier.wait(loaded, 0)
    for step in range(steps):
        row_before, column_before = row, head * D + D // 2 * HALF
        row, head = _step(place, step, GROUP)
        slot = take(ring, step)
        queries, grads = all_queries.index(slot), all_grads.index(slot)
        # The index is 0. A compiler that knew it would keep every address of the loop in a register, and run out.
        keys, values = all_keys.index(row >> 31), all_values.index(row >> 31)
        next_scores = warpgroup_mma(
            keys.slice(64 * HALF, 64), queries.permute((1, 0)), blank, use_acc=False, is_async=True
        )
        next_pulled = warpgroup_mma(
            values.slice(64 * HALF, 64), grads.permute((1, 0)), blank, use_acc=False, is_async=True
        )
        normalizer = normalizers.index(slot).load(gl.SliceLayout(0, SCORES))[None, :]
        scores = warpgroup_mma_wait(1, [next_scores])
        if row < first + 64 or row + 64 > soonest:
            scores = _between(scores, key - row, stops - row)
        weights = gl.exp2(scores * (scale * LOG2_E) - normalizer)
        delta = deltas.index(slot).load(gl.SliceLayout(0, SCORES))[None, :]
        by_score = (weights * (warpgroup_mma_wait(0, [next_pulled]) - delta)).to(keys.dtype)
        left_v, left_k = gl.convert_layout(weights.to(keys.dtype), LEFT), gl.convert_layout(by_score, LEFT)
        next_dv = warpgroup_mma(left_v, grads, dv, is_async=True)
        next_dk = warpgroup_mma(left_k, queries, dk, is_async=True)
        next_dq = _start_grad_q(exchange, keys, step, HALF)
        dv, dk, left_v, left_k = warpgroup_mma_wait(1, [next_dv, next_dk, left_v, left_k])
        tma.store_wait(0)
        free(ring, step)
        exchange[0].index(step % 2).slice(64 * HALF, 64).store(by_score)
        staged.store((warpgroup_mma_wait(0, [next_dq]) * scale).to(staged.dtype))
        fence_async_shared()
        arrive(exchange[1].index(step % 2))
        if step > 0:
            add_to_global(grad_q, [row_before, column_before], staged)

    last_dq = _start_grad_q(exchange, all_keys.index(0), steps, HALF)  # so both halves are done with the ring
    tma.store_wait(0)
    barrier()
    all_queries.index(HALF).store((dk * scale).to(all_keys.dtype))
    all_grads.index(HALF).store(dv.to(all_keys.dtype))
    staged.store((warpgroup_mma_wait(0, [last_dq]) * scale).to(staged.dtype))
    fence_async_shared()
    barrier()
    add_to_global(grad_q, [row, head * D + D // 2 * HALF], staged)
    tma.async_copy_shared_to_global(grad_k, [first, kv_head * D], all_queries.index(HALF))
    tma.async_copy_shared_to_global(grad_v, [first, kv_head * D], all_grads.index(HALF))
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["padded"])
def _attention_backward(
    q: Tiled, k: Tiled, v: Tiled, grad: Tiled, normalizers: Tiled, deltas: Tiled,
    grad_q: Tiled, grad_k: Tiled, grad_v: Tiled, stop: gl.tensor, by_key: gl.tensor,
    padded: int, scale: float, GROUP: gl.constexpr,
) -> None:  # fmt: skip
    own = by_key + 3 * gl.program_id(0)
    key, kv_head, upwards = gl.load(own), gl.load(own + 1), gl.load(own + 2) > 0
    keys, values, loaded = slots_for(k, 1), slots_for(v, 1), barriers(1, 1).index(0)
    slots = slots_for(q, 2), slots_for(grad, 2), slots_for(normalizers, 2), slots_for(deltas, 2)
    ring, staged = (slots, barriers(2, 1), barriers(2, 2)), slots_for(grad_q, 2)
    exchange = gl.allocate_shared_memory(q.dtype, [2, 128, 64], q.layout), barriers(2, 2)
    fence_async_shared()
    mbarrier.expect(loaded, 2 * k.block_type.nbytes)
    tma.async_copy_global_to_shared(k, [key, kv_head * k.block_type.shape[1]], loaded, keys.index(0))
    tma.async_copy_global_to_shared(v, [key, kv_head * k.block_type.shape[1]], loaded, values.index(0))
    last = (gl.load(stop + key + 127) - 1) // 64 * 64
    place = key, kv_head, gl.where(upwards, key, last), gl.where(upwards, 64, -64), ((last - key) // 64 + 1) * GROUP
    held, results = (keys, values, loaded), (grad_q, grad_k, grad_v)
    gl.warp_specialize(
        [
            (_pull, (held, ring, exchange, staged.index(0), results, place, stop, scale, GROUP, gl.constexpr(0))),
            (_pull, (held, ring, exchange, staged.index(1), results, place, stop, scale, GROUP, gl.constexpr(1))),
            (_fetch_queries, ((q, grad, normalizers, deltas), ring, place, padded, GROUP)),
        ],
        [4, 1],
        [240, 24],
    )


@triton.jit(do_not_specialize=["rows", "padded"])
def _attention_deltas(
    out: tl.tensor, grad: tl.tensor, deltas: tl.tensor, grad_q: tl.tensor, rows: int, padded: int,
    HEADS: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """Each output's product with its gradient. It also clears the sums of the queries' gradient."""
    head, row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * 32 + tl.arange(0, 32)[:, None]
    at = (row.to(tl.int64) * HEADS + head) * D + tl.arange(0, D)[None, :]
    product = tl.load(out + at, row < rows, 0.0).to(tl.float32) * tl.load(grad + at, row < rows, 0.0).to(tl.float32)
    tl.store(deltas + head * padded + row, tl.sum(product, 1, keep_dims=True))
    tl.store(grad_q + at, 0.0, row < rows)


def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, normalizers: Tensor, seen: Reach, coarse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, heads, size), padded, grad = q.shape, len(seen.first), grad.contiguous()
    deltas, grad_q = torch.empty_like(normalizers), q.new_empty(q.shape, dtype=q.dtype if coarse else torch.float32)
    grad_k, grad_v = k.new_empty(k.shape), k.new_empty(k.shape)
    _attention_deltas[(padded // 32 * heads,)](out, grad, deltas, grad_q, rows, padded, heads, size)
    _attention_backward[(len(seen.by_key),)](
        tiled(q, 64, size), tiled(k, 128, size, swizzle=size), tiled(v, 128, size), tiled(grad, 64, size),
        flat(normalizers, 64), flat(deltas, 64),
        tiled(grad_q, 64, size // 2, swizzle=size if coarse else 128), tiled(grad_k, 64, size), tiled(grad_v, 64, size),
        seen.stop, seen.by_key, padded, size**-0.5, heads // k.shape[1], num_warps=4,
    )  # fmt: skip
    return grad_q.to(q.dtype), grad_k, grad_v
