"""Runs a job on its ranks: in this process, in processes started here, or as one that a launcher started."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

from archspan.config.launcher import LaunchedRank, launched_rank
from archspan.config.schema import Settings
from archspan.errors import ArchspanError, InputError
from archspan.jobs.progress import messages
from archspan.jobs.rendezvous import choose_device, joined
from archspan.jobs.spawn import spawn
from archspan.jobs.watch import Watch
from archspan.parallel.world import World

# Entered once for the whole job, with its ranks and ranks per node, before any work. Checks input and holds `out`.
Prepare = Callable[[Settings, int, int], AbstractContextManager[Any]]
# Runs on every rank. Its last argument is what `prepare` gave, in the one process that ran that. The result is JSON.
Work = Callable[[Settings, World, Console, Any], Any]
Report = Callable[[ArchspanError], object]


def launch(
    settings: Settings, prepare: Prepare, work: Work, ranks: int | None = None, failed: Report | None = None
) -> Any:
    """`failed` hears of a failure that ends a launcher's ranks, which leaves `prepare` no chance to."""
    rank = launched_rank()
    if rank is None and dist.is_initialized():
        rank = LaunchedRank(dist.get_rank(), dist.get_world_size(), dist.get_rank(), dist.get_world_size())
    if rank is not None and rank.ranks > 1:

        def report(error: ArchspanError) -> None:
            print(f"archspan: {error}", file=sys.stderr, flush=True)
            if failed:
                failed(error)

        return as_rank(rank, settings, prepare, work, None, report)

    ranks = 1 if rank else settings.ranks or ranks or torch.cuda.device_count() or 1
    with messages(shown=True) as console, prepare(settings, ranks, ranks) as prepared:
        if ranks > 1:
            return spawn(f"{work.__module__}:{work.__name__}", settings, ranks)
        return work(settings, World(choose_device(0)), console, prepared)


def as_rank(
    rank: LaunchedRank,
    settings: Settings,
    prepare: Prepare | None,
    work: Work,
    store: dist.Store | None,
    report: Report,
) -> Any:
    """Input that `prepare` refuses raises on every rank. Any later failure ends the processes."""
    timeout, refusal, prepared, result = 60 * settings.timeout_minutes, None, None, None
    with (
        messages(shown=rank.number == 0) as console,
        joined(rank, store, timeout) as (world, own),
        ExitStack() as stack,
    ):
        if dist.get_backend() == "fake":  # one rank's share of a larger job, with nobody to watch
            return work(
                settings, world, console, prepare and stack.enter_context(prepare(settings, rank.ranks, rank.per_node))
            )
        world.hosts.share(None)
        watch = Watch(world, own, timeout, report)
        try:
            world.patient = True
            try:
                if prepare and rank.number == 0:
                    prepared = stack.enter_context(prepare(settings, rank.ranks, rank.per_node))
            except InputError as error:
                refusal = str(error)
            refusal, world.patient = world.hosts.share(refusal)[0], False
            if refusal is None:
                result = work(settings, world, console, prepared)
            watch.close()
        except BaseException as error:
            watch.fail(error)
    if refusal is not None:
        raise InputError(refusal)
    return result
