"""What calibration learns of a block's inputs as rows pass through it. Filler rows count nowhere."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from archspan.kernels.grouped import Segments, grouped_outer
from archspan.kernels.rounding import rounded
from archspan.nn.block import Block
from archspan.nn.context import PackedContext
from archspan.nn.linear import Linear
from archspan.nn.moe import MoE
from archspan.nn.rounding import CacheRounding
from archspan.quant.formats import Scheme


class Observers:
    def __init__(self, block: Block, scheme: Scheme, hessians: bool, device: torch.device) -> None:
        self._block, self._scheme, parts = block, scheme, list(block.modules())
        self.linears = [part for part in parts if isinstance(part, Linear) and part.rounding is not None]
        self.caches = [part for part in parts if isinstance(part, CacheRounding)]
        self._mixtures = [part for part in parts if isinstance(part, MoE) and part.experts.first in self.linears]
        # The largest input of each linear, over all its experts; and of each cache, its largest key and value.
        self.largest = {
            part: torch.zeros(1 + (part in self.caches), device=device) for part in self.linears + self.caches
        }
        self.hessians = {
            part: torch.zeros(part.count, *[part.weight.local_shape[1]] * 2, device=device)
            for part in self.linears
            if hessians
        }
        self.cross = {
            part: torch.zeros_like(h) for part, h in self.hessians.items() if scheme.inputs and os.environ.get("CROSS")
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
                hooks.enter_context(
                    mixture.register_forward_pre_hook(lambda _, given: (self._real(given[0]), given[1]))
                )
                if self.hessians:
                    hooks.enter_context(mixture.router.register_forward_hook(_to_one_more_expert))
            for part in [*(linear.rounding for linear in self.linears), *self.caches]:
                part.active = False  # type: ignore[union-attr]
                hooks.callback(setattr, part, "active", True)
            yield

    def _begin(self, _: nn.Module, given: tuple[Any, PackedContext]) -> None:
        self._context = given[1]

    def _real(self, rows: Tensor) -> Tensor:
        return rows.masked_fill((self._context.samples == len(self._context.sample_weights) - 1)[:, None], 0)

    def _see_heads(self, cache: CacheRounding, given: tuple[Tensor, Tensor]) -> None:
        k, v = (self._real(heads.flatten(1)).abs().max().float() for heads in given)
        self.largest[cache].clamp_(min=torch.stack([k / cache.key_factor, v]))

    def _see_inputs(self, linear: Linear, given: tuple[Any, ...]) -> None:
        segments = given[2] if linear.role == "expert" else None
        x = self._real(given[0]) if segments is None else given[0]
        largest = torch.linalg.vector_norm(x, torch.inf).float()
        self.largest[linear].clamp_(min=largest)
        if linear in self.cross:
            y = rounded(x, self._scheme.overall_scale(largest).view(1, 1), self._scheme.grid, self._scheme.two_level)
            _add_outer(self.cross[linear], x - y, y, segments)
            x = y
        if linear in self.hessians:
            _add_outer(self.hessians[linear], x, x, segments)


def _add_outer(total: Tensor, a: Tensor, b: Tensor, segments: Segments | None) -> None:
    if segments is not None:
        grouped_outer(total, a, b, segments, True)
    elif a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total[0], a.t(), b, out_dtype=total.dtype, out=total[0])
    else:
        total[0].addmm_(a.t().float(), b.float())


def _to_one_more_expert(router: Any, given: tuple[Tensor, PackedContext], routed: tuple[Tensor, Tensor]) -> Any:
    """Each row also visits an expert in turn, with no weight, so that even one that is never chosen sees real rows."""
    (chosen, weights), context = routed, given[1]
    extra = (context.positions + context.tokens) % router.routing.experts
    return torch.cat([chosen, extra[:, None]], 1), nn.functional.pad(weights, (0, 1))
