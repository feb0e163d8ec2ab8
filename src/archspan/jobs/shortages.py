"""A disk or a GPU that refuses a job is no bug, so it gets one message with a cure, wherever in the job it happens."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from archspan.config.schema import Settings
from archspan.errors import RunError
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
def explaining_shortages(verb: str, settings: Settings, world: World) -> Iterator[None]:
    try:
        with explaining_lack_of_memory(world, lambda: LESS_MEMORY.get(verb, "See what else is using it.")):
            yield
    except OSError as error:
        if error.errno not in (*NO_ROOM, *NO_ACCESS):
            raise
        place = error.filename or f"a file in {settings.out or 'the cache'}"  # a failed write names none
        cure = "Make room" if error.errno in NO_ROOM else "Mend its permissions"
        raise RunError(f"Cannot use {place} ({error.strerror}). {cure}, and run the same command again.") from None


@contextmanager
def explaining_lack_of_memory(world: World, cure: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        amounts = ". ".join(str(error).split(". ")[1:3])
        raise RunError(f"rank {world.rank} ran out of GPU memory ({amounts}). {cure()}") from None
