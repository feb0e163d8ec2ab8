"""The one linear layer. It knows its role under tensor parallelism, and takes its matmul and its adapter as parts."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from archspan.kernels.fp8 import Fp8
from archspan.nn.block import Parts
from archspan.nn.context import Context
from archspan.nn.matmul import Matmul
from archspan.parallel.boxes import Box
from archspan.parallel.collectives import gather_rows, gathered, scatter_rows
from archspan.parallel.weight import Weight

Role = Literal["column", "row"]


class Linear(nn.Module):
    """Several Hugging Face projections of one input, fused.

    A `column` layer gathers the ranks' rows and computes a part of each output. A `row` layer takes a part of the
    input's columns, and scatters the sum over the ranks' rows again.
    """

    def __init__(
        self, outputs: Mapping[str, int], inputs: int, role: Role, parts: Parts, std: float, bias: bool = False
    ) -> None:
        super().__init__()
        self.role, self.tp, self.matmul = role, parts.tp, parts.matmul
        boxes = [self._own(Box.all_of(f"{name}.weight", (width, inputs))) for name, width in outputs.items()]
        self.weight = Weight(boxes, sliced=True, std=std)
        self.weight.projection, self.weight.fp8 = True, self.matmul.fp8
        self.bias = None
        if bias:
            biases = [Box.all_of(f"{name}.bias", (width,)) for name, width in outputs.items()]
            sliced = role == "column"
            self.bias = Weight([self._own(box) if sliced else box for box in biases], sliced=sliced)
        self.adapter = None
        if lora := parts.lora:
            chosen = [lora.targets is None or name.rpartition(".")[2] in lora.targets for name in outputs]
            if any(chosen):
                self.adapter = Adapter(boxes, chosen, lora.rank, lora.scale, role)

    @property
    def takes_fp8(self) -> bool:
        """Whether its input and its output's gradient are used in FP8 alone, so that their producers can cast them."""
        return self.matmul.fp8

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.role == "column" and self.tp.size > 1:
            own = Fp8(x.bits, x.scale) if isinstance(x, Fp8) else x.detach()
            x = gather_rows(x, self.tp)
            context.recomputable([x], lambda: [gathered(own, self.tp)])
        y = _Project.apply(x, self.weight, self.matmul, *(self.adapter.matrices() if self.adapter else (None, None)))
        if self.role == "row":
            y = scatter_rows(y, self.tp)
        return y if self.bias is None else y + self.bias

    def flops(self, span: float) -> float:
        rows, columns = self.weight.local_shape
        return (6 if self.weight.requires_grad else 4) * rows * columns * self.tp.size

    def _own(self, box: Box) -> Box:
        return (box.row_part if self.role == "column" else box.column_part)(self.tp.index, self.tp.size)


class Adapter(nn.Module):
    """LoRA on the chosen ones of a fused layer's projections, under PEFT's names. Each has its own A and B."""

    def __init__(self, boxes: Sequence[Box], chosen: Sequence[bool], rank: int, scale: float, role: Role) -> None:
        super().__init__()
        self.scale = scale
        self.shapes = [(len(box.rows), rank * adapted) for box, adapted in zip(boxes, chosen, strict=True)]
        adapted = [(box.name.removesuffix(".weight"), box) for box, keep in zip(boxes, chosen, strict=True) if keep]
        down = [Box(f"{name}.lora_A.weight", (rank, box.whole[1]), range(rank), box.columns) for name, box in adapted]
        up = [Box(f"{name}.lora_B.weight", (box.whole[0], rank), box.rows, range(rank)) for name, box in adapted]
        self.down = Weight(down, sliced=role == "row", std=(3 * boxes[0].whole[1]) ** -0.5)  # the spread of PEFT's
        self.up = Weight(up, sliced=role == "column")
        self.down.projection = self.up.projection = True

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Every A [R, inputs] and every B [outputs, R], such that the fused weight changes by their product."""
        own = iter(self.up.split([rows for rows, rank in self.shapes if rank]))
        up = torch.block_diag(*(next(own) if rank else self.up.new_empty(rows, 0) for rows, rank in self.shapes))
        return self.down, up * self.scale


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, matmul: Matmul, down: Tensor | None, up: Tensor | None) -> Tensor:
        x = matmul.operand(x)
        low = None if down is None else matmul.thin(x, down.t())
        y = matmul.forward(x, weight, None if low is None or up is None else (low, up))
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
        low_rank = None if low is None else (matmul.thin(grad, up), down.t())
        grad_x = matmul.input_gradient(grad, weight, low_rank) if ctx.needs_input_grad[0] else None
        if low_rank is None:
            return grad_x, None, None, None, None
        return grad_x, None, None, matmul.thin_transposed(x, low_rank[0]).t(), matmul.thin_transposed(grad, low)
