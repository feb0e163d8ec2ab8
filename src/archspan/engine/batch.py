"""A step's samples, and who owns which of their rows.

A rank reads only its own samples, and learns a few facts about the others' a step ahead. From those every rank works
out the same owners and the same denominator.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from archspan.data.sample import IGNORED, Sample
from archspan.engine.tower import LanguageModel, Share, Tower
from archspan.errors import ArchspanError, RunError
from archspan.parallel.boxes import overlap
from archspan.parallel.route import Holding, Owners
from archspan.parallel.world import World

LONGEST_DELAY = 0.5  # seconds


class Facts(NamedTuple):
    length: int
    targets: int
    attended: int  # the sum of its documents' squared lengths
    spans: dict[str, Sequence[range]]  # by tower


class Batch:
    def __init__(self, sample: Callable[[int], Sample], facts: list[Facts], main: Tower, micro_batch: int) -> None:
        """`main` is the tower with the loss. Its replicas take the samples in turn, `micro_batch` each at a time."""
        self._sample, self._facts, self._main, self._width = sample, facts, main, micro_batch * main.mesh.dp
        self._started: dict[tuple[Tower, int], Sample] = {}
        self._shares: dict[tuple[Tower, int, int], Share] = {}
        self.underway = threading.Event()  # once this rank has queued a stage's forward pass
        self.size = len(facts)
        self.micros = -(-self.size // self._width)
        self.tokens, self.targets = sum(fact.length for fact in facts), sum(fact.targets for fact in facts)
        self.span = sum(fact.attended for fact in facts) / self.tokens  # the length of a typical token's document

    def start(self, tower: Tower, replica: int, device: torch.device) -> None:
        """Reads the samples that a tower's replica is dealt."""
        for slot in (slot for micro in range(self.micros) for slot in self._deal(tower, micro)[replica]):
            self._started[tower, slot] = tower.started(self._sample(slot), device)

    def lay_out(self, replica: int) -> None:
        """The main tower's first rows, so that the device need not wait for that."""
        share = self._shares[self._main, 0, replica] = self.share(self._main, 0, replica)
        share.columns  # noqa: B018

    def rows_within(self, tower: Tower) -> float:
        """In the whole step."""
        return float(sum(self._load(tower, slot) for slot in range(self.size)) * tower.rows_per_token)

    def share(self, tower: Tower, micro: int, replica: int) -> Share:
        if ready := self._shares.get((tower, micro, replica)):
            return ready
        slots = self._deal(tower, micro)[replica]
        samples = [self._started.get((tower, slot)) or self._sample(slot) for slot in slots]
        return Share(samples, self._rows(tower, slots), 1 / max(1, self.targets), self.tokens)

    def owners(self, tower: Tower, micro: int, ranks: Sequence[int]) -> Owners:
        """What each of a stage's ranks holds, of rows that pass between towers."""
        slots, width = self._slots(micro), tower.mesh.cp * tower.mesh.tp
        starts = dict(zip(slots, accumulate((self._facts[slot].length for slot in slots), initial=0), strict=False))
        owners = {}
        for replica, own in enumerate(self._deal(tower, micro)):
            runs = [_shifted(span, starts[slot]) for slot in own for span in self._facts[slot].spans[tower.name]]
            length = self._rows(tower, own) // width
            for part, rank in enumerate(ranks[replica * width : (replica + 1) * width]):
                window = range(part * length, (part + 1) * length)
                inside = (overlap(run, _shifted(window, -offset)) for run, offset in Holding(tuple(runs), 0).placed())
                owners[rank] = Holding(tuple(run for run in inside if run), length)
        return owners

    def owners_within(self, tower: Tower, micro: int, ranks: Sequence[int]) -> Owners:
        """Likewise of the rows between a tower's own stages, which keep their places."""
        width = tower.mesh.cp * tower.mesh.tp
        lengths = [self._rows(tower, own, tower.rows_per_token) // width for own in self._deal(tower, micro)]
        starts = accumulate((length for length in lengths for _ in range(width)), initial=0)
        return {
            rank: Holding((range(*ends),), ends[1] - ends[0])
            for rank, ends in zip(ranks, pairwise(starts), strict=True)
        }

    def _slots(self, micro: int) -> range:
        return range(self.size)[micro * self._width : (micro + 1) * self._width]

    def _deal(self, tower: Tower, micro: int) -> list[Sequence[int]]:
        """Each replica's samples. A tower that feeds the main one spreads them by load, unless they can stay."""
        slots, dp = self._slots(micro), tower.mesh.dp
        if isinstance(tower, LanguageModel) and dp == self._main.mesh.dp:
            return [slots[replica::dp] for replica in range(dp)]
        dealt: list[list[int]] = [[] for _ in range(dp)]
        loads = [0] * dp
        for load, slot in sorted(((self._load(tower, slot), slot) for slot in slots), reverse=True):
            if load:
                replica = loads.index(min(loads))
                dealt[replica].append(slot)
                loads[replica] += load
        return [sorted(own) for own in dealt]

    def _load(self, tower: Tower, slot: int) -> int:
        return sum(map(len, self._facts[slot].spans[tower.name]))

    def _rows(self, tower: Tower, slots: Iterable[int], per_token: Fraction | int = 1) -> int:
        return tower.padded(int(sum(self._load(tower, slot) for slot in slots) * per_token))


class Loader:
    def __init__(self, towers: Sequence[Tower], micro_batch: int, world: World) -> None:
        self._towers, self._micro_batch, self._device = towers, micro_batch, world.device
        self._rank, self._replica = world.rank, towers[-1].mesh.replica(world.rank)
        self._hosts = world.everyone("loading", host=True)
        self._thread = ThreadPoolExecutor(1, "loader")
        self._waited = 0.0

    @property
    def waited(self) -> float:
        """The seconds that this rank has stood still for samples or their images."""
        return self._waited + sum(tower.waited for tower in self._towers)

    def batches(self, read: Callable[[int], Sample], steps: Iterable[Sequence[int]]) -> Iterator[Batch]:
        """A batch for each list of sample numbers, read while the one before it is in use."""
        ahead = None
        for numbers in steps:
            current, ahead = ahead, self._thread.submit(self._load, read, numbers, ahead)
            if current is not None:
                yield self._awaited(current)
                current.result().underway.set()
        if ahead is not None:
            yield self._awaited(ahead)

    def close(self) -> None:
        self._thread.shutdown()

    def _awaited(self, loading: Future[Batch]) -> Batch:
        start, batch = time.perf_counter(), loading.result()
        self._waited += time.perf_counter() - start
        return batch

    def _load(self, read: Callable[[int], Sample], numbers: Sequence[int], before: Future[Batch] | None) -> Batch:
        if before:  # a step begins with an idle GPU and short kernels, whose launches must not wait for the GIL
            before.result().underway.wait(LONGEST_DELAY)
        main, sample = self._towers[-1], cache(lambda slot: read(numbers[slot]))
        own = () if self._replica is None else range(self._replica, len(numbers), main.mesh.dp)
        shared = self._everyones(self._facts(sample(slot)) for slot in own)
        speakers = main.mesh.grid[0, :, 0, 0]
        facts = [shared[speakers[slot % main.mesh.dp]][slot // main.mesh.dp] for slot in range(len(numbers))]
        batch = Batch(sample, facts, main, self._micro_batch)
        for tower in (tower for tower in self._towers[:-1] if self._rank in tower.mesh.lane(0)):
            batch.start(tower, tower.mesh.replica(self._rank) or 0, self._device)
        if self._replica is not None:
            batch.lay_out(self._replica)
        return batch

    def _everyones(self, reading: Iterable[Facts]) -> list[list[Facts]]:
        """If any rank cannot read its samples, the batch fails on all. None waits for one that may never be used."""
        try:
            own = list(reading)
        except Exception as error:
            told = RunError(f"rank {self._rank} cannot read a sample: {error!r}")
            self._hosts.share(error if isinstance(error, ArchspanError) else told)
            raise
        shared: list[Any] = self._hosts.share(own)
        for failure in (own for own in shared if isinstance(own, ArchspanError)):
            raise failure
        return shared

    def _facts(self, sample: Sample) -> Facts:
        spans = {tower.name: tower.spans(sample) for tower in self._towers}
        targets = int((sample.targets != IGNORED).sum())
        return Facts(len(sample.tokens), targets, sum(length**2 for length in sample.lengths), spans)


def in_steps(numbers: Sequence[int], size: int) -> list[Sequence[int]]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)
