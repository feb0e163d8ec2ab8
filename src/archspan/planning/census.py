"""What each block of a job holds and computes, counted once from the trainer's own declaration of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from archspan.config.schema import Settings
from archspan.engine.tower import Tower
from archspan.nn.attention import Attention
from archspan.nn.block import Block, flops_within
from archspan.nn.head import Head
from archspan.nn.layer import Mixer
from archspan.nn.linear import Linear
from archspan.nn.mamba import Mamba
from archspan.nn.moe import MoE
from archspan.nn.vision import TileAttention
from archspan.parallel.group import Group
from archspan.parallel.pipeline import balance
from archspan.parallel.weight import Weight

Figure = Any  # a number for a block, and an array for the positions of a pipeline


class Held(NamedTuple):
    """Weights of one kind."""

    learning: Figure
    frozen: Figure  # in bytes
    without_square: Figure  # of those that learn: Muon's
    muon_flops: Figure
    in_fp8: Figure  # that FP8 matmuls take
    stored_in_fp8: Figure  # of those: frozen, and so their own first copy
    rounded: Figure  # that are quantized anew at each step


class Row(NamedTuple):
    """What a row takes. Bytes and FLOPs are summed over the tp ranks, and over both passes if there are two."""

    fp8_flops: Figure
    plain_flops: Figure
    expert_flops: Figure
    head_flops: Figure
    attention_flops: Figure
    scan_flops: Figure
    moved: Figure  # the bytes of its activations, to which the traffic of all other kernels is proportional
    needed: Figure  # bytes kept under selective recomputation
    recomputable: Figure
    gathered: Figure  # recomputable too, and kept by each further tp rank
    entering: Figure  # kept under full recomputation
    logits: Figure
    mixers: Figure
    routers: Figure
    across_cp: Figure  # the values that attention and scans take and give
    backward: Figure  # blocks that have that pass


@dataclass
class Census:
    """Of a tower. `table` has a line for each block, and after a line's `Row` come the `Held` of each kind."""

    table: np.ndarray
    costs: list[float]  # by which the trainer cuts its stages
    width: int
    chosen: int  # experts for a row
    tied: np.ndarray  # the `Held` of what the last block shares with the first
    model_flops: float  # of a row, as the trainer reports them
    _lanes: dict[tuple[int, int], "Lanes"] = field(default_factory=dict)

    def lanes(self, pp: int, vp: int) -> "Lanes":
        if (pp, vp) not in self._lanes:
            stages = [self.table[cut.start : cut.stop] for cut in balance(self.costs, pp * vp)]
            lanes = [np.concatenate(stages[lane::pp]) for lane in range(pp)]
            sums = np.stack([own.sum(0) for own in lanes])
            sums[-1, len(Row._fields) :][: len(self.tied)] += self.tied * (pp > 1)
            largest = np.stack([own.max(0) for own in lanes])
            usual = np.stack([np.sort(own, 0)[(len(own) - 1) // 2] for own in lanes])
            self._lanes[pp, vp] = Lanes(_split(sums.T), _split(largest.T), _split(usual.T))
        return self._lanes[pp, vp]


class Counts(NamedTuple):
    row: Row
    sliced: Held  # over tp
    whole: Held
    experts: Held


class Lanes(NamedTuple):
    sums: Counts
    largest: Counts  # of any one block
    usual: Counts  # the median block's


def _split(columns: np.ndarray) -> Counts:
    row, held = np.split(columns, [len(Row._fields)])
    return Counts(Row(*row), *(Held(*own) for own in np.split(held, 3)))


def census_of(towers: Sequence[Tower], settings: Settings) -> list[Census]:
    found, fed, span = [], False, settings.data.seq_len
    for tower in towers:
        blocks, lines, seen, learns, flops = tower.blocks(Group(), Group()), [], set[Weight](), False, 0.0
        for block in blocks:
            weights = [weight for weight in block.weights() if weight not in seen]
            seen.update(weights)
            learns |= any(weight.requires_grad for weight in block.weights()) or (fed and len(block.reads) > 1)
            kinds = ([w for w in weights if (w.sliced, w.expert) == kind] for kind in ((1, 0), (0, 0), (1, 1)))
            held = [figure for own in kinds for figure in _held(own, block, settings)]
            lines.append([*_row(block, learns, settings), *held])
            flops += block.flops(span) * (1 if learns else 0.5)
        fed |= learns
        shared = [weight for weight in {*blocks[0].weights()} & {*blocks[-1].weights()} if len(blocks) > 1]
        routers = [part.router.routing.chosen for block in blocks for part in block.modules() if isinstance(part, MoE)]
        width, costs = blocks[0].writes.get("hidden", 0), [block.flops(span) for block in blocks]
        tied = np.array(_held(shared, blocks[0], settings))
        found.append(Census(np.array(lines, float), costs, width, max(routers, default=0), tied, flops))
    return found


def value_bytes(settings: Settings) -> int:
    return 4 if settings.train.precision == "fp32" else 2


def _held(weights: list[Weight], block: Block, settings: Settings) -> Held:
    def count(chosen: list[Weight]) -> float:
        return sum(math.prod(weight.local_shape) for weight in chosen)

    learning, frozen = ([weight for weight in weights if weight.requires_grad == own] for own in (True, False))
    muons = [weight for weight in learning if weight.projection and settings.optimizer.name == "muon"]
    # Five rounds of two products with the matrix, and one of its smaller square.
    muon_flops = sum(5 * (4 * box.size + 2 * min(box.shape) ** 2) * min(box.shape) for w in muons for box in w.boxes)
    stored = count([weight for weight in frozen if weight.fp8])
    head = [block.weight] if isinstance(block, Head) and block.matmul.fp8 else []
    in_fp8 = count([weight for weight in weights if weight.fp8 or any(weight is own for own in head)])
    rounded = {part.weight for part in block.modules() if isinstance(part, Linear) and part.rounding} & {*learning}
    frozen_bytes = stored + value_bytes(settings) * (count(frozen) - stored)
    return Held(count(learning), frozen_bytes, count(muons), muon_flops, in_fp8, stored, count([*rounded]))


def _adapters_flops(linear: Linear) -> float:
    """Which the trainer's own count leaves out."""
    ranks = linear.adapter.down.local_shape[0] / linear.count if linear.adapter else 0
    return 6 * ranks * (linear.weight.local_shape[1] + linear.width)


def _left_by_rounding(linears: list[Linear], moes: list[MoE]) -> int:
    """The values of a row's rounded inputs, and of its experts' outputs, which are weighted afterwards."""
    visits = {part: moe.router.routing.chosen for moe in moes for part in moe.experts.modules()}
    rounding = (part for part in linears if part.rounding and part.rounding.scheme.inputs)
    outputs = sum(visits[last] * last.width for moe in moes if (last := moe.experts.last).rounding)
    return outputs + sum(visits.get(part, 1) * part.weight.local_shape[1] for part in rounding)


def _row(block: Block, learns: bool, settings: Settings) -> Row:
    span, size, parts = settings.data.seq_len, value_bytes(settings), list(block.modules())
    linears, repeats = [part for part in parts if isinstance(part, Linear)], getattr(block, "unroll", 1)
    fp8 = any(part.matmul.fp8 for part in linears)
    attention, scan = (
        repeats * sum(part.flops(span) for part in parts if isinstance(part, kind))
        for kind in (Attention | TileAttention, Mamba)
    )
    moes = [part for part in parts if isinstance(part, MoE)]
    experts = sum(moe.router.routing.chosen * flops_within(moe.experts, span) for moe in moes)
    head = block.flops(span) * isinstance(block, Head)
    dense = block.flops(span) - attention - scan - experts - head
    matmuls, mixing = (1.0, 1.0) if learns else (0.5, 0.3)

    operand = 1 if fp8 else size
    saves_operands = any(weight.requires_grad for weight in block.weights())
    rounds = 1.5 if any(part.rounding and part.rounding.scheme.inputs for part in linears) else 1.0
    adapts = 1.3 if any(part.adapter for part in linears) else 1.0  # an adapter reads inputs and gradients again
    kept, with_two = (block.kept(size, operand * saves_operands, tp) for tp in (1, 2))
    needed, recomputable = (learns * own for own in (kept if block.recomputes else (sum(kept), 0)))
    needed += learns * size * _left_by_rounding(linears, moes)
    entering = learns * (size * len(block.reads) * block.writes["hidden"] if block.recomputes else needed)
    across = sum(part.first.width + part.last.weight.local_shape[1] for part in parts if isinstance(part, Attention))
    across += sum(part.first.width for part in parts if isinstance(part, Mamba))
    return Row(
        fp8_flops=matmuls * dense * fp8,
        plain_flops=matmuls * dense * (not fp8) + sum(map(_adapters_flops, linears)),
        expert_flops=matmuls * experts,
        head_flops=matmuls * head,
        attention_flops=mixing * attention,
        scan_flops=mixing * scan,
        moved=rounds * adapts * sum(block.kept(size, operand, 1)) * (1 if learns else 0.4),
        needed=needed,
        recomputable=recomputable,
        gathered=learns * (with_two.recomputable - kept.recomputable),
        entering=entering,
        logits=len(block.weight.boxes[0].rows) * len(block.reads) if isinstance(block, Head) else 0,
        mixers=repeats * (sum(isinstance(part, Mixer) for part in parts) - len(moes)) * (1 if learns else 0.5),
        routers=len(moes) * (1 if learns else 0.5),
        across_cp=repeats * across * (2 if learns else 1),
        backward=learns,
    )
