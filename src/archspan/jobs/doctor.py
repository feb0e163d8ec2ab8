"""`archspan doctor`: whether the launched ranks could train, and how fast they multiply and talk."""

import os
import platform
import shutil
import statistics
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from packaging.requirements import Requirement
from rich.console import Console

from archspan.config.schema import Settings
from archspan.errors import InputError, RunError
from archspan.jobs.launch import launch
from archspan.jobs.spawn import usable_cores
from archspan.jobs.transport import check_transport, network_in
from archspan.kernels.dispatch import is_hopper
from archspan.kernels.norm import normalized, rms_norm
from archspan.parallel.world import World

SIZES = {"cuda": (8192, 2**26, 20), "cpu": (512, 2**20, 3)}  # a matrix's side, the floats to reduce, repeats
SLOW = 0.8  # of the median GPU's rate
FEW_CORES = 2  # one starts kernels, and another loads data

Rank = dict[str, Any]  # its host, facts, tflops and problems


def doctor(settings: Settings) -> dict[str, Any]:
    return launch(settings, lambda *_: nullcontext(), _doctor_on_rank)


def _doctor_on_rank(settings: Settings, world: World, console: Console, _: None) -> dict[str, Any]:
    def show(name: str, text: object) -> None:
        console.print(f"{name:<17}{text}", markup=False, highlight=False, soft_wrap=True)

    world.doing = "examining its device"
    ranks = world.hosts.share(_examined(settings, world))
    rates, warnings = [rank["tflops"] for rank in ranks], list(outliers(ranks))
    show("ranks", f"{world.size} on {len({rank['host'] for rank in ranks})} host(s)")
    for name in dict.fromkeys(name for rank in ranks for name in rank["facts"]):
        show(name, ", ".join(dict.fromkeys(str(rank["facts"].get(name, "none")) for rank in ranks)))
    show("matmul", f"{statistics.median(rates):.4g} TFLOP/s, from {min(rates):.4g} to {max(rates):.4g}")
    for warning in warnings:
        show("warning", warning)
    world.hosts.share(None)  # the table is out before any rank ends the job
    if problems := dict.fromkeys(problem for rank in ranks for problem in rank["problems"]):
        raise RunError("\n".join(f"{_named(ranks, [p in rank['problems'] for rank in ranks])}: {p}" for p in problems))
    world.doing = "an all-reduce"
    network, bandwidth = _network(world, settings.allow_tcp), _bus_bandwidth(world) if world.size > 1 else None
    show("all-reduce", f"{bandwidth:.4g} GB/s of bus bandwidth, with the right sums" if bandwidth else "needs 2 ranks")
    return {"ranks": ranks, "warnings": warnings, "network": network, "bus_gb_s": bandwidth}


def outliers(ranks: list[Rank]) -> Iterator[str]:
    for name in dict.fromkeys(name for rank in ranks for name in rank["facts"]):
        values = [rank["facts"].get(name, "none") for rank in ranks]
        usual, *others = [value for value, _ in Counter(values).most_common()]
        for other in others:
            yield f"{_named(ranks, [value == other for value in values])}: {name} is {other}, and elsewhere {usual}."
    median = statistics.median_high(rank["tflops"] for rank in ranks)
    if any(slow := ["GPU" in rank["facts"] and rank["tflops"] < SLOW * median for rank in ranks]):
        yield f"{_named(ranks, slow)}: under {SLOW:.0%} of the median matmul rate. Every step waits for the slowest."
    if any(few := ["GPU" in rank["facts"] and rank["facts"]["cores per rank"] < FEW_CORES for rank in ranks]):
        yield f"{_named(ranks, few)}: too few cores to keep a GPU busy. Give srun --cpus-per-task=8 or more."


def _named(ranks: list[Rank], chosen: list[bool]) -> str:
    names = [f"rank {number} on {rank['host']}" for number, rank in enumerate(ranks) if chosen[number]]
    return "Every rank" if all(chosen) else ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def _examined(settings: Settings, world: World) -> Rank:
    host, device, (side, _, repeats) = platform.node(), world.device, SIZES[world.device.type]
    facts: dict[str, Any] = {name: _version(name) for name in ("archspan", "python", "torch", "transformers", "triton")}
    facts |= {"C compiler": shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang") or "none"}
    facts |= {"CUDA": torch.version.cuda or "none", "driver": _driver()}
    cores = usable_cores()
    sharing = sum(other == host and bool(theirs & cores) for other, theirs in world.hosts.share((host, cores)))
    facts["cores per rank"], problems = round(len(cores) / sharing, 1), list(_unsupported())
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        facts["GPU"] = f"{gpu.name} of {gpu.total_memory / 2**30:.0f} GiB"
        facts["FP8"] = "yes" if (gpu.major, gpu.minor) >= (8, 9) else "no"
        if facts["FP8"] == "no" and settings.train.precision == "fp8":
            problems.append(f"{gpu.name} has no FP8. Set train.precision=bf16.")
        if fault := _kernel_fault(device):
            problems.append(fault)
        else:
            facts |= {"Triton's RMSNorm": "right", "Hopper's kernels": "used" if is_hopper(device) else "not used"}
    elif facts["driver"] != "none" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        problems.append(
            f"torch, with CUDA {facts['CUDA']}, sees no GPU of driver {facts['driver']}. Install a CUDA build that the "
            'driver supports (CUDA 13 needs 580), or set CUDA_VISIBLE_DEVICES="" to train on CPU.'
        )
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    tflops = 2 * side**3 / _seconds(lambda: matrix @ matrix, repeats, device) / 1e12
    return {"host": host, "facts": facts, "tflops": tflops, "problems": problems}


def _version(name: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return platform.python_version() if name == "python" else metadata.version(name)
    return "none"


def _unsupported() -> Iterator[str]:
    """By the package's own metadata, and for Triton by torch's."""
    lines = [line for line in metadata.requires("torch") or () if Requirement(line).name == "triton"]
    with suppress(metadata.PackageNotFoundError):  # a bare copy of the code has none
        python = metadata.metadata("archspan")["Requires-Python"] or ""
        lines += [f"python{python}", *(metadata.requires("archspan") or ())]
    for need in map(Requirement, lines):
        found, applies = _version(need.name), need.marker is None or need.marker.evaluate({"extra": ""})
        if applies and (found == "none" or not need.specifier.contains(found, prereleases=True)):
            yield f"the version of {need.name} is {found}. Install {need.name}{need.specifier}."


def _driver() -> str:
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=60).split()[0]
    return "none"


def _kernel_fault(device: torch.device) -> str | None:
    x, weight = torch.randn(256, 1024, device=device).bfloat16(), torch.randn(1024, device=device).bfloat16()
    try:
        found = rms_norm(x, None, weight, 1e-6, False)[0].float()
    except Exception as error:  # of Triton, its compiler or the driver, each with classes of its own
        return f"Triton cannot run a kernel ({error}). It needs gcc, Python's headers and a writable cache."
    if not torch.allclose(found, normalized(x, weight, 1e-6), rtol=2e-2, atol=1e-3):
        return "a Triton kernel gives wrong values. Install the Triton that torch names, or leave this node out."
    return None


def _network(world: World, allow_tcp: bool) -> str | None:
    if world.device.type != "cuda" or world.size <= world.per_node:
        return None
    logs = Path(tempfile.gettempdir(), world.hosts.share(f"archspan-doctor-{uuid.uuid4().hex[:8]}")[0])
    logs.mkdir(exist_ok=True)
    try:
        check_transport(world, logs, allow_tcp)
    except InputError as error:
        raise RunError(str(error)) from None
    return network_in("".join(log.read_text(errors="replace") for log in logs.glob(f"nccl-{world.rank}.log")))


def _bus_bandwidth(world: World) -> float:
    """In GB/s, as nccl-tests counts it: each rank sends 2 (n - 1) / n times the buffer."""
    (_, floats, repeats), group, n = SIZES[world.device.type], world.devices, world.size
    values = torch.full((floats,), world.rank % 64 + 1.0, device=world.device)  # small, so that fp32 sums are exact
    group.sum(values)
    if not (values == sum(rank % 64 + 1 for rank in range(n))).all():
        raise RunError(f"An all-reduce gave rank {world.rank} on {platform.node()} wrong sums. Leave that node out.")
    values.zero_()
    seconds = max(world.hosts.share(_seconds(lambda: group.sum(values), repeats, world.device)))
    return 2 * (n - 1) / n * values.nbytes / seconds / 1e9


def _seconds(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Of one call. The first round warms up."""
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats
