"""`archspan report`: runs side by side, in the terminal and as report.json, report.csv and report.html."""

import csv
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from archspan.errors import InputError
from archspan.reports.find import Run, find_runs
from archspan.reports.page import page
from archspan.reports.redact import redacted
from archspan.reports.runs import KEYS, Column, figure, is_maximized, recent, score
from archspan.reports.tables import RESULTS, STATISTICS, Report, as_text, show


def report(paths: Sequence[str | Path], last: int = 10) -> Report:
    """Speeds are over the `last` steps. Writes into the first path, or beside it. Returns what report.json holds."""
    if not paths:
        raise InputError("There is nothing to report on. Name a run folder, a submitted folder or a Megatron log.")
    if last < 1:
        raise InputError(f"--last {last} leaves no steps to measure. Give 1 or more.")
    given = [Path(os.path.abspath(os.path.expanduser(path))) for path in paths]  # noqa: PTH100, PTH111, keeps links
    runs, top = find_runs(given), Path(os.path.commonpath(given))
    base = top.parent if any(run.path == top for run in runs) else top
    rows = [_row(run, base, last) | {"settings": _own_settings(run, runs)} for run in runs]
    found: Report = redacted({"name": top.name, "last": last, "runs": rows, "sweeps": _sweeps(runs, rows)})
    out = given[0] if given[0].is_dir() else given[0].parent
    files = {
        "report.json": json.dumps(found, indent=2, allow_nan=False) + "\n",
        "report.csv": _as_csv(found),
        "report.html": page(found, [run.metrics for run in runs]),
    }
    show(found)
    try:
        for name, text in files.items():
            (out / name).write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {out / name} ({error.strerror}). Name first a folder that takes it.") from None
    print("Wrote", redacted(str(out / "report.html")), "and its .csv and .json.")
    return found


def _row(run: Run, base: Path, last: int) -> dict[str, Any]:
    metrics = run.metrics or dict.fromkeys(KEYS, np.empty(0))
    steps, memory = recent(metrics["step"], 1), recent(metrics["peak_memory_gib"], len(metrics["step"]))
    return {
        "name": run.path.relative_to(base).as_posix(),
        "verb": run.verb,
        "state": run.state,
        "cause": run.cause,
        "step": int(steps[0]) if len(steps) else None,
        "steps_measured": len(recent(metrics["step_time"], last)),
        "includes_first_step": 0 < len(metrics["step"]) <= last,
        "step_time": _statistics(recent(metrics["step_time"], last)),
        "tflops_per_gpu": _statistics(recent(metrics["tflops_per_gpu"], last)),
        "tokens_per_s": figure(metrics["tokens_per_s"], "tokens_per_s", last),
        "peak_memory_gib": float(memory.max()) if len(memory) else None,
        "loss": figure(metrics["loss"], "loss", 1),
        "val_loss": figure(metrics["val_loss"], "val_loss", 1),
        "nonfinite_losses": int(np.isinf(metrics["loss"]).sum()),
        "results": {key: run.results[key] for key in RESULTS if run.results.get(key) is not None},
        "sweep_score": score(run.path, run.metric, last) if run.metric and run.state == "finished" else None,
        "best": False,
    }


def _statistics(values: Column) -> dict[str, float] | None:
    return {name: float(getattr(np, name)(values)) for name in STATISTICS} if len(values) else None


def _own_settings(run: Run, runs: list[Run]) -> dict[str, Any]:
    """Those that are swept, or in which the runs of its verb differ. None stands for unset."""
    peers = [own.settings for own in runs if own.verb == run.verb and own.settings and run.settings]
    keys = dict.fromkeys(key for own in peers for key in own)
    differing = [key for key in keys if any(own.get(key) != run.settings.get(key) for own in peers)]
    return run.point | {key: run.settings.get(key) for key in differing if key not in run.point}


def _sweeps(runs: list[Run], rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Also marks the best rows."""
    sweeps: list[dict[str, Any]] = []
    for folder, metric in {run.path.parent: run.metric for run in runs if run.metric}.items():
        points = [(run, row) for run, row in zip(runs, rows, strict=True) if run.metric and run.path.parent == folder]
        scored = [(run, row) for run, row in points if row["sweep_score"] is not None]
        maximized = is_maximized(metric, scored[0][0].results.get("task", "") if scored else "")
        name = points[0][1]["name"].rpartition("/")[0]
        sweep = {"name": name, "metric": metric, "maximized": maximized, "points": len(points), "scored": len(scored)}
        sweeps.append(sweep | {"best": None, "score": None, "settings": {}})
        if scored:
            run, row = (max if maximized else min)(scored, key=lambda point: point[1]["sweep_score"])
            sweeps[-1] |= {"best": row["name"], "score": row["sweep_score"], "settings": run.point}
            row["best"] = True
    return sweeps


def _as_csv(found: Report) -> str:
    rows = []
    for run in found["runs"]:
        row = {key: value for key, value in run.items() if key not in ("results", "settings")}
        for key in ("step_time", "tflops_per_gpu"):
            statistics = row.pop(key) or {}
            row |= {f"{key}_{name}": statistics.get(name) for name in STATISTICS}
        rows.append(row | {f"results.{key}": value for key, value in run["results"].items()} | run["settings"])
    keys, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in [keys, *([row.get(key) for key in keys] for row in rows)])
    return text.getvalue()


def _cell(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula."""
    is_a_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return "'" * is_a_formula + as_text(value)
