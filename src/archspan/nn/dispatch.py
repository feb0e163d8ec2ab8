"""Takes rows to their experts and brings the results back. No row is ever dropped.

A row goes once to each rank that has any of its experts. There it is copied for each of them, and their results are
summed before they return. Within a rank every size follows from the number of rows, so the host waits for nothing.

Shape letters: E experts of this rank, K experts a row, R rows with their copies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from archspan.kernels.fp8 import detached
from archspan.kernels.grouped import SEGMENT_MULTIPLE, Segments
from archspan.kernels.permute import collect, picked, spread
from archspan.nn.context import Context
from archspan.parallel.buffer import round_up
from archspan.parallel.collectives import mirrored, send_rows
from archspan.parallel.group import Group

Experts = Callable[[Tensor, Context, Segments, Tensor], Tensor]  # of sorted rows and their weights


class Sorting(NamedTuple):
    """Where the copies of rows are, once sorted by a key. -1 stands for no copy, and for padding."""

    places: Tensor  # [T, K] of each copy
    copies: Tensor  # [R] the copy at each place, counted through `places`
    sources: Tensor  # [R] the row that it is a copy of


def through_experts(
    x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, count: int, addend: Tensor | None,
    ep: Group, fp8: bool, context: Context,
) -> Tensor:  # fmt: skip
    """`addend` plus the weighted sum of each row's `chosen` [T, K] experts. Each rank has `count` of them."""
    if ep.size == 1:
        return _within_rank(x, chosen, weights, chosen.numel(), experts, count, addend, fp8, context)
    ranks = chosen // count
    repeated = (ranks[:, :, None] == ranks[:, None]).tril(-1).any(2)
    destinations = ranks.masked_fill(repeated, ep.size)
    sizes = torch.stack([_counted(destinations, ep.size), _counted(ranks, ep.size)], 1)
    (sent, _), (received, copies) = torch.stack([sizes, ep.exchanged(sizes)]).mT.tolist()
    sorting, _ = _sorted(destinations, ep.size, 1, sum(sent))

    rows = send_rows(_Spread.apply(x, sorting, fp8), ep, sent, received)
    own_weights = mirrored(weights, lambda w: w[sorting.sources], lambda grad: picked(grad, sorting.places).sum(1))
    own = ep.dealt(chosen[sorting.sources] - count * ranks.flatten()[sorting.copies, None], sent, received)
    own = own.masked_fill_((own < 0) | (own >= count), count)
    own_weights = send_rows(own_weights, ep, sent, received)
    sums = _within_rank(rows, own, own_weights, sum(copies), experts, count, None, fp8, context)
    return _Collect.apply(send_rows(sums, ep, received, sent), addend, sorting, fp8)


def _within_rank(
    x: Tensor, chosen: Tensor, weights: Tensor, copies: int, experts: Experts, count: int, addend: Tensor | None,
    fp8: bool, context: Context,
) -> Tensor:  # fmt: skip
    """`chosen` is `count` where an expert is another rank's, and has `copies` other entries."""
    multiple = SEGMENT_MULTIPLE[x.device.type]
    room = round_up(max(1, copies + min(copies, count) * (multiple - 1)), multiple)
    sorting, bounds = _sorted(chosen, count, multiple, room)
    owners = torch.searchsorted(
        bounds[1:], torch.arange(0, room, multiple, device=x.device), right=True, out_int32=True
    )
    rows, kept = _Spread.apply(x, sorting, fp8), detached(x)
    context.recomputable([rows], lambda: [spread(kept, sorting.sources, fp8)])
    weights = mirrored(
        weights, lambda w: picked(w.flatten(), sorting.copies), lambda grad: picked(grad, sorting.places)
    )
    return _Collect.apply(experts(rows, context, Segments(bounds.int(), owners), weights), addend, sorting, fp8)


def _sorted(keys: Tensor, count: int, multiple: int, room: int) -> tuple[Sorting, Tensor]:
    """Keys below `count` in `room` places, each key's run padded to a multiple; and the bounds of those runs."""
    ordered, order = keys.flatten().short().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, dtype=torch.int16, device=keys.device))
    bounds = torch.nn.functional.pad(round_up(starts.diff(), multiple).cumsum(0), (1, 0))  # type: ignore[arg-type, attr-defined]
    moved = (torch.arange(len(order), device=keys.device) + (bounds - starts)[ordered.int()]).where(ordered < count, -1)
    copies = order.new_full((room + 1,), -1).index_put_((moved,), order)[:room]
    places = torch.empty_like(order).index_put_((order,), moved).view(keys.shape)
    return Sorting(places, copies, copies // keys.shape[1]), bounds


def _counted(keys: Tensor, count: int) -> Tensor:
    return (keys.flatten() == torch.arange(count, device=keys.device)[:, None]).sum(1)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sorting: Sorting, fp8: bool) -> Tensor:
        ctx.places = sorting.places
        return spread(x, sorting.sources, fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return collect(grad, ctx.places, None), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, sorting: Sorting, fp8: bool) -> Tensor:
        ctx.how = sorting.sources, fp8
        return collect(x, sorting.places, addend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return spread(grad, *ctx.how), grad if ctx.needs_input_grad[1] else None, None, None
