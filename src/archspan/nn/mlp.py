"""An MLP, or a rank's experts: SwiGLU with a gate, and a squared ReLU without one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from archspan.kernels.activation import activate, activate_backward
from archspan.kernels.grouped import Segments
from archspan.nn.block import Kept, Parts
from archspan.nn.context import Context
from archspan.nn.layer import Mixer
from archspan.nn.linear import Linear


class Projections(NamedTuple):
    """What a family calls an MLP's matrices. Gate and up projection may share one."""

    first: tuple[str, ...] = ("gate_proj", "up_proj")
    last: str = "down_proj"
    gated: bool = True


GATED, UNGATED = Projections(), Projections(("up_proj",), gated=False)


class MLP(Mixer):
    def __init__(
        self, name: str, hidden: int, inner: int, parts: Parts, std: float,
        *, names: Projections = GATED, bias: bool = False, experts: int = 0,
    ) -> None:  # fmt: skip
        super().__init__()
        self.inner, self.gated = inner, names.gated
        outputs = {f"{name}.{own}": inner * (1 + self.gated) // len(names.first) for own in names.first}
        self.first = Linear(outputs, hidden, "expert" if experts else "column", parts, std, bias, experts)
        self.last = Linear(
            {f"{name}.{names.last}": hidden}, inner, "expert" if experts else "row", parts, std, bias, experts
        )
        self.fp8_input = self.fp8_gradient = parts.matmul.fp8

    def forward(
        self, x: Tensor, context: Context, segments: Segments | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """Experts take rows that are sorted into `segments`, and a weight for each."""
        if weights is not None and self.last.rounding is not None:  # a server rounds the rows before it weights them
            return (self(x, context, segments) * weights[:, None]).to(x.dtype)
        wide, how = self.first(x, context, segments), (self.gated, self.fp8_input)
        inner = _Activate.apply(wide, weights, *how)
        kept = (wide.detach(), None if weights is None else weights.detach())
        context.recomputable([inner], lambda: [activate(*kept, *how)])
        return self.last(inner, context, segments)

    def kept(self, size: int, operand: int) -> Kept:
        return Kept(size * (1 + self.gated) * self.inner, operand * self.inner)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, gated: bool, fp8: bool) -> Tensor:
        ctx.how = gated, fp8
        ctx.save_for_backward(x, weights)
        return activate(x, weights, gated, fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *activate_backward(grad, *ctx.saved_tensors, *ctx.how), None, None
