"""Weights as views into one flat tensor, of which each rank owns a shard.

A step gathers the shards, sums the gradient back onto them, and updates them. With `release` the whole tensor and its
gradient exist only while a block needs them; that is all that sets full sharding apart.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.kernels.fp8 import E4M3, scale_for
from archspan.parallel.boxes import Box
from archspan.parallel.group import Group, Pending, finish
from archspan.parallel.weight import Weight

ALIGNMENT = 128  # elements; what matmuls and vectorized kernels want of a matrix's address
FILL_ELEMENTS = 2**24  # read or drawn at a time


@dataclass(frozen=True)
class Holders:
    """The ranks that hold a buffer."""

    shards: Group  # each owns another shard
    copies: Group  # own the same shard, in this stage
    tied: Group  # own the same shard, in the stages that share these weights

    @property
    def primary(self) -> bool:
        """Whether this is the one rank that counts its shard in a norm, and saves it."""
        return self.copies.index == 0 and self.tied.index == 0


@dataclass(frozen=True, eq=False)
class Piece:
    """A box in this rank's shard."""

    weight: Weight
    box: Box
    start: int

    def of(self, shard: Tensor) -> Tensor:
        return shard[self.start : self.start + self.box.size].view(self.box.shape)


class Buffer:
    def __init__(
        self,
        weights: Sequence[Weight],
        holders: Holders,
        dtype: torch.dtype,
        state: torch.dtype | None,
        summed: torch.dtype | None,
        release: bool,
        device: torch.device,
    ) -> None:
        """Layers compute in `dtype`. Master weights are in `state` and gradients in `summed`, unless frozen."""
        self.weights, self.holders, self.learns, self.releases = weights, holders, state is not None, release
        self.releases &= holders.shards.size > 1
        self._starts, size = _arrange(weights, holders.shards.size)
        self._own = slice(size * holders.shards.index, size * (holders.shards.index + 1))
        self.pieces = list(self._cut())

        self._whole = torch.zeros(size * holders.shards.size, dtype=dtype, device=device)
        self.shard = self._whole[self._own].clone() if self.releases else self._whole[self._own]
        self.master = self.shard if state in (None, dtype) else torch.zeros_like(self.shard, dtype=state)
        self._whole_gradient = (
            None if self.releases or not self.learns else self.master.new_zeros(len(self._whole), dtype=summed)
        )
        if self.learns:
            whole = self._whole_gradient
            self.gradient = torch.zeros_like(self.master, dtype=summed) if whole is None else whole[self._own]
        for weight, start in zip(weights, self._starts, strict=True):
            weight.data = _view(self._whole, weight, start)
            weight.find_gradient = functools.partial(self._gradient_of, weight, start)

        self._current = False  # the whole tensor holds, or is about to hold, the shards' values
        self._gathering: Pending = None
        self._summing: Pending = None
        self._reducing: tuple[Pending, Tensor] | None = None
        self._reductions = 0  # in this step
        self.release()

    def fill(self, read: Callable[[Box], Tensor]) -> None:
        """Sets this rank's shard to what `read` gives for its boxes."""
        if not self.shard.untyped_storage().nbytes():
            self.shard.untyped_storage().resize_(self.shard.nbytes)
            self.shard.zero_()
        stored_in_fp8 = self.shard.dtype == E4M3
        values = torch.zeros_like(self.shard, dtype=torch.bfloat16) if stored_in_fp8 else self.master
        for piece in self.pieces:
            rows = max(1, FILL_ELEMENTS // len(piece.box.columns))
            for row in range(0, len(piece.box.rows), rows):
                piece.of(values)[row : row + rows] = read(piece.box.with_rows(row, row + rows))
        if stored_in_fp8:
            self._store_in_fp8(values)
        elif self.master is not self.shard:
            self.shard.copy_(self.master)
        self.changed()

    def vacate(self) -> None:
        """Frees frozen, unsharded weights until the next `fill`."""
        self.shard.untyped_storage().resize_(0)

    def changed(self) -> None:
        """The shards have new values."""
        self._current = False
        for weight in self.weights:
            weight.derived = None

    def gather(self) -> None:
        """Starts to make the weights whole."""
        if self._current:
            return
        self._current = True
        if self.releases:
            self._whole.untyped_storage().resize_(self._whole.nbytes)
        if self.holders.shards.size > 1:
            self._gathering = self.holders.shards.gather_into(self._whole, self.shard, wait=False)

    def ready(self) -> None:
        """Returns once the weights are whole."""
        self.gather()
        finish(self._gathering)
        self._gathering = None

    def release(self) -> None:
        if self.releases:
            finish(self._gathering)
            self._gathering = None
            self._whole.untyped_storage().resize_(0)
            self.changed()

    def reduce(self, last: bool) -> None:
        """Starts to sum the gradient onto the shards. Every rank takes part, whichever weights it used."""
        if not (last or self.releases):
            return
        for weight in self.weights:
            gradient, written = weight.gradient()
            if not written:
                gradient.zero_()
            weight.written = False
        if self.holders.shards.size > 1 and self._whole_gradient is not None:
            # A released buffer is reduced for every micro-batch, and the first sum of a step replaces the last step's.
            part = torch.empty_like(self.gradient) if self._reductions else self.gradient
            self._reducing = self.holders.shards.sum_into(part, self._whole_gradient, wait=False), part
            self._reductions += 1
        if self.releases:
            self._whole_gradient = None

    def settle(self, last: bool) -> None:
        """Completes `reduce`. After the step's last one, starts to sum the shard over its copies."""
        if self._reducing is not None:
            (pending, part), self._reducing = self._reducing, None
            finish(pending)
            if part is not self.gradient:
                self.gradient += part
        if last:
            self._reductions = 0
            self._summing = self.holders.copies.sum(self.gradient, wait=False)

    def finish_gradient(self) -> None:
        finish(self._summing)
        self._summing = None
        self.holders.tied.sum(self.gradient)

    def _gradient_of(self, weight: Weight, start: int) -> Tensor:
        if self._whole_gradient is None:
            self._whole_gradient = self.gradient.new_zeros(len(self._whole))
        return _view(self._whole_gradient, weight, start)

    def _cut(self) -> Iterator[Piece]:
        for weight, start in zip(self.weights, self._starts, strict=True):
            for box in weight.boxes:
                width = len(box.columns)
                first, stop = (max(0, (edge - start) // width) for edge in (self._own.start, self._own.stop))
                if (inner := box.with_rows(first, stop)).size:
                    yield Piece(weight, inner, start + first * width - self._own.start)
                start += box.size

    def _store_in_fp8(self, values: Tensor) -> None:
        for weight in self.weights:
            pieces = [piece for piece in self.pieces if piece.weight is weight]
            largest = torch.stack([values.new_zeros(()), *(piece.of(values).abs().max() for piece in pieces)])
            weight.scale = scale_for(self.holders.shards.gathered(largest.max().view(1)).max())
            for piece in pieces:
                piece.of(self.shard).copy_(piece.of(values).float() / weight.scale)


def _arrange(weights: Sequence[Weight], shards: int) -> tuple[list[int], int]:
    """Where each weight starts, and the size of a shard. Both are whole rows, so no shard ends inside a row."""
    units = [math.lcm(ALIGNMENT, len(weight.boxes[0].columns) if shards > 1 else 1) for weight in weights]
    starts, end = [], 0
    for weight, unit in zip(weights, units, strict=True):
        starts.append(round_up(end, unit))
        end = starts[-1] + math.prod(weight.local_shape)
    return starts, round_up(end, math.lcm(*units) * shards) // shards


def _view(flat: Tensor, weight: Weight, start: int) -> Tensor:
    return flat[start : start + math.prod(weight.local_shape)].view(weight.local_shape)


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
