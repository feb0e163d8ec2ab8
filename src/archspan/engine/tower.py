"""A model of the job with its own layout: the language model, or one that feeds it rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from archspan.data.sample import IGNORED, Sample
from archspan.models import Decoder
from archspan.nn.block import Block, Parts
from archspan.nn.context import Context, PackedContext, positions_in
from archspan.nn.forked import Document, ForkedContext
from archspan.nn.head import Head
from archspan.nn.layer import Layer
from archspan.nn.mlp import MLP
from archspan.parallel.buffer import round_up
from archspan.parallel.group import Group
from archspan.parallel.mesh import Mesh
from archspan.parallel.uploads import sent

if TYPE_CHECKING:
    from archspan.engine.teacher import Teacher

ROW_MULTIPLE = 16  # what FP8 matmuls need of every dimension


@dataclass(frozen=True)
class Share:
    """What one data-parallel replica has of a micro-batch."""

    samples: Sequence[Sample]
    rows: int  # with filler; split evenly over the cp ranks, and each of those parts over the tp ranks
    loss_scale: float
    step_tokens: int

    @cached_property
    def documents(self) -> list[Document]:
        """The filler is one too."""
        documents = [document for sample in self.samples for document in _documents(sample)]
        filler = self.rows - sum(document.length for document in documents)
        return documents + ([Document(filler)] if filler else [])

    @cached_property
    def columns(self) -> np.ndarray:
        """[5, rows] Each row's token, position, target and sample, and whether it stands for a part of an image."""
        columns, start = np.zeros((5, self.rows), np.int64), 0
        tokens, positions, targets, samples, in_image = columns
        for number, sample in enumerate(self.samples):
            for span in (span for image in sample.images for span in image.spans):
                in_image[start + span.start : start + span.stop] = 1
            own = slice(start, start := start + len(sample.tokens))
            tokens[own], targets[own], samples[own] = sample.tokens, sample.targets, number
        targets[start:], samples[start:] = IGNORED, len(self.samples)
        lengths = [document.length for document in self.documents]
        positions[:] = positions_in(lengths) + np.repeat([document.after for document in self.documents], lengths)
        return columns


class Tower(ABC):
    """Its output has a row for some of each sample's tokens. Stages pass rows by the number of their token."""

    name: str
    mesh: Mesh
    rows_per_token = Fraction(1)  # between its own blocks
    waited = 0.0  # seconds so far, for what `started` began

    @abstractmethod
    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        """All of them, in order, declared without memory."""

    def spans(self, sample: Sample) -> Sequence[range]:
        """The tokens that it has rows for."""
        return [range(len(sample.tokens))]

    def padded(self, rows: int) -> int:
        """A replica without samples still runs, on filler, since its collectives and transfers are expected."""
        return round_up(max(1, rows), ROW_MULTIPLE * self.mesh.cp * self.mesh.tp)

    def started(self, sample: Sample, device: torch.device) -> Sample:
        """Begins any slow work on a sample that this rank is going to feed in, a step ahead."""
        return sample

    def clear(self) -> None:  # noqa: B027
        """Before a training step."""

    def figures(self, ranks: Group) -> dict[str, torch.Tensor]:
        """Its own metrics of that step, over all `ranks`."""
        return {}

    @abstractmethod
    def context(self, share: Share, cp: Group, device: torch.device) -> Context:
        """For this rank's part of a micro-batch."""


class LanguageModel(Tower):
    name = "language"
    packed: type[PackedContext] = PackedContext

    def __init__(self, decoder: Decoder, mesh: Mesh, parts: Parts, teacher: "Teacher | None" = None) -> None:
        self.decoder, self.mesh, self.parts, self.teacher = decoder, mesh, parts, teacher
        self._stems: dict[object, Any] = {}

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        blocks = self.decoder.blocks(replace(self.parts, tp=tp, ep=ep))
        if self.teacher is not None:
            head = cast(Head, blocks[-1])
            head.add_teacher(self.teacher.head_beside(head.weight))
        return blocks

    def context(self, share: Share, cp: Group, device: torch.device) -> PackedContext:
        documents, own = share.documents, share.columns.reshape(5, cp.size, -1)[:, cp.index]
        lengths = [document.length for document in documents]
        sizes = np.array([len(sample.tokens) for sample in share.samples], np.int64)
        on_device, starts = sent(own, device), sent(np.cumsum([0, *lengths], dtype=np.int32), device)
        if any(sample.stem for sample in share.samples):
            context: PackedContext = ForkedContext(on_device[0], on_device[1], documents, starts, cp, self._stems)
        else:
            context = self.packed(on_device[0], on_device[1], lengths, starts, cp)
        context.targets, context.loss_scale, context.counted = on_device[2], share.loss_scale, None
        weights = np.append(1 / (sizes * share.step_tokens), 0).astype(np.float32)
        context.samples, context.sample_weights = on_device[3], sent(weights, device)
        context.in_image = on_device[4].bool()
        ignored = own[2] == IGNORED
        counted = round_up(max(1, len(ignored) - int(ignored.sum())), ROW_MULTIPLE)
        if any(sample.asked is not None for sample in share.samples):
            context.counted, context.targets, context.asked = sent(_asked(share, cp).T, device)
        elif counted < 0.95 * len(ignored):
            rows = np.argsort(ignored, kind="stable")[:counted]
            context.counted, context.targets = sent(np.stack([rows, own[2, rows]]), device)
        return context


class ScoredModel(LanguageModel):
    """One of which nothing but the head's scores is wanted, so its last MLP can skip the rows without a target."""

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        *_, last, _ = blocks = super().blocks(tp, ep)
        if isinstance(last, Layer) and isinstance(last.pairs[-1][1], MLP):
            last.narrows = tp.size == 1  # otherwise those rows are unevenly spread
        return blocks


def _documents(sample: Sample) -> list[Document]:
    if sample.stem is None:
        return [Document(length) for length in sample.lengths]
    stem = [Document(sample.stem.length, is_stem=True)] if sample.stem.included else []
    return stem + [Document(length, sample.stem.length) for length in sample.lengths[len(stem) :]]


def _asked(share: Share, cp: Group) -> np.ndarray:
    """Those of this cp rank's rows, padded with ones that count nowhere."""
    rows, starts = share.rows // cp.size, np.cumsum([0, *(len(sample.tokens) for sample in share.samples)])
    each = zip(share.samples, starts - rows * cp.index, strict=False)
    asked = np.concatenate([sample.asked + np.array([start, 0, 0]) for sample, start in each])
    asked = asked[(asked[:, 0] >= 0) & (asked[:, 0] < rows)]
    return np.concatenate([asked, np.tile([0, IGNORED, 0], (ROW_MULTIPLE - len(asked) % ROW_MULTIPLE, 1))])
