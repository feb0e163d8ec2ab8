"""An MLP's activation and the cast for the next matmul, in one pass: SwiGLU if it is gated, and else a squared ReLU.

An expert's rows are multiplied by their routing weights here, so that combining the experts is a plain sum whose
backward pass needs none of their outputs.
"""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import stored

QUICK_SLOPE = 1.702


@kernel
def activate(x: Tensor, weights: Tensor | None, gated: bool, fp8: bool) -> Tensor:
    """[T, 2I] or [T, I] to [T, I]. `weights` [T] are in fp32."""
    values = _activated(x.float(), gated)
    return stored(values if weights is None else values * weights[:, None], x.dtype, fp8)


@kernel
def activate_backward(
    grad: Tensor, x: Tensor, weights: Tensor | None, gated: bool, fp8: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and of the weights."""
    upstream, grad_weights = grad.float(), None
    if weights is not None:
        upstream, grad_weights = upstream * weights[:, None], (upstream * _activated(x.float(), gated)).sum(1)
    if not gated:
        return stored(upstream * 2 * x.float().relu(), x.dtype, fp8), grad_weights
    gate, up = x.float().chunk(2, 1)
    grads = torch.ops.aten.silu_backward(upstream * up, gate), torch.nn.functional.silu(gate).mul_(upstream)
    return stored(torch.cat(grads, 1), x.dtype, fp8), grad_weights


@kernel
def quick_gelu(x: Tensor, grad: Tensor | None = None) -> Tensor:
    """CLIP's activation. With `grad`, the gradient of `x` instead."""
    inner = QUICK_SLOPE * x.float()
    sigmoid = inner.sigmoid()
    return (x * sigmoid if grad is None else grad * sigmoid * (1 + inner * (1 - sigmoid))).to(x.dtype)


def _activated(x: Tensor, gated: bool) -> Tensor:
    if not gated:
        return x.relu().square()
    gate, up = x.chunk(2, 1)
    return torch.nn.functional.silu(gate).mul_(up)
