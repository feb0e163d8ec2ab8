"""A pipeline's steps to checked jobs: one for a step, or one for each point of its sweep."""

import importlib.util
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from archspan.cluster.checks import Checks
from archspan.cluster.resources import resources_of
from archspan.cluster.script import Task
from archspan.cluster.search import Search
from archspan.cluster.sweep import OF_SPEED, SPEEDS, Span, Sweep, is_within
from archspan.config.load import Table, overridden, validated
from archspan.config.pipeline import Pipeline, Step, flattened
from archspan.data.cache import fingerprint
from archspan.errors import InputError
from archspan.submission import Job, JobFiles

# The settings that change neither a job's result nor its speed.
NEUTRAL: tuple[str, ...] = ("out", "checkpoint", "log", "timeout_minutes", "allow_tcp", "data.cache", "train.stop_at")
NEUTRAL += tuple(f"cluster.{key}" for key in ("account", "time", "save_minutes", "max_restarts"))
SURROUNDINGS = ("cluster.env", "cluster.setup", "cluster.container")  # of a user's command
# The tables that each verb has no use for, so that a change in them doesn't run it again.
OF_TRAINING = ("train.", "optimizer.", "lora.", "teacher.", "draft.")
UNUSED = {"train": ("eval.", "generate.", "export."), "tokenize": (*OF_TRAINING, "eval.", "generate.", "data.seq_len")}


class Planned(NamedTuple):
    job: Job
    table: Table  # of its settings.toml
    task: Task | None = None  # unless it is refused
    search: Search | None = None


def plan_jobs(pipeline: Pipeline, checks: Checks) -> list[Planned]:
    planned: list[Planned] = []
    for step in pipeline.steps:
        runnable = [own.job for own in planned if own.task]
        waits = Job(name=step.heading.name, verb=step.heading.verb, when=step.heading.when)
        waits.after = [job.name for job in runnable if job.step in step.after]
        if any(job.swept for job in runnable if job.step in step.after) and "when" not in step.heading.model_fields_set:
            waits.when = "tried"
        used = [job for job in runnable if job.step in step.uses]
        waits.uses, waits.key = [job.name for job in used], fingerprint([job.key for job in used])
        try:
            for swept in {job.step for job in used if job.swept} if waits.verb != "run" else ():
                if str(pipeline.out / swept) in flattened(step.table).values():
                    raise InputError(f"{{steps.{swept}}} is a sweep's folder. Name a point, as in {{steps.{swept}}}/1.")
            if step.sweep:
                planned += _of_sweep(step, waits, checks, pipeline.out)
            else:
                planned.append(_checked(step, waits, step.table, step.out, checks))
        except InputError as error:
            raise InputError(f"steps.{waits.name}: {error}" if len(pipeline.steps) > 1 else str(error)) from None
    return planned


def _checked(step: Step, job: Job, table: Table, out: Path, checks: Checks) -> Planned:
    settings = validated(table := table | {"out": str(out)})
    resources, command = resources_of(job.verb, settings), step.heading.command
    inputs = checks.inputs(job.verb, settings, step.out if job.verb != "tokenize" else step.out.parent)
    inputs += [checks.scripts(command, settings)] if command else []
    checks.job(job.verb, settings, resources)
    flat = flattened(settings.model_dump(mode="json", exclude_defaults=True))
    counted = {key: value for key, value in flat.items() if _changes_the_result(key, job)}
    point = {key: flat.get(key) for key in job.swept}
    # Before the slash is what makes another result. What follows it only asks for the same one to go on.
    result = fingerprint(job.verb, command, counted, point, inputs, job.key)
    job = job.model_copy(update={"key": f"{result}/{settings.train.stop_at or ''}"})
    own = {"ranks": resources.tasks if settings.cluster.scheduler == "local" else None}
    return Planned(job, overridden(table, own), Task(job, settings, resources, command))


def _changes_the_result(key: str, job: Job) -> bool:
    if job.verb == "run":
        return is_within(key, SURROUNDINGS)
    unused = key != "train.precision" and key.startswith(UNUSED.get(job.verb, OF_TRAINING))
    return not (unused or is_within(key, NEUTRAL) or (is_within(key, OF_SPEED) and job.metric not in SPEEDS))


def _of_sweep(step: Step, job: Job, checks: Checks, folder: Path) -> Iterator[Planned]:
    sweep = Sweep.of(step.sweep)
    if job.verb in ("tokenize", "report", "run", "doctor"):
        raise InputError(f"{job.verb} cannot be swept. List a step for each case.")
    # A value that no setting takes is a slip rather than a point, and stops the submission.
    first, *_ = [validated(overridden(step.table, point)) for point in (*sweep.points(), *sweep.points("high"))]
    job = job.model_copy(update={"swept": [*sweep.values], "metric": sweep.ranked_by(job.verb, first)})
    times = job.metric in SPEEDS and "save" not in step.table.get("checkpoint", {})
    table = overridden(step.table, {"checkpoint.save": False}) if times else step.table
    checks.inputs(job.verb, first, step.out)

    points = []
    for point in sweep.points():
        try:
            points.append(_checked(step, job, overridden(table, point), step.out / "0", checks))
        except InputError as error:
            refused = {
                "refusal": str(error).replace(":\n  ", ": ").replace("\n  ", "; or "),
                "key": fingerprint(table, point),
            }
            points.append(Planned(job.model_copy(update=refused), overridden(table, point)))
    if not any(own.task for own in points):
        raise InputError(f"[sweep] has no point that can run. For the first: {points[0].job.refusal}")
    if sweep.method == "optuna":
        yield from _trials(sweep, table, points)
        return

    # A point keeps its number when the lists change, and so its result.
    earlier = (f"{job.name}/{path.name}" for path in JobFiles(folder, job.name).folder.glob("[0-9]*"))
    numbers = {key.partition("/")[0]: name for name in earlier if (key := JobFiles(folder, name).last_key())}
    names = (f"{job.name}/{number}" for number in count(1))
    unused = (name for name in names if name not in numbers.values() and not (folder / name).exists())
    for own in points:
        yield _named(own, numbers.get(own.job.key.partition("/")[0]) or next(unused), folder)


def _trials(sweep: Sweep, table: Table, points: list[Planned]) -> Iterator[Planned]:
    """They follow each other, since each is chosen by the results so far."""
    if importlib.util.find_spec("optuna") is None:
        raise InputError('sweep.method = "optuna" needs the `optuna` extra. Run: pip install optuna')
    spans = {key for key, own in sweep.values.items() if isinstance(own, Span)}
    passed = [(point, own) for point, own in zip(sweep.points(), points, strict=True) if own.task]
    allowed, first = [{key: point[key] for key in point if key not in spans} for point, _ in passed], passed[0][1]
    trials = sweep.trials if spans else min(sweep.trials, len(allowed))
    table = overridden(table, {"ranks": first.table.get("ranks")})
    search = Search(sweep=sweep, metric=str(first.job.metric), table=table, allowed=allowed)
    key = fingerprint([own.job.key for _, own in passed], sweep.model_dump(exclude={"trials"}))
    step, folder = first.job.name, Path(first.table["out"]).parents[1]
    for number in range(1, trials + 1):
        waits = {"after": [f"{step}/{number - 1}"], "when": "tried"} if number > 1 else {}
        job = first.job.model_copy(update={"key": f"{key}/"} | waits)
        yield _named(first._replace(job=job, search=search), f"{step}/{number}", folder)
    for number, own in enumerate((own for own in points if not own.task), 1):
        yield _named(own, f"{step}/refused-{number}", folder)


def _named(own: Planned, name: str, folder: Path) -> Planned:
    job = own.job.model_copy(update={"name": name})
    task = own.task and own.task._replace(job=job, searches=own.search is not None)
    return Planned(job, own.table | {"out": str(folder / name)}, task, own.search)
