"""Copies rows to their experts' places, and sums them back. Each is the other's backward pass."""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import Fp8, stored


@kernel
def spread(x: Tensor, sources: Tensor, fp8: bool) -> Tensor:
    """Row i is `x[sources[i]]`, or zero where that index is -1. It is cast on the way, and `x` may be in FP8."""
    return stored(picked(x.widened() if isinstance(x, Fp8) else x, sources).float(), x.dtype, fp8)


@kernel
def collect(x: Tensor, places: Tensor, addend: Tensor | None) -> Tensor:
    """Row i is the sum of the rows `x[places[i]]`, without those at -1, and of `addend[i]`."""
    total = picked(x, places).sum(1, dtype=torch.float32)
    return (total if addend is None else total + addend).to(x.dtype)


def picked(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, where -1 gives zero."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[index]
