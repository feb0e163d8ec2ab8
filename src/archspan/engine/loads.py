"""How many rows each expert took in a step, over all ranks. That is reported, and it moves the correction biases."""

import torch
from torch import Tensor

from archspan.engine.stages import Stages
from archspan.nn.router import Router
from archspan.parallel.world import World


class Loads:
    def __init__(self, stages: Stages, rate: float, world: World) -> None:
        """A bias moves by `rate` in each step."""
        blocks = (block for stage in stages.all if stage.tower.name != "teacher" for block in stage.blocks)
        routers = [part for block in blocks for part in block.modules() if isinstance(part, Router)]
        width = 1 + max((router.routing.experts for router in routers), default=0)
        self._sums = torch.zeros(len(routers), width, dtype=torch.float64, device=world.device)
        self._rows: dict[object, Tensor] = dict(zip(routers, self._sums, strict=True))
        self._router_of = {router.bias: router for router in routers if router.bias is not None}
        self._rate, self._ranks = rate, world.devices
        self._biases = [buffer for buffer in stages.buffers if self._router_of.keys() & buffer.weights]

    def clear(self) -> None:
        self._sums.zero_()

    def take(self, routed: dict[object, Tensor]) -> None:
        """Empties a context's reports into the step's sums."""
        while routed:
            router, report = routed.popitem()
            if router in self._rows:
                self._rows[router] += report

    def summary(self) -> dict[str, Tensor]:
        """Sums over the ranks. A load is an expert's rows over the mean of its layer's."""
        if not self._rows:
            return {}
        self._ranks.sum(self._sums)
        loads = self._sums[:, :-1] / self._sums[:, :-1].mean(1, keepdim=True)
        return {
            "balance_loss": self._sums[:, -1].sum(),
            "expert_load_max": loads.max(),
            "expert_load_min": loads.min(),
            "expert_load_std": loads.std(correction=0),
        }

    def adjust(self, norm: Tensor) -> None:
        """Towards even loads, unless the gradient's norm is not finite."""
        for buffer in self._biases:
            for piece in (piece for piece in buffer.pieces if piece.weight in self._router_of):
                counts, rows = self._rows[self._router_of[piece.weight]][:-1], piece.box.rows
                direction = (counts.sum() - len(counts) * counts).sign() * norm.isfinite()
                piece.of(buffer.shard).add_(direction[rows.start : rows.stop, None].float(), alpha=self._rate)
            buffer.changed()
