"""LoRA on the chosen ones of a fused layer's projections, under PEFT's names. Each matrix has its own A and B."""

from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from archspan.config.schema import LoraSettings
from archspan.parallel.boxes import Box
from archspan.parallel.weight import Weight, normal


class Adapter(nn.Module):
    def __init__(self, weight: Weight, count: int, lora: LoraSettings, role: str) -> None:
        """`weight` has `count` matrices, one below another."""
        super().__init__()
        self.count, self.rank, self.scale, self.height = count, lora.rank, lora.scale, weight.local_shape[0] // count
        chosen = [box for box in weight.boxes if lora.adapts(box.name.removesuffix(".weight"))]
        down = dict.fromkeys(down_of(box, lora.rank) for box in chosen)
        spread = (3 * chosen[0].whole[-1]) ** -0.5  # that of PEFT's
        self.down = Weight(list(down), normal(spread), sliced=role != "column")
        self.up = Weight([up_of(box, lora.rank) for box in chosen], sliced=role != "row")
        self.down.projection = self.up.projection = True
        self.down.expert = self.up.expert = weight.expert

        self.placed, start = [], 0  # each chosen projection's rows in a fused matrix
        for name, boxes in groupby(weight.boxes[: len(weight.boxes) // count], lambda box: box.name):
            rows = range(start, start := start + sum(len(box.rows) for box in boxes))
            self.placed += [rows] if lora.adapts(name.removesuffix(".weight")) else []

    def matrices(self) -> tuple[Tensor, Tensor]:
        """Every A [R, inputs] and every B [outputs, R], such that the fused weight changes by their product.

        Those of experts have a leading dimension.
        """
        lead = (self.count,) if self.up.expert else ()
        parts = self.up.view(*lead, -1, self.rank).split([len(rows) for rows in self.placed], -2)
        up = [
            pad(part, (0, 0, rows.start, self.height - rows.stop))
            for part, rows in zip(parts, self.placed, strict=True)
        ]
        return self.down.view(*lead, -1, self.down.shape[1]), torch.cat(up, -1) * self.scale


def down_of(box: Box, rank: int) -> Box:
    """The part of A that changes a box, which lies within one matrix."""
    *lead, height, width = box.whole
    first = box.rows.start // height * rank
    return Box(_named(box, "lora_A"), (*lead, rank, width), range(first, first + rank), box.columns)


def up_of(box: Box, rank: int) -> Box:
    return Box(_named(box, "lora_B"), (*box.whole[:-1], rank), box.rows, range(rank))


def _named(box: Box, half: str) -> str:
    return f"{box.name.removesuffix('weight')}{half}.weight"
