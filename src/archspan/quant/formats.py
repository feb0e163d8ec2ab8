"""NVFP4, FP8 and INT4: which values share a scale, and how it follows from the largest of them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from archspan.config.quantize import Format
from archspan.kernels.rounding import FP4, FP8, INT4, SMALLEST_FP8, Grid, snapped

GRIDS: dict[Format, Grid] = {"nvfp4": FP4, "fp8": FP8, "int4": INT4}


@dataclass(frozen=True)
class Scheme:
    format: Format
    group: int | Literal["row", "matrix"]  # the weights that share a scale; a number is of columns within a row
    inputs: Literal["static", "dynamic"] | None  # rounded by a calibrated scale, by each row's own, or not at all
    kv_cache: bool = False  # keys and values are in FP8

    @property
    def grid(self) -> Grid:
        return GRIDS[self.format]

    @property
    def two_level(self) -> bool:
        """Whether scales are in FP8, as multiples of an overall one."""
        return self.format == "nvfp4"

    @property
    def smoothed(self) -> bool:
        """Whether GPTQ first evens out the channels."""
        return self.two_level and self.inputs is not None

    @property
    def columns(self) -> int:
        """That a matrix's width, and a rank's part of it, must be a multiple of."""
        return self.group if isinstance(self.group, int) else 1

    def groups(self, width: int) -> int:
        return width // self.group if isinstance(self.group, int) else 1

    def overall_scale(self, largest: Tensor) -> Tensor:
        """Of a whole matrix, or of its inputs."""
        return scale_onto(largest, self.grid.high * (FP8.high if self.two_level else 1))

    def scales(self, largest: Tensor, overall: Tensor, dtype: torch.dtype) -> Tensor:
        """Those that just hold each group's largest value. Unless they are in FP8, they are stored in `dtype`."""
        if not self.two_level:
            return scale_onto(largest, self.grid.high).to(dtype).float().clamp_(min=_smallest(dtype))
        ratio = largest / (self.grid.high * overall)
        return snapped(ratio.where(ratio > 0, 1).clamp_(min=SMALLEST_FP8), FP8)


class Quantized(NamedTuple):
    """Matrices as `codes * scales * overall`, all in fp32."""

    codes: Tensor  # [..., N, K] values of the format's grid
    scales: Tensor  # [..., N, G]
    overall: Tensor  # [..., N, 1]; 1 unless the format has two levels

    @classmethod
    def of(cls, weight: Tensor, scales: Tensor, overall: Tensor, grid: Grid) -> "Quantized":
        """The nearest codes under these scales."""
        groups = weight.float().unflatten(-1, (scales.shape[-1], -1)) / (scales * overall)[..., None]
        return cls(snapped(groups, grid).flatten(-2), scales, overall)

    def values(self) -> Tensor:
        return scaled(self.codes, self.scales * self.overall)


def scaled(codes: Tensor, steps: Tensor) -> Tensor:
    return (codes.unflatten(-1, (steps.shape[-1], -1)) * steps[..., None]).flatten(-2)


def scale_onto(largest: Tensor, high: float) -> Tensor:
    """Never zero. The divisor is a tensor, since a GPU multiplies by a number's reciprocal, which rounds twice."""
    return largest.float().where(largest > 0, high) / largest.new_full((), high, dtype=torch.float32)


def first_scales(weights: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scales and the overall scale that cut off no value of [M, N, K]."""
    largest = weights.abs().unflatten(2, (scheme.groups(weights.shape[2]), -1)).amax(3).float()
    of_matrix = largest.amax((1, 2), keepdim=True).expand(-1, weights.shape[1], 1)
    overall = scheme.overall_scale(of_matrix) if scheme.two_level else torch.ones_like(of_matrix)
    return scheme.scales(of_matrix if scheme.group == "matrix" else largest, overall, dtype), overall


def nearest(weights: Tensor, scheme: Scheme, dtype: torch.dtype) -> Quantized:
    """Rounding to the nearest code, with ModelOpt's arithmetic. Adding zero takes the sign from a negative zero."""
    return Quantized.of(weights + 0.0, *first_scales(weights, scheme, dtype), scheme.grid)


def _smallest(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, 1e-30)
