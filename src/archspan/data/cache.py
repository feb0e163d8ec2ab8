"""Where tokenized text is kept, and the hashes that name it."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from archspan.config.data import DataSettings
from archspan.errors import InputError

REMEMBER_ABOVE = 32 << 20
"""Bytes. Less is hashed anew each time, which is quick, and right even if a file changes within one clock tick."""


def fingerprint(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def cache_folder(data: DataSettings) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "archspan"
    return Path(data.cache or os.environ.get("ARCHSPAN_CACHE") or default).expanduser()


def build_once(path: Path, build: Callable[[], object], wait: bool = True) -> bool:
    """Of the processes that want `path`, one calls `build` and the others wait. A lock ends with its process.

    Without `wait`, the others return False at once.
    """
    if path.exists():
        return True
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock", blocking=wait):
            if not path.exists():
                build()
    except Timeout:
        return False
    except OSError as error:
        raise InputError(f"data.cache: cannot write to {path.parent} ({error}). Name a folder that has room.") from None
    return True


def remembered(path: Path, compute: Callable[[], bytes]) -> Path:
    """A file of what `compute` gives, which is called only if no process has done so before."""
    build_once(path, lambda: write_atomically(path, compute()))
    return path


def write_atomically(path: Path, contents: bytes) -> None:
    new = path.with_name(f"{path.name}.new")
    with new.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
    new.replace(path)


def identity(path: Path) -> tuple[int, ...]:
    """What changes when a file does. The device is left out, since each node has its own number for a shared one."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def hash_files(paths: Sequence[Path], cache: Path) -> str:
    """A hash of every byte. Large files are read again only when the file system says that they changed."""
    if sum(path.stat().st_size for path in paths) <= REMEMBER_ABOVE:
        return _hash_contents(paths)
    stamp = fingerprint(list(map(identity, paths)))
    return remembered(cache / f"{stamp}.hash", lambda: _hash_contents(paths).encode()).read_text()


def _hash_contents(paths: Sequence[Path]) -> str:
    hashes = []
    for path in paths:
        state = xxhash.xxh3_128()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
        hashes.append(state.hexdigest())
    return fingerprint(hashes)
