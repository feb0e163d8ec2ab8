"""GPTQ (Frantar et al., 2022): columns are rounded in turn, and those still to come make up for each one's error.

First the weights move towards giving the original's outputs from the inputs that they will really get (as in GPTAQ, Li
et al., 2025), and each group's scale is searched for. Then the columns with the largest inputs go first.
"""

import torch
from torch import Tensor

from archspan.kernels.rounding import BLOCK, rounded, sweep
from archspan.quant.formats import Quantized, Scheme, first_scales

DAMPING = 0.01  # of the Hessian's mean diagonal
SPAN = 128  # columns whose errors reach the later ones in one matmul
# A block's matrices are solved at once, each as if those before it made up for nothing. In full, they would overshoot.
CORRECTION = 0.25

# A group's scale is tried at these multiples of the one that just holds its largest value. FP4 is coarsest at its top,
# so there a larger scale can be the better one.
TRIALS = {"nvfp4": [2 ** (i / 8) for i in range(-2, 7)], "int4": [1.05 - i / 25 for i in range(12)]}


def gptq(weights: Tensor, hessians: Tensor, drifts: Tensor, scheme: Scheme, dtype: torch.dtype) -> Quantized:
    """For `weights` [M, N, K], from sums [M, K, K] over their inputs x: of x^T x, and of (original - x)^T x."""
    energy, weights, width = hessians.diagonal(dim1=1, dim2=2), weights.float(), weights.shape[2]
    order = energy.argsort(dim=1, descending=True, stable=True)
    mean = energy.mean(1, keepdim=True)
    mean = mean.where(mean > 0, 1)
    factor, each = _factor(hessians, order, mean), torch.arange(len(weights), device=order.device)[:, None]
    shift = factor.mT @ (factor @ (weights @ drifts).mT[each, order])
    weights = weights + shift[each, order.argsort()].mT / mean[:, :, None] * CORRECTION
    scales, overall = _searched(weights, energy / mean + DAMPING, scheme, dtype)
    columns, steps = weights.mT[each, order], (scales * overall).mT[each, order // (width // scales.shape[2])]
    codes = torch.empty_like(columns)

    for start in range(0, width, SPAN):
        stop = min(start + SPAN, width)
        for first in range(start, stop, BLOCK):
            own, rest = slice(first, first + BLOCK), slice(first + BLOCK, stop)
            codes[:, own], columns[:, own] = sweep(columns[:, own], steps[:, own], factor[:, own, own], scheme.grid)
            columns[:, rest].baddbmm_(factor[:, own, rest].mT, columns[:, own], alpha=-1)
        columns[:, stop:].baddbmm_(factor[:, start:stop, stop:].mT, columns[:, start:stop], alpha=-1)
    return Quantized(codes[each, order.argsort()].mT, scales, overall)


def _factor(hessians: Tensor, order: Tensor, mean: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse. Without any input it is the identity, and columns stay apart."""
    back = order.flip(1)
    flipped = hessians.take_along_dim(back[:, :, None], 1).take_along_dim(back[:, None], 2).div_(mean[:, :, None])
    failed = torch.ones_like(order[:, 0])
    for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):  # rounding can leave a sum short of positive definite
        flipped.diagonal(dim1=1, dim2=2).add_((failed > 0)[:, None], alpha=damping)
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed.any():
            break
    identity = torch.eye(order.shape[1], device=order.device)
    return torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)


def _searched(weights: Tensor, energy: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scales under which rounding costs least, with each column's error weighted by its inputs' `energy`."""
    best, overall = first_scales(weights, scheme, dtype)
    groups, least = (best.shape[2], -1), torch.full_like(best, torch.inf)
    largest = weights.abs().unflatten(2, groups).amax(3)
    for trial in TRIALS.get(scheme.format, ()):
        tried = scheme.scales(largest * trial, overall, dtype)
        near = rounded(weights.flatten(0, 1), (tried * overall).flatten(0, 1), scheme.grid, False).view_as(weights)
        cost = near.sub_(weights).square_().mul_(energy[:, None]).unflatten(2, groups).sum(3)
        best, least = tried.where(cost < least, best), least.minimum(cost)
    return best, overall
