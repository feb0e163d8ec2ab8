"""The three products of a linear layer, in one precision. A `Linear` and the head take one of these as a part."""

from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.kernels.fp8 import Fp8, cast_rows, cast_weight, scale_for, scaled_matmul, transpose_pair
from archspan.parallel.weight import Weight


class Matmul:
    """In the dtype of the weights."""

    fp8 = False

    def operand(self, x: Tensor) -> Tensor:
        """An input or a gradient in the form that the products take."""
        return x

    def forward(self, x: Tensor, weight: Weight) -> Tensor:
        return x @ weight.t()

    def input_gradient(self, grad: Tensor, weight: Weight) -> Tensor:
        return grad @ weight

    def add_weight_gradient(self, grad: Tensor, x: Tensor, weight: Weight) -> None:
        total, written = weight.gradient()
        if total.dtype == x.dtype:
            total.addmm_(grad.t(), x, beta=int(written))
        elif total.is_cuda and total.dtype == torch.float32:
            torch.addmm(total, grad.t(), x, out_dtype=torch.float32, beta=int(written), out=total)
        else:
            total.add_(grad.t() @ x) if written else total.copy_(grad.t() @ x)


@dataclass(frozen=True)
class Fp8Matmul(Matmul):
    """`copies` says how many orientations of a weight's FP8 form are kept; the others are made at each use."""

    copies: int = 2
    fp8 = True

    def operand(self, x: Tensor) -> Tensor:
        return x if isinstance(x, Fp8) else cast_rows(x)

    def forward(self, x: Fp8, weight: Weight) -> Tensor:  # type: ignore[override]
        bits, scales = self._cast(weight, transposed=False)
        return scaled_matmul(x.bits, bits, x.scale, scales, fast=True)

    def input_gradient(self, grad: Fp8, weight: Weight) -> Tensor:  # type: ignore[override]
        bits, scales = self._cast(weight, transposed=True)
        return scaled_matmul(grad.bits, bits, grad.scale, scales, fast=True)

    def add_weight_gradient(self, grad: Fp8, x: Fp8, weight: Weight) -> None:  # type: ignore[override]
        total, written = weight.gradient()
        grad_bits, x_bits, scale = transpose_pair(grad, x)
        product = torch.empty_like(total) if written else total
        scaled_matmul(grad_bits, x_bits, scale, weight.copies["one"], out=product)
        if written:
            total += product

    def _cast(self, weight: Weight, transposed: bool) -> tuple[Tensor, Tensor]:
        """The weight's bits, and its scale repeated for each of their rows."""
        kept = weight.copies
        if not kept:
            scale = weight.scale
            if scale is None:
                scale = scale_for(torch.linalg.vector_norm(weight.data, torch.inf))
            kept.update(scale=scale, scales=scale.repeat(max(weight.shape)), one=torch.ones_like(scale))
            if weight.scale is not None:
                kept["bits"] = (
                    weight.data,
                    cast_weight(weight.data, kept["one"], False, True)[1] if self.copies == 2 else None,
                )
            else:
                kept["bits"] = cast_weight(weight.data, scale, True, self.copies == 2) if self.copies else (None, None)
        upright, bits = kept["bits"][0], kept["bits"][transposed]
        if bits is None:
            source, divisor = (weight.data, kept["scale"]) if upright is None else (upright, kept["one"])
            bits = cast_weight(source, divisor, not transposed, transposed)[transposed]
        return bits, kept["scales"][: len(bits)]
