"""A draft's training pass, in which every row drafts several tokens from its own outputs.

In step s, row i stands at position i + s. As when drafting, it sees the first step's rows up to itself, and its own row
of each later step. The first part is ordinary attention, and the rest joins it through the softmax's denominator.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from archspan.kernels.attention import Reach, attention, attention_backward, reach
from archspan.nn.context import PackedContext, has_own_attention, sent


class UnrolledContext(PackedContext):
    ahead: Tensor  # [steps, T] each step's tokens
    taught: Tensor  # [steps, T] the teacher's row to learn from, counted over all cp ranks; negative for none
    hits: Tensor  # [steps, 2] summed over a training step: the rows whose likeliest token is the teacher's, and all
    _seen: list[Tensor]  # the keys and values of the steps so far

    def steps(self) -> Iterator["UnrolledContext"]:
        seen: list[Tensor] = []
        for index, tokens in enumerate(self.ahead):
            step = copy.copy(self)
            step.tokens, step.positions, step.angles, step._seen = tokens, self.positions + index, {}, seen
            yield step

    def attend_whole(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        self._seen += [k, v]
        if len(self._seen) == 2:
            return super().attend_whole(q, k, v, layer, None, coarse)
        if has_own_attention(q):
            return _Attend.apply(self.reach(None, k.shape[1]), q, *self._seen)
        documents = zip(*(x.split(list(self.lengths)) for x in (q, *self._seen)), strict=True)
        return torch.cat([_Attend.apply(_alone(own[0], k.shape[1]), *own) for own in documents])


def _fitting(kernel: Any, q: Tensor) -> Any:
    """Its definition, for inputs that the twin does not take."""
    return kernel if has_own_attention(q) else kernel.__wrapped__


def _alone(q: Tensor, kv_heads: int) -> Reach:
    return Reach(*(sent(field, q.device) for field in reach([len(q)], None, kv_heads)))


class _Attend(torch.autograd.Function):
    """Given the joint output and denominator, attention's own backward pass is right for its part of the keys."""

    @staticmethod
    def forward(ctx: Any, seen: Reach, q: Tensor, k: Tensor, v: Tensor, *later: Tensor) -> Tensor:
        out, normalizers = _fitting(attention, q)(q, k, v, seen)
        first, scores = _grouped(normalizers[:, : len(q)].t() * math.log(2), k), _scores(q, later[::2])
        total = torch.cat([first[None], scores]).logsumexp(0)
        joint = _grouped(out, k) * (first - total).exp()[..., None]
        for weight, value in zip((scores - total).exp(), later[1::2], strict=True):
            joint.addcmul_(weight[..., None], value[:, :, None])
        normalizers[:, : len(q)] = total.flatten(1).t() / math.log(2)
        ctx.seen, out = seen, joint.flatten(1, 2).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, normalizers, (scores - total).exp(), *later)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, normalizers, weights, *later = ctx.saved_tensors
        grad_q, *grads = _fitting(attention_backward, q)(grad, q, k, v, out, normalizers, ctx.seen, False)
        grad, grad_q = _grouped(grad.float(), k), _grouped(grad_q.float(), k)
        mean = (grad * _grouped(out, k)).sum(3)
        for weight, key, value in zip(weights, later[::2], later[1::2], strict=True):
            by_score = (weight * ((grad * value[:, :, None]).sum(3) - mean))[..., None] * q.shape[2] ** -0.5
            grad_q.addcmul_(by_score, key[:, :, None])
            grads += [(by_score * _grouped(q, k)).sum(2).to(q.dtype), (weight[..., None] * grad).sum(2).to(q.dtype)]
        return None, grad_q.flatten(1, 2).to(q.dtype), *grads


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    """[T, N, ...] to [T, KV heads, heads that share one, ...]."""
    return x.unflatten(1, (k.shape[1], -1))


def _scores(q: Tensor, keys: tuple[Tensor, ...]) -> Tensor:
    queries = _grouped(q.float() * q.shape[2] ** -0.5, keys[0])
    return torch.stack([(queries * key[:, :, None]).sum(3) for key in keys])
