"""What the loss measures. A step's loss is an objective's sum over the step's targets, divided by their number."""

from torch import Tensor

from archspan.nn.block import Objective, Scores
from archspan.registry import Registry

OBJECTIVES: Registry[Objective] = Registry("objective")


@OBJECTIVES.register("next_token")
def next_token(scores: Scores) -> Tensor:
    return scores.normalizer - scores.target
