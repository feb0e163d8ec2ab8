"""How ranks find each other and their devices."""

import logging
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist

from archspan.config.launcher import LaunchedRank
from archspan.errors import InputError, RunError
from archspan.parallel.world import NEVER, World

log = logging.getLogger(__name__)


def choose_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # so that fragments don't end a run
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.cuda.reset_peak_memory_stats(device)
    return device


@contextmanager
def joined(rank: LaunchedRank, store: dist.Store | None, timeout: float) -> Iterator[tuple[World, dist.Store]]:
    """The world of this job's ranks, and a store of its own. A process group that the caller made is used as it is."""
    made_here = not dist.is_initialized()
    if store is None:
        store = (
            _launcher_store(*_address(), rank.number, timeout)
            if made_here
            else dist.distributed_c10d._get_default_store()
        )
    # One process may run several jobs, and torchrun's store outlives a restart.
    attempt = f"archspan/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix = f"{attempt}/{store.add(f'{attempt}/jobs of {rank.number}', 1)}"
    if made_here:
        own = dist.PrefixStore(prefix, store)
        _wait_for_everyone(own, rank, timeout)
        dist.init_process_group("gloo", store=own, rank=rank.number, world_size=rank.ranks, timeout=NEVER)
    world = World(choose_device(rank.local), rank.number, rank.ranks, rank.per_node)
    if world.device.type == "cuda":
        _allow_shared_gpus(world)
    # A connection of its own, so that the watch is heard while the main thread waits on the store.
    yield world, dist.PrefixStore(f"{prefix}/watch", cast(Any, store).clone())  # torch's stubs lack the method
    if made_here:
        dist.destroy_process_group()


@cache
def _launcher_store(host: str, port: int, rank: int, timeout: float) -> dist.Store:
    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return dist.TCPStore(
            host, port, is_master=serves, timeout=timedelta(seconds=timeout), wait_for_workers=False, multi_tenant=True
        )
    except RuntimeError as error:
        raise RunError(f"The ranks cannot meet at MASTER_ADDR={host} MASTER_PORT={port}: {error}") from None


def _address() -> tuple[str, int]:
    env = os.environ
    if "SLURM_STEP_NODELIST" not in env and not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
        raise InputError("RANK and WORLD_SIZE are set, but MASTER_ADDR and MASTER_PORT are not. Set them too.")
    # Below the kernel's ephemeral ports, and different for the steps that can share a node.
    port = env.get("MASTER_PORT") or 20000 + (int(env["SLURM_JOB_ID"]) * 61 + int(env["SLURM_STEP_ID"])) % 12000
    return env.get("MASTER_ADDR") or _first_node_address(env["SLURM_STEP_NODELIST"]), int(port)


def _first_node_address(nodes: str) -> str:
    """A node's name need not resolve, but its `NodeAddr` does."""
    try:
        name = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
        return re.findall(r"NodeAddr=(\S+)", subprocess.check_output(["scontrol", "show", "node", name], text=True))[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"scontrol cannot name the first node ({error}). Set MASTER_ADDR to its address.") from None


def _wait_for_everyone(store: dist.Store, rank: LaunchedRank, timeout: float) -> None:
    store.set(f"arrived/{rank.number}", "")
    store.add("arrivals", 1)
    deadline = time.monotonic() + timeout
    while store.add("arrivals", 0) < rank.ranks:
        if time.monotonic() > deadline:
            missing = [number for number in range(rank.ranks) if not store.check([f"arrived/{number}"])]
            raise RunError(f"Ranks {missing} did not start within timeout_minutes = {timeout / 60:g}.")
        time.sleep(0.02)


def _allow_shared_gpus(world: World) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    gpus = world.hosts.share((socket.gethostname(), str(torch.cuda.get_device_properties(world.device).uuid)))
    if len(set(gpus)) < len(gpus):
        if len({host for host, _ in gpus}) > 1:
            raise InputError(f"{len(gpus)} ranks have only {len(set(gpus))} GPUs. Start one rank for each GPU.")
        os.environ.update(NCCL_HOSTID=f"rank{world.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        log.warning("%d ranks share %d GPU(s). That tests a layout, but is slow.", len(gpus), len(set(gpus)))
