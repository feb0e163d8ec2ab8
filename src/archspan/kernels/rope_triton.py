"""The Triton twins of `rope.py`. A program holds one token's heads as two tiles [N, D/2], one for each half."""

import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8_triton import empty_rows, last_first, reciprocal, scale_for
from archspan.kernels.tiles import power_of_two

FORWARD = {"per_thread": 16}
BACKWARD = {"per_thread": 16}
LOOP = {"programs": 1584}  # each sums the gains' gradient over many rows


@triton.jit
def _tile(N: tl.constexpr, HALF: tl.constexpr, STRIDE: tl.constexpr = 2) -> tuple[tl.tensor, tl.tensor]:
    head = tl.arange(0, triton.next_power_of_2(N))[:, None]
    # Four columns a thread whatever the dtype, so that all tiles have one layout and none goes through shared memory.
    column = tl.max_contiguous(tl.arange(0, triton.next_power_of_2(HALF)), min(4, HALF & -HALF))[None, :]
    return head * STRIDE * HALF + column, (head < N) & (column < HALF)


@triton.jit
def _load(x: tl.tensor, N: tl.constexpr, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    at, inside = _tile(N, HALF)
    return tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(x + at + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _store(out: tl.tensor, first: tl.tensor, second: tl.tensor, N: tl.constexpr, HALF: tl.constexpr) -> None:
    at, inside = _tile(N, HALF)
    tl.store(out + at, first.to(out.dtype.element_ty), inside)
    tl.store(out + at + HALF, second.to(out.dtype.element_ty), inside)


@triton.jit
def _repeated(x: tl.tensor, y: tl.tensor, N: tl.constexpr, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two vectors [D/2] as tiles. Triton would give a tile of one row a layout of its own, and convert to and fro."""
    at, inside = _tile(N, HALF, 0)
    return tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(y + at, inside, 0.0).to(tl.float32)


@triton.jit
def _inverse_rms(first: tl.tensor, second: tl.tensor, eps: float, HALF: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)


@triton.jit
def _rotate(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: float,
    N: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    first, second = _load(x, N, HALF)
    cos, sin = _repeated(cos, sin, N, HALF)
    if gain is not None:
        inverse = _inverse_rms(first, second, eps, HALF)
        first_gain, second_gain = _repeated(gain, gain + HALF, N, HALF)
        first, second = first * inverse * first_gain, second * inverse * second_gain
    _store(out, first * cos - second * sin, second * cos + first * sin, N, HALF)


@triton.jit
def _rope_forward(
    qkv: tl.tensor, q_gain: tl.tensor, k_gain: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    q: tl.tensor, k: tl.tensor, eps: float, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    row = last_first().to(tl.int64)
    cos, sin = cosines + row * HALF, sines + row * HALF
    x = qkv + row * (HEADS + 2 * KV_HEADS) * 2 * HALF
    _rotate(x, q_gain, q + row * HEADS * 2 * HALF, cos, sin, eps, HEADS, HALF)
    _rotate(x + HEADS * 2 * HALF, k_gain, k + row * KV_HEADS * 2 * HALF, cos, sin, eps, KV_HEADS, HALF)


def rope(
    qkv: Tensor, q_gain: Tensor | None, k_gain: Tensor | None, cos: Tensor, sin: Tensor, heads: int, eps: float
) -> tuple[Tensor, Tensor]:
    rows, half = cos.shape
    kv_heads = (qkv.shape[1] // (2 * half) - heads) // 2
    q, k = qkv.new_empty(rows, heads, 2 * half), qkv.new_empty(rows, kv_heads, 2 * half)
    warps = _warps(heads * half, **FORWARD)
    _rope_forward[(rows,)](
        qkv.contiguous(), q_gain, k_gain, cos, sin, q, k, eps, heads, kv_heads, half, num_warps=warps
    )
    return q, k


@triton.jit
def _unrotate(
    grad: tl.tensor, x: tl.tensor, gain: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: float,
    N: tl.constexpr, HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Both halves of the heads' gradient, and of each head's part of the gain's."""
    first, second = _load(grad, N, HALF)
    cos, sin = _repeated(cos, sin, N, HALF)
    first, second = first * cos + second * sin, second * cos - first * sin
    first_part, second_part = first, second
    if gain is not None:
        first_unit, second_unit = _load(x, N, HALF)
        inverse = _inverse_rms(first_unit, second_unit, eps, HALF)
        first_unit, second_unit = first_unit * inverse, second_unit * inverse
        first_part, second_part = first * first_unit, second * second_unit
        first_gain, second_gain = _repeated(gain, gain + HALF, N, HALF)
        mean = tl.sum(first_part * first_gain + second_part * second_gain, 1, keep_dims=True) / (2 * HALF)
        first = (first * first_gain - first_unit * mean) * inverse
        second = (second * second_gain - second_unit * mean) * inverse
    return first, second, first_part, second_part


@triton.jit
def _store_sums(out: tl.tensor, first: tl.tensor, second: tl.tensor, HALF: tl.constexpr) -> None:
    column = tl.arange(0, first.shape[1])[:, None]
    tl.store(out + column + HALF * tl.arange(0, 2)[None, :], tl.sum(tl.join(first, second), 0), column < HALF)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(first), tl.abs(second))


@triton.jit
def _rope_backward(
    qkv: tl.tensor, grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor, q_gain: tl.tensor, k_gain: tl.tensor,
    cosines: tl.tensor, sines: tl.tensor, out: tl.tensor, scales: tl.tensor, partials: tl.tensor,
    rows: int, eps: float, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    Q: tl.constexpr = HEADS * 2 * HALF
    KV: tl.constexpr = KV_HEADS * 2 * HALF
    q_sum1 = tl.zeros(_tile(HEADS, HALF)[0].shape, tl.float32)
    k_sum1 = tl.zeros(_tile(KV_HEADS, HALF)[0].shape, tl.float32)
    q_sum2, k_sum2 = q_sum1, k_sum1
    for token in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(rows - 1 - token, tl.int64)
        at = row * (Q + 2 * KV)
        cos, sin = cosines + row * HALF, sines + row * HALF
        v1, v2 = _load(grad_v + row * KV, KV_HEADS, HALF)
        q1, q2, q_part1, q_part2 = _unrotate(grad_q + row * Q, qkv + at, q_gain, cos, sin, eps, HEADS, HALF)
        k1, k2, k_part1, k_part2 = _unrotate(grad_k + row * KV, qkv + at + Q, k_gain, cos, sin, eps, KV_HEADS, HALF)
        q_sum1, q_sum2, k_sum1, k_sum2 = q_sum1 + q_part1, q_sum2 + q_part2, k_sum1 + k_part1, k_sum2 + k_part2
        factor = 1.0
        if scales is not None:
            scale = scale_for(tl.maximum(tl.max(_larger(q1, q2)), tl.max(_larger(_larger(k1, k2), _larger(v1, v2)))))
            tl.store(scales + row, scale)
            factor = reciprocal(scale)
        _store(out + at, q1 * factor, q2 * factor, HEADS, HALF)
        _store(out + at + Q, k1 * factor, k2 * factor, KV_HEADS, HALF)
        _store(out + at + Q + KV, v1 * factor, v2 * factor, KV_HEADS, HALF)
    if q_gain is not None:
        own = partials + tl.program_id(0) * 4 * HALF
        _store_sums(own, q_sum1, q_sum2, HALF)
        _store_sums(own + 2 * HALF, k_sum1, k_sum2, HALF)


def rope_backward(
    qkv: Tensor,
    grads: tuple[Tensor, Tensor, Tensor],
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    fp8: bool,
) -> tuple[Tensor, Tensor | None]:
    (rows, half), heads, kv_heads = cos.shape, grads[0].shape[1], grads[1].shape[1]
    result, values, scales = empty_rows(qkv, qkv.shape[1], fp8)
    partials = cos.new_empty(min(rows, LOOP["programs"]), 2, 2 * half)
    _rope_backward[(len(partials),)](
        qkv.contiguous(), *(grad.contiguous() for grad in grads), q_gain, k_gain, cos, sin, values, scales, partials,
        rows, eps, heads, kv_heads, half, num_warps=_warps(heads * half, **BACKWARD),
    )  # fmt: skip
    return result, None if q_gain is None else partials.sum(0)


def _warps(elements: int, per_thread: int) -> int:
    return min(16, max(1, power_of_two(elements) // (32 * per_thread)))
