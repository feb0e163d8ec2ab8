"""Adds keys that only their own row sees to an attention, through the softmax's denominator.

`later` [S, 2, T, KV heads, D] has the keys and values of S steps. Normalizers are as `attention` gives them.
"""

import math

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel


@kernel
def join_later(q: Tensor, out: Tensor, normalizers: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
    """The joint output and normalizers."""
    first, scores = _natural(normalizers, later), _scores(q, later)
    total = torch.cat([first[None], scores]).logsumexp(0)
    joint = _grouped(out, later) * (first - total).exp()[..., None]
    joint += torch.einsum("stkg,stkd->tkgd", (scores - total).exp(), later[:, 1].float())
    normalizers = normalizers.clone()
    normalizers[:, : len(q)] = total.flatten(1).t() / math.log(2)
    return joint.flatten(1, 2).to(q.dtype), normalizers


@kernel
def join_later_backward(
    grad: Tensor, q: Tensor, out: Tensor, normalizers: Tensor, later: Tensor, grad_q: Tensor
) -> tuple[Tensor, Tensor]:
    """From the joint output and normalizers: `grad_q` with these keys' part added, and the gradient of `later`."""
    weights, (keys, values) = (_scores(q, later) - _natural(normalizers, later)).exp(), later.float().unbind(1)
    grad = _grouped(grad, later)
    pulled = torch.einsum("tkgd,stkd->stkg", grad, values) - (grad * _grouped(out, later)).sum(3)
    by_score = weights * pulled * q.shape[2] ** -0.5
    grad_q = grad_q + torch.einsum("stkg,stkd->tkgd", by_score, keys).flatten(1, 2)
    grads = [torch.einsum("stkg,tkgd->stkd", *pair) for pair in ((by_score, _grouped(q, later)), (weights, grad))]
    return grad_q.to(q.dtype), torch.stack(grads, 1).to(q.dtype)


def _grouped(x: Tensor, later: Tensor) -> Tensor:
    """[T, N, ...] to [T, KV heads, heads that share one, ...] in fp32."""
    return x.float().unflatten(1, (later.shape[3], -1))


def _natural(normalizers: Tensor, later: Tensor) -> Tensor:
    return _grouped(normalizers[:, : later.shape[2]].t() * math.log(2), later)


def _scores(q: Tensor, later: Tensor) -> Tensor:
    return torch.einsum("tkgd,stkd->stkg", _grouped(q, later), later[:, 0].float()) * q.shape[2] ** -0.5
