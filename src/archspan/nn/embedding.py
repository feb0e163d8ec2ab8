"""The token embedding, with the vocabulary split over the tp ranks."""

from typing import Any

import torch
from torch import Tensor

from archspan.nn.block import Block, Parts, Rows, times
from archspan.nn.context import Context
from archspan.parallel.boxes import Box
from archspan.parallel.buffer import round_up
from archspan.parallel.collectives import scatter_rows
from archspan.parallel.weight import Weight, normal


def vocabulary_weight(name: str, vocabulary: int, width: int, parts: Parts, std: float) -> Weight:
    """This rank's words, padded to a number that every rank shares and that FP8 matmuls take."""
    rows = round_up(vocabulary, 16 * parts.tp.size) // parts.tp.size
    own = Box.all_of(f"{name}.weight", (vocabulary, width)).with_rows(
        rows * parts.tp.index, rows * (parts.tp.index + 1)
    )
    return Weight([own], normal(std), sliced=True, rows=rows)


def own_words(weight: Weight, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's row in `weight`, or -1 where another rank has it; and the same with row 0 standing in for that."""
    words = weight.boxes[0].rows
    rows = torch.where((tokens >= words.start) & (tokens < words.stop), tokens - words.start, -1)
    return rows, rows.clamp(min=0)


class Embedding(Block):
    reads = ()

    def __init__(self, weight: Weight, parts: Parts, padding: int | None, multiplier: float = 1.0) -> None:
        """As in transformers, looking up the `padding` token gives its row no gradient."""
        super().__init__()
        self.weight, self.tp, self.padding, self.multiplier = weight, parts.tp, padding, multiplier
        self.writes = {"hidden": weight.local_shape[1]}

    def forward(self, rows: Rows, context: Context) -> Rows:
        hidden = scatter_rows(_LookUp.apply(self.weight, context.tokens, self.padding), self.tp)
        return {"hidden": times(hidden, self.multiplier)}


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Weight, tokens: Tensor, padding: int | None) -> Tensor:
        rows, safe = own_words(weight, tokens)
        ctx.weight, ctx.rows = weight, rows if padding is None else rows.masked_fill(tokens == padding, -1)
        return weight.index_select(0, safe).masked_fill_(rows[:, None] < 0, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        # Each word's rows are summed in fp32 first, at its first place in sorted order. The other places hold zeros, so
        # adding them all is deterministic, and a frequent word's gradient doesn't stall in bf16.
        ordered = ctx.rows.sort().values
        places = torch.searchsorted(ordered, ctx.rows)
        sums = torch.ops.aten.embedding_dense_backward(grad.float(), places, len(grad), -1, False)
        total, written = ctx.weight.gradient()
        if not written:
            total.zero_()
        total.index_add_(0, ordered.clamp(min=0), sums.to(total.dtype).masked_fill_(ordered[:, None] < 0, 0))
        return None, None, None
