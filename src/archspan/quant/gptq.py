"""GPTQ (Frantar et al., 2022): columns are rounded in turn, and those still to come make up for each one's error.

The columns with the largest inputs go first, group by group, so that a group's scale can be chosen when its turn comes,
for the values that it has by then. Matrices are held transposed, as [M, K, N].
"""

import os

import torch
from torch import Tensor

from archspan.kernels.rounding import BLOCK, snapped, sweep
from archspan.quant.formats import Quantized, Scheme, first_scales

DAMPING = float(os.environ.get("DAMP", 0.01))  # of the Hessian's mean diagonal
SPAN = 128  # columns whose errors reach the later ones in one matmul

# A group's scale is tried at these multiples of the one that just holds its largest value. FP4 is coarsest at its top,
# so there a larger scale can be the better one.
TRIALS = {"nvfp4": [2 ** (i / 8) for i in range(-2, 7)], "int4": [1.05 - i / 25 for i in range(12)]}


def gptq(weights: Tensor, hessians: Tensor, scheme: Scheme, dtype: torch.dtype, cross=None) -> Quantized:
    """For `weights` [M, N, K], and the sums of their inputs' outer products [M, K, K]."""
    if cross is not None:
        mean = hessians.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
        damped = hessians + DAMPING * mean * torch.eye(hessians.shape[1])
        weights = weights.float() + torch.linalg.solve(damped, (weights.float() @ cross).mT).mT
    scales, overall = first_scales(weights, scheme, dtype)
    group, width = scheme.columns, weights.shape[2]
    order = _order(hessians.diagonal(dim1=1, dim2=2), group)
    factor, each = _factor(hessians, order), torch.arange(len(weights), device=order.device)[:, None]
    columns, span = weights.mT[each, order].float(), max(SPAN // group, 1) * group
    trials = columns.new_tensor(TRIALS.get(scheme.format, []))[:, None]
    steps, chosen, codes = scales.mT, [], torch.empty_like(columns)

    for start in range(0, width, span):
        stop = min(start + span, width)
        for first in range(start, stop, BLOCK):
            last = min(first + BLOCK, stop)
            if group > 1 and first % group == 0:
                own = slice(first, first + group)
                largest = columns[:, own].abs().amax(1, keepdim=True)
                tried = scheme.scales(largest * trials, overall.mT, dtype)
                chosen.append(_best(columns[:, own], tried, overall.mT, factor[:, own, own], scheme))
                steps = chosen[-1] * overall.mT
            found, errors = sweep(columns[:, first:last], steps, factor[:, first:last, first:last], scheme.grid)
            codes[:, first:last], columns[:, first:last] = found[:, 0], errors[:, 0]
            columns[:, last:stop].baddbmm_(factor[:, first:last, last:stop].mT, errors[:, 0], alpha=-1)
        columns[:, stop:].baddbmm_(factor[:, start:stop, stop:].mT, columns[:, start:stop], alpha=-1)

    if chosen:
        scales = torch.cat(chosen, 1)[each, order[:, ::group].argsort()].mT
    return Quantized(codes[each, order.argsort()].mT, scales, overall)


def _order(energy: Tensor, group: int) -> Tensor:
    """[M, K] Groups by their largest column, and the columns within each."""
    energy, within = energy.unflatten(1, (-1, group)).sort(descending=True, stable=True)
    groups = energy[:, :, :1].argsort(dim=1, descending=True, stable=True)
    return (within.take_along_dim(groups, 1) + groups * group).flatten(1)


def _factor(hessians: Tensor, order: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse. Without any input it is the identity, and columns stay apart."""
    back, mean = order.flip(1), hessians.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    flipped = (
        hessians.take_along_dim(back[:, :, None], 1).take_along_dim(back[:, None], 2).div_(mean.where(mean > 0, 1))
    )
    failed = torch.ones_like(order[:, 0])
    for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):  # rounding can leave a sum short of positive definite
        flipped.diagonal(dim1=1, dim2=2).add_((failed > 0)[:, None], alpha=damping)
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed.any():
            break
    identity = torch.eye(order.shape[1], device=order.device)
    return torch.linalg.solve_triangular(lower.flip(1, 2), identity, upper=True)


def _best(columns: Tensor, tried: Tensor, overall: Tensor, factor: Tensor, scheme: Scheme) -> Tensor:
    """Of the scales [M, C, N], each row's [M, 1, N] that adds least to the output's error."""
    steps = tried * overall
    if columns.shape[1] <= BLOCK and not os.environ.get("PROXY"):
        errors = sweep(columns, steps, factor, scheme.grid)[1]
    else:
        steps, columns = steps[:, :, None], columns[:, None]
        errors = snapped(columns / steps, scheme.grid).mul_(steps).sub_(columns)
        errors /= factor.diagonal(dim1=1, dim2=2)[:, None, :, None]
    return tried.gather(1, errors.square_().sum(2).min(1, keepdim=True).indices)
