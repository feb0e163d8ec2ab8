"""The gated MLP."""

from typing import Any

import torch
from torch import Tensor

from archspan.kernels.swiglu import swiglu, swiglu_backward
from archspan.nn.block import Parts
from archspan.nn.context import Context
from archspan.nn.layer import Mixer
from archspan.nn.linear import Linear


class MLP(Mixer):
    def __init__(self, name: str, hidden: int, inner: int, parts: Parts, std: float, bias: bool = False) -> None:
        super().__init__()
        self.first = Linear({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, hidden, "column", parts, std, bias)
        self.last = Linear({f"{name}.down_proj": hidden}, inner, "row", parts, std, bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gate_up = self.first(x, context)
        inner, kept = _SwiGLU.apply(gate_up, self.last.takes_fp8, self.first.takes_fp8), gate_up.detach()
        context.recomputable([inner], lambda: [swiglu(kept, self.last.takes_fp8)])
        return self.last(inner, context)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, fp8: bool, fp8_gradient: bool) -> Tensor:
        ctx.fp8 = fp8_gradient
        ctx.save_for_backward(gate_up)
        return swiglu(gate_up, fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return swiglu_backward(grad, ctx.saved_tensors[0], ctx.fp8), None, None
