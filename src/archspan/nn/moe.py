"""A mixture of experts. Under tensor parallelism each rank routes its own rows, and no expert is sliced."""

from torch import Tensor

from archspan.nn.block import Kept, Parts, flops_within
from archspan.nn.context import Context
from archspan.nn.dispatch import through_experts
from archspan.nn.layer import Mixer
from archspan.nn.mlp import MLP
from archspan.nn.router import Router


class MoE(Mixer):
    def __init__(self, router: Router, experts: MLP, parts: Parts, shared: MLP | None = None) -> None:
        """`shared` is an expert that takes every row."""
        super().__init__()
        self.router, self.experts, self.shared, self.ep = router, experts, shared, parts.ep

    def forward(self, x: Tensor, context: Context) -> Tensor:
        chosen, weights = self.router(x, context)
        shared, count = None if self.shared is None else self.shared(x, context), self.experts.first.count
        return through_experts(
            x, chosen, weights, self.experts, count, shared, self.ep, self.experts.fp8_input, context
        )

    def flops(self, span: float) -> float:
        """Beyond its parts', which count one expert."""
        return (self.router.routing.chosen - 1) * flops_within(self.experts, span)

    def kept(self, size: int, operand: int) -> Kept:
        routing, hidden = self.router.routing, self.router.weight.local_shape[1]
        each, shared = self.experts.kept(size, operand), self.shared.kept(size, operand) if self.shared else Kept(0, 0)
        needed = routing.chosen * each.needed + shared.needed + size * hidden + 12 * routing.experts
        return Kept(needed, routing.chosen * (each.recomputable + operand * hidden) + shared.recomputable)
