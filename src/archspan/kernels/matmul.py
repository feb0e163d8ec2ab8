"""Products of FP8 bits."""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel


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


@kernel
def add_matmul(total: Tensor, a: Tensor, b: Tensor, scale: Tensor) -> None:
    """`total += a @ b.T * scale`. PyTorch's FP8 matmul cannot add to its output."""
    total += scaled_matmul(a, b, scale, torch.ones_like(scale), out=torch.empty_like(total))


@kernel
def thin_matmul(bits: Tensor, other: Tensor) -> Tensor:
    """`bits @ other` in fp32, where `bits` is in FP8 and may be transposed, and `other` has few columns in bf16."""
    return bits.float() @ other.float()
