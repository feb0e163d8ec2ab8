"""A pre-norm residual layer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from archspan.nn.block import Block, Kept, Rows, times
from archspan.nn.context import Context, PackedContext


class Mixer(nn.Module, ABC):
    """A residual branch, such as attention or an MLP."""

    fp8_input = False  # whether it uses its input in FP8 alone, so that the norm before it can cast that
    fp8_gradient = False  # likewise for its output's gradient

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """From normalized rows to what is added to the residual stream."""

    @abstractmethod
    def kept(self, size: int, operand: int) -> Kept:
        """Without its input. A value takes `size` bytes, and `operand` where a matmul takes it."""


class Layer(Block):
    """`hidden += multiplier * mixer(norm(hidden))` for each pair in turn."""

    recomputes = True
    narrows = False  # its last mixer takes only the rows that the head does, and the others come out as zeros

    def __init__(self, width: int, pairs: Sequence[tuple[nn.Module, Mixer]], multiplier: float = 1.0) -> None:
        super().__init__()
        self.writes, self.pairs, self.multiplier = {"hidden": width}, pairs, multiplier
        self.parts = nn.ModuleList(part for pair in pairs for part in pair)

    def forward(self, rows: Rows, context: Context) -> Rows:
        hidden, branch, fp8_branch = rows["hidden"], None, False
        counted = cast(PackedContext, context).counted if self.narrows else None
        for norm, mixer in self.pairs:
            if counted is not None and mixer is self.pairs[-1][1]:
                hidden, branch = (x if x is None else x.index_select(0, counted) for x in (hidden, branch))  # type: ignore[assignment]
                fp8_branch = False
            normed, hidden = norm(hidden, branch, context, mixer.fp8_input, fp8_branch)
            branch = times(mixer(normed, context), self.multiplier)
            fp8_branch = mixer.fp8_gradient and self.multiplier == 1
        hidden = hidden + branch  # type: ignore[operator]
        if counted is not None:
            hidden = torch.zeros_like(rows["hidden"]).index_copy_(0, counted, hidden)
        return {"hidden": hidden}

    def kept(self, size: int, operand: int, tp: int) -> Kept:
        width = self.writes["hidden"]
        needed, recomputable = map(sum, zip(*(mixer.kept(size, operand) for _, mixer in self.pairs), strict=True))
        return Kept(needed + len(self.pairs) * size * width, recomputable + len(self.pairs) * operand * width * tp)
