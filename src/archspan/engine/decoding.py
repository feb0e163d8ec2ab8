"""A language model's stage, run token by token on a cached context."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from archspan.checkpoint.tensors import Tensors
from archspan.engine.engine import load_weights
from archspan.engine.stages import Stages, Storage
from archspan.engine.tower import LanguageModel
from archspan.models import Decoder
from archspan.nn.block import Parts, Rows
from archspan.nn.context import CachedContext
from archspan.nn.head import Head
from archspan.parallel.mesh import Mesh
from archspan.parallel.world import World


class Decoding:
    def __init__(self, decoder: Decoder, weights: Tensors, dtype: torch.dtype, world: World) -> None:
        stages = Stages([LanguageModel(decoder, Mesh(), Parts())], Storage(dtype), 1, world)
        load_weights(stages, [weights], world)
        *self._body, head = stages.all[0].blocks
        self._head, self._device = cast(Head, head), world.device

    @torch.no_grad()
    def logits(self, tokens: list[int], context: CachedContext, last: int = 1) -> Tensor:
        """Adds `tokens` to the context, and gives the logits that follow the `last` of them."""
        context.advance(torch.tensor(tokens, device=self._device))
        rows: Rows = {}
        for block in self._body:
            rows |= block(rows, context)
        return self._head.logits(rows["hidden"][-last:], context).float()

    def tokens(self, prompt: list[int], count: int, temperature: float, random: torch.Generator) -> Iterator[int]:
        context, tokens = CachedContext(), prompt
        for _ in range(count):
            logits = self.logits(tokens, context)[0]
            choice = (
                (logits / max(temperature, 1e-6)).softmax(0).multinomial(1, generator=random)
                if temperature
                else logits.argmax()
            )
            tokens = [int(choice)]
            yield tokens[0]
