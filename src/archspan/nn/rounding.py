"""Simulated quantization, as parts of a `Linear` and of attention. Gradients pass straight through rounding.

Scales are weights that nothing moves. A matrix's have a row for each of its rows, so any layout splits them with it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from archspan.kernels.grouped import Segments
from archspan.kernels.rounding import FP8, Grid, rounded, rounded_backward
from archspan.nn.matmul import Matmul
from archspan.parallel.boxes import Box
from archspan.parallel.collectives import mirrored
from archspan.parallel.group import Group
from archspan.parallel.weight import Weight, whole
from archspan.quant.formats import Scheme, scale_onto

Part = Literal["scales", "overall", "inputs"]


def scale_box(box: Box, part: Part, scheme: Scheme) -> Box:
    """The scales of a box of a quantized matrix."""
    groups = scheme.groups(box.whole[-1]) if part == "scales" else 1
    sharing = box.whole[-1] // groups
    columns = range(box.columns.start // sharing, -(-box.columns.stop // sharing))
    return Box(f"{box.name}:{part}", (*box.whole[:-1], groups), box.rows, columns)


class Rounding(nn.Module):
    """A frozen matrix is loaded with its rounded values. One that learns is rounded anew after each step."""

    def __init__(self, weight: Weight, count: int, columns: Group, scheme: Scheme) -> None:
        """`weight` has `count` matrices, whose columns are split over the ranks of `columns`."""
        super().__init__()
        self.scheme, self.count, self.columns = scheme, count, columns
        self.active = True  # but for calibration, which first sees the inputs as they are

        def scales(part: Part) -> Weight:
            boxes = [scale_box(box, part, scheme) for box in weight.boxes]
            own = _fixed(Weight(boxes, 1.0, sliced=columns.size == 1 or len(boxes[0].columns) < boxes[0].whole[-1]))
            own.expert = weight.expert
            return own

        self.inputs = scales("inputs") if scheme.inputs == "static" else None
        if weight.requires_grad:
            self.scales, self.overall = scales("scales"), scales("overall")

    def forward(self, x: Tensor, segments: Segments | None) -> Tensor:
        if self.scheme.inputs is None or not self.active or not len(x):
            return x
        if self.inputs is None:
            largest = torch.linalg.vector_norm(x.detach(), torch.inf, 1, keepdim=True)
            scales = scale_onto(self.columns.gathered(largest[None]).amax(0), FP8.high)
        else:
            scales = self.inputs.view(self.count, -1)[:, :1]
            if segments is not None:
                tiles = segments.owners.clamp(max=self.count - 1)
                scales = scales[tiles].repeat_interleave(len(x) // len(tiles), 0)
        if self.scheme.two_level:
            return _ByBlock.apply(x, scales, self.scheme.grid)
        return _passing(x, lambda x: rounded(x, scales, self.scheme.grid, False))


@dataclass(frozen=True)
class RoundedMatmul(Matmul):
    rounding: Rounding

    def stored(self, weight: Weight, transposed: bool) -> tuple[Tensor, None]:
        if weight.derived is None:
            steps = self.rounding.scales * self.rounding.overall
            weight.derived = rounded(weight.data, steps, self.rounding.scheme.grid, False)
        return weight.derived.t() if transposed else weight.derived, None


class CacheRounding(nn.Module):
    """Keys and values as an FP8 cache holds them."""

    def __init__(self, name: str, key_factor: float) -> None:
        """Our keys are `key_factor` times those that a server stores."""
        super().__init__()
        self.name, self.key_factor, self.active = name, key_factor, True
        self.k, self.v = (_fixed(whole(f"{name}:{kind}", (1, 1), 1.0)) for kind in "kv")

    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        def in_fp8(heads: Tensor, scale: Tensor) -> Tensor:
            return _passing(heads.flatten(1), lambda x: rounded(x, scale, FP8, False)).view(heads.shape)

        return (in_fp8(k, self.k * self.key_factor), in_fp8(v, self.v)) if self.active else (k, v)


def _fixed(weight: Weight) -> Weight:
    weight.requires_grad, weight.adjusted = False, True
    return weight


def _passing(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    return mirrored(x, change, lambda grad: grad)


class _ByBlock(torch.autograd.Function):
    """A block's rounding errors grow with its largest value, which so learns what they cost."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, grid: Grid) -> Tensor:
        ctx.grid = grid
        ctx.save_for_backward(x, scales)
        return rounded(x, scales, grid, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, scales = ctx.saved_tensors
        return rounded_backward(grad, x, scales, ctx.grid), None, None
