"""Residual addition, RMSNorm and the cast for the next matmul, in one pass."""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import stored


@kernel
def rms_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, fp8: bool) -> tuple[Tensor, Tensor]:
    """The norm of `x + branch` [T, H], and that sum."""
    total = x if branch is None else x + branch
    return stored(normalized(total, weight, eps), x.dtype, fp8), total


@kernel
def rms_norm_backward(
    grad: Tensor, grad_total: Tensor | None, total: Tensor, weight: Tensor, eps: float, fp8: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, of `branch` (the same values, in FP8 if asked for) and of the weight (in fp32)."""
    grad_x, grad_weight = normalized_backward(grad.float(), total, weight, eps)
    if grad_total is not None:
        grad_x = grad_x + grad_total
    return grad_x.to(total.dtype), stored(grad_x, total.dtype, fp8), grad_weight


def normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * _inverse_rms(x, eps) * weight


def normalized_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    inverse = _inverse_rms(x.float(), eps)
    unit, pulled = x * inverse, grad * weight
    grad_x = (pulled - unit * (pulled * unit).mean(-1, keepdim=True)) * inverse
    return grad_x, (grad * unit).flatten(end_dim=-2).sum(0)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
