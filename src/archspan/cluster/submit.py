"""`archspan submit`: checks every job, writes their scripts, and queues those that are still to be done."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from archspan.cluster import local, slurm
from archspan.cluster.again import Fate, fates_of, require_own_folders
from archspan.cluster.checks import Checks
from archspan.cluster.cloudai import translate
from archspan.cluster.follow import ACTIVE, await_end, show, standings
from archspan.cluster.frozen import freeze
from archspan.cluster.script import script_of
from archspan.cluster.search import POINT, SEARCH
from archspan.cluster.steps import Planned, plan_jobs
from archspan.config.load import Config, read_table
from archspan.config.pipeline import Pipeline, load_pipeline
from archspan.config.secrets import secret_in
from archspan.disk import set_aside
from archspan.errors import InputError
from archspan.jobs.shortages import explaining_the_disk, writing_to
from archspan.lock import locked
from archspan.submission import RECORD, RESERVED, Job, JobFiles, Submission

# Those of a job in which `submit` itself may run. They would be taken for the new jobs' own, and sbatch's
# would win over the script.
OF_THIS_JOB = re.compile(r"SBATCH_.*|SLURM_(?!CONF|JWT|CLUSTERS).*|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)")


def submit(
    config: Config, overrides: Mapping[str, Any], dry_run: bool, wait: bool, system: Path | None, tests_dir: Path | None
) -> dict[str, Any]:
    pipeline, secrets = _pipeline(config, overrides, system, tests_dir)
    folder = pipeline.out
    env = {name: value for name, value in os.environ.items() if not OF_THIS_JOB.fullmatch(name)} | secrets
    for name in ("run.json", "config.json", *RESERVED) if not (folder / RECORD).exists() else ():
        if (folder / name).exists():
            raise InputError(f"out: {folder} has a {name}, and is not a submitted folder. Choose another `out`.")
    if re.search(r"[\x00-\x1f:\\]", str(folder)):
        raise InputError(f"out: {str(folder)!r} has a colon, a backslash or a control character. Choose another.")
    earlier = _at_rest(folder)
    slurm.smallest_node.cache_clear()
    with tempfile.TemporaryDirectory() as scratch:
        planned = plan_jobs(
            pipeline, checks := Checks([folder / step.heading.name for step in pipeline.steps], Path(scratch), dry_run)
        )
    scheduler = _scheduler(planned, dry_run)
    _require_no_secret(planned, env)
    require_own_folders(planned, folder)
    for note in dict.fromkeys([*pipeline.notes, *checks.notes]):
        print(note, flush=True)

    with writing_to(folder):
        (folder / "jobs").mkdir(exist_ok=True)
        if not (folder / RECORD).exists():
            Submission(scheduler=scheduler, jobs=[]).write(folder)
    with explaining_the_disk(folder), locked(folder):
        if _at_rest(folder) != (earlier or Submission(scheduler=scheduler, jobs=[])):
            raise InputError(f"out: another `submit` has just written {folder}. Look at its `archspan status`.")
        submission = _write_and_queue(folder, planned, scheduler, dry_run, env)
    if dry_run:
        print(f"Wrote the scripts of {len(submission.jobs)} job(s) to {folder / 'jobs'}, and queued nothing.")
        return {"out": str(folder), "jobs": [job.model_dump(include={"name", "refusal"}) for job in submission.jobs]}
    return await_end(folder) if wait else show(folder)


def _pipeline(
    config: Config, overrides: Mapping[str, Any], system: Path | None, tests_dir: Path | None
) -> tuple[Pipeline, dict[str, str]]:
    if system is None:
        if "Tests" in (table := read_table(config)) or tests_dir:
            raise InputError("A CloudAI scenario needs its system file. Add --system FILE.")
        return load_pipeline(table, overrides), {}
    if config is None:
        raise InputError("--system needs a CloudAI scenario. Name its file first.")
    table, notes, secrets = translate(Path(config), system, tests_dir, overrides)
    # The user wrote no steps, so what the command line says wins over them.
    general = {key: value for key, value in overrides.items() if key != "out" and not key.startswith("steps.")}
    tests = [step["name"] for step in table["steps"] if step["verb"] == "train"]
    each = {f"steps.{name}.{key}": value for name in tests for key, value in general.items()}
    pipeline = load_pipeline(table, each | dict(overrides))
    return pipeline._replace(notes=notes + pipeline.notes), secrets


def _at_rest(folder: Path) -> Submission | None:
    if (earlier := Submission.read(folder)) and any(own.state in ACTIVE for own in standings(folder)):
        raise InputError(f"out: {folder} has jobs that wait or run. Let them end, or `archspan cancel` it.")
    return earlier


def _scheduler(planned: list[Planned], dry_run: bool) -> Any:
    scheduler, *others = {own.task.settings.cluster.scheduler for own in planned if own.task}
    if others:
        raise InputError("cluster.scheduler differs between the steps. Set it at the top level alone.")
    if scheduler == "slurm" and not dry_run and not slurm.is_here():
        raise InputError('cluster.scheduler = "slurm", but sbatch is not here. Set cluster.scheduler=local.')
    return scheduler


def _require_no_secret(planned: list[Planned], env: Mapping[str, str]) -> None:
    for own in planned:
        command = own.task and own.task.command
        text = str([own.table, " ".join(command) if isinstance(command, list) else command])
        if what := secret_in(text, env):
            raise InputError(
                f"steps.{own.job.step}: {what} would be written into its files. "
                "Take it out: a job has the variables of the shell that submits it."
            )


def _write_and_queue(
    folder: Path, planned: list[Planned], scheduler: Any, dry_run: bool, env: Mapping[str, str]
) -> Submission:
    plugins = [plugin for own in planned if own.task for plugin in own.task.settings.plugins]
    code, fates = freeze(plugins, folder / "code"), fates_of(planned, folder)
    submission, jobs = Submission(scheduler=scheduler, jobs=[own.job for own in planned]), list[Job]()
    for own in (own for own in planned if own.job.name in fates):
        files = JobFiles(folder, own.job.name)
        files.folder.mkdir(parents=True, exist_ok=True)
        texts = {files.script: own.task and script_of(own.task, folder, code)}
        for path, text in (texts | {files.settings: own.search is None and tomli_w.dumps(own.table)}).items():
            if text:  # what has run before keeps its files, until these are sure to replace them
                (_new(path) if files.key.exists() else path).write_text(text, encoding="utf-8")
        if fates[own.job.name].state == "waiting" and not dry_run:
            jobs.append(own.job)
            if scheduler == "slurm":
                slurm.check(_new(files.script) if files.key.exists() else files.script, env)
    if dry_run:
        return submission
    for own in planned:
        files = JobFiles(folder, own.job.name)
        for path in (path for path in (files.script, files.settings) if _new(path).exists()):
            _new(path).replace(path) if own.job.name in fates else _new(path).unlink()
        if own.job.name in fates:
            _prepare(own, fates[own.job.name], files)
    submission.write(folder)
    if scheduler == "local" and jobs:
        local.start(folder, submission, [job.name for job in jobs], code, env)
    elif jobs:
        _queue(folder, submission, jobs, env)
    return submission


def _new(path: Path) -> Path:
    return path.with_name(f"new-{path.name}")


def _prepare(own: Planned, fate: Fate, files: JobFiles) -> None:
    """What a job made under other settings or from other inputs is set aside, so it is neither resumed nor lost."""
    if fate.afresh and files.out.exists():
        aside = set_aside(files.out)
        print(f"The settings or inputs of {own.job.name} have changed. Its earlier result is now in {aside}.")
    if own.search:
        (files.folder / SEARCH).write_text(own.search.model_dump_json(), encoding="utf-8")
        for path in (files.settings, *[files.folder / POINT] * fate.afresh):
            path.unlink(missing_ok=True)
    (files.folder / "restarts").unlink(missing_ok=True)
    files.set_state(fate.state)
    files.key.write_text(own.job.key)


def _queue(folder: Path, submission: Submission, jobs: list[Job], env: Mapping[str, str]) -> None:
    ids: dict[str, str] = {}
    try:
        for job in jobs:
            after = [ids[name] for name in job.after if name in ids]
            when = job.when if len(after) == len(job.after) or job.when == "finished" else "ended"
            job.id = ids[job.name] = slurm.queue(JobFiles(folder, job.name).script, after, when, env)
        submission.write(folder)
        slurm.release([*ids.values()])
    except BaseException:
        if ids:
            slurm.cancel([*ids.values()])
        raise
