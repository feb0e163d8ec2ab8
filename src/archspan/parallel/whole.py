"""Brings each named matrix whole to one owner, applies a function to it there, and scatters the result."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from archspan.parallel.boxes import Box
from archspan.parallel.group import Group


class _Part(NamedTuple):
    holder: int
    box: Box
    sends: bool


class WholeMatrices:
    def __init__(self, held: Sequence[tuple[Box, bool]], devices: Group, hosts: Group) -> None:
        """`held` has this rank's boxes, at most one of each name, and whether it is the copy that speaks for each."""
        self._group, self._rank = devices, devices.ranks[devices.index]
        self._parts: dict[str, list[_Part]] = defaultdict(list)
        for rank, boxes in zip(hosts.ranks, hosts.share(held), strict=True):
            for box, sends in boxes:
                self._parts[box.name].append(_Part(rank, box, sends))
        self._held = {box.name: _Part(self._rank, box, sends) for box, sends in held}

        # A round gives each rank one matrix. They are sorted by size, so that those of a round take equally long.
        wholes = [Box.all_of(name, parts[0].box.whole) for name, parts in self._parts.items()]
        wholes.sort(key=lambda box: (-box.size, box.name))
        starts = range(0, len(wholes), devices.size)
        self._rounds = [dict(zip(devices.ranks, wholes[start:], strict=False)) for start in starts]

    def map(
        self, read: Callable[[str], Tensor], function: Callable[[Tensor], Tensor], like: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields this rank's box of `function(matrix)` for each name. `read` gives its box of the matrix."""
        for owners in self._rounds:
            held = {owner: self._held[box.name] for owner, box in owners.items() if box.name in self._held}
            values = {owner: read(part.box.name) for owner, part in held.items()}
            whole = owners.get(self._rank)
            parts = self._parts[whole.name] if whole else []
            sent = {owner: values[owner] for owner, part in held.items() if part.sends}
            arrived = self._swap(sent, {part.holder: part.box for part in parts if part.sends}, like)
            results = {}
            if whole:
                matrix = like.new_empty(whole.shape)
                for box, value in arrived:
                    whole.select(matrix, box).copy_(value)
                matrix = function(matrix)
                results = {part.holder: whole.select(matrix, part.box) for part in parts}
            for box, value in self._swap(results, {owner: part.box for owner, part in held.items()}, like):
                yield box.name, value

    def _swap(self, sent: dict[int, Tensor], wanted: dict[int, Box], like: Tensor) -> list[tuple[Box, Tensor]]:
        arrived = {rank: like.new_empty(box.shape) for rank, box in wanted.items() if rank != self._rank}
        outgoing = [(rank, value.contiguous()) for rank, value in sent.items() if rank != self._rank]
        for pending in self._group.post(outgoing, list(arrived.items())):
            pending.wait()
        return [(box, arrived[rank] if rank != self._rank else sent[rank]) for rank, box in wanted.items()]
