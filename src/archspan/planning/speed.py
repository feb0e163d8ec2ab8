"""The seconds of a step. Computation follows rates that were measured on an H200, as shares of a GPU's own figures.

Communication is worked out from bandwidths alone, and has never been compared with a cluster.
"""

from typing import NamedTuple

import numpy as np

from archspan.config.cluster import Gpu
from archspan.planning.work import Load, Work

MATMUL, GROUPED, ATTENTION, SCAN, MUON = 0.69, 0.545, 0.5, 0.05, 0.53  # of the peak FLOP/s
DIAGONAL = 230  # tokens that a document's attention costs beyond its length
MEMORY = 0.9  # of the bandwidth
TRIPS = 5  # that an activation's bytes make to and from memory, outside matmuls and attention
LOGIT_BYTES, DISPATCH_BYTES = 6, 12  # the latter for each value that goes to another rank's experts and back
STEP_SECONDS, KERNEL_SECONDS = 3e-3, 1.1e-4  # in which the GPU is not full: of a step, and of a mixer or a router
MIXER_SECONDS, ROUTER_SECONDS = 1e-3, 2e-3  # that the host takes to queue both passes; a mixer in FP8 takes twice
WIRE, LATENCY = 0.75, 2e-5  # the share of a link's bandwidth that a collective gets, and its seconds to start
CONTENTION = 0.1  # of a hidden collective's time, since it takes cores and bandwidth from what hides it


class Seconds(NamedTuple):
    compute: float  # of the busiest rank
    communication: float  # that computation doesn't hide
    bubble: float  # in which the pipeline fills and drains


def seconds_of(work: Work, gpu: Gpu) -> tuple[Seconds, int]:
    """Also the first rank that is so busy."""
    found = []
    for loads in work.by_ranks():
        parts = [_of_lanes(load, work, gpu) for load in loads]
        seconds = Seconds(*np.sum([own[:, own.sum(0).argmax()] for own in parts], 0).tolist())
        found.append((seconds, loads[-1].mesh.lane(int(parts[-1].sum(0).argmax()))[0]))
    slowest, rank = max(found, key=lambda pair: sum(pair[0]))
    lead_in = sum(sum(own) for own, _ in found) - sum(slowest)  # the others' first and last micro-batch
    return slowest._replace(bubble=slowest.bubble + lead_in / work.micros), rank


def _of_lanes(load: Load, work: Work, gpu: Gpu) -> np.ndarray:
    """[the fields of `Seconds`, positions of the pipeline]"""
    mesh, filled = load.mesh, work.share / min(work.share, work.choice.micro_batch)  # the last one may be short
    one_pass, talking = _pass(load, work, gpu), _within_a_pass(load, work, gpu)
    sharding = _sharding(load, work, gpu)
    if mesh.releases:
        exposed = work.micros * np.maximum(CONTENTION * sharding, sharding - one_pass)
    else:
        exposed = np.maximum(CONTENTION * sharding, sharding - one_pass)
    crossing = work.rows(load) * load.census.width * work.sizes[0] / _link(gpu, mesh.size) + LATENCY
    # Fewer micro-batches than positions cannot fill them, however they are interleaved.
    idle = max((mesh.pp - 1) / mesh.vp, mesh.pp - work.micros + (work.micros - 1) / mesh.vp)
    bubble = idle * (one_pass + talking).mean() + (mesh.pp - 1) * 2 * crossing
    exposed = exposed + CONTENTION * 2 * crossing * work.micros * mesh.vp * (mesh.pp > 1)
    compute = filled * one_pass + _update(load, work, gpu)
    return np.array([compute, filled * talking + exposed, np.full(mesh.pp, bubble)])


def _pass(load: Load, work: Work, gpu: Gpu) -> np.ndarray:
    """A micro-batch, forward and backward."""
    (size, summed, _), row, own, choice = work.sizes, load.lanes.sums.row, load.own, work.choice
    plain, bandwidth = gpu.bf16_tflops * 1e12 / (1 if size == 2 else 16), MEMORY * gpu.memory_gb_s * 1e9
    fp8 = (gpu.fp8_tflops or gpu.bf16_tflops) * 1e12
    shares, of_experts = work.shares, fp8 if own.in_fp8.any() else plain
    rows = work.rows(load) * (shares.in_images if load.is_encoder else 1)
    attended = 1 if load.is_encoder else shares.attended
    head = rows * row.head_flops * shares.learned / MATMUL / (fp8 if work.fp8_head else plain)
    arithmetic = head + rows * (row.fp8_flops / fp8 + row.plain_flops / plain) / MATMUL
    arithmetic += rows * row.expert_flops / of_experts / GROUPED
    weights = 2 * (size * own.learning + own.frozen - (size - 1) * (own.in_fp8 - own.stored_in_fp8))
    matmuls = np.hypot(arithmetic, weights / bandwidth) + 2 * summed * own.learning / bandwidth
    attended += DIAGONAL / work.settings.data.seq_len
    mixing = rows * (attended * row.attention_flops / ATTENTION + row.scan_flops / SCAN) / plain
    moved = TRIPS * (row.moved + (load.mesh.tp - 1) * row.gathered)
    moved += DISPATCH_BYTES * row.routers * load.census.width * _destinations(load) * (load.mesh.ep > 1)
    layers = matmuls + mixing + rows * moved / bandwidth + KERNEL_SECONDS * (row.mixers + row.routers)

    learns = row.backward > 0
    again = {"none": 0.0, "selective": 0.2 * rows * moved / bandwidth, "full": 0.0}[choice.recompute]
    host = MIXER_SECONDS * (1 + own.in_fp8.any()) * row.mixers + ROUTER_SECONDS * row.routers
    if choice.recompute == "full":
        again, host = (layers - head) * np.where(own.learning > own.frozen, 0.32, 0.43), host * (1 + learns / 3)
    host = host * (1 if load is work.loads[-1] else 0.5)  # another tower's kernels hide some of it
    uncopied = 2 if load.mesh.releases else 2 - choice.fp8_copies
    casts = (
        own.in_fp8 * (0, 2, 6)[uncopied]
        + (own.rounded * 2 * size + (2 * size + 3 * summed) * own.learning) * load.mesh.releases
    )
    device = layers + learns * again + (rows * row.logits * shares.learned * LOGIT_BYTES + casts) / bandwidth
    return np.maximum(device + (load.mesh.ep > 1) * ROUTER_SECONDS / 2 * row.routers, host)


def _update(load: Load, work: Work, gpu: Gpu) -> np.ndarray:
    (size, summed, state), shard = work.sizes, load.shard
    moved = shard.learning * (6 * state + 2 * summed + size * (state != size))
    moved += (load.own.in_fp8 - load.own.stored_in_fp8) * (2 * size + work.choice.fp8_copies)
    return (
        STEP_SECONDS * (load is work.loads[-1])
        + moved / (MEMORY * gpu.memory_gb_s * 1e9)
        + shard.muon_flops / (MUON * gpu.bf16_tflops * 1e12)
    )


def _within_a_pass(load: Load, work: Work, gpu: Gpu) -> np.ndarray:
    """The collectives of tp, cp and ep, for which a micro-batch waits."""
    mesh, row, size, rows = load.mesh, load.lanes.sums.row, work.sizes[0], work.rows(load)
    hidden, seconds = rows * load.census.width * size, np.zeros(mesh.pp)
    if mesh.tp > 1:
        seconds += 4 * (row.mixers - row.routers + 0.5) * ((mesh.tp - 1) * hidden / _link(gpu, mesh.tp) + LATENCY)
    if mesh.cp > 1:
        sent = rows * size * row.across_cp * (1 - 1 / mesh.cp)
        seconds += sent / _link(gpu, mesh.tp * mesh.cp) + 4 * row.mixers * LATENCY
    if mesh.ep > 1:
        others = _destinations(load) * (1 - 1 / mesh.ep)
        sent = (3 if load.own.in_fp8.any() else 4) * others * hidden
        seconds += row.routers * (sent / _link(gpu, mesh.ep) + 8 * LATENCY)
    return seconds * {"none": 1.0, "selective": 1.1, "full": 1.5}[work.choice.recompute]


def _destinations(load: Load) -> float:
    """The ranks that a row goes to for its experts."""
    return load.mesh.ep * (1 - (1 - 1 / load.mesh.ep) ** load.census.chosen)


def _sharding(load: Load, work: Work, gpu: Gpu) -> np.ndarray:
    """Gathering the weights and summing their gradients, once."""
    mesh, (size, summed, _), own, shard = load.mesh, work.sizes, load.own, load.shard
    holders, domain = mesh.dp * mesh.cp, gpu.domain or gpu.per_node
    shards, gathers = mesh.shards or holders, 1 + mesh.releases
    sent = (gathers * size + summed) * (own.learning - shard.learning) + 2 * mesh.releases * (own.frozen - shard.frozen)
    # A ring enters each node once, so its members there share their cards. Those of an expert's ring lie ep apart.
    apart = max(mesh.tp, mesh.ep)
    ring = min(_link(gpu, 1), _link(gpu, shards * mesh.tp) * max(1, domain // apart))
    copies = 2 * summed * shard.learning * (1 - shards / holders) / _link(gpu, holders * mesh.tp)
    steps = (gathers + 1) * load.lanes.sums.row.mixers * LATENCY * (shards - 1) / 8
    return sent / ring + steps + copies / (work.micros if mesh.releases else 1)


def _link(gpu: Gpu, span: int) -> float:
    """The bytes a second that a rank sends, among so many neighbours."""
    return WIRE * 1e9 * (gpu.link_gb_s if span <= (gpu.domain or gpu.per_node) else gpu.network_gb_s)
