"""Finds out how NCCL crosses nodes, because it falls back to TCP without a word."""

import logging
import os
import re
from pathlib import Path

from archspan.errors import InputError
from archspan.parallel.world import World

log = logging.getLogger(__name__)

ADAPTERS = Path("/sys/class/infiniband")  # EFA's are listed here too


def check_transport(world: World, logs: Path, allow_tcp: bool) -> None:
    """Call this before any other use of NCCL, which tells only its log, and reads its settings once."""
    if world.device.type != "cuda" or world.size <= world.per_node:
        return
    path = logs / f"nccl-{world.rank}.log"
    os.environ["NCCL_DEBUG_FILE"] = str(path).replace("%", "%%")
    if os.environ.get("NCCL_DEBUG", "").upper() not in ("INFO", "TRACE"):
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET")
    world.everyone("transfers")
    found = network_in(path.read_text(errors="replace") if path.exists() else ""), active_adapters(ADAPTERS)
    log.info("NCCL's network between nodes: %s.", judge(world.hosts.share(found), allow_tcp, logs))


def network_in(nccl_log: str) -> str:
    return "".join(re.findall(r"Using network (.+)", nccl_log)[-1:]).strip() or "unknown"


def active_adapters(folder: Path) -> list[str]:
    return sorted({port.parents[2].name for port in folder.glob("*/ports/*/state") if "ACTIVE" in port.read_text()})


def judge(ranks: list[tuple[str, list[str]]], allow_tcp: bool, logs: Path) -> str:
    """The networks in use, from each rank's network and adapters."""
    for rank, (network, adapters) in enumerate(ranks):
        if network == "Socket" and adapters and not allow_tcp:
            raise InputError(
                f"NCCL uses TCP on rank {rank}, although its node has {', '.join(adapters)}. "
                f"{logs}/nccl-{rank}.log says why; on EFA it needs the aws-ofi-nccl plugin. "
                "To train over TCP anyway, set allow_tcp=true."
            )
    return ", ".join(sorted({"TCP" if network == "Socket" else network for network, _ in ranks}))
