"""Starts a job's ranks on this machine, passes signals on to them, and leaves none behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from archspan.config.load import as_table
from archspan.config.schema import Settings
from archspan.errors import InputError, RunError
from archspan.jobs.signals import STOP_SIGNALS, on_stop_signals


def spawn(work: str, settings: Settings, ranks: int) -> Any:
    """Runs the function named `module:function` on every rank, and returns rank 0's result."""
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="archspan-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps({"work": work, "settings": as_table(settings)}))
        command = [sys.executable, "-P", "-m", "archspan.jobs.worker", name]  # -P: no more is importable than here

        def pass_on(number: int) -> None:
            for worker in workers:
                worker.send_signal(number)

        try:
            with on_stop_signals(pass_on):
                for rank in range(ranks):
                    # In its own session, a rank gets Ctrl-C only from here. It ends when its stdin closes.
                    env = _environment(rank, ranks)
                    workers.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True))
                    if ranks > len(usable_cores()) and not torch.cuda.is_available():
                        _take_turns(workers[-1].pid)
                while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
                    time.sleep(0.05)
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.communicate()
        if any(statuses):
            raise _cause(statuses, folder / "failure.json")
        return json.loads((folder / "result.json").read_bytes())


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _take_turns(pid: int) -> None:
    """Or gloo's socket thread, when it wakes, takes the core from the thread whose lock it wants, and then spins."""
    with suppress(AttributeError, OSError):  # not every kernel has the policy
        if os.sched_getscheduler(pid) == os.SCHED_OTHER:  # one that the user chose stays
            os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))  # its threads inherit that


def _environment(rank: int, ranks: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"  # nothing listens beyond this machine
    defaults = {
        "OMP_NUM_THREADS": max(1, len(usable_cores()) // ranks),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}  # a plugin is found where the caller found it
    return {key: str(value) for key, value in (defaults | dict(os.environ) | place | path).items()}


def _cause(statuses: list[int | None], failure: Path) -> BaseException:
    for rank, status in enumerate(statuses):
        if status and status < 0 and not (-status == signal.SIGABRT and failure.exists()):  # NCCL aborts bystanders
            if -status in STOP_SIGNALS:
                return RunError(f"{signal.Signals(-status).name} ended the job before its work had begun.")
            hint = " The kernel does that when memory runs out." if -status == signal.SIGKILL else " See its log."
            return RunError(f"rank {rank} was killed by {signal.Signals(-status).name}.{hint}")
    if failure.exists():
        status, message = json.loads(failure.read_bytes())
        return (InputError if status == InputError.status else RunError)(message)
    rank = next(rank for rank, status in enumerate(statuses) if status)
    return RunError(f"rank {rank} exited with status {statuses[rank]}.")
