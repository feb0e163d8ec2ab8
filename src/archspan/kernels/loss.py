"""The two passes over a chunk of logits that a loss needs: a statistic of each row, then the gradient."""

from typing import NamedTuple

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import E5M2, Fp8, scale_for

CACHED = 2**19  # logits at a time


class Teaching(NamedTuple):
    logits: Tensor  # [T, V]
    normalizer: Tensor  # [T]
    weight: Tensor  # [T] of its softmax in the gradient


@kernel
def log_normalizer(logits: Tensor, words: int) -> Tensor:
    """The logsumexp [T] of the first `words` columns of `logits` [T, V]. The rest are padding."""
    return torch.cat([part.float().logsumexp(1) for part in logits[:, :words].split(max(1, CACHED // max(1, words)))])


@kernel
def expected_gap(logits: Tensor, words: int, teacher: Tensor, teacher_normalizer: Tensor) -> Tensor:
    """The sum [T] of `teacher - logits` under the teacher's probabilities. With the normalizers, the KL divergence."""
    theirs = teacher[:, :words].float()
    return (theirs - teacher_normalizer[:, None]).exp_().mul_(theirs - logits[:, :words]).sum(1)


@kernel
def logit_gradient(
    logits: Tensor, words: int, normalizer: Tensor, targets: Tensor, by_normalizer: Tensor, by_target: Tensor,
    fp8: bool, teacher: Teaching | None = None,
) -> Tensor:  # fmt: skip
    """`softmax * by_normalizer + one_hot(targets) * by_target`, plus a teacher's part. It may overwrite the logits.

    A target that is not one of these columns has no one-hot part. In FP8 the result is E5M2, since most of a large
    vocabulary's probabilities are below the range of E4M3.
    """
    gradient = logits.float().sub_(normalizer[:, None]).exp_().mul_(by_normalizer[:, None])
    own = targets.clamp(0, logits.shape[1] - 1)
    gradient.scatter_add_(1, own[:, None], by_target.where(own == targets, 0)[:, None])
    if teacher is not None:
        gradient += (teacher.logits.float() - teacher.normalizer[:, None]).exp_().mul_(teacher.weight[:, None])
    gradient[:, words:] = 0
    if not fp8:
        return gradient.to(logits.dtype)
    largest = by_normalizer.abs() + by_target.abs() + (0 if teacher is None else teacher.weight.abs())
    scale = scale_for(largest, E5M2)[:, None]
    return Fp8((gradient / scale).to(E5M2), scale)
