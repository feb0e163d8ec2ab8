"""The final norm, the projection to the vocabulary, and the loss.

Logits exist for one chunk of rows at a time. The loss's denominator is known beforehand, so a chunk's gradient is
computed right away, over its logits, and nothing is kept or computed twice.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from archspan.kernels.loss import Teaching, expected_gap, log_normalizer, logit_gradient
from archspan.nn.block import Block, Kept, Parts, Rows, Scores, times
from archspan.nn.context import Context, PackedContext
from archspan.nn.embedding import own_words
from archspan.nn.norm import RMSNorm
from archspan.parallel.buffer import round_up
from archspan.parallel.collectives import gather_rows
from archspan.parallel.weight import Weight

CHUNK_LOGITS = {"cuda": 1_250_000_000, "cpu": 2**25}


class Chunk(NamedTuple):
    hidden: Tensor
    targets: Tensor
    taught: Tensor | None = None  # what `Head.teachers` takes: the teacher's rows


class Scored(NamedTuple):
    logits: Tensor  # of this rank's words
    target: Tensor
    normalizer: Tensor


class Head(Block):
    def __init__(self, norm: RMSNorm, weight: Weight, parts: Parts, multiplier: float = 1.0) -> None:
        super().__init__()
        self.norm, self.weight, self.multiplier, self.writes = norm, weight, multiplier, {"loss": 1}
        self.tp, self.matmul, self.objective = parts.tp, parts.head_matmul, parts.objective
        self.words = len(weight.boxes[0].rows)
        self.teacher: Weight | None = None

    def add_teacher(self, weight: Weight) -> None:
        """A teacher's head sits here too, so that its hidden rows travel rather than its logits."""
        self.teacher, self.reads = weight, ("hidden", "teacher")

    def forward(self, rows: Rows, context: PackedContext) -> Rows:  # type: ignore[override]
        """These rows' part of the step's loss. Only the first tp rank reports it, so that a sum over ranks is right."""
        inputs = [self.normed(rows["hidden"], context), *(rows[name] for name in self.reads[1:])]
        inputs = [gather_rows(x, self.tp) for x in inputs]
        if context.counted is not None:
            inputs = [x.index_select(0, context.counted) for x in inputs]
        everything = Chunk(inputs[0], context.targets, *inputs[1:])
        if context.asked is not None:
            answers = torch.cat([*map(self._answers, self.chunks(everything))])
            context.answered = context.asked, answers * (self.tp.index == 0)
            return {}
        return {"loss": self.loss_of(everything, context.loss_scale)}

    def loss_of(self, rows: Chunk, scale: float) -> Tensor:
        return _Loss.apply(rows.hidden, self.weight, self, rows, scale, torch.is_grad_enabled())

    def logits(self, hidden: Tensor, context: Context) -> Tensor:
        """All logits of a few rows, on one rank."""
        return (self.normed(hidden, context) @ self.weight.t())[:, : self.words]

    def normed(self, hidden: Tensor, context: Context) -> Tensor:
        return times(self.norm(hidden, None, context)[0], self.multiplier)

    def flops(self, span: float) -> float:
        vocabulary, width = self.weight.boxes[0].whole
        teaching = 0 if self.teacher is None else 2 * self.teacher.local_shape[1]
        return vocabulary * ((6 if self.weight.requires_grad else 4) * width + teaching)

    def kept(self, size: int, operand: int, tp: int) -> Kept:
        """Its input, and that of the projection's gradient."""
        return Kept((1 + tp) * size * self.weight.local_shape[1], 0)

    def chunks(self, rows: Chunk) -> Iterator[Chunk]:
        count = -(-len(self.reads) * len(rows.hidden) * len(self.weight) // CHUNK_LOGITS[rows.hidden.device.type])
        size = round_up(len(rows.hidden), 16 * count) // count
        return (Chunk(*own) for own in zip(*(x.split(size) for x in rows if x is not None), strict=True))

    def chunk_loss(self, chunk: Chunk, scale: float, learns: bool) -> tuple[Tensor, Tensor | None]:
        """Of some rows and, if it `learns`, their gradient. The weight's gradient is added here too."""
        x = self.matmul.operand(chunk.hidden)
        ours = self._scored(self.matmul.forward(x, self.weight), chunk.targets)
        theirs, divergence = self.taught(ours, chunk)
        known = [score.requires_grad_(learns) for score in (*ours[1:], divergence) if score is not None]
        with torch.enable_grad():
            loss = torch.where(chunk.targets >= 0, self.objective(Scores(*known)), 0).sum() * scale  # type: ignore[misc]
        if not learns:
            return loss, None
        by_target, by_normalizer, *rest = torch.autograd.grad(loss, known, materialize_grads=True)
        teaching = None
        if theirs is not None:
            by_normalizer, teaching = by_normalizer + rest[0], Teaching(theirs.logits, theirs.normalizer, -rest[0])
        own = own_words(self.weight, chunk.targets)[0]
        grad = logit_gradient(
            ours.logits, self.words, ours.normalizer, own, by_normalizer, by_target, self.matmul.fp8, teaching
        )
        del ours, theirs, teaching
        if self.weight.requires_grad:
            self.matmul.add_weight_gradient(grad, x, self.weight)
        return loss.detach(), self.matmul.input_gradient(grad, self.weight)

    def _answers(self, chunk: Chunk) -> Tensor:
        """[T, 4] Each target counts 1, and has a log-probability, the teacher's, and its row's divergence."""
        ours = self._scored(self.matmul.forward(self.matmul.operand(chunk.hidden), self.weight), chunk.targets)
        theirs, divergence = self.taught(ours, chunk)
        answers = [torch.ones_like(ours.target), *(own.target - own.normalizer for own in (ours, theirs or ours))]
        answers.append(torch.zeros_like(ours.target) if divergence is None else divergence)
        return torch.stack(answers, 1).masked_fill_(chunk.targets[:, None] < 0, 0)

    def _scored(self, logits: Tensor, targets: Tensor) -> Scored:
        own, safe = own_words(self.weight, targets)
        target = logits.gather(1, safe[:, None])[:, 0].float().masked_fill_(own < 0, 0)
        normalizer = log_normalizer(logits, self.words)
        if self.tp.size > 1:
            every = self.tp.gathered(torch.stack([target, normalizer])[None])
            target, normalizer = every[:, 0].sum(0), every[:, 1].logsumexp(0)
        return Scored(logits, target, normalizer)

    def teachers(self, taught: Tensor, targets: Tensor) -> Scored:
        return self._scored(taught @ cast(Weight, self.teacher).t(), targets)

    def taught(self, ours: Scored, chunk: Chunk) -> tuple[Scored, Tensor] | tuple[None, None]:
        if self.teacher is None or chunk.taught is None:
            return None, None
        theirs = self.teachers(chunk.taught, chunk.targets)
        self.tp.sum(gap := expected_gap(ours.logits, self.words, theirs.logits, theirs.normalizer))
        return theirs, gap + (ours.normalizer - theirs.normalizer)


class HeadInput(Block):
    """Ends a model whose head sits in another's."""

    def __init__(self, head: Head, name: str) -> None:
        super().__init__()
        self.norm, self._normed, self.writes = head.norm, head.normed, {name: head.weight.local_shape[1]}

    def forward(self, rows: Rows, context: Context) -> Rows:
        return dict.fromkeys(self.writes, self._normed(rows["hidden"], context))


class _Loss(torch.autograd.Function):
    """Its backward pass must start from a gradient of 1, since the weight's has been added already."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, weight: Weight, head: Head, rows: Chunk, scale: float, learns: bool) -> Tensor:
        losses, ctx.grads = zip(*(head.chunk_loss(chunk, scale, learns) for chunk in head.chunks(rows)), strict=True)
        return torch.stack(losses).sum() * (head.tp.index == 0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return grads[0] if len(grads) == 1 else torch.cat(grads), *[None] * 5
