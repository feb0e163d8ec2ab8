"""Brings each named matrix whole to one owner, applies a function to it there, and scatters the result."""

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
    owned: dict[str, int]  # this rank's matrices, by their place in its stack
    parts: list[_Part]  # their boxes, each with a rank that holds it
    whole: Box  # any of the round's matrices, which all have one shape


class WholeMatrices:
    def __init__(self, held: Sequence[tuple[Box, bool]], devices: Group, hosts: Group) -> None:
        """`held` has this rank's boxes, at most one of each name, and whether it is the copy that speaks for each."""
        self._group, self._rank = devices, devices.ranks[devices.index]
        parts: dict[str, list[_Part]] = defaultdict(list)
        for rank, boxes in zip(hosts.ranks, hosts.share(held), strict=True):
            for box, speaks in boxes:
                parts[box.name].append(_Part(rank, box, speaks))
        alike: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in sorted(parts):
            alike[parts[name][0].box.whole].append(name)

        self._rounds, own = [], {box.name: (box, speaks) for box, speaks in held}
        for shape, names in alike.items():
            whole = Box.all_of("", shape)
            count = devices.size * max(1, ROUND_ELEMENTS // whole.size)
            for start in range(0, len(names), count):
                owners = {name: devices.ranks[i % devices.size] for i, name in enumerate(names[start : start + count])}
                owned = [name for name, owner in owners.items() if owner == self._rank]
                sent = [_Part(owner, *own[name]) for name, owner in owners.items() if name in own]
                places = {name: place for place, name in enumerate(owned)}
                self._rounds.append(_Round(sent, places, [part for name in owned for part in parts[name]], whole))

    def map(
        self, read: Callable[[str], Tensor], function: Callable[[Tensor], Tensor], like: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields this rank's box of each result. `read` gives its box of a matrix, and `function` takes a stack."""
        for held, owned, parts, whole in self._rounds:
            values = [(part, read(part.box.name)) for part in held]
            sent = [(part, value) for part, value in values if part.speaks]
            stack = like.new_empty(len(owned), *whole.shape)
            for box, value in self._swap(sent, [part for part in parts if part.speaks], like):
                whole.select(stack[owned[box.name]], box).copy_(value)
            stack = function(stack) if owned else stack
            results = [(part, whole.select(stack[owned[part.box.name]], part.box)) for part in parts]
            for box, value in self._swap(results, held, like):
                yield box.name, value

    def _swap(self, sent: list[tuple[_Part, Tensor]], wanted: list[_Part], like: Tensor) -> list[tuple[Box, Tensor]]:
        outgoing = [(part.peer, value.contiguous()) for part, value in sent if part.peer != self._rank]
        incoming = [(part, like.new_empty(part.box.shape)) for part in wanted if part.peer != self._rank]
        for pending in self._group.post(outgoing, [(part.peer, value) for part, value in incoming]):
            pending.wait()
        return [(part.box, value) for part, value in incoming + [own for own in sent if own[0].peer == self._rank]]
