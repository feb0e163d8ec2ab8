"""Products of rows that are sorted by expert, each with its own expert's matrix. No size is read by the host.

Shape letters: E experts, R rows with their padding.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import Fp8

SEGMENT_MULTIPLE = {"cuda": 128, "cpu": 4}  # on a GPU, a tile of rows has one expert


class Segments(NamedTuple):
    """Each expert's rows are padded with zero rows to whole tiles. More zero rows may follow the last expert's."""

    bounds: Tensor  # [E + 1] int32
    owners: Tensor  # [tiles] int32; E for those past the last expert


@kernel
def grouped_matmul(x: Tensor, weights: Tensor, scale: Tensor | None, segments: Segments) -> Tensor:
    """`x[rows] @ weights[expert].T * scale`, for `weights` [E, N, K] of any strides. In FP8 the sum is a fast one."""
    out = torch.zeros(len(x), weights.shape[1], dtype=x.dtype, device=x.device)
    for expert, rows in _each(segments):
        product = _values(x, rows) @ weights[expert].float().t()
        out[rows] = product if scale is None else product * scale
    return out


@kernel
def grouped_outer(total: Tensor, a: Tensor, b: Tensor, segments: Segments, add: bool) -> None:
    """Writes `a[rows].T @ b[rows]` to `total[expert]`, or adds it."""
    if not add:
        total.zero_()
    for expert, rows in _each(segments):
        total[expert] += _values(a, rows).t() @ _values(b, rows)


def _each(segments: Segments) -> list[tuple[int, slice]]:
    bounds = enumerate(pairwise(segments.bounds.tolist()))
    return [(expert, slice(start, stop)) for expert, (start, stop) in bounds if start < stop]


def _values(x: Tensor, rows: slice) -> Tensor:
    return x.bits[rows].float() * x.scale[rows] if isinstance(x, Fp8) else x[rows].float()
