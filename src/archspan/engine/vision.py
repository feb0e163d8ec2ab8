"""The image encoder with its projector, as a tower that feeds the language model."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from archspan.data.sample import Image, Sample
from archspan.engine.tower import Share, Tower
from archspan.errors import InputError
from archspan.models.vision import Vision
from archspan.nn.block import Block, Parts
from archspan.nn.vision import TileContext
from archspan.parallel.group import Group
from archspan.parallel.mesh import Mesh
from archspan.parallel.uploads import pinned

MOST_DECODERS = 4  # threads of a rank


class VisionTower(Tower):
    name = "vision"

    def __init__(self, vision: Vision, mesh: Mesh, frozen: frozenset[str] = frozenset()) -> None:
        self.vision, self.mesh, self.frozen = vision, mesh, frozen
        self.rows_per_token = Fraction(vision.tiling.rows, vision.tokens_per_tile)
        self._decoders = ThreadPoolExecutor(min(MOST_DECODERS, os.cpu_count() or 1), "images")

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        return self.vision.blocks(Parts(tp, frozen=self.frozen))

    def spans(self, sample: Sample) -> Sequence[range]:
        return [span for image in sample.images for span in image.spans]

    def started(self, sample: Sample, device: torch.device) -> Sample:
        images = (replace(own, pixels=self._decoders.submit(_pinned, own, device).result) for own in sample.images)
        return replace(sample, images=tuple(images))

    def context(self, share: Share, cp: Group, device: torch.device) -> TileContext:
        images, tiling = [image for sample in share.samples for image in sample.images], self.vision.tiling
        tiles, side = sum(len(image.spans) for image in images), self.vision.own.image_size

        def pixels() -> Tensor:
            start, decoded = time.perf_counter(), [image.pixels() for image in images]
            for own in (own for own in decoded if own.shape[1:] != (3, side, side)):
                raise InputError(
                    f"The model's image processor makes tiles of {own.shape[1:]}, but model.config.vision_config."
                    f"image_size is {side}. Use the processor that belongs to the encoder."
                )
            tensor = torch.empty(tiles, 3, side, side, device=device)
            for place, own in zip(tensor.split([len(own) for own in decoded]), decoded, strict=True):
                place.copy_(torch.from_numpy(own), non_blocking=True)
            self.waited += time.perf_counter() - start
            return tensor

        rows = self.padded(tiles * tiling.rows)
        return TileContext(pixels, tiles, tiling, rows, share.rows, device)


def _pinned(image: Image, device: torch.device) -> np.ndarray:
    pixels = image.pixels()
    return pinned(torch.from_numpy(np.ascontiguousarray(pixels)), device).numpy() if device.type == "cuda" else pixels
