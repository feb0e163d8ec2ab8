"""The bytes that PyTorch has allocated on the fullest rank, at the peak of a step."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from archspan.nn.head import CHUNK_LOGITS
from archspan.parallel.pipeline import warm_up
from archspan.planning.work import Load, Work

GIB = 2**30
OWN = 1.2 * GIB  # CUDA's context and the loaded kernels
COMMUNICATOR = 0.4 * GIB  # NCCL's buffers, estimated
SLACK = 1.025  # for the allocator's fragments, and this estimate's error
UNEVEN = 1.3  # what an expert-parallel rank's activations come to while untrained routers favour its experts


class Memory(NamedTuple):
    weights: float  # with their FP8 or quantized copies
    gradients: float
    optimizer: float
    activations: float
    working: float  # logits, and what lasts for one block's pass


@lru_cache(16)
def memory_of(work: Work) -> tuple[Memory, int]:
    """Also the first rank that holds so much."""
    found = []
    for loads in work.by_ranks():
        parts = [_of_lanes(load, work) for load in loads]
        fullest = np.array([own[:, own.sum(0).argmax()] for own in parts])
        # Towers take turns, so only one has working memory at a time.
        memory = Memory(*fullest.sum(0).tolist())._replace(working=fullest[:, -1].max().item())
        found.append((memory, loads[-1].mesh.lane(int(parts[-1].sum(0).argmax()))[0]))
    return max(found, key=lambda pair: sum(pair[0]))


def room_needed(memory: Memory, work: Work) -> float:
    """With all that PyTorch doesn't count."""
    mesh = work.loads[-1].mesh
    sizes = mesh.tp, mesh.cp, mesh.ep, mesh.dp * mesh.cp, mesh.dp * mesh.cp * mesh.tp, mesh.size
    uneven = memory.activations * (UNEVEN - 1) * (mesh.ep > 1)
    return SLACK * sum(memory) + uneven + OWN + COMMUNICATOR * sum(size > 1 for size in sizes)


def _of_lanes(load: Load, work: Work) -> np.ndarray:
    """[the fields of `Memory`, positions of the pipeline]"""
    (size, summed, state), mesh, choice = work.sizes, load.mesh, work.choice
    row, largest, rows = load.lanes.sums.row, load.lanes.largest.row, work.rows(load)
    held = load.shard if mesh.releases else load.own
    weights = size * (held.learning + held.rounded * 1.125) + held.frozen
    gradients = summed * held.learning
    optimizer = state * ((2 + (state != size)) * load.shard.learning - load.shard.without_square)
    passing = (choice.fp8_copies < 2) * load.block.in_fp8 / 2  # a matrix that is cast for one use
    if mesh.releases:  # a block's weights and gradients, and its neighbour's
        both = ((size + summed) * own.learning + own.frozen for own in (load.block, load.usual))
        passing = sum(both) + 2 * load.block.in_fp8
    else:
        weights = weights + choice.fp8_copies * held.in_fp8 - min(1, choice.fp8_copies) * held.stored_in_fp8

    everything = row.needed + row.recomputable + (mesh.tp - 1) * row.gathered
    kept = {"none": everything, "selective": row.needed, "full": row.entering}[choice.recompute]
    given = size * load.census.width * (load is not work.loads[-1])  # what it passes on waits too
    activations = rows * (kept + given) * _in_flight(load, work)

    remade = largest.recomputable + (mesh.tp - 1) * largest.gathered
    again = {"none": 0, "selective": remade, "full": remade + largest.needed}[choice.recompute]
    layer = rows * (again + np.where(row.backward > 0, 0.6, 2) * largest.moved)
    logits = rows * largest.logits
    chunk = logits / np.maximum(1, np.ceil(logits / CHUNK_LOGITS["cuda"]))
    per_logit = size + work.fp8_head
    head = chunk * per_logit + (logits > 0) * rows * mesh.tp * 3 * size * load.census.width
    return np.array([weights, gradients, optimizer, activations, np.maximum(layer, head) + passing])


def _in_flight(load: Load, work: Work) -> np.ndarray:
    """The micro-batches between their forward and backward passes, each through all of a rank's layers."""
    mesh, main = load.mesh, work.loads[-1].mesh
    passes = _started(mesh.pp, mesh.vp, work.micros)
    if mesh is not main:
        beside_a_pipeline = mesh.first == main.first and mesh.pp * main.pp > 1
        passes = passes + (work.micros if beside_a_pipeline else main.pp * (mesh.first != main.first))
    return np.minimum(work.micros, passes / mesh.vp)


@cache
def _started(pp: int, vp: int, micros: int) -> np.ndarray:
    return np.array([1 + warm_up(vp, micros, pp, after) for after in reversed(range(pp))])
