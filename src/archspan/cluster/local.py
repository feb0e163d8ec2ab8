"""Runs a submission's scripts on this machine, one after another, in a process that outlives `submit`.

That process holds a lock for as long as it or any of its jobs lives, and its number is their id.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from archspan.submission import JobFiles, Submission

LOCK = "jobs/.local"


def start(folder: Path, submission: Submission, names: list[str], code: Path, env: Mapping[str, str]) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(folder), *names]
    path = os.pathsep.join(filter(None, [str(code), env.get("PYTHONPATH")]))
    with (folder / LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        driver = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=lock,
            stderr=lock,
            env={**env, "PYTHONPATH": path},
            start_new_session=True,
        )
    for job in (job for job in submission.jobs if job.name in names):
        job.id = str(driver.pid)
    submission.write(folder)
    threading.Thread(target=driver.communicate, daemon=True).start()  # closes its stdin, for which it waits


def is_running(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / LOCK).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def cancel(driver: str) -> None:
    with suppress(ProcessLookupError):
        os.killpg(int(driver), signal.SIGTERM)


def main(folder: Path, names: list[str]) -> None:
    cancelled: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: cancelled.append(number))
    sys.stdin.read()
    submission = Submission.read(folder)
    for job in (job for job in (submission.jobs if submission else ()) if job.name in names):
        files = JobFiles(folder, job.name)
        if cancelled:
            return
        if not job.may_run([JobFiles(folder, name).last_state() for name in job.after]):
            files.set_state("skipped")
            continue
        with files.log.open("ab") as log:  # its stdin is the lock
            subprocess.run(["bash", files.script], stdin=sys.stdout, stdout=log, stderr=log)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
