"""A hidden folder in `out` for a job's unfinished work, which no other job may use meanwhile."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from archspan.jobs.shortages import writing_to
from archspan.lock import locked


@contextmanager
def scratch(out: Path, name: str) -> Iterator[None]:
    """It goes if the job leaves nothing in it."""
    folder = out / name
    with ExitStack() as held:
        with writing_to(out):
            held.callback(_remove_if_unused, folder)
            while True:
                folder.mkdir(exist_ok=True)
                with suppress(FileNotFoundError):  # a job that this one waited for has ended, and removed it
                    held.enter_context(locked(folder))
                    break
        yield


def _remove_if_unused(folder: Path) -> None:
    with suppress(OSError):
        if [path.name for path in folder.iterdir()] == [".lock.local"]:
            (folder / ".lock.local").unlink()
            folder.rmdir()
