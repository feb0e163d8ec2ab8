"""The final norm, the projection to the vocabulary, and the loss.

Logits exist for one chunk of rows at a time. The loss's denominator is known beforehand, so a chunk's gradient is
computed right away, over its logits, and nothing is kept or computed twice.
"""

from typing import Any

import torch
from torch import Tensor

from archspan.kernels.loss import log_normalizer, logit_gradient
from archspan.nn.block import Block, Parts, Rows, Scores, times
from archspan.nn.context import Context, PackedContext
from archspan.nn.embedding import own_words
from archspan.nn.norm import RMSNorm
from archspan.parallel.buffer import round_up
from archspan.parallel.collectives import gather_rows
from archspan.parallel.weight import Weight

CHUNK_LOGITS = {"cuda": 1_250_000_000, "cpu": 2**25}


class Head(Block):
    def __init__(self, norm: RMSNorm, weight: Weight, parts: Parts, multiplier: float = 1.0) -> None:
        super().__init__()
        self.norm, self.weight, self.multiplier, self.writes = norm, weight, multiplier, {"loss": 1}
        self.tp, self.matmul, self.objective = parts.tp, parts.head_matmul, parts.objective

    def forward(self, rows: Rows, context: PackedContext) -> Rows:  # type: ignore[override]
        """These rows' part of the step's loss. Only the first tp rank reports it, so that a sum over ranks is right."""
        hidden, targets = gather_rows(self._normed(rows["hidden"], context), self.tp), context.targets
        if context.counted is not None:
            hidden, targets = hidden.index_select(0, context.counted), targets[context.counted]
        learns = torch.is_grad_enabled()
        return {"loss": _Loss.apply(hidden, self.weight, self, targets, context.loss_scale, learns)}

    def logits(self, hidden: Tensor, context: Context) -> Tensor:
        """All logits of a few rows, on one rank."""
        return (self._normed(hidden, context) @ self.weight.t())[:, : len(self.weight.boxes[0].rows)]

    def _normed(self, hidden: Tensor, context: Context) -> Tensor:
        return times(self.norm(hidden, None, context)[0], self.multiplier)

    def flops(self, span: float) -> float:
        vocabulary, width = self.weight.boxes[0].whole
        return (6 if self.weight.requires_grad else 4) * vocabulary * width

    def chunk(self, hidden: Tensor, targets: Tensor, scale: float, learns: bool) -> tuple[Tensor, Tensor | None]:
        """The loss of some rows and, if it `learns`, their gradient. The weight's gradient is added here too."""
        x, words = self.matmul.operand(hidden), len(self.weight.boxes[0].rows)
        logits = self.matmul.forward(x, self.weight)
        own, safe = own_words(self.weight, targets)
        target = logits.gather(1, safe[:, None])[:, 0].float().masked_fill_(own < 0, 0)
        normalizer = log_normalizer(logits, words)
        if self.tp.size > 1:
            every = self.tp.gathered(torch.stack([target, normalizer])[None])
            target, normalizer = every[:, 0].sum(0), every[:, 1].logsumexp(0)

        scores = Scores(target.requires_grad_(learns), normalizer.requires_grad_(learns))
        with torch.enable_grad():
            loss = torch.where(targets >= 0, self.objective(scores), 0).sum() * scale  # type: ignore[misc]
        if not learns:
            return loss, None
        by_target, by_normalizer = torch.autograd.grad(loss, scores, materialize_grads=True)
        grad = logit_gradient(logits, words, normalizer, own, by_normalizer, by_target, self.matmul.fp8)
        del logits
        if self.weight.requires_grad:
            self.matmul.add_weight_gradient(grad, x, self.weight)
        return loss.detach(), self.matmul.input_gradient(grad, self.weight)


class _Loss(torch.autograd.Function):
    """Its backward pass must start from a gradient of 1, since the weight's has been added already."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Weight, head: Head, targets: Tensor, scale: float, learns: bool
    ) -> Tensor:
        chunks = -(-len(hidden) * len(weight) // CHUNK_LOGITS[hidden.device.type])
        size = round_up(len(hidden), 16 * chunks) // chunks
        losses, ctx.grads = zip(
            *(head.chunk(*rows, scale, learns) for rows in zip(hidden.split(size), targets.split(size), strict=True)),
            strict=True,
        )
        return torch.stack(losses).sum() * (head.tp.index == 0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return grads[0] if len(grads) == 1 else torch.cat(grads), *[None] * 5
