"""Where a run's checkpoints live. One appears, and disappears, in a single rename."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from archspan.checkpoint.manifest import MANIFEST
from archspan.disk import flush
from archspan.registry import Registry

PINNED = "pinned"  # a file in a checkpoint that is never pruned
STORES: Registry[type["FolderStore"]] = Registry("checkpoint store")


@STORES.register("folder")
class FolderStore:
    """`out/checkpoints/step-N`. A plugin's subclass can keep them elsewhere, and stage them in these folders.

    Every rank calls `steps`, `fetch` and `staging`. Only the first calls the others.
    """

    def __init__(self, out: Path) -> None:
        self.out = out

    def steps(self) -> list[int]:
        """Those with a complete checkpoint, oldest first."""
        names = (path.name for path in (self.out / "checkpoints").glob("step-*"))
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(0|[1-9]\d*)", name)))

    def fetch(self, step: int) -> Path:
        """A folder from which this rank can read the checkpoint."""
        return self._folder(step)

    def staging(self, step: int) -> Path:
        """The folder that the ranks write to."""
        return self.out / ".partial" / f"step-{step}"

    def commit(self, step: int) -> None:
        """Every file of the staging folder has been written."""
        flush(self.staging(step))
        self._folder(step).parent.mkdir(exist_ok=True)
        self.staging(step).rename(self._folder(step))
        flush(self._folder(step).parent)

    def delete(self, step: int) -> None:
        if (self._folder(step) / PINNED).exists():
            return
        self.staging(step).parent.mkdir(exist_ok=True)
        shutil.rmtree(self._folder(step).rename(self.staging(step)))

    def set_aside(self, step: int) -> None:
        """Takes a damaged checkpoint out of `steps`, without destroying it."""
        damaged = self.out / "damaged"
        damaged.mkdir(exist_ok=True)
        self._folder(step).rename(damaged / f"step-{step}.{len(list(damaged.iterdir()))}")

    def clean(self) -> None:
        """Removes what an interrupted save left."""
        shutil.rmtree(self.out / ".partial", ignore_errors=True)

    def _folder(self, step: int) -> Path:
        return self.out / "checkpoints" / f"step-{step}"


def is_run(out: Path) -> bool:
    """Its checkpoints say so even where run.json is lost."""
    return bool(run_record(out)) or any(out.glob(f"checkpoints/step-*/{MANIFEST}"))


def run_record(out: Path) -> dict[str, Any]:
    """What run.json holds, which names the run's store. Empty where there is none, or it is another program's."""
    try:
        record = json.loads((out / "run.json").read_bytes())
        return record if "archspan" in record["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
