"""RMSNorm, fused with the residual addition before it."""

from typing import Any

import torch
from torch import Tensor, nn

from archspan.kernels.norm import rms_norm, rms_norm_backward
from archspan.nn.context import Context
from archspan.parallel.weight import Weight, whole


def gain(name: str, width: int) -> Weight:
    return whole(f"{name}.weight", (width,), 1.0)


class RMSNorm(nn.Module):
    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = gain(name, width), eps

    def forward(
        self, x: Tensor, branch: Tensor | None, context: Context, fp8: bool = False, fp8_branch: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + branch`, and that sum. The flags ask for the norm and the branch's gradient in FP8."""
        normed, total = _AddNorm.apply(x, branch, self.weight, self.eps, fp8, fp8_branch)
        kept = total.detach()
        context.recomputable([normed], lambda: rms_norm(kept, None, self.weight, self.eps, fp8)[:1])
        return normed, total


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Weight, eps: float, fp8: bool, fp8_branch: bool
    ) -> tuple[Tensor, Tensor]:
        normed, total = rms_norm(x, branch, weight, eps, fp8)
        ctx.weight, ctx.eps, ctx.fp8_branch = weight, eps, fp8_branch and branch is not None
        ctx.save_for_backward(total)
        ctx.set_materialize_grads(False)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        (total,) = ctx.saved_tensors
        grad_x, grad_branch, grad_weight = rms_norm_backward(
            grad, grad_total, total, ctx.weight, ctx.eps, ctx.fp8_branch
        )
        ctx.weight.accumulate(grad_weight)
        return grad_x, grad_branch if ctx.needs_input_grad[1] else None, None, None, None, None
