"""A whole model on this rank, with its encoder and its draft, for generating."""

from typing import cast

import torch
from torch import Tensor

from archspan.checkpoint.tensors import Tensors
from archspan.data.sample import Sample
from archspan.engine.drafting import Tapped
from archspan.engine.engine import load_weights
from archspan.engine.stages import Stage, Stages, Storage
from archspan.engine.tower import LanguageModel, Share, Tower
from archspan.engine.vision import VisionTower
from archspan.models import Decoder
from archspan.models.eagle3 import Draft
from archspan.nn.block import FROZEN, Rows
from archspan.nn.context import Context
from archspan.nn.draft import DraftHead, DraftLayer
from archspan.nn.embedding import Embedding
from archspan.nn.head import Head
from archspan.parallel.mesh import Mesh
from archspan.parallel.world import World


class Resident:
    draft: DraftLayer
    draft_head: DraftHead

    def __init__(
        self, decoder: Decoder, weights: Tensors, dtype: torch.dtype, device: torch.device,
        draft: tuple[Draft, Tensors] | None = None,
    ) -> None:  # fmt: skip
        self.dtype, self.device, self.width = dtype, device, decoder.sizes.hidden
        language, world = Tapped(decoder, Mesh(), FROZEN), World(device)
        towers: list[Tower] = [*([VisionTower(decoder.vision, Mesh())] if decoder.vision else []), language]
        if draft:
            language.taps = draft[0].taps(decoder)
            towers.append(LanguageModel(draft[0], Mesh(), FROZEN))
        stages = Stages(towers, Storage(dtype), 1, world).all
        for stage in stages:
            source = draft[1] if draft and stage is stages[-1] else weights
            load_weights((buffer for own in stage.owns for buffer in own), [source], world)
        self._encoder: Stage | None = stages[0] if decoder.vision else None
        *self._body, head = stages[towers.index(language)].blocks
        self.head = cast(Head, head)
        if draft:
            self.draft, self.draft_head = cast(tuple[DraftLayer, DraftHead], stages[-1].blocks)
            self.draft.embedding = Embedding(cast(Embedding, self._body[0]).weight, FROZEN, None)

    def run(self, context: Context, images: Tensor | None = None, in_image: Tensor | None = None) -> Rows:
        """Up to the head."""
        rows: Rows = {}
        if images is not None and in_image is not None:
            rows["vision"], context.in_image = images, in_image
        for block in self._body:
            rows |= block(rows, context)
        return rows

    def image_rows(self, sample: Sample) -> tuple[Tensor, Tensor] | None:
        """The encoder's rows, each at its token, and which tokens those are."""
        if (stage := self._encoder) is None:
            return None
        inside = torch.from_numpy(Share([sample], len(sample.tokens), 0, 0).columns[-1]).bool()
        placed = torch.zeros(len(inside), self.width, dtype=self.dtype, device=self.device)
        if inside.any():
            rows: Rows = {}
            tiles = stage.tower.context(Share([sample], int(inside.sum()), 0, 0), stage.cp, self.device)
            for block in stage.blocks:
                rows |= block(rows, tiles)
            placed[inside] = rows["vision"]
        return placed, inside.to(self.device)
