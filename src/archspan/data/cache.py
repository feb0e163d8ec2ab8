"""Where tokenized text is kept, and the hashes that name it."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from archspan.config.data import DataSettings
from archspan.disk import write_atomically
from archspan.errors import InputError

log = logging.getLogger(__name__)

Built = Callable[[Path], bool]
REMEMBER_ABOVE = 32 << 20
"""Bytes. Less is hashed anew each time, which is quick, and right even if a file changes within one clock tick."""


def fingerprint(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def cache_folder(data: DataSettings) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "archspan"
    return Path(data.cache or os.environ.get("ARCHSPAN_CACHE") or default).expanduser()


def build_once(path: Path, build: Callable[[], object], wait: bool = True, built: Built = Path.exists) -> bool:
    """Of the processes that want `path`, one calls `build` and the others wait. A lock ends with its process.

    Without `wait`, the others return False at once.
    """
    try:
        if not built(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock", blocking=wait):
                if not built(path):
                    build()
    except Timeout:
        return False
    except OSError as error:
        raise InputError(f"data.cache: cannot write to {path.parent} ({error}). Name a folder that has room.") from None
    return True


def remembered(path: Path, compute: Callable[[], bytes], holds: Callable[[bytes], bool] = lambda _: True) -> bytes:
    """What `compute` gives. It is called only if no process has left a result that is whole, and that still `holds`."""
    value = b""

    def recalled(_: Path) -> bool:
        nonlocal value
        with suppress(FileNotFoundError):
            stored = path.read_bytes()
            value = stored[:-8]
            return stored[-8:] == xxhash.xxh3_64_digest(value) and holds(value)
        return False

    def build() -> None:
        nonlocal value
        if path.exists():
            log.warning("%s.* in the cache is damaged or incomplete, and is made again.", path.with_suffix(""))
        value = compute()
        write_atomically(path, value + xxhash.xxh3_64_digest(value))

    build_once(path, build, built=recalled)
    return value


def identity(path: Path) -> tuple[int, ...]:
    """What changes when a file does. The device is left out, since each node has its own number for a shared one."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def hash_files(paths: Sequence[Path], cache: Path) -> str:
    """A hash of every byte. Large files are read again only when the file system says that they changed."""
    if sum(path.stat().st_size for path in paths) <= REMEMBER_ABOVE:
        return _hash_contents(paths)
    stamp = fingerprint(list(map(identity, paths)))
    return remembered(cache / f"{stamp}.hash", lambda: _hash_contents(paths).encode()).decode()


def _hash_contents(paths: Sequence[Path]) -> str:
    hashes = []
    for path in paths:
        state = xxhash.xxh3_128()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
        hashes.append(state.hexdigest())
    return fingerprint(hashes)
