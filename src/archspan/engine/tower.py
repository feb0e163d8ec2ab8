"""A model of the job with its own layout: the language model, or one that feeds it rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import torch

from archspan.data.sample import IGNORED, Sample
from archspan.models import Decoder
from archspan.nn.block import Block, Parts
from archspan.nn.context import Context, PackedContext, positions_in, sent
from archspan.parallel.buffer import round_up
from archspan.parallel.group import Group
from archspan.parallel.mesh import Mesh

ROW_MULTIPLE = 16  # what FP8 matmuls need of every dimension


@dataclass(frozen=True)
class Share:
    """What one data-parallel replica has of a micro-batch."""

    samples: Sequence[Sample]
    rows: int  # with filler; split evenly over the cp ranks, and each of those parts over the tp ranks
    loss_scale: float
    step_tokens: int


class Tower(ABC):
    """Its output has a row for some of each sample's tokens. Stages pass rows by the number of their token."""

    name: str
    mesh: Mesh
    rows_per_token = Fraction(1)  # between its own blocks

    @abstractmethod
    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        """All of them, in order, declared without memory."""

    def spans(self, sample: Sample) -> Sequence[range]:
        """The tokens that it has rows for."""
        return [range(len(sample.tokens))]

    def padded(self, rows: int) -> int:
        """A replica without samples still runs, on filler, since its collectives and transfers are expected."""
        return round_up(max(1, rows), ROW_MULTIPLE * self.mesh.cp * self.mesh.tp)

    def started(self, sample: Sample) -> Sample:
        """Begins any slow work on a sample that this rank is going to feed in, a step ahead."""
        return sample

    @abstractmethod
    def context(self, share: Share, cp: Group, device: torch.device) -> Context:
        """For this rank's part of a micro-batch."""


class LanguageModel(Tower):
    name = "language"

    def __init__(self, decoder: Decoder, mesh: Mesh, parts: Parts) -> None:
        self.decoder, self.mesh, self.parts = decoder, mesh, parts

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        return self.decoder.blocks(replace(self.parts, tp=tp, ep=ep))

    def context(self, share: Share, cp: Group, device: torch.device) -> PackedContext:
        lengths = [length for sample in share.samples for length in sample.lengths]
        filler = share.rows - sum(lengths)
        lengths += [filler] if filler else []
        starts = np.cumsum([0, *lengths])
        tokens = np.concatenate([*(sample.tokens for sample in share.samples), np.zeros(filler, np.int64)])
        targets = np.concatenate([*(sample.targets for sample in share.samples), np.full(filler, IGNORED)])
        sizes = np.array([len(sample.tokens) for sample in share.samples], np.int64)
        samples = np.repeat(np.arange(len(sizes) + 1), [*sizes, filler])
        own = np.stack([tokens, positions_in(lengths), targets, samples, in_images(share)]).reshape(5, cp.size, -1)[
            :, cp.index
        ]

        on_device = sent(own, device)
        context = PackedContext(on_device[0], on_device[1], lengths, sent(starts.astype(np.int32), device), cp)
        context.targets, context.loss_scale, context.counted = on_device[2], share.loss_scale, None
        weights = np.append(1 / (sizes * share.step_tokens), 0).astype(np.float32)
        context.samples, context.sample_weights = on_device[3], sent(weights, device)
        context.in_image = on_device[4].bool()
        ignored = own[2] == IGNORED
        counted = round_up(max(1, len(ignored) - int(ignored.sum())), ROW_MULTIPLE)
        if counted < 0.95 * len(ignored):
            context.counted = sent(np.argsort(ignored, kind="stable")[:counted], device)
        return context


def in_images(share: Share) -> np.ndarray:
    """Whether each row's token stands for a part of an image."""
    inside, start = np.zeros(share.rows, bool), 0
    for sample in share.samples:
        for span in (span for image in sample.images for span in image.spans):
            inside[start + span.start : start + span.stop] = True
        start += len(sample.tokens)
    return inside
