"""What the loss measures. A step's loss is an objective's sum over the step's targets, divided by their number."""

from typing import cast

from torch import Tensor

from archspan.nn.block import Objective, Scores
from archspan.registry import Registry

OBJECTIVES: Registry[Objective] = Registry("objective")


@OBJECTIVES.register("next_token")
def next_token(scores: Scores) -> Tensor:
    return scores.normalizer - scores.target


@OBJECTIVES.register("eagle3")
@OBJECTIVES.register("distill")
def distill(scores: Scores) -> Tensor:
    return cast(Tensor, scores.divergence)
