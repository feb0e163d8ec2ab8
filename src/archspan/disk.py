"""Writes that a kill cannot tear, and that lose nothing."""

import json
import os
from itertools import count
from pathlib import Path


def as_json(content: object) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def flush(path: Path) -> None:
    """Returns once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, contents: bytes) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(contents)
    flush(draft)
    draft.replace(path)


def set_aside(path: Path) -> Path:
    """Moves a file or a folder to the first free `NAME.earlier-N`."""
    names = (path.with_name(f"{path.name}.earlier-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))
