"""Ranks that run collectives together. In a group of one they do nothing, so one process runs the same code."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
Pending = dist.Work | None

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Group:
    ranks: tuple[int, ...] = (0,)
    index: int = 0  # of this rank in `ranks`
    handle: Any = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum(self, tensor: Tensor, wait: bool = True) -> Pending:
        return dist.all_reduce(tensor, group=self.handle, async_op=not wait) if self.size > 1 else None

    def gather_into(self, whole: Tensor, part: Tensor, wait: bool = True) -> Pending:
        return _all_gather(_plain(whole), _plain(part), group=self.handle, async_op=not wait)

    def sum_into(self, part: Tensor, whole: Tensor, wait: bool = True) -> Pending:
        return _reduce_scatter(part, whole, group=self.handle, async_op=not wait)

    def gathered(self, part: Tensor) -> Tensor:
        """Every rank's rows, in rank order."""
        if self.size == 1:
            return part
        whole = part.new_empty(self.size * len(part), *part.shape[1:])
        self.gather_into(whole, part.contiguous())
        return whole

    def scattered(self, whole: Tensor) -> Tensor:
        """This rank's rows of the sum over ranks."""
        part = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
        self.sum_into(part, whole.contiguous())
        return part

    def exchanged(self, parts: Tensor) -> Tensor:
        """Row i of the result is what rank i had in this rank's row."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self.handle)
        return received

    def dealt(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Like `exchanged`, with so many rows for each rank and from each."""
        rows, result = rows.contiguous(), rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(_plain(result), _plain(rows), received, sent, group=self.handle)
        return result

    def post(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> list[dist.Work]:
        """Starts transfers to and from other ranks. Both ends must list what passes between them in the same order."""
        operations = [dist.P2POp(dist.irecv, tensor, rank, self.handle) for rank, tensor in receives]
        operations += [dist.P2POp(dist.isend, tensor, rank, self.handle) for rank, tensor in sends]
        return dist.batch_isend_irecv(operations) if operations else []

    def share(self, value: Value) -> list[Value]:
        """Every rank's small Python value. For groups on the host."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.handle)
        return values


def _plain(tensor: Tensor) -> Tensor:
    """No backend has collectives for FP8."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def finish(pending: Pending) -> None:
    if pending is not None:
        pending.wait()
