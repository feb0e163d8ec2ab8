"""Pieces of tensors that have Hugging Face names.

Every tensor is seen as a matrix: its last dimension is the columns and the others are the rows. A vector is one column.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.kernels.noise import block_keys


@dataclass(frozen=True)
class Box:
    name: str
    whole: tuple[int, ...]  # the shape of the named tensor
    rows: range
    columns: range

    @classmethod
    def all_of(cls, name: str, whole: tuple[int, ...]) -> "Box":
        rows, columns = (math.prod(whole[:-1]), whole[-1]) if len(whole) > 1 else (math.prod(whole), 1)
        return cls(name, tuple(whole), range(rows), range(columns))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)

    def with_rows(self, start: int, stop: int) -> "Box":
        """Some of this box's rows, counted from its first."""
        return Box(self.name, self.whole, self.rows[start:stop], self.columns)

    def row_part(self, index: int, parts: int) -> "Box":
        return Box(self.name, self.whole, _part(self.rows, index, parts), self.columns)

    def column_part(self, index: int, parts: int) -> "Box":
        return Box(self.name, self.whole, self.rows, _part(self.columns, index, parts))

    def common(self, other: "Box") -> "Box":
        """What two boxes of one tensor share, which may be nothing."""
        return Box(self.name, self.whole, overlap(self.rows, other.rows), overlap(self.columns, other.columns))

    def select(self, matrix: Tensor, inner: "Box") -> Tensor:
        """The view of `inner` in a matrix that holds this box."""
        if inner == self:
            return matrix
        rows = matrix.narrow(0, inner.rows.start - self.rows.start, len(inner.rows))
        return rows.narrow(1, inner.columns.start - self.columns.start, len(inner.columns))

    @property
    def matrix(self) -> "Box":
        """The whole matrix that this box starts in. A tensor of three dimensions is a stack of them."""
        height = self.whole[-2]
        first = self.rows.start // height * height
        return Box.all_of(self.name, self.whole).with_rows(first, first + height)


def noise_keys(boxes: Iterable[Box], seed: int, device: torch.device) -> Tensor:
    """What `Noise` takes to give each element the same bits in whatever box it is."""
    keys = [block_keys(f"{seed}/0/{box.name}", box.rows.start, box.columns.start) for box in boxes]
    return torch.tensor(keys, dtype=torch.int32, device=device)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _part(whole: range, index: int, parts: int) -> range:
    return whole[len(whole) * index // parts : len(whole) * (index + 1) // parts]
