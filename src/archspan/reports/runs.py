"""What a run measured, and the one number that ranks it in a sweep."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow.json import ParseOptions, ReadOptions, read_json

from archspan.errors import InputError

Column = NDArray[np.float64]  # a value for each step: NaN where none was measured, infinite where it was not finite
Metrics = dict[str, Column]

SPEEDS = ("step_time", "tokens_per_s", "tflops_per_gpu")
KEYS = ("step", "loss", "val_loss", "peak_memory_gib", *SPEEDS)
MAXIMIZED = ("tokens_per_s", "tflops_per_gpu", "tokens", "samples", "recovery", "acceptance_length", "speed_up")
CHUNK = 2**24  # bytes parsed at a time


def score(run_folder: Path, metric: str, last: int = 10) -> float | None:
    """Of a key of metrics.jsonl, eval.json or generate.json. None if the run has no finite value of it."""
    value = read_results(run_folder).get(metric)
    if isinstance(value, int | float):
        return float(value) if np.isfinite(value) else None
    return figure(read_metrics(run_folder, [metric])[metric], metric, last)


def is_maximized(metric: str, task: str = "mmlu") -> bool:
    """`task` is `eval.task`: its `score` is an accuracy or a perplexity."""
    return task != "perplexity" if metric == "score" else metric in MAXIMIZED or metric.startswith("accuracy")


def figure(column: Column, metric: str, last: int) -> float | None:
    values = recent(column[~np.isnan(column)], 1) if metric == "val_loss" else recent(column, last)
    return float(np.median(values) if metric in SPEEDS else values.mean()) if len(values) else None


def recent(column: Column, last: int) -> Column:
    """The finite values of the last steps."""
    return column[-last:][np.isfinite(column[-last:])]


def read_results(folder: Path) -> dict[str, Any]:
    return read_object(folder / "generate.json") | read_object(folder / "eval.json")


def read_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with reading(path):
        found = json.loads(path.read_bytes()) if path.is_file() else {}
    if not isinstance(found, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore the file, or remove it.")
    return found


def read_metrics(folder: Path, keys: Sequence[str] = KEYS) -> Metrics:
    path, schema = folder / "metrics.jsonl", pa.schema(dict.fromkeys(keys, pa.float64()))
    parts, lines = [np.empty((len(schema), 0))], 0
    with reading(path), path.open("rb") if path.is_file() else BytesIO() as file:
        while text := file.read(CHUNK) + file.readline():
            if not text.rstrip(b" \r").endswith((b"\n", b"}")):  # it is being written, or a crash tore it
                text = text[: text.rfind(b"\n") + 1]
            try:
                parts.append(_parsed(text, schema))
            except pa.ArrowInvalid:
                number = lines + _first_bad_line(text, schema)
                raise InputError(f"{path}, line {number}, is not a step's metrics. Remove that line.") from None
            lines += text.count(b"\n")
    return dict(zip(schema.names, np.concatenate(parts, axis=1), strict=True))


def _parsed(text: bytes, schema: pa.Schema) -> Column:
    """[keys, lines]. Arrow is several times faster than `json`, but would not tell a null from a missing key."""
    if not text.strip():
        return np.empty((len(schema), 0))
    text = text.replace(b": null", b": 1e308")
    options = ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    table = read_json(BytesIO(text), ReadOptions(block_size=len(text) + 1), options)
    values = np.array([column.to_numpy() for column in table.columns])
    return np.where(values == 1e308, np.inf, values)


def _first_bad_line(text: bytes, schema: pa.Schema) -> int:
    number = 1
    with suppress(pa.ArrowInvalid):
        for line in text.split(b"\n"):
            _parsed(line, schema)
            number += 1
    return number


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. Restore the file, or remove it.") from None
