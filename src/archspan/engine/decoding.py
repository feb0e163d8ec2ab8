"""A language model's stage, run token by token on a cached context."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from archspan.checkpoint.tensors import Tensors
from archspan.data.sample import Image, Sample
from archspan.engine.engine import load_weights
from archspan.engine.stages import Stages, Storage
from archspan.engine.tower import LanguageModel, Share, in_images
from archspan.engine.vision import VisionTower
from archspan.models import Decoder
from archspan.nn.block import FROZEN, Rows
from archspan.nn.context import CachedContext
from archspan.nn.head import Head
from archspan.parallel.mesh import Mesh
from archspan.parallel.world import World


class Decoding:
    def __init__(self, decoder: Decoder, weights: Tensors, dtype: torch.dtype, world: World) -> None:
        towers = [
            *([VisionTower(decoder.vision, Mesh())] if decoder.vision else []),
            LanguageModel(decoder, Mesh(), FROZEN),
        ]
        stages = Stages(towers, Storage(dtype), 1, world)
        load_weights(stages.buffers, [weights], world)
        *self._feeders, language = stages.all
        *self._body, head = language.blocks
        self._head, self._device = cast(Head, head), world.device

    @torch.no_grad()
    def logits(
        self, tokens: list[int], context: CachedContext, last: int = 1, images: tuple[Image, ...] = ()
    ) -> Tensor:
        """Adds `tokens` to the context, and gives the logits that follow the `last` of them."""
        context.advance(torch.tensor(tokens, device=self._device))
        rows = self._fed(Sample(np.array(tokens), np.array(tokens), (len(tokens),), images), context)
        for block in self._body:
            rows |= block(rows, context)
        return self._head.logits(rows["hidden"][-last:], context).float()

    def _fed(self, sample: Sample, context: CachedContext) -> Rows:
        """The encoder's rows, each at its token."""
        fed: Rows = {}
        for stage in self._feeders:
            places = [row for span in stage.tower.spans(sample) for row in span]
            context.in_image = torch.from_numpy(in_images(Share([sample], len(sample.tokens), 0, 0))).to(self._device)
            rows = fed[stage.tower.name] = self._head.weight.new_zeros(len(sample.tokens), self._head.weight.shape[1])
            if places:
                own: Rows = {}
                tiles = stage.tower.context(Share([sample], len(places), 0, 0), stage.cp, self._device)
                for block in stage.blocks:
                    own |= block(own, tiles)
                rows[places] = own[stage.tower.name]
        return fed

    def tokens(self, prompt: Sample, count: int, temperature: float, random: torch.Generator) -> Iterator[int]:
        context, tokens, images = CachedContext(), prompt.tokens.tolist(), prompt.images
        for _ in range(count):
            logits, images = self.logits(tokens, context, images=images)[0], ()
            choice = (
                (logits / max(temperature, 1e-6)).softmax(0).multinomial(1, generator=random)
                if temperature
                else logits.argmax()
            )
            tokens = [int(choice)]
            yield tokens[0]
