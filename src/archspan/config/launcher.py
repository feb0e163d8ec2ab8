"""What torchrun or srun says about this process."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LaunchedRank:
    number: int
    ranks: int
    local: int
    per_node: int


def launched_rank() -> LaunchedRank | None:
    """`None` for a process on its own, which an sbatch script's or salloc's shell is too."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, ranks = int(env["RANK"]), int(env["WORLD_SIZE"])
        return LaunchedRank(rank, ranks, int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", ranks)))
    # One task that has several GPUs to itself starts its own ranks.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        ranks = int(env["SLURM_STEP_NUM_TASKS"])
        per_node = -(-ranks // int(env["SLURM_STEP_NUM_NODES"]))
        return LaunchedRank(int(env["SLURM_PROCID"]), ranks, int(env["SLURM_LOCALID"]), per_node)
    return None
