"""The files of a run other than its checkpoints: config.toml, run.json, metrics.jsonl and the logs."""

import json
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch

from archspan.checkpoint.store import flush
from archspan.config.load import as_toml, updated
from archspan.config.rules import Placement
from archspan.config.schema import Settings
from archspan.errors import InputError
from archspan.jobs.lock import locked

State = Literal["running", "stopped", "finished", "failed"]
Line = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._record, self._metrics = path, path / "run.json", path / "metrics.jsonl"

    @property
    def exists(self) -> bool:
        return self._record.is_file()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other jobs out."""
        foreign = [name for name in ("config.json", "config.toml", "metrics.jsonl") if (self.path / name).exists()]
        if foreign and not self.exists and not (self.path / "checkpoints").is_dir():
            raise InputError(f"out: {self.path} is not a run folder, but has a {foreign[0]}. Choose another `out`.")
        try:
            (self.path / "logs").mkdir(parents=True, exist_ok=True)
            (self.path / ".lock.local").touch()
        except OSError as error:
            raise InputError(f"out: cannot write to {self.path} ({error.strerror}). Choose another `out`.") from None
        with locked(self.path):
            yield

    def begin(self, settings: Settings, placement: Placement, device: torch.device, step: int) -> list[Line]:
        """Records a start after `step`, and returns the metrics up to it. Later ones were lost with their weights."""
        layout = {"ranks": placement.ranks, "dp": placement.dp, **settings.layout.model_dump(), "from_step": step}
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        packages = {name: version(name) for name in ("archspan", "torch", "transformers")}
        self._update(
            state="running",
            error=None,
            store=settings.checkpoint.store,
            versions={**packages, "python": platform.python_version(), "cuda": torch.version.cuda},
            hardware={"device": gpu or "cpu", "machine": platform.machine(), "ranks_per_node": placement.per_node},
            layouts=[*self.record().get("layouts", []), layout],
        )
        # Without `stop_at`, so that running the file carries on.
        _replace(self.path / "config.toml", as_toml(updated(settings, {"train.stop_at": None})))
        text = self._metrics.read_text() if self._metrics.exists() else ""
        lines = [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("}\n")]
        kept = [line for line in lines if line["step"] <= step]
        _replace(self._metrics, "".join(json.dumps(line) + "\n" for line in kept))
        return kept

    def add(self, line: Line) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(line, allow_nan=False) + "\n")

    def end(self, state: State, error: str | None = None) -> None:
        if self.record().get("state") == "running":
            self._update(state=state, error=error)

    def record(self) -> dict[str, Any]:
        return json.loads(self._record.read_bytes()) if self.exists else {}

    @contextmanager
    def logging_to_file(self, rank: int) -> Iterator[None]:
        handler = logging.FileHandler(self.path / "logs" / f"rank-{rank}.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger("archspan").addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger("archspan").removeHandler(handler)
            handler.close()

    def _update(self, **fields: Any) -> None:
        record = self.record() | fields | {"updated": datetime.now(UTC).isoformat(timespec="seconds")}
        _replace(self._record, json.dumps(record, indent=2) + "\n")


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(text, encoding="utf-8")
    flush(draft)
    draft.replace(path)
