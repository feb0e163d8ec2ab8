"""Shuffling and blending by arithmetic, so that any place in a run of any length is found with no index to build."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import xxhash

FEISTEL_ROUNDS = 6


def permuted(index: int, size: int, key: str) -> int:
    """Where a permutation of `range(size)`, chosen by `key`, sends `index`.

    A Feistel network permutes the next power of four, and is applied again until the result is within range.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(FEISTEL_ROUNDS):
            left, right = right, left ^ (xxhash.xxh3_64_intdigest(f"{key} {turn} {right}".encode()) & mask)
        index = left << half | right
        if index < size:
            return index


@dataclass(frozen=True, order=True)
class _Branch:
    weight: int
    source: int  # of a leaf; above the leaves it only breaks ties
    children: tuple["_Branch", ...] = ()

    def to_left(self, count: int) -> int:
        """How many of this branch's first `count` samples go to its left child: its share, rounded."""
        return (2 * count * self.children[0].weight + self.weight) // (2 * self.weight)


class Blend:
    """Deals sample numbers out to sources in proportion to their weights.

    The sources are the leaves of a Huffman tree, and each branch deals to its two children as Bresenham draws a line.
    A rounding error of half a sample arises at each level and shrinks on the way down, so every source stays within
    about one sample of its share at every point, and always within two.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self.size = len(weights)
        scale = math.lcm(*(weight.denominator for weight in weights))
        heap = sorted(_Branch(int(weight * scale), source) for source, weight in enumerate(weights))
        while len(heap) > 1:
            left, right = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, _Branch(left.weight + right.weight, left.source, (left, right)))
        self.root = heap[0]

    def __getitem__(self, number: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source gave before it."""
        branch = self.root
        while branch.children:
            left = branch.to_left(number)
            if branch.to_left(number + 1) > left:
                branch, number = branch.children[0], left
            else:
                branch, number = branch.children[1], number - left
        return branch.source, number

    def counts(self, total: int) -> list[int]:
        """How many of the first `total` samples each source gives."""
        counts = [0] * self.size
        pending = [(self.root, total)]
        while pending:
            branch, count = pending.pop()
            if branch.children:
                left = branch.to_left(count)
                pending += zip(branch.children, (left, count - left), strict=True)
            else:
                counts[branch.source] = count
        return counts
