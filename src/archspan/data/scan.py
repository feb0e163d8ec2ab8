"""Finds a token id beyond the vocabulary before the first step.

That takes reading every token, which for terabytes cannot be done at each start. So a .bin is read once, in parts, and
the cache keeps the lowest and highest id of each. Processes that share the cache share the parts among them, and after
a kill only the unfinished ones are read again.
"""

import errno
import json
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from archspan.data.cache import build_once, fingerprint, identity
from archspan.data.combine import require_in_vocabulary
from archspan.data.indexed import Indexed
from archspan.data.progress import progress
from archspan.disk import write_atomically
from archspan.errors import InputError

PART = 1 << 31
"""Tokens that one process takes on at a time."""
BLOCK = 1 << 20
"""Tokens that one thread reads at a time. A pair with no more than this is read at each start, and not remembered."""
THREADS = 8

log = logging.getLogger(__name__)


class Stretch(NamedTuple):
    """Tokens of a pair that a job will read."""

    indexed: Indexed
    places: range
    name: str  # for messages
    complements: bool = False  # whether a negative id stands for its complement, as in cached conversations


def check_ids(stretches: Iterable[Stretch], vocab_size: int, cache: Path) -> None:
    parts = [part for stretch in stretches if _could_exceed(stretch, vocab_size) for part in _parts(stretch)]
    waiting = deque((part, _record(part, cache), False) for part in parts)
    unread = sum(len(part.places) for part, record, _ in waiting if record and not record.exists())
    if unread and not _is_writable(cache):
        log.warning("data.cache: cannot write to %s, so token ids are read at every start. Name another folder.", cache)
        waiting = deque((part, record if record and record.exists() else None, False) for part, record, _ in waiting)
    elif unread > PART:
        log.info("Checking the ids of %s tokens. Later starts find the result in %s.", f"{unread:,}", cache)

    with ThreadPoolExecutor(THREADS) as pool, progress("Checking ids") as report:
        done, total = 0, sum(len(part.places) for part in parts)
        while waiting:
            part, record, wait = waiting.popleft()
            if record and not build_once(record, partial(_remember, part, pool, record), wait=wait):
                waiting.append((part, record, True))  # another process is reading it
                continue
            lowest, highest = _recalled(record) if record else _extremes(part, pool)
            if part.complements:
                lowest, highest = 0, max(~lowest, highest)
            require_in_vocabulary(lowest, highest, vocab_size, part.name)
            done += len(part.places)
            report(done / total, done)


def _could_exceed(stretch: Stretch, vocab_size: int) -> bool:
    dtype = stretch.indexed.tokens.dtype
    return dtype.kind != "u" or np.iinfo(dtype).max >= vocab_size


def _parts(stretch: Stretch) -> Iterator[Stretch]:
    for start in range(0, len(stretch.places), PART):
        yield stretch._replace(places=stretch.places[start : start + PART])


def _record(part: Stretch, cache: Path) -> Path | None:
    """Where its lowest and highest id are kept. They hold for any vocabulary."""
    if len(part.indexed.tokens) <= BLOCK:
        return None
    key = fingerprint(identity(part.indexed.path), part.indexed.tokens.dtype.str, part.places.start, part.places.stop)
    return cache / f"{key}.ids"


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)


def _remember(part: Stretch, pool: Executor, record: Path) -> None:
    write_atomically(record, json.dumps(_extremes(part, pool)).encode())


def _extremes(part: Stretch, pool: Executor) -> tuple[int, int]:
    """The lowest and highest of its ids and 0. They are read, since the mapping would keep them all resident."""
    dtype = part.indexed.tokens.dtype

    def of_block(block: range) -> tuple[int, int]:
        ids = np.frombuffer(os.pread(file.fileno(), len(block) * dtype.itemsize, block.start * dtype.itemsize), dtype)
        return int(ids.min()), int(ids.max())

    try:
        with part.indexed.path.open("rb") as file:
            found = [(0, 0), *pool.map(of_block, _blocks(file.fileno(), part.places, dtype.itemsize))]
    except (OSError, ValueError) as error:  # the latter if it has become shorter
        raise InputError(f"{part.indexed.path}: cannot be read ({error}). Copy the pair again.") from None
    return min(lowest for lowest, _ in found), max(highest for _, highest in found)


def _blocks(descriptor: int, places: range, itemsize: int) -> Iterator[range]:
    """Leaves out the holes of a sparse file, which are zeros."""
    end = places.start
    try:
        while end < places.stop:
            data = os.lseek(descriptor, end * itemsize, os.SEEK_DATA)
            end = min(-(-os.lseek(descriptor, data, os.SEEK_HOLE) // itemsize), places.stop)
            yield from (range(start, min(start + BLOCK, end)) for start in range(data // itemsize, end, BLOCK))
    except OSError as error:
        if error.errno != errno.ENXIO:  # no more data
            raise


def _recalled(record: Path) -> list[int]:
    try:
        return json.loads(record.read_bytes())
    except ValueError:
        raise InputError(f"data.cache: {record} is damaged. Delete it, and it is made again.") from None
