"""The log of Megatron-Bridge or Megatron-LM, as the metrics of a run.

The last rank prints an `iteration` line, with the step's number, its time to 0.1 ms and its loss. Megatron-Bridge's
first rank also prints a `Step Time` line, with the time to 10 ms and the TFLOP/s. Either may reach the log first.
"""

import math
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from archspan.reports.runs import KEYS, Metrics, reading

NUMBER = r"([-+]?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|(?i:nan|inf)))"
ITERATION = re.compile(rf"iteration\s+(\d+)/\s*(\d+)\s*\|.*elapsed time per iteration \(ms\):\s*{NUMBER}\s*\|")
FIELD = re.compile(rf"\|\s*(lm loss|global batch size|throughput per GPU)[^:|]*:\s*{NUMBER}\s*(?=\|)")
STEP_TIME = re.compile(rf"Step Time\s*:\s*{NUMBER}\s*s\s+GPU utilization:\s*{NUMBER}\s*(?:MODEL_)?TFLOP/s/GPU")
VALIDATION = re.compile(rf"validation loss at iteration (\d+)(?: on validation set)? \|.* lm loss value: {NUMBER} \|")
MEMORY = re.compile(rf"\| (mem-max-allocated-gigabytes|max allocated): {NUMBER}")
GIB = {"mem-max-allocated-gigabytes": 1e9 / 2**30, "max allocated": 1 / 1024}
SEQ_LENGTH = re.compile(r" seq_length(?::| \.+) (\d+)\s*$")
ERROR = re.compile(r"Error: .+")
Row = dict[str, float]


class Log(NamedTuple):
    metrics: Metrics
    state: str
    cause: str | None


def read_log(path: Path) -> Log | None:
    """None if it has no step."""
    rows: list[Row] = []
    speeds: deque[Row] = deque()
    validation, lengths, peak, end, cause = {}, set(), 0.0, math.inf, None
    with reading(path), path.open(encoding="utf-8", errors="replace") as file:
        for line in (own.replace("\N{NO-BREAK SPACE}", " ") for own in file):  # as copied from a web page
            peak = max([peak, *(float(size) * GIB[unit] for unit, size in MEMORY.findall(line))])
            if found := STEP_TIME.search(line):
                speeds.append({"step_time": _number(found[1]), "tflops_per_gpu": _number(found[2])})
                cause = None
            if found := ITERATION.search(line):
                row = {"step": int(found[1]), "step_time": _number(found[3]) / 1000}
                rows.append(row | {name: _number(value) for name, value in FIELD.findall(line)})
                end, cause = int(found[2]), None
            elif found := VALIDATION.search(line):
                validation[float(found[1])] = _number(found[2])
            elif found := SEQ_LENGTH.search(line):
                lengths.add(int(found[1]))
            elif not cause and ERROR.search(line):  # the first since the last step; the rest are bystanders'
                cause = line.strip()
    if not (rows := _joined(rows, speeds)):
        return None
    length = lengths.pop() if len(lengths) == 1 else math.nan
    for row in rows:
        row["loss"], row["val_loss"] = row.get("lm loss", math.nan), validation.get(row["step"], math.nan)
        row["tflops_per_gpu"] = row.get("throughput per GPU", row.get("tflops_per_gpu", math.nan))
        row["tokens_per_s"] = row.get("global batch size", math.nan) * length / (row["step_time"] or math.nan)
        row["peak_memory_gib"] = peak or math.nan
    state = "finished" if rows[-1]["step"] >= end else "failed" if cause else "unknown"
    metrics = {key: np.array([row[key] for row in rows], dtype=np.float64) for key in KEYS}
    return Log(metrics, state, cause if state == "failed" else None)


def _joined(rows: list[Row], speeds: deque[Row]) -> list[Row]:
    """Pairs the two kinds of line in order, where their times agree. After a restart, the later steps stand."""
    if not rows:
        return [speed | {"step": step} for step, speed in enumerate(speeds, 1)]
    kept: list[Row] = []
    for row in rows:
        for ahead in range(min(3, len(speeds))):  # a rank that is killed may leave a line without its partner
            if abs(speeds[ahead]["step_time"] - row["step_time"]) < 0.01:
                row = [speeds.popleft() for _ in range(ahead + 1)][-1] | row
                break
        while kept and kept[-1]["step"] >= row["step"]:
            kept.pop()
        kept.append(row)
    return kept


def _number(text: str) -> float:
    return value if math.isfinite(value := float(text)) else math.inf
