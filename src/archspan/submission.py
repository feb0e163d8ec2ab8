"""A submitted folder: its list of jobs, and where each one's files are. Free of torch.

    submission.json   the jobs
    NAME/             a job's `out`
    jobs/NAME/        its script, settings.toml, log, state and key
    code/KEY/         the frozen code

A job's name is its step's, or for a point of a sweep `step/N`.
"""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from archspan.errors import InputError

RECORD = "submission.json"
RESERVED = ("jobs", "code")
State = Literal["waiting", "running", "finished", "gate_missed", "failed", "cancelled", "skipped", "refused"]
LOG_TAIL = 2**16  # bytes


class Job(BaseModel):
    name: str
    verb: str
    key: str = ""  # stands for its settings and inputs; after a slash, for how far it is to go
    after: list[str] = []  # names of jobs
    uses: list[str] = []  # likewise, those whose `out` it names
    when: Literal["finished", "gate_missed", "ended", "tried"] = "finished"  # what those must have come to
    swept: list[str] = []  # the keys that set it apart from the other points of its sweep
    metric: str | None = None  # of metrics.jsonl, which ranks those points
    refusal: str | None = None  # why it was never queued
    id: str | None = None  # the scheduler's

    @property
    def step(self) -> str:
        return self.name.partition("/")[0]

    def may_run(self, before: Sequence[State]) -> bool:
        """Once the jobs of `after` have ended in those states."""
        if self.when in ("gate_missed", "ended"):
            return self.when == "ended" or "gate_missed" in before
        return all(state in self.accepts(name) for name, state in zip(self.after, before, strict=True))

    def accepts(self, name: str) -> tuple[State, ...]:
        """A sweep's point that has failed is a result too. One that was killed outright still says `running`."""
        return (
            ("finished", "gate_missed", "failed", "running") if self.when == "tried" and "/" in name else ("finished",)
        )


class Submission(BaseModel):
    format_version: Literal[1] = 1
    scheduler: Literal["local", "slurm"]
    jobs: list[Job]

    @staticmethod
    def read(folder: Path) -> "Submission | None":
        try:
            return Submission.model_validate_json((folder / RECORD).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValidationError) as error:
            raise InputError(f"{folder / RECORD} is not a readable record of a submission: {error}") from None

    def write(self, folder: Path) -> None:
        (draft := folder / f".{RECORD}").write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        draft.replace(folder / RECORD)


class JobFiles:
    def __init__(self, folder: Path, name: str) -> None:
        self.out, self.folder = folder / name, folder / "jobs" / name
        self.script, self.settings = self.folder / "job.sh", self.folder / "settings.toml"
        self.log, self.state, self.key = (self.folder / name for name in ("log", "state", "key"))

    def last_key(self) -> str:
        """That of the job which `out` is from. It outlives a submission that leaves the job out."""
        return self.key.read_text() if self.key.is_file() else ""

    def last_state(self) -> State:
        """As the job's script wrote it. One that was killed outright still says `running`."""
        text: Any = self.state.read_text().strip() if self.state.is_file() else ""
        return text or "waiting"

    def set_state(self, state: State, cause: str | None = None) -> None:
        if cause:
            with self.log.open("a", encoding="utf-8") as log:
                log.write(f"archspan: {cause}\n")
        self.state.write_text(f"{state}\n")

    def point(self, keys: list[str]) -> dict[str, Any]:
        """Its values of those settings. Empty until a search has chosen them."""
        if not self.settings.is_file():
            return {}
        point = dict.fromkeys(keys, tomllib.loads(self.settings.read_text(encoding="utf-8")))
        for key in keys:
            for name in key.split("."):
                point[key] = (point[key] or {}).get(name)  # type: ignore[assignment]
        return point

    def cause(self) -> str:
        """Of a failure: the first line of archspan's last message, or else the job's last line."""
        text = tail(self.log).rpartition("\n== ")[2]  # its last attempt
        messages = re.findall(r"^archspan: (.+)", text, re.MULTILINE)
        lines = [line for line in text.splitlines()[1:] if line.strip() and not line.startswith("srun: ")]
        return (messages or lines or [""])[-1]


def tail(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - LOG_TAIL))
        return file.read().decode(errors="replace")
