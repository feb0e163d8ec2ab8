"""A job's settings to its towers, each on its own ranks."""

from pathlib import Path

import torch

from archspan.config.rules import Placement
from archspan.config.schema import Settings
from archspan.engine.drafting import DraftTower, Target
from archspan.engine.engine import DTYPES
from archspan.engine.objectives import OBJECTIVES
from archspan.engine.states import StateReader
from archspan.engine.teacher import Teacher, TeachersEncoder
from archspan.engine.tower import ScoredModel, Tower
from archspan.engine.vision import VisionTower
from archspan.models import Decoder
from archspan.models.eagle3 import Draft
from archspan.nn.block import Parts
from archspan.nn.matmul import Fp8Matmul, Matmul
from archspan.parallel.mesh import Mesh


def towers_of(
    decoder: Decoder, settings: Settings, placement: Placement, device: torch.device, teacher: Decoder | None = None
) -> list[Tower]:
    layout, full, towers, taught = settings.layout, settings.layout.shard == "full", list[Tower](), None
    parts = _parts(settings)
    if teacher is not None and (own := placement.of_teacher):
        first = placement.language_ranks if layout.teacher.ranks else 0
        if isinstance(decoder, Draft):
            draft = DraftTower(decoder, teacher, mesh_of(placement), parts, settings.draft.unroll, device)
            if states := settings.teacher.states:
                dtype = DTYPES[settings.train.precision or "fp32"]
                return [StateReader(teacher, draft.mesh, Path(states), dtype), draft]
            return [Target(teacher, mesh_of(own, first), decoder.taps(teacher)), draft]
        if teacher.vision:
            towers.append(TeachersEncoder(teacher.vision, Mesh(dp=own.ranks, first=first, full=full)))
        towers.append(taught := Teacher(teacher, mesh_of(own, first)))
    if decoder.vision is not None:
        pp, tp, first = layout.vision.pp, layout.vision.tp, placement.ranks - (layout.vision.ranks or placement.ranks)
        mesh = Mesh(pp, placement.vision_ranks // (pp * tp), tp=tp, first=first, full=full)
        towers.append(VisionTower(decoder.vision, mesh, settings.frozen))
    return [*towers, ScoredModel(decoder, mesh_of(placement), parts, taught)]


def mesh_of(placement: Placement, first: int = 0) -> Mesh:
    layout = placement.layout
    sizes = layout.pp, placement.dp, layout.cp, layout.tp, layout.vp, layout.ep
    return Mesh(*sizes, first, placement.shards, full=layout.shard == "full")


def _parts(settings: Settings) -> Parts:
    train = settings.train
    matmul = Fp8Matmul(1 if train.fp8_copies is None else train.fp8_copies) if train.precision == "fp8" else Matmul()
    # Where the routers stay as they are, or follow a teacher, evening their loads would only pull the model away.
    unbalanced = settings.lora or "language" in settings.frozen or train.objective == "distill"
    return Parts(
        matmul=matmul,
        head_matmul=matmul if train.fp8_head else Matmul(),
        lora=settings.lora,
        objective=OBJECTIVES.find(train.objective, "train.objective"),
        balance_loss=0.0 if unbalanced and train.balance_loss is None else train.balance_loss,
        frozen=settings.frozen,
    )
