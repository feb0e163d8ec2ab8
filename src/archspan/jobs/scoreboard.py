"""An evaluation's result against its gates, and as a table."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from archspan.config.eval import EvalSettings

Result = dict[str, Any]

GATED = {"min_score": "score", "max_perplexity": "score", "min_recovery": "recovery", "max_kl": "kl"}


def gates(result: Result, settings: EvalSettings) -> dict[str, Result]:
    found = {}
    for key, figure in GATED.items():
        if (limit := getattr(settings, key)) is not None:
            value, error = result[figure], result.get(f"{figure}_stderr", result["stderr"])
            passed = value is not None and (value >= limit if key.startswith("min") else value <= limit)
            found[key] = {"limit": limit, "value": value, "stderr": error, "passed": passed}
    return found


def missed(result: Result) -> str | None:
    reasons = [
        f"eval.{key} = {gate['limit']} is missed, with {_figure(gate['value'], gate['stderr'])}."
        for key, gate in result["gates"].items()
        if not gate["passed"]
    ]
    if any(gate["value"] is None for gate in result["gates"].values()):
        return " ".join([*reasons, "The reference has no right answer to compare with, so ask more questions."])
    cure = 'Distillation (train.objective = "distill"), or more layers in quantize.skip, can win accuracy back.'
    return " ".join([*reasons, cure] if result["quantized"] else reasons) if reasons else None


def show(result: Result, console: Console) -> None:
    mmlu = result["task"] == "mmlu"
    table = Table("", "accuracy" if mmlu else "perplexity", "questions" if mmlu else "tokens", box=None)
    for column in table.columns[1:]:
        column.justify = "right"

    def add(name: str, own: Result, style: str = "") -> None:
        table.add_row(Text(name), _figure(own["score"], own["stderr"], mmlu), f"{own['count']:,}", style=style)

    for name, own in result.get("subjects", {}).items():
        add(name, own)
    add("all", result, "bold")
    if "reference" in result:
        add("reference", result["reference"])
        table.add_row("recovery", _figure(result["recovery"], result["recovery_stderr"], percent=True))
        table.add_row("KL divergence", _figure(result["kl"], result["kl_stderr"]))
    for key, gate in result["gates"].items():
        table.add_row(f"eval.{key} = {gate['limit']}", "passed" if gate["passed"] else "missed")
    console.print(table)


def _figure(value: float | None, error: float | None, percent: bool = False) -> str:
    if value is None:
        return "unknown"
    factor, digits = (100, 2) if percent else (1, 4)
    return f"{factor * value:.{digits}f}{'%' * percent} ± {'?' if error is None else f'{factor * error:.{digits}f}'}"
