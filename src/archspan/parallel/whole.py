"""Brings each named matrix whole to one owner, applies a function to it there, and scatters the result."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from archspan.parallel.boxes import Box
from archspan.parallel.group import Group


class WholeMatrices:
    def __init__(self, boxes: Sequence[Box], primary: Sequence[bool], ranks: Group, hosts: Group) -> None:
        """`boxes` are this rank's, at most one of each name. Of the ranks with the same box, the primary one sends."""
        self._group, self._rank = ranks, ranks.ranks[ranks.index]
        self._holders: dict[str, list[tuple[int, Box, bool]]] = defaultdict(list)
        for rank, held in zip(hosts.ranks, hosts.share(list(zip(boxes, primary, strict=True))), strict=True):
            for box, sends in held:
                self._holders[box.name].append((rank, box, sends))

        # A round gives each rank one matrix. They are sorted by size, so that those of a round take equally long.
        wholes = [Box.all_of(name, held[0][1].whole) for name, held in self._holders.items()]
        wholes.sort(key=lambda box: (-box.size, box.name))
        starts = range(0, len(wholes), ranks.size)
        self._rounds = [dict(zip(ranks.ranks, wholes[start:], strict=False)) for start in starts]

    def map(self, piece: Callable[[str], Tensor], function: Callable[[Tensor], Tensor], like: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yields this rank's part of `function(matrix)` for each name. `piece` gives its part of the matrix."""
        for owners in self._rounds:
            held = [(owner, box, sends) for owner, whole in owners.items() for rank, box, sends in self._holders[whole.name] if rank == self._rank]
            own = owners.get(self._rank)
            parts = self._holders[own.name] if own else []
            pieces = [(owner, piece(box.name), sends) for owner, box, sends in held]
            arrived = self._swap([(owner, part) for owner, part, sends in pieces if sends], [(rank, box) for rank, box, sends in parts if sends], like)
            results = []
            if own:
                matrix = like.new_empty(own.shape)
                for box, part in arrived:
                    own.select(matrix, box).copy_(part)
                matrix = function(matrix)
                results = [(rank, own.select(matrix, box)) for rank, box, _ in parts]
            for box, part in self._swap(results, [(owner, box) for owner, box, _ in held], like):
                yield box.name, part

    def _swap(self, sends: list[tuple[int, Tensor]], wanted: list[tuple[int, Box]], like: Tensor) -> list[tuple[Box, Tensor]]:
        kept = dict(sends).get(self._rank)
        arrived = [(rank, box, kept if rank == self._rank and kept is not None else like.new_empty(box.shape)) for rank, box in wanted]
        outgoing = [(rank, part.contiguous()) for rank, part in sends if rank != self._rank]
        for pending in self._group.post(outgoing, [(rank, part) for rank, _, part in arrived if rank != self._rank]):
            pending.wait()
        return [(box, part) for _, box, part in arrived]
