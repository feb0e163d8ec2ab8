"""A job under one choice of layout, micro-batch and recomputation: what the estimates of memory and time both take."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from archspan.config.schema import Settings
from archspan.engine.memory import gradient_dtype
from archspan.engine.tower import Tower
from archspan.engine.vision import VisionTower
from archspan.parallel.mesh import Mesh
from archspan.planning.census import Census, Counts, Held, Lanes, value_bytes


class Choice(NamedTuple):
    micro_batch: int
    recompute: str
    fp8_copies: int


class Shares(NamedTuple):
    """What the data has, of the most that a sample can. They shorten the time, and memory is planned for the most."""

    attended: float = 1.0  # a token's document, of `data.seq_len`
    learned: float = 1.0
    in_images: float = 1.0


@dataclass(frozen=True)
class Load:
    """A tower on its ranks. Arrays have a value for each position of its pipeline."""

    census: Census
    mesh: Mesh
    lanes: Lanes
    rows_per_token: float
    is_encoder: bool
    own: Held  # a rank's weights
    shard: Held  # the part of them that it updates
    block: Held  # its largest block's
    usual: Held  # its median block's

    @staticmethod
    def of(census: Census, tower: Tower) -> "Load":
        mesh = tower.mesh

        def held(counts: Counts, shards: int, expert_shards: int) -> Held:
            dense = np.array(counts.sliced) / mesh.tp + np.array(counts.whole)
            return Held(*(dense / shards + np.array(counts.experts) / (mesh.ep * expert_shards)))

        lanes, shards = census.lanes(mesh.pp, mesh.vp), mesh.shards or mesh.dp * mesh.cp
        parts = held(lanes.sums, 1, 1), held(lanes.sums, shards, mesh.expert_shards)
        blocks = held(lanes.largest, 1, 1), held(lanes.usual, 1, 1)
        return Load(census, mesh, lanes, float(tower.rows_per_token), isinstance(tower, VisionTower), *parts, *blocks)


@dataclass(frozen=True, eq=False)
class Work:
    loads: list[Load]  # the last has the loss
    settings: Settings
    choice: Choice
    shares: Shares = Shares()  # noqa: RUF009, it is immutable

    @cached_property
    def share(self) -> int:
        """The samples of a step in the fullest replica."""
        return -(-self.settings.train.global_batch // self.loads[-1].mesh.dp)

    @cached_property
    def micros(self) -> int:
        return -(-self.share // self.choice.micro_batch)

    def rows(self, load: Load) -> float:
        """Of a micro-batch, between two blocks on one rank."""
        mesh, samples = load.mesh, min(self.share, self.choice.micro_batch) * self.loads[-1].mesh.dp
        samples = -(-min(samples, self.settings.train.global_batch) // mesh.dp)
        return samples * self.settings.data.seq_len * load.rows_per_token / (mesh.tp * mesh.cp)

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """The bytes of a value, of a gradient, and of a master weight or a moment."""
        summed = gradient_dtype(self.settings.optimizer, self.micros).itemsize
        return value_bytes(self.settings), summed, 4 if self.settings.optimizer.state == "fp32" else 2

    @property
    def fp8_head(self) -> bool:
        return self.settings.train.fp8_head and self.settings.train.precision == "fp8"

    def by_ranks(self) -> list[list[Load]]:
        """Those that run on the same ranks."""
        firsts = dict.fromkeys(load.mesh.first for load in self.loads)
        return [[load for load in self.loads if load.mesh.first == first] for first in firsts]
