"""One pass for the gradient's norm, and one that clips it, updates both moments and the weights, and rounds them."""

from typing import NamedTuple

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.noise import Noise, round_stochastically


class AdamStep(NamedTuple):
    clip: Tensor  # multiplies the gradient; where it is NaN, nothing is updated
    keep: float  # multiplies the weights: 1 - lr * weight_decay
    size: float  # lr over the first moment's bias correction
    correction: float  # the reciprocal of the second moment's bias correction
    beta1: float
    beta2: float
    eps: float


@kernel
def sum_of_squares(flat: Tensor) -> Tensor:
    return torch.linalg.vector_norm(flat, dtype=torch.float64).square()


@kernel
def adamw(
    master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, copy: Tensor | None, step: AdamStep, noise: Noise
) -> None:
    """Updates matrices of one shape in place. `copy` receives the new weights in the dtype that layers compute in."""
    if step.clip.isnan():
        return
    clipped = grad.float() * step.clip
    new_mean = mean.float().lerp(clipped, 1 - step.beta1)
    new_square = square.float().lerp(clipped.square_(), 1 - step.beta2)
    new_master = master.float() * step.keep
    new_master.addcdiv_(new_mean, (new_square * step.correction).sqrt_().add_(step.eps), value=-step.size)
    if master.dtype == torch.bfloat16:
        bits = noise.bits(len(master), master.shape[1])
        new_master = round_stochastically(new_master, bits)
        new_mean, new_square = round_stochastically(new_mean, bits >> 16), round_stochastically(new_square, bits >> 16)
    master.copy_(new_master)
    mean.copy_(new_mean)
    square.copy_(new_square)
    if copy is not None:
        copy.copy_(new_master)
