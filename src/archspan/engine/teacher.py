"""A frozen model beside the one that learns or is evaluated. Its tensors' names begin with `teacher/`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

from archspan.engine.tower import LanguageModel
from archspan.engine.vision import VisionTower
from archspan.models import Decoder
from archspan.models.vision import Vision
from archspan.nn.block import FROZEN, Block
from archspan.nn.head import Head, HeadInput
from archspan.parallel.group import Group
from archspan.parallel.mesh import Mesh
from archspan.parallel.weight import Weight


def as_teacher(name: str) -> str:
    return f"teacher/{name}"


class Teacher(LanguageModel):
    name = "teacher"

    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        super().__init__(decoder, mesh, FROZEN)

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        *body, head = super().blocks(tp, ep)
        return _adopted([*body, HeadInput(cast(Head, head), self.name)])

    def head_beside(self, students: Weight) -> Weight:
        """The same words as in the student's. A larger vocabulary's other rows are padding, and are left out."""
        box = cast(Head, self.decoder.blocks(FROZEN)[-1]).weight.boxes[0]
        weight = Weight([replace(box, rows=students.boxes[0].rows)], sliced=True, rows=students.local_shape[0])
        adopt([weight])
        return weight


class TeachersEncoder(VisionTower):
    name = "teacher's encoder"

    def __init__(self, vision: Vision, mesh: Mesh) -> None:
        super().__init__(vision, mesh, FROZEN.frozen)

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        return _adopted(super().blocks(tp, ep))


def _adopted(blocks: list[Block]) -> list[Block]:
    adopt(dict.fromkeys(weight for block in blocks for weight in block.weights()))
    return blocks


def adopt(weights: Iterable[Weight]) -> None:
    for weight in weights:
        weight.module, weight.requires_grad = "teacher", False
        weight.boxes = tuple(replace(box, name=as_teacher(box.name)) for box in weight.boxes)
