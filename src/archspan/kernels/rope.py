"""QK-norm and rotary positions, straight from the fused projection's output and back to its gradient."""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import stored
from archspan.kernels.norm import normalized, normalized_backward


@kernel
def rope(
    qkv: Tensor, q_gain: Tensor | None, k_gain: Tensor | None, cos: Tensor, sin: Tensor, heads: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Queries and keys [T, N, D] from `qkv` [T, (heads + 2 kv_heads) D]. `cos` and `sin` are [T, D/2] in fp32."""
    q, k, _ = split_heads(qkv, heads, 2 * cos.shape[1])
    if q_gain is not None and k_gain is not None:
        q, k = normalized(q, q_gain, eps), normalized(k, k_gain, eps)
    return _rotated(q, cos, sin).to(qkv.dtype), _rotated(k, cos, sin).to(qkv.dtype)


@kernel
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
    """From the gradients of queries, keys and values, those of `qkv` and of both gains ([2, D] in fp32)."""
    grad_q, grad_k, grad_gains = _rotated(grads[0], cos, -sin), _rotated(grads[1], cos, -sin), None
    if q_gain is not None and k_gain is not None:
        q, k, _ = split_heads(qkv, *grad_q.shape[1:])
        grad_q, grad_q_gain = normalized_backward(grad_q, q, q_gain, eps)
        grad_k, grad_k_gain = normalized_backward(grad_k, k, k_gain, eps)
        grad_gains = torch.stack([grad_q_gain, grad_k_gain])
    return stored(torch.cat([grad_q, grad_k, grads[2].float()], 1).flatten(1), qkv.dtype, fp8), grad_gains


def split_heads(qkv: Tensor, heads: int, head_dim: int) -> tuple[Tensor, ...]:
    kv_heads = (qkv.shape[1] // head_dim - heads) // 2
    return qkv.view(len(qkv), -1, head_dim).split_with_sizes([heads, kv_heads, kv_heads], 1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cos, sin = x.float().chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
