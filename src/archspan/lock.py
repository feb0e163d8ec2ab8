"""One job to a run folder, without a dead job ever being in the way.

On one host the kernel's lock decides, and it ends with its process. A shared file system may not carry that lock to
other hosts, so the holder also rewrites the file every second. A holder elsewhere is alive if the file changes while we
look at it, which needs no agreement between clocks.
"""

import fcntl
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from archspan.errors import InputError

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 15.0  # after which a holder on another host counts as dead


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    path, host = folder / ".lock", socket.gethostname()
    with (folder / ".lock.local").open("a") as local:
        certain = _lock_locally(local.fileno(), path)
        if (holder := _read(path)) and not (certain and holder.split()[0] == host):
            deadline = time.monotonic() + SILENCE_SECONDS
            while time.monotonic() < deadline and (now := _read(path)):
                if now != holder:
                    raise _taken(path)
                time.sleep(BEAT_SECONDS / 4)

        identity, done = f"{host} {os.getpid()} {uuid.uuid4().hex}", threading.Event()
        _write(path, identity, 0)
        heart = threading.Thread(target=_beat, args=(path, identity, done), daemon=True)
        heart.start()
        try:
            yield
        finally:
            done.set()
            heart.join()
            path.unlink(missing_ok=True)


def seems_held(folder: Path) -> bool:
    """Without waiting, and so by this host's clock."""
    with suppress(OSError):
        return time.time() - (folder / ".lock").stat().st_mtime < SILENCE_SECONDS
    return False


def _lock_locally(descriptor: int, path: Path) -> bool:
    """False where the file system has no locks."""
    deadline = time.monotonic() + SILENCE_SECONDS
    holder = _read(path)
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if (holder and _read(path) not in (holder, "")) or (not holder and _read(path)):
                raise _taken(path) from None
            if time.monotonic() > deadline:
                if holder and holder.split()[0] != socket.gethostname():
                    return False  # a file server can keep the lock of a host that went down
                raise _taken(path) from None
            time.sleep(BEAT_SECONDS / 4)
        except OSError:
            return False
        else:
            return True


def _beat(path: Path, identity: str, done: threading.Event) -> None:
    for number in count(1):
        if done.wait(BEAT_SECONDS):
            return
        if (holder := _read(path)) and not holder.startswith(identity):
            print(f"archspan: {_taken(path)} It took over while this one was not running.", file=sys.stderr)
            os._exit(1)
        with suppress(OSError):  # a full disk is the next save's to report
            _write(path, identity, number)


def _write(path: Path, identity: str, number: int) -> None:
    draft = path.with_name(f".lock.{os.getpid()}")
    draft.write_text(f"{identity} {number}")
    draft.replace(path)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _taken(path: Path) -> InputError:
    host, process, *_ = [*_read(path).split(), "?", "?"]
    return InputError(f"out: {path.parent} is in use by process {process} on {host}. Stop it, or choose another `out`.")
