"""What becomes of each job, given what its folder holds from earlier submissions."""

from pathlib import Path
from typing import NamedTuple

from archspan.cluster.steps import Planned
from archspan.errors import InputError
from archspan.jobs.model_folder import exported_files
from archspan.submission import Job, JobFiles, State


class Fate(NamedTuple):
    state: State  # `waiting`, if it is to run
    afresh: bool  # rather than carrying on from its `out`


def fates_of(planned: list[Planned], folder: Path) -> dict[str, Fate]:
    """A job whose earlier result stands has none."""
    fates, states, remade = dict[str, Fate](), dict[str, State](), set[str]()
    for own in planned:
        job, files = own.job, JobFiles(folder, own.job.name)
        before = [states[name] for name in job.after]
        afresh = files.last_key().partition("/")[0] != job.key.partition("/")[0] or bool(remade & {*job.uses})
        state: State = "refused" if job.refusal else "skipped" if _is_ruled_out(job, before) else "waiting"
        follows = "waiting" in before and not own.search
        if state == "waiting" and not (afresh or follows) and _stands(job, files):
            states[job.name] = files.last_state()
            continue
        fates[job.name], states[job.name] = Fate(state, afresh), state
        if afresh or job.verb == "run" or not _is_there(job, files.out):
            remade |= {job.name} if state == "waiting" else set()
    return fates


def require_own_folders(planned: list[Planned], folder: Path) -> None:
    for files in (JobFiles(folder, own.job.name) for own in planned):
        if files.out.exists() and not files.key.exists():
            raise InputError(f"out: {files.out} is there already, and no job made it. Choose another `out` or name.")


def _is_ruled_out(job: Job, before: list[State]) -> bool:
    """Whatever those before it that still wait may come to."""
    hoped: State = "gate_missed" if job.when == "gate_missed" else "finished"
    return not job.may_run([hoped if state == "waiting" else state for state in before])


def _stands(job: Job, files: JobFiles) -> bool:
    """A command's gate is asked again, since what it reads is not known."""
    results = ("finished",) if job.verb == "run" else ("finished", "gate_missed")
    is_there = job.verb in ("doctor", "report") or _is_there(job, files.out)
    return files.last_key() == job.key and files.last_state() in results and is_there


def _is_there(job: Job, out: Path) -> bool:
    if job.verb not in ("export", "quantize"):
        return out.exists()
    names = exported_files(out.resolve())
    return bool(names) and all((out / name).exists() for name in names)
