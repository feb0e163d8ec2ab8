"""Moves rows between two sets of owners, so that any layout can feed any other.

Rows are known by their number in the micro-batch. Every rank works out the same moves from the same metadata, so
nothing is negotiated. The way back is the same call with the two sides swapped.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from archspan.parallel.boxes import overlap
from archspan.parallel.group import Group


@dataclass(frozen=True)
class Holding:
    """What a rank's tensor holds: these runs of rows, one after the other, and then filler up to `length`."""

    runs: tuple[range, ...]
    length: int

    def placed(self) -> Iterator[tuple[range, int]]:
        """Each run with what to add to a row's number to find it in the tensor."""
        start = 0
        for run in self.runs:
            yield run, start - run.start
            start += len(run)


Owners = Mapping[int, Holding]  # by rank


@dataclass
class Transit:
    """A route that this rank has posted its part of."""

    received: Tensor | None
    _pending: list[torch.distributed.Work]

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().wait()


def moves(source: Holding, target: Holding) -> list[tuple[slice, slice]]:
    """The rows that two tensors share, as slices of each."""
    return [
        (slice(rows.start + here, rows.stop + here), slice(rows.start + there, rows.stop + there))
        for had, here in source.placed()
        for wanted, there in target.placed()
        if (rows := overlap(had, wanted))
    ]


def route(rows: Tensor | None, sources: Owners, targets: Owners, like: Tensor, group: Group) -> Transit:
    """Starts to send this rank's `rows`, and to receive what it is to hold. Rows that nobody has arrive as zeros.

    `like` gives the width, dtype and device.
    """
    rank = group.ranks[group.index]
    if rows is not None and targets.get(rank) == sources[rank]:
        return Transit(rows, [])
    sends, receives, received = [], [], None
    if rows is not None:
        rows = rows.contiguous()
        for peer, holding in targets.items():
            if peer != rank:
                sends += [(peer, rows[here]) for here, _ in moves(sources[rank], holding)]
    if rank in targets:
        received = like.new_zeros(targets[rank].length, like.shape[1])
        for peer, holding in sources.items():
            for there, here in moves(holding, targets[rank]):
                if peer == rank and rows is not None:
                    received[here] = rows[there]
                else:
                    receives.append((peer, received[here]))
    return Transit(received, group.post(sends, receives))
