"""A report as tables of text, which the terminal and the page share."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Report = dict[str, Any]
Row = dict[str, Any]

STATISTICS = ("mean", "median", "min", "max", "std")
FIGURES = {
    "step": "step",
    "loss": "loss",
    "val_loss": "val loss",
    "tokens_per_s": "tokens/s",
    "peak_memory_gib": "peak GiB",
}
SPEEDS = {"step_time": "Step time in seconds", "tflops_per_gpu": "TFLOP/s per GPU"}
RESULTS = ("task", "score", "stderr", "count", "recovery", "kl", "tokens_per_s", "acceptance_length", "speed_up")
LONGEST = 400  # characters of a cell; report.json has the rest


class Section(NamedTuple):
    title: str
    header: list[str]
    rows: list[tuple[Row, list[str]]]  # each begins with its run's name
    numbers: int = 0  # the columns at the end that hold them
    note: str = ""


def sections(report: Report, setting_columns: int) -> Iterator[Section]:
    """With more differing settings than `setting_columns`, each run's share one cell."""
    runs, last = report["runs"], report["last"]

    def rows(key: str, cells: Callable[[Row], list[str]]) -> list[tuple[Row, list[str]]]:
        return [(run, [_shortened(str(cell)) for cell in cells(run)]) for run in runs if run[key]]

    yield Section("Failed or refused", ["state", "cause"], rows("cause", lambda run: [run["state"], run["cause"]]))
    figures = rows("name", lambda run: [run["state"], *(number(run[key]) for key in FIGURES)])
    yield Section("Runs", ["state", *FIGURES.values()], figures, len(FIGURES), _lost_losses(runs))
    for key, title in SPEEDS.items():
        own = [(run, [_steps(run), *(number(run[key][name]) for name in STATISTICS)]) for run in runs if run[key]]
        note = f"* No more than {last} steps, so this includes the first, which compiles."
        note *= any(run["includes_first_step"] for run, _ in own)
        yield Section(f"{title}, last {last} steps", ["steps", *STATISTICS], own, 1 + len(STATISTICS), note)
    yield Section("Scores", ["results"], rows("results", lambda run: [words(run["results"], number, " ")]))
    keys = list(dict.fromkeys(key for run in runs for key in run["settings"]))
    if len(keys) <= setting_columns:
        values = rows("settings", lambda run: [_short_text(run["settings"].get(key)) for key in keys])
    else:
        keys, values = ["settings"], [(run, [words(run["settings"], _short_text)]) for run in runs if run["settings"]]
    ranked_by = list(dict.fromkeys(sweep["metric"] for sweep in report["sweeps"]))
    if ranked_by:
        keys = [*keys, ranked_by[0] if len(ranked_by) == 1 else "sweep's metric"]
        values = [(run, [*cells, number(run["sweep_score"])]) for run, cells in values]
    yield Section("Settings that differ", keys, values, numbers=bool(ranked_by))


def verdict(sweep: Row) -> str:
    if sweep["best"] is None:
        return f"No finished point of {sweep['name']} has a value of {sweep['metric']}."
    return (
        f"Best of {sweep['name']}: {sweep['best']}, with {words(sweep['settings'], _short_text)}. Its "
        f"{sweep['metric']} of {number(sweep['score'])} is the {'highest' if sweep['maximized'] else 'lowest'} "
        f"among {sweep['scored']} finished of {sweep['points']} points."
    )


def show(report: Report) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for title, header, rows, numbers, note in sections(report, setting_columns=3):
        if not rows:
            continue
        columns = [Column(Text(name), overflow="fold", no_wrap=name == "state") for name in ["run", *header]]
        for column in columns[len(columns) - numbers :]:
            column.justify, column.no_wrap = "right", True
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for run, cells in rows:
            table.add_row(*map(Text, [run["name"], *cells]), style="bold" if run["best"] else None)
        console.print(Text(title, "bold"), table, *[note] * bool(note), "", sep="\n")
    for sweep in report["sweeps"]:
        console.print(verdict(sweep), end="\n\n")


def number(value: Any) -> str:
    if isinstance(value, float) and abs(value) < 1000:
        return f"{value:.2g}" if abs(value) < 0.001 else f"{value:#.4g}"
    return f"{value:,.0f}" if isinstance(value, int | float) else as_text(value)


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def words(values: Row, form: Callable[[Any], str], sign: str = "=") -> str:
    return ", ".join(f"{key}{sign}{form(value)}" for key, value in values.items() if value is not None)


def _short_text(value: Any) -> str:
    return _shortened(f"{value:.12g}" if isinstance(value, float) else as_text(value))


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST else text[:LONGEST] + "..."


def _steps(run: Row) -> str:
    return "*" * run["includes_first_step"] + str(run["steps_measured"])


def _lost_losses(runs: list[Row]) -> str:
    counts = [f"{run['nonfinite_losses']:,} in {run['name']}" for run in runs if run["nonfinite_losses"]]
    return f"Steps whose loss is not finite: {', '.join(counts)}." if counts else ""
