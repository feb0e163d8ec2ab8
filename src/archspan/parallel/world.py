"""All the ranks of a job, as one of them sees them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from archspan.parallel.group import Group

NEVER = timedelta(days=365)  # the job's own watch ends a hang, since it can say which rank was where


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    per_node: int = 1
    doing: object = "starting"  # assigned at every sign of progress, for the watch to read
    patient: bool = False  # while a download or tokenizing may rightly take any time
    _groups: dict[tuple[str, tuple[int, ...]], Group] = field(default_factory=dict)

    def group(self, purpose: str, partition: Iterable[Sequence[int]], host: bool = False) -> Group:
        """This rank's among disjoint groups, or a group of itself alone. Every rank must ask, in the same order.

        Each purpose has communicators of its own, so that its collectives don't queue behind another's.
        """
        own = Group((self.rank,))
        for ranks in map(tuple, partition):
            if len(ranks) > 1:
                if (purpose, ranks) not in self._groups:
                    self._groups[purpose, ranks] = self.connect(ranks, host)
                if self.rank in ranks:
                    own = self._groups[purpose, ranks]
        return own

    def everyone(self, purpose: str, host: bool = False) -> Group:
        return self.group(purpose, [range(self.size)], host)

    @property
    def devices(self) -> Group:
        """Every rank, for transfers between stages and a step's totals."""
        return self.everyone("transfers")

    @property
    def hosts(self) -> Group:
        """Every rank, for the main thread's small values."""
        return self.everyone("main thread", host=True)

    def connect(self, ranks: tuple[int, ...], host: bool) -> Group:
        on_gpu = self.device.type == "cuda" and not host
        handle = dist.new_group(list(ranks), timeout=NEVER, backend="nccl" if on_gpu else "gloo")
        if self.rank not in ranks:
            return Group(ranks, -1)
        group = Group(ranks, ranks.index(self.rank), handle)
        if on_gpu:
            group.sum(torch.zeros(1, device=self.device))  # NCCL connects at first use, which needs every member
        return group
