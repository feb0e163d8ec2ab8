"""One list of actions for the whole job, of which each rank runs its own subsequence.

Everything that involves several ranks stands at one place in the list, so the earliest action that is not yet done can
always proceed: no order of arrival can deadlock, even if every send blocks. Gathers, reductions and transfers only
start at their place. They are waited for when their result is needed, which is what hides them behind computation.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from archspan.parallel.pipeline import Edge, Graph, Pass, order_passes


class Action(NamedTuple):
    """Something that a stage's ranks do to one of its blocks.

    gather    start to make its weights whole
    forward   compute
    backward  compute
    release   free its whole weights
    reduce    start to sum its gradient onto the shards
    settle    complete that; after the last micro-batch, start the sum over copies

    And in calibration, where a block has memory only while its turn lasts:

    load      read its weights
    observe   compute, and drop the result
    solve     quantize it
    unload    free its weights
    """

    kind: Literal["gather", "forward", "backward", "release", "reduce", "settle", "load", "observe", "solve", "unload"]
    stage: int
    block: int
    micro: int

    def __str__(self) -> str:
        return f"{self.kind} of block {self.block} of stage {self.stage}, micro-batch {self.micro}"


class Transfer(NamedTuple):
    """An edge's rows go to its target, or their gradient goes back."""

    edge: Edge
    micro: int
    backward: bool

    def __str__(self) -> str:
        what, arrow = ("the gradient of ", "<-") if self.backward else ("", "->")
        ends = f"stage {self.edge.source} {arrow} {self.edge.target}"
        return f"transfer of {what}{self.edge.name}, {ends}, micro-batch {self.micro}"


def schedule(graph: Graph, micros: int, training: bool) -> list[Action | Transfer]:
    passes = order_passes(graph, micros, training)
    kept = [(stage, node) for stage, node in enumerate(graph.nodes) if not node.releases]
    actions: list[Action | Transfer] = [
        Action("gather", stage, block, 0) for stage, node in kept for block in range(node.blocks)
    ]
    unsettled: dict[int, Action] = {}  # by stage: a reduction that has the next block's computation to hide behind
    following = _following(graph, passes)
    for step in passes:
        actions += _blocks(graph, step, following.get(step), step.micro == micros - 1, unsettled)
        for edge in graph.edges:
            if step.stage == (edge.target if step.backward else edge.source) and (edge.learns or not step.backward):
                actions.append(Transfer(edge, step.micro, step.backward))
    return actions + list(unsettled.values())


def block_by_block(graph: Graph, micros: int, solved_first: bool) -> Iterator[Action | Transfer]:
    """All micro-batches go through a block before any goes on: through the solved block, or through the original."""
    for stage, node in enumerate(graph.nodes):
        for block in range(node.blocks):
            load, solve, unload = (Action(kind, stage, block, 0) for kind in ("load", "solve", "unload"))
            yield load
            if solved_first:
                yield from [*(Action("observe", stage, block, micro) for micro in range(micros)), solve]
            for micro in range(micros):
                yield Action("forward", stage, block, micro)
                if block == node.blocks - 1:
                    yield from (Transfer(edge, micro, False) for edge in graph.edges if edge.source == stage)
            yield from [unload] if solved_first else [solve, unload]


def participants(graph: Graph, action: Action | Transfer) -> tuple[int, ...]:
    if isinstance(action, Transfer):
        return graph.nodes[action.edge.source].ranks + graph.nodes[action.edge.target].ranks
    return graph.nodes[action.stage].ranks


def _visits(graph: Graph, step: Pass) -> list[tuple[int, int, int]]:
    blocks = range(graph.nodes[step.stage].blocks)
    return [(step.stage, block, step.micro) for block in (reversed(blocks) if step.backward else blocks)]


def _following(graph: Graph, passes: list[Pass]) -> dict[Pass, Pass]:
    """The next pass on the same ranks."""
    following, latest = {}, dict[tuple[int, ...], Pass]()
    for step in passes:
        lane = graph.nodes[step.stage].ranks
        if lane in latest:
            following[latest[lane]] = step
        latest[lane] = step
    return following


def _blocks(
    graph: Graph, step: Pass, following: Pass | None, last: bool, unsettled: dict[int, Action]
) -> Iterator[Action]:
    visits, release = _visits(graph, step), graph.nodes[step.stage].releases
    upcoming = [*visits[1:], _visits(graph, following)[0] if following else None]
    if release:
        yield Action("gather", *visits[0])
    for visit, ahead in zip(visits, upcoming, strict=True):
        stays = ahead is not None and ahead[:2] == visit[:2]
        if release and ahead and not stays:
            yield Action("gather", *ahead)
        yield Action("backward" if step.backward else "forward", *visit)
        if release and not stays:
            yield Action("release", *visit)
        if step.stage in unsettled:
            yield unsettled.pop(step.stage)
        if step.backward and (release or last):
            yield Action("reduce", *visit)
            unsettled[step.stage] = Action("settle", *visit)
