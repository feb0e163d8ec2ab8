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


def mirrored(x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
    """A linear function of `x`, given with its transpose."""
    return _Mirrored.apply(x, there, back)


def gather_rows(x: Tensor, group: Group) -> Tensor:
    """[T, ...] to [size T, ...]."""
    return mirrored(x, lambda part: gathered(part, group), group.scattered) if group.size > 1 else x


def own_rows(x: Tensor, group: Group) -> Tensor:
    """This rank's part of rows that every rank has."""
    return x.chunk(group.size)[group.index]


def scatter_rows(x: Tensor, group: Group) -> Tensor:
    """Partial sums [size T, ...] to this rank's rows [T, ...] of their total."""
    return mirrored(x, group.scattered, lambda part: gathered(part, group)) if group.size > 1 else x


def rows_to_heads(x: Tensor, group: Group) -> Tensor:
    """Some rows of every head [T, N, D] to every row of some heads [size T, N / size, D]."""
    if group.size == 1:
        return x
    return _exchange(x.unflatten(1, (group.size, -1)).transpose(0, 1), group).flatten(0, 1)


def heads_to_rows(x: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return x
    return _exchange(x.unflatten(0, (group.size, -1)), group).transpose(0, 1).flatten(1, 2)


def send_rows(x: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    """Runs of rows go to the ranks in turn, and come from them likewise."""
    return mirrored(
        x, lambda rows: _dealt(rows, group, sent, received), lambda rows: _dealt(rows, group, received, sent)
    )


def _dealt(rows: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
    if isinstance(rows, Fp8):
        return Fp8(group.dealt(rows.bits, sent, received), group.dealt(rows.scale, sent, received))
    return group.dealt(rows, sent, received)


def gathered(part: Tensor, group: Group) -> Tensor:
    """Every rank's rows. FP8 rows travel as they are, at half the size."""
    if isinstance(part, Fp8):
        return Fp8(group.gathered(part.bits), group.gathered(part.scale))
    return group.gathered(part)


def _exchange(parts: Tensor, group: Group) -> Tensor:
    return mirrored(parts, group.exchanged, group.exchanged)
