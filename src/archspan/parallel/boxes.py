"""Pieces of tensors that have Hugging Face names.

Every tensor is seen as a matrix: its last dimension is the columns and the others are the rows. A vector is one column.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from archspan.kernels.noise import Noise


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
        return replace(self, rows=self.rows[start:stop])

    def row_part(self, index: int, parts: int) -> "Box":
        return replace(self, rows=_part(self.rows, index, parts))

    def column_part(self, index: int, parts: int) -> "Box":
        return replace(self, columns=_part(self.columns, index, parts))

    def common(self, other: "Box") -> "Box":
        """What two boxes of one tensor share, which may be nothing."""
        return replace(self, rows=overlap(self.rows, other.rows), columns=overlap(self.columns, other.columns))

    def select(self, matrix: Tensor, inner: "Box") -> Tensor:
        """The view of `inner` in a matrix that holds this box."""
        rows = matrix.narrow(0, inner.rows.start - self.rows.start, len(inner.rows))
        return rows.narrow(1, inner.columns.start - self.columns.start, len(inner.columns))

    def noise(self, seed: int, step: int) -> Noise:
        return Noise.of(f"{seed}/{step}/{self.name}", self.rows.start, self.columns.start)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _part(whole: range, index: int, parts: int) -> range:
    return whole[len(whole) * index // parts : len(whole) * (index + 1) // parts]
