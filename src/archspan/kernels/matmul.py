"""Products of FP8 bits."""

from functools import cache

import torch
from torch import Tensor

from archspan.kernels.dispatch import hopper_kernel, kernel
from archspan.kernels.fp8 import E4M3, Fp8, transpose_pair

LowRank = tuple[Tensor, Tensor]  # [M, R] and [N, R]


@cache
def one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def scaled_matmul(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor | None = None, fast: bool = False
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale).T`, with scales [M, 1] and [1, N], or one for each operand.

    `fast` lets the tensor cores keep the sum at their own reduced precision throughout.
    """
    dtype = torch.bfloat16 if out is None else out.dtype
    if a.is_cuda:
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast, out=out)
    product = (a.float() @ b.float().t() * a_scale * b_scale).to(dtype)
    return product if out is None else out.copy_(product)


@hopper_kernel
def fast_matmul(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, low_rank: LowRank | None) -> Tensor:
    """`scaled_matmul` with a fast sum, plus a product of low rank. `b_scale` [1, N] repeats one number."""
    return with_low_rank(scaled_matmul(a, b, a_scale, b_scale, fast=True), low_rank)


@hopper_kernel
def outer_matmul(total: Tensor, a: Fp8, b: Fp8, add: bool) -> None:
    """Writes `a.T @ b` to `total`, or adds it."""
    at, bt, scale = transpose_pair(a, b)
    product = torch.empty_like(total) if add else total  # PyTorch's FP8 matmul cannot add to its output
    scaled_matmul(at, bt, scale, one(scale.device), out=product, fast=sums_fast(a))
    if add:
        total += product


def sums_fast(x: Fp8) -> bool:
    """The logits' gradient has one large term among many tiny ones, which a fast sum would drop."""
    return x.bits.dtype == E4M3


def with_low_rank(product: Tensor, low_rank: LowRank | None) -> Tensor:
    return product if low_rank is None else product.addmm_(low_rank[0], low_rank[1].t())


@kernel
def thin_matmul(bits: Tensor, other: Tensor) -> Tensor:
    """`bits @ other` in fp32, where `bits` is in FP8 and may be transposed, and `other` has few columns in bf16."""
    return bits.float() @ other.float()
