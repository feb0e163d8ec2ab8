"""What `submit`, `status` and `cancel` ask of Slurm. Nothing here needs its accounting."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from archspan.errors import InputError, RunError

ENDED = "BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT"


class Node(NamedTuple):
    cores: int
    gpus: int


def is_here() -> bool:
    return shutil.which("sbatch") is not None


@cache
def smallest_node(partition: str | None, with_gpus: bool) -> Node | None:
    """Of a partition, or of the default one. None where Slurm cannot be asked, as in a dry run on a laptop."""
    try:
        lines = [line.split("|") for line in _ask("sinfo", "-aeho", "%P|%c|%G", seconds=20).splitlines()]
    except RunError:
        return None
    wanted = (partition or "").split(",")
    own = [line for line in lines if (line[0].rstrip("*") in wanted if partition else line[0].endswith("*"))]
    if not own:
        known = ", ".join(dict.fromkeys(line[0].rstrip("*") for line in lines))
        raise InputError(f"cluster.partition = {partition!r} is none of this cluster's. Choose from {known}.")
    counts = (sum(map(int, re.findall(r"gpu(?::[^:,(]+)?:(\d+)", gres))) for *_, gres in own)
    nodes = [Node(int(line[1].rstrip("+")), count) for line, count in zip(own, counts, strict=True)]
    return min([node for node in nodes if node.gpus or not with_gpus] or nodes)


def check(script: Path, env: Mapping[str, str]) -> None:
    try:
        _ask("sbatch", "--test-only", script.name, cwd=script.parent, env=env)
    except RunError as error:
        raise InputError(f"Slurm would refuse {script}. Change [cluster]. {error}") from None


def queue(script: Path, after: Sequence[str], when: str, env: Mapping[str, str]) -> str:
    """Held, so that a pipeline starts whole or not at all. Returns the job's id."""
    kind = "afterok" if when == "finished" else "afternotok" if (when, len(after)) == ("gate_missed", 1) else "afterany"
    waits = [f"--dependency={':'.join([kind, *after])}", "--kill-on-invalid-dep=yes"] if after else []
    printed = _ask("sbatch", "--parsable", "--hold", *waits, script.name, cwd=script.parent, env=env)
    return printed.split()[-1].partition(";")[0]


def release(ids: Sequence[str]) -> None:
    _ask("scontrol", "release", ",".join(ids))


def cancel(ids: Sequence[str]) -> None:
    _ask("scancel", *ids)


class Seen(NamedTuple):
    state: str
    reason: str

    @property
    def ended(self) -> bool:
        return bool(re.fullmatch(ENDED, self.state))


def seen(folder: Path) -> dict[str, Seen]:
    """By id, the jobs of a submitted folder that Slurm still knows. It forgets one some minutes after its end."""
    lines = (line.split("|", 3) for line in _ask("squeue", "-aht", "all", "-o", "%i|%T|%r|%Z").splitlines())
    return {own[0]: Seen(*own[1:3]) for own in lines if len(own) == 4 and Path(own[3]).is_relative_to(folder)}


def _ask(*command: str, cwd: Path | None = None, env: Mapping[str, str] | None = None, seconds: float = 300) -> str:
    # These variables would filter what a command lists, or change its form.
    own = {
        key: value
        for key, value in (env or os.environ).items()
        if not key.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(command, cwd=cwd, env=own, capture_output=True, text=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} did not answer: {error}") from None
    if done.returncode:
        raise RunError(" ".join(done.stderr.split()) or f"{command[0]} ended with status {done.returncode}.")
    return done.stdout
