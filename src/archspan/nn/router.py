"""Chooses each row's experts, and keeps their loads even.

Nothing here depends on which rows share a rank. The balancing loss is per sample, with counts summed over the ranks
that share one, and the correction bias moves only between steps.

Shape letters: E experts, K experts a row, S samples.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from archspan.nn.block import Parts
from archspan.nn.context import Context, PackedContext
from archspan.nn.matmul import Matmul
from archspan.parallel.collectives import own_rows
from archspan.parallel.weight import Weight, normal, whole


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int  # for each row
    balance_loss: float  # the model's own weight of it
    layers: int  # that have a router; the balancing loss is their mean
    normalized: bool = True  # a row's weights sum to `scale`
    scale: float = 1.0
    sigmoid: bool = False  # rather than a softmax; the choice then adds a correction bias to the scores
    groups: int = 1
    chosen_groups: int = 1  # a row's experts are from the groups whose two best scores sum highest


class Router(nn.Module):
    def __init__(self, name: str, hidden: int, routing: Routing, parts: Parts, std: float) -> None:
        super().__init__()
        self.routing, self.tp = routing, parts.tp
        self.balance_loss = routing.balance_loss if parts.balance_loss is None else parts.balance_loss
        self.weight = whole(f"{name}.weight", (routing.experts, hidden), normal(std))
        self.bias = None
        if routing.sigmoid:
            self.bias = whole(f"{name}.e_score_correction_bias", (routing.experts,))
            self.bias.requires_grad, self.bias.adjusted = False, True

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Each row's experts [T, K], and their weights in fp32."""
        routing, logits = self.routing, _Logits.apply(x, self.weight)
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        experts = self._choose(scores.detach())
        weights = scores.gather(1, experts)
        if routing.normalized:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if isinstance(context, PackedContext):
            weights = self._balanced(weights, scores, experts, context)
        return experts, weights * routing.scale

    def flops(self, span: float) -> float:
        return (6 if self.weight.requires_grad else 4) * self.weight.boxes[0].size

    def _choose(self, scores: Tensor) -> Tensor:
        routing = self.routing
        if self.bias is not None:
            scores = scores + self.bias
        if routing.chosen_groups < routing.groups:
            grouped = scores.view(len(scores), routing.groups, -1)
            left_out = grouped.topk(2).values.sum(2).topk(routing.groups - routing.chosen_groups, largest=False).indices
            scores = grouped.scatter(1, left_out[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        return scores.topk(routing.chosen, sorted=False).indices

    def _balanced(self, weights: Tensor, scores: Tensor, experts: Tensor, context: PackedContext) -> Tensor:
        """Reports these rows' counts and their part of the balancing loss, whose gradient then comes with `weights`."""
        count, sample = self.routing.experts, own_rows(context.samples, self.tp)
        places = (sample[:, None] * count + experts).flatten()
        counts = scores.new_zeros(len(context.sample_weights), count)
        counts.view(-1).index_add_(0, places, counts.new_ones(()).expand(len(places)))
        own = counts[:-1].sum(0)  # the last is the filler's
        self.tp.sum(counts)
        context.cp.sum(counts)
        shares = scores / (scores.sum(1, keepdim=True) + 1e-20) if self.routing.sigmoid else scores
        loss = (shares * (counts * context.sample_weights[:, None])[sample]).sum() * (count / self.routing.layers)
        context.routed[self] = torch.cat([own, loss.detach()[None]])
        return _Carrying.apply(weights, loss, self.balance_loss) if self.balance_loss else weights


class _Logits(torch.autograd.Function):
    """In fp32, since bf16 would tie many scores."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x)
        return torch.mm(x, weight.t(), out_dtype=torch.float32) if x.is_cuda else x.float() @ weight.float().t()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.to(ctx.weight.dtype)
        if ctx.weight.requires_grad:
            Matmul().add_weight_gradient(grad, ctx.saved_tensors[0], ctx.weight)
        return grad @ ctx.weight, None


class _Carrying(torch.autograd.Function):
    """Passes `x` on, and adds `loss` times `weight` to what the backward pass differentiates."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), ctx.weight), None
