"""The unit that a stage is made of, and what a model needs to know in order to build one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from torch import Tensor, nn

from archspan.config.schema import LoraSettings, Module
from archspan.nn.context import Context
from archspan.nn.matmul import Matmul
from archspan.parallel.group import Group
from archspan.parallel.weight import Weight

Rows = dict[str, Tensor]  # each [T, width]; but "loss" is one number


class Scores(NamedTuple):
    """What the head knows about each row's logits [T]. An objective is any differentiable function of these."""

    target: Tensor  # the target token's logit
    normalizer: Tensor  # the logsumexp over the vocabulary
    divergence: Tensor | None = None  # KL, from a teacher's distribution


Objective = Callable[[Scores], Tensor]  # the loss of each row [T]


@dataclass(frozen=True)
class Parts:
    """The choices that are the job's rather than the model's."""

    tp: Group = field(default_factory=Group)
    ep: Group = field(default_factory=Group)
    matmul: Matmul = field(default_factory=Matmul)
    head_matmul: Matmul = field(default_factory=Matmul)
    lora: LoraSettings | None = None
    objective: Objective | None = None
    balance_loss: float | None = 0.0  # its weight; None stands for the model's own
    frozen: frozenset[str] = frozenset()  # modules


FROZEN = Parts(frozen=frozenset(get_args(Module)))


class Kept(NamedTuple):
    """The bytes that a token leaves for the backward pass, over all tp ranks."""

    needed: float
    recomputable: float


class Block(nn.Module, ABC):
    """Reads named rows and writes named rows. Its weights are gathered, reduced and recomputed together."""

    reads: tuple[str, ...] = ("hidden",)
    writes: dict[str, int]  # with their widths
    recomputes = False  # whether `train.recompute` applies

    @abstractmethod
    def forward(self, rows: Rows, context: Context) -> Rows:
        """From the rows named in `reads` to those named in `writes`."""

    def flops(self, span: float) -> float:
        """For a token's forward and backward passes over all tp ranks, in documents of `span` tokens."""
        return flops_within(self, span)

    def kept(self, size: int, operand: int, tp: int) -> Kept:
        """A value takes `size` bytes, and `operand` where a matmul keeps it. Each tp rank keeps what it gathers."""
        return Kept(0, 0)

    def weights(self) -> Iterator[Weight]:
        return (weight for weight in self.parameters() if isinstance(weight, Weight))


def flops_within(module: nn.Module, span: float) -> float:
    """Each of its parts, at any depth, counts what it computes itself."""
    return sum(part.flops(span) for part in module.modules() if part is not module and hasattr(part, "flops"))  # type: ignore[operator]


def times(x: Tensor, multiplier: float) -> Tensor:
    return x if multiplier == 1 else x * multiplier
