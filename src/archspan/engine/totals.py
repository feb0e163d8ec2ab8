"""The few numbers of a step that every rank must agree on."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from archspan.engine.memory import peak_bytes
from archspan.parallel.world import World


class Totals:
    """`norm` stays on the device, so the update can queue behind the passes. Reading the rest waits for them."""

    def __init__(
        self, loss: Tensor, squared_norm: Tensor, flags: Sequence[bool], figures: dict[str, Tensor], world: World
    ) -> None:
        """The arguments are this rank's parts; but `figures` are the whole job's already."""
        self._names = list(figures)
        known = torch.tensor([peak_bytes(world.device), *flags], dtype=torch.float64)
        row = torch.cat([torch.stack([loss, squared_norm]), known.to(world.device, non_blocking=True)])
        rows = world.devices.gathered(row[None])
        loss, squared_norm = rows[:, :2].sum(0)
        self.norm = (squared_norm + 0 * loss).sqrt().float()  # not finite if the loss isn't
        values = torch.cat([torch.stack([*figures.values(), loss, self.norm]), rows[:, 2:].amax(0)])
        self._host = values.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if rows.is_cuda else None

    @cached_property
    def _all(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._host.tolist()

    @property
    def _values(self) -> list[float]:
        return self._all[len(self._names) :]

    @property
    def figures(self) -> dict[str, float]:
        return dict(zip(self._names, self._all, strict=False))

    @property
    def loss(self) -> float:
        return self._values[0]

    @property
    def grad_norm(self) -> float:
        return self._values[1]

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm)

    @property
    def peak_bytes(self) -> float:
        """Of the fullest rank."""
        return self._values[2]

    @property
    def flags(self) -> list[bool]:
        """Whether any rank raised each."""
        return [bool(flag) for flag in self._values[3:]]
