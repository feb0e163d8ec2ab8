"""One pass for the gradient's norm, and one that clips it, updates both moments and the weights, and rounds them."""

from typing import NamedTuple

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.noise import Noise, round_stochastically

WIDENED = 2**17  # elements at a time, so that their copy in fp64 stays in the cache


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
    parts = [torch.linalg.vector_norm(part, dtype=torch.float64) for part in flat.split(WIDENED)]
    return torch.stack(parts).square().sum()


@kernel
def adamw(
    master: Tensor, grad: Tensor, mean: Tensor, square: Tensor, copy: Tensor | None, step: AdamStep, noise: Noise
) -> None:
    """Updates matrices of one shape in place. `copy` receives the new weights in the dtype that layers compute in."""
    if step.clip.isnan():
        return
    clipped = grad.float() * step.clip
    new_mean = mean.float().lerp_(clipped, 1 - step.beta1)  # in fp32 that is `mean` itself
    new_square = square.float().lerp_(clipped.square_(), 1 - step.beta2)
    divisor = torch.mul(new_square, step.correction, out=clipped).sqrt_().add_(step.eps)
    new_master = master.float().mul_(step.keep).addcdiv_(new_mean, divisor, value=-step.size)
    if master.dtype == torch.bfloat16:
        bits = noise.bits(len(master), master.shape[1])
        new_master = round_stochastically(new_master, bits)
        new_mean, new_square = round_stochastically(new_mean, bits >> 16), round_stochastically(new_square, bits >> 16)
    master.copy_(new_master)
    mean.copy_(new_mean)
    square.copy_(new_square)
    if copy is not None:
        copy.copy_(new_master)
