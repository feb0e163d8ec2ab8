"""The Mamba-2 mixer. Tensor parallelism splits its heads, with their groups of B and C."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archspan.config.rules import MambaSizes
from archspan.kernels.gated_norm import gated_norm, gated_norm_backward
from archspan.kernels.scan import CHUNK, ScanShape
from archspan.nn.block import Kept, Parts
from archspan.nn.context import Context
from archspan.nn.layer import Mixer
from archspan.nn.linear import Linear, sections
from archspan.nn.recurrence import Recurrence
from archspan.parallel.boxes import Box
from archspan.parallel.weight import Start, Weight, normal


class Steps(NamedTuple):
    """Of time, by which a head's state decays and takes in a row."""

    drawn: tuple[float, float]  # a new model's are spread evenly in their logarithm over this range
    floor: float  # and are at least this
    limits: tuple[float, float]  # of every one


class Mamba(Mixer):
    def __init__(
        self, name: str, hidden: int, sizes: MambaSizes, steps: Steps, parts: Parts, std: float, out_std: float,
        *, eps: float, bias: bool, conv_bias: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        tp, inner, shared = parts.tp, sizes.heads * sizes.head_dim, sizes.groups * sizes.state

        def sliced(own: str, widths: list[int], start: Start, rest: tuple[int, ...] = ()) -> Weight:
            boxes = sections(f"{name}.{own}", widths, rest)
            return Weight([box.row_part(tp.index, tp.size) for box in boxes], start, sliced=True)

        channels = [inner, shared, shared]
        self.first = Linear({f"{name}.in_proj": [inner, *channels, sizes.heads]}, hidden, "column", parts, std, bias)
        self.taps = sliced("conv1d.weight", channels, normal((3 * sizes.taps) ** -0.5), (1, sizes.taps))
        self.conv_bias = sliced("conv1d.bias", channels, 0.0) if conv_bias else None
        self.dt_bias = sliced("dt_bias", [sizes.heads], _bias_for(steps))
        self.a_log = sliced("A_log", [sizes.heads], _log_of_head_number)
        self.skip, self.gain = sliced("D", [sizes.heads], 1.0), sliced("norm.weight", [inner], 1.0)
        self.last = Linear({f"{name}.out_proj": hidden}, inner, "row", parts, out_std, bias)
        self.shape = ScanShape(sizes.head_dim, sizes.groups // tp.size, sizes.state, *steps.limits)
        self.sizes, self.eps = sizes, eps
        self.fp8_input = self.fp8_gradient = parts.matmul.fp8

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gate, xbc, dt = self.first(x, context).split([len(self.gain), len(self.taps), len(self.skip)], 1)
        recurrence = Recurrence(self.taps, self.conv_bias, self.dt_bias, self.a_log, self.skip, self.shape)
        y, how = context.recur(xbc, dt, recurrence, self), (self.gain, self.shape.groups, self.eps, self.fp8_input)
        normed, kept = _GatedNorm.apply(y, gate, *how), (y.detach(), gate.detach(), *how)
        context.recomputable([normed], lambda: [gated_norm(*kept)])
        return self.last(normed, context)

    def flops(self, span: float) -> float:
        """Of the scan by chunks: the states going in and out, and the causal half of each chunk's attention."""
        sizes = self.sizes
        inner, shared = sizes.heads * sizes.head_dim, sizes.groups * sizes.state
        return 3 * (4 * inner * sizes.state + CHUNK * (inner + shared) + 2 * sizes.taps * (inner + 2 * shared))

    def kept(self, size: int, operand: int) -> Kept:
        inner, shared = self.sizes.heads * self.sizes.head_dim, self.sizes.groups * self.sizes.state
        states = inner * self.sizes.state / 128  # one for each chunk of a GPU's
        return Kept(size * (4 * inner + 4 * shared + states), operand * inner)


def _bias_for(steps: Steps) -> Callable[[Tensor, Box], Tensor]:
    def start(values: Tensor, _: Box) -> Tensor:
        low, high = map(math.log, steps.drawn)
        step = (low + (high - low) * torch.special.ndtr(values)).exp().clamp(min=steps.floor)
        return step + torch.log(-torch.expm1(-step))  # whose softplus is the step

    return start


def _log_of_head_number(values: Tensor, box: Box) -> Tensor:
    return torch.arange(box.rows.start + 1, box.rows.stop + 1, device=values.device).log()[:, None]


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, gate: Tensor, gain: Weight, groups: int, eps: float, fp8: bool) -> Tensor:
        ctx.how = gain, groups, eps
        ctx.save_for_backward(y, gate)
        return gated_norm(y, gate, gain, groups, eps, fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_y, grad_gate, grad_gain = gated_norm_backward(grad, *ctx.saved_tensors, *ctx.how)
        ctx.how[0].accumulate(grad_gain)
        return grad_y, grad_gate, None, None, None, None
