"""An EAGLE3 draft: one layer that reads a token beside a hidden state, and a head over fewer words."""

from typing import cast

import torch
from torch import Tensor

from archspan.config.rules import Sizes
from archspan.nn.attention import Attention, Rotary
from archspan.nn.block import Block, Kept, Parts, Rows
from archspan.nn.context import Context
from archspan.nn.embedding import Embedding
from archspan.nn.head import Chunk, Head, Scored
from archspan.nn.linear import Linear
from archspan.nn.mlp import MLP
from archspan.nn.norm import RMSNorm
from archspan.nn.unrolled import UnrolledContext
from archspan.parallel.collectives import gather_rows

STATES = ("low", "middle", "high")  # the names of the target's rows
DECAY = 0.8  # of a step's weight in the loss, since a later token counts only if those before it were accepted


class Tap(Block):
    """Keeps the hidden rows as they are here, under another name."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.writes = {name: width}

    def forward(self, rows: Rows, context: Context) -> Rows:
        return dict.fromkeys(self.writes, rows["hidden"])


class DraftLayer(Block):
    reads, recomputes = STATES, True
    embedding: Embedding  # the target's

    def __init__(
        self,
        sizes: Sizes,
        target_width: int,
        rotary: Rotary,
        parts: Parts,
        std: float,
        eps: float,
        normed_residual: bool,
    ) -> None:
        super().__init__()
        width, self.tp, self.normed_residual = sizes.hidden, parts.tp, normed_residual
        self.writes = {"hidden": width}  # of each step, side by side
        self.join = Linear({"fc": width}, len(STATES) * target_width, "row", parts, std)
        self.token_norm, self.state_norm, self.mlp_norm = (
            RMSNorm(f"midlayer.{name}", width, eps)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self.attention = Attention("midlayer.self_attn", sizes, rotary, parts, std, inputs=2 * width)
        self.mlp = MLP("midlayer.mlp", width, sizes.mlps["intermediate_size"], parts, std)
        self.unroll = 1

    def forward(self, rows: Rows, context: UnrolledContext) -> Rows:  # type: ignore[override]
        outputs = [self.joined(rows, context)]
        for step in context.steps():
            outputs.append(self.step(outputs[-1], step))
        return {"hidden": torch.cat(outputs[1:], 1)}

    def joined(self, rows: Rows, context: Context) -> Tensor:
        states = gather_rows(torch.cat([rows[name] for name in STATES], 1), self.tp)
        return self.join(states.chunk(self.tp.size, 1)[self.tp.index], context)

    def step(self, hidden: Tensor, context: Context) -> Tensor:
        """A row's token is the one after that of its hidden state."""
        token = self.token_norm(self.embedding({}, context)["hidden"], None, context)[0]
        state, hidden = self.state_norm(hidden, None, context)
        attended = self.attention(torch.cat([token, state], 1), context)
        normed, hidden = self.mlp_norm(state if self.normed_residual else hidden, attended, context, self.mlp.fp8_input)
        return hidden + self.mlp(normed, context)

    def kept(self, size: int, operand: int, tp: int) -> Kept:
        width, mixers = self.writes["hidden"], (self.attention.kept(size, operand), self.mlp.kept(size, operand))
        needed = sum(kept.needed for kept in mixers) + (4 * size + 2 * operand) * width
        recomputable = sum(kept.recomputable for kept in mixers) + operand * width * (3 * tp - 2)
        return Kept(self.unroll * needed + len(STATES) * operand * width, self.unroll * recomputable)

    def flops(self, span: float) -> float:
        return super().flops(span) * self.unroll - self.join.flops(span) * (self.unroll - 1)


class DraftHead(Head):
    unroll = 1
    offsets: Tensor  # from each of its words to the target's, unless it has them all
    _hits: Tensor
    _theirs: tuple[Scored, Tensor]  # the teacher's, once for all steps; and its likeliest words

    def forward(self, rows: Rows, context: UnrolledContext) -> Rows:  # type: ignore[override]
        teacher, losses = context.cp.gathered(self.tp.gathered(rows["teacher"])).index_select(0, context.teaching), []
        theirs = super().teachers(teacher, torch.zeros_like(context.teaching))
        self._theirs = theirs, self._best(theirs.logits)
        for step, hidden in enumerate(rows["hidden"].chunk(len(context.taught), 1)):
            hidden, taught = gather_rows(self.normed(hidden.contiguous(), context), self.tp), context.taught[step]
            if context.counted is not None:
                hidden, taught = hidden.index_select(0, context.counted), taught[context.counted]
            self._hits = context.hits[step]
            chunk = Chunk(hidden, taught.clamp(max=0), taught.clamp(min=0))
            losses.append(self.loss_of(chunk, context.loss_scale * DECAY**step))
        del self._theirs
        return {"loss": torch.stack(losses).sum()}

    def kept(self, size: int, operand: int, tp: int) -> Kept:
        """With the teacher's logits."""
        return Kept(self.unroll * super().kept(size, operand, tp).needed + size * self.weight.boxes[0].whole[0], 0)

    def likeliest(self, hidden: Tensor, context: Context) -> Tensor:
        """As the target's tokens, on one rank."""
        words = self.logits(hidden, context).argmax(1)
        return words + self.offsets[words].long() if hasattr(self, "offsets") else words

    def flops(self, span: float) -> float:
        teaching = 0 if self.teacher is None else 2 * self.teacher.boxes[0].whole[0] * self.teacher.local_shape[1]
        return (super().flops(span) - teaching) * self.unroll + teaching

    def teachers(self, taught: Tensor, targets: Tensor) -> Scored:
        """From the numbers of the teacher's rows."""
        return Scored(*(own.index_select(0, taught) for own in self._theirs[0]))

    def taught(self, ours: Scored, chunk: Chunk) -> tuple[Scored, Tensor] | tuple[None, None]:
        theirs, divergence = cast(tuple[Scored, Tensor], super().taught(ours, chunk))
        same = self._best(ours.logits) == self._theirs[1][chunk.taught]
        counted = (chunk.targets >= 0) & (self.tp.index == 0)
        self._hits += torch.stack([(same & counted).sum(), counted.sum()])
        return theirs, divergence

    def _best(self, logits: Tensor) -> Tensor:
        value, word = logits[:, : self.words].max(1) if self.words else (logits[:, 0] - torch.inf, logits[:, 0])
        every = self.tp.gathered(torch.stack([value.float(), word.float() + self.tp.index * len(self.weight)])[None])
        return every[:, 1].gather(0, every[:, 0].argmax(0, keepdim=True))[0]
