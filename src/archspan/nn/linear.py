"""The one linear layer. It knows its role in the layout, and takes its matmul, adapter and rounding as parts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from archspan.kernels.fp8 import Fp8, detached
from archspan.kernels.grouped import Segments
from archspan.nn.adapter import Adapter
from archspan.nn.block import Parts
from archspan.nn.context import Context
from archspan.nn.matmul import GroupedMatmul, Matmul
from archspan.nn.rounding import RoundedMatmul, Rounding
from archspan.parallel.boxes import Box
from archspan.parallel.buffer import round_up
from archspan.parallel.collectives import gather_rows, gathered, scatter_rows
from archspan.parallel.group import Group
from archspan.parallel.weight import Weight, normal
from archspan.quant.formats import Scheme

Role = Literal["column", "row", "expert"]
Outputs = Mapping[str, int | Sequence[int]]  # each projection's width, or the widths of parts that tp splits apart


class Linear(nn.Module):
    """Several Hugging Face projections of one input, fused.

    A `column` layer gathers the tp ranks' rows and computes a part of each output. A `row` layer takes a part of the
    input's columns, and scatters the sum over the ranks' rows again. An `expert` layer has the whole matrices of this
    rank's share of `experts`. Their number stands for `{}` in a name; a name without that is one stacked tensor.
    """

    def __init__(
        self, outputs: Outputs, inputs: int, role: Role, parts: Parts, std: float, bias: bool = False, experts: int = 0
    ) -> None:
        super().__init__()
        self.role, self.tp, self.matmul = role, parts.tp, parts.matmul
        self.count = experts // parts.ep.size if role == "expert" else 1  # of matrices
        if role == "expert":
            own = range(self.count * parts.ep.index, self.count * (parts.ep.index + 1))
            boxes = [box for expert in own for box in _expert_boxes(outputs, inputs, expert, experts)]
        else:
            boxes = [self._own(box) for box in _boxes(outputs, "weight", (inputs,))]
        self.width = sum(len(box.rows) for box in boxes) // self.count
        rows = round_up(self.width, 16 if self.matmul.fp8 else 1) * self.count
        self.weight = Weight(boxes, normal(std), sliced=True, rows=rows)
        self.weight.projection, self.weight.fp8, self.weight.expert = True, self.matmul.fp8, role == "expert"
        self.bias = None
        if bias:
            sliced, biases = role == "column", _boxes(outputs, "bias", ())
            self.bias = Weight([self._own(box) if sliced else box for box in biases], sliced=sliced)
        self.adapter = None
        if parts.lora and any(parts.lora.adapts(name) for name in outputs):
            self.adapter = Adapter(self.weight, self.count, parts.lora, role)
        self.rounding: Rounding | None = None

    def quantize(self, scheme: Scheme) -> None:
        self.rounding = Rounding(self.weight, self.count, self.tp if self.role == "row" else Group(), scheme)
        self.matmul = RoundedMatmul(self.rounding) if self.weight.requires_grad else self.matmul

    def forward(self, x: Tensor, context: Context, segments: Segments | None = None) -> Tensor:
        """An `expert` layer takes rows that are sorted into `segments`."""
        x = x if self.rounding is None else self.rounding(x, segments)
        if self.role == "column" and self.tp.size > 1:
            own = detached(x)
            x = gather_rows(x, self.tp)
            context.recomputable([x], lambda: [gathered(own, self.tp)])
        matmul = self.matmul if segments is None else GroupedMatmul(self.matmul, segments)
        later = matmul.fp8 or (self.role == "row" and self.tp.size > 1)  # whether the bias must wait
        adapter = self.adapter.matrices() if self.adapter else (None, None)
        y = _Project.apply(x, self.weight, matmul, None if later else self.bias, *adapter)
        y = y if y.shape[1] == self.width else y[:, : self.width]
        if self.role == "row":
            y = scatter_rows(y, self.tp)
        return y + self.bias if later and self.bias is not None else y

    def flops(self, span: float) -> float:
        """Of one expert, if it has several."""
        ranks = 1 if self.role == "expert" else self.tp.size
        return (6 if self.weight.requires_grad else 4) * self.width * self.weight.local_shape[1] * ranks

    def _own(self, box: Box) -> Box:
        return (box.row_part if self.role == "column" else box.column_part)(self.tp.index, self.tp.size)


def sections(name: str, widths: Sequence[int], rest: tuple[int, ...] = ()) -> Iterator[Box]:
    """A tensor whose first dimension is these widths, one after the other."""
    whole, start = Box.all_of(name, (sum(widths), *rest)), 0
    for width in widths:
        yield whole.with_rows(start, start := start + width)


def _boxes(outputs: Outputs, kind: str, rest: tuple[int, ...]) -> Iterator[Box]:
    for name, widths in outputs.items():
        yield from sections(f"{name}.{kind}", [widths] if isinstance(widths, int) else widths, rest)


def _expert_boxes(outputs: Outputs, inputs: int, expert: int, experts: int) -> Iterator[Box]:
    for box in _boxes(outputs, "weight", (inputs,)):
        if "{}" in box.name:
            yield Box.all_of(box.name.format(expert), box.whole)
        else:
            yield Box.all_of(box.name, (experts, *box.whole)).row_part(expert, experts)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Weight, matmul: Matmul, bias: Weight | None, down: Tensor | None, up: Tensor | None
    ) -> Tensor:
        x = matmul.operand(x)
        low = None if down is None else matmul.thin(x, down.mT)
        low_rank = None if low is None or up is None else (low, up)
        y = matmul.forward(x, weight, low_rank) if bias is None else matmul.biased(x, weight, low_rank, bias)
        ctx.weight, ctx.matmul, ctx.adapter = weight, matmul, (down, up, low)
        if weight.requires_grad or low is not None:
            ctx.save_for_backward(*((x.bits, x.scale) if isinstance(x, Fp8) else (x,)))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, matmul, (down, up, low), saved = ctx.weight, ctx.matmul, ctx.adapter, ctx.saved_tensors
        x, grad = Fp8(*saved) if len(saved) == 2 else next(iter(saved), None), matmul.operand(grad)
        if weight.requires_grad:
            matmul.add_weight_gradient(grad, x, weight)
        low_rank = None if low is None else (matmul.thin(grad, up), down.mT)
        grad_x = matmul.input_gradient(grad, weight, low_rank) if ctx.needs_input_grad[0] else None
        grads = grad_x, None, None, grad.sum(0) if ctx.needs_input_grad[3] else None
        if low_rank is None:
            return *grads, None, None
        return *grads, matmul.thin_transposed(x, low_rank[0]).mT, matmul.thin_transposed(grad, low)
