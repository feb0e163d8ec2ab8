"""A disk or a GPU that refuses a job is no bug, so it gets one message with a cure, wherever in the job it happens."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from archspan.errors import InputError, RunError
from archspan.parallel.world import World

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_ACCESS = (errno.EACCES, errno.EROFS)

# `train` asks the planner instead.
LESS_MEMORY = {
    "eval": "Set train.micro_batch=1, or spread the model over more GPUs with layout.tp or layout.pp.",
    "quantize": "Lower quantize.samples, set train.micro_batch=1, or take more GPUs, with layout.ep for experts.",
    "generate": "Lower generate.batch or generate.max_tokens. The model itself must fit one GPU.",
}


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Makes the folder. A failure in that, or in the first writes to it, is bad input."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out) as probe:  # a full disk still takes empty files
            probe.write(b"?")
        yield
    except OSError as error:
        cure = "Make room, or choose" if error.errno in NO_ROOM else "Choose"
        raise InputError(f"out: cannot write to {out} ({error.strerror}). {cure} another `out`.") from None


@contextmanager
def explaining_the_disk(out: str | Path | None) -> Iterator[None]:
    """For the writes that come once the work has begun."""
    try:
        yield
    except OSError as error:
        if error.errno not in (*NO_ROOM, *NO_ACCESS):
            raise
        place = error.filename or f"a file in {out or 'the cache'}"  # a failed write names none
        cure = "Make room" if error.errno in NO_ROOM else "Mend its permissions"
        raise RunError(f"Cannot use {place} ({error.strerror}). {cure}, and run the same command again.") from None


@contextmanager
def explaining_lack_of_memory(world: World, cure: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        amounts = ". ".join(str(error).split(". ")[1:3])
        raise RunError(f"rank {world.rank} ran out of GPU memory ({amounts}). {cure()}") from None
