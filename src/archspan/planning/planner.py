"""Estimates a job on its layout, fills in the defaults that follow from memory, and ranks all layouts."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch

from archspan.config.cluster import Gpu
from archspan.config.nearest import every_layout
from archspan.config.rules import Placement
from archspan.config.schema import LayoutSettings, Settings
from archspan.engine.memory import MICROS_PER_STAGE
from archspan.engine.placing import towers_of
from archspan.engine.tower import Tower
from archspan.models import Decoder
from archspan.parallel.mesh import Mesh
from archspan.planning.census import census_of
from archspan.planning.memory import GIB, Memory, memory_of, room_needed
from archspan.planning.speed import Seconds, seconds_of
from archspan.planning.work import Choice, Load, Shares, Work

ENOUGH_ROWS = {"cuda": 32768, "cpu": 4096}  # more in one pass gain nothing
SPARE = 0.1  # of the activations: a default micro-batch leaves this much room beyond what fits
RECOMPUTE = ("none", "selective", "full")
Works = Callable[[Choice], Work]  # of one layout


class Estimate(NamedTuple):
    placement: Placement
    choice: Choice
    memory: Memory
    room_needed: float  # bytes, with what PyTorch doesn't count
    fits: bool
    seconds: Seconds
    fullest_rank: int
    busiest_rank: int

    @property
    def settings(self) -> dict[str, Any]:
        """That choose it."""
        layout = self.placement.layout.model_dump(exclude_none=True, exclude={"auto"})
        usual = LayoutSettings().model_dump()
        flat = {f"layout.{key}": value for key, value in layout.items() if not isinstance(value, dict)}
        for table in ("vision", "teacher"):
            flat |= {f"layout.{table}.{key}": own for key, own in layout[table].items() if own != usual[table][key]}
        return flat | {"train.recompute": self.choice.recompute, "train.micro_batch": self.choice.micro_batch}


def _order(estimate: Estimate) -> tuple[int, float]:
    return (0, sum(estimate.seconds)) if estimate.fits else (1, estimate.room_needed)


class Planner:
    shares = Shares()

    def __init__(
        self, decoder: Decoder, teacher: Decoder | None, settings: Settings, placement: Placement, gpu: Gpu
    ) -> None:
        """`train.precision` must be set."""
        self._models, self.settings, self.placement, self.gpu = (decoder, teacher), settings, placement, gpu
        towers = self._towers(replace(placement, layout=LayoutSettings()))
        self._census = census_of(towers, settings)
        self._known: dict[tuple[int, Mesh], Load] = {}  # by tower
        self.flops_per_token = sum(c.model_flops * t.rows_per_token for c, t in zip(self._census, towers, strict=True))

    def as_given(self, device: str = "cuda") -> Estimate:
        """Of the settings' own layout, which must meet the rules."""
        return self._estimate(self.placement, self._works(self.placement), self.settings.train.recompute, device)

    def within(self, memory_gib: float) -> "Planner":
        """For so much memory, and free to choose the micro-batch."""
        other, train = copy.copy(self), self.settings.train.model_copy(update={"micro_batch": None, "fp8_copies": None})
        other.gpu = self.gpu.model_copy(update={"memory_gib": memory_gib})
        other.settings = self.settings.model_copy(update={"train": train})
        return other

    def ranked(self, pinned: bool) -> list[Estimate]:
        """Every valid layout at its best, the fastest that fit first. With `pinned`, what is stated stays."""
        train = self.settings.train
        stated = self.settings.layout.model_dump(exclude_unset=True, exclude={"auto"}) if pinned else {}
        recomputes = [train.recompute] if pinned and "recompute" in train.model_fields_set else RECOMPUTE
        found = [self._at_its_best(same, recomputes) for same in every_layout(self.placement, stated)]
        return sorted(found, key=_order)

    def _at_its_best(self, shardings: list[Placement], recomputes: Sequence[str]) -> Estimate:
        """Sharding and recomputation both cost time, so no more of either is tried than it takes to fit."""
        found, train = [], self.settings.train
        for placement in shardings:
            works = self._works(placement)
            smallest = (Choice(train.micro_batch or 1, own, train.fp8_copies or 0) for own in recomputes)
            if choice := next((own for own in smallest if self._fits(works(own), 0)), None):
                found.append(self._estimate(placement, works, choice.recompute, "cuda"))
                cramped = found[-1].choice.micro_batch == 1 and not self._fits(works(choice), 1)
                if cramped and choice.recompute == "none" and "selective" in recomputes:  # for a larger micro-batch
                    found.append(self._estimate(placement, works, "selective", "cuda"))
                if choice.recompute == recomputes[0]:
                    break
        return min(found or [self._estimate(placement, works, recomputes[-1], "cuda")], key=_order)

    def _towers(self, placement: Placement) -> list[Tower]:
        settings = self.settings.model_copy(update={"layout": placement.layout})
        return towers_of(self._models[0], settings, placement, torch.device("cpu"), self._models[1])

    def _works(self, placement: Placement) -> Works:
        towers = list(enumerate(self._towers(placement)))
        for index, tower in towers:
            if (index, tower.mesh) not in self._known:
                self._known[index, tower.mesh] = Load.of(self._census[index], tower)
        loads = [self._known[index, tower.mesh] for index, tower in towers]
        return cache(lambda choice: Work(loads, self.settings, choice, self.shares))

    def _estimate(self, placement: Placement, works: Works, recompute: str, device: str) -> Estimate:
        for choice, spare in self._choices(works, recompute, device):
            if self._fits(work := works(choice), spare):
                break
        (memory, fullest), (seconds, busiest) = memory_of(work), seconds_of(work, self.gpu)
        needed = room_needed(memory, work)
        fits = needed <= self.gpu.memory_gib * GIB
        return Estimate(placement, choice, memory, needed, fits, seconds, fullest, busiest)

    def _choices(self, works: Works, recompute: str, device: str) -> Iterator[tuple[Choice, float]]:
        """In the order of preference: the fewest passes that are of use, and then fewer FP8 copies."""
        train, mesh = self.settings.train, works(Choice(1, recompute, 0)).loads[-1].mesh
        copies = [train.fp8_copies or 0] if train.fp8_copies is not None or train.precision != "fp8" else [2, 1, 0]
        share = -(-train.global_batch // mesh.dp)
        useful = min(
            share // (MICROS_PER_STAGE * mesh.pp if mesh.pp > 1 else 1),
            ENOUGH_ROWS[device] * mesh.tp * mesh.cp // self.settings.data.seq_len,
        )
        if train.micro_batch is None and useful > 1:
            one = works(Choice(1, recompute, copies[0]))
            memory = memory_of(one)[0]
            room = self.gpu.memory_gib * GIB - room_needed(memory, one)
            most = int(min(useful, 1 + max(0, room) / max(1, memory.activations)))
            for size in dict.fromkeys(-(-share // -(-share // own)) for own in range(most, 1, -1)):
                yield Choice(size, recompute, copies[0]), SPARE
        for size, count in product([train.micro_batch or 1], copies):
            yield Choice(size, recompute, count), 0

    def _fits(self, work: Work, spare: float) -> bool:
        memory = memory_of(work)[0]
        return room_needed(memory, work) + spare * memory.activations <= self.gpu.memory_gib * GIB
