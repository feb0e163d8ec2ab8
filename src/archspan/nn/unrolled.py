"""A draft's training pass, in which every row drafts several tokens from its own outputs.

In step s, row i stands at position i + s. As when drafting, it sees the first step's rows up to itself, and its own row
of each later step. The first part is ordinary attention, and the rest joins it through the softmax's denominator.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from archspan.kernels.attention import Reach, attention, attention_backward, reach
from archspan.kernels.unrolled import join_later, join_later_backward
from archspan.nn.context import PackedContext, has_own_attention
from archspan.parallel.uploads import sent


class UnrolledContext(PackedContext):
    ahead: Tensor  # [steps, T] each step's tokens
    teaching: Tensor  # the teacher's rows that any step learns from, counted over all cp ranks
    taught: Tensor  # [steps, T] the one of those to learn from; negative for none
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
        out, normalizers = join_later(q, out, normalizers, _by_step(later))
        ctx.seen = seen
        ctx.save_for_backward(q, k, v, out, normalizers, *later)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, normalizers, *later = ctx.saved_tensors
        grad_q, *grads = _fitting(attention_backward, q)(grad, q, k, v, out, normalizers, ctx.seen, False)
        grad_q, grad_later = join_later_backward(grad, q, out, normalizers, _by_step(later), grad_q)
        return None, grad_q, *grads, *grad_later.flatten(0, 1)


def _by_step(later: Sequence[Tensor]) -> Tensor:
    return torch.stack([*later]).unflatten(0, (-1, 2))
