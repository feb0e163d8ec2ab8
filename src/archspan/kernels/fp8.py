"""FP8 matrices and the casts that make them.

Every scale is a power of two taken from the current values. A cast then only moves the exponent, so its result is the
same, but for underflow, however rows and columns are split over ranks. Activations and gradients have a scale for each
row, which the kernel that produces a row has at hand. A weight has one scale, which serves both its orientations.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from archspan.kernels.dispatch import kernel

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
SMALLEST_SCALE = 2.0**-60  # the product of two is still a normal number


class Fp8(Tensor):
    """A matrix stored as `bits * scale`, which passes through autograd as if it were bf16.

    That lets one kernel hand its output, or its input's gradient, to a matmul without a bf16 copy in between. An
    operation that doesn't know about FP8 sees the values in bf16.
    """

    bits: Tensor  # [rows, columns] in FP8
    scale: Tensor  # [rows, 1] in fp32

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["Fp8"], bits: Tensor, scale: Tensor) -> "Fp8":
        matrix = Tensor._make_wrapper_subclass(cls, bits.shape, dtype=torch.bfloat16, device=bits.device)
        matrix.bits, matrix.scale = bits, scale
        return matrix

    def widened(self) -> Tensor:
        return self.bits.float() * self.scale

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda matrix: matrix.widened().bfloat16(), (args, kwargs or {}))
        return func(*args, **kwargs)


def detached(x: Tensor) -> Tensor:
    """Without its graph. `detach` would widen FP8 rows."""
    return Fp8(x.bits, x.scale) if isinstance(x, Fp8) else x.detach()


def values_and_scales(x: Tensor) -> tuple[Tensor, Tensor | None]:
    """For a kernel that takes rows in either form."""
    return (x.bits, x.scale) if isinstance(x, Fp8) else (x.contiguous(), None)


def scale_for(largest: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    """The smallest power of two that brings `largest` into the range of `dtype`."""
    ratio = (largest.float() * (1 / torch.finfo(dtype).max)).clamp(min=SMALLEST_SCALE)
    return ((ratio.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def stored(values: Tensor, dtype: torch.dtype, fp8: bool) -> Tensor:
    """A kernel's fp32 result in the form that its caller asked for."""
    if not fp8:
        return values.to(dtype)
    scale = scale_for(values.abs().amax(1, keepdim=True))
    return Fp8((values / scale).to(E4M3), scale)


@kernel
def cast_rows(x: Tensor) -> Tensor:
    return stored(x.float(), x.dtype, fp8=True)


@kernel
def weight_scale(weight: Tensor) -> Tensor:
    return scale_for(weight.abs().max())


@kernel
def cast_weight(weight: Tensor, scale: Tensor, upright: bool, transposed: bool) -> tuple[Tensor | None, Tensor | None]:
    """The bits of `weight / scale`, in the orientations asked for."""
    bits = (weight.float() / scale).to(E4M3)
    return bits if upright else None, bits.t().contiguous() if transposed else None


@kernel
def transpose_pair(a: Fp8, b: Fp8) -> tuple[Tensor, Tensor, Tensor]:
    """Bits `at` [A, T] and `bt` [B, T], and one scale, such that `at @ bt.T * scale` is `a.T @ b`.

    That product sums over rows, so the rows' scales must go into the bits. Each row is lowered to the largest product
    of scales. The operands share the shift, which halves the range that either loses; E5M2 has range to take it all.
    """
    product = a.scale * b.scale
    shift = torch.log2(product.max() / product).round().clamp(max=120)
    of_b = torch.zeros_like(shift) if a.bits.dtype == E5M2 else (shift / 2).floor()
    at = (a.bits.float() * torch.exp2(of_b - shift)).to(a.bits.dtype)
    bt = (b.bits.float() * torch.exp2(-of_b)).to(b.bits.dtype)
    return at.t().contiguous(), bt.t().contiguous(), product.max()
