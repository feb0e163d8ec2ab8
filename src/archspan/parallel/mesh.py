"""How a model's ranks are arranged."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Mesh:
    """Consecutive ranks as a grid [pp, dp, cp, tp], so that tensor-parallel ranks are neighbours."""

    pp: int = 1
    dp: int = 1
    cp: int = 1
    tp: int = 1
    vp: int = 1
    ep: int = 1  # neighbours in a lane that share out the experts, whatever else they are to each other
    first: int = 0
    shards: int | None = None  # how many of the dp x cp ranks share one copy of the state; by default all
    full: bool = False  # weights and gradients are sharded too

    @property
    def releases(self) -> bool:
        """Whether whole weights and gradients last for one block's pass rather than for the step."""
        return self.full and (self.shards or self.dp * self.cp) > 1

    @property
    def expert_shards(self) -> int:
        """As many ranks share one copy of the experts' state as of the other weights', but at least `ep`."""
        return math.lcm((self.shards or self.dp * self.cp) * self.tp, self.ep) // self.ep

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def grid(self) -> np.ndarray:
        return self.first + np.arange(self.size).reshape(self.pp, self.dp, self.cp, self.tp)

    def lane(self, index: int) -> tuple[int, ...]:
        """The ranks at one position of the pipeline."""
        width = self.size // self.pp
        return tuple(range(self.first + index * width, self.first + (index + 1) * width))

    def replica(self, rank: int) -> int | None:
        """Which data-parallel replica a rank works for, if it is in this mesh."""
        place, width = rank - self.first, self.cp * self.tp
        return place // width % self.dp if 0 <= place < self.pp * self.dp * width else None

    def tp_groups(self) -> list[list[int]]:
        return _along(self.grid, 3)

    def cp_groups(self) -> list[list[int]]:
        return _along(self.grid, 2)

    def shard_groups(self) -> list[list[int]]:
        return _along(self._copies(), 2)

    def copy_groups(self, sliced: bool) -> list[list[int]]:
        """Ranks that hold the same shard of a weight which is, or is not, sliced over tp."""
        return _along(self._copies(), 1) if sliced else _along(self._copies(), 1, 3)

    def ep_groups(self) -> list[list[int]]:
        return _along(self._expert_copies(), 3)

    def expert_shard_groups(self) -> list[list[int]]:
        return _along(self._expert_copies(), 2)

    def expert_copy_groups(self) -> list[list[int]]:
        return _along(self._expert_copies(), 1)

    def tie_groups(self, lanes: list[int]) -> list[list[int]]:
        """Ranks that hold the same shard of a weight which several lanes use."""
        return _along(self.grid[lanes], 0)

    def _copies(self) -> np.ndarray:
        return self.grid.reshape(self.pp, -1, self.shards or self.dp * self.cp, self.tp)

    def _expert_copies(self) -> np.ndarray:
        return self.grid.reshape(self.pp, -1, self.expert_shards, self.ep)


def _along(grid: np.ndarray, *axes: int) -> list[list[int]]:
    moved = np.moveaxis(grid, axes, range(-len(axes), 0))
    return moved.reshape(-1, np.prod(moved.shape[-len(axes) :])).tolist()
