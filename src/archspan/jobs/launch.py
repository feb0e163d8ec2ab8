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
from archspan.errors import ArchspanError, InputError, SharedInputError
from archspan.jobs.progress import messages
from archspan.jobs.rendezvous import choose_device, joined
from archspan.jobs.shortages import LESS_MEMORY, explaining_lack_of_memory, explaining_the_disk
from archspan.jobs.spawn import spawn
from archspan.jobs.watch import Report, patiently, watched
from archspan.parallel.world import World

# Entered once for the whole job, with its ranks and ranks per node, before any work. Checks input and holds `out`.
Prepare = Callable[[Settings, int, int], AbstractContextManager[Any]]
# Runs on every rank. Its last argument is what `prepare` gave, in the one process that ran that. The result is JSON.
Work = Callable[[Settings, World, Console, Any], Any]


def launch(
    settings: Settings, prepare: Prepare, work: Work, ranks: int | None = None, failed: Report | None = None
) -> Any:
    """`ranks` is the job's default. `failed` hears of a failure that ends a launcher's ranks before `prepare` can."""

    def report(error: ArchspanError) -> None:
        print(f"archspan: {error}", file=sys.stderr, flush=True)
        if failed:
            failed(error)

    rank = launched_rank() or _rank_in_callers_group()
    if rank is None:
        return _from_here(settings, prepare, work, settings.ranks or ranks or torch.cuda.device_count() or 1)
    if rank.ranks == 1:
        return _from_here(settings, prepare, work, 1)
    return as_rank(rank, settings, prepare, work, None, report)


def as_rank(
    rank: LaunchedRank,
    settings: Settings,
    prepare: Prepare | None,
    work: Work,
    store: dist.Store | None,
    report: Report,
) -> Any:
    """Input that `prepare` refuses raises on every rank. Any later failure goes to `report` and ends the processes."""
    timeout = 60 * settings.timeout_minutes
    with (
        messages(shown=rank.number == 0) as console,
        joined(rank, store, timeout) as (world, own_store),
        ExitStack() as held,
        watched(world, own_store, timeout, report),
    ):
        prepared, refusal = _prepare_on_rank_0(prepare, settings, world, held)
        if refusal is None:
            return _explained(work, settings, world, console, prepared)
    raise SharedInputError(refusal)


def _from_here(settings: Settings, prepare: Prepare, work: Work, ranks: int) -> Any:
    with messages(shown=True) as console, prepare(settings, ranks, ranks) as prepared:
        if ranks > 1:
            return spawn(f"{work.__module__}:{work.__name__}", settings, ranks)
        return _explained(work, settings, World(choose_device(0)), console, prepared)


def _explained(work: Work, settings: Settings, world: World, console: Console, prepared: Any) -> Any:
    verb = work.__module__.rpartition(".")[2]  # each has a module of its name
    cure = LESS_MEMORY.get(verb, "See what else is using it.")
    with explaining_the_disk(settings.out), explaining_lack_of_memory(world, lambda: cure):
        return work(settings, world, console, prepared)


def _rank_in_callers_group() -> LaunchedRank | None:
    if not dist.is_initialized():
        return None
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return LaunchedRank(rank, ranks, local=rank, per_node=ranks)


def _prepare_on_rank_0(
    prepare: Prepare | None, settings: Settings, world: World, held: ExitStack
) -> tuple[Any, str | None]:
    """What `prepare` gave on this rank, and its refusal, which every rank hears."""
    prepared = refusal = None
    with patiently(world):
        try:
            if prepare and world.rank == 0:
                prepared = held.enter_context(prepare(settings, world.size, world.per_node))
        except InputError as error:
            refusal = str(error)
        return prepared, world.hosts.share(refusal)[0]
