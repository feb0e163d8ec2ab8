"""Collectives inside a stage that autograd can see. Each one's backward pass is its mirror image."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from archspan.kernels.fp8 import Fp8
from archspan.parallel.group import Group


class _Mirrored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def gather_rows(x: Tensor, group: Group) -> Tensor:
    """[T, ...] to [size T, ...]."""
    return _Mirrored.apply(x, lambda part: gathered(part, group), group.scattered) if group.size > 1 else x


def scatter_rows(x: Tensor, group: Group) -> Tensor:
    """Partial sums [size T, ...] to this rank's rows [T, ...] of their total."""
    return _Mirrored.apply(x, group.scattered, lambda part: gathered(part, group)) if group.size > 1 else x


def rows_to_heads(x: Tensor, group: Group) -> Tensor:
    """Some rows of every head [T, N, D] to every row of some heads [size T, N / size, D]."""
    if group.size == 1:
        return x
    return _exchange(x.unflatten(1, (group.size, -1)).transpose(0, 1), group).flatten(0, 1)


def heads_to_rows(x: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return x
    return _exchange(x.unflatten(0, (group.size, -1)), group).transpose(0, 1).flatten(1, 2)


def gathered(part: Tensor, group: Group) -> Tensor:
    """Every rank's rows. FP8 rows travel as they are, at half the size."""
    if isinstance(part, Fp8):
        return Fp8(group.gathered(part.bits), group.gathered(part.scale))
    return group.gathered(part)


def _exchange(parts: Tensor, group: Group) -> Tensor:
    return _Mirrored.apply(parts, group.exchanged, group.exchanged)
