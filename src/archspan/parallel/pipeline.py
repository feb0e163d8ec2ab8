"""The order in which a graph's stages run their forward and backward passes.

Each lane (the ranks at one position of one model's pipeline) has a fixed order of its own: 1F1B, or interleaved where
it holds several stages. A simulation merges those into one order for the whole job.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple


@dataclass(frozen=True)
class Node:
    """A stage, as far as scheduling cares."""

    model: str
    ranks: tuple[int, ...]
    blocks: int
    cost: float  # of a forward pass on one rank, in any unit
    learns: bool  # it, or something before it, needs gradients
    releases: bool = False  # whole weights and gradients last for one block's pass rather than for the step


@dataclass(frozen=True)
class Edge:
    """A named tensor of rows that one stage passes to a later one."""

    source: int
    target: int
    name: str
    width: int
    learns: bool


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # a model's stages are consecutive, and come before those that they feed
    edges: tuple[Edge, ...]


class Pass(NamedTuple):
    stage: int
    micro: int
    backward: bool


def order_passes(graph: Graph, micros: int, training: bool) -> list[Pass]:
    """Every pass, by the time at which it would end.

    A stage with nothing to learn is simulated with backward passes that take no time. They hold it back, so that its
    outputs don't pile up ahead of the stage that uses them.
    """
    lanes, before = _lane_orders(graph, micros)
    for edge in graph.edges:
        for micro in range(micros):
            before[Pass(edge.target, micro, False)].append(Pass(edge.source, micro, False))
            before[Pass(edge.source, micro, True)].append(Pass(edge.target, micro, True))
    for lane in lanes:
        for earlier, later in pairwise(lane):
            before[later].append(earlier)

    def duration(step: Pass) -> float:
        node = graph.nodes[step.stage]
        return node.cost * (2 * (training and node.learns) if step.backward else 1)

    ends = _simulate(graph, [step for lane in lanes for step in lane], before, duration)
    return [step for step in sorted(ends, key=ends.__getitem__) if duration(step) or not step.backward]


def balance(costs: Sequence[float], parts: int) -> list[range]:
    """Consecutive, non-empty parts whose costs are as even as they can be."""
    total = [0, *accumulate(costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
    for part in range(1, parts + 1):
        best = {
            stop: min((spread + (total[stop] - total[start]) ** 2, [*cuts, stop]) for start, (spread, cuts) in options)
            for stop in range(part, len(costs) + 1)
            if (options := [item for item in best.items() if item[0] < stop])
        }
    return [range(start, stop) for start, stop in pairwise(best[len(costs)][1])]


def warm_up(stages: int, micros: int, lanes: int, lanes_after: int) -> int:
    """The forward passes that a lane runs before they alternate with backward ones."""
    longest_round = -(-micros // max(1, micros // lanes))
    return lanes_after if stages == 1 else 2 * lanes_after + (stages - 1) * longest_round


def _lane_orders(graph: Graph, micros: int) -> tuple[list[list[Pass]], defaultdict[Pass, list[Pass]]]:
    """Each lane's own order, and the passes that must wait for another model's."""
    models: dict[str, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
    for stage, node in enumerate(graph.nodes):
        models[node.model].setdefault(node.ranks, []).append(stage)

    orders, before = [], defaultdict(list)
    in_flight: dict[int, int] = {}  # by stage: the most micro-batches between their forward and backward passes
    for name, lanes in reversed(models.items()):
        stages = sorted(stage for lane in lanes.values() for stage in lane)
        fed = {edge.target for edge in graph.edges if edge.source in stages and edge.target not in stages}
        ranks = {rank for lane in lanes for rank in lane}
        others = [(stage, node) for stage, node in enumerate(graph.nodes) if stage > stages[-1] and node.model != name]
        shared = {node.ranks for _, node in others if ranks.intersection(node.ranks)}
        lead = max((in_flight[stage] - (graph.nodes[stage].ranks in shared) for stage in fed), default=0)
        if len(shared) > 1 or (shared and len(lanes) > 1) or (fed and len(stages) > len(lanes)):
            # Its passes would stall several positions of a pipeline at once, so they go before and after it.
            lead = micros * len(stages)
            for stage, _ in others:
                before[Pass(stage, 0, False)].append(Pass(stages[-1], micros - 1, False))
                before[Pass(stages[-1], 0, True)].append(Pass(stage, micros - 1, True))
        for position, lane in enumerate(lanes.values()):
            orders.append(_lane_order(lane, micros, len(lanes), len(lanes) - 1 - position, lead))
            for stage in lane:
                in_flight[stage] = max(accumulate(1 - 2 * step.backward for step in orders[-1] if step.stage == stage))
    return orders, before


def _lane_order(stages: list[int], micros: int, lanes: int, lanes_after: int, lead: int) -> list[Pass]:
    # Micro-batches go through a lane's stages in rounds, each large enough to keep every lane busy.
    count = max(1, micros // lanes)
    rounds = [range(micros * index // count, micros * (index + 1) // count) for index in range(count)]
    forwards = [Pass(stage, micro, False) for turn in rounds for stage in stages for micro in turn]
    backwards = [Pass(stage, micro, True) for turn in rounds for stage in reversed(stages) for micro in turn]
    ahead = lead + warm_up(len(stages), micros, lanes, lanes_after)
    steady = [step for pair in zip(forwards[ahead:], backwards, strict=False) for step in pair]
    return forwards[:ahead] + steady + backwards[len(steady) // 2 :]


def _simulate(
    graph: Graph, passes: list[Pass], before: dict[Pass, list[Pass]], duration: Callable[[Pass], float]
) -> dict[Pass, float]:
    """When each pass ends, if it starts once those before it have ended and its ranks are free."""
    lanes = {node.ranks for node in graph.nodes}
    sharing = {lane: [other for other in lanes if not set(lane).isdisjoint(other)] for lane in lanes}
    after, waiting = defaultdict(list), {step: len(before[step]) for step in passes}
    for step in passes:
        for earlier in before[step]:
            after[earlier].append(step)

    ends: dict[Pass, float] = {}
    free = dict.fromkeys(lanes, 0.0)
    ready = sorted((0.0, step) for step in passes if not waiting[step])
    while ready:
        start, step = heapq.heappop(ready)
        lane = graph.nodes[step.stage].ranks
        ends[step] = free[lane] = max(start, *(free[other] for other in sharing[lane])) + duration(step)
        for later in after[step]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (max(ends[earlier] for earlier in before[later]), later))
    if len(ends) < len(passes):
        raise RuntimeError(f"The lanes' orders wait for each other in {graph}")
    return ends
