"""`archspan plan`: ranks a job's layouts on a cluster, checks its own, and measures one rank's share of it."""

import json
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from archspan.checkpoint.model import StoredModel
from archspan.config.cluster import GPUS, Gpu
from archspan.config.load import as_words, updated
from archspan.config.nearest import check_layout
from archspan.config.schema import LayoutSettings, Settings
from archspan.data.files import HUB
from archspan.data.sample import IGNORED
from archspan.errors import ArchspanError, InputError
from archspan.jobs.one_share import measure_share
from archspan.jobs.opening import LazyTokenizer, data_for, placed
from archspan.jobs.planning import (
    cure_for_all,
    described_gpu,
    first_choice,
    gpu_at_hand,
    planner_of,
    require_room,
    too_large,
)
from archspan.jobs.training_models import open_models
from archspan.planning.memory import GIB
from archspan.planning.planner import Estimate, Planner
from archspan.planning.work import Shares

SHOWN = 12
ROWS_READ, SAMPLES_READ = 256, 16
Row = dict[str, Any]


def plan(settings: Settings, measure: bool = False, as_json: bool = False) -> dict[str, Any]:
    gpu, ranks, per_node = _cluster(settings)
    model, teacher, *_ = open_models(settings, weightless=True)
    planner = planner_of(model, teacher, settings, placed(model, teacher, settings, ranks, per_node, False), gpu)
    planner.shares = _shares(model, settings)
    stated = settings.layout != LayoutSettings() or settings.train.micro_batch or settings.train.recompute != "none"
    if stated and not settings.layout.auto:
        check_layout(planner.placement)
    own = first_choice(planner) if settings.layout.auto else planner.as_given() if stated else None
    ranked = planner.ranked(pinned=True) if settings.layout.auto else planner.within(gpu.memory_gib).ranked(False)
    if not ranked:
        raise InputError(f"No layout of {ranks} GPU(s) meets this model's rules. Change their number.")
    result: Row = {"gpus": ranks, "gpu": planner.gpu.model_dump(), "precision": planner.settings.train.precision}
    result |= {"given": own and _row(own, planner), "layouts": [_row(estimate, planner) for estimate in ranked]}
    if measure:
        chosen = own or ranked[0]
        settings = updated(planner.settings, {"layout": None} | chosen.settings)
        settings = updated(settings, {"train.fp8_copies": chosen.choice.fp8_copies})
        each = [measure_share(settings, ranks, per_node, rank) for rank in {chosen.fullest_rank, chosen.busiest_rank}]
        result["measured"] = {key: max(share[key] for share in each) for key in each[0]}
    print(json.dumps(result, indent=2)) if as_json else _show(result, Console(highlight=False, markup=False))
    if own and not settings.layout.auto and not measure:
        require_room(planner)
    elif not ranked[0].fits and not measure:
        raise InputError(f"{too_large(ranked[0], planner)} {cure_for_all(planner)}")
    return result


def _cluster(settings: Settings) -> tuple[Gpu, int, int]:
    cluster, gpu = settings.cluster, described_gpu(settings.cluster)
    if gpu is None and not torch.cuda.is_available():
        raise InputError(f"cluster.gpu is not set, and there is none here. Set it to one of {', '.join(GPUS)}.")
    per_node = cluster.gpus_per_node or (gpu.per_node if gpu else torch.cuda.device_count())
    ranks = settings.ranks or cluster.nodes * per_node
    return gpu or gpu_at_hand(), ranks, min(ranks, per_node)


def _shares(model: StoredModel, settings: Settings) -> Shares:
    """From the first rows, where the data is at hand and can be read."""
    if not isinstance(path := settings.data.path, str) or path == "mock" or path.startswith(HUB):
        return Shares()
    few = {"data.limit": min(ROWS_READ, settings.data.limit or ROWS_READ), "data.validation": None}
    try:
        stream = data_for(LazyTokenizer(model), updated(settings, few | {"data.validation_split": None})).stream()
    except ArchspanError:
        return Shares()
    samples = [stream[number] for number in range(SAMPLES_READ)]
    tokens = sum(len(sample.tokens) for sample in samples)
    attended = sum(length**2 for sample in samples for length in sample.lengths) / settings.data.seq_len
    learned = sum(int((sample.targets != IGNORED).sum()) for sample in samples)
    in_images = sum(len(span) for sample in samples for image in sample.images for span in image.spans)
    return Shares(attended / tokens, learned / tokens, in_images / tokens)


def _row(estimate: Estimate, planner: Planner) -> Row:
    train, step = planner.settings.train, sum(estimate.seconds)
    tokens = train.global_batch * planner.settings.data.seq_len
    steps = train.tokens / tokens if train.tokens else train.steps
    return {
        "settings": estimate.settings,
        "dp": estimate.placement.dp,
        "fits": estimate.fits,
        "peak_memory_gib": sum(estimate.memory) / GIB,
        "memory_gib": {name: part / GIB for name, part in estimate.memory._asdict().items()},
        "needed_gib": estimate.room_needed / GIB,
        "step_time": step,
        "seconds": estimate.seconds._asdict(),
        "tokens_per_s": tokens / step,
        "tflops_per_gpu": tokens * planner.flops_per_token / step / estimate.placement.ranks / 1e12,
        "days": steps and steps * step / 86400,
    }


def _show(result: Row, console: Console) -> None:
    fitting, given = [row for row in result["layouts"] if row["fits"]], result["given"]
    where = f"{result['gpus']:,} GPU(s) of {result['gpu']['memory_gib']:.0f} GiB in {result['precision']}"
    print(f"On {where}, {len(result['layouts']):,} layouts are valid, and {len(fitting):,} fit.\n", flush=True)
    table, best = Table("", "layout", box=None, pad_edge=False), (fitting or result["layouts"])[:SHOWN]
    for title in ("GiB", "step, s", "tokens/s", "days"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, row in [*enumerate(best, 1), *[("yours", given)] * bool(given)]:
        memory = f"{row['peak_memory_gib']:.1f}{'' if row['fits'] else ' (too much)'}"
        days = f"{row['days']:.3g}" if row["days"] else ""
        table.add_row(str(name), _in_short(row), memory, f"{row['step_time']:.3g}", f"{row['tokens_per_s']:,.0f}", days)
    console.print(table)
    for name, row in [("The first", best[0]), *[("Yours", given)] * bool(given)]:
        print(f"\n{name}, in GiB on the fullest rank: {_by_part(row['memory_gib'])}.")
        print(f"In seconds: {_by_part(row['seconds'])}.")
    if measured := result.get("measured"):
        print(f"Measured on one rank alone: {measured['peak_memory_gib']:.1f} GiB, compute {measured['compute']:.3g}.")
    print("\nThe figures are estimates, and communication follows from bandwidths alone.")
    if fitting:
        print(f"The settings of the first:\n{as_words(fitting[0]['settings'])}")


def _by_part(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {figure:.3g}" for name, figure in figures.items())


def _in_short(row: Row) -> str:
    own = {"dp": row["dp"]} | {key.partition(".")[2]: value for key, value in row["settings"].items()}
    usual = (1, "optimizer", "job", "none")
    return " ".join(
        f"{key}={value}" for key, value in own.items() if value not in usual or key.endswith(("dp", "ranks"))
    )
