"""The Triton twins of `loss.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.fp8 import E5M2
from archspan.kernels.fp8_triton import empty_rows, reciprocal, scale_for
from archspan.kernels.loss import Teaching
from archspan.kernels.tiles import blocks

NORMALIZER = {"BLOCK": 4096, "num_warps": 8}
GRADIENT = {"BLOCK": 4096, "num_warps": 4}


@triton.jit
def _log_normalizer(logits: tl.tensor, out: tl.tensor, words: int, width: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    # A running maximum and sum for every 8 adjacent columns, which one thread holds, so the loop has no barrier.
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    top, total = tl.full([BLOCK // 8, 1], -1e30, tl.float32), tl.zeros([BLOCK // 8, 1], tl.float32)
    for start in range(0, words, BLOCK):
        column = start + offsets
        values = tl.load(logits + row * width + column, column < width).to(tl.float32)
        values = tl.where(column < words, values, float("-inf"))
        higher = tl.maximum(top, tl.max(values, 1, keep_dims=True))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(values - higher), 1, keep_dims=True)
        top = higher
    highest = tl.max(top)
    tl.store(out + row, highest + tl.log(tl.sum(total * tl.exp(top - highest))))


def log_normalizer(logits: Tensor, words: int) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _log_normalizer[(len(logits),)](logits, out, words, logits.shape[1], **NORMALIZER)
    return out


@triton.jit
def _expected_gap(
    logits: tl.tensor, teacher: tl.tensor, normalizer: tl.tensor, out: tl.tensor, words: int, width: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, total = tl.program_id(0).to(tl.int64), tl.zeros([BLOCK], tl.float32)
    shift = tl.load(normalizer + row)
    for start in range(0, words, BLOCK):
        column = start + tl.arange(0, BLOCK)
        ours = tl.load(logits + row * width + column, column < width).to(tl.float32)
        theirs = tl.load(teacher + row * width + column, column < width).to(tl.float32)
        total += tl.where(column < words, tl.exp(theirs - shift) * (theirs - ours), 0.0)
    tl.store(out + row, tl.sum(total))


def expected_gap(logits: Tensor, words: int, teacher: Tensor, teacher_normalizer: Tensor) -> Tensor:
    out = logits.new_empty(len(logits), dtype=torch.float32)
    _expected_gap[(len(logits),)](logits, teacher, teacher_normalizer, out, words, logits.shape[1], **NORMALIZER)
    return out


@triton.jit
def _logit_gradient(
    logits: tl.tensor, normalizer: tl.tensor, targets: tl.tensor, by_normalizer: tl.tensor, by_target: tl.tensor,
    teacher: tl.tensor, teacher_normalizer: tl.tensor, by_teacher: tl.tensor,
    out: tl.tensor, scales: tl.tensor, words: int, width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(width, BLOCK)
    row, start = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK
    column = start + tl.arange(0, BLOCK)
    soft, hard = tl.load(by_normalizer + row), tl.load(by_target + row)
    taught = 0.0 if teacher is None else tl.load(by_teacher + row)
    if scales is not None:
        scale = scale_for(tl.abs(soft) + tl.abs(hard) + tl.abs(taught), 57344.0)
        tl.store(scales + row, scale, start == 0)
        soft, hard, taught = soft * reciprocal(scale), hard * reciprocal(scale), taught * reciprocal(scale)
    values = tl.load(logits + row * width + column, column < width).to(tl.float32)
    gradient = tl.exp(values - tl.load(normalizer + row)) * soft
    gradient += tl.where(column == tl.load(targets + row).to(tl.int32), hard, 0.0)
    if teacher is not None:
        theirs = tl.load(teacher + row * width + column, column < width).to(tl.float32)
        gradient += tl.exp(theirs - tl.load(teacher_normalizer + row)) * taught
    gradient = tl.where(column < words, gradient, 0.0)
    tl.store(out + row * width + column, gradient.to(out.dtype.element_ty), column < width)


def logit_gradient(
    logits: Tensor, words: int, normalizer: Tensor, targets: Tensor, by_normalizer: Tensor, by_target: Tensor,
    fp8: bool, teacher: Teaching | None = None,
) -> Tensor:  # fmt: skip
    rows, width = logits.shape
    result, values, scales = empty_rows(logits, width, True, E5M2) if fp8 else (logits, logits, None)
    _logit_gradient[(rows * blocks(width, GRADIENT["BLOCK"]),)](
        logits, normalizer, targets, by_normalizer.contiguous(), by_target.contiguous(),
        *(teacher or (None,) * 3), values, scales, words, width, **GRADIENT,
    )  # fmt: skip
    return result
