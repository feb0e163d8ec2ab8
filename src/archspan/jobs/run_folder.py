"""The files of a run other than its checkpoints: config.toml, run.json, metrics.jsonl and the logs."""

import json
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch

from archspan.checkpoint.store import is_run, run_record
from archspan.config.course import setting
from archspan.config.load import as_toml, updated
from archspan.config.schema import Settings
from archspan.disk import as_json, write_atomically
from archspan.errors import InputError
from archspan.jobs.shortages import writing_to
from archspan.lock import locked

if TYPE_CHECKING:
    from archspan.jobs.inputs import Inputs

log = logging.getLogger(__name__)

State = Literal["running", "stopped", "finished", "failed"]
Line = dict[str, Any]

# Defaults that follow other settings or the hardware. Whoever runs config.toml gets them anew.
DERIVED = ("train.micro_batch", "train.precision", "optimizer.min_lr", "optimizer.decay_steps")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._record, self._metrics = path, path / "run.json", path / "metrics.jsonl"
        self.last_metrics: Line = {}

    @property
    def exists(self) -> bool:
        return is_run(self.path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other jobs out."""
        names = ("config.json", "config.toml", "run.json", "metrics.jsonl")
        if (foreign := [name for name in names if (self.path / name).exists()]) and not self.exists:
            raise InputError(f"out: {self.path} is not a run folder, but has a {foreign[0]}. Choose another `out`.")
        with writing_to(self.path):
            (self.path / "logs").mkdir(exist_ok=True)
            (self.path / ".lock.local").touch()
        if (self.path / "checkpoints").exists():
            with writing_to(self.path / "checkpoints"):
                pass
        with locked(self.path):
            yield

    def require_nothing_lost(self) -> None:
        """For a start without a checkpoint, which would replace the metrics of a run that ended with one."""
        if (record := run_record(self.path)).get("saves") and record["state"] in ("stopped", "finished"):
            raise InputError(
                f"out: the run in {self.path} has {record['state']}, but its checkpoints are gone. Restore them, or "
                "choose another `out` to start again."
            )

    def begin(self, inputs: "Inputs", settings: Settings, device: torch.device) -> None:
        """Records a start. `settings` are those of `inputs`, with their defaults filled in."""
        placement, step = inputs.placement, inputs.progress.step
        layout = {"ranks": placement.ranks, "dp": placement.dp, **settings.layout.model_dump(), "from_step": step}
        derived = ["out", *(key for key in DERIVED if setting(inputs.settings, key) is None)]
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        packages = {name: version(name) for name in ("archspan", "torch", "transformers")}
        self._update(
            state="running",
            error=None,
            store=settings.checkpoint.store,
            saves=settings.checkpoint.save,
            versions={**packages, "python": platform.python_version(), "cuda": torch.version.cuda},
            hardware={"device": gpu or "cpu", "machine": platform.machine(), "ranks_per_node": placement.per_node},
            layouts=[*run_record(self.path).get("layouts", []), layout],
            origin=inputs.model.origin.model_dump(exclude_none=True),
            derived={key: value for key in derived if (value := setting(settings, key)) is not None},
        )
        # Without `stop_at`, so that running the file carries on.
        write_atomically(self.path / "config.toml", as_toml(updated(settings, {"train.stop_at": None})).encode())

    @contextmanager
    def metrics_after(self, step: int) -> Iterator[Callable[[Line], None]]:
        """A function that adds a line. Those of later steps move to the logs, since their weights were lost."""
        with self._metrics.open("a+b") as file:
            file.seek(end := 0)
            beyond = False
            for text in file:
                with suppress(ValueError, LookupError, TypeError):  # a crash can tear a line
                    if (line := json.loads(text))["step"] > step:
                        beyond = True
                    elif text.endswith(b"\n"):
                        self.last_metrics, end = line, file.tell()
            file.seek(end)
            if later := file.read():
                with (dropped := self.path / "logs" / "dropped-metrics.jsonl").open("ab") as kept:
                    kept.write(later.removesuffix(b"\n") + b"\n")
                why = f"The run got beyond step {step}, but has no later checkpoint. Those steps' metrics move"
                log.warning("%s to %s.", why if beyond else "A damaged line of metrics moves", dropped)
            file.truncate(end)

            def add(line: Line) -> None:
                file.write(json.dumps(line, allow_nan=False).encode() + b"\n")
                file.flush()
                self.last_metrics = line

            yield add

    def end(self, state: State, error: str | None = None) -> None:
        if run_record(self.path).get("state") == "running":
            self._update(state=state, error=error)

    def fail(self, error: BaseException) -> None:
        with suppress(OSError):  # on a full disk, `error` is still what the user must read
            self.end("failed", str(error) or type(error).__name__)

    @contextmanager
    def logging_to_file(self, rank: int, ranks: int) -> Iterator[None]:
        path = self.path / "logs" / f"rank-{rank}.log"
        handler = _LogFile(path, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger("archspan").addHandler(handler)
        try:
            with _native_errors_to(path) if ranks > 1 else nullcontext():
                yield
        finally:
            logging.getLogger("archspan").removeHandler(handler)
            with suppress(OSError):
                handler.close()

    def _update(self, **fields: Any) -> None:
        record = run_record(self.path) | fields | {"updated": datetime.now(UTC).isoformat(timespec="seconds")}
        write_atomically(self._record, as_json(record))


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # a full disk is for the metrics or a save to report, and once
            super().handleError(record)


@contextmanager
def _native_errors_to(path: Path) -> Iterator[None]:
    """When a rank dies, NCCL prints a stack on each of the others, which would bury the cause.

    Python's stderr stays on the terminal. After an error nothing is put back, since the process is about to end.
    """
    python, terminal = sys.stderr, os.dup(2)
    sys.stderr = os.fdopen(terminal, "w", buffering=1, errors="backslashreplace")
    with path.open("ab") as file:
        os.dup2(file.fileno(), 2)
    yield
    os.dup2(terminal, 2)
    sys.stderr.close()
    sys.stderr = python
