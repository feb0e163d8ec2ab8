"""`archspan eval`: MMLU or perplexity, by forward passes on any layout."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rich.console import Console

from archspan.checkpoint.model import StoredModel
from archspan.config.load import as_table, updated
from archspan.config.rules import Placement
from archspan.config.schema import Settings
from archspan.disk import as_json, write_atomically
from archspan.engine.batch import Batch, in_steps
from archspan.engine.engine import Engine
from archspan.engine.memory import FORWARD_ROWS, MICROS_PER_STAGE
from archspan.engine.placing import towers_of
from archspan.errors import GateMissed, RunError
from archspan.jobs.launch import launch
from archspan.jobs.opening import open_to_run, placed, precision_of
from archspan.jobs.progress import counting
from archspan.jobs.scoreboard import gates, missed, show
from archspan.jobs.shortages import writing_to
from archspan.jobs.tasks import TASKS, Task
from archspan.jobs.teacher import open_reference, teacher_weights
from archspan.jobs.watch import patiently
from archspan.nn.block import FROZEN
from archspan.parallel.world import World

log = logging.getLogger(__name__)


class _Inputs(NamedTuple):
    model: StoredModel
    reference: StoredModel | None
    placement: Placement
    task: Task


def eval(settings: Settings) -> dict[str, Any]:
    result = launch(settings, _prepared, _eval_on_rank)
    if why := missed(result):
        raise GateMissed(why, result)
    return result


@contextmanager
def _prepared(settings: Settings, ranks: int, per_node: int) -> Iterator[_Inputs]:
    inputs = _open(settings, ranks, per_node)
    inputs.model.weights()  # one download, before the ranks need it
    teacher_weights(inputs.reference, "eval.reference")
    if settings.out:
        with writing_to(settings.out_folder):
            pass
    yield inputs


def _open(settings: Settings, ranks: int, per_node: int) -> _Inputs:
    model = open_to_run(settings)
    reference = open_reference(settings.eval.reference, model)
    placement = placed(model, reference, settings, ranks, per_node)
    return _Inputs(model, reference, placement, TASKS[settings.eval.task](model, settings))


def _eval_on_rank(settings: Settings, world: World, console: Console, inputs: _Inputs | None) -> dict[str, Any]:
    with patiently(world):
        model, reference, placement, task = inputs or _open(settings, world.size, world.per_node)
        weights, theirs = model.weights(world.hosts), teacher_weights(reference, "eval.reference", world.hosts)
        world.hosts.share(None)
    layout, asked = settings.layout, settings.train.micro_batch
    rows = asked * settings.data.seq_len if asked else FORWARD_ROWS[world.device.type] * layout.tp * layout.cp
    samples, micro_batch = task.samples(rows, placement)
    changes = {"model.freeze": [*FROZEN.frozen], "lora": None, "train.precision": precision_of(settings)}
    settings = updated(settings, changes | {"train.micro_batch": micro_batch, "optimizer": None})
    log.info(
        "Evaluating %s on %s, in %s on %d rank(s).",
        model.origin.path or "random weights", task.description, settings.train.precision, world.size,
    )  # fmt: skip
    towers = towers_of(model.decoder, settings, placement, world.device, reference.decoder if reference else None)
    engine = Engine(towers, settings, world)
    engine.load(weights, None, theirs)

    size, report, tokens = placement.dp * micro_batch * MICROS_PER_STAGE * layout.pp, counting("samples"), []

    def batches() -> Iterator[Batch]:
        steps = in_steps(range(len(samples)), size)
        for step, batch in zip(steps, engine.loader.batches(samples.__getitem__, steps), strict=True):
            yield batch
            tokens.append(batch.tokens)
            report(step[-1] + 1, len(samples))

    start, sums = time.perf_counter(), engine.answers(batches(), task.sums).numpy()
    engine.loader.close()
    if not (abs(sums) < float("inf")).all():
        raise RunError("The model's predictions are not finite. Evaluate an earlier checkpoint.")
    result: dict[str, Any] = {"task": settings.eval.task, "model": model.origin.path}
    result |= task.result(sums, reference.origin.path if reference else None)
    result |= {"tokens": sum(tokens), "seconds": round(time.perf_counter() - start, 2)}
    result |= {"fingerprint": model.origin.fingerprint, "quantized": model.decoder.quantization is not None}
    table = as_table(settings)
    result["settings"] = {"eval": table["eval"], "data": table["data"], "precision": settings.train.precision}
    result["gates"] = gates(result, settings.eval)
    if world.rank == 0:
        show(result, console)
        if settings.out:
            lines = "".join(json.dumps(row) + "\n" for row in task.details(sums))
            (settings.out_folder / "eval.jsonl").write_text(lines)
            write_atomically(settings.out_folder / "eval.json", as_json(result))
    return result
