"""A pre-norm residual layer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from archspan.nn.block import Block, Rows
from archspan.nn.context import Context
from archspan.nn.linear import Linear
from archspan.nn.norm import RMSNorm


class Mixer(nn.Module, ABC):
    """A residual branch, such as attention or an MLP. Its first and last layers say whether the ends may be in FP8."""

    first: Linear
    last: Linear

    @abstractmethod
    def forward(self, x: Tensor, context: Context) -> Tensor:
        """From normalized rows to what is added to the residual stream."""


class Layer(Block):
    """`hidden += mixer(norm(hidden))` for each pair in turn."""

    recomputes = True

    def __init__(self, width: int, pairs: Sequence[tuple[RMSNorm, Mixer]]) -> None:
        super().__init__()
        self.writes, self.pairs = {"hidden": width}, pairs
        self.parts = nn.ModuleList(part for pair in pairs for part in pair)

    def forward(self, rows: Rows, context: Context) -> Rows:
        hidden, branch, fp8_branch = rows["hidden"], None, False
        for norm, mixer in self.pairs:
            normed, hidden = norm(hidden, branch, context, mixer.first.takes_fp8, fp8_branch)
            branch, fp8_branch = mixer(normed, context), mixer.last.takes_fp8
        return {"hidden": hidden + branch}  # type: ignore[operator]
