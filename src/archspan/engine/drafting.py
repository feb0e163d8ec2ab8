"""An EAGLE3 draft as the tower that learns, fed by its target's hidden states."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from archspan.data.sample import IGNORED
from archspan.engine.teacher import Teacher, adopt
from archspan.engine.tower import ROW_MULTIPLE, LanguageModel, Share
from archspan.models import Decoder
from archspan.nn.block import Block, Parts
from archspan.nn.context import PackedContext, positions_in
from archspan.nn.draft import STATES, DraftHead, DraftLayer, Tap
from archspan.nn.embedding import Embedding, vocabulary_weight
from archspan.nn.layer import Layer
from archspan.nn.unrolled import UnrolledContext
from archspan.parallel.buffer import round_up
from archspan.parallel.group import Group
from archspan.parallel.mesh import Mesh
from archspan.parallel.uploads import sent

DRAFTS_WORDS = "head of the draft's words"  # the target's rows for them


class Tapped(LanguageModel):
    """It also gives the inputs of the layers in `taps`."""

    taps: Sequence[int] = ()

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        blocks = super().blocks(tp, ep)
        layers = [block for block in blocks if isinstance(block, Layer)]
        for index, name in zip(self.taps, STATES, strict=False):
            blocks.insert(blocks.index(layers[index]), Tap(name, layers[index].writes["hidden"]))
        return blocks


class Target(Tapped, Teacher):
    def __init__(self, decoder: Decoder, mesh: Mesh, taps: Sequence[int]) -> None:
        super().__init__(decoder, mesh)
        self.taps = taps


class DraftTower(LanguageModel):
    packed = UnrolledContext

    def __init__(
        self, draft: Decoder, target: Decoder, mesh: Mesh, parts: Parts, unroll: int, device: torch.device
    ) -> None:
        super().__init__(draft, mesh, parts)
        self._target, self._hits = target, torch.zeros(unroll, 2, dtype=torch.int64, device=device)

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        layer, head = cast(tuple[DraftLayer, DraftHead], super().blocks(tp, ep))
        parts, sizes = replace(self.parts, tp=tp), self._target.sizes
        table = vocabulary_weight(self._target.embedding_name, sizes.vocabulary, sizes.hidden, parts, 0)
        words = vocabulary_weight(DRAFTS_WORDS, head.weight.boxes[0].whole[0], sizes.hidden, parts, 0)
        adopt([table, words])
        layer.embedding, layer.unroll, head.unroll = Embedding(table, parts, None), len(self._hits), len(self._hits)
        head.add_teacher(words)
        return [layer, head]

    def context(self, share: Share, cp: Group, device: torch.device) -> PackedContext:
        """In step s, row i reads token i + 1 + s and learns what the target says after that, within its document."""
        context = cast(UnrolledContext, super().context(share, cp, device))
        lengths, rows = list(context.lengths), np.arange(share.rows)
        tokens, _, targets, *_ = share.columns
        last = rows - positions_in(lengths) + np.repeat(lengths, lengths) - 1
        shift = np.arange(len(self._hits))[:, None]
        later = np.minimum(rows + 1 + shift, last)
        taught = np.where((rows + 1 + shift <= last) & (targets[later] != IGNORED), later, -1)
        own = np.stack([tokens[later], taught]).reshape(2, len(shift), cp.size, -1)[:, :, cp.index]
        teaches = np.bincount(own[1].clip(min=0).ravel(), minlength=share.rows) > 0
        own[1] = np.where(own[1] < 0, -1, teaches.cumsum()[own[1]] - 1)
        context.ahead, context.taught = sent(own, device)
        context.teaching = sent(np.flatnonzero(teaches), device)
        idle = (own[1] < 0).all(0)
        counted = round_up(max(1, len(idle) - int(idle.sum())), ROW_MULTIPLE)
        context.counted, context.hits = sent(np.argsort(idle, kind="stable")[:counted], device), self._hits
        return context

    def clear(self) -> None:
        self._hits.zero_()

    def figures(self, ranks: Group) -> dict[str, Tensor]:
        ranks.sum(self._hits)
        return {f"accuracy_{step}": own[0].double() / own[1] for step, own in enumerate(self._hits, 1)}
