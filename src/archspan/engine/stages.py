"""Towers to a graph of stages, with buffers for the stages that this rank is in."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from archspan.engine.batch import Batch
from archspan.engine.tower import Tower
from archspan.kernels.fp8 import E4M3
from archspan.nn.block import Block
from archspan.parallel.buffer import Buffer, Holders
from archspan.parallel.group import Group
from archspan.parallel.pipeline import Edge, Graph, Node, balance
from archspan.parallel.weight import Weight
from archspan.parallel.world import World


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype  # that layers compute in
    state: torch.dtype | None = None  # of master weights and moments; None where nothing learns
    summed: torch.dtype | None = None  # of gradients
    vacant: bool = False  # a buffer has no memory until it is filled


@dataclass
class Stage:
    tower: Tower
    ranks: tuple[int, ...]
    blocks: Sequence[Block]
    cp: Group
    uses: list[list[Buffer]]  # by block; empty on other ranks
    owns: list[list[Buffer]]  # those that no earlier block uses, so their gradient is complete after this block's


class Stages:
    """Every rank declares every stage, which costs no memory, so that all derive the same graph."""

    def __init__(self, towers: Sequence[Tower], storage: Storage, span: int, world: World) -> None:
        """`span` is a typical document's length, for balancing."""
        self.storage = storage
        self.all = [stage for tower in towers for stage in _stages_of(tower, storage, span, world)]
        self.graph, self._differentiated = _graph_of(self.all, span)
        self.buffers = [buffer for stage in self.all for buffers in stage.owns for buffer in buffers]

    def flops(self, batch: Batch) -> float:
        """To train on it. A block that has no backward pass counts its forward pass alone."""
        return sum(batch.rows_within(stage.tower) * self._flops_of_a_row(stage, batch.span) for stage in self.all)

    def _flops_of_a_row(self, stage: Stage, span: float) -> float:
        return sum(block.flops(span) * (1 if block in self._differentiated else 0.5) for block in stage.blocks)


def _stages_of(tower: Tower, storage: Storage, span: int, world: World) -> list[Stage]:
    mesh = tower.mesh
    tp, cp = world.group("tp", mesh.tp_groups()), world.group("cp", mesh.cp_groups())
    blocks = tower.blocks(tp, world.group("ep", mesh.ep_groups()))
    cuts = balance([block.flops(span) for block in blocks], mesh.pp * mesh.vp)
    stages = [Stage(tower, mesh.lane(i % mesh.pp), blocks[c.start : c.stop], cp, [], []) for i, c in enumerate(cuts)]

    lanes: dict[Weight, set[int]] = defaultdict(set)
    for index, stage in enumerate(stages):
        for weight in (weight for block in stage.blocks for weight in block.weights()):
            weight.requires_grad_(weight.requires_grad and storage.state is not None)
            lanes[weight].add(index % mesh.pp)
    ties = {weight: tuple(sorted(used)) if len(used) > 1 else () for weight, used in lanes.items()}
    shards = world.group("shards", mesh.shard_groups())
    holders = {sliced: (shards, world.group("copies", mesh.copy_groups(sliced))) for sliced in (True, False)}
    if any(weight.expert for weight in lanes):
        experts = world.group("shards", mesh.expert_shard_groups()), world.group("copies", mesh.expert_copy_groups())
    tied = {tie: world.group("tie", mesh.tie_groups(list(tie)) if tie else []) for tie in sorted(set(ties.values()))}

    homes: dict[Weight, Buffer] = {}
    for stage in (stage for stage in stages if world.rank in stage.ranks):
        for block in stage.blocks:
            kinds = defaultdict(list)
            for weight in (weight for weight in block.weights() if weight not in homes):
                held = Holders(*(experts if weight.expert else holders[weight.sliced]), tied[ties[weight]])
                kinds[held, weight.projection, weight.requires_grad, weight.adjusted].append(weight)
            stage.owns.append([])
            for (held, *_), weights in kinds.items():
                stage.owns[-1].append(_buffer(weights, held, storage, mesh.releases, world.device))
                homes.update(dict.fromkeys(weights, stage.owns[-1][-1]))
            stage.uses.append(list(dict.fromkeys(homes[weight] for weight in block.weights())))
    return stages


def _buffer(weights: list[Weight], holders: Holders, storage: Storage, release: bool, device: torch.device) -> Buffer:
    if not weights[0].requires_grad:
        dtype = E4M3 if all(weight.fp8 for weight in weights) else storage.dtype
        buffer = Buffer(weights, holders, torch.float32 if weights[0].adjusted else dtype, None, None, release, device)
        if storage.vacant:
            buffer.vacate()
        return buffer
    for weight in weights:
        weight.register_post_accumulate_grad_hook(Weight.take_autograd_gradient)
    return Buffer(weights, holders, storage.dtype, storage.state, storage.summed, release, device)


def _graph_of(stages: Sequence[Stage], span: int) -> tuple[Graph, set[Block]]:
    """A stage that reads a name takes it from the last stage that wrote it. Also the blocks with a backward pass."""
    nodes, edges, differentiated = [], [], set()
    latest: dict[str, tuple[int, int, bool]] = {}  # by name: its stage, its width, and whether it needs a gradient
    for index, stage in enumerate(stages):
        stage_learns = False
        for block in stage.blocks:
            learns = any(weight.requires_grad for weight in block.weights())
            for name in block.reads:
                source, width, wanted = latest[name]
                learns |= wanted
                if source != index:
                    edges.append(Edge(source, index, name, width, wanted))
            latest |= {name: (index, width, learns) for name, width in block.writes.items()}
            stage_learns |= learns
            differentiated |= {block} if learns else set()
        cost = 1 + sum(block.flops(span) for block in stage.blocks) / len(stage.ranks)
        nodes.append(
            Node(stage.tower.name, stage.ranks, len(stage.blocks), cost, stage_learns, stage.tower.mesh.releases)
        )
    return Graph(tuple(nodes), tuple(dict.fromkeys(edges))), differentiated
