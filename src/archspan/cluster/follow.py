"""`archspan status` and `archspan cancel`: where a submitted folder's jobs stand. Free of torch."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from archspan.cluster import local, slurm
from archspan.errors import GateMissed, InputError, RunError
from archspan.lock import seems_held
from archspan.submission import Job, JobFiles, State, Submission, tail

ACTIVE = ("waiting", "running")
POLL_SECONDS = (0.5, 15.0)  # at first, and at most


class Standing(NamedTuple):
    job: Job
    state: State
    note: str


def standings(folder: Path, cancelling: bool = False) -> list[Standing]:
    """A job that ended without a word gets its state written here, from what the scheduler knows."""
    if (submission := Submission.read(folder)) is None:
        raise InputError(f"{folder} is not a submitted folder. Name the `out` that `archspan submit` was given.")
    files = {job.name: JobFiles(folder, job.name) for job in submission.jobs}
    open_jobs = [job for job in submission.jobs if files[job.name].last_state() in ACTIVE]
    seen = slurm.seen(folder) if open_jobs and submission.scheduler == "slurm" else {}
    driver_lives = bool(open_jobs) and submission.scheduler == "local" and local.is_running(folder)
    submitting = seems_held(folder)

    found: dict[str, Standing] = {}
    for job in submission.jobs:
        own, known = files[job.name], seen.get(job.id or "")
        state = own.last_state()  # after the scheduler was asked, so that a job which has just ended has said how
        to_come = job.id is None and submitting
        if state in ACTIVE and not (driver_lives or to_come) and (known is None or known.ended):
            ruled_out = not job.may_run([found[name].state for name in job.after])
            stopped = cancelling or job.id is None or (known.state == "CANCELLED" if known else state == "waiting")
            state = "skipped" if ruled_out and not cancelling else "cancelled" if stopped else "failed"
            with suppress(OSError):  # the folder may be another user's
                own.set_state(state, _WHY.get(known.state if known else "", _LOST) if state == "failed" else None)
        elif state in ACTIVE and known:
            state = "running" if known.state in ("RUNNING", "COMPLETING") else "waiting"
        found[job.name] = Standing(job, state, _note(job, state, own, known))
    return [*found.values()]


_LOST = "the job was killed, or its node was lost."
_WHY = {
    "TIMEOUT": "the job reached its time limit. Raise cluster.time, or for a run cluster.save_minutes.",
    "OUT_OF_MEMORY": "the job ran out of its node's memory. Ask for more in cluster.sbatch_args, such as --mem=0.",
}


def _note(job: Job, state: State, files: JobFiles, known: slurm.Seen | None) -> str:
    parts = [f"{key}={json.dumps(value)}" for key, value in files.point(job.swept).items()]
    if state in ("failed", "gate_missed", "refused"):
        parts.append(job.refusal or files.cause())
    elif state == "waiting" and known and known.reason != "None":
        parts.append(known.reason)
    elif job.verb == "train" and state != "skipped":
        with suppress(ValueError, IndexError):
            line = json.loads(tail(files.out / "metrics.jsonl").split("\n")[-2])
            parts.append(f"step {line['step']}, loss {line['loss'] or float('nan'):.4f}")
    return " ".join(parts)


def show(folder: Path, found: list[Standing] | None = None) -> dict[str, Any]:
    found, table = found or standings(folder), Table("job", "state", "id", box=None, pad_edge=False)
    table.add_column("", overflow="fold")
    for job, state, note in found:
        table.add_row(job.name, state.replace("_", " "), job.id or "", note)
    nothing = "No job has been queued here. A dry run only writes the scripts."
    Console(markup=False, highlight=False, emoji=False).print(table if found else nothing)
    jobs = [{"name": job.name, "state": state, "id": job.id, "note": note} for job, state, note in found]
    return {"out": str(folder), "jobs": jobs}


def await_end(folder: Path, cancelling: bool = False) -> dict[str, Any]:
    shown, pause, found = dict[str, State](), POLL_SECONDS[0], standings(folder, cancelling)
    while any(own.state in ACTIVE for own in found):
        for job, state, _ in (own for own in found if shown.get(own.job.name, "waiting") != own.state):
            shown[job.name], pause = state, POLL_SECONDS[0]
            print(f"{time.strftime('%X')} {job.name}: {state.replace('_', ' ')}", flush=True)
        time.sleep(pause := min(1.03 * pause, POLL_SECONDS[1]))
        with suppress(RunError):  # the controller may be away for a while
            found = standings(folder, cancelling)
    result = show(folder, found)
    if not cancelling:
        _require_success(folder, found, result)
    return result


def _require_success(folder: Path, found: list[Standing], result: dict[str, Any]) -> None:
    """One point is enough for a sweep, and a missed gate is no failure if a step was there for it."""
    succeeded = {job.step for job, state, _ in found if state == "finished"}
    answered = {name for job, *_ in found if job.when == "gate_missed" for name in job.after}
    for job, state, note in found:
        if state == "cancelled":
            raise RunError(f"{job.name} was cancelled. Submitting again carries on.")
        if state == "failed" and job.step not in succeeded:
            raise RunError(f"{job.name} failed: {note.removesuffix('.')}. See {JobFiles(folder, job.name).log}")
        if state == "gate_missed" and job.step not in succeeded and job.name not in answered:
            raise GateMissed(f"{job.name}: {note}", result)


def cancel(folder: Path) -> dict[str, Any]:
    """Returns once the jobs have ended. A run saves first."""
    ids = [job.id for job, state, _ in standings(folder) if state in ACTIVE and job.id]
    if ids and (submission := Submission.read(folder)):
        slurm.cancel(ids[::-1]) if submission.scheduler == "slurm" else local.cancel(ids[0])
    return await_end(folder, cancelling=True)
