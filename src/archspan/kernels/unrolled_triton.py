"""The Triton twins of `unrolled.py`. A program takes a few pairs of a row and a KV head, with their query heads."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.tiles import blocks, power_of_two

ELEMENTS = 2048
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _places(
    pairs: int, stride: int, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAIRS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Of the queries, of a step's keys and of the normalizers, each with its mask."""
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)[:, None, None]
    head, column = tl.arange(0, HEADS)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    of_key, of_sum = (pair < pairs) & (column < SIZE), (pair < pairs) & (head < GROUP)
    total = (pair % KV_HEADS * GROUP + head) * stride + pair // KV_HEADS
    return (pair * GROUP + head) * SIZE + column, of_key & of_sum, pair * SIZE + column, of_key, total, of_sum


@triton.jit(do_not_specialize=["steps"])
def _join_later(
    q: tl.tensor, out: tl.tensor, normalizers: tl.tensor, later: tl.tensor, joint: tl.tensor, totals: tl.tensor,
    steps: int, pairs: int, stride: int, scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, key, of_key, place, of_sum = _places(pairs, stride, KV_HEADS, GROUP, SIZE, PAIRS, HEADS, BLOCK)
    queries = tl.load(q + at, inside, 0.0).to(tl.float32) * (scale * LOG2_E)
    result, total = tl.load(out + at, inside, 0.0).to(tl.float32), tl.load(normalizers + place, of_sum, 0.0)
    for _ in range(steps):
        score = tl.sum(queries * tl.load(later + key, of_key, 0.0).to(tl.float32), 2, keep_dims=True)
        both = tl.maximum(total, score) + tl.log2(1 + tl.exp2(-tl.abs(total - score)))
        value = tl.load(later + key + pairs * SIZE, of_key, 0.0).to(tl.float32)
        result, total = result * tl.exp2(total - both) + value * tl.exp2(score - both), both
        key += 2 * pairs * SIZE
    tl.store(joint + at, result.to(joint.dtype.element_ty), inside)
    tl.store(totals + place, total, of_sum)


def join_later(q: Tensor, out: Tensor, normalizers: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
    joint, totals = q.new_empty(q.shape), normalizers.contiguous().clone()
    _launch(_join_later, q, later, q, out, normalizers, later, joint, totals, stride=totals.shape[1])
    return joint, totals


@triton.jit(do_not_specialize=["steps"])
def _join_later_backward(
    grad: tl.tensor, q: tl.tensor, out: tl.tensor, normalizers: tl.tensor, later: tl.tensor, so_far: tl.tensor,
    grad_q: tl.tensor, grad_later: tl.tensor, steps: int, pairs: int, stride: int, scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, inside, key, of_key, place, of_sum = _places(pairs, stride, KV_HEADS, GROUP, SIZE, PAIRS, HEADS, BLOCK)
    queries, upstream = tl.load(q + at, inside, 0.0).to(tl.float32), tl.load(grad + at, inside, 0.0).to(tl.float32)
    mean = tl.sum(upstream * tl.load(out + at, inside, 0.0).to(tl.float32), 2, keep_dims=True)
    result, total = tl.load(so_far + at, inside, 0.0).to(tl.float32), tl.load(normalizers + place, of_sum, 0.0)
    for _ in range(steps):
        keys = tl.load(later + key, of_key, 0.0).to(tl.float32)
        value = tl.load(later + key + pairs * SIZE, of_key, 0.0).to(tl.float32)
        weight = tl.exp2(tl.sum(queries * keys, 2, keep_dims=True) * (scale * LOG2_E) - total)
        by_score = weight * (tl.sum(upstream * value, 2, keep_dims=True) - mean) * scale
        result += by_score * keys
        grad_key = tl.sum(by_score * queries, 1, keep_dims=True)
        grad_value = tl.sum(weight * upstream, 1, keep_dims=True)
        tl.store(grad_later + key, grad_key.to(grad_later.dtype.element_ty), of_key)
        tl.store(grad_later + key + pairs * SIZE, grad_value.to(grad_later.dtype.element_ty), of_key)
        key += 2 * pairs * SIZE
    tl.store(grad_q + at, result.to(grad_q.dtype.element_ty), inside)


def join_later_backward(
    grad: Tensor, q: Tensor, out: Tensor, normalizers: Tensor, later: Tensor, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    grads = q.new_empty(q.shape), torch.empty_like(later, memory_format=torch.contiguous_format)
    _launch(
        _join_later_backward, q, later, grad, q, out, normalizers, later, grad_q, *grads, stride=normalizers.shape[1]
    )
    return grads


def _launch(function: Any, q: Tensor, later: Tensor, *tensors: Tensor, stride: int) -> None:
    steps, _, rows, kv_heads, size = later.shape
    group = q.shape[1] // kv_heads
    heads, block = power_of_two(group), power_of_two(size)
    pairs = max(1, ELEMENTS // (heads * block))
    function[(blocks(rows * kv_heads, pairs),)](
        *(tensor.contiguous() for tensor in tensors), steps, rows * kv_heads, stride, size**-0.5,
        kv_heads, group, size, pairs, heads, block,
    )  # fmt: skip
