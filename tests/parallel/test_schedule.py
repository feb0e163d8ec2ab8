"""Properties of the list of actions, for graphs drawn at random. No rank is started."""

from collections import Counter, deque
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archspan.parallel.mesh import Mesh
from archspan.parallel.pipeline import Edge, Graph, Node, Pass, balance, order_passes
from archspan.parallel.schedule import Action, Transfer, participants, schedule


def chain(name, mesh, first_stage, costs, learns=True, blocks=2):
    count = mesh.pp * mesh.vp
    nodes = [Node(name, mesh.lane(index % mesh.pp), blocks, costs[index], learns, mesh.full) for index in range(count)]
    return nodes, [Edge(a, b, "hidden", 8, learns) for a, b in pairwise(range(first_stage, first_stage + count))]


def pipeline(pp, vp=1, **options):
    return Graph(*map(tuple, chain("language", Mesh(pp=pp, vp=vp, **options), 0, [1] * pp * vp)))


@st.composite
def graphs(draw):
    """Up to three feeders, whose ranks may overlap anyone's, into any stage of a later model."""
    nodes, edges, outputs, count = [], [], [], draw(st.integers(1, 4))
    for index in range(count):
        pp, main = draw(st.integers(1, 4)), index == count - 1
        vp = draw(st.integers(1, 3)) if pp > 1 else 1
        mesh = Mesh(pp=pp, dp=draw(st.integers(1, 3)), vp=vp, first=draw(st.integers(0, 8)), full=draw(st.booleans()))
        costs = draw(st.lists(st.integers(1, 9), min_size=pp * vp, max_size=pp * vp))
        taken = [output for output in outputs if main or draw(st.booleans())]
        learns = main or draw(st.booleans()) or any(nodes[output].learns for output in taken)
        own, inner = chain(f"model {index}", mesh, len(nodes), costs, learns, draw(st.integers(1, 3)))
        for output in taken:
            target = len(nodes) + draw(st.integers(0, len(own) - 1))
            edges.append(Edge(output, target, f"output {output}", 8, nodes[output].learns))
        nodes, edges = nodes + own, edges + inner
        outputs.append(len(nodes) - 1)
    return Graph(tuple(nodes), tuple(edges))


def stuck(graph, lists):
    """What is left when every action blocks until all of its ranks have reached it."""
    queues = {rank: deque(actions) for rank, actions in lists.items()}
    moved = True
    while moved:
        moved = False
        for queue in queues.values():
            while queue and all(queues[r] and queues[r][0] == queue[0] for r in participants(graph, queue[0])):
                for rank in set(participants(graph, queue[0])):
                    queues[rank].popleft()
                moved = True
    return {rank: queue[0] for rank, queue in queues.items() if queue}


def lists_by_rank(graph, actions):
    ranks = {rank for node in graph.nodes for rank in node.ranks}
    return {rank: [action for action in actions if rank in participants(graph, action)] for rank in ranks}


@settings(max_examples=150)
@given(graphs(), st.integers(1, 9), st.booleans())
def test_no_list_deadlocks_or_uses_what_is_not_there_yet(graph, micros, training):
    actions = schedule(graph, micros, training)
    assert not stuck(graph, lists_by_rank(graph, actions))

    done, whole, reducing = set(), set(), set()
    for action in actions:
        if isinstance(action, Transfer):
            edge, last = action.edge, graph.nodes[action.edge.source].blocks - 1
            sender = ("backward", edge.target, 0) if action.backward else ("forward", edge.source, last)
            assert Action(*sender, action.micro) in done
        else:
            kind, stage, block, micro = action
            if kind == "forward":
                assert block == 0 or Action(kind, stage, block - 1, micro) in done
                assert all(Transfer(edge, micro, False) in done for edge in graph.edges if edge.target == stage)
            if kind == "backward":
                last = block == graph.nodes[stage].blocks - 1
                assert Action(*(("forward", stage, block) if last else (kind, stage, block + 1)), micro) in done
                assert all(Transfer(e, micro, True) in done for e in graph.edges if e.source == stage and e.learns)
            assert kind not in ("forward", "backward") or (stage, block) in whole
            if kind == "reduce" or (kind == "backward" and not graph.nodes[stage].releases):
                assert (stage, block) not in reducing  # a released gradient is a new tensor for each micro-batch
            {"gather": whole.add, "release": whole.remove, "reduce": reducing.add, "settle": reducing.remove}.get(
                kind, len
            )((stage, block))
        done.add(action)

    assert not reducing
    assert not any(graph.nodes[stage].releases for stage, _ in whole)
    counts = Counter(action[:3] for action in actions if isinstance(action, Action))
    for stage, node in enumerate(graph.nodes):
        for block in range(node.blocks):
            learns = training and node.learns
            assert counts["forward", stage, block] == micros
            assert counts["backward", stage, block] == micros * learns
            assert counts["reduce", stage, block] == (micros if node.releases else 1) * learns


def test_the_check_finds_ranks_that_both_send_first():
    graph = pipeline(2)
    lists = lists_by_rank(graph, schedule(graph, 4, True))
    a, b = [index for index, action in enumerate(lists[1]) if isinstance(action, Transfer)][1:3]
    lists[1][a], lists[1][b] = lists[1][b], lists[1][a]
    assert stuck(graph, lists)


@pytest.mark.parametrize(("pp", "vp", "micros"), [(4, 1, 8), (4, 1, 2), (2, 2, 4), (4, 2, 8), (4, 3, 12), (3, 2, 9)])
def test_the_bubble_is_the_textbook_one(pp, vp, micros):
    free, ends = [0] * pp, {}
    for step in order_passes(pipeline(pp, vp), micros, True):
        source = step._replace(stage=step.stage + (1 if step.backward else -1))
        ends[step] = free[step.stage % pp] = max(free[step.stage % pp], ends.get(source, 0)) + 1 + step.backward
    assert max(free) == 3 * (micros * vp + pp - 1)


def test_a_stage_holds_only_as_many_micro_batches_as_there_are_stages_left():
    passes = order_passes(pipeline(4), 16, True)
    held = [max(accumulate(1 - 2 * step.backward for step in passes if step.stage == stage)) for stage in range(4)]
    assert held == [4, 3, 2, 1]


def test_a_frozen_feeder_does_not_run_far_ahead():
    teacher, (nodes, edges) = Node("teacher", (9,), 1, 0.01, False), chain("language", Mesh(pp=2), 1, [1, 1])
    passes = order_passes(Graph((teacher, *nodes), (Edge(0, 2, "states", 8, False), *edges)), 20, True)
    assert max(accumulate((step.stage == 0) - (step[::2] == (2, False)) for step in passes)) <= 3


def test_a_feeder_across_a_pipeline_runs_before_and_after_it():
    vision, (nodes, edges) = Node("vision", (0, 1), 1, 1, True), chain("language", Mesh(pp=2), 1, [1, 1])
    passes = order_passes(Graph((vision, *nodes), (Edge(0, 1, "images", 8, True), *edges)), 3, True)
    assert passes[:3] + passes[-3:] == [Pass(0, micro, backward) for backward in (False, True) for micro in range(3)]


@pytest.mark.parametrize("full", [False, True])
def test_communication_starts_a_block_before_it_is_needed(full):
    graph = Graph(tuple(chain("language", Mesh(dp=2, full=full), 0, [1], blocks=4)[0]), ())
    actions = schedule(graph, 2, True)
    for block in (1, 2, 3):
        assert actions.index(Action("gather", 0, block, 0)) < actions.index(Action("forward", 0, block - 1, 0))
        reduce, backward, settle = ("reduce", 0, block, 1), ("backward", 0, block - 1, 1), ("settle", 0, block, 1)
        assert actions.index(reduce) < actions.index(backward) < actions.index(settle)


def test_the_head_counts_when_layers_are_shared_out():
    assert list(map(len, balance([0, *[1] * 7, 3], 2))) == [6, 3]
    assert list(map(len, balance([0, *[1] * 7, 1], 4))) == [3, 2, 2, 2]
    assert list(map(len, balance([0, 1, 1, 50], 2))) == [3, 1]


def test_tensor_parallel_ranks_are_neighbours_and_a_node_shards_its_own():
    mesh = Mesh(pp=2, dp=4, tp=2, shards=2)
    assert mesh.tp_groups() == [[rank, rank + 1] for rank in range(0, 16, 2)]
    assert mesh.shard_groups()[:4] == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert mesh.copy_groups(sliced=True)[:2] == [[0, 4], [1, 5]]
    assert mesh.copy_groups(sliced=False)[:2] == [[0, 1, 4, 5], [2, 3, 6, 7]]
