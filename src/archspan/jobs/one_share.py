"""Runs one rank of a larger job alone, from random weights. Every other rank is taken to have what this one has."""

import gc
import tempfile
from statistics import median
from typing import Any

import torch
from torch import Tensor

from archspan.config.load import updated
from archspan.config.schema import Settings
from archspan.engine.engine import Engine
from archspan.engine.placing import towers_of
from archspan.errors import InputError, RunError
from archspan.jobs.inputs import open_inputs, resolved_course
from archspan.jobs.loop import Loop
from archspan.jobs.rendezvous import choose_device
from archspan.jobs.run_folder import Line
from archspan.parallel.group import Group
from archspan.parallel.world import World

WARM_UP, TIMED = 2, 3


class _Imagined(Group):
    """Its results have the right shapes and likely values, since a GPU's speed and a router's choices follow those."""

    def sum(self, tensor: Tensor, wait: bool = True) -> None:
        pass

    def gather_into(self, whole: Tensor, part: Tensor, wait: bool = True) -> None:
        if part.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
            whole.view(self.size, -1).copy_(part.reshape(1, -1))
        elif not getattr(whole, "imagined", False):  # weights, whose other shards need values only once
            whole.view(self.size, -1).copy_(part.reshape(1, -1).clone())
            whole.imagined = True  # type: ignore[attr-defined]

    def sum_into(self, part: Tensor, whole: Tensor, wait: bool = True) -> None:
        # Another rank's word has a row of zeros here, whose gradient each norm would multiply by a thousand.
        torch.add(whole.view(self.size, *part.shape)[self.index], 1e-3, out=part)

    def exchanged(self, parts: Tensor) -> Tensor:
        return parts.contiguous()

    def dealt(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """It gets what it gives, so its experts have an even share of the rows."""
        return rows.detach()

    def post(self, sends: list[tuple[int, Tensor]], receives: list[tuple[int, Tensor]]) -> list[Any]:
        for _, tensor in receives:
            tensor.normal_()
        return []

    def share(self, value: Any) -> list[Any]:
        return [value] * self.size


class ImaginedWorld(World):
    def connect(self, ranks: tuple[int, ...], host: bool) -> Group:
        return _Imagined(ranks, ranks.index(self.rank) if self.rank in ranks else -1)


def measure_share(settings: Settings, ranks: int, per_node: int, rank: int) -> dict[str, float]:
    """The peak memory, and the median seconds of a step. The settings must state the micro-batch."""
    if settings.layout.vision.ranks or settings.layout.teacher.ranks or settings.teacher.states:
        raise InputError("--measure needs modules that share their ranks, and no teacher.states. Unset those.")
    with tempfile.TemporaryDirectory() as out:
        short = {"out": out, "checkpoint.save": False, "train.steps": WARM_UP + TIMED, "train.stop_at": None}
        short |= {"train.fork": None, "data.validation": None, "data.path": settings.data.path or "mock"}
        short |= {"train.global_batch": _whole_shares(settings, ranks), "optimizer.lr": 0, "optimizer.min_lr": 0}
        inputs = open_inputs(updated(settings, short | {"optimizer.module_lr": None}), ranks, per_node, weightless=True)
        course, lines = resolved_course(inputs), list[Line]()
        gc.collect()  # frees an earlier share
        world = ImaginedWorld(choose_device(0), rank, ranks, per_node)
        towers = towers_of(inputs.model.decoder, course.settings, inputs.placement, world.device, inputs.teaching)
        try:
            (engine := Engine(towers, course.settings, world)).load(None, None)
            Loop(engine, inputs, course, world).run(lines.append, asked_to_stop=lambda: False)
        except torch.OutOfMemoryError:
            raise RunError(f"The share of rank {rank} ran out of memory on this GPU.") from None
    seconds = median(line["step_time"] for line in lines[WARM_UP:])
    return {"peak_memory_gib": lines[-1]["peak_memory_gib"], "compute": seconds}


def _whole_shares(settings: Settings, ranks: int) -> int:
    """A batch that gives every replica as much as the fullest has."""
    dp = ranks // (settings.layout.tp * settings.layout.cp * settings.layout.pp)
    return -(-settings.train.global_batch // dp) * dp
