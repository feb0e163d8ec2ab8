"""Finds the runs under some paths: run folders, the jobs of submissions, and Megatron's logs."""

import os
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from archspan.errors import InputError
from archspan.lock import seems_held
from archspan.reports.megatron import read_log
from archspan.reports.runs import Metrics, read_metrics, read_object, read_results, reading
from archspan.submission import Job, JobFiles, Submission

VERB_OF_FILE = {"metrics.jsonl": "train", "eval.json": "eval", "generate.json": "generate"}
LOGS = (".log", ".out")


@dataclass
class Run:
    path: Path
    verb: str
    state: str
    cause: str | None = None
    metrics: Metrics = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)  # eval.json or generate.json
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    point: dict[str, Any] = field(default_factory=dict)  # the swept ones
    metric: str | None = None  # which ranks it among the points beside it


def find_runs(paths: Sequence[Path]) -> list[Run]:
    """In the order of `paths`, each run once."""
    runs: dict[Path, Run] = {}
    for path in paths:
        with reading(path):
            path.stat()
            found = list(_in_folder(path, set()) if path.is_dir() else _in_log(path))
        if not found:
            raise InputError(
                f"{path} holds no run, and no step of a Megatron log. Name a run folder, a submitted folder, "
                f"a folder of those or of logs ({', '.join(LOGS)}), or a log in UTF-8."
            )
        for run in found:
            if run.metric or run.path.resolve() not in runs:
                runs[run.path.resolve()] = run
    return list(runs.values())


def _in_folder(folder: Path, seen: set[Path]) -> Iterator[Run]:
    if folder.resolve() in seen:  # links can form a circle
        return
    seen.add(folder.resolve())
    if submission := Submission.read(folder):
        yield from (_of_job(folder, job) for job in submission.jobs if job.verb != "report")
        return
    if run := _of_folder(folder):
        yield run
    if run and run.verb == "train":
        return
    for path in sorted(folder.glob("[!.]*"), key=_numbers_in_order):
        if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            yield from _in_folder(path, seen)
        elif path.suffix in LOGS and path.is_file():
            yield from _in_log(path)


def _numbers_in_order(path: Path) -> tuple[str, int, str]:
    return path.name.rstrip("0123456789"), len(path.name), path.name


def _in_log(path: Path) -> Iterator[Run]:
    if log := read_log(path):
        yield Run(path, "megatron", log.state, log.cause, log.metrics)


def _of_folder(folder: Path) -> Run | None:
    held, record = seems_held(folder), read_object(folder / "run.json")  # in this order, for a run that is just ending
    verbs = ["train"] * ("layouts" in record) + [own for name, own in VERB_OF_FILE.items() if (folder / name).is_file()]
    if not verbs:
        return None
    run = Run(folder, verbs[0], "finished", None, read_metrics(folder), read_results(folder))
    try:
        if run.verb == "train":
            run.state, run.cause = str(record.get("state", "unknown")), record.get("error")
            run.settings = _read_settings(folder / "config.toml")
        if run.state == "running" and not held:
            run.state, run.cause = "killed", "Its process is gone, and recorded no end. The same command resumes it."
        if "layouts" in record:
            run.settings |= {"ranks": record["layouts"][-1]["ranks"], "device": record["hardware"]["device"]}
        if missed := [f"eval.{key}" for key, gate in run.results.get("gates", {}).items() if not gate["passed"]]:
            run.state, run.cause = "gate_missed", f"Missed {' and '.join(missed)}."
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"run.json or eval.json in {folder} is not as archspan writes it: {error!r}.") from None
    return run


def _of_job(folder: Path, job: Job) -> Run:
    files = JobFiles(folder, job.name)
    state = "refused" if job.refusal else files.last_state()
    # What is in the `out` of a job that never started is from an earlier submission.
    run = (state not in ("refused", "skipped") and _of_folder(files.out)) or Run(files.out, job.verb, state)
    if state in ("failed", "gate_missed"):
        error = run.cause if run.state == "failed" else None
        run.cause = error or files.cause() or run.cause
    else:
        run.cause = job.refusal
    if job.verb != "train":  # a training run's own are resolved, and would differ from these in every default
        run.settings = run.settings or _read_settings(files.settings)
    with reading(files.settings):
        run.point = files.point(job.swept)
    run.verb, run.state, run.metric = job.verb, state, job.metric if job.name != job.step else None
    return run


def _read_settings(path: Path) -> dict[str, Any]:
    with reading(path):
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    return {key: value for key, value in _dotted(table) if key != "out"}


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
