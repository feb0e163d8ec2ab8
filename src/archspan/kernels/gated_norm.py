"""Mamba's gate, the RMSNorm of each group of columns and the cast for the next matmul, in one pass."""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import stored
from archspan.kernels.norm import normalized, normalized_backward


@kernel
def gated_norm(y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float, fp8: bool) -> Tensor:
    """The norm of `y * silu(gate)` [T, W]. `gate` may be some columns of a wider matrix."""
    gated = (y * torch.nn.functional.silu(gate.float())).unflatten(1, (groups, -1))
    return stored(normalized(gated, weight.view(groups, -1), eps).flatten(1), y.dtype, fp8)


@kernel
def gated_norm_backward(
    grad: Tensor, y: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `y`, of the gate and of the weight (in fp32)."""
    sigmoid = torch.sigmoid(gate.float())
    silu = gate * sigmoid
    by_group = zip(grad.float().chunk(groups, 1), (y * silu).chunk(groups, 1), weight.chunk(groups), strict=True)
    grads = [normalized_backward(upstream, gated, gain, eps) for upstream, gated, gain in by_group]
    grad_gated, grad_weight = (torch.cat(parts, -1) for parts in zip(*grads, strict=True))
    grad_gate = grad_gated * y * (sigmoid + silu * (1 - sigmoid))
    return (grad_gated * silu).to(y.dtype), grad_gate.to(gate.dtype), grad_weight
