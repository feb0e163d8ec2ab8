"""The three products of a linear layer, in one precision. A `Linear` and the head take one of these as a part."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.kernels.fp8 import Fp8, cast_rows, cast_weight, weight_scale
from archspan.kernels.grouped import Segments, grouped_matmul, grouped_outer
from archspan.kernels.matmul import (
    LowRank,
    fast_matmul,
    one,
    outer_matmul,
    scaled_matmul,
    sums_fast,
    thin_matmul,
    with_low_rank,
)
from archspan.parallel.weight import Weight


class Matmul:
    """In the dtype of the weights."""

    fp8 = False

    def operand(self, x: Tensor) -> Tensor:
        """An input or a gradient in the form that the products take."""
        return x

    def stored(self, weight: Weight, transposed: bool) -> tuple[Tensor, Tensor | None]:
        """A weight likewise, and its scale if it has one."""
        return weight.data.t() if transposed else weight.data, None

    def forward(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        """`low_rank` is an adapter's part of the result."""
        return with_low_rank(x @ self.stored(weight, True)[0], low_rank)

    def biased(self, x: Tensor, weight: Weight, low_rank: LowRank | None, bias: Tensor) -> Tensor:
        """`forward`, with a bias that is added before the result is written. Not in FP8."""
        return with_low_rank(torch.addmm(bias, x, self.stored(weight, True)[0]), low_rank)

    def input_gradient(self, grad: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        return with_low_rank(grad @ self.stored(weight, False)[0], low_rank)

    def add_weight_gradient(self, grad: Tensor, x: Tensor, weight: Weight) -> None:
        total, written = weight.gradient()
        if total.dtype == x.dtype:
            total.addmm_(grad.t(), x, beta=int(written))
        elif total.is_cuda and total.dtype == torch.float32:
            torch.addmm(total, grad.t(), x, out_dtype=torch.float32, beta=int(written), out=total)
        else:
            total.add_(grad.t() @ x) if written else total.copy_(grad.t() @ x)

    def thin(self, x: Tensor, other: Tensor) -> Tensor:
        """`x @ other`, for an operand and an adapter's few columns."""
        return x @ other

    def thin_transposed(self, x: Tensor, other: Tensor) -> Tensor:
        """`x.T @ other`, likewise."""
        return x.t() @ other


@dataclass(frozen=True)
class Fp8Matmul(Matmul):
    """`copies` says how many orientations of a weight's FP8 form are kept; the others are made at each use."""

    copies: int = 2
    fp8 = True

    def operand(self, x: Tensor) -> Tensor:
        return x if isinstance(x, Fp8) else cast_rows(x)

    def forward(self, x: Fp8, weight: Weight, low_rank: LowRank | None = None) -> Tensor:  # type: ignore[override]
        bits, scales = self.stored(weight, transposed=False)
        return fast_matmul(x.bits, bits, x.scale, scales, low_rank)

    def input_gradient(self, grad: Fp8, weight: Weight, low_rank: LowRank | None = None) -> Tensor:  # type: ignore[override]
        bits, scales = self.stored(weight, transposed=True)
        if sums_fast(grad):
            return fast_matmul(grad.bits, bits, grad.scale, scales, low_rank)
        # For a careful sum, cuBLAS is much faster without a scale for each row.
        return with_low_rank(scaled_matmul(grad.bits, bits, one(grad.device), scales[0, 0]).mul_(grad.scale), low_rank)

    def add_weight_gradient(self, grad: Fp8, x: Fp8, weight: Weight) -> None:  # type: ignore[override]
        total, written = weight.gradient()
        outer_matmul(total, grad, x, written)

    def thin(self, x: Fp8, other: Tensor) -> Tensor:  # type: ignore[override]
        return (thin_matmul(x.bits, other) * x.scale).to(other.dtype)

    def thin_transposed(self, x: Fp8, other: Tensor) -> Tensor:  # type: ignore[override]
        return thin_matmul(x.bits.t(), (other * x.scale).to(other.dtype)).to(other.dtype)

    def stored(self, weight: Weight, transposed: bool) -> tuple[Tensor, Tensor]:
        """The weight's bits, and its scale repeated for each of their rows."""
        kept = weight.derived = weight.derived or self._keep(weight)
        bits = kept.transposed if transposed else kept.upright
        if bits is None:
            source, scale = (weight.data, kept.scale) if kept.upright is None else (kept.upright, one(weight.device))
            bits = cast_weight(source, scale, not transposed, transposed)[transposed]
        return bits, kept.scales[:, : weight.shape[transposed]]  # type: ignore[return-value]

    def _keep(self, weight: Weight) -> "_Kept":
        upright, transposed, scale = None, None, weight.scale
        if scale is not None:  # it is frozen, and stored in FP8
            upright = weight.data
            if self.copies == 2:
                transposed = cast_weight(upright, one(weight.device), False, True)[1]
        else:
            scale = weight_scale(weight.data)
            if self.copies:
                upright, transposed = cast_weight(weight.data, scale, True, self.copies == 2)
        return _Kept(upright, transposed, scale, scale.expand(1, max(weight.shape)).contiguous())


@dataclass(frozen=True)
class GroupedMatmul(Matmul):
    """Another's precision, for rows that are sorted by expert. A weight has the experts' matrices one below another."""

    inner: Matmul
    segments: Segments

    def operand(self, x: Tensor) -> Tensor:
        return self.inner.operand(x)

    def forward(self, x: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        return self._product(x, weight, False, low_rank)

    def input_gradient(self, grad: Tensor, weight: Weight, low_rank: LowRank | None = None) -> Tensor:
        return self._product(grad, weight, True, low_rank)

    def add_weight_gradient(self, grad: Tensor, x: Tensor, weight: Weight) -> None:
        total, written = weight.gradient()
        grouped_outer(total.view(self._count, -1, total.shape[1]), grad, x, self.segments, written)

    def thin(self, x: Tensor, other: Tensor) -> Tensor:
        return grouped_matmul(x, other.mT, None, self.segments)

    def thin_transposed(self, x: Tensor, other: Tensor) -> Tensor:
        total = other.new_empty(self._count, x.shape[1], other.shape[1])
        grouped_outer(total, x, other, self.segments, False)
        return total

    @property
    def _count(self) -> int:
        return len(self.segments.bounds) - 1

    def _product(self, x: Tensor, weight: Weight, transposed: bool, low_rank: LowRank | None) -> Tensor:
        matrix, scale = self.inner.stored(weight, transposed)
        stack = matrix.unflatten(int(transposed), (self._count, -1)).transpose(0, int(transposed))
        product = grouped_matmul(x, stack, None if scale is None else scale[0, 0], self.segments)
        return product if low_rank is None else product.add_(grouped_matmul(*low_rank, None, self.segments))


class _Kept(NamedTuple):
    upright: Tensor | None
    transposed: Tensor | None
    scale: Tensor
    scales: Tensor
