"""A parameter that knows which boxes it holds. It is declared without memory, and gets its values from a buffer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from archspan.kernels.noise import Noise
from archspan.parallel.boxes import Box, noise_keys

# What a weight starts as: a constant, or a function of standard normal values and of the box that they are for.
Start = float | Callable[[Tensor, Box], Tensor]


def normal(std: float) -> Start:
    return lambda values, _: values.mul_(std)


class Weight(nn.Parameter):
    """Boxes of equal width, stacked by rows. Rows beyond them are padding, and stay zero.

    A layer may use it like any parameter. A layer that computes the gradient itself calls `accumulate` or `gradient`,
    and returns none to autograd.
    """

    boxes: tuple[Box, ...]
    local_shape: tuple[int, ...]
    sliced: bool  # over the tensor-parallel ranks; otherwise each has all of it, and a part of its gradient
    expert: bool  # split over the expert-parallel ranks instead, by whole experts
    start: Start
    module: str  # "language", "vision" or "projector"
    projection: bool  # a layer's matrix, as opposed to an embedding, a norm or a bias
    adjusted: bool  # kept in fp32 and saved, but moved by a rule of its own, if at all
    fp8: bool  # every use of it is an FP8 matmul, so if it is frozen it can be stored in FP8
    scale: Tensor | None  # of a weight that is stored in FP8
    derived: Any  # what a matmul made from the current values; dropped when those change
    written: bool  # since the gradient was last reduced
    find_gradient: Callable[[], Tensor]

    def __new__(
        cls, boxes: Sequence[Box], start: Start = 0.0, *, sliced: bool = False, rows: int | None = None
    ) -> "Weight":
        weight = Tensor._make_subclass(cls, torch.empty(0), True)
        rows = rows or sum(len(box.rows) for box in boxes)
        weight.local_shape = (rows, len(boxes[0].columns)) if len(boxes[0].whole) > 1 else (rows,)
        weight.boxes, weight.sliced, weight.start = tuple(boxes), sliced, start
        weight.expert = weight.adjusted = weight.projection = weight.fp8 = weight.written = False
        weight.module, weight.scale, weight.derived = "language", None, None
        return weight

    @property
    def decays(self) -> bool:
        return len(self.local_shape) > 1

    def gradient(self) -> tuple[Tensor, bool]:
        """Where the gradient is summed, and whether that holds a sum yet. If not, the caller overwrites it."""
        written, self.written = self.written, True
        return self.find_gradient(), written

    def accumulate(self, addend: Tensor) -> None:
        if self.requires_grad:
            gradient, written = self.gradient()
            gradient.add_(addend) if written else gradient.copy_(addend)

    def take_autograd_gradient(self) -> None:
        if self.grad is not None:
            self.accumulate(self.grad)
            self.grad = None

    def initial(self, box: Box, seed: int, device: torch.device) -> Tensor:
        """The random values that `box` starts with, on any layout."""
        if not callable(self.start):
            return torch.full(box.shape, self.start, device=device)
        return self.start(Noise(noise_keys([box], seed, device)).normal(*box.shape), box)


def whole(name: str, shape: tuple[int, ...], start: Start = 0.0) -> Weight:
    """A weight that is all of one tensor."""
    return Weight([Box.all_of(name, shape)], start)
