"""What a job asks for: nodes, tasks, GPUs and cores."""

import math
from typing import NamedTuple

import torch

from archspan.cluster import slurm
from archspan.config.schema import Settings
from archspan.errors import InputError
from archspan.jobs.planning import described_gpu

ON_EVERY_GPU = ("train", "eval", "quantize", "generate", "doctor")
CPU_CORES = {"tokenize": 32, "export": 8, "report": 2, "generate": 2}  # the most that a task without a GPU has use for
USUAL_NODE = slurm.Node(cores=64, gpus=8)  # for a dry run where there is no Slurm


class Resources(NamedTuple):
    nodes: range
    tasks: int  # of a node
    gpus: int  # likewise
    cores: int | None  # of a task
    partition: str | None

    @property
    def rank_counts(self) -> list[int]:
        return [nodes * self.tasks for nodes in self.nodes]


def resources_of(verb: str, settings: Settings) -> Resources:
    cluster, generate = settings.cluster, settings.generate
    alone = verb not in (*ON_EVERY_GPU, "export") or (verb == "generate" and (generate.server or generate.prompt))
    ranks = 1 if alone else settings.ranks or (1 if verb == "export" else None)
    if cluster.scheduler == "local":
        return _here(ranks, settings)
    asks_a_server = verb == "generate" and generate.server and not generate.server_command
    with_gpus = verb in (*ON_EVERY_GPU, "run") and not asks_a_server and cluster.gpus_per_node != 0
    partition = cluster.partition if with_gpus else cluster.cpu_partition or cluster.partition
    node, gpu = slurm.smallest_node(partition, with_gpus), described_gpu(cluster)
    offered = node.gpus if node else gpu.per_node if gpu else USUAL_NODE.gpus
    each = (cluster.gpus_per_node or offered) if with_gpus else 0

    nodes, tasks = range(cluster.min_nodes or cluster.nodes, cluster.nodes + 1), max(1, each)
    if ranks:
        count = 1 if verb == "export" else min(ranks, max(cluster.nodes, math.ceil(ranks / (each or ranks))))
        if count > cluster.nodes and "nodes" in cluster.model_fields_set:
            raise InputError(f"ranks = {ranks} is more than cluster.nodes = {cluster.nodes} of {each} GPUs hold.")
        if ranks % count:
            raise InputError(
                f"ranks = {ranks} cannot be spread evenly over {count} nodes. Change it, or cluster.nodes."
            )
        nodes, tasks = range(nodes.start if count == cluster.nodes else count, count + 1), ranks // count
    gpus = each if verb == "run" or (alone and generate.server_command) else min(each, tasks)
    node = node or USUAL_NODE._replace(gpus=each)
    share = (
        node.cores * gpus // max(gpus, node.gpus) if gpus else min(node.cores, CPU_CORES.get(verb, node.cores) * tasks)
    )
    return Resources(nodes, tasks, gpus, max(1, (cluster.cpus_per_node or share) // tasks), partition)


def _here(ranks: int | None, settings: Settings) -> Resources:
    cluster, visible = settings.cluster, torch.cuda.device_count()
    if ranks is None and (cluster.nodes > 1 or (cluster.gpus_per_node or 0) > visible):
        raise InputError(
            f"[cluster] asks for more than this one machine with its {visible} GPU(s). "
            "Set cluster.scheduler=slurm, or set `ranks` to run so many processes here."
        )
    if cluster.container and cluster.runtime != "apptainer":
        raise InputError(
            "cluster.container needs Slurm for pyxis. Set cluster.container_runtime=apptainer, or unset it."
        )
    tasks = ranks or cluster.gpus_per_node or visible or 1
    return Resources(range(1, 2), tasks, min(tasks, visible), None, None)
