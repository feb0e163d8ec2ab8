"""Muon's two passes over a weight's state: one before its matrix is orthogonalized, and one after."""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.noise import Noise, round_stochastically


@kernel
def muon_direction(grad: Tensor, mean: Tensor, clip: Tensor, beta: float, noise: Noise, dtype: torch.dtype) -> Tensor:
    """Advances the momentum `mean`, unless `clip` is NaN, and gives Nesterov's direction."""
    clipped = grad.float() * clip
    moved = mean.float().lerp(clipped, 1 - beta)
    if not clip.isnan():
        mean.copy_(_rounded(moved, mean.dtype, noise, 16))
    return clipped.lerp_(moved, beta).to(dtype)


@kernel
def muon_update(
    master: Tensor, change: Tensor, copy: Tensor | None, clip: Tensor, keep: float, size: float, noise: Noise
) -> None:
    """`master * keep - change * size`, unless `clip` is NaN. `copy` receives it in the dtype that layers compute in."""
    if not clip.isnan():
        master.copy_(_rounded((master.float() * keep).sub_(change, alpha=size), master.dtype, noise, 0))
        if copy is not None:
            copy.copy_(master)


def _rounded(values: Tensor, dtype: torch.dtype, noise: Noise, shift: int) -> Tensor:
    if dtype != torch.bfloat16:
        return values
    return round_stochastically(values, noise.bits(len(values), values.shape[1]) >> shift)
