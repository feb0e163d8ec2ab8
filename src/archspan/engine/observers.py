"""What calibration learns of a block's inputs as rows pass through it. Filler rows count nowhere.

For GPTQ a block runs twice on each micro-batch: on the rows that the original model has there, and on those that the
quantized blocks before it give. How a matrix's inputs differ between the two is what its weights can make up for.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from archspan.kernels.grouped import Segments, grouped_outer
from archspan.nn.block import Block, Rows
from archspan.nn.context import Context, PackedContext
from archspan.nn.linear import Linear
from archspan.nn.moe import MoE
from archspan.nn.rounding import CacheRounding
from archspan.nn.router import Router


class Observers:
    def __init__(self, block: Block, originals: dict[Context, Rows] | None, device: torch.device) -> None:
        """With `originals`, the rows of each micro-batch, moments are summed too, and those rows are moved on."""
        self._block, self._originals, parts = block, originals, list(block.modules())
        self.linears = [part for part in parts if isinstance(part, Linear) and part.rounding is not None]
        self.caches = [part for part in parts if isinstance(part, CacheRounding)]
        self._mixtures = [part for part in parts if isinstance(part, MoE) and part.experts.first in self.linears]
        self._first: dict[nn.Module, Any] = {}  # what a part had in the original's pass
        # [matrices, K] The largest input in each column; and of each cache, its largest key and value.
        self.largest: dict[nn.Module, Tensor] = {
            part: torch.zeros(part.count, part.weight.local_shape[1], device=device) for part in self.linears
        }
        self.largest |= {part: torch.zeros(2, device=device) for part in self.caches}
        # [2, matrices, K, K] The sums of x^T x, and of (original - x)^T x, over `evened` rows.
        self.moments = {
            part: torch.zeros(2, part.count, *[part.weight.local_shape[1]] * 2, device=device)
            for part in (() if originals is None else self.linears)
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile nothing is rounded."""
        with ExitStack() as hooks:
            hooks.enter_context(self._block.register_forward_pre_hook(self._begin))
            for linear in self.linears:
                hooks.enter_context(linear.register_forward_pre_hook(self._see_inputs))
            for cache in self.caches:
                hooks.enter_context(cache.register_forward_pre_hook(self._see_heads))
            for mixture in self._mixtures:
                hooks.enter_context(mixture.register_forward_pre_hook(lambda _, own: (self._real(own[0]), own[1])))
                if self.moments:
                    hooks.enter_context(mixture.router.register_forward_hook(self._route))
            for part in [*(linear.rounding for linear in self.linears), *self.caches]:
                part.active = False  # type: ignore[union-attr]
                hooks.callback(setattr, part, "active", True)
            yield

    def _begin(self, block: Block, given: tuple[Rows, PackedContext]) -> None:
        rows, self._context = given
        if self._originals is not None:
            self._originals[self._context] = block.forward(self._originals.get(self._context, rows), self._context)

    def _real(self, rows: Tensor) -> Tensor:
        return rows.masked_fill((self._context.samples == len(self._context.sample_weights) - 1)[:, None], 0)

    def _see_heads(self, cache: CacheRounding, given: tuple[Tensor, Tensor]) -> None:
        k, v = (self._real(heads.flatten(1)).abs().max().float() for heads in given)
        self.largest[cache].clamp_(min=torch.stack([k / cache.key_factor, v]))

    def _see_inputs(self, linear: Linear, given: tuple[Any, ...]) -> None:
        segments = given[2] if linear.role == "expert" else None
        x = self._real(given[0]) if segments is None else given[0]
        _keep_largest(self.largest[linear], x, segments)
        if linear in self._first:
            original, x = evened(self._first.pop(linear), x)
            for total, left in zip(self.moments[linear], (x, original - x), strict=True):
                _add_outer(total, left, x, segments)
        elif self.moments:
            self._first[linear] = x

    def _route(self, router: Router, _: object, routed: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Both passes take the original's experts, so that their rows pair up.

        Each row also visits one more expert, with no weight, so that even one that is never chosen sees real rows.
        """
        if router in self._first:
            return self._first.pop(router)
        extra = (self._context.positions + self._context.tokens) % router.routing.experts
        self._first[router] = torch.cat([routed[0], extra[:, None]], 1), nn.functional.pad(routed[1], (0, 1))
        return self._first[router]


def evened(original: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both, with rows of about unit length. An attention sink's would outweigh all the others together."""
    norms = torch.maximum(*(torch.linalg.vector_norm(own, 2, 1, keepdim=True) for own in (original, x)))
    norms = norms.where(norms > 0, 1)
    return original / norms, x / norms


def _keep_largest(largest: Tensor, x: Tensor, segments: Segments | None) -> None:
    if segments is None:
        largest.clamp_(min=torch.linalg.vector_norm(x, torch.inf, 0).float())
    elif len(x):
        tiles = torch.linalg.vector_norm(x.unflatten(0, (len(segments.owners), -1)), torch.inf, 1).float()
        owners = segments.owners.clamp(max=len(largest) - 1).long()
        largest.scatter_reduce_(0, owners[:, None].expand_as(tiles), tiles, "amax")


def _add_outer(total: Tensor, a: Tensor, b: Tensor, segments: Segments | None) -> None:
    if segments is not None:
        grouped_outer(total, a, b, segments, True)
    elif a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total[0], a.t(), b, out_dtype=total.dtype, out=total[0])
    else:
        total[0].addmm_(a.t().float(), b.float())
