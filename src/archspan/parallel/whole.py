"""Brings each matrix whole to one owner, applies a function to it there, and scatters the result."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from archspan.parallel.boxes import Box
from archspan.parallel.group import Group

ROUND_ELEMENTS = 2**27  # that a rank owns at a time, unless one matrix has more


class _Part(NamedTuple):
    peer: int  # the rank at the other end
    box: Box
    speaks: bool  # for all the ranks that hold this box


class _Round(NamedTuple):
    held: list[_Part]  # this rank's boxes, each with its matrix's owner
    owned: list[Box]  # this rank's matrices, in the order of its stack
    parts: list[tuple[int, _Part]]  # their boxes, each with its matrix's place and a rank that holds it
    shape: tuple[int, int]  # of all the round's matrices


class WholeMatrices:
    def __init__(self, held: Sequence[tuple[Box, bool]], devices: Group, hosts: Group) -> None:
        """`held` has this rank's boxes, each within one matrix, and whether it is the copy that speaks for each."""
        self._group, self._rank = devices, devices.ranks[devices.index]
        parts: dict[Box, list[_Part]] = defaultdict(list)
        for rank, boxes in zip(hosts.ranks, hosts.share(held), strict=True):
            for box, speaks in boxes:
                parts[box.matrix].append(_Part(rank, box, speaks))
        alike: dict[tuple[int, int], list[Box]] = defaultdict(list)
        for matrix in parts:
            alike[matrix.shape].append(matrix)

        self._rounds = []
        for shape, matrices in alike.items():
            for owners in _rounds(matrices, parts, max(1, ROUND_ELEMENTS // math.prod(shape)), devices.ranks):
                owned = [matrix for matrix, owner in owners.items() if owner == self._rank]
                own = ((part, owner) for matrix, owner in owners.items() for part in parts[matrix])
                sent = [part._replace(peer=owner) for part, owner in own if part.peer == self._rank]
                placed = [(place, part) for place, matrix in enumerate(owned) for part in parts[matrix]]
                self._rounds.append(_Round(sent, owned, placed, shape))

    def map(
        self, read: Callable[[Box], Tensor], function: Callable[[Tensor], Tensor], like: Tensor
    ) -> Iterator[tuple[Box, Tensor]]:
        """Yields this rank's boxes of the results. `read` gives one of its boxes, and `function` takes a stack."""
        for held, owned, parts, shape in self._rounds:
            values = [(part, read(part.box)) for part in held]
            sent = [(part, value) for part, value in values if part.speaks]
            stack, places = like.new_empty(len(owned), *shape), {part.box: place for place, part in parts}
            for box, value in self._swap(sent, [part for _, part in parts if part.speaks], like):
                owned[places[box]].select(stack[places[box]], box).copy_(value)
            stack = function(stack) if owned else stack
            results = [(part, owned[place].select(stack[place], part.box)) for place, part in parts]
            yield from self._swap(results, held, like)

    def _swap(self, sent: list[tuple[_Part, Tensor]], wanted: list[_Part], like: Tensor) -> list[tuple[Box, Tensor]]:
        outgoing = [(part.peer, value.contiguous()) for part, value in sent if part.peer != self._rank]
        incoming = [(part, like.new_empty(part.box.shape)) for part in wanted if part.peer != self._rank]
        for pending in self._group.post(outgoing, [(part.peer, value) for part, value in incoming]):
            pending.wait()
        return [(part.box, value) for part, value in incoming + [own for own in sent if own[0].peer == self._rank]]


def _rounds(
    matrices: list[Box], parts: dict[Box, list[_Part]], most: int, ranks: Sequence[int]
) -> Iterator[dict[Box, int]]:
    """Each matrix's owner, with `most` matrices for a rank in a round. One that a rank has alone stays there."""
    queues: dict[int, list[Box]] = {rank: [] for rank in ranks}
    for matrix in sorted(matrices, key=lambda matrix: len(parts[matrix])):
        holders = {part.peer for part in parts[matrix]}
        queues[min(holders if len(holders) == 1 else ranks, key=lambda rank: len(queues[rank]))].append(matrix)
    for start in range(0, max(map(len, queues.values())), most):
        yield {matrix: rank for rank, queue in queues.items() for matrix in queue[start : start + most]}
